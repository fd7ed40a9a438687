"""Cumulative operations along a sharded dimension: only one total for each shard travels."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardplan.algorithms.exchange import resized
from shardplan.algorithms.strategy import Shard, Strategy, algorithm
from shardplan.sharding.axes import count
from shardplan.sharding.traffic import ALL_GATHER, Transfer

_COMBINE: dict[str, Any] = {
    "cumsum": jnp.add,
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


@algorithm(_COMBINE, only_if_mixing=True)
def prefix(strategy: Strategy) -> Strategy | None:
    signature = strategy.signature
    dim, backward = int(signature.params["axis"]), signature.params["reverse"]
    source, axes = signature.operands[0], strategy.operands[0][dim]
    if backward and source.shape[dim] % count(axes) and signature.name != "cumsum":
        return None  # it would start on the zeros that pad the last shard

    def run(shard: Shard, x: Any) -> list[Any]:
        (local,) = strategy.bind(x)
        total = lax.index_in_dim(local, 0 if backward else -1, dim)
        (totals,) = strategy.bind(lax.all_gather(total, shard.names(axes), axis=dim, tiled=True))
        previous = shard.index(axes) + (1 if backward else -1)
        carried = lax.dynamic_index_in_dim(totals, jnp.clip(previous, 0, count(axes) - 1), dim)
        is_first = (previous < 0) | (previous >= count(axes))
        return [jnp.where(is_first, local, _COMBINE[signature.name](carried, local))]

    row = math.prod(resized(strategy.local(0), dim, 1)) * source.itemsize
    # Two stages would share a tie out differently, and multiply an unused total by a zero.
    strategy = replace(strategy, differentiable=signature.name == "cumsum")
    transfer = Transfer.of(ALL_GATHER, axes, row, source.dtype)
    return strategy.manually(run, [transfer], "each shard's total")
