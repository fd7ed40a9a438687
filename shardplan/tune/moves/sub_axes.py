"""Let the search place a part of a mesh axis apart from the rest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from shardplan.tune.config import Config, Trial
from shardplan.tune.tuner import Tuner


def sub_axes(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    yield replace(trial.config, sub_axes=True)
