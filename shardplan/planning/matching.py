"""Pair the operations of a saved listing with those of the same function, traced anew.

Another version of JAX writes a function with other light operations, and another release of
shardplan may list it differently. The heavy operations and the flow between them stay, so each
operation is known by its name, its types and the latest heavy operation that feeds it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

from shardplan.record.schema import Listing
from shardplan.rules import TRAITS
from shardplan.rules.signature import INPUT, OUTPUT


class Landmark(NamedTuple):
    depth: int
    number: int


_NOTHING = Landmark(0, -1)


def result_rows(listing: Listing) -> list[list[int]]:
    """The rows that each operation makes."""
    rows: list[list[int]] = [[] for _ in listing.operations]
    for index, row in enumerate(listing.values):
        rows[row.operation].append(index)
    return rows


def signatures(listing: Listing) -> list[tuple[Any, ...]]:
    """Of each operation: its name, its operands' shapes, and its results' dtypes and shapes."""
    types = [listing.types[row.type][:2] for row in listing.values]
    return [
        (
            op.name,
            tuple([() if row is None else types[row][1] for row in op.operands]),
            tuple([types[row] for row in results]),
        )
        for op, results in zip(listing.operations, result_rows(listing))
    ]


def _outlines(listing: Listing) -> list[tuple[Any, ...]]:
    """The signatures without dtypes, since releases differ in how wide they hold a sum's terms."""
    return [(name, ins, tuple(s for _, s in outs)) for name, ins, outs in signatures(listing)]


def have_same_outline(saved: Listing, traced: Listing) -> bool:
    """Whether the two have the same heavy operations."""
    ours, theirs = (
        Counter(s for s in _outlines(x) if TRAITS[str(s[0])].landmark) for x in (saved, traced)
    )
    return ours == theirs


def match(saved: Listing, traced: Listing) -> list[int | None]:
    """For each traced operation, the saved one that it is, if there is one."""
    if signatures(saved) == signatures(traced) and all(
        a.operands == b.operands for a, b in zip(saved.operations, traced.operations)
    ):
        return list(range(len(saved.operations)))
    landmarks: dict[Hashable, int] = {}
    theirs, ours = _groups(saved, landmarks), _groups(traced, landmarks)
    pairs: list[int | None] = [None] * len(traced.operations)
    for key, members in ours.items():
        others = theirs.get(key, [])
        if len(others) != len(members):
            # Their order says nothing then, but it does not matter if they all ran alike.
            alike = len({saved.operations[other].runs_on for other in others}) == 1
            others = others[:1] * len(members) * alike
        for member, other in zip(members, others):
            pairs[member] = other
    return pairs


def _groups(listing: Listing, landmarks: dict[Hashable, int]) -> dict[Hashable, list[int]]:
    """Operations that cannot be told apart, in order. ``landmarks`` numbers the heavy ones."""
    groups: dict[Hashable, list[int]] = {}
    latest = [_NOTHING] * len(listing.values)
    described = zip(listing.operations, _outlines(listing), result_rows(listing))
    for index, (op, signature, results) in enumerate(described):
        feeding = [latest[row] for row in op.operands if row is not None]
        mark = max(feeding, default=_NOTHING)
        key: Hashable = (signature, mark)
        if op.name in (INPUT, OUTPUT):  # known by position, and their types have been compared
            key = op.name
        elif TRAITS[op.name].landmark:
            key = (signature, *feeding)
        group = groups.setdefault(key, [])
        if op.name == INPUT or TRAITS[op.name].landmark:
            number = landmarks.setdefault((key, len(group)), len(landmarks))
            mark = Landmark(mark.depth + 1, number)
        group.append(index)
        for row in results:
            latest[row] = mark
    return groups
