"""Hijax: types that a library defines in terms of arrays, and how JAX lowers them to those."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardplan.compat.jaxprs import (
    Jaxpr,
    Primitive,
    _opened,
    closed,
    evaluate,
    is_ref,
    make_jaxpr,
)
from shardplan.compat.private import core, partial_eval

_LOW = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, int, float, complex)


def high_type(x: Any) -> Any:
    """The hijax type of a value, with its present state if it is mutable. Else None."""
    if isinstance(x, jax.core.Tracer):
        aval = x.aval
    elif isinstance(x, _LOW) or type(x) not in core.pytype_aval_mappings:
        return None
    else:
        try:
            aval = jax.typeof(x)
        except (TypeError, ValueError):  # JAX registers some classes, such as str, to refuse them
            return None
    if not is_high_type(aval):
        return None
    return core.cur_aval_qdd(x) if is_mutable(aval) else aval


def is_high_type(aval: Any) -> bool:
    """JAX 0.12.2 counts an unreduced array as high too, but the planner has rules for those."""
    held = aval.inner_aval if is_ref(aval) else aval
    return held.is_high and not isinstance(held, core.ShapedArray)


def is_mutable(aval: Any) -> bool:
    """Whether it is a type such as ``Box``, which JAX 0.12 no longer has."""
    return getattr(aval, "has_qdd", False) is True


def is_write_only(aval: Any) -> bool:
    """Whether it is a mutable type whose state does not tell what has been written to it."""
    return is_mutable(aval) and aval.is_writer


def low_values(aval: Any, x: Any) -> list[Any]:
    """The arrays and refs of which a value of this type is made."""
    return list(aval.read_loval(x) if is_mutable(aval) else aval.lower_val(x))


def high_value(aval: Any, arrays: Sequence[Any]) -> Any:
    return aval.new_from_loval(*arrays) if is_mutable(aval) else aval.raise_val(*arrays)


def assign(target: Any, source: Any) -> None:
    """Give a mutable value the contents of another."""
    aval = high_type(source)
    aval.aval.update_from_loval(aval.qdd, target, *aval.read_loval(source))


def is_high(jaxpr: Jaxpr) -> bool:
    """Whether it has hijax types or primitives."""
    return _opened(jaxpr).is_high


def type_made_of(aval: Any, avals: Sequence[Any]) -> Any:
    """The type that a value like one of ``aval`` has if its arrays have these types."""
    found = []
    jax.make_jaxpr(lambda *arrays: found.append(jax.typeof(aval.raise_val(*arrays))))(*avals)
    return found[0]


def lowered_to_arrays(jaxpr: Jaxpr) -> Jaxpr:
    """``jaxpr`` with no hijax in it. The last contents of mutable inputs follow its results."""
    with core.eval_context():  # JAX reads mutable values under the caller's trace
        low = partial_eval.lower_jaxpr2(jaxpr)
    first = len(low.outvars) - sum(len(aval.lo_ty()) for aval in jaxpr.out_avals)
    outvars = [*low.outvars[first:], *low.outvars[:first]]
    return make_jaxpr(low.invars, outvars, low.eqns, low, list(zip(low.constvars, low.consts)))


def call_lowered_as(high: Jaxpr, low: Jaxpr, operands: Sequence[Any]) -> list[Any]:
    """Stage a call that is transformed as ``high`` is, and compiled as ``low`` is.

    ``low`` takes and returns what ``lowered_to_arrays(high)`` does, but has lost the rules for
    derivatives and batching that hijax types and custom functions bring.
    """
    shared = set(map(id, high.consts))  # JAX refuses a ref that comes twice
    own = [(var, x) for var, x in zip(low.constvars, low.consts) if id(x) not in shared]
    consts = [*(x for _, x in own), *high.consts]
    position = {id(x): index for index, x in enumerate(consts)}
    read = tuple(position[id(x)] for x in low.consts)
    unread = [core.Var(var.aval) for var, _ in own]
    invars = [*unread, *high.constvars, *high.invars]
    whole = make_jaxpr(invars, high.outvars, high.eqns, closed(_opened(high).replace(constvars=[])))
    low = make_jaxpr([*low.constvars, *low.invars], low.outvars, low.eqns, low)
    results = _CALL.bind(*consts, *operands, high=whole, low=low, read=read, first=len(consts))
    # An operand that is returned stays the same object, so the caller can tell it is unchanged.
    given = dict(zip(map(id, high.invars), operands))
    return [given.get(id(var), x) for var, x in zip(high.outvars, results)]


class _Call(Primitive):
    multiple_results = True

    def is_high(self, *avals: Any, **params: Any) -> bool:
        return True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if trace.requires_low or isinstance(trace, partial_eval.DynamicJaxprTrace):
            return super().bind_with_trace(trace, args, avals, params)
        with core.set_current_trace(trace):
            return jax.jit(functools.partial(evaluate, params["high"]))(*args)

    def abstract_eval(self, *avals: Any, high: Jaxpr, **_: Any) -> Any:
        for aval, var in zip(avals, high.invars):
            if is_mutable(var.aval):
                aval.mutable_qdd.update(var.final_qdd)
        return high.out_avals, core.positional_effects(high)

    def to_lojax(
        self, *args: Any, high: Jaxpr, low: Jaxpr, read: tuple[int, ...], first: int
    ) -> list[Any]:
        """The operands start at ``first``. Of the constants before them, ``low`` takes ``read``."""
        consts, given = [args[index] for index in read], args[first:]
        types = [high_type(x) or jax.typeof(x) for x in given]
        arrays = iter(evaluate(low, *consts, *itertools.chain(*map(low_values, types, given))))

        def take(aval: Any) -> Any:
            return high_value(aval, [_typed_as(each, next(arrays)) for each in aval.lo_ty()])

        results = list(map(take, high.out_avals))
        for x, var in zip(given, high.invars[first:]):
            if is_mutable(var.aval):
                assign(x, take(core.AvalQDD(var.aval, var.final_qdd)))
        return results


def _typed_as(aval: Any, x: Any) -> Any:
    """On Explicit axes, the caller was traced with the sharding in ``aval``."""
    is_explicit = isinstance(aval, core.ShapedArray) and aval.sharding.mesh.explicit_axes
    return jax.reshard(x, aval.sharding) if is_explicit else x


_CALL = _Call("shardplan_call")
