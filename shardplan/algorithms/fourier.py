"""An FFT along sharded dimensions: transform what is whole, move the axes there, and go on."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.algorithms.exchange import Exchange, pad_along, resized
from shardplan.algorithms.strategy import Shard, Strategy, algorithm
from shardplan.sharding.axes import Axes, Shape, Tiling, ceil_div, count, local_shape, merge
from shardplan.sharding.tiles import move_and_merge
from shardplan.sharding.traffic import ALL_TO_ALL, Transfer

_PURPOSE = "each transformed dimension must be whole in its turn"


class _Stage(NamedTuple):
    """Transform ``dims``, and then move ``axes`` from one dimension to another."""

    dims: list[int]
    axes: Axes
    origin: int
    target: int
    size: int
    """The size of the dimension ``origin``, without its padding."""
    sent: int
    """The bytes of a shard, with ``target`` padded to a multiple of ``axes``."""


@algorithm("fft")
def fft(strategy: Strategy) -> Strategy | None:
    return _in_stages(strategy) or _lone(strategy)


def _in_stages(strategy: Strategy) -> Strategy | None:
    source, result = strategy.signature.tensors
    kind, tiling = strategy.signature.params["fft_type"].name, strategy.operands[0]
    rank, last = len(tiling), len(tiling) - 1
    pending = list(range(rank - len(strategy.signature.params["fft_lengths"]), rank))
    done: list[int] = []
    stages: list[_Stage] = []
    while sharded := [dim for dim in pending if tiling[dim]]:
        ready, origin = [dim for dim in pending if dim not in sharded], sharded[-1]
        # The half-length dimension of a real transform goes first one way, and last the other.
        is_real = kind == "RFFT" and last in sharded
        if is_real:
            ready = []
        elif kind == "IRFFT":
            ready = [dim for dim in ready if dim != last]
            origin = max(sharded, key=lambda dim: (dim != last, dim))
        tensor = result if kind == "RFFT" and not is_real else source
        axes, finished = tiling[origin], done + ready
        # Axes that move to a dimension that still waits for its turn have to move again.
        waiting = [dim for dim in pending if dim not in ready]
        choices = [
            (dim in waiting, waste, dim not in finished, count(tiling[dim]), dim)
            for dim in range(rank)
            if dim != origin and (waste := _waste(tensor.shape[dim], tiling[dim], axes)) is not None
        ]
        if not choices:
            return None
        target = min(choices)[-1]
        if ready != list(range(rank - len(ready), rank)):
            # XLA transforms only trailing dimensions without a transpose, so the rest can wait.
            ready = [dim for dim in ready if dim == target or (kind == "RFFT" and dim == last)]
        pending, done = [dim for dim in pending if dim not in ready], done + ready
        held = _padded(local_shape(tensor.shape, tiling), target, axes)
        sent = math.prod(held) * tensor.itemsize
        stages.append(_Stage(ready, axes, origin, target, tensor.shape[origin], sent))
        tiling = move_and_merge(tiling, origin, target, len(axes))

    def transform(shard: Shard, x: Any, dims: list[int]) -> Any:
        is_half = kind.endswith("RFFT") and last in dims
        name = kind if is_half else kind.replace("R", "")
        sizes = [result.shape[dim] if name == "IRFFT" else x.shape[dim] for dim in sorted(dims)]
        return _transform(shard, x, name, sorted(dims), sizes) if dims else x

    def run(shard: Shard, x: Any) -> list[Any]:
        for dims, axes, origin, target, size, _ in stages:
            x = transform(shard, x, dims)
            x = pad_along(x, target, 0, -x.shape[target] % count(axes))
            x = lax.all_to_all(x, shard.names(axes), target, origin, tiled=True)
            x = lax.slice_in_dim(x, 0, size, axis=origin)
        return [transform(shard, x, pending)]

    transfers = [Transfer.of(ALL_TO_ALL, stage.axes, stage.sent) for stage in stages]
    moved: Tiling = tuple(map(merge, tiling))
    # Each all-to-all needs a transpose and another transform.
    strategy = replace(strategy, results=(moved,), extra_passes=2 * len(stages))
    return strategy.manually(run, transfers, _PURPOSE if stages else "")


def _waste(size: int, present: Axes, added: Axes) -> float | None:
    """The share of padding in a dimension that gains axes, or None if it is too short for them."""
    pieces = count(present + added)
    if size % pieces and (present or 2 * size <= pieces):
        return None
    return -size % pieces / size


def _padded(shape: Shape, dim: int, axes: Axes) -> Shape:
    return resized(shape, dim, ceil_div(shape[dim], count(axes)) * count(axes))


def _lone(strategy: Strategy) -> Strategy | None:
    """Run a one-dimensional transform whose axes have no other dimension to move to."""
    params, axes = strategy.signature.params, strategy.operands[0][-1]
    kind, (*others, size) = params["fft_type"].name, params["fft_lengths"]
    is_real = kind.endswith("RFFT")
    if others or size % (count(axes) ** 2 * (2 if is_real else 1)) or size > np.iinfo(np.int32).max:
        return None
    if is_real:
        return _as_half_as_long(strategy, axes, size // 2)
    held = strategy.signature.operands[0].local_bytes(strategy.operands[0])
    return replace(strategy, extra_passes=6).manually(
        lambda shard, x: [_cooley_tukey(shard, x, kind, axes)],
        [Transfer.of(ALL_TO_ALL, axes, held)] * 3,
        _PURPOSE,
    )


def _cooley_tukey(shard: Shard, x: Any, kind: str, axes: Axes) -> Any:
    """A complex transform of length ``p * m`` on ``p`` shards.

    Shard ``i`` holds ``x[m * i + j]``. With ``w`` the root of unity of order ``p * m``,

        y[k + p*l] = sum_j  w**(p*j*l) * w**(j*k) * (sum_i  w**(m*i*k) * x[m*i + j])

    The inner sum is a transform of length ``p`` across the shards, and the outer one of length
    ``m``. An all-to-all comes before each, and a third puts the result in order.
    """
    shards, last = count(axes), x.ndim - 1
    size, columns = shards * x.shape[-1], x.shape[-1] // shards

    def exchange(x: Any) -> Any:
        x = x.reshape(*x.shape[:last], shards, columns)
        return lax.all_to_all(x, shard.names(axes), last, last, tiled=True)

    powers = lax.iota(np.int32, shards)[:, None] * _positions(shard, axes, columns)
    twiddles = _roots_of_unity(powers if kind == "IFFT" else -powers, size, x.dtype)
    y = _transform(shard, exchange(x), kind, [last], [shards]) * twiddles
    y = _transform(shard, exchange(y).reshape(x.shape), kind, [last], [x.shape[-1]])
    return exchange(y).swapaxes(-1, -2).reshape(x.shape)


def _as_half_as_long(strategy: Strategy, axes: Axes, n: int) -> Strategy:
    """A real transform of length ``2 * n``, as a complex one of ``z = x[0::2] + i * x[1::2]``.

    With ``Z`` the transform of ``z``, ``Z[n] = Z[0]``, and ``w`` the root of unity of order ``2n``,

        X[k] = (Z[k] + conj(Z[n-k])) / 2  -  i * w**-k * (Z[k] - conj(Z[n-k])) / 2

    The same with ``+ i * w**k`` gives ``Z`` from ``X``. So a shard needs its mirror image, and a
    few elements of its neighbour, since ``X`` is one longer than ``Z``.
    """
    is_forward, shards = strategy.signature.params["fft_type"].name == "RFFT", count(axes)
    half, spectrum = n // shards, n // shards + 1  # the lengths of a shard of Z and of X
    held, wanted, end = (half, spectrum, n) if is_forward else (spectrum, half, n + 1)
    own = Exchange(shards, held, 0, wanted, wanted, 0, end, wraps=is_forward)
    mirrored = replace(own, first=n + 1 - wanted, step=-wanted)
    *batch, _ = strategy.local(0)
    last, widest = len(batch), max(strategy.signature.tensors, key=lambda tensor: tensor.itemsize)

    def untangled(shard: Shard, x: Any) -> Any:
        near = own.run(shard, axes, x, last, 0)
        far = jnp.flip(mirrored.run(shard, axes, x, last, 0), last).conj()
        k = _positions(shard, axes, wanted)
        if is_forward:
            turn = -1j * _roots_of_unity(-k, 2 * n, x.dtype)
        else:  # X[0] and X[n] count as real
            turn = 1j * _roots_of_unity(k, 2 * n, x.dtype)
            is_end = jnp.broadcast_to(k == 0, near.shape)
            near, far = (lax.select(is_end, y.real.astype(y.dtype), y) for y in (near, far))
        return (near + far + jnp.broadcast_to(turn, near.shape) * (near - far)) / 2

    def forward(shard: Shard, x: Any) -> list[Any]:
        z = lax.complex(*(lax.slice_in_dim(x, start, None, 2, last) for start in (0, 1)))
        return [untangled(shard, _cooley_tukey(shard, z, "FFT", axes))]

    def inverse(shard: Shard, x: Any) -> list[Any]:
        z = _cooley_tukey(shard, untangled(shard, x), "IFFT", axes)
        return [jnp.stack([z.real, z.imag], -1).reshape(*batch, 2 * half)]

    transfers = [Transfer.of(ALL_TO_ALL, axes, math.prod(batch) * half * widest.itemsize)] * 3
    for exchange in (own, mirrored):
        transfers += exchange.transfers(axes, (*batch, held), last, widest.dtype)
    run = forward if is_forward else inverse
    return replace(strategy, extra_passes=8).manually(run, transfers, _PURPOSE)


def _positions(shard: Shard, axes: Axes, length: int) -> Any:
    return shard.index(axes) * length + lax.iota(np.int32, length)


def _roots_of_unity(powers: Any, order: int, dtype: Any) -> Any:
    angles = powers.astype(jnp.finfo(dtype).dtype) / order * (2 * math.pi)
    return lax.complex(jnp.cos(angles), jnp.sin(angles))


def _transform(shard: Shard, x: Any, kind: str, dims: list[int], sizes: list[int]) -> Any:
    trailing = range(x.ndim - len(dims), x.ndim)
    x = _row_major(shard, jnp.moveaxis(x, dims, trailing))
    x = _row_major(shard, lax.fft(x, lax.FftType[kind], tuple(sizes)))
    return jnp.moveaxis(x, trailing, dims)


def _row_major(shard: Shard, x: Any) -> Any:
    """Keep the memory order of an all-gather, before or after, from reaching a transform.

    The CPU backend of JAX 0.10 would pass it on and then fail to run. A flat array has one order.
    """
    return lax.optimization_barrier(x.reshape(-1)).reshape(x.shape) if shard.on_cpu else x
