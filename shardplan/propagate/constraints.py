"""Preparation for propagation: merge tied values, and apply sharding constraints.

Tied values, such as a loop's carry inside and outside its body, share a *slot*: one place that
holds one sharding. Some tied values are also *aliases*: one array, under the names that it has
inside and outside a branch or a kept call. Constraints and use counts look through aliases.
"""

from __future__ import annotations

from collections.abc import Iterable

from shardplan.graph.ir import Graph, Op
from shardplan.rules.signature import CONSTRAINT, EDGE, LINK, OUTPUT
from shardplan.sharding.tensor import Sharding

Pins = dict[int, Sharding]


def tie(graph: Graph, pins: Pins) -> tuple[list[int], list[int]]:
    """For each value, its slot and its ``original``, which is the earliest of its aliases.

    This is union-find, with the earliest value of a set as its representative. Pins move to the
    representative, in place. Two values with different pins are not merged.
    """
    parent = list(range(len(graph.tensors)))
    merged: list[int] = []

    def find(value: int) -> int:
        while parent[value] != value:
            parent[value] = parent[parent[value]]
            value = parent[value]
        return value

    def union(pairs: Iterable[tuple[int, int]]) -> list[int]:
        for pair in pairs:
            low, high = sorted(map(find, pair))
            pins_differ = low in pins and high in pins and pins[low] is not pins[high]
            if low == high or pins_differ:
                continue
            parent[high] = low
            merged.append(high)
            if high in pins:
                pins[low] = pins.pop(high)
        for value in sorted(merged):  # a parent precedes its child, so one pass flattens
            parent[value] = parent[parent[value]]
        return parent.copy()

    aliases = []
    for op in graph.ops:
        if op.signature.name == LINK and op.signature.params["role"] == "inline":
            aliases += [(op.ins[0], value) for value in op.outs]
    original = union(aliases)
    carried = [(graph.inputs[i].outs[0], graph.outputs[o].outs[0]) for i, o in graph.carried]
    return union(graph.ties + carried), original


def apply_constraints(
    graph: Graph, pins: Pins, slot: list[int], original: list[int]
) -> dict[Op, list[int]]:
    """Extend each sharding constraint from its result to its operand's other readers.

        t = sin(a)                                   # a is P("x", None)
        u = with_sharding_constraint(t, P(None, "x"))
        v = cos(t)

    Only u is pinned, so t and v would follow a. Unless t has a pin of its own:

    - A closed constraint pins t too, if every constraint on t agrees with it.
    - If t is the result of a call or a loop (``t = jit(sin)(a)``), that pin would reach into the
      body. So t stays free, and cos is redirected to read u.
    - If u is the only constraint on t and starts a chain of constraints, and cos comes after the
      last of them, cos is redirected to read the chain's result.

    In each case v follows a constraint, not a. Adds to ``pins``, and returns the new operands of
    each redirected operation. Only propagation sees those: the graph is not changed.
    """
    constraints = [op for op in graph.ops if op.signature.name == CONSTRAINT]
    if not constraints:
        return {}
    readers: dict[int, list[Op]] = {original[v]: [] for op in constraints for v in op.ins + op.outs}
    for op in graph.ops:
        for value in op.ins:
            if original[value] in readers and op.control is None and not _is_alias(op, original):
                readers[original[value]].append(op)
    redirected: dict[Op, list[int]] = {}

    def redirect(ops: list[Op], old: int, new: int) -> None:
        for op in ops:
            operands = redirected.get(op, op.ins)
            redirected[op] = [new if original[value] == old else value for value in operands]
        moved = set(ops)
        readers[old] = [op for op in readers[old] if op not in moved]
        readers[original[new]] += ops

    def constraints_on(value: int) -> list[Op]:
        return [op for op in readers[original[value]] if op.signature.name == CONSTRAINT]

    def end_of_chain(op: Op) -> Op:
        while True:
            users = readers[original[op.outs[0]]]
            if len(users) != 1 or users[0].signature.name != CONSTRAINT:
                return op
            op = users[0]

    for op in constraints:
        value, pin = original[redirected.get(op, op.ins)[0]], op.signature.pin
        assert pin is not None
        if slot[value] in pins:
            continue
        last = end_of_chain(op)
        if last is not op and constraints_on(value) == [op] and not constraints_on(last.outs[0]):
            later = [r for r in readers[value] if r.id > last.id and r.signature.name != OUTPUT]
            redirect([r for r in later if r.call is last.call], value, last.outs[0])
        if pin.is_closed and all(other.signature.pin is pin for other in constraints_on(value)):
            producer = graph.producer[value]
            while producer is not None and _is_alias(producer, original):
                producer = graph.producer[producer.ins[0]]
            if producer is not None and producer.signature.name in (EDGE, LINK):
                redirect([r for r in readers[value] if r is not op], value, op.outs[0])
            else:
                pins[slot[value]] = pin
    return redirected


def _is_alias(op: Op, original: list[int]) -> bool:
    return op.signature.name == LINK and original[op.ins[0]] == original[op.outs[0]]
