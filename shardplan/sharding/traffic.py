"""The kinds of collective, and the bytes that each puts on the wire."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardplan.sharding.axes import Axes, count

ALL_GATHER = "all-gather"
ALL_REDUCE = "all-reduce"
REDUCE_SCATTER = "reduce-scatter"
ALL_TO_ALL = "all-to-all"
PERMUTE = "collective-permute"
REDUCTIONS = frozenset([ALL_REDUCE, REDUCE_SCATTER])
COLLECTIVES = REDUCTIONS | {ALL_GATHER, ALL_TO_ALL, PERMUTE}


def wire_bytes(kind: str, devices: int, operand_bytes: float) -> float:
    """What one device sends, in a group of ``devices`` that each hold ``operand_bytes``."""
    if kind == PERMUTE:
        return operand_bytes
    if kind == ALL_GATHER:
        return operand_bytes * (devices - 1)
    return operand_bytes * (devices - 1) * (2 if kind == ALL_REDUCE else 1) / devices


class Transfer(NamedTuple):
    """One collective."""

    kind: str
    axes: Axes
    wire_bytes: float
    """With at least a byte for each element. ``Compiler.as_sent`` packs narrower ones."""
    dtype: Any = None
    """The dtype of the elements. It may be left out if they cannot be narrower than a byte."""

    @staticmethod
    def of(kind: str, axes: Axes, operand_bytes: float, dtype: Any = None) -> Transfer:
        return Transfer(kind, axes, wire_bytes(kind, count(axes), operand_bytes), dtype)
