"""Top-k, argmax and argmin of a sharded dimension, in two stages: each shard nominates its best."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.algorithms.exchange import resized
from shardplan.algorithms.strategy import Run, Shard, Strategy, algorithm
from shardplan.rules.reductions import extreme
from shardplan.sharding.traffic import ALL_GATHER, Transfer


def _two_stage(
    strategy: Strategy, dim: int, nominees: int, nominate: Run, best: Callable[[Any], list[Any]]
) -> Strategy:
    """Gather what each shard would ``nominate``, and pick the ``best``, lowest first in a tie."""
    source, axes = strategy.signature.operands[0], strategy.operands[0][dim]
    full_shards, rest = divmod(source.shape[dim], strategy.local(0)[dim])
    real = full_shards * nominees + min(rest, nominees)  # the others are padding

    def run(shard: Shard, x: Any) -> list[Any]:
        values, positions = nominate(shard, x)
        positions += (shard.index(axes) * x.shape[dim]).astype(positions.dtype)
        values, positions = shard.gather((values, positions), axes, dim)
        values, winners = best(lax.slice_in_dim(values, 0, real, axis=dim))
        positions = jnp.take_along_axis(positions, winners, dim, mode="promise_in_bounds")
        return (
            [values, positions] if strategy.signature.name == "top_k" else [positions.squeeze(dim)]
        )

    elements = math.prod(resized(strategy.local(0), dim, nominees))
    sent = source, strategy.signature.results[-1]
    transfers = [Transfer.of(ALL_GATHER, axes, elements * t.itemsize, t.dtype) for t in sent]
    return strategy.manually(run, transfers, "each shard's best candidates")


@algorithm("top_k", only_if_mixing=True)
def top_k(strategy: Strategy) -> Strategy | None:
    k, dim = strategy.signature.params["k"], strategy.signature.params["axis"]
    size, held, axes = (
        strategy.signature.operands[0].shape[dim],
        strategy.local(0)[dim],
        strategy.operands[0][dim],
    )
    nominees, padding = min(k, held), -size % held

    def nominate(shard: Shard, x: Any) -> list[Any]:
        # No filler ranks below every NaN, so take enough to leave the padding out afterwards.
        found = strategy.bind(x, k=min(k + padding, held))
        if padding:
            is_padding = found[1] >= size - shard.index(axes) * held
            _, *found = lax.sort([is_padding, *found], dim, is_stable=True)
        return [lax.slice_in_dim(part, 0, nominees, axis=dim) for part in found]

    return _two_stage(strategy, dim, nominees, nominate, strategy.bind)


@algorithm("argmax argmin", only_if_mixing=True)
def arg_extreme(strategy: Strategy) -> Strategy | None:
    (dim,) = map(int, strategy.signature.params["axes"])
    source, axes = strategy.signature.operands[0], strategy.operands[0][dim]
    if source.shape[dim] > np.iinfo(strategy.signature.results[0].dtype).max:
        return None

    def best(x: Any) -> list[Any]:
        position = jnp.expand_dims(strategy.bind(x)[0], dim)
        return [jnp.take_along_axis(x, position, dim, mode="promise_in_bounds"), position]

    def nominate(shard: Shard, x: Any) -> list[Any]:
        worst = extreme(source.dtype, lowest=strategy.signature.name == "argmax")
        return best(shard.masked(x, dim, axes, source.shape[dim], worst))

    return _two_stage(strategy, dim, 1, nominate, best)
