"""Slice, split, pad, concatenate, roll and reverse along a sharded dimension.

Elements travel by collective-permute. Where a small piece would have to reach or leave many
shards, it is instead summed from masked shards, or taken whole.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from jax import lax

from shardplan.algorithms.exchange import Chain, Exchange, over, resized
from shardplan.algorithms.strategy import Shard, Strategy, algorithm
from shardplan.rules.shapes import shifts_along
from shardplan.sharding.axes import Axes, Shape, Tiling, count, flat

_PURPOSE = "elements change shard"


def _shifted(strategy: Strategy) -> dict[int, Axes]:
    tiling = strategy.results[0]
    return {
        dim: axes
        for dim, axes in enumerate(tiling)
        if axes and shifts_along(strategy.signature, dim)
    }


def _without(tiling: Tiling, dims: list[int]) -> Tiling:
    return tuple(() if dim in dims else axes for dim, axes in enumerate(tiling))


def _is_expensive(exchange: Exchange, size: int) -> bool:
    """Whether ``exchange`` sends as much as one collective on the whole piece of ``size`` would."""
    n = exchange.shards
    return not exchange.is_practical or exchange.length * n >= size * (n - 1) or 2 * size <= n


@algorithm("slice split", only_if_mixing=True)
def take_ranges(strategy: Strategy) -> Strategy | None:
    signature, shifted = strategy.signature, _shifted(strategy)
    source, tiling = signature.operands[0], strategy.operands[0]
    rank = len(source.shape)
    if signature.name == "slice":
        corners = [list(map(int, signature.params["start_indices"]))]
    else:
        offsets = itertools.accumulate(map(int, signature.params["sizes"][:-1]), initial=0)
        corners = [
            list(resized((0,) * rank, signature.params["axis"], offset)) for offset in offsets
        ]
    strides = list(map(int, signature.params.get("strides") or (1,) * rank))

    chains, results, partials = [], [], []
    for index, (corner, result) in enumerate(zip(corners, signature.results)):
        exchanges, summed = {}, []
        for dim, axes in shifted.items():
            piece, stride, size = strategy.local(1 + index)[dim], strides[dim], result.shape[dim]
            span = (size - 1) * stride + 1
            exchange = over(
                axes, source.shape[dim], corner[dim], piece * stride, (piece - 1) * stride + 1
            )
            exchange = replace(exchange, low=corner[dim], high=corner[dim] + span)
            if _is_expensive(exchange, size):
                exchange = replace(exchange, step=0, width=span, own_only=True)
                summed.append(dim)
            exchanges[dim] = exchange
        if not all(exchange.is_practical for exchange in exchanges.values()):
            return None
        chains.append(Chain(tiling, exchanges))
        results.append(_without(tiling, summed))
        partials.append(flat(tiling[dim] for dim in summed))

    def box(corner: list[int], shape: Shape) -> tuple[list[int], list[int]]:
        """The part of a shard to keep before the exchange: unsharded dimensions are cut first."""
        stops = [c + (size - 1) * stride + 1 for c, size, stride in zip(corner, shape, strides)]
        starts = [0 if tiling[dim] else corner[dim] for dim in range(rank)]
        return starts, [
            strategy.local(0)[dim] if tiling[dim] else stops[dim] for dim in range(rank)
        ]

    boxes = [box(corner, result.shape) for corner, result in zip(corners, signature.results)]

    def run(shard: Shard, x: Any) -> list[Any]:
        parts = [chain.run(shard, lax.slice(x, *ends), 0) for chain, ends in zip(chains, boxes)]
        return [lax.slice(part, (0,) * rank, part.shape, strides) for part in parts]

    transfers = [
        transfer
        for chain, (starts, stops) in zip(chains, boxes)
        for transfer in chain.transfers(tuple(np.subtract(stops, starts).tolist()), source.dtype)
    ]
    strategy = replace(strategy, results=tuple(results), partials=tuple(partials))
    return strategy.manually(run, transfers, _PURPOSE)


@algorithm("pad", only_if_mixing=True)
def pad(strategy: Strategy) -> Strategy | None:
    source, tiling = strategy.signature.operands[0], strategy.operands[0]
    config = [
        (int(a), int(b), int(gap)) for a, b, gap in strategy.signature.params["padding_config"]
    ]
    exchanges, whole, early, late = {}, [], [(0, 0, 0)] * len(config), list(config)
    for dim, axes in _shifted(strategy).items():
        (before, _, gap), piece, size = config[dim], strategy.local(2)[dim], source.shape[dim]
        held, spread = strategy.local(0)[dim] * (gap + 1), (size - 1) * (gap + 1) + 1
        stop = min(spread, strategy.signature.results[0].shape[dim] - before)
        exchanges[dim] = Exchange(count(axes), held, -before, piece, piece, max(0, -before), stop)
        if _is_expensive(exchanges[dim], size):
            exchanges[dim] = replace(exchanges[dim], held=None)
            whole.append(dim)
        early[dim], late[dim] = (0, gap, gap), (0, 0, 0)
    strategy = replace(strategy, operands=(_without(tiling, whole), ()))
    chain = Chain(tiling, exchanges)

    def run(shard: Shard, x: Any, fill: Any) -> list[Any]:
        return [lax.pad(chain.run(shard, lax.pad(x, fill, early), fill), fill, late)]

    shape = tuple(size * (gap + 1) for size, (_, _, gap) in zip(strategy.local(0), early))
    return strategy.manually(run, chain.transfers(shape, source.dtype), _PURPOSE)


@algorithm("concatenate", only_if_mixing=True)
def concatenate(strategy: Strategy) -> Strategy | None:
    dim, tiling = strategy.signature.params["dimension"], strategy.results[0]
    axes, piece = tiling[dim], strategy.local(-1)[dim]
    exchanges, operands, transfers, offset = [], [], [], 0
    for index, tensor in enumerate(strategy.signature.operands):
        exchange = over(axes, tensor.shape[dim], -offset, piece, piece)
        if _is_expensive(exchange, tensor.shape[dim]):
            exchange = replace(exchange, held=None)
        exchanges.append(exchange)
        operands.append(tiling if exchange.held else _without(tiling, [dim]))
        transfers += exchange.transfers(axes, strategy.local(index), dim, tensor.dtype)
        offset += tensor.shape[dim]

    def run(shard: Shard, *parts: Any) -> list[Any]:
        result = 0
        for exchange, part in zip(exchanges, parts):
            result = exchange.run(shard, axes, part, dim, result)
        return [result]

    return replace(strategy, operands=tuple(operands)).manually(run, transfers, _PURPOSE)


@algorithm("rotate", only_if_mixing=True)
def rotate(strategy: Strategy) -> Strategy | None:
    signature, tiling = strategy.signature, strategy.results[0]
    source, dim = signature.operands[0], signature.params["dim"]
    piece = strategy.local(1)[dim]
    exchange = over(tiling[dim], source.shape[dim], signature.params["first"], piece, piece)
    chain = Chain(tiling, {dim: replace(exchange, wraps=True)})
    if not chain.is_practical:
        return None
    return strategy.manually(
        lambda shard, x: [chain.run(shard, x, 0)],
        chain.transfers(strategy.local(0), source.dtype),
        "elements wrap around to the next shards",
    )


@algorithm("rev", only_if_mixing=True)
def reverse(strategy: Strategy) -> Strategy | None:
    source, pieces = strategy.signature.operands[0], strategy.local(0)
    exchanges = {
        dim: over(
            axes, source.shape[dim], source.shape[dim] - pieces[dim], -pieces[dim], pieces[dim]
        )
        for dim, axes in _shifted(strategy).items()
    }
    chain = Chain(strategy.operands[0], exchanges)
    return strategy.manually(
        lambda shard, x: strategy.bind(chain.run(shard, x, 0)),
        chain.transfers(pieces, source.dtype),
        "the shards change places",
    )
