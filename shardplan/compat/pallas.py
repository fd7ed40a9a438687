"""The parameters of a ``pallas_call``."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardplan.compat.jaxprs import Eqn, Jaxpr, closed, make_jaxpr
from shardplan.compat.private import (
    discharge,
)


def kernel_name(params: dict[str, Any]) -> str:
    """The name of a ``pallas_call``: its ``name=``, else its kernel function's."""
    return str(params.get("name") or params["jaxpr"].debug_info.func_name)


def kernel_file(params: dict[str, Any]) -> str:
    """The path of the file that defines a kernel, with forward slashes."""
    return str(params["jaxpr"].debug_info.func_filename or "").replace("\\", "/")


def user_axes(mapping: Any) -> list[int]:
    """The grid axes that ``program_id`` counts: all but those that ``vmap`` added."""
    return [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]


def parallel_axes(params: dict[str, Any]) -> set[int]:
    """The grid axes whose steps the kernel's author, or ``vmap``, has declared independent."""
    mapping = params["grid_mapping"]
    semantics = getattr(params["compiler_params"], "dimension_semantics", None) or ()
    kinds = [str(getattr(kind, "value", kind)) for kind in semantics]
    declared = {axis for axis, kind in zip(user_axes(mapping), kinds) if kind == "parallel"}
    return declared | set(mapping.vmapped_dims)


def has_only_ref_effects(kernel: Jaxpr) -> bool:
    return all(
        type(e).__name__ in ("ReadEffect", "WriteEffect", "AccumEffect") for e in kernel.effects
    )


def is_full_write(eqn: Eqn) -> bool:
    """Whether ``eqn`` replaces all that a ref holds."""
    if eqn.primitive.name != "swap" or len(eqn.invars) != 2:
        return False
    ref, value = eqn.invars
    return (
        math.prod(ref.aval.shape) == math.prod(value.aval.shape)
        and ref.aval.dtype == value.aval.dtype
    )


def is_in_scalar_memory(ref: Any) -> bool:
    return str(ref.memory_space).lower().endswith("smem")


def block_size(block: Any) -> int | None:
    """The length of a plain Pallas block dimension: 1 if squeezed, None if of another kind."""
    return {"Squeezed": 1, "Blocked": getattr(block, "block_size", None)}.get(type(block).__name__)


def block_dims(mapping: Any) -> list[int]:
    """The dimensions of an array that its Pallas block keeps."""
    return [d for d, dim in enumerate(mapping.block_shape) if type(dim).__name__ != "Squeezed"]


def resized_ref(ref: Any, shape: Sequence[int]) -> Any:
    return ref.update(inner_aval=ref.inner_aval.update(shape=tuple(shape)))


def with_grid(mapping: Any, grid: Sequence[int], shapes: Sequence[Sequence[int]]) -> Any:
    """Give a grid mapping another grid, and its operands and results other shapes."""
    blocks = tuple(
        dataclasses.replace(block, array_aval=block.array_aval.update(shape=tuple(shape)))
        for block, shape in zip(mapping.block_mappings, shapes[-len(mapping.block_mappings) :])
    )
    return dataclasses.replace(mapping, grid=tuple(grid), block_mappings=blocks)


def with_block_shapes(mapping: Any, array: Sequence[int], block: Sequence[int]) -> Any:
    """A Pallas block mapping for another array shape and other block lengths."""
    kept = block_dims(mapping)
    field = "transformed_block_aval" if hasattr(mapping, "transformed_block_aval") else "block_aval"
    return dataclasses.replace(
        mapping,
        array_aval=mapping.array_aval.update(shape=tuple(array)),
        **{field: resized_ref(getattr(mapping, field), [block[dim] for dim in kept])},
        block_shape=tuple(
            dataclasses.replace(dim, block_size=block[d]) if d in kept else dim
            for d, dim in enumerate(mapping.block_shape)
        ),
    )


def kernel_as_function(params: dict[str, Any]) -> Jaxpr:
    """The kernel of a ``pallas_call``, from the contents of its refs to their new contents."""
    with params["grid_mapping"].trace_env():
        return discharge.discharge_state(closed(params["jaxpr"]))


def trace_kernel(fn: Callable[..., Any], avals: Sequence[Any], params: dict[str, Any]) -> Jaxpr:
    """Trace ``fn`` on refs, as the kernel of the ``pallas_call`` that has ``params``."""
    with params["grid_mapping"].trace_env():
        traced = jax.make_jaxpr(fn)(*avals)
    return make_jaxpr(traced.jaxpr.invars, [], traced.eqns, params["jaxpr"])
