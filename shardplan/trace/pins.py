"""From ``in_shardings``, ``out_shardings`` and the arguments themselves to a pin for each array."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import tree_util
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.sharding.axes import Tiling, count
from shardplan.sharding.notation import Spec, bind
from shardplan.sharding.partition_spec import AnyMesh, from_partition_spec
from shardplan.sharding.tensor import Sharding
from shardplan.trace import tags, trees
from shardplan.trace.arguments import Arguments

_LEAVES = "a PartitionSpec, a NamedSharding, a Format, sp.spec(...), sp.by_path(...) or None"


@dataclass(frozen=True, eq=False)
class ByPath:
    patterns: dict[str, Any]


def by_path(patterns: Mapping[str, Any]) -> ByPath:
    """Shardings chosen by key path, for a place in ``in_shardings`` or ``out_shardings``.

    Each key is a glob over the ``/``-joined path below that place, such as ``"*/mlp/up/kernel"``.
    The first match wins, other leaves are free, and a pattern that matches nothing is an error.
    """
    if not isinstance(patterns, Mapping) or not all(isinstance(key, str) for key in patterns):
        raise ShardplanError(
            'by_path takes a dict from globs to shardings, as {"*/kernel": P("x")}.'
        )
    return ByPath(dict(patterns))


def _is_leaf(x: Any) -> bool:
    return x is None or isinstance(x, PartitionSpec | Spec | ByPath)


def _parts_under(prefix: Any, tree: Any) -> list[Any] | None:
    """The subtree of ``tree`` at each leaf of ``prefix``, or None if it is not a prefix."""
    structure: Any = tree_util.tree_structure(prefix, is_leaf=_is_leaf)
    try:
        return structure.flatten_up_to(tree)
    except (ValueError, TypeError):
        return None


def spread(prefix: Any, tree: Any, option: str) -> list[Any]:
    """The leaf of ``prefix`` that governs each leaf of ``tree``."""
    entries, parts = tree_util.tree_leaves(prefix, is_leaf=_is_leaf), _parts_under(prefix, tree)
    if parts is None:
        raise _mismatch(prefix, tree, option)
    given: list[Any] = []
    for entry, part in zip(entries, parts):
        if isinstance(entry, ByPath):
            given += _match(entry, [["/".join(path)] for path in trees.paths(part)], option)
        else:
            given += [entry] * len(tree_util.tree_leaves(part))
    return given


def _match(globs: ByPath, leaves: list[list[str]], option: str) -> list[Any]:
    """Give each leaf the value of the first pattern that matches any spelling of its path."""

    def matches(paths: list[str], pattern: str) -> bool:
        return any(fnmatch.fnmatchcase(top + path, pattern) for path in paths for top in ("", "/"))

    for pattern in globs.patterns:
        if not any(matches(paths, pattern) for paths in leaves):
            examples = ", ".join(paths[0] for paths in leaves[:6])
            raise ShardplanError(
                f"{option}: the pattern {pattern!r} matches nothing. Paths there look like "
                f"{examples or 'nothing: there are no arrays'}; correct or remove it."
            )
    rules = globs.patterns.items()
    return [next((leaf for glob, leaf in rules if matches(paths, glob)), None) for paths in leaves]


def _mismatch(prefix: Any, tree: Any, where: str) -> ShardplanError:
    """The error for the first place where ``prefix`` is not a prefix of ``tree``."""

    def children(node: Any) -> dict[str, Any]:
        found = tree_util.tree_leaves_with_path(node, is_leaf=lambda x: x is not node)
        return {tree_util.keystr(keys): child for keys, child in found if keys}

    def describe(node: Any) -> str:
        keys = list(children(node))
        return f"a {type(node).__name__} with {', '.join(keys[:8])}" if keys else "a single leaf"

    ours, theirs = children(prefix), children(tree)
    if type(prefix) is type(tree) and list(ours) == list(theirs):
        for key, child in ours.items():
            if _parts_under(child, theirs[key]) is None:
                return _mismatch(child, theirs[key], where + key)
    return ShardplanError(
        f"{where} does not match the pytree it describes: it is {describe(prefix)}, where the "
        f"function has {describe(tree)}. Give the same structure, or one sharding (or None) for "
        "the whole subtree."
    )


def written_for_arguments(arguments: Arguments) -> list[Any]:
    """The leaf of ``in_shardings`` for each array. Those of keyword arguments have none."""
    prefix, (args, kwargs) = arguments.function.in_shardings, arguments.tree
    free = [None] * len(tree_util.tree_leaves(kwargs))
    if isinstance(prefix, ByPath):
        # A path starts with the argument's name or position, which a lone argument can do without.
        bare = [()] if len(args) == 1 else []
        leaves = [
            ["/".join((*top, *path)) for top in [(part.name,), (str(i),), *bare]]
            for i, part in enumerate(arguments.parts[: len(args)])
            for path in trees.paths(part.tree)
        ]
        return _match(prefix, leaves, "in_shardings") + free
    prefix = tuple(prefix) if isinstance(prefix, list) else prefix
    if type(prefix) is tuple and len(prefix) != len(args):
        if len(args) != 1 or _parts_under(prefix, args[0]) is None:
            raise ShardplanError(
                f"in_shardings has {len(prefix)} entries, and the call has {len(args)} positional "
                "arguments that are not static. Give one entry for each, and pass by position "
                "those that you pin: keyword arguments are free."
            )
        prefix = (prefix,)
    elif len(args) == 1 and type(prefix) is not tuple and not _is_leaf(prefix):
        prefix = (prefix,)
    return spread(prefix, args, "in_shardings") + free


def without_layout(given: Any) -> Any:
    """What a leaf of ``in_shardings`` or ``out_shardings`` says of the sharding."""
    return given.sharding if isinstance(given, Format) else given


def on_mesh(given: Any, mesh: AnyMesh) -> Any:
    """Move a leaf of ``in_shardings`` or ``out_shardings`` to the same axes of ``mesh``."""
    if isinstance(given, Format):
        return Format(given.layout, on_mesh(given.sharding, mesh))
    return given.update(mesh=mesh) if isinstance(given, NamedSharding) else given


def written_leaves(prefix: Any) -> list[Any]:
    """Every sharding in ``in_shardings`` or ``out_shardings``, whichever arrays it is for."""
    found: list[Any] = []
    for leaf in tree_util.tree_leaves(prefix, is_leaf=_is_leaf):
        found += leaf.patterns.values() if isinstance(leaf, ByPath) else [leaf]
    return [without_layout(leaf) for leaf in found if leaf is not None]


def to_pin(
    given: Any, shape: tuple[int, ...], mesh: Mapping[str, int], where: str
) -> Sharding | None:
    """Check one leaf of ``in_shardings`` or ``out_shardings`` against its array."""
    if given is None:
        return None
    if isinstance(given, NamedSharding):
        if any(mesh.get(name, size) != size for name, size in given.mesh.shape.items()):
            raise ShardplanError(
                f"{where}: its sharding is on the mesh {dict(given.mesh.shape)}, but the plan is "
                f"for {dict(mesh)}. Use one mesh, or give a PartitionSpec."
            )
        given = given.spec
    if isinstance(given, PartitionSpec):
        with contextlib.suppress(ShardplanError):  # it is raised again below, with its place
            return _shared_pin(given, shape, tuple(mesh.items()))
        given = from_partition_spec(given)
    return _checked_pin(given, shape, mesh, where)


@functools.lru_cache(maxsize=1024)
def _shared_pin(
    spec: PartitionSpec, shape: tuple[int, ...], mesh: tuple[tuple[str, int], ...]
) -> Sharding:
    """Checks each spec and shape once, since the layers of a model repeat a few of them."""
    return _checked_pin(from_partition_spec(spec), shape, dict(mesh), "")


def _checked_pin(
    given: Any, shape: tuple[int, ...], mesh: Mapping[str, int], where: str
) -> Sharding:
    if not isinstance(given, Spec):
        raise ShardplanError(f"{where}: {given!r} is not a sharding. Give {_LEAVES}.")
    pin = bind(given, mesh, len(shape), where)
    for index, (size, dim) in enumerate(zip(shape, pin.dims)):
        if size % count(dim.axes):
            raise ShardplanError(
                f"{where}: dimension {index} of shape {shape} has size {size}, which the "
                f"{count(dim.axes)} devices of {dim} do not divide. Pad it to "
                f"{size + -size % count(dim.axes)}, or shard another dimension."
            )
        if not dim.is_open and not all(axis.is_whole for axis in dim.axes):
            raise ShardplanError(
                f"{where}: dimension {index} is closed on a sub-axis, {dim}, which a NamedSharding "
                "cannot hold. Use whole axes, or split that axis in the mesh."
            )
    return pin


def sharding_of(array: Any) -> Any:
    """The sharding that an argument is committed to, or None.

    Under ``jax.jit`` only its type is known, which holds its mesh and its Explicit axes.
    """
    if isinstance(array, compat.Tracer):
        value = array.to_concrete_value()
        return getattr(array.aval, "sharding", None) if value is None else sharding_of(value)
    if isinstance(array, jax.Array) and not array.committed:
        return None
    return getattr(array, "sharding", None)


def tiling_of(array: Any, mesh: Mapping[str, int]) -> Tiling | None:
    """The tiling of an argument, if it is committed to a mesh of this shape."""
    sharding = sharding_of(array)
    if not isinstance(sharding, NamedSharding) or dict(sharding.mesh.shape) != dict(mesh):
        return None
    if isinstance(array, compat.Tracer) and not any(sharding.spec.partitions):
        return None
    return _tiling(tags.untagged(sharding.spec), len(array.shape), tuple(mesh.items()))


def tagged_specs(arguments: Arguments) -> tuple[PartitionSpec | None, ...]:
    """The spec of each array that has reduced or unreduced axes, and None for the others."""
    return tuple(tags.tagged_spec(sharding_of(array)) for array in arguments.arrays)


def tiling_from(names: Sequence[tuple[str, ...]], rank: int, mesh: Mapping[str, int]) -> Tiling:
    return _tiling(PartitionSpec(*names), rank, tuple(mesh.items()))


@functools.lru_cache(maxsize=1024)
def _tiling(spec: PartitionSpec, rank: int, mesh: tuple[tuple[str, int], ...]) -> Tiling:
    return bind(from_partition_spec(spec), dict(mesh), rank, "an argument").tiling
