"""A ``shard_map`` whose mesh is another view of the plan's devices: reshaped, or reordered.

What a ``shard_map`` computes depends on the shape of its mesh, and not on which device is where.
So it keeps its own axes and runs on the plan's devices, in the plan's order. The planner reads
its specs in terms of the plan's axes and sub-axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.errors import ShardplanError
from shardplan.jaxprs.rebuild import map_eqns
from shardplan.jaxprs.source import line_of
from shardplan.sharding.axes import Axes, flat, in_view, merge, mesh_axes
from shardplan.sharding.notation import bind
from shardplan.sharding.partition_spec import AnyMesh, from_partition_spec
from shardplan.sharding.tensor import Sharding


def on_devices_of(jaxpr: Jaxpr, mesh: AnyMesh | None) -> Jaxpr:
    """Make every ``shard_map`` in ``jaxpr`` use the devices in the order that ``mesh`` has."""

    def move(eqn: Eqn) -> Eqn:
        view = eqn.params["mesh"] if eqn.primitive.name == "shard_map" else None
        if not isinstance(view, Mesh):
            return eqn
        if isinstance(mesh, Mesh):
            theirs, ours = list(view.devices.flat), list(mesh.devices.flat)
            if theirs == ours:
                return eqn
            if set(theirs) != set(ours):
                raise ShardplanError(
                    f"shard_map at {line_of(eqn) or 'an unknown line'}: its mesh has the devices "
                    f"{_ids(view)}, but the plan's has {_ids(mesh)}. One program runs on one set "
                    "of devices: build both meshes from the same, or call it outside sp.jit."
                )
        return eqn.replace(params=eqn.params | {"mesh": view.abstract_mesh})

    return map_eqns(jaxpr, move)


def other_view(shard_map: Eqn, mesh: Mapping[str, int]) -> AnyMesh | None:
    """The mesh of a ``shard_map``, unless it has the axes of ``mesh``."""
    view = shard_map.params["mesh"]
    if mesh_axes(view.shape) == mesh_axes(mesh):
        return None
    where = f"shard_map at {line_of(shard_map) or 'an unknown line'}"
    _parts(view.shape, mesh, where)
    if compat.manual_axes(shard_map.params) != set(view.axis_names):
        raise ShardplanError(
            f"{where}: it leaves some axes of its mesh {dict(view.shape)} automatic, and the plan "
            f"is for {dict(mesh)}. Make all of its axes manual, or use one mesh."
        )
    return view


def names_other_axes(sharding: NamedSharding, mesh: Mapping[str, int]) -> bool:
    """Whether a constraint is on a reshape of ``mesh``. One with its names is read by name."""
    named = [name for name in jax.tree.leaves(sharding.spec.partitions) if isinstance(name, str)]
    return sharding.mesh.size == math.prod(mesh.values()) and not set(named) <= set(mesh)


def bind_in_view(
    pspec: PartitionSpec, view: Mapping[str, int], mesh: Mapping[str, int], rank: int, where: str
) -> Sharding:
    """Translate a spec in the axes of ``view`` into a sharding in those of ``mesh``."""
    parts, dims = _parts(view, mesh, where), []
    for dim in bind(from_partition_spec(pspec), view, rank, where).dims:
        dims.append(dim._replace(axes=merge(flat(parts[axis.name] for axis in dim.axes))))
    return Sharding(tuple(dims))


def _parts(view: Mapping[str, int], mesh: Mapping[str, int], where: str) -> dict[str, Axes]:
    parts = in_view(view, mesh_axes(mesh))
    if parts is None:
        raise ShardplanError(
            f"{where}: its mesh {dict(view)} cannot be made by splitting and joining the axes of "
            f"the plan's, {dict(mesh)}. Pass that mesh to sp.jit, or write this for the plan's."
        )
    return parts


def _ids(mesh: Mesh) -> str:
    ids = sorted(device.id for device in mesh.devices.flat)
    return str(ids) if len(ids) <= 16 else f"[{ids[0]}, {ids[1]}, ..., {ids[-1]}] ({len(ids)})"
