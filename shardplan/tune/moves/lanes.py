"""Run the scans whose trips are independent in lanes."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan.tune.config import Config, Trial
from shardplan.tune.tuner import Tuner


def lanes(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    if trial.has_plan and tuner.variants(trial.config).lanes:
        yield trial.config.with_(lanes=True)
