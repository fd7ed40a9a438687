"""One walk of the call graph, before it is flattened, that leaves fewer cases for the rest.

Every way of asking for a sharding becomes a ``pin`` equation, with the mesh axes of size one
removed. Compound primitives, and those with no rule, are replaced by what they lower to. The
pieces of a roll become one equation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import with_layout_constraint
from jax.sharding import NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.errors import ShardplanError
from shardplan.graph.expansions import is_looked_through, lowerings, simplified
from shardplan.graph.rolls import with_rolls
from shardplan.jaxprs import calls
from shardplan.jaxprs.source import line_of
from shardplan.log import LOGGER
from shardplan.rules import TRAITS
from shardplan.sharding.axes import flat, mesh_axes, unused
from shardplan.sharding.notation import bind
from shardplan.sharding.partition_spec import from_partition_spec
from shardplan.sharding.tensor import Sharding
from shardplan.trace import explicit, views

pin_p = compat.Primitive("shardplan_pin")
"""Marks a value with a ``Sharding``. It is read by the graph builder and never bound."""

INLINED = compat.Primitive("shardplan_inlined")
"""Stands for the equations of its ``jaxpr`` parameter, with no call around them."""

UNSENT = "shardplan_unsent"
"""A callback's parameter, which is never bound: the results that no other device is handed."""

_OF_ONE_TYPE = {"reshard": "explicit_axes", "sharding_constraint": "auto_axes"}
"""On a mesh with axes of both types, each of these leaves the other type's axes open."""


def normalize(
    jaxpr: Jaxpr,
    mesh: Mapping[str, int],
    *,
    inline_all: bool = False,
    expansions: bool = True,
    constraints: bool = True,
    platform: str | None = None,
) -> Jaxpr:
    """Turn the shardings in ``jaxpr`` into pins, and expand what the planner looks through.

    Args:
      inline_all: Drop custom derivatives and remat, for code that is never transformed.
      expansions: Apply ``graph.expansions``. Plans of format 1 were made without them.
      constraints: Make pins of them. If not, they are dropped; a ``shard_map`` keeps its specs.
      platform: Whose lowerings those follow. By default, JAX's default backend.
    """
    normalizer = _Normalizer(mesh, expansions, constraints, platform)
    if inline_all:
        kept = calls.CUSTOM_DERIVATIVES | {"remat2"}
        normalizer.rewrites |= dict.fromkeys(kept, lambda e: normalizer.inline(e, *calls.bodies(e)))
    return normalizer.jaxpr(jaxpr)


def as_slices(split: Eqn) -> list[Eqn]:
    """One ``slice`` for each result of a ``split``."""
    axis, start, pieces = split.params["axis"], 0, []
    for var in split.outvars:
        shape = var.aval.shape
        starts = tuple(start * (dim == axis) for dim in range(len(shape)))
        limits = tuple(first + size for first, size in zip(starts, shape))
        params = {"start_indices": starts, "limit_indices": limits, "strides": None}
        pieces.append(split.replace(outvars=[var], primitive=lax.slice_p, params=params))
        start = limits[axis]
    return pieces


class _Normalizer:
    def __init__(
        self, mesh: Mapping[str, int], expands: bool, constrains: bool, platform: str | None
    ) -> None:
        self.mesh, self.expands, self.constrains = mesh, expands, constrains
        self.platform = platform
        self.expanded: dict[Any, Jaxpr | None] = {}
        self.done: dict[int, tuple[Jaxpr, Jaxpr]] = {}
        self.rewrites: dict[str, Callable[[Eqn], list[Eqn]]] = {
            **dict.fromkeys(calls.WITH_BODIES, self.nested),
            "sharding_constraint": self.constraint,
            "reshard": self.reshard,
            "device_put": self.device_put,
            "slice": self.slice,
            "split": self.split,
            "concatenate": self.concatenate,
            "jit": self.jit,
            "while": self.loop,
            "shard_map": self.shard_map,
            "call_hi_primitive": self.high_primitive,
            "linear_solve": self.by_implementation,
            "shardplan_twins": self.by_implementation,
        }

    def jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if id(jaxpr) not in self.done:
            eqns: list[Eqn] = []
            for eqn in jaxpr.eqns:
                rewrite = self.rewrites.get(eqn.primitive.name)
                if rewrite is not None:
                    eqns += rewrite(eqn)
                elif self.expands and TRAITS[eqn.primitive.name].host_result:
                    eqns.append(_with_unsent_results(eqn, jaxpr))
                elif self.expands:
                    eqns += self.other(eqn)
                else:
                    eqns.append(eqn)
            if self.mesh:
                eqns = with_rolls(eqns, jaxpr.outvars)
            self.done[id(jaxpr)] = jaxpr, compat.with_eqns(jaxpr, eqns)
        return self.done[id(jaxpr)][1]

    def other(self, eqn: Eqn) -> list[Eqn]:
        """Expand an equation that has no rewrite of its own, or keep it if no expansion traces."""
        if (simpler := simplified(eqn)) is not None:
            body = _traced_like(eqn, simpler)
            if body is not None:  # it may hold the same primitive, so it is not walked again
                return [eqn.replace(primitive=INLINED, params={"jaxpr": body})]
        if not is_looked_through(eqn):
            return [eqn]
        key: Any = (
            eqn.primitive,
            eqn.ctx,
            *(atom.aval for atom in eqn.invars),
            *eqn.params.items(),
        )
        try:
            hash(key)
        except TypeError:
            key = id(eqn)
        if key not in self.expanded:
            functions = lowerings(eqn, self.mesh, self.platform or jax.default_backend())
            bodies = (_traced_like(eqn, _differentiated_as(eqn, fn)) for fn in functions)
            self.expanded[key] = next((body for body in bodies if body is not None), None)
        if self.expanded[key] is None:
            return [eqn]
        return self.inline(eqn, self.expanded[key])

    def nested(self, eqn: Eqn) -> list[Eqn]:
        return [calls.map_bodies(eqn, self.jaxpr)]

    def sharding(self, eqn: Eqn, pspec: PartitionSpec, atom: Any, view: Any = None) -> Sharding:
        """Bind ``pspec`` to the plan's mesh. ``view`` is its own mesh, if that is a reshape."""
        where = f"{eqn.primitive.name} at {line_of(eqn) or 'an unknown line'}"
        if pspec.unreduced:
            raise ShardplanError(
                f"{where}: {pspec} has unreduced axes, which a plan cannot hold. Reduce over them "
                "with psum inside a shard_map, or leave the reduction to the planner."
            )
        if view is None:
            return bind(from_partition_spec(pspec), self.mesh, atom.aval.ndim, where)
        return views.bind_in_view(pspec, view.shape, self.mesh, atom.aval.ndim, where)

    def pin(self, eqn: Eqn, sharding: Any, source: Any, target: Any) -> Eqn:
        pin = None
        # A copy to another memory runs as it was written, so its sharding always holds.
        is_copy = eqn.primitive.name == "device_put" and target not in eqn.outvars
        if not (self.constrains or is_copy):
            sharding = None
        if isinstance(sharding, NamedSharding):
            mesh = sharding.mesh
            view = mesh if views.names_other_axes(sharding, self.mesh) else None
            pin = self.sharding(eqn, sharding.spec, source, view)
            if mesh.explicit_axes and mesh.auto_axes and eqn.primitive.name in _OF_ONE_TYPE:
                names = getattr(mesh, _OF_ONE_TYPE[eqn.primitive.name])
                governed = mesh_axes({n: size for n, size in self.mesh.items() if n in names})
                dims = tuple(dim._replace(is_open=True) for dim in pin.dims)
                pin = Sharding(dims, unused(governed, flat(pin.tiling)))
            if mapped := eqn.params.get(explicit.MAPPED_DIMS):
                opened = (dim._replace(is_open=True) for dim in pin.dims[:mapped])
                pin = Sharding((*opened, *pin.dims[mapped:]))
        elif getattr(sharding, "is_fully_replicated", False):
            pin = self.sharding(eqn, PartitionSpec(), source)
        return eqn.replace([source], [target], pin_p, {"pin": pin}, frozenset())

    def constraint(self, eqn: Eqn) -> list[Eqn]:
        (source,), (target,) = eqn.invars, eqn.outvars
        if eqn.params["layout"] is None:
            return [self.pin(eqn, eqn.params["sharding"], source, target)]
        pinned = compat.Var(target.aval)
        layout = functools.partial(with_layout_constraint, layouts=eqn.params["layout"])
        laid_out = self.expand(eqn.replace([pinned]), layout)
        return [self.pin(eqn, eqn.params["sharding"], source, pinned), *laid_out]

    def reshard(self, eqn: Eqn) -> list[Eqn]:
        """Pin a ``reshard`` on Explicit axes. JAX itself puts one on Auto axes before a scatter.

        One that leaves a sum unreduced is no pin either: the planner places the reductions.
        """
        target = eqn.params["dst_sharding"]
        asks = target.mesh.explicit_axes and not target.spec.unreduced
        return [self.pin(eqn, target if asks else None, eqn.invars[0], eqn.outvars[0])]

    def device_put(self, eqn: Eqn) -> list[Eqn]:
        eqns = []
        for i, (source, target) in enumerate(zip(eqn.invars, eqn.outvars)):
            stays = source.aval.memory_space == target.aval.memory_space
            pinned = target if stays else compat.Var(source.aval)
            eqns.append(self.pin(eqn, eqn.params["devices"][i], source, pinned))
            if not stays:
                params = {key: (values[i],) for key, values in eqn.params.items()}
                eqns.append(eqn.replace([pinned], [target], params=params))
        return eqns

    def slice(self, eqn: Eqn) -> list[Eqn]:
        """Make an empty slice a constant: it is never sharded, though its operand may be."""
        aval = eqn.outvars[0].aval
        if 0 in aval.shape and isinstance(aval.dtype, np.dtype):
            return self.expand(eqn.replace([]), lambda: lax.full(aval.shape, 0, aval.dtype))
        return [eqn]

    def split(self, eqn: Eqn) -> list[Eqn]:
        if all(eqn.params["sizes"]):
            return [eqn]
        return [new for piece in as_slices(eqn) for new in self.slice(piece)]

    def concatenate(self, eqn: Eqn) -> list[Eqn]:
        parts = [atom for atom in eqn.invars if 0 not in atom.aval.shape]
        return [eqn.replace(parts) if 0 < len(parts) < len(eqn.invars) else eqn]

    def jit(self, eqn: Eqn) -> list[Eqn]:
        before, after = [], []
        invars, outvars = list(eqn.invars), list(eqn.outvars)
        for i, sharding in enumerate(eqn.params["in_shardings"]):
            if isinstance(sharding, NamedSharding):
                invars[i] = compat.Var(invars[i].aval)
                before.append(self.pin(eqn, sharding, eqn.invars[i], invars[i]))
        for i, sharding in enumerate(eqn.params["out_shardings"]):
            if isinstance(sharding, NamedSharding):
                outvars[i] = compat.Var(outvars[i].aval)
                after.append(self.pin(eqn, sharding, outvars[i], eqn.outvars[i]))
        return before + self.nested(eqn.replace(invars, outvars)) + after

    def shard_map(self, eqn: Eqn) -> list[Eqn]:
        view = views.other_view(eqn, self.mesh)
        pins = tuple(
            tuple(self.sharding(eqn, s, atom, view) for s, atom in zip(eqn.params[key], atoms))
            for key, atoms in (("in_specs", eqn.invars), ("out_specs", eqn.outvars))
        )
        return self.nested(eqn.replace(params=eqn.params | {"pins": pins}))

    def expand(self, eqn: Eqn, fn: Callable[..., Any]) -> list[Eqn]:
        with compat.tracing_for(atom.aval for atom in (*eqn.invars, *eqn.outvars)):
            jaxpr = compat.traced_in_place_of(eqn, fn)
        return self.inline(eqn, jaxpr)

    def inline(self, eqn: Eqn, body: Jaxpr) -> list[Eqn]:
        return [eqn.replace(primitive=INLINED, params={"jaxpr": self.jaxpr(body)})]

    def loop(self, eqn: Eqn) -> list[Eqn]:
        """Under ``vmap`` a loop has one flag per lane; make its ``any`` and ``select`` visible."""
        cond, body = calls.bodies(eqn)
        if not cond.outvars[0].aval.shape:
            return self.nested(eqn)
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]

        def loop(*operands: Any) -> list[Any]:
            def running(carry: list[Any]) -> Any:
                return compat.evaluate(cond, *operands[:first], *carry)[0]

            def advance(carry: list[Any]) -> list[Any]:
                flags = running(carry)
                return [
                    lax.select(lax.broadcast_in_dim(flags, old.shape, range(flags.ndim)), new, old)
                    for new, old in zip(
                        compat.evaluate(body, *operands[first:second], *carry), carry
                    )
                ]

            return lax.while_loop(lambda c: jnp.any(running(c)), advance, list(operands[second:]))

        return self.expand(eqn, loop)

    def high_primitive(self, eqn: Eqn) -> list[Eqn]:
        plain = functools.partial(compat.expand_high_primitive, eqn)
        return self.expand(eqn, _differentiated_as(eqn, plain))

    def by_implementation(self, eqn: Eqn) -> list[Eqn]:
        """Expand Lineax's solve, or a step on bits from a planned function that this one calls."""
        if eqn.primitive.name == "linear_solve" and "treedef" not in eqn.params:
            return [eqn]  # another library's primitive of that name
        plain = functools.partial(eqn.primitive.impl, **eqn.params)
        return self.expand(eqn, _differentiated_as(eqn, plain))


def _with_unsent_results(callback: Eqn, jaxpr: Jaxpr) -> Eqn:
    """Mark the results that stay on the device that called the host: only callbacks read them."""
    readers = [eqn for eqn in jaxpr.eqns if not TRAITS[eqn.primitive.name].host_result]
    needed = {id(atom) for eqn in readers for atom in eqn.invars} | set(map(id, jaxpr.outvars))
    unsent = frozenset(i for i, var in enumerate(callback.outvars) if id(var) not in needed)
    return callback.replace(params=callback.params | {UNSENT: unsent}) if unsent else callback


def _differentiated_as(eqn: Eqn, fn: Callable[..., Any]) -> Callable[..., list[Any]]:
    """Wrap ``fn`` so that its primitives are planned, but ``eqn`` itself is differentiated."""

    @jax.custom_jvp
    def expanded(*operands: Any) -> list[Any]:
        return list(fn(*operands))

    def original(*operands: Any) -> list[Any]:
        return compat.bind(eqn.primitive, operands, eqn.params)

    expanded.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return expanded


def _traced_like(eqn: Eqn, fn: Callable[..., Any]) -> Jaxpr | None:
    """The jaxpr of ``fn`` on the operands of ``eqn``, if it gives results of the same types."""
    try:
        jaxpr = compat.traced_in_place_of(eqn, fn)
    except Exception as error:  # a lowering is anyone's code, and the equation can run as it is
        LOGGER.debug("%s is not expanded: %r", eqn.primitive.name, error)
        return None
    wanted = [var.aval for var in eqn.outvars]
    fits = len(wanted) == len(jaxpr.out_avals) and all(
        map(compat.is_same_type, wanted, jaxpr.out_avals)
    )
    return jaxpr if fits else None
