"""What the user's own collectives send inside a ``shard_map``, and what callbacks do."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan import compat
from shardplan.graph.normalize import UNSENT
from shardplan.rules import TRAITS
from shardplan.rules.signature import OpSignature
from shardplan.sharding.axes import Tiling, count, flat, in_view, merge, unused
from shardplan.sharding.traffic import ALL_REDUCE, REDUCE_SCATTER, Transfer, wire_bytes


def own_transfers(signature: OpSignature, operands: tuple[Tiling, ...]) -> tuple[Transfer, ...]:
    """The collectives that an operation makes however it is sharded. Most make none."""
    if (kind := TRAITS[signature.name].collective) is None:
        return ()
    names = signature.params.get("axes", signature.params.get("axis_name"))
    names = names if isinstance(names, tuple) else (names,)
    # The shard_map's mesh may be another view of the plan's, with names of its own.
    parts = in_view(compat.mesh_of(signature.eqn).shape, signature.manual)
    parts = parts or {axis.name: (axis,) for axis in signature.manual}
    axes = merge(axis for name in names for axis in parts.get(name, ()))
    groups = signature.params.get("axis_index_groups")
    devices = len(groups[0]) if groups else count(axes)
    sent = zip(signature.operands[: len(signature.results)], operands)
    return tuple(
        Transfer(kind, axes, wire_bytes(kind, devices, tensor.local_bytes(tiling)), tensor.dtype)
        for tensor, tiling in sent
        if devices > 1
    )


def handed_out(signature: OpSignature, results: tuple[Tiling, ...]) -> Iterator[Transfer]:
    """Yield the sums with zeros that take a callback's results from one device to the others."""
    for index, (tensor, tiling) in enumerate(zip(signature.results, results)):
        if index not in signature.params.get(UNSENT, ()):
            if any(tiling):
                yield Transfer.of(REDUCE_SCATTER, flat(tiling), tensor.nbytes)
            if idle := unused(signature.free, flat(tiling)):
                yield Transfer.of(ALL_REDUCE, idle, tensor.local_bytes(tiling))
