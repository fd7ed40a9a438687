"""JAX's ``reduced`` and ``unreduced`` axes on the arguments and results of a function.

Both are part of an array's type under Explicit axes. A ``reduced`` array is replicated, and only
its gradient differs. Of an ``unreduced`` one each device holds a term, and the value is their sum.
The planner sees neither tag. It is given the terms of an unreduced argument as one array, sharded
along a new first dimension, so that it places and prices the sum like any other::

    x: f32[8,16@y]{U:x}     becomes     terms: f32[4@x,8,16@y];  x = reduce_sum[axes=(0,)] terms

An unreduced result leaves the plan as such a stack too. It gets its tag back, like a reduced one,
with no communication.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.jaxprs.rebuild import rebuilt
from shardplan.sharding.partition_spec import AnyMesh


def tagged_spec(sharding: Any) -> PartitionSpec | None:
    """The spec of a sharding (or a spec itself), if it has reduced or unreduced axes."""
    spec = sharding.spec if isinstance(sharding, NamedSharding) else sharding
    return spec if isinstance(spec, PartitionSpec) and (spec.reduced or spec.unreduced) else None


def untagged(given: Any) -> Any:
    """A leaf of ``in_shardings`` or ``out_shardings`` without its tags."""
    spec = tagged_spec(given)
    if spec is None:
        return given
    plain = PartitionSpec(*spec.partitions)
    return given.update(spec=plain) if isinstance(given, NamedSharding) else plain


def of_argument(written: Any, own: PartitionSpec | None, where: str) -> PartitionSpec | None:
    """The tagged spec in which an argument enters, given its pin and its ``own`` tagged spec.

    As under ``jax.jit``, a pin cannot make an argument ``reduced``: that is up to its type.
    """
    pinned = tagged_spec(written)
    if own is None:
        return pinned if pinned is not None and pinned.unreduced else None
    if written is None:
        return own
    spec = written.spec if isinstance(written, NamedSharding) else written
    if isinstance(spec, PartitionSpec) and spec.unreduced == own.unreduced:
        tagged = own.reduced | own.unreduced
        if tagged.isdisjoint(jax.tree.leaves(spec.partitions)):
            return own.update(partitions=spec.partitions)
    raise ShardplanError(
        f"{where} has the spec {own}, but is pinned to {spec}. Give the pin the same reduced and "
        "unreduced axes, or remove it and call jax.reshard inside the function."
    )


def check(spec: PartitionSpec, mesh: AnyMesh | None, where: str) -> None:
    if mesh is None or not (spec.reduced | spec.unreduced) <= set(mesh.explicit_axes):
        raise ShardplanError(
            f"{where}: the reduced and unreduced axes of {spec} must be Explicit axes of the "
            "plan's mesh. Pass such a Mesh as `mesh`, or remove the tags with jax.reshard."
        )
    if PartitionSpec.UNCONSTRAINED in spec.partitions:
        raise ShardplanError(f"{where}: {spec} has both tags and open dimensions. Close them all.")
    if spec != PartitionSpec(*spec.partitions, reduced=spec.reduced, unreduced=spec.unreduced):
        raise ShardplanError(
            f"{where}: {spec} is not a sum, the only reduction that a plan can leave open. "
            "Finish it with jax.reshard."
        )


def stacked_spec(spec: PartitionSpec, order: Iterable[str]) -> PartitionSpec:
    """The spec of the stacked terms of an unreduced array. ``order`` is that of their axes."""
    return PartitionSpec(tuple(name for name in order if name in spec.unreduced), *spec.partitions)


def summing_terms(
    jaxpr: compat.Jaxpr, specs: Sequence[PartitionSpec | None], mesh: AnyMesh
) -> compat.Jaxpr:
    """Make ``jaxpr`` take a stack of terms for each unreduced input, and add them up first."""
    invars, sums = list(jaxpr.invars), []
    for index, (var, spec) in enumerate(zip(jaxpr.invars, specs)):
        if spec is not None and spec.unreduced:
            terms = math.prod(mesh.shape[name] for name in spec.unreduced)
            aval = compat.plain_aval(var.aval).update(shape=(terms, *var.aval.shape))
            (total,) = jax.make_jaxpr(lambda x: lax.reduce_sum(x, (0,)))(aval).eqns
            invars[index] = compat.Var(aval)
            sums.append(total.replace([invars[index]], [var]))
    return rebuilt(jaxpr, invars, jaxpr.outvars, sums + list(jaxpr.eqns))
