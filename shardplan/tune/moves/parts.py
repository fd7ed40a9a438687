"""Cut the batch into microbatches, and the largest values into chunks."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shardplan.errors import ShardplanError
from shardplan.tune import thresholds
from shardplan.tune.config import Config, Trial
from shardplan.tune.tuner import Tuner


def microbatches(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    """Yields fewer microbatches for as long as that gains, and then more."""
    config, objective, best = trial.config, tuner.objective, trial
    for count in reversed(tuner.microbatch_counts(config)) if config.microbatches > 1 else ():
        if count < config.microbatches and objective.fits(best):
            fewer = in_enough_chunks(tuner, config.with_(microbatches=count), objective.budget)
            if tuner.estimate(fewer).peak > objective.limit:
                break
            yield fewer
            if tuner.key(tuner.evaluate(fewer)) >= tuner.key(best):
                break
            best = tuner.evaluate(fewer)
    if best is trial and objective.wants_memory(trial):
        yield from _more_microbatches(tuner, trial)


def _more_microbatches(tuner: Tuner, trial: Trial) -> Iterator[Config]:
    objective, best, last, fewest = tuner.objective, trial, trial, 0.0
    counts = [n for n in tuner.microbatch_counts(trial.config) if n > trial.config.microbatches]
    for count in counts:
        if count < fewest and count != counts[-1]:
            continue
        config = trial.config.with_(microbatches=count, recomputes=True)
        yield (config := in_enough_chunks(tuner, config, objective.budget))
        before, last = last, tuner.evaluate(config)
        if not last.has_plan:
            return
        best = min(best, last, key=tuner.key)
        # More parts only make room. With no limit on memory they would be no faster than these.
        least = last.unlimited_seconds * (1 + objective.for_complexity(last))
        if objective.fits(tuner.best) and least >= tuner.key(tuner.best)[1]:
            return
        if objective.keeps_margin(last) and not (last is best and objective.wants_memory(last)):
            return
        if not objective.fits(last):
            fewest = _fewest_to_fit(before, last, objective.limit)


def _fewest_to_fit(before: Trial, last: Trial, limit: float) -> float:
    """A lower bound on the microbatches that would fit, from two trials that do not."""
    few, many = before.config.microbatches, last.config.microbatches
    peak, fixed = last.cost.peak_memory, last.plan.breakdown.memory.timeline[0]
    if few > 1:  # one part needs no accumulators, so it says nothing of the others
        # The peak is about `fixed + shrinking / parts`. Shards make that rough, so allow for twice.
        shrinking = max(0, before.cost.peak_memory - peak) * few / (many - few)
        if peak - 2 * shrinking > limit:
            return math.inf if shrinking else 4 * many
    return _parts_for(many, peak, fixed, limit)


def _parts_for(parts: int, peak: float, fixed: float, ceiling: float) -> float:
    """How many parts bring ``peak`` under ``ceiling``, if all but ``fixed`` bytes of it shrink."""
    return parts * (peak - fixed) / (ceiling - fixed) if fixed < ceiling else math.inf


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


def in_enough_chunks(tuner: Tuner, config: Config, ceiling: float) -> Config:
    """With the fewest further chunks that bring its estimate under ``ceiling``, or with all."""
    for chunked in _chunkings(tuner, config):
        if tuner.estimate(chunked).peak <= ceiling:
            break
    return chunked


def in_enough_parts(tuner: Tuner, config: Config, ceiling: float) -> Config:
    """``config`` with recomputation, in the fewest parts whose estimate is under ``ceiling``.

    If there are none, it is the fewest under the limit, or else the config with the least estimate.
    """
    counts, fewest, tried = tuner.microbatch_counts(config), 0.0, []
    for count in counts:
        if count < fewest and count != counts[-1]:
            continue
        whole = config.with_(microbatches=count, recomputes=True, chunked_regions=0)
        tried.append(in_enough_chunks(tuner, whole, ceiling))
        peak, arguments = tuner.estimate(tried[-1])
        if peak <= ceiling:
            return tried[-1]
        fewest = _parts_for(count, peak, arguments, ceiling)
    if ceiling < tuner.objective.limit:
        return in_enough_parts(tuner, config, tuner.objective.limit)
    return min(tried, key=lambda each: tuner.estimate(each).peak)
