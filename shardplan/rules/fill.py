"""How much of a ragged product's buffer holds rows, and so how much of its work is done."""

from __future__ import annotations

from collections.abc import Callable

from shardplan.rules.registry import TRAITS
from shardplan.rules.signature import OpSignature
from shardplan.sharding.axes import Shape
from shardplan.trace.expectations import stated_fill


def ragged_dims(signature: OpSignature) -> dict[int, int]:
    """The ragged dimension of each tensor that has one, by the tensor's position."""
    find = TRAITS[signature.name].ragged_dims
    return find(signature) if find else {}


def filled_shares(signature: OpSignature, local: Callable[[int], Shape]) -> dict[int, float]:
    """The share of each ragged tensor in use on the busiest device, if a fill is stated.

    The rows in use come first, so where the ragged dimension is sharded the first shards are full.
    """
    dims = ragged_dims(signature)
    if not dims or (fill := stated_fill(signature.eqn)) is None:
        return {}
    position, dim = next(iter(dims.items()))
    rows, held = signature.tensors[position].shape[dim], local(position)[dim]
    return dict.fromkeys(dims, min(1.0, fill * rows / max(1, held)))
