"""Paged attention and megablox on shards. Their kernels hold sizes, so each is made again."""

from __future__ import annotations

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from shardplan.algorithms.rebinding import bind_kernel
from shardplan.algorithms.strategy import Shard, Strategy
from shardplan.rules.pallas_ops import Grouped, paged_call, paged_options
from shardplan.sharding.axes import count

_LANES = 128
"""A tile that is made shorter must still be a multiple of this."""


def paged_attention(strategy: Strategy) -> Strategy | None:
    signature = strategy.signature
    mapping = signature.params["grid_mapping"]
    sequences, heads = strategy.local(0)[0], strategy.local(5)[0]
    by_batch = mapping.grid[1] < signature.operands[0].shape[0]
    if (sequences if by_batch else heads) % mapping.grid[0]:  # the cores of a chip share them
        return None

    def run(_: Shard, *operands: Any) -> list[Any]:
        options = paged_options(signature)
        assert options is not None, "it has its rule only if they were found"
        params = paged_call(list(map(jax.typeof, operands)), options).params
        return bind_kernel(strategy, operands, params["jaxpr"], params["grid_mapping"])

    return strategy.manually(run)


def grouped_product(strategy: Strategy) -> Strategy | None:
    """Run megablox on shards. A shard of the rows gets the part of each group that falls in it."""
    signature, call = strategy.signature, Grouped.of(strategy.signature)
    tiles = []
    for tile, factor, axes in zip(call.tiles, strategy.rule.factors, strategy.assignment):
        length = factor.size // count(axes)
        if axes and length % tile:
            if length > tile or length % _LANES:
                return None
            tile = length
        tiles.append(tile)

    def run(shard: Shard, *operands: Any) -> list[Any]:
        megablox = importlib.import_module("jax.experimental.pallas.ops.tpu.megablox.gmm")
        _, offsets, _, _, first_group, left, right, *existing = operands
        start = shard.index(strategy.assignment[0]) * len(left)
        sizes = jnp.diff(jnp.clip(offsets - start, 0, len(left))).astype(jnp.int32)
        options = {
            "preferred_element_type": signature.results[0].dtype,
            "tiling": tuple(tiles),
            "group_offset": first_group[0],
            "existing_out": existing[0] if existing else None,
            "interpret": signature.params["interpret"],
        }
        if call.is_gmm:
            return [megablox.gmm(left, right, sizes, transpose_rhs=call.transposes, **options)]
        groups = signature.results[0].shape[0]
        return [megablox.tgmm(left.T, right, sizes, num_actual_groups=groups, **options)]

    return strategy.manually(run)
