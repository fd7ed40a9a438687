"""Flax: ``nnx`` objects as arguments and results, and sharding metadata as pins.

Flax is never imported here. If the user has not imported it, no argument can be one of its.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import tree_util
from jax.experimental.layout import Format
from jax.sharding import NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.errors import ShardplanError


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(x: Any) -> bool:
    """Whether ``x`` is a module, an optimizer or another stateful ``nnx`` object."""
    return _nnx() is not None and isinstance(x, _nnx().Pytree)


def is_box(x: Any) -> bool:
    """Whether ``x`` is an ``nnx.Variable``, or linen's wrapper for a partitioned parameter."""
    linen = getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ())
    return isinstance(x, linen) or (_nnx() is not None and isinstance(x, _nnx().Variable))


def boxed_like(value: Any, array: Any) -> Any:
    """``array``, in an ordinary variable with the metadata of ``value`` if that is a variable."""
    if _nnx() is None or not isinstance(value, _nnx().Variable):
        return array
    metadata = value.get_metadata() | {"hijax": False, "ref": False}
    return value.var_type.from_metadata(array, metadata)


def with_abstract_refs(tree: Any) -> Any:
    """``nnx.eval_shape`` gives a Ref variable the shape of an array. This makes it a ref's."""

    def as_ref(x: Any) -> Any:
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding, is_ref=True)

    def mend(x: Any) -> Any:
        has_ref = _nnx() is not None and isinstance(x, _nnx().Variable) and x.ref
        return tree_util.tree_map(as_ref, x) if has_ref else x

    return tree_util.tree_map(mend, tree, is_leaf=is_box)


def axis_rules() -> Any:
    """The logical axis rules in force, which decide what the metadata pins."""
    spmd = sys.modules.get("flax.core.spmd")
    return spmd.get_logical_axis_rules() if spmd else ()


def ruled_axes() -> list[str]:
    """The mesh axes that those rules lead to."""
    return [
        name
        for _, axes in axis_rules() or ()
        for name in tree_util.tree_leaves(axes)
        if isinstance(name, str)
    ]


def reads_rules(tree: Any) -> bool:
    """Whether the logical axis rules could change the pins of ``tree``."""
    return any(map(is_box, tree_util.tree_leaves(tree, is_leaf=is_box)))


def metadata_specs(tree: Any) -> list[PartitionSpec | None]:
    """For each leaf, the spec that its box asks for, with logical axis rules applied."""
    specs: list[PartitionSpec | None] = []
    for box in tree_util.tree_leaves(tree, is_leaf=is_box):
        leaves = tree_util.tree_leaves(box)
        spec = _spec_of(box) if is_box(box) and len(leaves) == 1 else None
        # An optimizer copies the box of a parameter onto statistics of lower rank.
        fits = spec is not None and len(spec) <= len(getattr(leaves[0], "shape", ()))
        specs += [spec if fits else None] * len(leaves)
    return specs


def _spec_of(box: Any) -> PartitionSpec | None:
    if _nnx() is not None and isinstance(box, _nnx().Variable):
        metadata = box.get_metadata()
        given = [metadata.get(key) for key in ("out_sharding", "sharding_names", "sharding")]
        spec = next((x for x in given if isinstance(x, PartitionSpec) or x), None)
        spec = spec.sharding if isinstance(spec, Format) else spec
        if spec is None:
            return None
        if not isinstance(spec, NamedSharding):  # its names may be logical ones
            ordinary = boxed_like(box, box.get_raw_value())  # Flax would put the spec in a ref
            spec = tree_util.tree_leaves(_nnx().get_partition_spec(ordinary))[0]
        return spec.spec if isinstance(spec, NamedSharding) else spec
    spmd = sys.modules.get("flax.linen.spmd")
    if spmd is not None and isinstance(box, spmd.LogicallyPartitioned):
        rules = box.rules or spmd.get_logical_axis_rules()
        return spmd.logical_to_mesh_axes(box.names, rules) if rules else None
    return box.get_partition_spec() if hasattr(box, "get_partition_spec") else None


class LogicalNames(NamedTuple):
    names: tuple[str | None, ...]
    """The logical name of each of an array's leading dimensions."""
    is_nnx: bool = False
    """``nnx`` reads the rules as a dict. Linen reads them in order, and skips those that clash."""


def logical_names(tree: Any) -> list[LogicalNames | None]:
    """For each leaf, the names that its box looks up in the logical axis rules in force."""
    found: list[LogicalNames | None] = []
    for box in tree_util.tree_leaves(tree, is_leaf=is_box):
        leaves = tree_util.tree_leaves(box)
        named = _names_of(box) if is_box(box) and len(leaves) == 1 else None
        fits = named is not None and len(named.names) <= len(getattr(leaves[0], "shape", ()))
        found += [named if fits else None] * len(leaves)
    return found


def _names_of(box: Any) -> LogicalNames | None:
    spmd = sys.modules.get("flax.linen.spmd")
    if spmd is not None and isinstance(box, spmd.LogicallyPartitioned):
        return None if box.rules else LogicalNames(tuple(box.names))
    if _nnx() is None or not isinstance(box, _nnx().Variable):
        return None
    metadata = box.get_metadata()
    names = metadata.get("out_sharding")
    if metadata.get("sharding_rules") or not isinstance(names, tuple | list | PartitionSpec):
        return None
    are_names = all(name is None or isinstance(name, str) for name in names)
    return LogicalNames(tuple(names), is_nnx=True) if are_names else None


def under_rules(rules: Any) -> AbstractContextManager[None]:
    """Put other logical axis rules in force."""
    spmd = sys.modules.get("flax.core.spmd")
    return spmd.logical_axis_rules(rules) if spmd else nullcontext()


@dataclass(frozen=True)
class Objects:
    """Where the ``nnx`` objects stood in a tree, and how to rebuild them from their state.

    All objects are split together, so a variable that several share appears once.
    """

    structure: Any
    places: tuple[int, ...]
    graphdef: Any

    def restore(self, tree: Any) -> tuple[Any, list[Any]]:
        """Put new objects into a tree from :func:`split_objects`. Return it and the objects."""
        leaves = self.structure.flatten_up_to(tree)
        states = {i: leaves[place] for i, place in enumerate(self.places)}
        # A copy of a variable would have a new ref, and the caller would never see it written.
        objects = _nnx().merge(self.graphdef, _nnx().State(states), copy=False)
        for place, node in zip(self.places, objects):
            leaves[place] = node
        return self.structure.unflatten(leaves), list(objects)


def split_objects(
    tree: Any, *, with_variables: bool = False
) -> tuple[Any, Objects | None, list[Any]]:
    """Replace each ``nnx`` object by its state. Also return how to undo that, and the objects.

    With ``with_variables``, a variable in plain tuples, lists and dicts counts as an object too.
    Those of an ``nnx.State``, or of any other pytree, are values like any array.
    """
    nnx = _nnx()
    if nnx is None:
        return tree, None, []
    loose = tree_util.tree_leaves(tree, lambda x: type(x) not in (tuple, list, dict))
    variables = {id(x) for x in loose if with_variables and isinstance(x, nnx.Variable)}

    def is_split(x: Any) -> bool:
        return isinstance(x, nnx.Pytree) or id(x) in variables

    structure: Any
    leaves, structure = tree_util.tree_flatten(tree, is_leaf=is_split)
    places = tuple(place for place, leaf in enumerate(leaves) if is_split(leaf))
    if not places:
        return tree, None, []
    objects = [leaves[place] for place in places]
    graphdef, state = nnx.split(objects, graph=True)
    for i, place in enumerate(places):
        leaves[place] = state.get(i, nnx.State({}))
    return structure.unflatten(leaves), Objects(structure, places, graphdef), objects


class Mutations:
    """Watches objects while a function is traced, to learn which variables it sets."""

    def __init__(self, objects: list[Any]) -> None:
        self._objects, self._copies = objects, _nnx().clone(objects)
        self._old = {
            path: tree_util.tree_flatten(entry) for path, entry in _entries(objects).items()
        }

    def changes(self, must_return: set[int]) -> tuple[list[Any], list[Any], list[Any]]:
        """The paths and entries to write back, and for each of their leaves the one it replaces.

        Those that have not changed are left out, unless the id of a leaf is in ``must_return``.
        """
        paths, entries, replaced, changed = [], [], [], {}
        for path, entry in _entries(self._objects).items():
            new, structure = tree_util.tree_flatten(entry)
            old, before = self._old.get(path, ([], None))
            old = old if len(old) == len(new) else [None] * len(new)
            if before is None or structure != before or any(a is not b for a, b in zip(old, new)):
                changed[path] = entry
            if path in changed or not must_return.isdisjoint(map(id, old)):
                paths.append(path)
                entries.append(entry)
                replaced += old
        self._rehearse(list(changed), list(changed.values()))
        return paths, entries, replaced

    def _rehearse(self, paths: list[Any], entries: list[Any]) -> None:
        """Refuse, rather than drop, a change that writing these entries back would not make."""
        nnx = _nnx()
        try:
            write_back(self._copies, paths, entries)
            ours, theirs = (nnx.graphdef(x, graph=True) for x in (self._copies, self._objects))
        except (ValueError, TypeError, AttributeError):
            ours, theirs = False, True
        if ours != theirs:
            raise ShardplanError(
                "The function changes the structure or a static attribute of an nnx argument, "
                "which cannot be carried out of it. Make that change (such as model.eval()) before "
                "the call, or on nnx.clone(model)."
            )


def _entries(objects: list[Any]) -> dict[Any, Any]:
    return dict(_nnx().to_flat_state(_nnx().state(objects, graph=True)))


def write_back(objects: list[Any], paths: list[Any], entries: list[Any]) -> None:
    updates = list(zip(paths, entries))
    if any(isinstance(entry, compat.Tracer) for entry in entries):
        # A donated hijax variable comes back unchanged, and its tracer may be immutable.
        present = _entries(objects)
        updates = [(path, entry) for path, entry in updates if present.get(path) is not entry]
    state = _nnx().from_flat_state(updates)
    for index, node in enumerate(objects):
        if index in state:
            _nnx().update(node, state[index])
