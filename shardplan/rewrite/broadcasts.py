"""Sink broadcasts back into the loops that ``jax.grad`` hoists them out of.

Outside the loop a causal mask is an array as large as the scores. Inside, its reader fuses it::

    m:[B,S,S] = broadcast t:[S,S]               ->     scan(lambda t, x: m = broadcast t; ...) t x
    scan(lambda m, x: ...) m x

The broadcast outside stays behind, for dead-code elimination.
"""

from __future__ import annotations

from collections.abc import Hashable

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Var
from shardplan.jaxprs import calls
from shardplan.jaxprs.rebuild import rebuilt


class BroadcastSinker:
    """Moves broadcasts into the loops that read them. It must be given the equations in order."""

    def __init__(self) -> None:
        self._broadcasts: dict[Var, Eqn] = {}
        self._bodies: dict[Hashable, Jaxpr] = {}

    def sunk(self, eqn: Eqn) -> Eqn:
        match eqn.primitive.name:
            case "broadcast_in_dim" if eqn.outvars[0].aval.size > eqn.invars[0].aval.size:
                self._broadcasts[eqn.outvars[0]] = eqn
            case "scan":
                return self._with_broadcasts(eqn, compat.scan_counts(eqn.params)[0])
            case "remat2":
                return self._with_broadcasts(eqn, len(eqn.invars))
        return eqn

    def _with_broadcasts(self, eqn: Eqn, constants: int) -> Eqn:
        """Move into the body of ``eqn`` the broadcasts that make its first operands."""
        found = {
            position: self._broadcasts[atom]
            for position, atom in enumerate(eqn.invars[:constants])
            if isinstance(atom, Var) and atom in self._broadcasts
        }
        if not found:
            return eqn
        (body,) = calls.bodies(eqn)
        key = body, *((i, b.invars[0].aval, *b.params.items()) for i, b in found.items())
        if key not in self._bodies:  # unrolled layers go on sharing one body
            invars, first = list(body.invars), []
            for position, broadcast in found.items():
                invars[position] = Var(broadcast.invars[0].aval)
                first.append(broadcast.replace([invars[position]], [body.invars[position]]))
            self._bodies[key] = rebuilt(body, invars, body.outvars, [*first, *body.eqns])
        operands = [found[i].invars[0] if i in found else x for i, x in enumerate(eqn.invars)]
        return eqn.replace(operands, params=calls.with_bodies(eqn, [self._bodies[key]]))
