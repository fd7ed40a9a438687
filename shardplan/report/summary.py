"""The sentences and rows that the terminal report and the page both show."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from shardplan.cost.total import Cost
from shardplan.record.schema import BoundaryArray, Record, Rewrite, Sizes
from shardplan.report.caveats import is_upper_bound
from shardplan.report.folding import brief, fold_paths, grouped
from shardplan.report.text import kinds_line, mesh_name, plural, spec_source
from shardplan.units import format_bytes, format_seconds, type_name

_MOST_RUNNERS_UP = 3
_SAME = 0.002


class Verdict(NamedTuple):
    topic: str
    figure: str
    detail: str
    is_bad: bool = False


class PortRow(NamedTuple):
    """Arguments or results with one type and sharding, and paths that fold into one."""

    paths: str
    type: str
    spec: str
    bytes: int
    """The bytes of all these arrays on each device."""
    arrays: int
    first: BoundaryArray


def title(record: Record) -> str:
    count = math.prod(size for _, size in record.header.mesh)
    name, devices = record.header.name, plural(count, f"{record.hardware.name} device")
    mesh = _used_axes(record.header.mesh)
    return f"{name} on {mesh} ({devices})" if mesh else f"{name} on {devices}"


def _used_axes(sizes: Sizes) -> str:
    return mesh_name((name, size) for name, size in sizes if size > 1)


def memory_limit(record: Record) -> float:
    together = record.header.together
    held = together.held if together else 0
    return max(1, (record.header.memory_limit or record.hardware.memory) - held)


def verdict(record: Record) -> list[Verdict]:
    """The report's main figures. All are predicted, for one device and one call."""
    cost, limit = record.cost, memory_limit(record)
    time = f"compute {format_seconds(cost.compute_seconds)}, "
    if record.collectives:
        time += (
            f"communication {format_seconds(cost.communication_seconds)} "
            f"({format_bytes(cost.wire_bytes)} sent)"
        )
    else:
        time += "no communication"
    over = cost.peak_memory > limit
    memory = f"{cost.peak_memory / limit:.0%} of {format_bytes(limit)} a device: " + (
        f"DOES NOT FIT, by {format_bytes(cost.peak_memory - limit)}" if over else "fits"
    )
    if record.compiler:
        memory += f" ({record.compiler.upper()} memory model)"
    at_most = "at most " if is_upper_bound(record) else ""
    return [
        Verdict("Predicted time", at_most + format_seconds(cost.seconds), time),
        Verdict("Predicted peak", format_bytes(cost.peak_memory), memory, over),
        *_memory_kinds(record),
        *_pipeline(record),
        *_together(record),
        *_mfu(record),
        *_search(record),
    ]


def _memory_kinds(record: Record) -> list[Verdict]:
    """The rows on what is in memory, for a step that has a backward pass or uses the host."""
    kinds, on_host, rows = record.memory.kinds, record.cost.host_memory, []
    if kinds and (kinds.gradients or kinds.activations):
        rows.append(Verdict("At that peak", "", kinds_line(kinds)))
    if on_host:
        limit = record.hardware.host_memory
        over = limit is not None and on_host > limit
        detail = f"of {format_bytes(limit)} for each device" if limit else "for each device"
        rows.append(Verdict("On the host", format_bytes(on_host), detail, over))
    return rows


def _pipeline(record: Record) -> list[Verdict]:
    """The row that describes a pipeline, if there is one. All stages need the same memory."""
    if (pipeline := record.rewrites.pipeline) is None:
        return []
    devices = math.prod(size for _, size in record.header.mesh) // pipeline.stages
    detail = (
        f"along {pipeline.axis}, with {pipeline.microbatches} microbatches and "
        f"{plural(pipeline.repeats, 'repeat')}; the bubble is {pipeline.bubble:.0%} of the ticks; "
        f"a stage peaks at {format_bytes(devices * record.cost.peak_memory)} of memory on its "
        f"{plural(devices, 'device')}"
    )
    return [Verdict("Pipeline", f"{pipeline.stages} stages", detail)]


def _together(record: Record) -> list[Verdict]:
    together = record.header.together
    if together is None or not together.others:
        return []
    others = ", ".join(dict.fromkeys(together.others))
    if not together.held:
        return [Verdict("Planned with", "", others)]
    detail = f"{others}: that much of other steps' arrays comes off the memory limit"
    return [Verdict("Planned with", format_bytes(together.held), detail)]


def main_rewrites(record: Record, most: int) -> list[Rewrite]:
    """Pick the largest rewrite of each kind, then the largest of the rest, in their order."""
    firsts = [group[0] for group in grouped(record.changes, lambda each: each.kind).values()]
    chosen = sorted(record.changes, key=lambda each: each not in firsts)[:most]
    return [each for each in record.changes if each in chosen]


def _mfu(record: Record) -> list[Verdict]:
    if not record.mfu:
        return []
    figure = f"{record.mfu:.1%}" if record.mfu >= 0.001 else "<0.1%"
    return [Verdict("Predicted MFU", figure, "of peak FLOP/s, without recomputed or repeated work")]


def _search(record: Record) -> list[Verdict]:
    if record.search is None:
        return []
    bound = f"above the lower bound of {format_seconds(record.search.lower_bound)}"
    rows = [Verdict("Search gap", f"{record.search.gap:z.1%}", bound)]
    costs, meshes = [record.cost], {_used_axes(record.header.mesh)}
    for other in record.search.runners_up:
        mesh, cost = _used_axes(other.sizes), other.cost
        if mesh in meshes or (cost and any(_is_same_plan(cost, seen) for seen in costs)):
            continue
        meshes.add(mesh)
        if cost is None:
            rows.append(Verdict("Other mesh", "no fit", mesh))
        else:
            costs.append(cost)
            detail = f"{mesh}, peak {format_bytes(cost.peak_memory)}"
            rows.append(Verdict("Other mesh", format_seconds(cost.seconds), detail))
    return rows[: 1 + _MOST_RUNNERS_UP]


def _is_same_plan(a: Cost, b: Cost) -> bool:
    """Whether two costs are equal, as on meshes that only name the same devices differently."""
    figures = ("seconds", "flops", "wire_bytes", "peak_memory")
    return all(math.isclose(getattr(a, f), getattr(b, f), rel_tol=_SAME) for f in figures)


def unsearched(questions: Sequence[str]) -> str:
    return f"To see {' and '.join(questions)}, read plan.findings, which searches again."


def no_waste(record: Record) -> str:
    """Say that no waste was found, and suggest a search if that might still gain."""
    cost = record.cost
    may_gain = record.search is None and cost.seconds > 1.1 * cost.compute_seconds
    hint = " With fewer pins, search=True may find a faster plan." if may_gain else ""
    return "No waste found." + hint


def port_rows(record: Record, *, full: bool) -> list[PortRow]:
    """The arguments, then the results. State that comes back as it went in is listed once."""
    results = [
        port
        for port in record.outputs
        if port.replaces is None or port.spec != record.inputs[port.replaces].spec
    ]
    rows = []
    for ports in (record.inputs, results):
        kinds = grouped(ports, lambda port: (type_name(port.dtype, port.shape), port.spec))
        for (kind, spec), group in kinds.items():
            listed = [port.path for port in group]
            paths = " ".join(fold_paths(listed)) if full else brief(listed)
            held = sum(port.bytes for port in group)
            rows.append(PortRow(paths, kind, spec_source(spec), held, len(group), group[0]))
    return rows
