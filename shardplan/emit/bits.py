"""Move floats as unsigned integers where XLA would otherwise compute on them.

A read from a sharded dimension is a sum to which all shards but one give zeros. As floats, that
sum loses ``-0.0``, denormals and the payloads of NaNs, and ``float8_e8m0fnu`` has no zero to give.
The CPU backend also widens some narrow floats to select or send them, with the same losses.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan.algorithms.strategy import only_moves
from shardplan.emit.derivatives import ArrayFunction
from shardplan.graph.ir import Graph, Op
from shardplan.rules.signature import CONSTANT, CONSTRAINT, INPUT, LINK

_BITCAST = "bitcast_convert_type"


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


@functools.cache
def is_widened_on_cpu(dtype: Any) -> bool:
    return is_inexact(dtype) and dtype != np.float16 and dtype.itemsize < 4


def to_bits(x: Any) -> Any:
    """View floats as unsigned integers. A complex array gains a first dimension, for its parts."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return to_bits(jnp.stack([x.real, x.imag]))
    return lax.bitcast_convert_type(x, jnp.dtype(f"uint{jnp.finfo(x.dtype).bits}"))


def from_bits(bits: Any, dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(*from_bits(bits, jnp.finfo(dtype).dtype))
    return lax.bitcast_convert_type(bits, dtype)


def on_bits(fn: ArrayFunction, dtype: Any) -> ArrayFunction:
    """Apply ``fn``, which only moves elements of the real type ``dtype``, to their bits."""

    def exact(*operands: Any) -> list[Any]:
        results = fn(*(to_bits(x) if x.dtype == dtype else x for x in operands))
        return [from_bits(x, dtype) for x in results]

    return exact


def sum_of_bits(x: Any, names: tuple[str, ...], scattered: int | None) -> Any:
    """Run ``psum``, or ``psum_scatter``, on bits. At most one device may have each element."""
    bits = to_bits(x)
    shape = list(bits.shape)
    if scattered is not None:
        scattered += bits.ndim - x.ndim
        shape[scattered] //= lax.axis_size(names)
    # Not every backend sums narrow integers as they are, and widening them would send more.
    in_word = 32 // jnp.iinfo(bits.dtype).bits
    packs = in_word in (2, 4) and bits.ndim > 0 and shape[-1] % in_word == 0
    words = bits
    if packs:
        words = lax.bitcast_convert_type(bits.reshape(*bits.shape[:-1], -1, in_word), np.uint32)
    if scattered is None:
        words = lax.psum(words, names)
    else:
        words = lax.psum_scatter(words, names, scatter_dimension=scattered, tiled=True)
    return from_bits(lax.bitcast_convert_type(words, bits.dtype).reshape(shape), x.dtype)


def verbatim_values(graph: Graph) -> set[int]:
    """The values whose bits can be told: no arithmetic lies before them, and none after.

    Their elements come from an argument, a constant or a bitcast, and go to a result or a bitcast.
    """

    def passes(op: Op) -> bool:
        return op.signature.name in (CONSTRAINT, LINK) or only_moves(op.signature)

    sinks = graph.outputs + [op for op in graph.ops if op.signature.name == _BITCAST]
    pending, seen = [graph.root[op.ins[0]] for op in sinks], set()
    readers: dict[int, list[int]] = {}
    sources = []
    while pending:
        value = pending.pop()
        op = graph.producer[value]
        if value in seen or op is None:
            continue
        seen.add(value)
        if op.signature.name in (INPUT, CONSTANT, _BITCAST):
            sources.append(value)
        elif passes(op):
            for operand in op.ins:
                if graph.tensors[operand].dtype == graph.tensors[value].dtype:
                    readers.setdefault(graph.root[operand], []).append(value)
                    pending.append(graph.root[operand])
    verbatim: set[int] = set()
    while sources:
        value = sources.pop()
        verbatim.add(value)
        sources += readers.pop(value, ())
    return verbatim
