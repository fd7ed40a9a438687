"""A compiled program as a record, so that a plan's views can show it.

The compiler keeps no sharding for inner values, so the record lists only arguments and results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import jax
from jax.sharding import Mesh

from shardplan.audit.by_line import CostByLine
from shardplan.explain.live import header_of
from shardplan.program import Program
from shardplan.record import schema
from shardplan.record.listing_tables import Numbers
from shardplan.rules.signature import INPUT, OUTPUT
from shardplan.sharding.axes import Tiling, local_size, mesh_axes
from shardplan.sharding.tensor import Sharding
from shardplan.units import type_name


def record_of(
    program: Program, mesh: Mesh, placed: Sequence[jax.sharding.Sharding], priced: CostByLine
) -> schema.Record:
    """Make a record with no findings. ``placed`` has the shardings of arguments, then results."""
    first, traced = len(program.traced.refs), program.traced
    avals = [*program.signature.avals, *traced.jaxpr.out_avals[: len(traced.tags)]]
    given = len(program.signature.avals)
    ports = [*program.inputs[first:], *program.outputs]
    replaced = {given + out: index - first for index, out in (*program.state, *program.kept)}
    types, shardings = Numbers[schema.ArrayType](), Numbers[str]()
    arrays, operations, rows = [], [], []
    for row, (port, aval, sharding) in enumerate(zip(ports, avals, placed)):
        dtype, shape = getattr(aval, "dtype", "token"), getattr(aval, "shape", ())
        itemsize, tiling = getattr(dtype, "itemsize", 0), _tiling(sharding, shape, mesh)
        number, is_pinned = shardings[str(Sharding.closed(tiling))], port.written is not None
        arrays.append(
            schema.BoundaryArray(
                path=port.path,
                dtype=str(dtype),
                shape=shape,
                spec=tuple(tuple(axis.name for axis in axes) for axes in tiling),
                bytes=local_size(shape, tiling) * itemsize,
                value=row,
                pinned=is_pinned,
                donated=row < given and first + row in program.donated,
                replaces=replaced.get(row),
            )
        )
        name = INPUT if row < given else OUTPUT
        operations.append(schema.Operation(name, 0, (), (), number if is_pinned else None))
        rows.append(schema.Row(row, types[schema.ArrayType(str(dtype), shape, itemsize)], number))
    places = (schema.Place(program.locator.default, ""),)
    return schema.Record(
        header=replace(header_of(program, mesh), name=f"{program.options.name} under jax.jit"),
        fingerprint="",
        hardware=program.hardware,
        cost=priced.cost,
        search=None,
        unknown_primitives=(),
        findings=(),
        inputs=tuple(arrays[:given]),
        outputs=tuple(arrays[given:]),
        trees=schema.Trees((), 0, ()),
        collectives=priced.collectives,
        lines=priced.lines,
        memory=_memory(arrays[:given], priced.cost.peak_memory, program.locator.default),
        listing=schema.Listing(
            tuple(types), tuple(shardings), places, tuple(operations), tuple(rows)
        ),
        reasons=(schema.Reason(),) * len(rows),
    )


def _tiling(sharding: jax.sharding.Sharding, shape: tuple[int, ...], mesh: Mesh) -> Tiling:
    """Infer a tiling from where the shards lie, since a compiled sharding may name no axes."""
    if sharding.is_fully_replicated:
        return ((),) * len(shape)
    slices = sharding.devices_indices_map(shape)
    strides = {}
    for axis in mesh_axes(mesh.shape):
        neighbour = mesh.devices[tuple(int(name == axis.name) for name in mesh.axis_names)]
        starts = zip(slices[neighbour], slices[mesh.devices.flat[0]])
        strides[axis] = [(ours.start or 0) - (first.start or 0) for ours, first in starts]
    return tuple(
        tuple(sorted((a for a in strides if strides[a][dim]), key=lambda a: -strides[a][dim]))
        for dim in range(len(shape))
    )


def _memory(inputs: Sequence[schema.BoundaryArray], peak: int, source: str) -> schema.MemoryUse:
    """Split the peak into the arguments and the rest. The compiler reports no timeline."""
    live = [
        schema.Live(f"{port.path} {type_name(port.dtype, port.shape)}", source, port.bytes)
        for port in inputs
    ]
    if (rest := peak - sum(each.bytes for each in live)) > 0:
        live.append(schema.Live("temporaries and results", source, rest))
    return schema.MemoryUse((), tuple(sorted(live, key=lambda each: -each.bytes)))
