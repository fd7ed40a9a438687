"""Write a sharded update into a box of a sharded array: a halo exchange, and a select.

The rule gives each range of the update a factor of its own. Axes on the array's factor mean that
every shard sees the whole range, which is the algorithm for run-time indices. Axes on the update's
factor mean that both are sharded by them, which is this one.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.algorithms.exchange import Chain, Exchange
from shardplan.algorithms.strategy import Shard, Strategy
from shardplan.rules import TRAITS
from shardplan.sharding.axes import Axes, Tiling, count, local_shape

_COMBINE: dict[str, Any] = {
    "scatter-add": jnp.add,
    "scatter-sub": jnp.subtract,
    "scatter-mul": jnp.multiply,
    "scatter-min": jnp.minimum,
    "scatter-max": jnp.maximum,
}


def _update_position(strategy: Strategy) -> int:
    position = TRAITS[strategy.signature.name].in_place_update
    assert position is not None
    return position


def sharded_ranges(strategy: Strategy) -> dict[int, Axes]:
    """The dimensions of the array along which the update has axes on a factor of its own."""
    box, update = strategy.signature.box, _update_position(strategy)
    rule, tiling = strategy.rule, strategy.operands[update]
    return {
        dim: tiling[place]
        for dim, place in enumerate(box.places if box else ())
        if place is not None
        and tiling[place]
        and rule.operands[update][place] != rule.operands[0][dim]
    }


def write_box(strategy: Strategy) -> Strategy | None:
    signature, box, update = strategy.signature, strategy.signature.box, _update_position(strategy)
    assert box is not None
    array, ranges, assignment = signature.operands[0], sharded_ranges(strategy), strategy.assignment
    if any(strategy.operands[0][dim] not in ((), axes) for dim, axes in ranges.items()):
        return None
    tiling: Tiling = tuple(ranges.get(dim, axes) for dim, axes in enumerate(strategy.operands[0]))
    pieces, given = local_shape(array.shape, tiling), strategy.local(update)
    held = tuple(1 if place is None else given[place] for place in box.places)
    order = [place for place in box.places if place is not None]
    order += [place for place in range(len(given)) if place not in order]  # these have size one

    # The update is spread out to its strides first, so that each shard wants one range of it.
    gaps = [(0, stride - 1, stride - 1) for stride in box.strides]
    spread = tuple(size * stride for size, stride in zip(held, box.strides))
    exchanges = {}
    for dim, (start, stride, size) in enumerate(zip(box.starts, box.strides, box.sizes)):
        if dim in ranges or held[dim] != pieces[dim] or size < array.shape[dim]:
            exchanges[dim] = Exchange(
                shards=count(tiling[dim]),
                held=spread[dim] if dim in ranges else None,
                first=-start,
                step=pieces[dim],
                width=pieces[dim],
                low=0,
                high=(size - 1) * stride + 1,
            )
    chain = Chain(tiling, exchanges)
    if not chain.is_practical:
        return None

    def run(shard: Shard, *operands: Any) -> list[Any]:
        x, new = operands[0], operands[update].transpose(order).reshape(held)
        new = chain.run(shard, lax.pad(new, np.zeros((), new.dtype), gaps), 0)
        inside = jnp.ones(pieces, bool)
        for dim, exchange in exchanges.items():
            first = shard.index(tiling[dim]) * pieces[dim] - box.starts[dim]
            offset = first + lax.broadcasted_iota(np.int32, pieces, dim)
            inside &= (offset >= 0) & (offset < exchange.high) & (offset % box.strides[dim] == 0)
        if signature.name in _COMBINE:
            new = _COMBINE[signature.name](x, new)
        return [lax.select(inside, new, x)]

    # A saved plan gives the axes to both factors, since it knows only the tilings.
    twice = {strategy.rule.operands[0][dim][0] for dim in ranges}
    return replace(
        strategy,
        assignment=tuple(() if f in twice else axes for f, axes in enumerate(assignment)),
        operands=(tiling, *strategy.operands[1:]),
        results=(tiling,),
    ).manually(run, chain.transfers(spread, array.dtype), "elements change shard")
