"""Fit a table of logical axis rules to the shardings that some named arrays should have.

A table's distance from the targets is a sum over arrays and mesh axes: the array's bytes, times the
logarithm of the axis's size, times 1 if the table puts the axis on another dimension, or 3 if only
one of the two has the axis at all. It is minimised by changing one name's rule at a time.

Order matters, since linen skips a rule whose axis the array already has. With ``batch`` before
``embed``, both on ``fsdp``, weights are sharded by ``embed`` and activations by ``batch``.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardplan.record.schema import Spec
from shardplan.report.logical_rules import Rule, axes_of

_REORDERED, _MOVED, _MISSING = 0.1, 1.0, 3.0


class Target(NamedTuple):
    names: tuple[str | None, ...]
    shape: tuple[int, ...]
    spec: Spec
    is_argument: bool
    """Whether the array is an argument, whose sizes must divide evenly."""
    is_nnx: bool


class _Distance(NamedTuple):
    invalid: int
    """How many targets the table cannot be applied to."""
    from_the_rest: float


def nearest_tables(
    present: Sequence[Rule],
    free: Sequence[str],
    bytes_of: Mapping[Target, int],
    mesh: Mapping[str, int],
) -> list[list[Rule]]:
    """Fit tables that change the ``present`` rules for some ``free`` names, nearest first.

    No two shard every target alike, and all can be applied to as many targets as the first.
    """
    votes: dict[str, Counter[tuple[str, ...]]] = {name: Counter() for name in free}
    for target, size in bytes_of.items():
        for name, axes in zip(target.names, target.spec):
            if name in votes:
                votes[name][axes] += size
    seen: dict[tuple[Spec | None, ...], tuple[_Distance, list[Rule]]] = {}

    def distance(table: list[Rule]) -> _Distance:
        specs = tuple(_resolved(table, target, mesh) for target in bytes_of)
        if specs not in seen:
            valid = [(target, spec) for target, spec in zip(bytes_of, specs) if spec is not None]
            total = sum(bytes_of[t] * _distance(t.spec, spec, mesh) for t, spec in valid)
            seen[specs] = _Distance(len(specs) - len(valid), total), table
        return seen[specs][0]

    def changes(table: list[Rule], name: str) -> Iterator[list[Rule]]:
        others = [rule for rule in table if rule[0] != name]
        place = next(index for index, rule in enumerate(table) if rule[0] == name)
        parts = (part for axes in votes[name] for part in (axes, *((axis,) for axis in axes)))
        for axes, index in itertools.product(dict.fromkeys([(), *parts]), (place, 0, len(others))):
            yield [*others[:index], _rule(name, axes), *others[index:]]

    # Every name gets a rule, since nnx takes one without for a mesh axis.
    ruled = {name for name, _ in present}
    start = [*present, *((name, None) for name in free if name not in ruled)]
    # Two names cannot swap their axes one at a time, so also start from each name's favourite.
    in_effect = {name: _in_effect(axes_of(axes), mesh) for name, axes in reversed(start)}
    favourites = {name: axes for name in free for axes, _ in votes[name].most_common(1)}
    changed = {name: axes for name, axes in favourites.items() if axes != in_effect[name]}
    popular = [*itertools.starmap(_rule, changed.items())]
    popular += [rule for rule in start if rule[0] not in changed]

    for table in (start, popular):
        before = None
        while table is not before:
            before = table
            for name in free:
                table = min([table, *changes(table, name)], key=distance)
    ranked = sorted(seen.values(), key=lambda each: each[0])
    return [table for found, table in ranked if found.invalid == ranked[0][0].invalid]


def _rule(name: str, axes: tuple[str, ...]) -> Rule:
    return name, axes[0] if len(axes) == 1 else axes or None


def _in_effect(axes: Sequence[str], mesh: Mapping[str, int]) -> tuple[str, ...]:
    return tuple(axis for axis in axes if mesh.get(axis, 1) > 1)


def _resolved(table: Sequence[Rule], target: Target, mesh: Mapping[str, int]) -> Spec | None:
    """What Flax makes of the target's names, or None if the array cannot be sharded so."""
    chosen: dict[str | None, tuple[str, ...]] = {}
    if target.is_nnx:
        last = dict(table)
        chosen = {name: axes_of(last.get(name, name)) for name in target.names if name}
    else:
        for name, entry in table:
            is_wanted = name in target.names and name not in chosen
            if is_wanted and set(axes_of(entry)).isdisjoint(itertools.chain(*chosen.values())):
                chosen[name] = axes_of(entry)
    used = [axis for name in target.names for axis in chosen.get(name, ())]
    if len(set(used)) < len(used):
        return None
    spec = tuple(_in_effect(chosen.get(name, ()), mesh) for name in target.names)
    shards = [math.prod(mesh[axis] for axis in axes) for axes in spec]
    is_uneven = any(size % n for size, n in zip(target.shape, shards))
    return None if is_uneven and target.is_argument else spec


def _distance(wanted: Spec, given: Spec, mesh: Mapping[str, int]) -> float:
    ours, theirs = (
        {axis: dim for dim, axes in enumerate(s) for axis in axes} for s in (wanted, given)
    )
    total = 0.0
    for axis in ours | theirs:
        if axis not in ours or axis not in theirs:
            total += _MISSING * math.log2(mesh[axis])
        elif ours[axis] != theirs[axis]:
            total += _MOVED * math.log2(mesh[axis])
        elif wanted[ours[axis]].index(axis) != given[ours[axis]].index(axis):
            total += _REORDERED * math.log2(mesh[axis])
    return total
