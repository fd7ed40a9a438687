"""Limits on a plan, for users' own tests."""

from __future__ import annotations

import numbers
from collections.abc import Iterator

from shardplan.errors import ShardplanError
from shardplan.record.schema import Record
from shardplan.report.folding import fold_collectives, fold_live
from shardplan.units import format_bytes, format_seconds, parse_bytes

_MOST_NAMED = 5


class LimitError(ShardplanError, AssertionError):
    """Raised when a plan exceeds a limit. A test runner counts it as a failure, not an error."""


def assert_at_most(record: Record, limits: dict[str, float | str | None]) -> None:
    given = {name: _read(name, limit) for name, limit in limits.items() if limit is not None}
    if not given:
        raise ShardplanError(
            f"assert_at_most has nothing to check. Give one of {', '.join(limits)}."
        )
    excess = [line for name, limit in given.items() for line in _excess(record, name, limit)]
    if excess:
        raise LimitError("\n".join([f"The plan of {record.header.name} is over a limit.", *excess]))


def _read(name: str, limit: float | str) -> float:
    if name != "seconds":
        return parse_bytes(limit, name, allow_zero=True)
    if not isinstance(limit, numbers.Real) or not float(limit) >= 0:
        raise ShardplanError(f"seconds: {limit!r} is not a time. Give a number, such as 0.25.")
    return float(limit)


def _excess(record: Record, name: str, limit: float) -> Iterator[str]:
    """If a figure is over its limit, yield it and what is most to blame."""
    culprits = record.collectives
    if name == "collective_bytes":
        culprits = tuple(c for c in culprits if c.wire_bytes > limit)
        figure = max((c.wire_bytes for c in culprits), default=0)
    else:
        figure = getattr(record.cost, name)
    if figure <= limit:
        return
    show = format_seconds if name == "seconds" else format_bytes
    yield f"{name} is predicted to be {show(figure)}, above {show(limit)}:"
    rows: list[tuple[float, str, str]]
    if name == "peak_memory":
        rows = [
            (live.bytes, live.source, live.label) for live, _ in fold_live(record.memory.at_peak)
        ]
    elif name == "seconds":
        rows = [
            (x.compute_seconds + x.communication_seconds, x.source, x.code) for x in record.lines
        ]
    else:
        rows = [
            (row.wire_bytes, row.source, f"{row.count} x {row.kind}: {row.reason}")
            for row in fold_collectives(culprits)
        ]
    for amount, source, what in sorted(rows, key=lambda row: -row[0])[:_MOST_NAMED]:
        yield f"  {show(amount):>10}  {source}  {what}"
