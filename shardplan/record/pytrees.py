"""Turn a pytree into a flat list of nodes, and back, without importing its classes."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from jax import tree_util

from shardplan.record.schema import Node
from shardplan.trace import flax_adapter

T = TypeVar("T")


def nodes(tree: Any) -> Iterator[Node]:
    kind = type(tree)
    if tree is None:
        yield Node("none")
        return
    if tree_util.all_leaves([tree]) or (
        flax_adapter.is_box(tree) and len(tree_util.tree_leaves(tree)) == 1
    ):
        yield Node("array")
        return
    children = tree_util.tree_leaves_with_path(tree, is_leaf=lambda child: child is not tree)
    keys = tuple(tree_util.keystr(path, simple=True) for path, _ in children)
    if kind in (tuple, list):
        yield Node("tuple" if kind is tuple else "list", tuple(range(len(tree))))
    elif kind is dict and all(type(key) in (str, int) for key in tree):
        yield Node("dict", tuple(sorted(tree)))
    elif isinstance(tree, tuple) and getattr(tree, "_fields", None) == keys:
        yield Node("namedtuple", keys, f"{kind.__module__}.{kind.__name__}")
    else:
        distinct = len(set(keys)) == len(keys)
        yield Node("object", keys if distinct else tuple(range(len(keys))), kind.__name__)
    for _, child in children:
        yield from nodes(child)


def fold(listed: Sequence[Node], leaves: Iterable[T], combine: Callable[[Node, list[T]], T]) -> T:
    """Make something of each node from what was made of its children. Spare leaves are left."""
    arrays = [leaf for _, leaf in zip((n for n in listed if n.kind == "array"), leaves)]
    made: list[T] = []
    for node in reversed(listed):
        children = [made.pop() for _ in node.keys]
        made.append(arrays.pop() if node.kind == "array" else combine(node, children))
    (root,) = made
    return root


def rebuild(listed: Sequence[Node], leaves: Iterable[Any]) -> Any:
    """Build the tree again. An object of another class becomes an ``OrderedDict``."""
    return fold(listed, leaves, _container)


def _container(node: Node, children: list[Any]) -> Any:
    match node.kind:
        case "none":
            return None
        case "tuple":
            return tuple(children)
        case "list":
            return children
        case "dict":
            return dict(zip(node.keys, children))
    module, _, name = node.name.rpartition(".")
    known = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    fits = getattr(known, "_fields", None) == node.keys
    if fits and isinstance(known, type) and issubclass(known, tuple):
        return tuple.__new__(known, children)
    if node.kind == "namedtuple":
        fields = list(map(str, node.keys))
        return collections.namedtuple("Fields", fields, rename=True)(*children)
    return collections.OrderedDict(zip(node.keys, children))
