"""Find where a partial sum can stay partial, so that several are reduced as one.

Gradient accumulation is the case that matters most::

    total = 0
    for x in microbatches:           # x is sharded by rows
        g = transpose(x.T @ dy)      # each device has a partial sum
        total = total + g / 8

Every operation after the product is linear, and nothing else reads its result. So each device can
run them on its own partial sum, and one all-reduce after the loop replaces one in every trip.
*Linear* here means linear and safe for the shares, as ``rules/linearity.py`` decides.

A *sum tree* is such a set of linear operations. Its root is an *accumulator*: a loop's carry that
only linear operations lead round, or a result that the user wants ``unreduced``. Its *sources* are
the products and reductions at its leaves. Apart from accumulators, additions of two partial sums
form trees too. No tree depends on shardings.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from shardplan.graph.ir import Graph, Op
from shardplan.rules import TRAITS, Rules
from shardplan.rules.linearity import Positions, deferrable_positions
from shardplan.rules.rule import Kind


@dataclass(eq=False)
class SumTree:
    root: Op
    ops: dict[Op, Positions] = field(default_factory=dict)
    """Each operation, and the operands that it may read as partial sums."""
    sources: list[Op] = field(default_factory=list)
    """A sum or a scatter-add can be both a source and one of ``ops``."""


class SumTrees:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self._graph, self._rules = graph, rules
        self._cycles: dict[Op, dict[Op, Positions]] = {}
        """For each accumulator, the operations that lead from one trip's value to the next."""
        has_loops = any(map(is_carry, graph.ops))
        for op in reversed(self._ops) if has_loops else ():  # inner loops first
            if is_carry(op) and (cycle := self._cycle(op)):
                self._cycles[op] = cycle

    @cached_property
    def _ops(self) -> list[Op]:
        return list(self._graph.walk())

    @cached_property
    def _readers(self) -> dict[int, list[tuple[Op, int]]]:
        readers: dict[int, list[tuple[Op, int]]] = {}
        for value, op, position in self._graph.reads():
            readers.setdefault(value, []).append((op, position))
        return readers

    def accumulations(self) -> list[SumTree]:
        """The trees whose roots are accumulators."""
        outputs = [op for op in self._graph.outputs if op.signature.unreduced]
        if not self._cycles and not outputs:
            return []
        may_be_partial: set[int] = set()
        for op in self._ops:
            if op in self._cycles or self._is_source(op) or self._passes(op, may_be_partial):
                may_be_partial.update(filter(self._has_one_reader, op.outs))

        # Outer and later loops go first, since inner and earlier ones may belong to their trees.
        trees: list[SumTree] = []
        taken: set[Op] = set()
        for root in sorted([*self._cycles, *outputs], key=lambda op: -op.id):
            if root not in taken:
                tree = self._grow(root, may_be_partial)
                taken.update(tree.ops)
                if tree.sources:
                    trees.append(tree)
        return trees

    def additions(self) -> list[Op]:
        """The additions whose operands are both sources, or such additions in turn."""
        root, additions, summands = self._graph.root, [], set[int]()
        for op in self._ops:
            adds = TRAITS[op.signature.name].adds and (0, 1) in deferrable_positions(op.signature)
            joins = adds and all(root[value] in summands for value in op.ins)
            if joins:
                additions.append(op)
            if (joins or self._is_source(op)) and self._has_one_reader(op.outs[0]):
                summands.add(op.outs[0])
        return additions

    def _has_one_reader(self, value: int) -> bool:
        return len(self._readers.get(value, ())) == 1

    def _cycle(self, carry: Op) -> dict[Op, Positions]:
        """The operations from one trip's value of an accumulator to the next. Others have none."""
        value, *in_condition, _ = carry.outs
        if not deferrable_positions(carry.signature) or any(
            v in self._readers for v in in_condition
        ):
            return {}
        cycle: dict[Op, Positions] = {}
        while self._has_one_reader(value):
            ((op, position),) = self._readers[value]
            if op is carry:
                return cycle
            linear = [each for each in deferrable_positions(op.signature) if position in each]
            if not linear or (is_carry(op) and (position != 0 or op not in self._cycles)):
                break
            cycle[op], value = linear[0], op.outs[-1]  # of a carry, the value after its loop
        return {}

    def _is_source(self, op: Op) -> bool:
        signature = op.signature
        if len(op.outs) != 1 or signature.manual or signature.eqn is None:
            return False
        rule = self._rules[signature]
        return rule.additive and any(factor.kind is Kind.REDUCTION for factor in rule.factors)

    def _passes(self, op: Op, partial: set[int]) -> Positions:
        """The first set of operands that ``op`` is linear in and that has a ``partial`` value."""
        found = {k for k, value in enumerate(op.ins) if self._graph.root[value] in partial}
        if not found or is_carry(op):
            return ()
        linear = deferrable_positions(op.signature)
        return next((each for each in linear if not found.isdisjoint(each)), ())

    def _grow(self, root: Op, may_be_partial: set[int]) -> SumTree:
        """Walk back from ``root`` for as long as the values may be partial."""
        graph, tree, pending = self._graph, SumTree(root), [root]
        on_cycles: dict[Op, Positions] = {}
        while pending:
            op = pending.pop()
            if op in self._cycles:
                on_cycles |= self._cycles[op] | {op: (0, 1)}
            if self._is_source(op) and op not in tree.sources:
                tree.sources.append(op)
            positions = on_cycles.get(op) or self._passes(op, may_be_partial)
            if positions:
                tree.ops[op] = positions
            elif op.signature.unreduced:  # an output has no choice, so it is none of ``ops``
                positions = (0,)
            for value in (graph.root[op.ins[position]] for position in positions):
                writer = graph.producer[value]
                if writer is not None and writer not in tree.ops and value in may_be_partial:
                    pending.append(writer)
        return tree


def is_carry(op: Op) -> bool:
    return op.signature.params.get("role") == "carry"
