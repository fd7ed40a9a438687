"""A* search for a reshard made of slices, all-gathers and all-to-alls.

A state is a tiling, an edge is one hop, and its cost is the elements that a device sends. Mesh axes
are first split into the sub-axes that either end uses, so that a hop moves whole pieces. The
heuristic is the part of its final shard that a device has yet to receive.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterator

from shardplan.schedule.hops import (
    SLICE,
    Route,
    UnpricedHop,
    price,
    priced,
    route_order,
    shards_nest,
)
from shardplan.sharding.axes import Axes, Shape, Tiling, count, cut_points, flat, local_size, refine
from shardplan.sharding.tiles import move_and_merge, with_dim
from shardplan.sharding.traffic import ALL_GATHER, ALL_TO_ALL

_MAX_VISITED = 400


def improve_route(shape: Shape, source: Tiling, target: Tiling, best: Route) -> Route:
    """A route that beats ``best``, which also bounds the search, or else ``best`` itself."""
    cuts = cut_points(flat(source + target))
    if cuts is None:
        return best
    start, goal = (tuple(refine(axes, cuts) for axes in tiling) for tiling in (source, target))
    final_size = local_size(shape, goal)
    bound, tie_break = route_order(best), itertools.count()
    # An entry is ((estimated total, hops), tie-break, cost so far, tiling, the hops to it).
    queue: list[tuple[tuple[float, int], int, float, Tiling, list[UnpricedHop]]]
    queue = [((0.0, 0), next(tie_break), 0.0, start, [])]
    seen: set[Tiling] = set()
    while queue and len(seen) < _MAX_VISITED:
        _, _, spent, tiling, steps = heapq.heappop(queue)
        if tiling == goal:
            return min(priced(shape, source, steps), best, key=route_order)
        if tiling in seen:
            continue
        seen.add(tiling)
        for step in _next_hops(shape, tiling, goal):
            kind, axes, after = step
            if after in seen:
                continue
            cost = spent + price(shape, tiling, kind, axes, after)[1]
            if cost > bound[0] + 1e-6:  # whatever the estimate adds
                continue
            estimate = round(cost + final_size * _missing_fraction(after, goal), 6)
            priority = estimate, len(steps) + 1
            if priority < bound:
                heapq.heappush(queue, (priority, next(tie_break), cost, after, [*steps, step]))
    return best


def _missing_fraction(tiling: Tiling, goal: Tiling) -> float:
    """The share of its final shard that a device still lacks, on average."""
    misplaced = 1
    for axes, wanted in zip(tiling, goal):
        for position, axis in enumerate(axes):
            if position >= len(wanted) or wanted[position] != axis:
                misplaced *= axis.size
    return 1 - 1 / misplaced


def _next_hops(shape: Shape, tiling: Tiling, goal: Tiling) -> Iterator[UnpricedHop]:
    def can_append(dim: int, added: Axes) -> bool:
        """A dimension may become uneven only by reaching its goal."""
        grown = tiling[dim] + added
        if shape[dim] % count(grown) == 0:
            return True
        return grown == goal[dim] and shards_nest(shape[dim], count(tiling[dim]), count(grown))

    used = flat(tiling)
    missing = [axis for axis in flat(goal) if axis not in used]
    for dim, axes in enumerate(tiling):
        # Slice by any one axis that the goal needs, or by all that this dimension still needs.
        slices: list[Axes] = [(axis,) for axis in missing]
        slices.append(goal[dim][len(axes) :])
        for added in dict.fromkeys(slices):
            if added and all(axis in missing for axis in added) and can_append(dim, added):
                yield SLICE, added, with_dim(tiling, dim, axes + added)
        if axes == goal[dim][: len(axes)]:
            continue  # nothing here is out of place
        # Remove minor axes: gather them, or move them to another dimension.
        for keep in range(len(axes)):
            major, minor = axes[:keep], axes[keep:]
            if not shards_nest(shape[dim], count(major), count(axes)):
                continue
            yield ALL_GATHER, minor, with_dim(tiling, dim, major)
            for other in range(len(tiling)):
                if other != dim and can_append(other, minor):
                    yield ALL_TO_ALL, minor, move_and_merge(tiling, dim, other, len(minor))
