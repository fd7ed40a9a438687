"""Make one equation of ``jnp.roll``, its gradient or periodic padding.

JAX traces a roll to two slices, its *pieces*, and a concatenation. The gradient pads the two pieces
and adds them. One at a time, each piece would be spread over the shards and then moved again.
Together they are one exchange around a ring.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from shardplan import compat
from shardplan.compat import Eqn
from shardplan.jaxprs.rebuild import liveness

_PIECEMEAL = ("slice", "split", "pad")

rotate_p = compat.Primitive("rotate")
"""Reads ``length`` elements along ``dim`` from position ``first`` on, wrapping around."""


def _rotated(x: Any, *, dim: int, first: int, length: int) -> Any:
    pieces = []
    while length:
        stop = min(x.shape[dim], first + length)
        pieces.append(lax.slice_in_dim(x, first, stop, axis=dim))
        first, length = 0, length - (stop - first)
    return lax.concatenate(pieces, dim)


def _result_type(x: Any, *, dim: int, first: int, length: int) -> Any:
    return x.update(shape=(*x.shape[:dim], length, *x.shape[dim + 1 :]))


def _transpose(cotangent: Any, x: Any, **params: int) -> Sequence[Any]:
    like = jnp.zeros_like(cotangent, shape=x.aval.shape)
    return jax.linear_transpose(lambda x: _rotated(x, **params), like)(cotangent)


def _batch(operands: Any, dims: Any, *, dim: int, **params: int) -> tuple[Any, int]:
    return rotate_p.bind(*operands, dim=dim + (dims[0] <= dim), **params), dims[0]


rotate_p.def_impl(_rotated)
rotate_p.def_abstract_eval(_result_type)
mlir.register_lowering(rotate_p, mlir.lower_fun(_rotated, multiple_results=False))
ad.deflinear2(rotate_p, _transpose)
batching.primitive_batchers[rotate_p] = _batch


class _Part(NamedTuple):
    dim: int
    place: int
    """Where it starts in the result."""
    atom: Any


Writers = Mapping[int, Eqn]
"""The slice, split or pad that makes each variable, by the variable's ``id``."""


def with_rolls(eqns: list[Eqn], results: Sequence[Any]) -> list[Eqn]:
    """Make one equation of each roll, and drop the pieces that nothing else reads."""
    writers = {id(v): eqn for eqn in eqns if eqn.primitive.name in _PIECEMEAL for v in eqn.outvars}
    joined = [_as_roll(eqn, writers) or eqn for eqn in eqns] if writers else eqns
    if all(new is old for new, old in zip(joined, eqns)):
        return eqns
    is_live = liveness(joined, results, lambda eqn: eqn.primitive.name not in _PIECEMEAL)
    return list(itertools.compress(joined, is_live))


def _as_roll(eqn: Eqn, writers: Writers) -> Eqn | None:
    """Make ``eqn`` a roll, if all its parts are ranges of one array, shifted alike."""
    if eqn.primitive.name == "concatenate":
        parts = _joined(eqn)
    elif eqn.primitive.name == "add_any":
        parts = _overlaid(eqn, writers)
    else:
        return None
    if not parts or 0 in eqn.outvars[0].aval.shape:
        return None
    dim = parts[0].dim
    sources, starts = zip(*(_taken_from(part.atom, dim, writers) for part in parts))
    size = sources[0].aval.shape[dim]
    firsts = {(start - part.place) % max(1, size) for start, part in zip(starts, parts)}
    if len(firsts) > 1 or any(source is not sources[0] for source in sources):
        return None
    params = {"dim": dim, "first": firsts.pop(), "length": eqn.outvars[0].aval.shape[dim]}
    return eqn.replace([sources[0]], primitive=rotate_p, params=params)


def _joined(eqn: Eqn) -> list[_Part]:
    dim = int(eqn.params["dimension"])
    places = itertools.accumulate((atom.aval.shape[dim] for atom in eqn.invars), initial=0)
    return [_Part(dim, place, atom) for place, atom in zip(places, eqn.invars)]


def _overlaid(eqn: Eqn, writers: Writers) -> list[_Part]:
    """The two pieces, if each is padded with zeros just where the other one lies."""
    shape, padded = eqn.outvars[0].aval.shape, []
    for atom in eqn.invars:
        pad = writers.get(id(atom))
        if pad is None or pad.primitive.name != "pad" or getattr(pad.invars[1], "val", 1) != 0:
            return []
        config = [(d, *map(int, c)) for d, c in enumerate(pad.params["padding_config"]) if any(c)]
        if len(config) != 1:
            return []
        padded.append((config[0], pad.invars[0]))
    ((dim, before, after, gap), head), (other, tail) = sorted(padded, key=lambda each: each[0])
    length = shape[dim] - after
    if (before, gap) != (0, 0) or min(after, length) < 0 or other != (dim, length, 0, 0):
        return []
    return [_Part(dim, 0, head), _Part(dim, length, tail)]


def _taken_from(atom: Any, dim: int, writers: Writers) -> tuple[Any, int]:
    """The array that ``atom`` is a range of along ``dim``, and where that range starts."""
    eqn = writers.get(id(atom))
    if eqn is None or eqn.primitive.name == "pad":
        return atom, 0
    (source,) = eqn.invars
    sizes = enumerate(zip(source.aval.shape, atom.aval.shape))
    is_strided = any(stride != 1 for stride in eqn.params.get("strides") or ())
    if is_strided or any(a != b for d, (a, b) in sizes if d != dim):
        return atom, 0
    if eqn.primitive.name == "slice":
        return source, int(eqn.params["start_indices"][dim])
    earlier = itertools.takewhile(lambda var: var is not atom, eqn.outvars)
    return source, sum(var.aval.shape[dim] for var in earlier) if eqn.params["axis"] == dim else 0
