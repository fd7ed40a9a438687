"""``sp.plan_together``: steps that take turns on the same devices, planned as one problem."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from shardplan.decorator import Planned
from shardplan.errors import ShardplanError
from shardplan.plan import Plan
from shardplan.report.text import mesh_name
from shardplan.trace.arguments import Arguments

_FORM = "[(prefill, (params, tokens), 1), (decode, (params, cache, token), 1024)]"


def plan_together(steps: Iterable[tuple[Planned, Sequence[Any], float]], /) -> list[Plan]:
    """A plan for each step, such that the sum of ``times`` x seconds is least.

    An array or a shape that is the same object in several ``args`` gets one sharding, and so does
    a result that another step takes as its state. Later calls with such arguments run these plans.

    Args:
      steps: Each is ``(step, args, times)``: a function under ``sp.jit(..., search=True)``, its
        arrays or shapes, and how often it runs for each run of the others.
    """
    # SciPy is slow to import, and only a search needs it.
    from shardplan.planning.together import Call, solve_together

    listed = _checked(steps)
    functions = [step for step, _, _ in listed]
    calls = [
        Call(step._options, Arguments(step._options, (*step._bound, *args), {}), float(times))
        for step, args, times in listed
    ]
    caches = [step._dispatcher.plans for step in functions]
    meshes = [cache.mesh_for(call.arguments) for cache, call in zip(caches, calls)]
    keys = [cache.key(call.arguments, mesh) for cache, call, mesh in zip(caches, calls, meshes)]
    for index, call in enumerate(calls):
        if meshes[index] != meshes[0]:
            raise _other_mesh(calls[0].options.name, meshes[0], call.options.name, meshes[index])
        if (caches[index], keys[index]) in zip(caches[:index], keys):
            raise ShardplanError(
                f"{call.options.name} is listed twice with the same shapes, and it has one plan "
                "for them. List it once, with the sum of the times."
            )
    solutions, plans = solve_together(calls, meshes[0]), []
    for call, solution in zip(calls, solutions):
        if len(calls) > 1 and not any(each.is_shared for each in solution.program.fixed.values()):
            warnings.warn(
                f"{call.options.name} shares no array with the other steps. To share one, put the "
                "same object in their args, or donate the argument that takes another's result.",
                stacklevel=2,
            )
    for step, call, key, solution in zip(functions, calls, keys, solutions):
        entry = step._dispatcher.plans.adopt(key, solution, call.arguments)
        step._dispatcher.forget()
        plans.append(step._plan_of(entry))
    return plans


def _checked(steps: Any) -> list[tuple[Planned, Sequence[Any], float]]:
    listed = list(steps) if isinstance(steps, Iterable) else []
    if not listed or not all(isinstance(each, tuple | list) and len(each) == 3 for each in listed):
        raise ShardplanError(f"sp.plan_together takes a list of (step, args, times), as {_FORM}.")
    for index, (step, args, times) in enumerate(listed):
        if not isinstance(step, Planned):
            raise ShardplanError(
                f"Step {index} is a {type(step).__name__}. Give sp.jit(fn, ..., search=True)."
            )
        name = step._options.name
        if step._options.plan is not None or not step._options.search:
            raise ShardplanError(
                f"{name} does not search, so there is nothing to plan together. Pass search=True "
                "to its sp.jit, and no saved plan. Its pins will still hold."
            )
        if not isinstance(args, tuple | list):
            raise ShardplanError(
                f"The args of {name} are a {type(args).__name__}. Give a tuple, as (x,)."
            )
        is_number = isinstance(times, numbers.Real) and not isinstance(times, bool)
        if not (is_number and 0 < times < math.inf):
            raise ShardplanError(
                f"The times of {name} is {times!r}. Give a positive number: how often it runs."
            )
    return listed


def _other_mesh(first: str, ours: Any, other: str, theirs: Any) -> ShardplanError:
    a, b = (
        f"{mesh} devices" if isinstance(mesh, int) else mesh_name(mesh.shape.items())
        for mesh in (ours, theirs)
    )
    return ShardplanError(
        f"{first} is on {a}, and {other} is on {'other devices or axis types' if a == b else b}. "
        "Steps that are planned together share their arrays: give each the same `mesh`."
    )
