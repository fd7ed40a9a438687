"""After propagation, decide which accumulators hold partial sums (see ``sums.py``).

An accumulator is left unreduced only over axes that do not shard it, so it takes no more memory
than propagation gave it. A search has other labels for that, and weighs the memory itself.
"""

from __future__ import annotations

from shardplan.algorithms import Strategy, Unreduced
from shardplan.graph.ir import Block, Graph, Op
from shardplan.schedule.build import assigned_tilings
from shardplan.schedule.choose import Strategies, may_scatter, price, result_route
from shardplan.schedule.hops import sent
from shardplan.schedule.routes import to_partial_sum
from shardplan.schedule.sums import SumTree, SumTrees, is_carry
from shardplan.sharding.axes import Axes, Tiling, count, flat, unused
from shardplan.sharding.traffic import ALL_REDUCE, wire_bytes

_ASSUMED_TRIPS = 8
"""The number of trips that is assumed for a ``while`` of unknown length."""


def deferred_sums(
    graph: Graph, strategies: Strategies, tilings: list[Tiling]
) -> list[Strategy | None]:
    """The strategies of the sum trees that save traffic, by operation id. The rest are None."""
    chosen: list[Strategy | None] = [None] * len(graph.ops)
    if trees := SumTrees(graph, strategies.rules).accumulations():
        assigned = assigned_tilings(graph, tilings, graph.read_counts())
        for tree in trees:
            for op, strategy in _Deferral(graph, strategies, assigned, tree).decide().items():
                chosen[op.id] = strategy
    return chosen


class _Deferral:
    def __init__(
        self, graph: Graph, strategies: Strategies, assigned: list[Tiling], tree: SumTree
    ) -> None:
        self.graph, self.strategies, self.assigned, self.tree = graph, strategies, assigned, tree
        self.total = tree.root.outs[-1]
        in_use = flat(axes for op in (tree.root, *tree.ops) for axes in assigned[op.outs[0]])
        self.idle = tuple(axis for axis in graph.mesh if unused((axis,), in_use) == (axis,))

    def decide(self) -> dict[Op, Strategy]:
        """Choose the tree's strategies, or none if one reduction at the end saves no traffic."""
        sources, saved = {}, 0.0
        for op in self.tree.sources:
            sources[op], saving = self._best_source(op)
            saved += saving * self._runs(op)
        axes = tuple(
            axis for axis in self.idle if any(axis in self._kept(s) for s in sources.values())
        )
        size = self.graph.tensors[self.total].local_bytes(self.assigned[self.total])
        reduced = unused(axes, self.tree.root.signature.unreduced)
        if not axes or saved <= wire_bytes(ALL_REDUCE, count(reduced), size):
            return {}
        return self._forward(sources, axes)

    def _runs(self, op: Op) -> float:
        """How often ``op`` runs for each reduction of the total."""
        inner, outer = (self.graph.block[value] for value in (op.outs[0], self.total))
        return _assumed_trips(inner) / max(1, _assumed_trips(outer))

    def _kept(self, strategy: Strategy) -> Axes:
        """The axes over which the result of a source can stay partial."""
        partial = strategy.partials[0] if may_scatter(strategy) else ()
        return tuple(axis for axis in partial if axis in self.idle)

    def _best_source(self, op: Op) -> tuple[Strategy, float]:
        """Choose a source's strategy if reductions are put off, with the bytes saved in a run."""
        operands = tuple((self.assigned[self.graph.root[value]],) for value in op.ins)
        target, tensor = self.assigned[op.outs[0]], op.signature.results[0]

        def reduced_now(strategy: Strategy) -> float:
            return price(strategy, operands, (target,))

        def reduced_later(strategy: Strategy) -> float:
            kept = self._kept(strategy)
            if not kept:
                return reduced_now(strategy)
            hops = to_partial_sum(
                tensor.shape, strategy.results[0], strategy.partials[0], target, kept
            )
            spared = sent(result_route(strategy, 0, target)) - sent(hops)
            return reduced_now(strategy) - spared * tensor.itemsize

        candidates = dict.fromkeys(self.strategies.candidates(op.signature, operands, (target,)))
        best = min(candidates, key=reduced_later)
        return best, min(map(reduced_now, candidates)) - reduced_later(best)

    def _forward(self, sources: dict[Op, Strategy], axes: Axes) -> dict[Op, Strategy]:
        """Pass the partial axes on from the sources. Accumulators have all of ``axes``."""
        graph, tree = self.graph, self.tree
        chosen = {op: strategy for op, strategy in sources.items() if self._kept(strategy)}
        partial = {op.outs[0]: self._kept(strategy) for op, strategy in chosen.items()}
        for op in filter(tree.ops.__contains__, graph.walk()):
            arriving = flat(partial.get(graph.root[op.ins[k]], ()) for k in tree.ops[op])
            kept = tuple(axis for axis in axes if is_carry(op) or axis in arriving)
            if kept:
                reducing = sources.get(op) or self.strategies.following(
                    op.signature, len(op.ins), self.assigned[op.outs[0]]
                )
                strategy = self.strategies.on_partial_sums(reducing, Unreduced(tree.ops[op], kept))
                if strategy is None:
                    return {}
                chosen[op] = strategy
                partial |= dict.fromkeys(op.outs, self._kept(strategy))
        return chosen


def _assumed_trips(block: Block) -> int:
    return block.trips * (_ASSUMED_TRIPS if block.unbounded else 1)
