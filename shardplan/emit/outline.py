"""Put flattened calls back together. Call sites that were planned alike share one body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Literal
from shardplan.graph.ir import Call
from shardplan.jaxprs import calls
from shardplan.jaxprs.inline import free_atoms


class Outliner:
    def __init__(self) -> None:
        self._first: dict[int, Jaxpr] = {}
        """For each original body, the first one made of it. Most never get a second."""
        self._variants: dict[int, dict[Any, Jaxpr]] = {}

    def call(self, path: Sequence[Call], eqns: list[Eqn], outs: list[Any]) -> Eqn:
        """Make a ``jit`` of the equations that stood in the last call of ``path``.

        Its signature is whatever crosses its border now, so a reshard made on one side serves
        readers on the other.
        """
        # A literal that a caller passed in becomes an argument again, or no two sites would agree.
        passed = {id(a) for call in path for a in call.eqn.invars if type(a) is Literal}
        operands = [a for a in free_atoms(eqns) if type(a) is not Literal or id(a) in passed]
        names = {id(atom): compat.Var(atom.aval) for atom in operands if id(atom) in passed}
        if names:
            eqns = [eqn.replace([names.get(id(a), a) for a in eqn.invars]) for eqn in eqns]
        ins, original = [names.get(id(atom), atom) for atom in operands], path[-1].eqn
        body = self.body(ins, outs, eqns, calls.bodies(original)[0])
        return compat.call_eqn(original, body, operands, outs)

    def body(self, ins: Sequence[Any], outs: Sequence[Any], eqns: list[Eqn], like: Jaxpr) -> Jaxpr:
        """Make a jaxpr of these equations, or reuse one that differs only in its variables."""
        made = compat.make_jaxpr(ins, outs, eqns, like)
        first = self._first.setdefault(id(like), made)
        if first is made:
            return made
        if id(like) not in self._variants:
            self._variants[id(like)] = {_key(first): first}
        return self._variants[id(like)].setdefault(_key(made), made)


def _key(jaxpr: Jaxpr) -> Any:
    numbers: dict[Any, int] = {}

    def number(atom: Any) -> Any:
        if type(atom) is Literal:
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbers.setdefault(atom, len(numbers))

    def params(eqn: Eqn) -> Any:
        """A key for the parameters. They are a shared object unless they hold new bodies."""
        has_bodies = eqn.primitive.name in calls.WITH_BODIES
        return _identity(tuple(eqn.params.values())) if has_bodies else id(eqn.params)

    return (
        tuple((number(var), var.aval) for var in jaxpr.invars),
        tuple((e.primitive, params(e), *map(number, e.invars + e.outvars)) for e in jaxpr.eqns),
        tuple(map(number, jaxpr.outvars)),
    )


def _identity(param: Any) -> Any:
    """A key for a parameter, by identity. Only the tuples around parameters are built anew."""
    return tuple(map(_identity, param)) if isinstance(param, tuple) else id(param)
