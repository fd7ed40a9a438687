"""The options of a ``jax.jit``, its caches and its C++ dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.experimental.layout import Format
from jax.sharding import PartitionSpec

from shardplan.compat.private import (
    MissingName,
    core,
    lib,
    pxla,
    tree_util,
    util,
    warn_slower,
)

_GIVEN = (PartitionSpec, jax.sharding.Sharding)
INLINE_TYPES = (jax.Inline,) if hasattr(jax, "Inline") else ()
"""What ``inline`` may be, beside a bool."""


def jit_options(fn: Any) -> tuple[Callable[..., Any], dict[str, Any]] | None:
    """The function under a ``jax.jit`` and that jit's options, or None if ``fn`` is not one."""
    # jax.grad and functools.wraps copy `_jit_info`, so only the type tells.
    if type(fn).__name__ != "PjitFunction" or hasattr(fn, "_is_shardplans"):
        return None
    if not (hasattr(fn, "_jit_info") and hasattr(fn, "_fun")):
        raise MissingName("options on a jitted function (_jit_info and _fun)")
    info = fn._jit_info

    def pins(tree: Any, shardings: Sequence[Any], layouts: Sequence[Any]) -> Any:
        given: list[Any] = [s if isinstance(s, _GIVEN) else None for s in shardings]
        if any(layouts):
            given = [s if order is None else Format(order, s) for s, order in zip(given, layouts)]
        return tree.unflatten(given)

    return fn._fun, {
        "in_shardings": pins(
            info.in_shardings_treedef, info.in_shardings_leaves, info.in_layouts_leaves
        ),
        "out_shardings": pins(
            info.out_shardings_treedef, info.out_shardings_leaves, info.out_layouts_leaves
        ),
        "static_argnums": info.static_argnums,
        "static_argnames": info.static_argnames,
        "donate_argnums": info.donate_argnums,
        "donate_argnames": info.donate_argnames,
        "compiler_options": dict(info.compiler_options_kvs),
        "keep_unused": info.keep_unused,
        "inline": info.inline,
    }


def clear_with_jax(cache: Any) -> None:
    """Have ``jax.clear_caches`` call ``cache.cache_clear``, for as long as ``cache`` lives."""
    util.register_cache(cache, "shardplan.jit")


def input_shardings(compiled: Any) -> list[Any]:
    """Those of its arguments. The public property fails if the program closes over refs."""
    every = compiled._input_shardings_flat()
    return list(every[len(every) - compiled.in_tree.num_leaves :])


def output_shardings(compiled: Any) -> list[Any]:
    """Those of its results. The public property fails if the program also writes refs."""
    return list(compiled._executable._out_shardings[: compiled.out_tree.num_leaves])


def own_layout(x: Any) -> Any:
    """The memory order of an array or a shape, or None if it is its device's default."""
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.format.layout
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array) or not x.committed:
        return None
    layout = getattr(getattr(x, "format", None), "layout", None)
    return None if pxla.is_default_layout(layout, x.sharding, x.aval) else layout


def is_under_checkify() -> bool:
    """Whether ``checkify`` is among the transformations that are tracing the caller."""
    trace = core.trace_ctx.trace
    while trace is not None:
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        if getattr(info, "traced_for", None) == "checkify":
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def is_staging() -> bool:
    """Whether the caller is being traced to a jaxpr, as under ``jit`` but not a bare ``grad``."""
    trace = core.trace_ctx.trace
    while trace is not None and not hasattr(trace, "frame"):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def untransformed() -> AbstractContextManager[None]:
    """Run operations on concrete values at once, unseen by any transformation around them."""
    return core.eval_context()


def dispatcher(
    name: str, on_miss: Callable[..., Any], positions: Any, names: Any, capacity: int
) -> Callable[..., Any] | None:
    """The C++ front of a ``jax.jit`` with these static arguments, or None if JAX has none.

    ``on_miss`` takes a call and returns its result, and a shortcut from :func:`call_compiled` or
    None. A shortcut then runs every call with equal types, shardings and context without Python.
    """

    def plain(*args: Any, **kwargs: Any) -> Any:  # for jax.disable_jit and jax.debug_nans
        return on_miss(*args, **kwargs)[0]

    try:
        fast = lib._jax.pjit(
            name,
            plain,
            lambda *args, **kwargs: (*on_miss(*args, **kwargs), False),
            sorted(positions),
            sorted(names),
            pxla.JitGlobalCppCacheKeys(),
            tree_util.dispatch_registry,
            pxla.cc_shard_arg,
            lib._jax.PjitFunctionCache(capacity=capacity),
        )
    except (AttributeError, TypeError):
        _warn_of_python_dispatch()
        return None
    fast._fun, fast._is_shardplans = plain, True
    return fast


def call_compiled(compiled: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The result of a ``jax.stages.Compiled``, and a shortcut to it for :func:`dispatcher`."""
    try:
        call = compiled._executable.create_cpp_call(compiled._params)
        with_shortcut = None if call is None else call._cache_miss
    except (AttributeError, TypeError):
        _warn_of_python_dispatch()
        with_shortcut = None
    if with_shortcut is None:
        return compiled(*args, **kwargs), None
    return with_shortcut(*args, **kwargs)[:2]


def _warn_of_python_dispatch() -> None:
    warn_slower("C++ dispatcher", "every call of an sp.jit function now goes through Python")
