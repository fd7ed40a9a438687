"""Operations that mix the elements along some dimensions: reductions, scans, sorts, windows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardplan.rules.registry import rule
from shardplan.rules.rule import Kind, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import FusionClass, LocalShapes, Traits

# A custom `reduce` may start from a value that is no identity, which shards would each count.
_KINDS = {"argmax": Kind.PERMUTATION, "argmin": Kind.PERMUTATION, "reduce": Kind.REPLICATION}
_ROOT = Traits(fusion=FusionClass.ROOT)


def _may_be_nan(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


# XLA's all-reduce may drop a NaN from a maximum, and not every backend has a bitwise one.
@rule("reduce_max reduce_min", replace(_ROOT, selects=True, xla_reduces_wrongly=_may_be_nan))
@rule(
    "reduce_and reduce_or",
    replace(_ROOT, votes=True, xla_reduces_wrongly=lambda dtype: dtype != jnp.bool_),
)
@rule("reduce_xor", replace(_ROOT, xla_reduces_wrongly=lambda _: True))
@rule("reduce_sum", replace(_ROOT, linear_in=((0,),), xla_propagates=True))
@rule(["reduce_prod", *_KINDS], _ROOT)
def reduce(signature: OpSignature) -> Rule:
    """Kept dimensions pass through. A custom ``reduce`` needs the others whole."""
    reduced = signature.params["dimensions" if signature.name == "reduce" else "axes"]
    builder, arrays, kept = RuleBuilder(signature), len(signature.results), 0
    for dim in range(len(signature.operands[0].shape)):
        if dim in reduced:
            builder.factor([dim] * arrays, [], _KINDS.get(signature.name, Kind.REDUCTION))
        else:
            builder.factor([dim] * arrays, [kept] * arrays)
            kept += 1
    return builder.build(additive=signature.name == "reduce_sum")


@rule("cumsum cumprod cumlogsumexp")
@rule("cummax cummin", Traits(selects=True))
def cumulative(signature: OpSignature) -> Rule:
    """The summed dimension needs the totals of earlier shards; the others pass through."""
    builder = RuleBuilder(signature)
    for dim in range(len(signature.operands[0].shape)):
        builder.across([dim], Kind.PERMUTATION if dim == signature.params["axis"] else Kind.PASS)
    return builder.build()


_SORTING = Traits(decides=True, landmark=True, xla_gathers=True)


@rule("sort", _SORTING)
def sort(signature: OpSignature) -> Rule:
    """The sorted dimension stays whole; the others pass through."""
    shape, builder = signature.operands[0].shape, RuleBuilder(signature)
    along = signature.params["dimension"]
    nowhere_else = all(size == 1 for dim, size in enumerate(shape) if dim != along)
    for dim in range(len(shape)):
        kind = Kind.REPLICATION if dim == along else Kind.PASS
        builder.across([dim], kind, blocked=dim == along and nowhere_else)
    return builder.build()


@rule("top_k", _SORTING)
@rule("approx_top_k", replace(_SORTING, landmark=False))
def top_k(signature: OpSignature) -> Rule:
    """The other dimensions pass through. An exact ``top_k`` also runs in two stages."""
    rank, builder = len(signature.operands[0].shape), RuleBuilder(signature)
    along = signature.params["axis" if signature.name == "top_k" else "reduction_dimension"] % rank
    for dim in range(rank):
        if dim != along:
            builder.across([dim])
        elif signature.name == "top_k":
            builder.factor([dim], [], Kind.PERMUTATION)
    return builder.build()


def _fft_flops(signature: OpSignature, local: LocalShapes) -> float:
    per_element = 2.5 if signature.params["fft_type"].name.endswith("RFFT") else 5
    length = max(2, math.prod(signature.params["fft_lengths"]))
    return per_element * max(map(math.prod, local.shapes)) * math.log2(length)


_FFT = Traits(flops=_fft_flops, decides=True, landmark=True, moves_axes=True)


@rule("fft", replace(_FFT, xla_gathers=True, xla_needs_row_major=True))
def fft(signature: OpSignature) -> Rule:
    """Batch dimensions pass through. A transformed one that is sharded needs all-to-alls."""
    rank, transformed = len(signature.operands[0].shape), len(signature.params["fft_lengths"])
    builder = RuleBuilder(signature).across(range(rank - transformed))
    return builder.across(range(rank - transformed, rank), Kind.PERMUTATION).build()


@rule("reduce_window reduce_window_sum", Traits(windowed=True))
@rule("reduce_window_max reduce_window_min", Traits(windowed=True, selects=True))
@rule("select_and_scatter_add select_and_scatter select_and_gather_add")
def window(signature: OpSignature) -> Rule:
    """A dimension with a window, a stride or padding needs a halo; the others pass through."""
    builder, params = RuleBuilder(signature), signature.params
    for dim, size in enumerate(signature.results[0].shape):
        steps = ("window_dimensions", "window_strides", "base_dilation")
        plain = all(params[key][dim] == 1 for key in steps if key in params)
        kind = Kind.PASS if plain and not any(params["padding"][dim]) else Kind.PERMUTATION
        builder.across([dim], kind, size=size)
    return builder.build()


def extreme(dtype: Any, *, lowest: bool) -> Any:
    """The value of a type that no other is below, or above."""
    if jnp.issubdtype(dtype, jnp.inexact):
        bound = np.array(-np.inf if lowest else np.inf).astype(dtype)
        limits = jnp.finfo(dtype)  # some narrow floats have no infinity
        return bound if np.isinf(bound) else limits.min if lowest else limits.max
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max, dtype)
    return not lowest
