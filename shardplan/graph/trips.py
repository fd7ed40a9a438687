"""How often each ``while`` loop of a graph is counted: as its counter or its user says, or once."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardplan.graph import counters
from shardplan.graph.counters import Apply, Carry, Expression
from shardplan.graph.ir import Block, Graph, Op, Trips
from shardplan.rules import TRAITS
from shardplan.rules.signature import CONSTANT, LINK
from shardplan.trace.expectations import stated_trips

_PASSING_LINKS = ("inline", "invariant", "enter", "pass")


def count_trips(graph: Graph) -> None:
    """Give each ``while`` its ``Trips``, and multiply the blocks within it by them."""
    _count_within(graph, graph.main, 1, ())


def _count_within(graph: Graph, block: Block, factor: int, used: tuple[int, ...]) -> None:
    """Count the loops in ``block``. ``used`` is the ``sp.expect`` that an outer loop has taken."""
    for op in block.ops:
        if op.control is None:
            continue
        trips, taken = Trips(1, "exact"), used
        if op.signature.name == "while":
            stated = stated_trips(op.eqn)
            trips = op.control.trips = _trips(graph, op, () if stated == used else stated)
            taken = stated if trips.basis == "stated" else used
        for body in op.control.bodies:
            body.trips *= factor * trips.times
            body.bases = block.bases | {trips.basis}
            _count_within(graph, body, factor * trips.times, taken)


def _trips(graph: Graph, loop: Op, stated: tuple[int, ...]) -> Trips:
    assert loop.control is not None
    carries = [link for link in loop.control.entering if link.signature.params["role"] == "carry"]
    slots = {value: slot for slot, link in enumerate(carries) for value in link.outs}
    found = counters.bound(
        functools.partial(_expression, graph, slots),
        loop.control.bodies[0].outs[0],
        [link.ins[0] for link in carries],
        [link.ins[1] for link in carries],
    )
    if found and found.is_exact:
        return Trips(found.trips, "exact")
    if stated:
        return Trips(min(stated[-1], found.trips) if found else stated[-1], "stated")
    return Trips(found.trips, "bound") if found else Trips(1, "unknown")


def _expression(graph: Graph, slots: dict[int, int], value: int) -> Expression:
    value = graph.root[value]
    op, tensor = graph.producer[value], graph.tensors[value]
    if value in slots:
        return Carry(slots[value])
    if op is None or op.signature.name == CONSTANT:
        return None if tensor.shape else _whole_number(graph.literals.get(value))
    name, traits = op.signature.name, TRAITS[op.signature.name]
    if name == LINK:
        passes = op.signature.params["role"] in _PASSING_LINKS and len(op.ins) == 1
        return Apply("same", op.ins) if passes else None
    if traits.votes:
        return Apply("vote", op.ins)
    if traits.casts:
        is_flag = [jnp.issubdtype(t.dtype, jnp.bool_) for t in (*op.signature.operands, tensor)]
        return Apply("same", op.ins) if len(set(is_flag)) == 1 else None
    if traits.keeps_elements and op.ins:
        return Apply("same", [op.ins[op.outs.index(value)]])
    return Apply(name, op.ins) if name in counters.FOLLOWED else None


def _whole_number(held: Any) -> int | None:
    """The value of a literal or a closed-over scalar, if that is a whole number."""
    number = getattr(held, "val", held)
    try:
        return None if np.iscomplexobj(number) or int(number) != number else int(number)
    except (TypeError, ValueError, OverflowError):  # a key, a tracer, NaN or infinity
        return None
