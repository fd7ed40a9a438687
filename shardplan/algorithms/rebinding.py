"""Apply, on one shard, an equation whose parameters hold the shapes of the whole arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from shardplan.algorithms.strategy import Strategy, algorithm
from shardplan.compat import Jaxpr
from shardplan.trace.remesh import Remesher

_SHAPE_PARAMETER = {"reshape": "new_sizes", "broadcast_in_dim": "shape"}


def local_avals(strategy: Strategy, avals: Any) -> tuple[Any, ...]:
    """The types of one shard's results."""
    first = len(strategy.operands)
    return tuple(aval.update(shape=strategy.local(first + i)) for i, aval in enumerate(avals))


def bind_kernel(
    strategy: Strategy, operands: Sequence[Any], kernel: Jaxpr, mapping: Any
) -> list[Any]:
    """The ``pallas_call`` with a shard's kernel and grid mapping, moved to the current mesh."""
    inside = jax.sharding.get_abstract_mesh()
    moved = Remesher(lambda _: inside).jaxpr
    blocks = tuple(
        dataclasses.replace(block, index_map_jaxpr=moved(block.index_map_jaxpr))
        for block in mapping.block_mappings
    )
    return strategy.bind(
        *operands,
        jaxpr=moved(kernel),
        grid_mapping=dataclasses.replace(mapping, block_mappings=blocks),
        out_avals=local_avals(strategy, strategy.signature.params["out_avals"]),
    )


@algorithm(_SHAPE_PARAMETER)
def with_local_shape(strategy: Strategy) -> Strategy | None:
    if strategy.mixes or (strategy.unreduced and strategy.uneven):
        return None
    local = {_SHAPE_PARAMETER[strategy.signature.name]: strategy.local(-1)}
    return dataclasses.replace(strategy, run=lambda _, x: strategy.bind(x, **local))
