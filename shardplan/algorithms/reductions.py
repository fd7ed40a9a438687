"""Reductions other than sums, over sharded dimensions."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan import compat
from shardplan.algorithms.strategy import Shard, Strategy, algorithm
from shardplan.rules.reductions import extreme
from shardplan.sharding.traffic import ALL_GATHER, ALL_REDUCE, Transfer

_PURPOSE = "it reduces over a sharded dimension"


def _masked(strategy: Strategy, shard: Shard, x: Any, identity: Any) -> Any:
    shape, tiling = strategy.signature.operands[0].shape, strategy.operands[0]
    for dim in strategy.signature.params["axes"]:
        x = shard.masked(x, dim, tiling[dim], shape[dim], identity)
    return x


@algorithm("reduce_prod")
def by_dimension(strategy: Strategy) -> Strategy | None:
    """Price one all-reduce for each sharded dimension that is reduced, as XLA makes them."""
    if len(strategy.reduced) < 2:
        return strategy
    held = strategy.signature.results[0].local_bytes(strategy.results[0])
    transfers = tuple(Transfer.of(ALL_REDUCE, axes, held) for axes in strategy.reduced)
    return replace(strategy, partials=((),), transfers=transfers, purpose=_PURPOSE)


@algorithm("reduce_max reduce_min")
def extremum(strategy: Strategy) -> Strategy | None:
    """Reduce a maximum or minimum as ordered integers, since a float all-reduce may drop a NaN."""
    (source,), (axes,) = strategy.signature.operands, strategy.partials
    if not axes or not jnp.issubdtype(source.dtype, jnp.floating):
        return by_dimension(strategy)
    is_max, dims = strategy.signature.name == "reduce_max", strategy.signature.params["axes"]
    # The NaN of an 8-bit float is not always at the end of its range. That of a bfloat16 is.
    sent = source.dtype if source.itemsize > 1 else np.dtype(jnp.bfloat16)
    integer = np.dtype(f"int{8 * sent.itemsize}")

    def ordered(bits: Any) -> Any:
        """Map the bits of floats to integers in the same order. The map is its own inverse."""
        return jnp.where(bits < 0, bits ^ extreme(integer, lowest=False), bits)

    def run(shard: Shard, x: Any) -> list[Any]:
        @jax.custom_jvp
        def overall(x: Any) -> Any:
            (own,) = strategy.bind(x)
            key = ordered(lax.bitcast_convert_type(own.astype(sent), integer))
            key = jnp.where(jnp.isnan(own), extreme(integer, lowest=not is_max), key)
            key = (lax.pmax if is_max else lax.pmin)(key, shard.names(axes))
            return lax.bitcast_convert_type(ordered(key), sent).astype(source.dtype)

        @overall.defjvp
        @compat.tracing_for([jax.typeof(x)])
        def _(primals: Any, tangents: Any) -> tuple[Any, Any]:
            best = overall(*primals)
            is_best = primals[0] == lax.expand_dims(best, dims)
            ties = _masked(strategy, shard, is_best, False).astype(source.dtype)
            total, many = (
                lax.psum(t.sum(dims), shard.names(axes)) for t in (ties * tangents[0], ties)
            )
            return best, total / many

        return [overall(_masked(strategy, shard, x, extreme(source.dtype, lowest=is_max)))]

    transfer = Transfer.of(ALL_REDUCE, axes, math.prod(strategy.local(1)) * sent.itemsize)
    return replace(strategy, partials=((),)).manually(run, [transfer], _PURPOSE)


@algorithm("reduce_and reduce_or reduce_xor")
def bitwise(strategy: Strategy) -> Strategy | None:
    """Gather the shards' results, since not every backend has a bitwise all-reduce."""
    (source, result), (axes,) = strategy.signature.tensors, strategy.partials
    if not axes or (source.dtype == bool and strategy.signature.name != "reduce_xor"):
        return by_dimension(strategy)
    nothing = np.zeros((), source.dtype)
    identity = ~nothing if strategy.signature.name == "reduce_and" else nothing

    def run(shard: Shard, x: Any) -> list[Any]:
        (own,) = strategy.bind(_masked(strategy, shard, x, identity))
        return strategy.bind(shard.gather(own[None], axes, 0), axes=(0,))

    transfer = Transfer.of(ALL_GATHER, axes, result.local_bytes(strategy.results[0]), result.dtype)
    return replace(strategy, partials=((),)).manually(run, [transfer], _PURPOSE)
