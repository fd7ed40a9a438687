"""Move a traced jaxpr to another abstract mesh: every type and equation remembers its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax.sharding import AbstractMesh, NamedSharding

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs.walk import equations
from shardplan.sharding.partition_spec import AnyMesh


class Remesher:
    """Replaces each mesh by what ``convert`` makes of it, and strips shardings from the types."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        self._convert = convert
        self._done: dict[int, Jaxpr] = {}
        self._contexts: dict[Any, Any] = {}
        self._aval = functools.cache(lambda aval: compat.aval_on_mesh(aval, convert))

    def jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if id(jaxpr) not in self._done:
            renamed: dict[Any, Any] = {}

            def atom(old: Any) -> Any:
                if isinstance(old, compat.Literal):
                    return compat.Literal(old.val, self._aval(old.aval))
                if old not in renamed:
                    renamed[old] = compat.Var(self._aval(old.aval))
                return renamed[old]

            eqns = []
            for eqn in jaxpr.eqns:
                if eqn.ctx not in self._contexts:
                    self._contexts[eqn.ctx] = compat.context_with_mesh(eqn, self._convert)
                wiring = [*map(atom, eqn.invars)], [*map(atom, eqn.outvars)]
                eqns += self.eqn(eqn.replace(*wiring, ctx=self._contexts[eqn.ctx]))
            consts = list(zip(map(atom, jaxpr.constvars), compat.consts_of(jaxpr)))
            invars, outvars = [*map(atom, jaxpr.invars)], [*map(atom, jaxpr.outvars)]
            self._done[id(jaxpr)] = compat.make_jaxpr(invars, outvars, eqns, jaxpr, consts)
        return self._done[id(jaxpr)]

    def eqn(self, eqn: Eqn) -> list[Eqn]:
        """Rewrite an equation whose variables and context have been moved already."""
        return [eqn.replace(params={key: self._param(value) for key, value in eqn.params.items()})]

    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        """Rewrite a parameter that is a sharding."""
        return sharding.update(mesh=self._convert(sharding.mesh))

    def _param(self, value: Any) -> Any:
        if isinstance(value, NamedSharding):
            return self.sharding(value)
        if isinstance(value, tuple) and any(map(compat.is_jaxpr, value)):
            moved = map(self._param, value)
            return type(value)(*moved) if hasattr(value, "_fields") else tuple(moved)
        return self.jaxpr(value) if compat.is_jaxpr(value) else value


def on_mesh_of_size(jaxpr: Jaxpr, mesh: AnyMesh | None) -> Jaxpr:
    """Put ``mesh`` in place of any mesh of another size that a constraint brought into ``jaxpr``.

    JAX traces what follows from a constraint under that constraint's mesh, and cannot lower an
    equation under a mesh of another size than the program's. None stands for a size not yet chosen.
    """
    target = AbstractMesh((), ()) if mesh is None else mesh.abstract_mesh

    def is_foreign(other: AnyMesh) -> bool:
        return not (other.empty or other.manual_axes) and other.size != target.size

    given = (eqn.params.get("sharding") for eqn in equations(jaxpr))
    if not any(isinstance(each, NamedSharding) and is_foreign(each.mesh) for each in given):
        return jaxpr
    return _KeepingPins(lambda other: target if is_foreign(other) else other).jaxpr(jaxpr)


class _KeepingPins(Remesher):
    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        """What the user wrote keeps its mesh. JAX's own parameters name no axes and no devices."""
        is_written = any(sharding.spec.partitions) or not isinstance(sharding.mesh, AbstractMesh)
        return sharding if is_written else super().sharding(sharding)
