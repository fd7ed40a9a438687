"""Visit the equations of a jaxpr at every depth."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs.calls import bodies


def distinct_bodies(jaxpr: Jaxpr) -> Iterator[Jaxpr]:
    """Yield ``jaxpr`` and the bodies below it, breadth first. A shared body comes once."""
    pending, seen = [jaxpr], {id(jaxpr)}
    for outer in pending:  # it grows as it is read
        yield outer
        for eqn in outer.eqns:
            for body in bodies(eqn):
                if id(body) not in seen:
                    seen.add(id(body))
                    pending.append(body)


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yield the equations of :func:`distinct_bodies`. Saved plans number scans in this order."""
    return (eqn for body in distinct_bodies(jaxpr) for eqn in body.eqns)


def inner_jaxprs(eqn: Eqn) -> list[Jaxpr]:
    """All jaxprs among the parameters of ``eqn``: its bodies, but also a kernel's, for example."""
    values = [v for p in eqn.params.values() for v in (p if isinstance(p, tuple) else (p,))]
    return [value for value in values if compat.is_jaxpr(value)]


def eqns_within(eqn: Eqn, below: Callable[[Eqn], list[Jaxpr]] = inner_jaxprs) -> Iterator[Eqn]:
    """Yield ``eqn``, and then :func:`all_eqns` of each jaxpr ``below`` it."""
    yield eqn
    for inner in below(eqn):
        yield from all_eqns(inner, below)


def all_eqns(jaxpr: Jaxpr, below: Callable[[Eqn], list[Jaxpr]] = inner_jaxprs) -> Iterator[Eqn]:
    """Yield the equations at every depth in program order. A shared body comes once a call."""
    for eqn in jaxpr.eqns:
        yield from eqns_within(eqn, below)


def avals_within(eqn: Eqn) -> Iterator[Any]:
    """Yield the types of all that ``eqn`` and the jaxprs within it read and write."""
    return (atom.aval for each in eqns_within(eqn) for atom in (*each.invars, *each.outvars))


def trips_of(eqn: Eqn) -> int:
    """How often a body runs each time that ``eqn`` does. A ``while`` counts once."""
    return int(eqn.params["length"]) if eqn.primitive.name == "scan" else 1


def counted_eqns(jaxpr: Jaxpr, count: int = 1) -> Iterator[tuple[Eqn, int]]:
    """Yield each of :func:`all_eqns` with how often it runs."""
    for eqn in jaxpr.eqns:
        yield eqn, count
        for inner in inner_jaxprs(eqn):
            yield from counted_eqns(inner, count * trips_of(eqn))
