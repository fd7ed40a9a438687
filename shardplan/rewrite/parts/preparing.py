"""Rewrite three things that tracing leaves in a form which hides that rows are independent.

One is a broadcast that ``jax.grad`` has hoisted out of a scan (broadcasts.py). Another is work on a
finished gradient within a scan (tails.py). The third is that ``x[arange(B), y]`` may read any row,
as far as its gather says. Its rows become a batch::

    gather x (concatenate (iota B) y)           ->     gather[batching_dims=(0,)] x y
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardplan import compat
from shardplan.compat import Eqn, Literal, Var
from shardplan.rewrite.broadcasts import BroadcastSinker
from shardplan.rewrite.parts.tails import with_tail_apart
from shardplan.rules.indexing import SCATTERS

_INDEXED = frozenset(["gather", *SCATTERS.split()])


class Preparer:
    """Rewrites the equations of one jaxpr, given in order, to show that rows are independent."""

    def __init__(self, sinker: BroadcastSinker, constants: Mapping[Var, Any]) -> None:
        self._sinker, self._constants = sinker, constants
        self._producer: dict[int, Eqn] = {}

    def prepared(self, eqn: Eqn) -> list[Eqn]:
        if eqn.primitive.name in _INDEXED:
            eqns = self._batched(eqn)
        elif eqn.primitive.name == "scan":
            eqns = with_tail_apart(self._sinker.sunk(eqn))
        else:
            eqns = [self._sinker.sunk(eqn)]
        self._producer.update((id(var), new) for new in eqns for var in new.outvars)
        return eqns

    def _made_by(self, atom: Any, name: str) -> Eqn | None:
        eqn = self._producer.get(id(atom))
        return eqn if eqn is not None and eqn.primitive.name == name else None

    def _batched(self, eqn: Eqn) -> list[Eqn]:
        """Make a batch dimension of each index column of a gather or scatter that counts rows."""
        array, indices, *updates = eqn.invars
        joined = self._made_by(indices, "concatenate")
        if joined is None or len(joined.invars) != indices.aval.shape[-1]:
            return [eqn]
        if any(column.aval.shape != (*indices.aval.shape[:-1], 1) for column in joined.invars):
            return [eqn]
        numbers = eqn.params["dimension_numbers"]
        windows, dropped, indexed, array_batch, index_batch = (tuple(dims) for dims in numbers)
        pairs, columns = dict(zip(array_batch, index_batch)), dict[int, Any]()
        for dim, column in zip(indexed, joined.invars):
            along = self._counts_along(column)
            is_batch = (
                along is not None
                and along < indices.aval.ndim - 1
                and along not in pairs.values()
                and dim in dropped
                and array.aval.shape[dim] == indices.aval.shape[along]
            )
            if is_batch and (columns or dim != indexed[-1]):  # one column has to stay
                pairs[dim] = along
            else:
                columns[dim] = column
        if len(columns) == len(indexed):
            return [eqn]
        fewer = Var(indices.aval.update(shape=(*indices.aval.shape[:-1], len(columns))))
        batches = tuple(sorted(pairs))
        dropped = tuple(dim for dim in dropped if dim not in pairs)
        numbers = type(numbers)(
            windows, dropped, tuple(columns), batches, tuple(pairs[dim] for dim in batches)
        )
        params = eqn.params | {"dimension_numbers": numbers, "indices_are_sorted": False}
        return [
            joined.replace(list(columns.values()), [fewer]),
            eqn.replace([array, fewer, *updates], params=params),
        ]

    def _counts_along(self, atom: Any) -> int | None:
        """The dimension along which ``atom`` is 0, 1, 2, ..., if it is the same along others."""
        aval, eqn = atom.aval, self._producer.get(id(atom))
        if not jnp.issubdtype(aval.dtype, jnp.integer) or aval.dtype.itemsize < 4:
            return None
        array = atom.val if type(atom) is Literal else self._constants.get(atom)
        if array is not None and not isinstance(array, compat.Tracer):
            is_count = np.array_equal(np.ravel(array), np.arange(aval.size))
            return aval.shape.index(aval.size) if is_count and aval.size in aval.shape else None
        if eqn is None:
            return None
        match eqn.primitive.name:
            case "iota":
                return eqn.params["dimension"]
            case "convert_element_type":
                return self._counts_along(eqn.invars[0])
            case "broadcast_in_dim":
                dim = self._counts_along(eqn.invars[0])
                to = None if dim is None else int(eqn.params["broadcast_dimensions"][dim])
                return (
                    to
                    if to is not None and aval.shape[to] == eqn.invars[0].aval.shape[dim]
                    else None
                )
            case "select_n":  # JAX wraps negative indices, of which a count has none
                test = self._made_by(eqn.invars[0], "lt")
                if test and test.invars[0] is eqn.invars[1] and is_zero(test.invars[1]):
                    return self._counts_along(eqn.invars[1])
        return None


def is_zero(atom: Any) -> bool:
    return type(atom) is Literal and not np.any(atom.val)
