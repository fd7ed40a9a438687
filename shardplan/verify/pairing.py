"""Pair the collectives that a plan predicts with those that were compiled."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

_TOLERANCE = 0.01


@dataclass(frozen=True)
class Traffic:
    """The wire bytes of one kind of collective at one source line, for each device and call."""

    source: str
    kind: str
    predicted: float
    compiled: float

    @property
    def matches(self) -> bool:
        return math.isclose(self.predicted, self.compiled, rel_tol=_TOLERANCE)


@dataclass(eq=False)
class _Sent:
    source: str
    kind: str
    devices: int
    each: float
    total: float
    shown: str
    """The line to report, which is the caller's if ``source`` is in a helper."""
    is_paired: bool = False


def pair(predicted: Iterable[Any], compiled: Iterable[Any]) -> list[Traffic]:
    """Match predicted collectives with compiled ones, and list the largest mismatches first.

    The compiler may credit a collective to another line than the plan does, and it splits and
    merges them. So lines only break ties, and the plan's line is the one shown.
    """
    predicted = list(predicted)
    ours = [_sent(c, c.helper or c.source) for c in predicted]
    theirs = [_sent(c, c.source) for c in compiled]
    _one_to_one(ours, theirs, lambda s: (s.source, s.kind, s.devices, round(s.total)))
    _one_to_one(ours, theirs, lambda s: (s.kind, s.devices, round(s.total)))
    # Where the data decides a loop's length, the two sides may count it differently.
    looped = [sent for sent, c in zip(ours, predicted) if c.unbounded or c.at_most or c.stated]
    _one_to_one(looped, theirs, lambda s: (s.kind, s.devices, round(s.each)))
    _in_sum(looped, theirs, lambda s: s.kind, lambda s: s.each)
    _in_sum(ours, theirs, lambda s: (s.source, s.kind))
    _in_sum(ours, theirs, lambda s: s.kind)

    rows: dict[tuple[str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for sent in ours:
        rows[sent.shown, sent.kind][0] += sent.total
        rows[sent.shown, sent.kind][1] += sent.total * sent.is_paired
    missing = _unpaired(ours, lambda s: (s.source, s.kind))
    for sent in theirs:
        if not sent.is_paired:
            planned = missing[sent.source, sent.kind] or [sent]
            rows[planned[0].shown or "unknown", sent.kind][1] += sent.total
    table = [Traffic(*key, *amounts) for key, amounts in rows.items() if any(amounts)]
    return sorted(table, key=lambda row: (row.matches, -_weight(row)))


def _sent(c: Any, source: str) -> _Sent:
    return _Sent(source, c.kind, c.devices, c.wire_bytes, c.wire_bytes * c.count, c.source)


def _weight(row: Traffic) -> float:
    return row.predicted if row.matches else abs(row.compiled - row.predicted)


def _unpaired(side: list[_Sent], key: Callable[[_Sent], Hashable]) -> dict[Hashable, list[_Sent]]:
    groups: dict[Hashable, list[_Sent]] = defaultdict(list)
    for sent in side:
        if not sent.is_paired:
            groups[key(sent)].append(sent)
    return groups


def _one_to_one(ours: list[_Sent], theirs: list[_Sent], key: Callable[[_Sent], Hashable]) -> None:
    waiting = _unpaired(theirs, key)
    for label, group in _unpaired(ours, key).items():
        for sent, other in zip(group, waiting[label]):
            sent.is_paired = other.is_paired = True


def _in_sum(
    ours: list[_Sent],
    theirs: list[_Sent],
    key: Callable[[_Sent], Hashable],
    amount: Callable[[_Sent], float] = lambda s: s.total,
) -> None:
    waiting = _unpaired(theirs, key)
    for label, group in _unpaired(ours, key).items():
        wanted, found = (sum(map(amount, side)) for side in (group, waiting[label]))
        if abs(wanted - found) < 1:
            for sent in group + waiting[label]:
                sent.is_paired = True
