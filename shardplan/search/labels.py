"""What the labels of a variable stand for: strategies of operations, and placements of values.

One variable can settle many operations and values, so each has its own map from that variable's
labels. Several labels often mean the same to one of them. A map therefore holds the ``distinct``
meanings, which are priced once each, and an ``index`` into them for every label.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, TypeVarTuple

import numpy as np

from shardplan.algorithms import Strategy, Unreduced
from shardplan.rules.linearity import Positions
from shardplan.rules.signature import OpSignature, Tensor
from shardplan.schedule.choose import Strategies, may_scatter
from shardplan.sharding.axes import Axes, Tiling

Args = TypeVarTuple("Args")
Cache = TypeVar("Cache", bound="LabelCache")
R = TypeVar("R")
T = TypeVar("T", bound=Hashable)


class Placement(NamedTuple):
    """How a value is sharded, and the axes over which it has still to be reduced."""

    tiling: Tiling
    partial: Axes = ()
    may_scatter: bool = False
    """Whether the partial results are plain sums, which a reduce-scatter can add."""


@dataclass(frozen=True, eq=False)
class ValueLabels:
    """The placement of one value under each label. Interned, so equal means identical."""

    distinct: tuple[Placement, ...]
    index: np.ndarray

    def __getitem__(self, label: int) -> Placement:
        return self.distinct[self.index[label]]

    def tilings(self) -> tuple[Tiling, ...]:
        return tuple(placement.tiling for placement in self.distinct)

    def local_bytes(self, tensor: Tensor) -> np.ndarray:
        return np.array(list(map(tensor.local_bytes, self.tilings())), float)[self.index]


@dataclass(frozen=True, eq=False)
class OpLabels:
    """The strategy of one operation under each label, and how that places its tensors."""

    distinct: tuple[Strategy, ...]
    index: np.ndarray
    operands: tuple[ValueLabels, ...]
    results: tuple[ValueLabels, ...]

    def __getitem__(self, label: int) -> Strategy:
        return self.distinct[self.index[label]]


def deduplicate(items: Iterable[T]) -> tuple[tuple[T, ...], np.ndarray]:
    """The distinct items in order of appearance, and the position of every item among them."""
    positions: dict[T, int] = {}
    index = [positions.setdefault(item, len(positions)) for item in items]
    return tuple(positions), np.array(index)


def memoised(method: Callable[[Cache, *Args], R]) -> Callable[[Cache, *Args], R]:
    """Cache a method's results on its instance. ``functools.cache`` would keep that alive."""

    @functools.wraps(method)
    def wrapper(cache: Cache, *arguments: *Args) -> R:
        key = method, *arguments
        if (result := cache.memo.get(key)) is None:
            result = cache.memo[key] = method(cache, *arguments)
        return result

    return wrapper


class LabelCache:
    """Makes label maps. Equal layers get the same objects, which pricing and tying rely on."""

    def __init__(self, strategies: Strategies) -> None:
        self.strategies = strategies
        self.memo: dict[Hashable, Any] = {}
        self._interned: dict[tuple[tuple[Placement, ...], bytes], ValueLabels] = {}

    def value_labels(
        self, placements: Iterable[Placement], index: np.ndarray | None = None
    ) -> ValueLabels:
        """Label ``k`` means ``placements[index[k]]``, or with no index ``placements[k]``."""
        distinct, positions = deduplicate(placements)
        index = positions if index is None else positions[index]
        return self._interned.setdefault((distinct, index.tobytes()), ValueLabels(distinct, index))

    def op_labels(
        self, strategies: Iterable[Strategy], index: np.ndarray | None = None
    ) -> OpLabels:
        distinct, positions = deduplicate(strategies)
        index = positions if index is None else positions[index]
        signature = distinct[0].signature
        operands, results = [], []
        for k in range(len(signature.operands)):
            placements = [_operand_placement(strategy, k) for strategy in distinct]
            operands.append(self.value_labels(placements, index))
        for k in range(len(signature.results)):
            placements = [_result_placement(strategy, k) for strategy in distinct]
            results.append(self.value_labels(placements, index))
        return OpLabels(distinct, index, tuple(operands), tuple(results))

    @memoised
    def reduced(self, placements: ValueLabels) -> ValueLabels:
        """The same tilings, once any partial results have been all-reduced."""
        return self.value_labels(map(Placement, placements.tilings()), placements.index)

    @memoised
    def following(self, signature: OpSignature, tensor: int, leader: ValueLabels) -> OpLabels:
        """Under each label, the strategy that shards one tensor most nearly as ``leader`` does.

        ``tensor`` counts the operands first, then the results.
        """
        follow = self.strategies.following
        strategies = (follow(signature, tensor, tiling) for tiling in leader.tilings())
        return self.op_labels(strategies, leader.index)

    @memoised
    def with_partial_sums(
        self, reducing: OpLabels, positions: Positions, partials: tuple[Axes, ...]
    ) -> OpLabels:
        """``reducing``, and each of its strategies on sums that are partial in each given way."""
        variants = (
            self.strategies.on_partial_sums(strategy, Unreduced(positions, axes))
            for strategy in reducing.distinct
            if not strategy.unreduced
            for axes in partials
            if set(strategy.partials[0]) <= set(axes)
        )
        return self.op_labels([*reducing.distinct, *filter(None, variants)])


def _operand_placement(strategy: Strategy, operand: int) -> Placement:
    partial = strategy.operand_partials[operand] if strategy.unreduced else ()
    return Placement(strategy.operands[operand], partial, bool(partial))


def _result_placement(strategy: Strategy, result: int) -> Placement:
    partial = strategy.partials[result]
    return Placement(strategy.results[result], partial, bool(partial) and may_scatter(strategy))
