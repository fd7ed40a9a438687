"""Undo a flattening that only feeds elementwise work and reductions.

``jnp.vdot`` of two fields that are sharded as ``[{"x"}, {"y"}]`` flattens both. No sharding of the
flat vector matches those tiles, so both would be gathered. But the order of the elements does not
matter to what follows, and the same operations can run on the original dimensions::

    a:[4096] = reshape p:[64,64]          a:[64,64] = reshape p
    b:[4096] = mul a a             ->     b:[64,64] = mul a a
    c:[]     = reduce_sum[0] b            c:[]      = reduce_sum[0,1] b

A *region* is a connected set of flat values, here ``a`` and ``b``. It is unflattened only if every
operation that writes or reads one of them can do with the original dimensions.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardplan.graph.interning import Interner
from shardplan.graph.ir import Graph, Op
from shardplan.rules.elementwise import elementwise
from shardplan.rules.reductions import reduce
from shardplan.rules.registry import RULES, TRAITS
from shardplan.rules.rule import Kind
from shardplan.rules.signature import EDGE
from shardplan.sharding.axes import Shape, Tiling

Groups = tuple[tuple[int, ...], ...]
"""For each flat dimension, the sizes of the dimensions that were merged into it."""


@dataclass(eq=False)
class _Region:
    groups: Groups
    values: set[int] = field(default_factory=set)
    ops: dict[Op, None] = field(default_factory=dict)

    @property
    def merged(self) -> set[int]:
        return {dim for dim, sizes in enumerate(self.groups) if len(sizes) > 1}

    def dims(self, flat_dims: Iterable[int]) -> tuple[int, ...]:
        """The dimensions that these flat ones become."""
        starts = [sum(map(len, self.groups[:dim])) for dim in range(len(self.groups) + 1)]
        return tuple(new for dim in flat_dims for new in range(starts[dim], starts[dim + 1]))

    def shape(self, flat: Shape) -> Shape:
        """Unflatten a shape. A flat dimension of size one becomes several of size one."""
        return tuple(n if size > 1 else 1 for size, sizes in zip(flat, self.groups) for n in sizes)


def breaks_tiles(graph: Graph, tilings: Sequence[Tiling]) -> bool:
    """Whether a flattening that could be undone merges a sharded dimension into another."""

    def merges_shards(op: Op, groups: Groups) -> bool:
        shape, tiling = op.signature.operands[0].shape, tilings[op.ins[0]]
        is_minor = [
            position > 0 for sizes in groups if sizes != (1,) for position in range(len(sizes))
        ]
        long_dims = [axes for size, axes in zip(shape, tiling) if size > 1]
        return any(minor and axes for minor, axes in zip(is_minor, long_dims))

    return any(_regions(graph, [found for found in _flattenings(graph) if merges_shards(*found)]))


def unflatten(graph: Graph) -> None:
    """Give the values of every region their original dimensions, in place."""
    regions = list(_regions(graph, _flattenings(graph)))
    region_of = {value: region for region in regions for value in region.values}
    if not regions:
        return
    interner = Interner()
    for value, root in enumerate(graph.root):
        if root in region_of:
            aval = graph.avals[value]
            graph.avals[value] = aval.update(shape=region_of[root].shape(aval.shape), sharding=None)
            graph.tensors[value] = interner.tensor(graph.avals[value])
    edges = (op for op in graph.ops if op.signature.name == EDGE)
    changed = {op: region for region in regions for op in region.ops}
    changed |= {op: region_of[root] for op in edges if (root := graph.root[op.ins[0]]) in region_of}
    for op, region in changed.items():
        operands, results = (tuple(graph.tensors[v] for v in side) for side in (op.ins, op.outs))
        signature = replace(op.signature, operands=operands, results=results)
        if params := _new_params(op, region, results[0].shape):
            op.eqn = signature.eqn = op.eqn.replace(params=op.eqn.params | params)
            signature.params = signature.params | params
        op.signature = interner.signature(signature)


def _flattenings(graph: Graph) -> list[tuple[Op, Groups]]:
    reshapes = (op for op in graph.ops if _is_plain_reshape(op))
    found = ((op, _groups(*(t.shape for t in op.signature.tensors))) for op in reshapes)
    return [(op, groups) for op, groups in found if any(len(sizes) > 1 for sizes in groups)]


def _is_plain_reshape(op: Op) -> bool:
    return op.signature.name == "reshape" and op.signature.params["dimensions"] is None


def _groups(before: Shape, after: Shape) -> Groups:
    """Group the dimensions that a reshape merges. Return no groups if it also splits one."""
    left, groups = [size for size in before if size != 1], []
    for size in after:
        sizes: list[int] = []
        while left and math.prod(sizes) < size:
            sizes.append(left.pop(0))
        if math.prod(sizes) != size or not size:
            return ()
        groups.append(tuple(sizes) or (1,))
    return tuple(groups)


def _regions(graph: Graph, flattenings: Sequence[tuple[Op, Groups]]) -> Iterator[_Region]:
    readers: dict[int, list[Op]] = {}
    for value, op, _ in graph.reads() if flattenings else ():
        readers.setdefault(value, []).append(op)
    seen: set[int] = set()
    for op, groups in flattenings:
        if op.outs[0] not in seen and not op.signature.manual:
            region = _Region(groups)
            if _grow(graph, readers, region, op.outs[0]) and seen.isdisjoint(region.values):
                yield region
            seen |= region.values


def _grow(graph: Graph, readers: dict[int, list[Op]], region: _Region, start: int) -> bool:
    """Add all that is connected to ``start``, and return whether it can all be unflattened."""
    pending = [start]
    while pending:
        value = graph.root[pending.pop()]
        shape, producer = graph.tensors[value].shape, graph.producer[value]
        if value in region.values or not shape:
            continue
        region.values.add(value)
        fits = all(size in (1, math.prod(sizes)) for size, sizes in zip(shape, region.groups))
        if producer is None or not fits or len(shape) != len(region.groups):
            return False
        touching = [(producer, _joined_by_writer(producer, region))]
        touching += [(op, _joined_by_reader(op, region)) for op in readers.get(value, ())]
        for op, joined in touching:
            if joined is None:
                return False
            region.ops[op] = None
            pending += joined
    return True


def _is_elementwise(op: Op) -> bool:
    return RULES.get(op.signature.name) is elementwise and TRAITS[op.signature.name].folds_constants


def _joined_by_writer(op: Op, region: _Region) -> list[int] | None:
    """The values that must be unflattened with the result of ``op``, or None if it cannot be."""
    if _is_elementwise(op):
        return op.ins + op.outs
    if op.signature.name == "broadcast_in_dim":
        return [] if region.merged.isdisjoint(op.signature.params["broadcast_dimensions"]) else None
    return [] if _is_plain_reshape(op) else None


def _joined_by_reader(op: Op, region: _Region) -> list[int] | None:
    """The values that must be unflattened with an operand of ``op``, or None if it cannot be."""
    signature = op.signature
    if _is_elementwise(op):
        return op.ins + op.outs
    if RULES.get(signature.name) is reduce:  # an argmax or a custom reduction minds the order
        is_unordered = any(factor.kind is Kind.REDUCTION for factor in reduce(signature).factors)
        return [] if is_unordered and region.merged <= set(signature.params["axes"]) else None
    if signature.name == "dot_general":
        (left, right), batch = signature.params["dimension_numbers"]
        is_inner_product = left == right and batch[0] == batch[1] and region.merged <= set(left)
        return op.ins if is_inner_product else None
    return [] if _is_plain_reshape(op) else None


def _new_params(op: Op, region: _Region, result: Shape) -> dict[str, Any]:
    name, params = op.signature.name, op.signature.params
    if name == "reshape":
        return {"new_sizes": result}
    if name == "broadcast_in_dim":
        return {
            "shape": result,
            "broadcast_dimensions": region.dims(params["broadcast_dimensions"]),
        }
    if name == "dot_general":
        summed, batch = (region.dims(left) for left, _ in params["dimension_numbers"])
        return {"dimension_numbers": ((summed, summed), (batch, batch))}
    return {"axes": region.dims(params["axes"])} if RULES[name] is reduce else {}
