"""A jaxpr as one list of equations, with its ``jit`` calls opened, and the way back.

A loop's edge may fall in the middle of a call, so calls are opened. Each equation remembers the
calls that it stood in, and is put back into them at the end: reports find the user's line there.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax import lax
from jax.sharding import NamedSharding

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Literal, Var
from shardplan.rewrite.broadcasts import BroadcastSinker
from shardplan.rewrite.parts.preparing import Preparer
from shardplan.rewrite.safety import Change, allows
from shardplan.rules import TRAITS
from shardplan.rules.traits import LocalShapes
from shardplan.rules.work import signature_of
from shardplan.trace import calls
from shardplan.trace.source import line_of


class Placed(NamedTuple):
    eqn: Eqn
    calls: tuple[Eqn, ...]
    """The opened calls around it, outermost first. Each call site is an object of its own."""


@dataclass(eq=False)
class Node:
    eqn: Eqn
    calls: tuple[Eqn, ...]
    bodies: tuple[Flat, ...]

    def __post_init__(self) -> None:
        self.name: str = self.eqn.primitive.name
        self.reads = [atom for atom in self.eqn.invars if type(atom) is not Literal]
        self.has_effects = not allows(self.eqn, Change.REPEAT)
        self.trips: int = self.eqn.params["length"] if self.name == "scan" else 1
        self.flops: float = self.trips * sum(body.flops for body in self.bodies)
        if (count := TRAITS[self.name].flops) is not None:
            signature = signature_of(self.eqn)
            self.flops = count(signature, LocalShapes(tuple(t.shape for t in signature.tensors), 1))

    @property
    def source(self) -> str | None:
        return next(filter(None, map(line_of, (self.eqn, *reversed(self.calls)))), None)


class Flat:
    def __init__(self, invars: Sequence[Var], outvars: Sequence[Any], nodes: list[Node]) -> None:
        self.invars, self.outvars, self.nodes = list(invars), list(outvars), nodes
        self.results = [atom for atom in outvars if type(atom) is not Literal]
        self.flops: float = sum(node.flops for node in nodes)
        self.producer = {var: i for i, node in enumerate(nodes) for var in node.eqn.outvars}
        self.readers: dict[Var, list[int]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for var in node.reads:
                self.readers[var].append(index)

    @functools.cached_property
    def feeds_flops(self) -> list[bool]:
        """For each node, whether a contraction depends on it."""
        feeds = [False] * len(self.nodes)
        for index, node in reversed(list(enumerate(self.nodes))):
            for var in node.reads if feeds[index] or node.flops else ():
                if var in self.producer:
                    feeds[self.producer[var]] = True
        return feeds

    def work(self, node: Node) -> float:
        """Its FLOPs, or in code that has no contraction the elements that it writes."""
        return node.flops if self.flops else sum(map(elements, node.eqn.outvars))


def elements(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def nbytes(atom: Any) -> int:
    return elements(atom) * atom.aval.dtype.itemsize if hasattr(atom.aval, "dtype") else 0


def flatten(jaxpr: Jaxpr) -> Flat:
    return _Flattener().flat(jaxpr)


class _Flattener:
    def __init__(self) -> None:
        self._done: dict[int, tuple[Jaxpr, Flat]] = {}
        self._sinker = BroadcastSinker()

    def flat(self, jaxpr: Jaxpr) -> Flat:
        if id(jaxpr) not in self._done:
            opened: list[Placed] = []
            preparer = Preparer(self._sinker, zip(jaxpr.constvars, compat.consts_of(jaxpr)))
            outvars = _open(jaxpr, {}, (), opened, preparer)
            ready = [Placed(new, path) for eqn, path in opened for new in preparer.prepared(eqn)]
            nodes = [Node(eqn, path, self._bodies(eqn)) for eqn, path in _live(ready, outvars)]
            self._done[id(jaxpr)] = jaxpr, Flat(jaxpr.invars, outvars, nodes)
        return self._done[id(jaxpr)][1]

    def _bodies(self, eqn: Eqn) -> tuple[Flat, ...]:
        has_bodies = eqn.primitive.name in calls.WITH_BODIES - calls.FLATTENED_CALLS
        return tuple(map(self.flat, calls.bodies(eqn))) if has_bodies else ()


def _open(
    jaxpr: Jaxpr, env: dict[Var, Any], path: tuple[Eqn, ...], out: list[Placed], known: Preparer
) -> list[Any]:
    """Append the equations of ``jaxpr`` to ``out``. Those of a call get fresh variables."""

    def read(atom: Any) -> Any:
        return atom if type(atom) is Literal else env.get(atom, atom)

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "jit":
            body = eqn.params["jaxpr"]
            pinned = _pinned(eqn, operands, eqn.params["in_shardings"], path, out)
            inner = dict(zip(body.invars, pinned))
            for var, array in zip(body.constvars, body.consts):
                inner[var] = Var(var.aval)
                known.constants[inner[var]] = array
                holder = compat.make_jaxpr([], [var], [], body, [(var, array)])
                out.append(Placed(compat.call_eqn(eqn, holder, [], [inner[var]]), path))
            results = _open(body, inner, (*path, eqn.replace()), out, known)
            results = _pinned(eqn, results, eqn.params["out_shardings"], path, out)
        elif eqn.primitive.name in calls.FLATTENED_CALLS and not calls.bodies(eqn)[0].constvars:
            (body,) = calls.bodies(eqn)
            results = _open(
                body, dict(zip(body.invars, operands)), (*path, eqn.replace()), out, known
            )
        else:
            results = [Var(var.aval) for var in eqn.outvars]
            out.append(Placed(eqn.replace(operands, results), path))
        env.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


def _pinned(
    call: Eqn, atoms: list[Any], shardings: Sequence[Any], path: tuple[Eqn, ...], out: list[Placed]
) -> list[Any]:
    """The shardings at the boundary of a ``jit``, as constraints."""
    atoms = list(atoms)
    for index, sharding in enumerate(shardings):
        if isinstance(sharding, NamedSharding):
            site = call.replace([atoms[index]], [Var(atoms[index].aval)])
            pin = functools.partial(lax.with_sharding_constraint, shardings=sharding)
            (eqn,) = compat.traced_in_place_of(site, pin).eqns
            eqn = eqn.replace(site.invars, site.outvars, source_info=call.source_info)
            out.append(Placed(eqn, path))
            atoms[index] = site.outvars[0]
    return atoms


def _live(placed: Sequence[Placed], outvars: Sequence[Any]) -> list[Placed]:
    needed, kept = set(map(id, outvars)), []
    for each in reversed(placed):
        if compat.has_side_effects(each.eqn) or not needed.isdisjoint(map(id, each.eqn.outvars)):
            kept.append(each)
            needed.update(map(id, each.eqn.invars))
    return kept[::-1]


def assemble(
    invars: Sequence[Var], outvars: Sequence[Any], placed: Sequence[Placed], like: Jaxpr
) -> Jaxpr:
    """A jaxpr of these equations, with the constants of ``like``."""
    consts = list(zip(like.constvars, compat.consts_of(like)))
    return compat.make_jaxpr(invars, outvars, in_calls(placed, outvars), like, consts)


def in_calls(placed: Sequence[Placed], outvars: Sequence[Any], depth: int = 0) -> list[Eqn]:
    """The equations, with each run of those from one call back in a call."""

    def site(each: Placed) -> int | None:
        return id(each.calls[depth]) if len(each.calls) > depth else None

    runs = [(key, list(run)) for key, run in itertools.groupby(placed, site)]
    needed, backwards = set(map(id, outvars)), []
    for key, run in reversed(runs):
        if key is None:
            backwards += [each.eqn for each in reversed(run)]
        else:
            results = [var for each in run for var in each.eqn.outvars if id(var) in needed]
            operands, like = list(_read_from_outside(run)), run[0].calls[depth]
            eqns = in_calls(run, results, depth + 1)
            body = compat.make_jaxpr(operands, results, eqns, calls.bodies(like)[0])
            if like.primitive.name == "jit":
                backwards.append(compat.call_eqn(like, body, operands, results))
            else:
                params = calls.with_bodies(like, [body])
                backwards.append(like.replace(operands, results, None, params, body.effects))
        needed.update(id(atom) for each in run for atom in each.eqn.invars)
    return backwards[::-1]


def _read_from_outside(run: Sequence[Placed]) -> Iterator[Var]:
    known: set[Var] = set()
    for each in run:
        for atom in each.eqn.invars:
            if type(atom) is not Literal and atom not in known:
                known.add(atom)
                yield atom
        known.update(each.eqn.outvars)
