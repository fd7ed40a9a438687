"""Plan several steps that take turns on the same devices, and share some of their arrays.

persistent.py    finds the arrays that stay between calls, and what the user pinned them to
coordination.py  gives those their tilings on one mesh, and plans each step around them
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardplan.cost.problem import collector_paused
from shardplan.errors import ShardplanError
from shardplan.hardware import meshes
from shardplan.planning.planner import searched
from shardplan.planning.solution import Solution
from shardplan.planning.together.coordination import MOST_GREEDY_ORDERS, Coordinator
from shardplan.program import Program, axis_names
from shardplan.program.axis_names import NamedAxes
from shardplan.program.options import Options
from shardplan.program.target import target_of
from shardplan.program.tracings import Tracings
from shardplan.search.driver import MARGIN
from shardplan.sharding.partition_spec import AnyMesh, MeshShape
from shardplan.trace import pins
from shardplan.trace.arguments import Arguments
from shardplan.tune.objective import Objective


class Call(NamedTuple):
    options: Options
    arguments: Arguments
    times: float


def solve_together(calls: Sequence[Call], mesh: AnyMesh | int) -> list[Solution]:
    """Plan all steps on one mesh, under the smallest memory limit that any of them states."""
    limit = min(filter(None, (call.options.memory_limit for call in calls)), default=None)
    calls = [call._replace(options=replace(call.options, memory_limit=limit)) for call in calls]
    arguments, times = [call.arguments for call in calls], [call.times for call in calls]
    _check_hardware(calls, mesh)
    choices = _MeshChoice(calls, mesh) if isinstance(mesh, int) else None
    outcomes: list[list[Solution]] = []
    refusals = []
    for each in choices.likely() if choices else [mesh]:
        assert not isinstance(each, int)
        try:
            programs = choices.programs_on(each) if choices else [_program(c, each) for c in calls]
            with collector_paused():
                outcomes += Coordinator(programs, arguments, times, each).outcomes()
        except ShardplanError as error:  # such as sizes that suit only another step's pins
            refusals.append(error)
    if not outcomes:
        raise refusals[0]
    return min(outcomes, key=lambda solutions: _priced_seconds(solutions, times))


def _priced_seconds(solutions: Sequence[Solution], times: Sequence[float]) -> float:
    """The time of all calls, with what a single step would pay for the fullest one's memory."""
    seconds = surcharge = 0.0
    for solution, n in zip(solutions, times):
        program, cost = solution.program, solution.breakdown.cost
        objective = Objective(program.hardware, program.memory_limit, MARGIN)
        seconds += n * cost.seconds
        surcharge = max(surcharge, objective.for_memory(cost.peak_memory))
    return seconds * (1 + surcharge)


def _program(call: Call, mesh: AnyMesh) -> Program:
    committed = [pins.tiling_of(array, dict(mesh.shape)) for array in call.arguments.arrays]
    return Program(call.options, call.arguments, mesh, committed)


def _check_hardware(calls: Sequence[Call], mesh: AnyMesh | int) -> None:
    first, *others = (target_of(call.options, call.arguments, mesh).hardware for call in calls)
    for call, other in zip(calls[1:], others):
        if other != first:
            raise ShardplanError(
                f"{calls[0].options.name} and {call.options.name} are for different hardware "
                f"({first.name} and {other.name}). Steps that are planned together run on the "
                "same devices: give each the same `hardware`."
            )


class _MeshChoice:
    """The meshes of so many devices. Each has all the axes that any step names."""

    def __init__(self, calls: Sequence[Call], devices: int) -> None:
        self._times, axes = [call.times for call in calls], NamedAxes()
        bare = [axis_names.find(axes, call.options, call.arguments, devices) for call in calls]
        self._tracings = [
            Tracings.named(call.options, call.arguments, devices, axes)
            if axes.names or program is None
            else Tracings.of(program, devices)
            for call, program in zip(calls, bare)
        ]

    def programs_on(self, mesh: AnyMesh) -> list[Program]:
        return [each.program_on(mesh.shape) for each in self._tracings]

    def likely(self) -> list[AnyMesh]:
        """List the meshes that the slowest steps pick alone, and those of least total time."""
        seconds: list[dict[MeshShape, float]] = []
        for solution, n in zip(map(searched, self._tracings), self._times):
            own = tuple(solution.mesh.shape.items()), solution.breakdown.cost
            costs = own, *solution.runners_up
            seconds.append({mesh: n * cost.seconds if cost else math.inf for mesh, cost in costs})
        seconds.sort(key=lambda own: -min(own.values()))

        def apart(sizes: MeshShape) -> float:
            return sum(own.get(sizes, min(own.values())) for own in seconds)

        tried = sorted((sizes for own in seconds for sizes in own), key=apart)
        # A step may refuse sizes that it has no figure for.
        by_all = [sizes for sizes in tried if all(sizes in own for own in seconds)]
        picked = [next(iter(own)) for own in seconds[:MOST_GREEDY_ORDERS]]
        return [meshes.from_sizes(dict(s)) for s in dict.fromkeys(picked + tried[:1] + by_all[:1])]
