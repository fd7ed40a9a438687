"""Which operations are linear, f(a + b) = f(a) + f(b), and which can safely run on partial sums.

Being linear is not enough for that. The shares of a sum may be large and cancel. An operation that
enlarges each share, or rounds it coarsely, then overflows or loses a total that is small.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from shardplan.rules.registry import TRAITS, names
from shardplan.rules.signature import LINK, OpSignature

Positions = tuple[int, ...]
"""The operands that an operation is linear in, taken together. All are partial or none is."""

SCALINGS = names("mul div")

# These are linear too, but have no strategy for partial sums, and so no `Traits.linear_in`.
_LINEAR_IN_ALL = names("concatenate pad stack")
_LINEAR_IN_FIRST = names(
    """
    slice split unstack rev tile cumsum dynamic_slice stop_gradient pvary psum psum_invariant
    reduce_scatter all_gather all_gather_invariant all_to_all ppermute layout_constraint
    """
)


def linear_in(name: str, operands: Sequence[Any], results: Sequence[Any]) -> list[Positions]:
    """List the sets of operands that a primitive is linear in, for these dtypes."""
    if not results or not all(map(adds_up, results)):
        return []

    def stays_a_sum(dtype: Any) -> bool:
        if jnp.issubdtype(results[0], jnp.inexact):
            # Integer terms may wrap where their sum does not, or the other way round.
            return jnp.issubdtype(dtype, jnp.inexact)
        return dtype == results[0] and not TRAITS[name].rounds_integers

    linear = _linear_operands(name, len(operands), len(results))
    return [each for each in linear if all(stays_a_sum(operands[k]) for k in each)]


def deferrable_positions(signature: OpSignature) -> list[Positions]:
    """Each set of operands whose partial sums an operation can safely read unreduced."""
    operands, results = (
        [t.dtype for t in side] for side in (signature.operands, signature.results)
    )
    if signature.manual or not signature.free or not all(t.itemsize for t in signature.results):
        return []
    if signature.name == LINK:
        is_safe = may_reorder if signature.params["role"] == "carry" else adds_up
        passes = signature.params.get("linear") and is_safe(results[0])
        return [tuple(range(len(operands)))] if passes else []
    if not TRAITS[signature.name].linear_in:
        return []
    return [at for at in linear_in(signature.name, operands, results) if _is_safe(signature, at)]


def adds_up(dtype: Any) -> bool:
    """Whether a sum of this type may come in shares. An 8-bit float rounds each too coarsely."""
    return jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1


def may_reorder(dtype: Any) -> bool:
    """Whether additions may be regrouped. Integers wrap exactly, but narrow floats soon stall."""
    return adds_up(dtype) and (dtype.itemsize >= 4 or jnp.issubdtype(dtype, jnp.integer))


def is_safe_scale(name: str, scalar: complex, dtype: Any) -> bool:
    """Whether multiplying or dividing floats by ``scalar`` neither enlarges nor coarsens them."""
    size = abs(scalar)
    shrinks = size <= 1 if name == "mul" else 1 <= size < math.inf
    is_exact = dtype == jnp.bfloat16 and math.frexp(size)[0] == 0.5  # a float16 would underflow
    return shrinks and (may_reorder(dtype) or is_exact)


def _linear_operands(name: str, operands: int, results: int) -> Sequence[Positions]:
    every = tuple(range(operands))
    if name in _LINEAR_IN_ALL:
        return [every]
    if name in _LINEAR_IN_FIRST:
        return [(0,)] if results == 1 or operands == 1 else []
    match name:
        case "select_n":
            return [every[1:]]
        case "dynamic_update_slice":
            return [(0, 1)]
        case "dot_general":
            return [(0,), (1,)]
    return TRAITS[name].linear_in


def _is_safe(signature: OpSignature, positions: Positions) -> bool:
    """Whether a linear operation neither enlarges the shares nor rounds them to a narrow float."""
    name, result = signature.name, signature.results[0]
    shares = [signature.operands[position] for position in positions]
    if not all(t.dtype == result.dtype or _widens(t.dtype, result.dtype) for t in shares):
        return False
    if name in SCALINGS:
        scale = 1 - positions[0]
        is_exact = jnp.issubdtype(result.dtype, jnp.integer) and not signature.operands[scale].shape
        return is_exact or scale in signature.safe_scales
    # Copies of a share that are added up again multiply it.
    sizes = [math.prod(t.shape) for t in shares]
    if not name.startswith("scatter") and min(sizes) < math.prod(result.shape):
        return False
    return may_reorder(result.dtype) or TRAITS[name].keeps_elements or name == "neg"


def _widens(source: Any, target: Any) -> bool:
    are_floats = jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(target, jnp.floating)
    return are_floats and 1 < source.itemsize < target.itemsize
