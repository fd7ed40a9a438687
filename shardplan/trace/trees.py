"""Pytrees whose leaves are not all arrays, and the paths of their leaves."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import tree_util

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.trace import flax_adapter

ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct, jax.Ref)
NUMBERS = (bool, int, float, complex)


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAYS) or (
        hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    )


def is_value(leaf: Any) -> bool:
    """Whether it is an array, a ref or a value of a hijax type."""
    return isinstance(leaf, ARRAYS) or compat.high_type(leaf) is not None or is_array(leaf)


class HighType(NamedTuple):
    """The type of a hijax value, which the planner sees as the arrays that it is made of."""

    aval: Any
    parts: Any
    """The structure of the pytree of those arrays that stands for it in pins and paths."""

    @classmethod
    def of(cls, value: Any) -> HighType | None:
        aval = compat.high_type(value)
        if aval is None:
            return None
        if compat.is_write_only(aval):
            raise ShardplanError(
                f"A {jax.typeof(value).str_short()} cannot be passed through sp.jit, which would "
                "lose what is written to it. Return those values, or keep them in a Box."
            )
        count = len(aval.lo_ty())
        parts = flax_adapter.boxed_like(value, 0) if count == 1 else (0,) * count
        return cls(aval, tree_util.tree_structure(parts))

    def arrays(self, value: Any) -> list[Any]:
        """The arrays of ``value``. A tracer has none until JAX lowers it, so it gives shapes."""
        if not isinstance(value, compat.Tracer):
            return compat.low_values(self.aval, value)
        return [
            compat.abstract_argument(low, low.sharding if any(low.sharding.spec) else None)
            for low in self.aval.lo_ty()
        ]


@dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. Equal skeletons trace alike.

    Its *values* are the leaves that are not static. Each is one array, unless it has a hijax type.
    """

    whole: Any
    """The structure, with a place for every leaf."""
    static: tuple[tuple[int, type, Any], ...]
    """The place, type and value of each leaf that is not an array."""
    high: tuple[tuple[int, HighType], ...] = ()
    """The index among the values, and the type, of each hijax value."""

    def fill(self, arrays: Sequence[Any], *, bare: bool = False) -> Any:
        """The tree with these arrays. A ``bare`` one has no other leaves: it has None for a static
        one, and the arrays of a hijax value in its place."""
        return self.with_values(self.values(arrays, bare=bare), bare=bare)

    def values(self, arrays: Sequence[Any], *, bare: bool = False) -> list[Any]:
        values = list(arrays)
        for index, (aval, parts) in self.high:
            span = slice(index, index + parts.num_leaves)
            own = values[span]
            values[span] = [parts.unflatten(own) if bare else compat.high_value(aval, own)]
        return values

    def spans(self, values: Sequence[Any]) -> list[range]:
        """Where the arrays of each value are among all the arrays."""
        counts = {index: kind.parts.num_leaves for index, kind in self.high}
        ends = itertools.accumulate((counts.get(i, 1) for i in range(len(values))), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))

    def arrays(self, values: Sequence[Any]) -> list[Any]:
        arrays = list(values)
        for index, kind in reversed(self.high):
            arrays[index : index + 1] = kind.arrays(values[index])
        return arrays

    def with_values(self, values: Sequence[Any], *, bare: bool = False) -> Any:
        leaves = list(values)
        for place, _, value in self.static:
            leaves.insert(place, None if bare else value)
        return self.whole.unflatten(leaves)


def take_apart(tree: Any, placeholder: type | tuple[()] = ()) -> tuple[Skeleton, list[Any]]:
    """The skeleton and the values. Every leaf but a ``placeholder`` is a value, as in ``jax.jit``.

    Equinox has its own convention. Beside one of its modules, other leaves are static, and inside
    one so are numbers.
    """
    leaves, whole = tree_util.tree_flatten(tree)
    dynamic = list(map(is_value, leaves))
    if not all(dynamic):
        module = getattr(sys.modules.get("equinox"), "Module", ())
        parts = tree_util.tree_leaves(tree, is_leaf=lambda x: isinstance(x, module))
        inside = [isinstance(part, module) for part in parts for _ in tree_util.tree_leaves(part)]
        if any(isinstance(part, module) for part in parts):
            numbers = [isinstance(leaf, NUMBERS) and not i for leaf, i in zip(leaves, inside)]
            dynamic = list(map(operator.or_, dynamic, numbers))
        else:
            dynamic = [not isinstance(leaf, placeholder) for leaf in leaves]
    static = tuple((i, type(leaf), leaf) for i, leaf in enumerate(leaves) if not dynamic[i])
    values = list(itertools.compress(leaves, dynamic))
    high = tuple((i, kind) for i, kind in enumerate(map(HighType.of, values)) if kind is not None)
    return Skeleton(whole, static, high), values


def paths(tree: Any) -> list[tuple[str, ...]]:
    """The keys down to each leaf. Flax's boxes around an array add none."""
    found = []
    for keys, leaf in tree_util.tree_leaves_with_path(tree, is_leaf=flax_adapter.is_box):
        path = tuple(tree_util.keystr((key,), simple=True) for key in keys)
        inner = tree_util.tree_leaves_with_path(leaf)
        if len(inner) == 1:
            found.append(path)
        else:
            found += [(*path, tree_util.keystr(k, simple=True, separator="/")) for k, _ in inner]
    return found


def subtrees(structure: Any) -> Iterator[tuple[Any, int]]:
    """Every subtree of a structure, outermost first, with the place of its first leaf."""
    queue = [(structure, 0)]
    for node, first in queue:
        yield node, first
        for child in node.children():
            queue.append((child, first))
            first += child.num_leaves


def named_paths(name: str, tree: Any) -> list[str]:
    """The path of each leaf, as messages and reports give it: ``state/params/kernel``."""
    return ["/".join((name, *path)) for path in paths(tree)]
