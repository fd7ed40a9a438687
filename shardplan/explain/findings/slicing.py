"""Waste that comes from how the program cuts and steps through its arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from shardplan.explain.findings.analysis import (
    StepTraffic,
    WasteAnalysis,
    as_spec,
    axes_name,
    idle_axes,
    with_axes,
)
from shardplan.graph.ir import Op
from shardplan.graph.naming import maker_of, operation_name
from shardplan.record.schema import Finding
from shardplan.report.folding import grouped
from shardplan.sharding.axes import Axes, count, flat

_LEAST_TO_PAD = 8
"""A dimension with fewer elements a device is not worth padding: it adds too much work."""
_SMALLEST_PART = 1 / 16
"""A thinner slice of a dimension is a boundary or a shift, which has to cross shards."""
_INTERLEAVE = (
    "If the order of the rows is free, give every trip rows from every device: "
    "x.reshape(-1, trips, *x.shape[1:]).swapaxes(0, 1)."
)
_UNSHARD = "Where it is made, leave dimension 0 unsharded."


def padding(analysis: WasteAnalysis) -> Iterator[Finding]:
    """Report sizes that their axes do not divide, and so keep arguments or results unsharded."""
    for (size, axes), op in _uneven(analysis).items():
        pieces = count(axes)
        ports = [port for port in analysis.paths if _is_whole_on(analysis, port, size, axes)]
        if not ports:  # the size arises inside, as a stencil's does
            continue
        moves = analysis.moves(functools.partial(_regroups, analysis, size))
        held = sum(analysis.held(port) for port in ports if port not in analysis.carried_out)
        analysis.blame(moves)
        analysis.explained.update(ports, [op])
        yield analysis.finding(
            "padding",
            op,
            f"The {pieces} devices of {axes_name(axes)} do not divide the size {size}, so "
            f"{analysis.names(ports)} cannot be sharded on it.",
            f"Pad that dimension to {size + -size % pieces}.",
            analysis.ceiling(moves, memory=held * (1 - 1 / pieces)),
        )


def _uneven(analysis: WasteAnalysis) -> dict[tuple[int, Axes], Op]:
    """Sizes that are cut unevenly or not at all, each with the operation to name for it."""
    graph = analysis.graph
    found: dict[tuple[int, Axes], Op] = {}
    for op in sorted(graph.walk(), key=lambda op: op.signature.pin is None):
        for value in op.outs:
            for size, axes in zip(graph.tensors[value].shape, analysis.tilings[value]):
                if size > count(axes) and size % count(axes):
                    found.setdefault((size, axes), op)
    sizes = {size for size, _ in found}
    for port in analysis.paths:
        tensor, tiling = port.signature.results[0], analysis.tilings[port.outs[0]]
        idle = idle_axes(port, flat(tiling))
        if idle and with_axes(tensor, tiling, idle, range(len(tiling))) == tiling:
            size = max((n for n, axes in zip(tensor.shape, tiling) if not axes), default=0)
            if size >= _LEAST_TO_PAD * count(idle) and size not in sizes:
                found.setdefault((size, idle), port)
    return found


def _is_whole_on(analysis: WasteAnalysis, port: Op, size: int, axes: Axes) -> bool:
    tiling = analysis.tilings[port.outs[0]]
    return size in port.signature.results[0].shape and not set(axes) <= set(flat(tiling))


def _regroups(analysis: WasteAnalysis, size: int, move: StepTraffic) -> bool:
    """Whether a reshard changes the axes of a dimension of this size, which they do not divide."""
    step = move.step
    if step.ends is None or step.ins[0].partial:
        return False
    dims = zip(analysis.graph.tensors[step.ins[0].value].shape, *step.ends)
    return any(n == size and a != b and size % max(count(a), count(b)) for n, a, b in dims)


def scan_over_shards(analysis: WasteAnalysis) -> Iterator[Finding]:
    graph = analysis.graph

    def feeds_scan(move: StepTraffic) -> bool:
        link = move.step.op
        return link.signature.params.get("role") == "slice" and bool(
            analysis.tiling(link.ins[0])[0]
        )

    scans = analysis.moves(feeds_scan)
    for moves in analysis.by_line(scans):
        stacks = sorted(
            {graph.root[move.step.op.ins[0]] for move in moves},
            key=lambda value: -graph.tensors[value].nbytes,
        )
        better = {}
        for value in stacks:
            tensor, (first, *rest) = graph.tensors[value], analysis.tilings[value]
            better[value] = with_axes(tensor, ((), *rest), first, range(1, len(tensor.shape)))
        makers = {maker_of(graph, value): better[value] for value in stacks}
        pins = {op: tiling for op, tiling in makers.items() if op and op in analysis.paths}
        held = sum(graph.tensors[v].local_bytes(((), *analysis.tilings[v][1:])) for v in stacks)
        first = analysis.tilings[stacks[0]][0]
        fits = all(count(flat(better[v])) == count(flat(analysis.tilings[v])) for v in stacks)
        saving = analysis.trial(pins) if fits and len(pins) == len(stacks) else None
        if saving is not None and not analysis.matters(-saving.seconds):
            remedy = f"Shard another dimension instead, as {as_spec(better[stacks[0]])}."
        else:
            saving, remedy = None, _INTERLEAVE if _is_split_batch(analysis, stacks[0]) else _UNSHARD
        analysis.blame(moves)
        analysis.explained.update(move.step.op for move in moves)
        yield analysis.finding(
            "scan",
            moves[0].step.op,
            f"scan steps along dimension 0 of {analysis.label(stacks[0])}, which is sharded "
            f"over {axes_name(first)}, so it is moved between devices first.",
            remedy,
            saving or analysis.ceiling(moves, memory=held),
        )


def _is_split_batch(analysis: WasteAnalysis, stack: int) -> bool:
    """Whether the first two dimensions of ``stack`` were one, as they are for microbatches."""
    maker, shape = analysis.graph.producer[stack], analysis.graph.tensors[stack].shape
    if maker is None or maker.signature.name != "reshape" or len(shape) < 2:
        return False
    return maker.signature.operands[0].shape[:1] == (shape[0] * shape[1],)


def split_across_shards(analysis: WasteAnalysis) -> Iterator[Finding]:
    graph = analysis.graph
    cuts = {op: dim for op in graph.ops if (dim := _cut_dimension(analysis, op)) is not None}
    made = {value: op for op in cuts for value in op.outs}

    def cut_behind(move: StepTraffic) -> Op | None:
        step = move.step
        return step.op if step.op in cuts else made.get(step.ins[0].value) if step.hop else None

    crossing = analysis.moves(lambda move: cut_behind(move) and not move.step.ins[0].partial)
    behind = grouped(crossing, cut_behind)
    for ops in grouped(filter(None, behind), analysis.source).values():
        op, moves = ops[0], [move for each in ops for move in behind[each]]
        joins = op.signature.name == "concatenate"
        whole = op.outs[0] if joins else op.ins[0]
        analysis.blame(moves)
        yield analysis.finding(
            "split",
            op,
            f"The parts that {operation_name(op)} {'joins into' if joins else 'takes from'} "
            f"{analysis.label(whole)} do not follow the shards of its dimension {cuts[op]} "
            f"({axes_name(analysis.tiling(whole)[cuts[op]])}), so they cross devices.",
            "Keep the parts as separate arrays, or stack them on a dimension of their own.",
            analysis.ceiling(moves),
        )


def _cut_dimension(analysis: WasteAnalysis, op: Op) -> int | None:
    """The sharded dimension along which ``op`` takes apart, or joins, a few large parts."""
    if op.signature.name not in ("split", "slice", "concatenate"):
        return None
    joins = op.signature.name == "concatenate"
    whole, parts = (
        (op.outs[0], op.signature.operands) if joins else (op.ins[0], op.signature.results)
    )
    shape = analysis.graph.tensors[whole].shape
    for dim, (size, axes) in enumerate(zip(shape, analysis.tiling(whole))):
        least = min(part.shape[dim] for part in parts)
        if axes and max(count(axes), size * _SMALLEST_PART) <= least <= size / 2:
            return dim
    return None


def loop_flag(analysis: WasteAnalysis) -> Iterator[Finding]:
    """Report loops under ``vmap`` in which all devices exchange a stop flag in each trip."""

    def is_vote(move: StepTraffic) -> bool:
        call = move.block.call
        in_condition = call is not None and move.block.jaxpr is call.eqn.params.get("cond_jaxpr")
        return in_condition and move.step.op.signature.name == "reduce_or"

    for moves in analysis.by_line(analysis.moves(is_vote)):
        axes = moves[0].axes
        analysis.blame(moves)
        yield analysis.finding(
            "loop-flag",
            moves[0].step.op,
            f"The devices of {axes_name(axes)} exchange the stop flag of this while loop in every "
            "trip, and all wait for the slowest.",
            "If the lanes are independent, run the loop under jax.shard_map.",
            analysis.ceiling(moves),
        )
