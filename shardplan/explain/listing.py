"""The decisions of a solved problem, as the tables that a record holds."""

from __future__ import annotations

import functools

from shardplan.graph.ir import Op
from shardplan.planning.naming import source_of
from shardplan.planning.solution import Solution
from shardplan.record.listing_tables import Numbering, Numbers
from shardplan.record.schema import Listing, Operation, Place, Row
from shardplan.sharding.axes import Tiling
from shardplan.sharding.tensor import Sharding


def listing(solution: Solution, numbering: Numbering) -> Listing:
    program, decisions = numbering.undecided(), solution.breakdown.schedule.decisions
    shardings, places = Numbers[Sharding](), Numbers[Place]()
    scope = solution.program.locator.scope

    @functools.cache
    def number(tiling: Tiling) -> int:
        return shardings[Sharding.closed(tiling)]

    def decided(op: Op, operation: Operation) -> Operation:
        strategy, pin = decisions.strategies[op.id], solution.users_pin(op)
        unreduced = strategy.unreduced if strategy else None
        return Operation(
            operation.name,
            places[Place(source_of(solution, op), scope(op))],
            operation.operands,
            tuple(map(number, strategy.operands + strategy.results)) if strategy else (),
            None if pin is None else shardings[pin],
            None if unreduced is None else (unreduced.positions, number((unreduced.axes,))),
        )

    operations = tuple(map(decided, numbering.ops, program.operations))
    relays = {value: number(tiling) for value, tiling in sorted(decisions.relays.items())}
    values = tuple(
        Row(row.operation, row.type, number(decisions.tilings[value]), relays.get(value))
        for row, value in zip(program.values, numbering.values)
    )
    return Listing(program.types, tuple(map(str, shardings)), tuple(places), operations, values)
