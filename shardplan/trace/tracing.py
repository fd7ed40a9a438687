"""Trace the user's function from shapes alone."""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import tree_util
from jax.extend import source_info_util
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.jaxprs import source
from shardplan.jaxprs.walk import all_eqns, avals_within
from shardplan.sharding.partition_spec import AnyMesh, only_axes, with_axis_types
from shardplan.trace import flax_adapter, tags, trees, views
from shardplan.trace.arguments import Arguments, declaration
from shardplan.trace.explicit import to_auto_axes
from shardplan.trace.remesh import on_mesh_of_size

# JAX then credits what we add to a program, and its own errors, to the user's lines.
source_info_util.register_exclusion(source.PACKAGE)

_OWN_MESH = "should match the mesh passed to shard_map"


@dataclass(eq=False)
class Results:
    """How the flat outputs become the function's result and the updates to its arguments."""

    skeleton: trees.Skeleton
    """The tree of the result and the updates: ``nnx`` entries, then mutable hijax values."""
    count: int
    """How many outputs are the result's."""
    objects: flax_adapter.Objects | None
    returned: bool
    """Whether the result holds an object that was passed in."""
    updated: list[Any] = field(default_factory=list)
    replaced: list[int | None] = field(default_factory=list)
    """For each output after the result's, the argument that it replaces."""

    @property
    def is_plain(self) -> bool:
        has_others = self.skeleton.static or self.skeleton.high
        return not (has_others or self.objects or self.returned or self.updated)

    def fill(self, outputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result and the updated entries, with something for each output as their leaves."""
        return self.skeleton.fill(outputs[: self.count + len(self.replaced)], bare=True)

    def values(self, outputs: Sequence[Any]) -> list[Any]:
        return self.skeleton.values(outputs[: self.count + len(self.replaced)])

    def deliver(self, values: Sequence[Any], arguments: Arguments) -> Any:
        """Update the ``arguments`` in place, and give the result."""
        result, updates = self.skeleton.with_values(values)
        if self.updated:
            flax_adapter.write_back(arguments.objects, self.updated, updates[: len(self.updated)])
        for index, contents in zip(arguments.mutable, updates[len(self.updated) :]):
            if contents is not arguments.values[index]:
                compat.assign(arguments.values[index], contents)
        return self._restored(result, arguments.objects)

    def result(self, outputs: Sequence[Any], objects: list[Any]) -> Any:
        return self._restored(self.skeleton.with_values(self.values(outputs))[0], objects)

    def _restored(self, result: Any, objects: list[Any]) -> Any:
        if self.objects is not None:
            result = self.objects.restore(result)[0]
        if self.returned:
            result = tree_util.tree_map(
                lambda x: objects[x.index] if isinstance(x, _Same) else x,
                result,
                is_leaf=lambda x: isinstance(x, _Same) or flax_adapter.is_object(x),
            )
        return result


@dataclass(frozen=True)
class _Same:
    """Stands in a result for an object that was passed in."""

    index: int


@dataclass(eq=False)
class Traced:
    jaxpr: compat.Jaxpr
    """Its inputs are ``refs`` and then the arguments. After the outputs that ``results``
    describes come the last contents of every input that is a ref."""
    refs: list[Any]
    """The refs that the function closes over."""
    results: Results
    tags: list[PartitionSpec | None]
    """The spec in the type of each output that ``results`` describes, if that has tags."""
    ambient: AnyMesh | None
    """The mesh under which the function could be traced."""
    lowered: compat.Jaxpr | None
    """If it uses hijax types, the function as JAX lowers it to arrays, with nothing else done."""
    keeps_rules: bool
    """Whether ``jaxpr`` has the function's derivatives. JAX drops custom ones when it lowers
    hijax types, and when it turns refs into arrays."""


def trace(
    arguments: Arguments, mesh: AnyMesh | None, specs: Sequence[PartitionSpec | None]
) -> Traced:
    """Trace the function. ``specs`` type its arguments if it turns out to need Explicit axes."""
    tagged = [tags.tagged_spec(spec) for spec in specs]
    auto = mesh and with_axis_types(mesh, AxisType.Auto)
    has_tags = any(spec is not None for spec in tagged)
    ambient = mesh if has_tags else auto
    try:
        jaxpr, results = _trace(arguments, ambient, specs)
    except ShardplanError:
        raise
    except Exception as error:
        _refuse_bad_spec(error, mesh)
        if mesh is None or has_tags:
            raise
        jaxpr, results, ambient = _trace_again(error, arguments, mesh, specs)
    lowered = None
    if _has_high_types(jaxpr):
        _check_closure(jaxpr, arguments.function.name)
        with compat.ambient_mesh(ambient):
            jaxpr = lowered = compat.lowered_to_arrays(jaxpr)
    result_tags = [tags.tagged_spec(getattr(aval, "sharding", None)) for aval in jaxpr.out_avals]
    jaxpr = on_mesh_of_size(views.on_devices_of(to_auto_axes(jaxpr), mesh), auto)
    with compat.ambient_mesh(auto):
        if mesh is not None and has_tags:
            jaxpr = tags.summing_terms(jaxpr, tagged, mesh)
        pure, refs = compat.without_refs(jaxpr)
    keeps_rules = lowered is None and (pure is jaxpr or not _has_custom_rules(jaxpr))
    pure = compat.without_dead_code(pure)
    return Traced(pure, refs, results, result_tags, ambient, lowered, keeps_rules)


def _has_high_types(jaxpr: compat.Jaxpr) -> bool:
    used = (aval for eqn in jaxpr.eqns for aval in avals_within(eqn))
    given = (var.aval for var in (*jaxpr.constvars, *jaxpr.invars))
    return compat.is_high(jaxpr) and any(map(compat.is_high_type, (*given, *used)))


def _has_custom_rules(jaxpr: compat.Jaxpr) -> bool:
    names = (eqn.primitive.name for eqn in all_eqns(jaxpr))
    return compat.is_high(jaxpr) or any(name.startswith("custom_") for name in names)


def _check_closure(jaxpr: compat.Jaxpr, name: str) -> None:
    """A plan holds what the function closes over as constants, so that must not change."""
    for x in jaxpr.consts:
        aval = compat.high_type(x)
        if aval is not None and (compat.is_mutable(aval) or isinstance(x, compat.Tracer)):
            state = "mutable" if compat.is_mutable(aval) else "being traced"
            raise ShardplanError(
                f"{name} closes over a value of the hijax type {jax.typeof(x).str_short()} that is "
                f"{state}. Pass it as an argument."
            )


def _trace_again(
    error: Exception, arguments: Arguments, mesh: AnyMesh, specs: Sequence[PartitionSpec | None]
) -> tuple[Any, Results, AnyMesh | None]:
    """Trace under each other mesh that might avoid the ``error`` of the one with Auto axes."""
    mentions, has_own_mesh = "explicit" in str(error).lower(), _OWN_MESH in str(error)
    others: list[Any] = []
    if mentions or mesh.explicit_axes:
        others.append(mesh if mesh.explicit_axes else with_axis_types(mesh, AxisType.Explicit))
    if has_own_mesh:
        # A shard_map demands that the ambient mesh be its own, down to the kind of device, or that
        # there be none. It may have the plan's mesh without devices, or another view of them.
        typed = [with_axis_types(mesh, AxisType.Auto), *others]
        others += [AbstractMesh(m.axis_sizes, m.axis_names, m.axis_types) for m in typed] + [None]
    for other in others:
        try:
            return *_trace(arguments, other, specs), other
        except Exception as later:
            if other is None and "non-empty mesh" in str(later):
                raise ShardplanError(
                    f"{_line(error)}: this shard_map has another mesh than the plan's, "
                    f"{dict(mesh.shape)}, so none can be ambient, and {_line(later)} needs one. "
                    "Give a NamedSharding there in place of the PartitionSpec, or use one mesh."
                ) from later
            if _OWN_MESH in str(later) and other is not None:
                continue
            if mentions or has_own_mesh:
                raise later from None
    raise error


def _typed(aval: Any, mesh: AnyMesh | None, spec: PartitionSpec | None) -> Any:
    """Put a type on ``mesh``, so that an inner ``jit`` sees one type for equal operands."""
    if compat.is_ref(aval):
        return aval.update(inner_aval=_typed(aval.inner_aval, mesh, spec))
    if mesh is None or not isinstance(aval, compat.ShapedArray):
        return aval
    typed = PartitionSpec() if spec is None else only_axes(spec, mesh.explicit_axes)
    return aval.update(sharding=NamedSharding(mesh.abstract_mesh, typed))


def _trace(
    arguments: Arguments, mesh: AnyMesh | None, specs: Sequence[PartitionSpec | None]
) -> tuple[Any, Results]:
    found: list[Results] = []

    def traced(*parts: Any) -> list[Any]:
        results, outputs = call_flat(arguments, tree_util.tree_leaves(parts))
        found.append(results)
        return outputs

    # JAX's own errors then name the user's function and arguments.
    functools.update_wrapper(traced, arguments.function.fn, updated=())
    traced.__name__ = traced.__qualname__ = arguments.function.name
    vars(traced)["__signature__"] = declaration([part.name for part in arguments.parts])
    avals = [_typed(aval, mesh, spec) for aval, spec in zip(arguments.signature.avals, specs)]
    skeleton = arguments.signature.skeleton
    types = skeleton.values(avals, bare=True)
    with compat.ambient_mesh(mesh):
        for index, (aval, _) in skeleton.high:
            if compat.is_mutable(aval):  # JAX reads its state from the value, and runs nothing
                types[index] = arguments.values[index]
            else:
                types[index] = compat.type_made_of(aval, tree_util.tree_leaves(types[index]))
        args, kwargs = skeleton.with_values(types, bare=True)
        return jax.make_jaxpr(traced)(*args, *(kwargs[name] for name in sorted(kwargs))), found[0]


def call_flat(arguments: Arguments, values: list[Any]) -> tuple[Results, list[Any]]:
    """Call the user's function on tracers, and gather the values that come out of it.

    JAX returns the contents of mutable hijax arguments by itself, so those are left out.
    """
    signature, name = arguments.signature, arguments.function.name
    spans = signature.skeleton.spans(values)
    args, kwargs, objects = signature.rebuild(values)
    mutations = flax_adapter.Mutations(objects) if objects else None
    result = arguments.function.fn(*args, **kwargs)
    updated: list[Any] = []
    entries: list[Any] = []
    old: list[Any] = []
    mutable = [values[index] for index in arguments.mutable]
    if mutations is not None:
        consumed = {i for i in arguments.donated if not compat.is_ref(signature.avals[i])}
        donated = {id(x) for x, span in zip(values, spans) if consumed.issuperset(span)}
        updated, entries, old = mutations.changes(donated - set(map(id, mutable)))
        same = {id(node): i for i, node in enumerate(objects)}
        result = tree_util.tree_map(
            lambda x: _Same(same[id(x)]) if id(x) in same else x,
            result,
            is_leaf=lambda x: id(x) in same or flax_adapter.is_object(x),
        )
    result, made, _ = flax_adapter.split_objects(result)
    skeleton, outputs = trees.take_apart((result, entries + mutable), _Same)
    returned = outputs[: len(outputs) - len(mutable)]
    for place, leaf in enumerate(returned):
        is_mutable = compat.is_mutable(compat.high_type(leaf))
        if is_mutable or not (trees.is_value(leaf) or isinstance(leaf, trees.NUMBERS)):
            bare = skeleton.with_values(range(len(outputs)), bare=True)[0]
            path = trees.named_paths("result", bare)[place:]
            kind = f"mutable {jax.typeof(leaf).str_short()}" if is_mutable else type(leaf).__name__
            raise ShardplanError(
                f"{path[0] if path else 'An nnx variable'} of {name} is a {kind}. Return arrays, "
                "in containers that are pytrees."
            )
    span_of, new = dict(zip(map(id, values), spans)), skeleton.spans(outputs)
    replaced: list[int | None] = []
    for leaf, span in zip(old + mutable, new[len(new) - len(old) - len(mutable) :]):
        before = span_of.get(id(leaf), ())
        replaced += before if len(before) == len(span) else [None] * len(span)
    returns_same = any(kind is _Same for _, kind, _ in skeleton.static)
    count = sum(map(len, new)) - len(replaced)
    return Results(skeleton, count, made, returns_same, updated, replaced), returned


def _line(error: Exception) -> str:
    """The last line of the user's that ``error`` passed through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if source.is_users(f.filename)]
    if not frames:
        return "an unknown line"
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}"


def _refuse_bad_spec(error: Exception, mesh: AnyMesh | None) -> None:
    """Say where a ``PartitionSpec`` inside the function does not fit the mesh."""
    symptoms = ("is not found in mesh", "duplicate entries", "requires a non-empty mesh")
    if any(symptom in str(error) for symptom in symptoms):
        fix = (
            f"Use each axis of {dict(mesh.shape)} at most once"
            if mesh
            else "Give `mesh` named axes"
        )
        raise ShardplanError(f"{_line(error)}: {str(error).splitlines()[0]} {fix}.") from error
