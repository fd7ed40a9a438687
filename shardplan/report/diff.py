"""What differs between two plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from shardplan.record.schema import BoundaryArray, Record
from shardplan.report.folding import fold_paths, grouped
from shardplan.report.text import Text, mesh_name, plural, spec_source
from shardplan.units import format_bytes, format_seconds, type_name

_FIGURES = (
    ("time", "seconds", format_seconds),
    ("compute", "compute_seconds", format_seconds),
    ("communication", "communication_seconds", format_seconds),
    ("sent", "wire_bytes", format_bytes),
    ("peak memory", "peak_memory", format_bytes),
    ("host memory", "host_memory", format_bytes),
)
_MOST_ROWS = 20


def diff(old: Record, new: Record) -> Text:
    """Describe what differs between two plans, or return no text if only source lines do."""
    sections = {
        "Setting": _setting(old, new),
        "Predicted cost": _cost(old, new),
        "Rewrites": _rewrites(old, new),
        "Shardings": [*_ports(old.inputs, new.inputs), *_ports(old.outputs, new.outputs)],
        "Collectives": _collectives(old, new),
        "Intermediates": _intermediates(old, new),
    }
    lines = []
    for heading, found in sections.items():
        if rows := list(found):
            rest = [f"and {len(rows) - _MOST_ROWS} more"] * (len(rows) > _MOST_ROWS)
            lines += [heading, *(f"  {row}" for row in rows[:_MOST_ROWS] + rest)]
    return Text("\n".join(lines))


def _setting(old: Record, new: Record) -> Iterator[str]:
    if old.header.mesh != new.header.mesh:
        yield f"mesh: {mesh_name(old.header.mesh)} -> {mesh_name(new.header.mesh)}"
    if old.hardware != new.hardware:
        rates = " with other rates" if old.hardware.name == new.hardware.name else ""
        yield f"hardware: {old.hardware.name} -> {new.hardware.name}{rates}"
    if old.fingerprint != new.fingerprint:
        yield "program: the two were traced from different code or shapes"


def _cost(old: Record, new: Record) -> Iterator[str]:
    for name, field, show in _FIGURES:
        before, after = getattr(old.cost, field), getattr(new.cost, field)
        if abs(after - before) > 1e-9 * before:
            change = f" ({after / before - 1:+.1%})" if before else ""
            yield f"{name}: {show(before)} -> {show(after)}{change}"


def _rewrites(old: Record, new: Record) -> Iterator[str]:
    for sign, one, other in (("-", old, new), ("+", new, old)):
        shared = {rewrite.what for rewrite in other.changes}
        yield from (f"{sign} {r.source}: {r.what}" for r in one.changes if r.what not in shared)


def _ports(old: Sequence[BoundaryArray], new: Sequence[BoundaryArray]) -> Iterator[str]:
    before, after = ({port.path: port for port in side} for side in (old, new))

    def change(path: str) -> tuple[str, ...]:
        sides = before.get(path), after.get(path)
        types = [port and type_name(port.dtype, port.shape) for port in sides]
        return tuple(
            "absent"
            if port is None
            else (f"{kind} " if types[0] != types[1] else "")
            + spec_source(port.spec)
            + (f" in {port.memory_kind}" if port.memory_kind else "")
            for port, kind in zip(sides, types)
        )

    for (was, now), paths in grouped(before | after, change).items():
        for pattern in fold_paths(paths) if was != now else ():
            yield f"{pattern}: {was} -> {now}"


def _collectives(old: Record, new: Record) -> Iterator[str]:
    """Yield the collectives that differ. Lines are ignored, since any edit above shifts them."""
    totals: Counter[Any] = Counter()
    sources: dict[tuple[Any, int], dict[str, None]] = {}
    for sign, record in ((-1, old), (1, new)):
        for c in record.collectives:
            key = c.kind, c.axes, c.wire_bytes
            totals[key] += sign * c.count
            sources.setdefault((key, sign), {})[c.source] = None
    for key, extra in sorted(totals.items(), key=lambda item: -abs(item[1]) * item[0][2]):
        if extra:
            kind, axes, sent = key
            where = ", ".join(list(sources[key, 1 if extra > 0 else -1])[:3])
            yield f"{extra:+} {kind} over {', '.join(axes)} of {format_bytes(sent)} at {where}"


def _intermediates(old: Record, new: Record) -> Iterator[str]:
    before, after = old.listing, new.listing
    if old.fingerprint == new.fingerprint and len(before.values) == len(after.values):
        ports = {port.value for port in new.inputs + new.outputs}
        changed = Counter(
            after.places[after.operations[b.operation].place].source
            for row, (a, b) in enumerate(zip(before.values, after.values))
            if row not in ports and before.shardings[a.sharding] != after.shardings[b.sharding]
        )
        if changed:
            where = ", ".join(source for source, _ in changed.most_common(3))
            yield f"{plural(changed.total(), 'value')} sharded otherwise, most at {where}"
