"""Take the detours out of a propagated schedule.

Propagation knows no costs: the first sharding to reach a value wins. Where two shardings meet, it
can put the reshard in a bad place, or leave a value in one that nobody uses::

    x[x, -] -> all-to-all -> residual[-, x] -> all-to-all -> read as [x, -]

This is a narrow search that moves those reshards. It keeps the shardings of the arguments, the
results and the constraints. A value may take a tiling that the schedule already uses for its shape,
or in some graphs any, but none with larger shards than it has somewhere in the schedule. The
objective is traffic, plus any added local work at the scheduler's rough rates, so it is the same on
all hardware.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardplan.algorithms import Strategy
from shardplan.cost.problem import Problem
from shardplan.cost.total import CostBreakdown, CostModel
from shardplan.graph.ir import Op
from shardplan.hardware.description import Hardware
from shardplan.log import stage
from shardplan.rules.signature import OpSignature
from shardplan.schedule.choose import MEMORY_BYTES_PER_WIRE_BYTE, PRODUCTS_PER_WIRE_BYTE
from shardplan.schedule.ir import Decisions, Schedule
from shardplan.search import thresholds
from shardplan.search.candidates import Candidates
from shardplan.search.labels import OpLabels, ValueLabels, memoised
from shardplan.search.model import Model
from shardplan.sharding.axes import Axes, Shape, Tiling, count, split, whole_prefix
from shardplan.sharding.traffic import ALL_TO_ALL, PERMUTE
from shardplan.solver.messages import minimise
from shardplan.solver.table import weighted_sum

_IN_WIRE_BYTES = Hardware(2 * PRODUCTS_PER_WIRE_BYTE, 1, MEMORY_BYTES_PER_WIRE_BYTE, 1, 0)
"""One byte on the wire takes one second."""
_LEAST_SAVING = 0.02
"""The share of all traffic that must be saved."""
_CHANGE_PENALTY = 1e-3
"""Changing every variable costs this share of the traffic, so that ties change nothing."""


def without_detours(problem: Problem, decisions: Decisions, limit: float) -> CostBreakdown:
    """Schedules ``decisions``, with reshards moved if that sends less and still fits."""
    propagated = problem.breakdown(decisions)
    schedule = propagated.schedule
    total = _traffic(schedule)
    if not total:
        return propagated
    is_small = len(problem.graph.ops) <= thresholds.MOST_OPS_ALWAYS_CHECKED
    has_conflict = _traffic(schedule, (ALL_TO_ALL, PERMUTE)) > _LEAST_SAVING * total
    if not (is_small or has_conflict):
        return propagated
    with stage("detours", f"{len(problem.graph.ops):,} operations"):
        new_tilings = has_conflict and len(problem.graph.ops) in thresholds.OPS_WITH_NEW_TILINGS
        candidates = _Nearby(problem, schedule, all_decide=is_small, new_tilings=new_tilings)
        model = Model(candidates, CostModel(problem.graph, _IN_WIRE_BYTES, problem.compiler))
        objective, first = weighted_sum([(1, model.communication)]), model.starts[:-1]
        work = model.compute.unary
        objective.unary += np.maximum(0, work - np.repeat(work[first], np.diff(model.starts)))
        penalty = _CHANGE_PENALTY * total / len(first)
        objective.unary[first] -= penalty
        relays = [model.classes[relay.node] for relay, _ in model.terms.relays.values()]
        objective.unary[first[relays]] += penalty / 2  # a relay changes before a value does
        labels = minimise(objective.mrf(), [0] * len(first)).labels
        found = model.decisions(labels)
        # In the model all readers start from one copy. The scheduler can choose among them all.
        unreduced = [kept if kept and any(kept.partials) else None for kept in found.strategies]
        schedules = map(problem.breakdown, (found, replace(found, strategies=unreduced)))
        direct = min(schedules, key=lambda each: _traffic(each.schedule))
    if _traffic(direct.schedule) >= (1 - _LEAST_SAVING) * total:
        return propagated
    return direct if direct.memory.peak <= max(limit, propagated.memory.peak) else propagated


def _traffic(schedule: Schedule, kinds: Sequence[str] | None = None) -> float:
    """Returns the bytes that a device sends, with every branch of a ``cond`` counted."""
    return sum(
        transfer.wire_bytes * block.trips
        for step, block in schedule.steps()
        for transfer in schedule.transfers(step)
        if kinds is None or transfer.kind in kinds
    )


def _even_part(shape: Shape, tiling: Tiling) -> Tiling:
    """Drops the axes that need padding, since padded shards seldom nest and reshard badly."""
    return tuple(
        whole_prefix(split(axes, size)[0]) if size % count(axes) else axes
        for size, axes in zip(shape, tiling)
    )


def _share(shape: Shape, tiling: Tiling) -> float:
    """The elements of a shard, without its padding."""
    return math.prod(max(1, size / count(axes)) for size, axes in zip(shape, tiling))


class _Nearby(Candidates):
    """The first label of each variable is what ``schedule`` has."""

    def __init__(
        self, problem: Problem, schedule: Schedule, *, all_decide: bool, new_tilings: bool
    ) -> None:
        super().__init__(problem, None, {})
        self.all_decide, self.thorough, self.decisions = all_decide, new_tilings, schedule.decisions
        self.plain_reshards = False
        self.homes_relay = False  # so that a value keeps its tiling where a relay will do
        graph = self.graph
        in_use: dict[tuple[Shape, Axes], dict[Tiling, None]] = defaultdict(dict)
        self.largest = [0.0] * len(graph.tensors)
        """For each value, the most elements that a device holds of it, padding aside."""
        for step, _ in schedule.steps():
            for buffer in step.ins + step.outs + [b for body in step.bodies for b in body.ins]:
                value, shape = buffer.value, graph.tensors[buffer.value].shape
                even = _even_part(shape, buffer.tiling)
                in_use[shape, graph.block[value].free] |= dict.fromkeys((buffer.tiling, even))
                self.largest[value] = max(self.largest[value], _share(shape, even))
        for op in reversed(list(graph.walk())):  # an argument of a call is its caller's array
            if op.signature.params.get("role") == "inline":
                outer = graph.root[op.ins[0]]
                self.largest[outer] = max(self.largest[value] for value in (outer, *op.outs))
        self.in_use = {key: tuple(tilings) for key, tilings in in_use.items()}

    def _offered(self, value: int) -> tuple[Tiling, ...]:
        shape, free = self.graph.tensors[value].shape, self.graph.block[value].free
        in_use = self.in_use.get((shape, free), ())
        return self._tilings(shape, free, in_use).tilings() if self.thorough else in_use

    def for_pin(self, op: Op, operands: Sequence[ValueLabels | None]) -> ValueLabels:
        return self._from_tilings([self.decisions.tilings[op.outs[0]]])

    def for_value(self, value: int, source: ValueLabels) -> ValueLabels:
        shape, assigned = self.graph.tensors[value].shape, self.decisions.tilings[value]
        others = (*source.tilings(), *self._offered(value))
        small = (each for each in others if _share(shape, each) <= self.largest[value])
        return self._from_tilings([assigned, *small])

    def for_operation(self, op: Op, operands: Sequence[ValueLabels | None]) -> OpLabels:
        scheduled = self.decisions.strategies[op.id]
        assert scheduled is not None
        values = [self.graph.root[value] for value in op.ins + op.outs]
        offered, largest = zip(*((self._offered(v), self.largest[v]) for v in values))
        if op.signature.params.get("role", "inline") != "inline":
            # What goes round a loop, or through the barrier of a checkpoint, is held for long.
            placed = zip(op.signature.tensors, scheduled.operands + scheduled.results)
            largest = tuple(_share(t.shape, _even_part(t.shape, at)) for t, at in placed)
        return self._following_any(op.signature, scheduled, offered, largest)

    @memoised
    def _following_any(
        self,
        signature: OpSignature,
        scheduled: Strategy,
        offered: tuple[tuple[Tiling, ...], ...],
        largest: tuple[float, ...],
    ) -> OpLabels:
        """``offered`` and ``largest`` have an entry for each operand and result."""

        def is_no_larger(strategy: Strategy) -> bool:
            # A partial result is soon reduced, so it may be as large as any of the tensors.
            is_partial = (False,) * len(strategy.operands) + tuple(map(bool, strategy.partials))
            limits = (max(largest) if flag else most for flag, most in zip(is_partial, largest))
            placed = zip(signature.tensors, strategy.operands + strategy.results, limits)
            return all(_share(t.shape, at) <= max(1, most) for t, at, most in placed)

        others = (
            self.strategies.following(signature, tensor, tiling)
            for tensor, tilings in enumerate(offered)
            for tiling in tilings
        )
        return self._from_strategies([scheduled, *filter(is_no_larger, others)])
