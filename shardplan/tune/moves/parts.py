"""Cut the batch into microbatches, and the largest values into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardplan.errors import ShardplanError
from shardplan.tune import thresholds
from shardplan.tune.config import Config, Trial
from shardplan.tune.tuner import Tuner


def microbatches(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    """Yields fewer microbatches for as long as that gains, and then more."""
    config, objective, best = trial.config, tuner.objective, trial
    for count in reversed(tuner.microbatch_counts(config)) if config.microbatches > 1 else ():
        if count < config.microbatches and objective.fits(best):
            fewer = _in_enough_chunks(tuner, config.with_(microbatches=count), objective.budget)
            if tuner.estimate(fewer).peak > objective.limit:
                break
            yield fewer
            if tuner.key(tuner.evaluate(fewer)) >= tuner.key(best):
                break
            best = tuner.evaluate(fewer)
    # Chunks cost time, so more parts are also worth trying where they need fewer of them.
    most_regions = thresholds.MOST_CHUNKED_REGIONS
    if not objective.wants_memory(trial):
        most_regions = len(trial.rewrites.chunks) - 1
    if best is trial and most_regions >= 0:
        yield from _more_microbatches(tuner, trial, most_regions)


def _more_microbatches(tuner: Tuner, trial: Trial, most_regions: int) -> Iterator[Config]:
    objective, start = tuner.objective, trial.config.with_(recomputes=True, chunked_regions=0)
    counts = [n for n in tuner.microbatch_counts(start) if n > start.microbatches]
    ceiling, whole = objective.limit, None
    if counts and objective.fits(trial):  # they must free memory, which accumulators can undo
        unchunked = tuner.estimate(trial.config.with_(chunked_regions=0))
        whole = _Point(start.microbatches, *unchunked)
        ceiling = min(objective.budget, whole.peak - thresholds.LEAST_GAIN * objective.budget)
    last, fewest = trial, 0.0
    for config in _estimated(tuner, start, counts, ceiling, whole):
        if config.microbatches < min(fewest, counts[-1]) or config.chunked_regions > most_regions:
            continue
        if tuner.estimate(config).peak > ceiling:
            continue
        yield config
        before, last = last, tuner.evaluate(config)
        if not last.has_plan:
            return
        if not objective.fits(last):
            fewest = _fewest_parts(_measured(before), _measured(last), objective.limit)
        if _has_enough_parts(tuner, last):
            most_regions = config.chunked_regions - 1
        if most_regions < 0:
            return


def _has_enough_parts(tuner: Tuner, trial: Trial) -> bool:
    """More parts only make room. With no limit on memory they would be no faster than these."""
    objective, best = tuner.objective, tuner.best
    least = trial.unlimited_seconds * (1 + objective.for_complexity(trial))
    if objective.fits(best) and least >= tuner.key(best)[1]:
        return True
    return objective.keeps_margin(trial) and not (trial is best and objective.wants_memory(trial))


class _Point(NamedTuple):
    parts: int
    peak: float
    arguments: float
    """The bytes of the peak that no number of parts can shrink."""


def _measured(trial: Trial) -> _Point:
    arguments = trial.plan.breakdown.memory.timeline[0]
    return _Point(trial.config.microbatches, trial.cost.peak_memory, arguments)


def _fewest_parts(before: _Point | None, last: _Point, ceiling: float) -> float:
    """A lower bound on the parts that bring the peak under ``ceiling``, from two that do not.

    The peak is about ``fixed + shrinking / parts``, and at least the arguments are fixed. Two
    points show how much more is. Shards make that rough, so twice as much is taken to shrink.
    """
    fixed = last.arguments
    if before is not None and before.parts > 1:
        shrinking = (before.peak - last.peak) * before.parts / (last.parts - before.parts)
        fixed = max(fixed, last.peak - 2 * shrinking)
    elif before is not None:  # one part has no accumulators, so it only bounds what can shrink
        fixed = max(fixed, last.peak - (before.peak - before.arguments) / last.parts)
    return last.parts * (last.peak - fixed) / (ceiling - fixed) if fixed < ceiling else math.inf


def _estimated(
    tuner: Tuner, config: Config, counts: list[int], ceiling: float, before: _Point | None = None
) -> Iterator[Config]:
    """``config`` in each number of parts that might be under ``ceiling``.

    If that is the limit, the most parts come too, so that a refusal has the smallest plan.
    """
    fewest = 0.0
    for count in counts:
        if count >= fewest or (count == counts[-1] and ceiling == tuner.objective.limit):
            found = _in_enough_chunks(tuner, config.with_(microbatches=count), ceiling)
            yield found
            last = _Point(count, *tuner.estimate(found))
            fewest = _fewest_parts(before, last, ceiling) if last.peak > ceiling else 0
            before = last


def chunks(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    """Yields more regions in chunks if their memory is of use, and one fewer if it is not."""
    objective, regions = tuner.objective, len(trial.rewrites.chunks)

    def peak_of(config: Config) -> float:
        freed = tuner.estimate(trial.config).peak - tuner.estimate(config).peak
        return trial.cost.peak_memory - freed

    def gain_of(config: Config) -> float:
        seconds = trial.seconds_with(objective.budget - peak_of(config))
        return 1 - seconds / objective.forecast_seconds(trial)

    if regions and objective.fits(trial):
        fewer = trial.config.with_(chunked_regions=regions - 1)
        if peak_of(fewer) <= objective.limit and gain_of(fewer) > -thresholds.CLEAR_GAIN:
            yield fewer
    if not objective.wants_memory(trial):
        return
    for config in _chunkings(tuner, trial.config.with_(recomputes=True)):
        if config.chunked_regions <= regions:
            continue
        peak = peak_of(config)
        if not objective.keeps_margin(trial):
            is_useful = peak <= (objective.budget if objective.fits(trial) else objective.limit)
        elif trial.plan.unlimited_bound is not None:  # the limit has cost it a faster sharding
            is_useful = trial.cost.peak_memory - peak > thresholds.LEAST_GAIN * objective.budget
        else:
            is_useful = gain_of(config) > thresholds.LEAST_GAIN
        if is_useful:
            yield config
            return


def _chunkings(tuner: Tuner, config: Config) -> Iterator[Config]:
    """``config``, and then with one more region in chunks each time, while there is one."""
    yield config
    most = thresholds.MOST_CHUNKED_REGIONS if tuner.options.microbatches != 1 else 0
    for regions in range(config.chunked_regions + 1, most + 1):
        try:
            if len(tuner.rewrites(config.with_(chunked_regions=regions)).chunks) < regions:
                return
        except ShardplanError:
            return
        yield config.with_(chunked_regions=regions)


def _in_enough_chunks(tuner: Tuner, config: Config, ceiling: float) -> Config:
    """With the fewest chunks that bring its estimate under ``ceiling``, or with all."""
    for chunked in _chunkings(tuner, config.with_(chunked_regions=0)):
        if tuner.estimate(chunked).peak <= ceiling:
            break
    return chunked


def in_enough_parts(tuner: Tuner, config: Config, ceiling: float) -> Config:
    """``config`` with recomputation, in the fewest parts whose estimate is under ``ceiling``.

    If there are none, it is the fewest under the limit, or else the config with the least estimate.
    """
    whole, tried = config.with_(recomputes=True), []
    for found in _estimated(tuner, whole, tuner.microbatch_counts(config), ceiling):
        if tuner.estimate(found).peak <= ceiling:
            return found
        tried.append(found)
    if ceiling < tuner.objective.limit:
        return in_enough_parts(tuner, config, tuner.objective.limit)
    return min(tried, key=lambda each: tuner.estimate(each).peak)
