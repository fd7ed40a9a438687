"""Values that depend on their place in the whole array: an iota, and random bits.

``part`` is the number of the part, and ``shape`` is that of the whole.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from shardplan import compat

Shape = tuple[int, ...]
_WORD = 2**32


def iota(part: jax.Array, shape: Shape, dtype: Any, dim: int, stride: int, parts: int) -> jax.Array:
    rows = _rows(part, shape[dim], stride, parts)
    local = (*shape[:dim], len(rows), *shape[dim + 1 :])
    return lax.broadcast_in_dim(lax.convert_element_type(rows, dtype), local, [dim])


def _rows(part: jax.Array, length: int, stride: int, parts: int) -> jax.Array:
    """The places of a part's rows among all ``length``."""
    own, run = lax.iota(np.uint32, length // parts), np.uint32(stride)
    first = lax.convert_element_type(part, np.uint32) * run
    if stride == 1:
        return own * np.uint32(parts) + first
    return lax.div(own, run) * np.uint32(parts * stride) + lax.rem(own, run) + first


def can_draw(eqn: compat.Eqn) -> bool:
    """Whether :func:`bits` can make a part of this ``random_bits``."""
    shape, width = eqn.params["shape"], eqn.params["bit_width"]
    with eqn.ctx.manager:
        is_partitionable = compat.threefry_is_partitionable()
    if is_partitionable:
        return math.prod(shape[: _low_dims(shape)]) < _WORD
    return width <= 32 and math.prod(shape) < _WORD - 1


def _low_dims(shape: Shape) -> int:
    """The first of the trailing dimensions whose flat index fits a word."""
    return next(dim for dim in range(len(shape) + 1) if math.prod(shape[dim:]) < _WORD)


def bits(
    keys: jax.Array, part: jax.Array, shape: Shape, width: int, dim: int, stride: int, parts: int
) -> jax.Array:
    """Draw one part of ``random_bits``, for threefry keys. ``dim`` counts within ``shape``."""
    local = (*keys.shape, *shape[:dim], shape[dim] // parts, *shape[dim + 1 :])
    data = jax.random.key_data(keys)
    key = [
        lax.broadcast_in_dim(lax.index_in_dim(data, k, keys.ndim, False), local, range(keys.ndim))
        for k in (0, 1)
    ]

    def flat_index(start: int, stop: int) -> jax.Array:
        index = lax.full(local, 0, np.uint32)
        for d in range(start, stop):
            places = (
                _rows(part, shape[d], stride, parts) if d == dim else lax.iota(np.uint32, shape[d])
            )
            steps = places * np.uint32(math.prod(shape[d + 1 : stop]))
            index += lax.broadcast_in_dim(steps, local, [keys.ndim + d])
        return index

    dtype = np.dtype(f"uint{width}")
    if not compat.threefry_is_partitionable():
        return _paired_bits(key, flat_index(0, len(shape)), math.prod(shape), width).astype(dtype)
    # The counter is the flat index, in two words.
    first = _low_dims(shape)
    high, low = flat_index(0, first), flat_index(first, len(shape))
    if first:
        high, low = _multiply_add(high, math.prod(shape[first:]), low)
    else:  # zeros, but vmap of the hash fails unless it maps both words
        high = low & high
    a, b = threefry2x32_p.bind(*key, high, low)
    if width == 64:
        return (a.astype(dtype) << dtype.type(32)) | b.astype(dtype)
    return (a ^ b).astype(dtype)


def _multiply_add(x: jax.Array, factor: int, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of ``x * factor + y``."""
    scale = lax.full_like(x, factor)
    low = x * scale + y
    return lax.mulhi(x, scale) + (low < y).astype(np.uint32), low


def _paired_bits(key: list[jax.Array], index: jax.Array, size: int, width: int) -> jax.Array:
    """Draw bits with ``jax_threefry_partitionable`` off: word ``i`` is hashed with ``i + half``."""
    per_word = 32 // width
    words = -(-size // per_word)
    word, half = lax.div(index, np.uint32(per_word)), np.uint32(-(-words // 2))
    is_first = word < half
    first = lax.select(is_first, word, word - half)
    second = lax.select(first + half < np.uint32(words), first + half, jnp.zeros_like(first))
    drawn = lax.select(is_first, *threefry2x32_p.bind(*key, first, second))
    return drawn >> (lax.rem(index, np.uint32(per_word)) * np.uint32(width))
