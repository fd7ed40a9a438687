"""Keep the layers' residuals, the optimizer's state, or both in the host's memory."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan.tune.config import Config, Trial
from shardplan.tune.moves.parts import in_enough_parts
from shardplan.tune.tuner import Tuner


def offload(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    """The host's link is slow, so this is for a step in microbatches or short of its margin."""
    config, objective = trial.config, tuner.objective
    if not tuner.program(config).may_offload:
        return
    if objective.keeps_margin(trial) and config.microbatches == tuner.microbatch_counts(config)[0]:
        return
    for residuals, state in (True, False), (False, True), (True, True):
        if not state or tuner.variants(config).optimizer_state:
            moved = config.with_(offloads_residuals=residuals, offloads_state=state)
            yield in_enough_parts(tuner, moved, objective.budget)
