"""Why each value has its axes and not others, worked out from the finished shardings.

A value has an axis because an operation joins it, along a factor, to another value that has it.
Following those joins outward from the pins gives each value a short chain to one. That
serves a searched or a saved plan as well as a propagated one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from shardplan.graph.ir import Op
from shardplan.planning.solution import Solution
from shardplan.record.listing_tables import Numbering
from shardplan.record.schema import Cause, Conflict, Reason
from shardplan.rules.projection import project
from shardplan.rules.rule import Kind, Rule
from shardplan.rules.signature import INPUT, OUTPUT
from shardplan.sharding.axes import Axes, Tiling, clash, count, flat, is_prefix
from shardplan.sharding.tensor import Dim

_MOST_CONFLICTS = 3

Join = tuple[int, tuple[int, ...]]
"""An operation, and the rows that it joins."""


def reasons(solution: Solution, numbering: Numbering) -> tuple[Reason, ...]:
    graph, rules, row = numbering.graph, solution.problem.strategies.rules, numbering.row
    tilings = solution.decisions.tilings
    joins: dict[str, dict[int, list[Join]]] = {axis.name: {} for axis in graph.mesh}
    conflicts: dict[int, list[Conflict]] = {}
    examine = functools.cache(_examine)

    def join(axis: str, operation: int, rows: tuple[int, ...]) -> None:
        for member in rows:
            joins[axis].setdefault(member, []).append((operation, rows))

    for index, op in enumerate(numbering.ops):
        values = [graph.root[value] for value in op.ins + op.outs]
        shared, refused = examine(rules[op.signature], tuple([tilings[value] for value in values]))
        for axis, tensors in shared:
            join(axis, index, tuple([r for t in tensors if (r := row[values[t]]) is not None]))
        for tensor, other, dim, axes, obstacle in refused:
            loser, winner = row[values[tensor]], row[values[other]]
            if loser is not None and winner is not None:
                obstacle = obstacle or _own_obstacle(solution, values[tensor], dim, axes)
                conflicts.setdefault(loser, []).append(Conflict(index, winner, dim, obstacle))

    position = {op: index for index, op in enumerate(numbering.ops)}
    carried = [(graph.inputs[i].outs[0], graph.outputs[o].outs[0]) for i, o in graph.carried]
    for pair in graph.ties + carried:
        maker, rows = graph.producer[graph.root[pair[1]]], [row[value] for value in pair]
        if maker is not None and rows[0] is not None and rows[1] is not None:
            for axis in _names(tilings[pair[0]]) & _names(tilings[pair[1]]):
                join(axis, position[maker], (rows[0], rows[1]))

    makers = [index for index, op in enumerate(numbering.ops) for _ in op.outs]
    causes: dict[int, list[Cause]] = {}
    for axis, joined in joins.items():
        for member, operation, origin in _spread(joined, _pinned_on(axis, numbering), makers):
            causes.setdefault(member, []).append(Cause(axis, operation, origin))
    return tuple(
        Reason(tuple(causes.get(r, ())), tuple(conflicts.get(r, ())[:_MOST_CONFLICTS]))
        for r in range(len(numbering.values))
    )


def _names(tiling: Tiling) -> set[str]:
    return {axis.name for axis in flat(tiling)}


def _pinned_on(axis: str, numbering: Numbering) -> list[int]:
    pinned = [
        op for op in numbering.ops if op.signature.pin and axis in _names(op.signature.pin.tiling)
    ]
    return list(map(numbering.row_of, pinned))


def _spread(
    joins: dict[int, list[Join]], pins: list[int], makers: list[int]
) -> Iterator[tuple[int, int, int]]:
    """Each row, with the operation and the row that it is reached from.

    A chain from operands to results reads best, so those go first. Rows that no pin reaches
    start from the earliest among them.
    """
    reached: set[int] = set()
    for starts in [pins, *([row] for row in sorted(joins))]:
        found = [start for start in starts if start not in reached]
        reached.update(found)
        for forward_only in (True, False):
            for origin in found:  # it grows as it is read: breadth first
                for operation, rows in joins.get(origin, ()):
                    for row in rows:
                        if row not in reached and (makers[row] == operation or not forward_only):
                            reached.add(row)
                            found.append(row)
                            yield row, operation, origin


def _examine(
    rule: Rule, tilings: tuple[Tiling, ...]
) -> tuple[list[tuple[str, list[int]]], list[tuple[int, int, int, Axes, str]]]:
    """The tensors that share each axis, and the axes that a tensor was offered and lacks."""
    views = [project(rule, mapping, at)[0] for mapping, at in zip(rule.tensors, tilings)]
    sharing: dict[tuple[str, int], list[int]] = {}
    for tensor, view in enumerate(views):
        for factor, axes in view.items():
            for name in () if rule.factors[factor].blocked else {axis.name for axis in axes}:
                sharing.setdefault((name, factor), []).append(tensor)
    refused = []
    for tensor, mapping in enumerate(rule.tensors):
        for dim, factor in ((d, f) for d, factors in enumerate(mapping) for f in factors):
            offers = ((t, view.get(factor, ())) for t, view in enumerate(views))
            other = next(
                ((t, a) for t, a in offers if not is_prefix(a, views[tensor][factor])), None
            )
            if other is not None:
                refused.append((tensor, other[0], dim, other[1], _rule_obstacle(rule, factor)))
    return [(name, ts) for (name, _), ts in sharing.items() if len(ts) > 1], refused


def _rule_obstacle(rule: Rule, index: int) -> str:
    factor = rule.factors[index]
    if factor.blocked and factor.reversed:
        return 'nothing propagates along a reversed dimension unless reversed_dims="permute"'
    if factor.kind is Kind.REPLICATION:
        return "the operation needs that dimension whole"
    return "nothing propagates along that dimension" if factor.blocked else ""


def _own_obstacle(solution: Solution, value: int, dim: int, offered: Axes) -> str:
    graph, tiling = solution.problem.graph, solution.decisions.tilings[value]
    op: Op | None = graph.producer[value]
    assert op is not None
    size, pin = graph.tensors[value].shape[dim], solution.users_pin(op)
    if pin is not None and not pin.dims[dim].is_open:
        return "its pin closes that dimension"
    for other, axes in enumerate(tiling):
        if other != dim and any(clash(a, b) for a in axes for b in offered):
            return f"its dimension {other} has {Dim(axes)}, and an axis can shard only one"
    if not is_prefix(tiling[dim], offered):
        return f"it has {Dim(tiling[dim])} there"
    if op.signature.name in (INPUT, OUTPUT):
        if size % count(offered):
            return f"{count(offered)} does not divide {size}, as it must for an {op.signature.name}"
        if not all(axis.is_whole for axis in offered):
            return f"the NamedSharding of an {op.signature.name} cannot hold a sub-axis"
    return ""
