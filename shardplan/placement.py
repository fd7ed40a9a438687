"""Create or restore state in the shardings that a plan has for it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import tree_util

from shardplan.errors import ShardplanError
from shardplan.hardware import meshes
from shardplan.program.options import read_options
from shardplan.runtime.dispatch import Dispatcher
from shardplan.trace import flax_adapter, trees

Inputs = Sequence[tuple[str, jax.ShapeDtypeStruct]]
"""A plan's arguments by path, with their shardings."""
Leaves = dict[str, tuple[int, ...]]
"""Shapes by path, where a path is empty or starts with ``/``."""


def init(
    inputs: Inputs, make: Callable[..., Any], args: tuple, kwargs: dict[str, Any], at: str | None
) -> Any:
    dispatcher, contents = initializer(inputs, make, args, kwargs, at)
    leaves, structure = tree_util.tree_flatten(dispatcher.call(*args, **kwargs))
    for index, first in contents.refs.items():  # one at a time, so the state is never held twice
        leaves[index] = jax.new_ref(leaves[index]) if index == first else leaves[first]
    tree = jax.tree.unflatten(structure, leaves)
    return tree if contents.objects is None else contents.objects.restore(tree)[0]


class _Contents:
    """``make``, with the contents of each ref in its place: no traced function may return a ref."""

    def __init__(self, make: Callable[..., Any]) -> None:
        functools.update_wrapper(self, make, updated=())
        self._make = make
        self.objects: flax_adapter.Objects | None = None
        self.refs: dict[int, int] = {}
        """For each leaf that is a ref, the first leaf that is the same ref."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        tree, self.objects, _ = flax_adapter.split_objects(self._make(*args, **kwargs))
        leaves, structure = tree_util.tree_flatten(tree)
        first: dict[int, int] = {}
        refs = ((i, leaf) for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Ref))
        self.refs = {i: first.setdefault(id(ref), i) for i, ref in refs}
        contents = [x[...] if isinstance(x, jax.Ref) else x for x in leaves]
        return jax.tree.unflatten(structure, contents)


def initializer(
    inputs: Inputs, make: Callable[..., Any], args: tuple, kwargs: dict[str, Any], at: str | None
) -> tuple[Dispatcher, _Contents]:
    """``make``, planned backwards from its results, so that no device builds a whole array."""
    if not callable(make) or flax_adapter.is_object(make):
        raise ShardplanError(
            f"init takes a function that makes the state, not a {type(make).__name__}. Write "
            "plan.init(lambda: Model(...)), so that the state is never on one device."
        )
    options = read_options(make, mesh=_mesh(inputs))
    contents = _Contents(options.fn)
    options = replace(options, fn=contents)
    traced = Dispatcher(options).find(args, kwargs)[0].runner.program.traced
    shapes, _ = traced.results.fill(traced.jaxpr.out_avals)
    shardings = jax.tree.unflatten(jax.tree.structure(shapes), _shardings(inputs, shapes, at))
    return Dispatcher(replace(options, out_shardings=shardings)), contents


def template(inputs: Inputs, like: Any, at: str | None) -> Any:
    tree, objects, _ = flax_adapter.split_objects(like)
    skeleton, values = trees.take_apart(tree)
    types = [x if trees.is_array(x) else jax.typeof(x) for x in skeleton.arrays(values)]
    shardings = _shardings(inputs, skeleton.fill(types, bare=True), at)
    tree = skeleton.fill(
        [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s) for x, s in zip(types, shardings)]
    )
    return tree if objects is None else objects.restore(tree)[0]


def _mesh(inputs: Inputs) -> Any:
    if not inputs:
        raise ShardplanError("This plan has no array arguments, so there is no state to place.")
    return meshes.resolve(None, inputs[0][1].sharding.mesh, [])


def _shardings(inputs: Inputs, tree: Any, at: str | None) -> list[Any]:
    """For each leaf of ``tree``, which is one part of the arguments or a collection of parts."""
    mesh, planned = _mesh(inputs), dict(inputs)
    paths = ["".join(f"/{key}" for key in path) for path in trees.paths(tree)]
    leaves = {path: leaf.shape for path, leaf in zip(paths, tree_util.tree_leaves(tree))}
    place = at if at is not None else _only_place(planned, leaves)
    if place is None:
        found = _by_parts(planned, leaves)
    elif fault := _fault(planned, leaves, place):
        raise ShardplanError(f"{fault}. Correct at={at!r}, or plan for this state.")
    else:
        found = {path: place + path for path in leaves}
    return [planned[found[path]].sharding.update(mesh=mesh) for path in paths]


def _fault(planned: dict[str, Any], leaves: Leaves, place: str) -> str | None:
    for path, shape in leaves.items():
        if place + path not in planned:
            return f"The plan has no argument {place + path}"
        if (wanted := planned[place + path].shape) != shape:
            return f"The plan has the shape {wanted} for {place + path}, not {shape}"
    return None


def _candidates(planned: dict[str, Any], leaves: Leaves) -> list[str]:
    """The places that have the first of the paths, outermost first."""
    first = next(iter(leaves), "")
    places = [path.removesuffix(first) for path in planned if path.endswith(first)]
    return sorted(places, key=lambda place: place.count("/"))


def _places(planned: dict[str, Any], leaves: Leaves) -> list[str]:
    return [place for place in _candidates(planned, leaves) if not _fault(planned, leaves, place)]


def _only_place(planned: dict[str, Any], leaves: Leaves) -> str | None:
    places = _places(planned, leaves)
    for other in places[1:]:
        differs = any(
            planned[places[0] + p].sharding != planned[other + p].sharding for p in leaves
        )
        if differs and other.count("/") == places[0].count("/"):
            raise ShardplanError(
                f"This state could be {places[0]} or {other}, which the plan shards differently. "
                f"Say which, as in at={other!r}."
            )
    return places[0] if places else None


def _by_parts(planned: dict[str, Any], leaves: Leaves) -> dict[str, str]:
    """Match each item of a tuple or dict by itself: by its key if possible, else in order."""
    parts: dict[str, Leaves] = defaultdict(dict)
    for path, shape in leaves.items():
        key = "/".join(path.split("/")[:2])
        parts[key][path.removeprefix(key)] = shape
    found: dict[str, str] = {}
    taken: set[str] = set()
    for key, part in parts.items():
        places = [place for place in _places(planned, part) if place not in taken]
        if not places:
            raise _no_place(planned, leaves, part)
        place = next((place for place in places if f"/{place}".endswith(key)), places[0])
        taken.add(place)
        found |= {key + path: place + path for path in part}
    return found


def _no_place(planned: dict[str, Any], *attempts: Leaves) -> ShardplanError:
    faults = (
        _fault(planned, leaves, place)
        for leaves in attempts
        for place in _candidates(planned, leaves)[:1]
    )
    cause = next(filter(None, faults), f"The plan has no argument like {next(iter(attempts[0]))}")
    names = ", ".join(dict.fromkeys(path.partition("/")[0] for path in planned))
    return ShardplanError(
        f"{cause}. The state must be one of its arguments ({names}), a part of one, or a tuple or "
        "dict of such, with the shapes that were planned for."
    )
