"""Routes that only get the tile counts right, and place the tiles with one collective-permute.

They slice, exchange by all-to-alls, permute and gather, in that order or its mirror image. On a
mesh {"x": 2, "y": 4}, going from [x, y] to [y, x] takes the tile counts from (2, 4) to (4, 2).
Dimension 1 has a factor of 2 in surplus and dimension 0 lacks one, so an all-to-all moves the minor
half of y across. The tiles now have the right shape, and the permute puts them on the right
devices. A lack that no surplus matches is made up by the slice, and the reverse by the gather.
"""

from __future__ import annotations

import itertools
import math

from shardplan.schedule.hops import SLICE, Route, UnpricedHop, priced
from shardplan.sharding.axes import (
    Axes,
    Shape,
    Tiling,
    common_prefix,
    count,
    cut_points,
    flat,
    merge,
    split,
    unused,
)
from shardplan.sharding.tiles import move_and_merge, with_dim
from shardplan.sharding.traffic import (
    ALL_GATHER,
    ALL_TO_ALL,
    PERMUTE,
)


def with_permute(shape: Shape, source: Tiling, target: Tiling) -> Route | None:
    """Find a route of all-to-alls and one collective-permute, which comes last if it can."""
    if cut_points(flat(source + target)) is None:
        return None  # XLA may gather between sub-axes that no one reshape of the mesh exposes
    unpriced = _permuting_last(shape, source, target)
    if unpriced is not None:
        return priced(shape, source, unpriced)
    backward = _permuting_last(shape, target, source)
    return priced(shape, source, _inverse(backward, target)) if backward else None


def _inverse(unpriced: list[UnpricedHop], start: Tiling) -> list[UnpricedHop]:
    """The hops that undo ``unpriced``, which begin at ``start``."""
    inverse: list[UnpricedHop] = []
    before = start
    for kind, axes, after in unpriced:
        if kind == SLICE:
            inverse = _gathers(after, before) + inverse
        else:
            inverse.insert(0, (SLICE if kind == ALL_GATHER else kind, axes, before))
        before = after
    return inverse


def _permuting_last(shape: Shape, source: Tiling, target: Tiling) -> list[UnpricedHop] | None:
    have, want = [*map(count, source)], [*map(count, target)]
    if any(a != b and (size % a or size % b) for size, a, b in zip(shape, have, want)):
        return None
    surplus = [a // math.gcd(a, b) for a, b in zip(have, want)]
    lack = [b // math.gcd(a, b) for a, b in zip(have, want)]
    exchanges = []
    while True:  # match surplus with lack, largest first
        pairs = itertools.product(range(len(shape)), repeat=2)
        tiles, from_dim, to_dim = max((math.gcd(surplus[i], lack[j]), i, j) for i, j in pairs)
        if tiles == 1:
            break
        exchanges.append((tiles, from_dim, to_dim))
        surplus[from_dim] //= tiles
        lack[to_dim] //= tiles

    mesh = tuple(dict.fromkeys(axis.part(1, axis.full) for axis in flat(source + target)))
    after_slice = _add_tiles(source, lack, mesh, target)
    before_gather = _add_tiles(target, surplus, mesh, source)
    if after_slice is None or before_gather is None:
        return None
    unpriced: list[UnpricedHop] = []
    if after_slice != source:
        unpriced.append((SLICE, (), after_slice))
    tiling = after_slice
    for tiles, from_dim, to_dim in exchanges:
        major, minor = split(tiling[from_dim], count(tiling[from_dim]) // tiles)
        if count(minor) != tiles:
            return None
        tiling = with_dim(tiling, from_dim, major + minor)  # may split an axis into sub-axes
        tiling = move_and_merge(tiling, from_dim, to_dim, len(minor))
        unpriced.append((ALL_TO_ALL, minor, tiling))
    differing = _differing_axes(tiling, before_gather)
    if differing:
        permuted = tuple(axis for axis in mesh if axis.name in differing)
        unpriced.append((PERMUTE, permuted, before_gather))
    unpriced += _gathers(before_gather, target)
    return unpriced if all(cut_points(flat(at)) is not None for _, _, at in unpriced) else None


def _differing_axes(a: Tiling, b: Tiling) -> set[str]:
    """The names of the axes that follow, in some dimension, the prefix common to both tilings."""
    names: set[str] = set()
    for first, second in zip(map(merge, a), map(merge, b)):
        if first != second:
            shared = count(common_prefix(first, second))
            names.update(axis.name for axis in split(first, shared)[1] + split(second, shared)[1])
    return names


def _gathers(tiling: Tiling, target: Tiling) -> list[UnpricedHop]:
    """One all-gather for each dimension that differs. ``target`` has a prefix of its axes."""
    unpriced: list[UnpricedHop] = []
    for dim, axes in enumerate(target):
        if tiling[dim] != axes:
            extra = tiling[dim][len(axes) :]
            tiling = with_dim(tiling, dim, axes)
            unpriced.append((ALL_GATHER, extra, tiling))
    return unpriced


def _add_tiles(tiling: Tiling, multiples: list[int], mesh: Axes, hint: Tiling) -> Tiling | None:
    """Multiply the tile counts by ``multiples`` with unused axes, first those that ``hint`` has."""
    dims = list(tiling)
    for dim, multiple in enumerate(multiples):
        while multiple > 1:
            idle = [axis for axis in unused(mesh, flat(dims)) if math.gcd(axis.size, multiple) > 1]
            if not idle:
                return None
            axis = max(idle, key=lambda a: (a in hint[dim], multiple % a.size == 0))
            part = axis.part(axis.pre, math.gcd(axis.size, multiple))
            dims[dim] += (part,)
            multiple //= part.size
    return tuple(dims)
