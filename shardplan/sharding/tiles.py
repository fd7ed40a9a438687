"""Change the tiles of one dimension of an array, or move them to another."""

from __future__ import annotations

from shardplan.sharding.axes import Axes, Tiling


def with_dim(tiling: Tiling, dim: int, axes: Axes) -> Tiling:
    return (*tiling[:dim], axes, *tiling[dim + 1 :])


def move_and_merge(tiling: Tiling, source: int, target: int, moved: int) -> Tiling:
    """Move the ``moved`` minor axes of one dimension to the minor end of another: one all-to-all.

    Moving all of dimension 1 into 3 turns the tiles ``[a, b, c, d, e]`` into
    ``[a, 1, c, d*b, e]``.
    """
    dims = list(tiling)
    keep = len(dims[source]) - moved
    dims[source], dims[target] = dims[source][:keep], dims[target] + dims[source][keep:]
    return tuple(dims)
