"""Find the products and quotients that scale by a constant which is safe for a partial sum."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardplan.graph.ir import Graph
from shardplan.rules.linearity import is_safe_scale
from shardplan.rules.signature import LINK, OpSignature

_MAX_DEPTH = 12
_COPYING_LINKS = ("invariant", "inline", "pass")
_EVALUATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sqrt": np.sqrt,
    **dict.fromkeys(["convert_element_type", "copy", "stage"], lambda x: x),
}


def safe_scales(graph: Graph, signature: OpSignature, ins: list[int]) -> frozenset[int]:
    """The operands of a ``mul`` or a ``div`` that are constants which may scale a partial sum."""
    dtype = signature.results[0].dtype
    return frozenset(
        position
        for position, value in enumerate(ins)
        if (scalar := _scalar(graph, value)) is not None
        and is_safe_scale(signature.name, complex(scalar), dtype)
    )


def _scalar(graph: Graph, value: int, depth: int = 0) -> np.ndarray | None:
    """The number that ``value`` always holds, if that is easy to tell."""
    op, tensor = graph.producer[value], graph.tensors[value]
    if tensor.shape or depth > _MAX_DEPTH or not jnp.issubdtype(tensor.dtype, jnp.number):
        return None
    if value in graph.literals:
        held = graph.literals[value] if op else graph.literals[value].val
        is_remote = isinstance(held, jax.Array) and (
            isinstance(held, jax.core.Tracer) or not held.is_fully_addressable
        )
        return None if is_remote else np.asarray(held).astype(tensor.dtype)
    if op is None:  # a carried value, whose link is made after the loop's body
        return None
    name, params = op.signature.name, op.signature.params
    if name == LINK and params["role"] in _COPYING_LINKS and len(op.ins) == 1:
        return _scalar(graph, op.ins[0], depth + 1)
    if name not in _EVALUATORS:
        return None
    operands = []
    for operand in op.ins:
        operands.append(_scalar(graph, operand, depth + 1))
        if operands[-1] is None:
            return None
    with np.errstate(all="ignore"):
        return np.asarray(_EVALUATORS[name](*operands)).astype(tensor.dtype)
