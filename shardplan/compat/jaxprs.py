"""Jaxprs, their types and their equations."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core as extend

from shardplan.compat.private import (
    config,
    core,
    discharge,
    mesh_lib,
    partial_eval,
    sharding_impls,
    source_info_util,
)

Jaxpr = Any  # open or closed; the two are one class from JAX 0.12
Eqn = Any
Var: Any = extend.Var
Literal: Any = extend.Literal
Tracer: Any = jax.core.Tracer
Primitive: Any = extend.Primitive
ShapedArray: Any = jax.core.ShapedArray

_Open: Any = extend.Jaxpr
_Closed: Any = getattr(extend, "ClosedJaxpr", _Open)
_WIDE_TYPES = frozenset(["float64", "complex128", "int64", "uint64"])


def is_jaxpr(x: Any) -> bool:
    return isinstance(x, _Open | _Closed)


def _opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, _Closed) else _Closed(jaxpr, ())


def function_of(jaxpr: Jaxpr) -> str:
    """The name and line of the function that it was traced from."""
    return _opened(jaxpr).debug_info.func_src_info


def is_from_jax(custom_jvp_call: Eqn) -> bool:
    """Whether JAX defines the function and its rule. That of ``custom_root`` calls the user's."""
    params, package = custom_jvp_call.params, os.path.dirname(jax.__file__) + os.sep
    return all(
        (info.func_filename or "").startswith(package) and info.func_name != "_root_jvp"
        for info in (_opened(params["call_jaxpr"]).debug_info, params["jvp_jaxpr_fun"].debug_info)
    )


def consts_of(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def make_jaxpr(
    invars: Sequence[Any],
    outvars: Sequence[Any],
    eqns: Sequence[Eqn],
    like: Jaxpr,
    consts: Sequence[tuple[Any, Any]] = (),
) -> Jaxpr:
    """A jaxpr that is open or closed as ``like`` is. ``consts`` pairs variables with values."""
    inner = _opened(like)
    effects = frozenset().union(*(eqn.effects for eqn in eqns if eqn.effects))
    constvars, values = [var for var, _ in consts], [value for _, value in consts]
    info = inner.debug_info
    if (len(invars), len(outvars)) != (len(inner.invars), len(inner.outvars)):
        info = info.with_unknown_names()
    is_high = inner.is_high or any(map(_is_high, eqns))
    if _Closed is _Open:
        return _Open(constvars, invars, outvars, eqns, effects, info, is_high, values)
    made = _Open(constvars, invars, outvars, eqns, effects, info, is_high)
    return _Closed(made, values) if isinstance(like, _Closed) else made


def _is_high(eqn: Eqn) -> bool:
    """Whether JAX must expand ``eqn`` before lowering. It looks only in jaxprs that say so."""
    return bool(eqn.primitive.is_high(*(atom.aval for atom in eqn.invars), **eqn.params))


def with_eqns(jaxpr: Jaxpr, eqns: Sequence[Eqn]) -> Jaxpr:
    inner = _opened(jaxpr)
    made = inner.replace(eqns=eqns, is_high=inner.is_high or any(map(_is_high, eqns)))
    return made if isinstance(jaxpr, _Open) else _Closed(made, jaxpr.consts)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(_opened(jaxpr), consts_of(jaxpr), *args)


def evaluate_with_consts(given: Mapping[int, Any], jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """:func:`evaluate`, with other values for the constants that have these ids."""
    consts = [given.get(id(const), const) for const in consts_of(jaxpr)]
    return jax.core.eval_jaxpr(_opened(jaxpr), consts, *args)


def splice(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    """:func:`evaluate`, directly under ``jax.jit``, for a jaxpr that will only be lowered.

    Its equations are copied into the trace with the types that they have. Binding each of them
    again would work those out anew, which takes almost as long as tracing the function did.
    """
    trace = core.trace_ctx.trace
    # Effects refer to the jaxpr's variables, and only binding tells the trace of a high primitive.
    if jaxpr.effects or any(map(_is_high, jaxpr.eqns)) or not hasattr(trace, "emit_eqn"):
        return evaluate(jaxpr, *args)
    here = source_info_util.current()
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*consts_of(jaxpr), *args], strict=True)
    tracers = {var: trace.to_jaxpr_tracer(x, here) for var, x in given}

    def read(atom: Any) -> Any:
        if type(atom) is Literal:
            return partial_eval.DynamicJaxprTracer(trace, atom.aval, atom, here)
        return tracers[atom]

    for eqn in jaxpr.eqns:
        operands, avals = list(map(read, eqn.invars)), [var.aval for var in eqn.outvars]
        results = trace.emit_eqn(
            operands, avals, eqn.primitive, eqn.params, eqn.effects, eqn.source_info, eqn.ctx
        )
        tracers.update(zip(eqn.outvars, results))
    return list(map(read, jaxpr.outvars))


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def varying_alike(operands: Sequence[Any]) -> Sequence[Any]:
    """Inside ``shard_map``, each operand cast to vary over every axis that any of them does."""
    axes = [jax.typeof(x).mat.varying for x in operands]
    every = frozenset().union(*axes)
    return [
        x if own == every else jax.lax.pcast(x, tuple(sorted(every - own, key=str)), to="varying")
        for x, own in zip(operands, axes)
    ]


def needs_x64(avals: Iterable[Any]) -> bool:
    """Whether some of these types have 64 bits, although such types are turned off."""
    names = (getattr(getattr(aval, "dtype", None), "name", None) for aval in avals)
    return not jax.enable_x64.value and not _WIDE_TYPES.isdisjoint(names)


@contextlib.contextmanager
def tracing_for(avals: Iterable[Any]) -> Iterator[None]:
    """Set JAX's options so that our own code can be traced for values of these types.

    A function may turn on 64-bit types for a few lines, and its equations do not record that.
    """
    with (
        jax.enable_x64(jax.enable_x64.value or needs_x64(avals)),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        config.auto_pcast(True),
    ):
        yield


def typed_as(x: Any, aval: Any) -> Any:
    """``x`` in the dtype of ``aval``, and weakly typed if that is."""
    if (x.dtype, jax.typeof(x).weak_type) == (aval.dtype, aval.weak_type):
        return x
    return jax.lax.convert_element_type_p.bind(
        x, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    """Drop what no result and no effect needs. The inputs stay."""
    if _Closed is _Open:
        return partial_eval.dce_jaxpr(jaxpr, True, instantiate=True)[0]
    used = [True] * len(jaxpr.outvars)
    pruned, kept, _ = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, used, instantiate=True)
    return _Closed(pruned, [const for const, keep in zip(jaxpr.consts, kept) if keep])


def is_ref(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def without_refs(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Turn reads and writes of refs into array operations.

    Closed-over refs become leading inputs and are returned. The last contents of every ref
    input become trailing results.
    """
    pairs = list(zip(jaxpr.constvars, jaxpr.consts))
    refs = [pair for pair in pairs if is_ref(pair[0].aval)]
    if refs:
        rest = [pair for pair in pairs if not is_ref(pair[0].aval)]
        invars = [var for var, _ in refs] + list(jaxpr.invars)
        jaxpr = make_jaxpr(invars, jaxpr.outvars, jaxpr.eqns, jaxpr, rest)
    internal = core.internal_mutable_array_effect in jaxpr.effects
    if internal or any(is_ref(var.aval) for var in jaxpr.invars):
        jaxpr = discharge.discharge_state(jaxpr)
    return jaxpr, [ref for _, ref in refs]


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(params: dict[str, Any]) -> frozenset[str]:
    return params["newly_manual_axes"]


def expand_high_primitive(eqn: Eqn, *operands: Any) -> list[Any]:
    """The plain primitives behind a ``call_hi_primitive``."""
    return eqn.primitive.to_lojax(*operands, **eqn.params)


def call_eqn(like: Eqn, jaxpr: Jaxpr, invars: Sequence[Any], outvars: Sequence[Any]) -> Eqn:
    """The ``jit`` equation ``like``, with another body and signature and no shardings."""
    free = sharding_impls.UNSPECIFIED
    params = like.params | {
        "jaxpr": jaxpr,
        "in_shardings": (free,) * len(invars),
        "out_shardings": (free,) * len(outvars),
        "in_layouts": (None,) * len(invars),
        "out_layouts": (None,) * len(outvars),
        "donated_invars": (False,) * len(invars),
        "ctx_mesh": mesh_lib.empty_concrete_mesh,
    }
    return like.replace(list(invars), list(outvars), params=params, effects=jaxpr.effects)


def is_on_device(aval: Any) -> bool:
    return aval.memory_space == jax.memory.Space.Device


def plain_aval(aval: Any) -> Any:
    """``aval`` without its mesh and sharding."""
    if is_ref(aval):
        return aval.update(inner_aval=plain_aval(aval.inner_aval))
    if not isinstance(aval, ShapedArray):
        return aval
    return ShapedArray(
        aval.shape, aval.dtype, weak_type=aval.weak_type, memory_space=aval.memory_space
    )


def is_same_type(a: Any, b: Any) -> bool:
    """Whether one array can stand for the other, inside a ``shard_map`` too."""
    return (a.shape, a.dtype, a.manual_axis_type) == (b.shape, b.dtype, b.manual_axis_type)


def abstract_argument(aval: Any, sharding: Any) -> Any:
    """What ``jit.lower`` takes for an argument of this type and sharding."""
    if is_ref(aval):
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, is_ref=True)
    if not isinstance(aval, ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def is_tracing() -> bool:
    return not core.trace_state_clean()


def is_rbg_key(array: Any) -> bool:
    """Whether its type is that of an ``rbg`` or ``unsafe_rbg`` key, which only the name tells."""
    return "rbg" in str(getattr(array, "dtype", ""))


def is_threefry_key(array: Any) -> bool:
    """Whether its type is that of JAX's default ``threefry2x32`` key."""
    return str(array.dtype) == "key<fry>"


def derives_with_threefry(key: Any) -> bool:
    """Whether ``split`` and ``fold_in`` hash with ``threefry2x32``, as they do for ``rbg`` too."""
    return is_threefry_key(key) or str(key.dtype) == "key<rbg>"


def threefry_is_partitionable() -> bool:
    return bool(config.threefry_partitionable.value)


def trace_context() -> Any:
    """A key for the JAX options that change what a function traces to."""
    return config.trace_context()
