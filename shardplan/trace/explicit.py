"""Turn a jaxpr that was traced under Explicit axes into one for Auto axes, with pins."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax.interpreters import batching
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs.walk import distinct_bodies
from shardplan.trace.remesh import Remesher

REQUESTS = ("out_sharding", "sharding")
"""The parameters that ask for a sharding. JAX fills in some, which a ``shard_map`` refuses."""


MAPPED_DIMS = "shardplan_mapped_dims"
"""A stand-in's parameter: how many leading dimensions ``vmap`` has added. They are left open."""


def _stand_in(name: str, key: str) -> compat.Primitive:
    """Make a stand-in for JAX's primitive of this name, which would make types Explicit again."""
    primitive = compat.Primitive(name)
    primitive.def_abstract_eval(lambda aval, **_: aval)

    def batch(_: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, int | None]:
        (x,), (dim,) = operands, dims
        if dim is None:
            return primitive.bind(x, **params), None
        params[key] = params[key].update(spec=PartitionSpec(None, *params[key].spec.partitions))
        params[MAPPED_DIMS] = params.get(MAPPED_DIMS, 0) + 1
        return primitive.bind(jnp.moveaxis(x, dim, 0), **params), 0

    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


_RESHARD = _stand_in("reshard", "dst_sharding")
_CONSTRAINT = _stand_in("sharding_constraint", "sharding")


def is_stand_in(eqn: Eqn) -> bool:
    """Whether ``eqn`` stands in for a pin, and so cannot be run."""
    return eqn.primitive in (_RESHARD, _CONSTRAINT)


def to_auto_axes(jaxpr: Jaxpr) -> Jaxpr:
    """Strip shardings from the types. ``reshard`` and ``out_sharding=`` remain, as pins."""
    return _ToAuto(_auto).jaxpr(jaxpr) if _has_explicit_axes(jaxpr) else jaxpr


def _has_explicit_axes(jaxpr: Jaxpr) -> bool:
    """Whether any type has Explicit axes, if only within an ``explicit_axes`` region."""
    for body in distinct_bodies(jaxpr):
        avals = {id(v.aval): v.aval for eqn in body.eqns for v in eqn.outvars}
        for aval in [*avals.values(), *(var.aval for var in body.invars)]:
            if isinstance(aval, compat.ShapedArray) and aval.sharding.mesh.explicit_axes:
                return True
    return False


def _auto(mesh: Any) -> Any:
    if AxisType.Explicit not in mesh.axis_types:
        return mesh
    types = tuple(AxisType.Auto if t == AxisType.Explicit else t for t in mesh.axis_types)
    return mesh.update(axis_types=types)


class _ToAuto(Remesher):
    def sharding(self, sharding: NamedSharding) -> NamedSharding:
        """A request keeps its mesh: only one on Explicit axes asks for anything."""
        return sharding

    def eqn(self, eqn: Eqn) -> list[Eqn]:
        (eqn,) = super().eqn(eqn)
        name, params, request = eqn.primitive.name, dict(eqn.params), None
        if name == "shard_map":
            params["mesh"] = _auto(params["mesh"])
        if name == "reshard" and params["dst_sharding"].mesh.explicit_axes:
            return [eqn.replace(primitive=_RESHARD)]
        if name == "sharding_constraint":
            return [_constraint(eqn)]
        for key in REQUESTS:
            if isinstance(params.get(key), NamedSharding):
                request, params[key] = params[key], None
        eqn = eqn.replace(params=params)
        # JAX passes an empty `sharding=` to many constants by itself; no user asked for that.
        if request is None or (is_empty(request) and "out_sharding" not in params):
            return [eqn]
        *others, result = eqn.outvars
        made = compat.Var(result.aval)
        pin = eqn.replace([made], [result], _RESHARD, {"dst_sharding": request}, frozenset())
        return [eqn.replace(outvars=[*others, made]), pin]


def _constraint(eqn: Eqn) -> Eqn:
    sharding = eqn.params["sharding"]
    if not isinstance(sharding, NamedSharding) or not sharding.mesh.explicit_axes:
        return eqn
    if sharding.mesh.auto_axes:  # it leaves the Explicit ones open, so its mesh must keep its types
        return eqn.replace(primitive=_CONSTRAINT)
    return eqn.replace(params=eqn.params | {"sharding": sharding.update(mesh=_auto(sharding.mesh))})


def is_empty(request: Any) -> bool:
    return isinstance(request, NamedSharding) and not any(request.spec.partitions)
