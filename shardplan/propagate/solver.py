"""Run propagation steps from a worklist, round by round, to a fixed point.

The first sharding to reach a tensor wins, so the order of visits is part of the result. In a round,
a cursor sweeps the nodes in program order. When a step changes a slot, its neighbours that the
cursor has passed are revisited at once, depth first. Those ahead are left for the cursor. With
only y pinned, and all five nodes active:

    0: a = sin(x)
    1: b = cos(a)
    2: c = exp(a)
    3: d = b + y
    4: e = tanh(c)

The cursor passes 0, 1 and 2, and nothing changes. Node 3 shards b and d, and pushes 1. That shards
a, and pushes 0 and 2. Readers pop first (see ``nodes.py``), so 2 shards c, whose reader is ahead of
the cursor. Then 0 shards x. The stack is empty, so the cursor moves on, and 4 shards e.

Two things keep this fast. The cursor skips a node unless it is *stale*: one of its slots or flows
has changed since its last visit. And steps are memoized, so repeated layers cost only look-ups.
"""

from __future__ import annotations

import numpy as np

from shardplan.graph.ir import Graph
from shardplan.propagate.factors import Flow, Update, step
from shardplan.propagate.nodes import NodeGraph
from shardplan.propagate.priorities import ROUNDS, at_priority, flows
from shardplan.rules import Rules
from shardplan.rules.rule import Rule
from shardplan.sharding.axes import Tiling, split, whole_prefix
from shardplan.sharding.tensor import Sharding


def propagate(graph: Graph, rules: Rules) -> list[Tiling]:
    """Return the tiling of each value, by its id."""
    nodes = NodeGraph(graph, rules)
    solver = _Solver(nodes)
    priorities = {dim.priority or 0 for pin in nodes.pins.values() for dim in pin.dims}
    for priority in sorted(priorities | {0}):
        for slot, pin in nodes.pins.items():
            current = solver.shardings[slot] if priority else None
            solver.shardings[slot] = at_priority(pin, current, priority)
        solver.run()
    tilings = [solver.shardings[slot].tiling for slot in nodes.slot_of_value]
    for op in graph.inputs + graph.outputs:
        (value,) = op.outs
        tilings[value] = at_boundary(graph.tensors[value].shape, tilings[value])
    return tilings


def at_boundary(shape: tuple[int, ...], tiling: Tiling) -> Tiling:
    """What a ``NamedSharding`` on the main function can hold: whole axes that divide evenly."""
    return tuple(whole_prefix(split(axes, size)[0]) for size, axes in zip(shape, tiling))


class _StepCache(dict[tuple[Sharding, ...], tuple[Update, ...]]):
    """``step`` for one rule and its flows, memoized. A hit is a plain dict look-up."""

    def __init__(self, rule: Rule, factor_flows: tuple[Flow, ...]) -> None:
        self.rule, self.flows = rule, factor_flows

    def __missing__(self, shardings: tuple[Sharding, ...]) -> tuple[Update, ...]:
        self[shardings] = updates = step(self.rule, self.flows, shardings)
        return updates


class _Solver:
    def __init__(self, nodes: NodeGraph) -> None:
        self.nodes = nodes
        free = {rank: Sharding.free(rank) for rank in set(nodes.ranks)}
        self.shardings = [free[rank] for rank in nodes.ranks]
        """Indexed by slot."""
        self.stale = bytearray(len(nodes.kind_of_node))
        """A flag for each node. ``bytearray.find`` skips the others at the speed of C."""
        self._kind_of_node: list[int] = nodes.kind_of_node.tolist()
        self._caches: dict[tuple[Rule, tuple[Flow, ...]], _StepCache] = {}
        self._outputs: list[tuple[_StepCache, list[int]]] = []
        for rule, slots in nodes.outputs:
            cache = self._cache(rule, ROUNDS - 1, has_shared_operand=False)
            if cache is not None:
                self._outputs.append((cache, slots))

    def run(self) -> None:
        nodes = self.nodes
        stale = np.frombuffer(self.stale, np.uint8)  # a writable view
        previous: list[_StepCache | None] = [None] * len(nodes.kinds)
        for round_ in range(ROUNDS):
            caches = [self._cache(rule, round_, shared) for rule, shared in nodes.kinds]
            flows_changed = np.array([new is not old for new, old in zip(caches, previous)], bool)
            stale |= flows_changed[nodes.kind_of_node]
            self._sweep(caches)
            previous = caches
        # A sweep can leave stale nodes behind it, such as the entry of a call. Repeat the last.
        while 1 in self.stale:
            self._sweep(previous)

    def _cache(self, rule: Rule, round_: int, has_shared_operand: bool) -> _StepCache | None:
        """None if the rule is inactive in this round."""
        factor_flows = flows(rule, round_, has_shared_operand)
        if not any(factor_flows):
            return None
        return self._caches.setdefault((rule, factor_flows), _StepCache(rule, factor_flows))

    def _sweep(self, cache_of_kind: list[_StepCache | None]) -> None:
        self._visit_outputs()
        # This is the hot loop: attributes are bound to locals, and Ragged.at is inlined.
        slots, slot_starts = self.nodes.slots
        neighbours, neighbour_starts = self.nodes.neighbours
        delayed_readers, kind_of_node = self.nodes.delayed_readers, self._kind_of_node
        shardings, stale = self.shardings, self.stale
        sharding_of = shardings.__getitem__
        on_stack = bytearray(len(stale))
        cursor = stale.find(1)
        while cursor >= 0:
            stack = [cursor]
            while stack:
                node = stack.pop()
                stale[node] = on_stack[node] = 0
                cache = cache_of_kind[kind_of_node[node]]
                if cache is None:
                    continue
                node_slots = slots[slot_starts[node] : slot_starts[node + 1]]
                before = tuple(map(sharding_of, node_slots))
                for tensor, sharding in cache[before]:
                    slot = node_slots[tensor]
                    if shardings[slot] is not before[tensor]:  # the node lists this slot twice
                        continue
                    shardings[slot] = sharding
                    for other in neighbours[neighbour_starts[slot] : neighbour_starts[slot + 1]]:
                        stale[other] = 1
                        if other <= cursor and other != node and not on_stack[other]:
                            on_stack[other] = 1
                            stack.append(other)
                    for other in delayed_readers.get(slot, ()):
                        stale[other] = 1
            cursor = stale.find(1, cursor + 1)
        self._visit_outputs()

    def _visit_outputs(self) -> None:
        """Propagate both ways between each returned value and the main function's result."""
        nodes, shardings = self.nodes, self.shardings
        for cache, slots in self._outputs:
            for tensor, sharding in cache[shardings[slots[0]], shardings[slots[1]]]:
                slot = slots[tensor]
                shardings[slot] = sharding
                for other in nodes.neighbours.at(slot) + nodes.delayed_readers.get(slot, []):
                    self.stale[other] = 1
