"""Operations whose parameters give the shape of the result. A shard needs its own shape there."""

from __future__ import annotations

from dataclasses import replace

from shardplan.algorithms.strategy import Strategy, algorithm

_SHAPE_PARAMETER = {"reshape": "new_sizes", "broadcast_in_dim": "shape"}


@algorithm(_SHAPE_PARAMETER)
def with_local_shape(strategy: Strategy) -> Strategy | None:
    if strategy.mixes or (strategy.unreduced and strategy.uneven):
        return None
    local = {_SHAPE_PARAMETER[strategy.signature.name]: strategy.local(-1)}
    return replace(strategy, run=lambda _, x: strategy.bind(x, **local))
