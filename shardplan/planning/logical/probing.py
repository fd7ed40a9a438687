"""Learn the logical names of a function's constraints, by tracing it under other rules.

A jaxpr holds only what a name was resolved to. But a rule may give a name ``P.UNCONSTRAINED``,
which suits any size and any number of dimensions. So number the names from 1, and trace once for
each bit, with those names open whose number has that bit. For ``("batch", None, "mlp")``:

    Trace   Open names            The constraint
    bit 0   1 batch, 3 mlp        P(UNCONSTRAINED, None, UNCONSTRAINED)
    bit 1   2 embed, 3 mlp        P("data",        None, UNCONSTRAINED)
    Number                           1             0     3

Rules can reach more than constraints: the specs of a ``shard_map``, say, which cannot be open. A
name that the function does not trace with open is *held*, and keeps its rules.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec

from shardplan import compat
from shardplan.jaxprs import calls
from shardplan.jaxprs.source import line_of
from shardplan.jaxprs.walk import all_eqns
from shardplan.log import LOGGER
from shardplan.planning.solution import Solution
from shardplan.program import Program
from shardplan.report.logical_rules import MeshAxes, Rule, axes_of
from shardplan.trace import flax_adapter
from shardplan.trace.arguments import Arguments

Names = tuple[str | None, ...]
_traces = itertools.count()


@dataclass(frozen=True)
class ConstraintNames:
    names: list[Names]
    """The free names of each constraint, in the order of the program."""
    held: tuple[str, ...]
    unruled: tuple[str, ...]
    """The lines of constraints that shard something, and that no rule was seen to govern."""

    @property
    def free(self) -> list[str]:
        return [*dict.fromkeys(name for names in self.names for name in names if name)]

    def by_result(self, program: Program) -> dict[compat.Var, Names]:
        eqns = _constraints(program.traced.jaxpr)
        return {eqn.outvars[0]: names for eqn, names in zip(eqns, self.names) if any(names)}


class _Listener(str):
    """The name of a rule that matches nothing, but notes every name that Flax compares it with."""

    __hash__ = str.__hash__

    def __init__(self) -> None:
        self.heard: dict[str, None] = {}

    def __eq__(self, other: object) -> bool:
        if type(other) is str:
            self.heard[other] = None
        return False


class Prober:
    """Traces a plan's function again, on the plan's mesh."""

    def __init__(self, solution: Solution) -> None:
        self._solution, program = solution, solution.program
        self.rules: list[Rule] = [(name, axes) for name, axes in program.axis_rules or ()]
        """The rules that were in force when the plan was made."""
        shapes = [compat.abstract_argument(aval, None) for aval in program.signature.avals]
        args, kwargs, _ = program.signature.rebuild(program.signature.skeleton.values(shapes))
        self._call = tuple(args), kwargs
        self.arguments = Arguments(program.options, *self._call)
        self._listener = _Listener()

    def opening(self, names: Iterable[str]) -> list[Rule]:
        """The present rules, with these names open."""
        opened: dict[str, Any] = dict.fromkeys(names, PartitionSpec.UNCONSTRAINED)
        others = [rule for rule in self.rules if rule[0] not in opened]
        # With no rule at all, Flax makes no constraints.
        return [(self._listener, None), *opened.items(), *others]

    def program(self, rules: Sequence[Rule], *, by_metadata: bool = False) -> Program:
        """Trace under ``rules``, pinned as the plan is or, ``by_metadata``, as the boxes say."""
        solution, old = self._solution, self._solution.program
        inputs = [sharding.spec for sharding in solution.shardings(outputs=False)]
        outputs = [sharding.spec for sharding in solution.shardings(outputs=True)]
        first, results = len(old.traced.refs), old.traced.results
        if by_metadata:
            with flax_adapter.under_rules(rules):
                for index, spec in enumerate(flax_adapter.metadata_specs(self.arguments.tree)):
                    inputs[first + index] = inputs[first + index] if spec is None else spec
            for source, target in (*old.state, *old.kept):
                outputs[target] = inputs[source]
        options = replace(
            old.options,
            mesh=solution.mesh,
            in_shardings=old.signature.skeleton.fill(inputs[first:], bare=True)[0],
            out_shardings=results.fill(outputs)[0],
            hardware=old.hardware,
            search=False,
            plan=None,
            ignore=frozenset(),
        )
        arguments = Arguments(options, *self._call)
        # JAX's caches of traced functions know nothing of the rules, but they do of this metadata.
        with flax_adapter.under_rules(rules), set_xla_metadata(shardplan_trace=next(_traces)):
            return Program(options, arguments, solution.mesh, [None] * len(arguments.arrays))

    def constraint_names(self) -> ConstraintNames:
        present = _constraints(self.program(self.opening(())).traced.jaxpr)
        heard = list(self._listener.heard)

        def traced_with(names: Sequence[str]) -> list[compat.Eqn] | None:
            try:
                eqns = _constraints(self.program(self.opening(names)).traced.jaxpr)
            except Exception:
                LOGGER.debug("logical rules: %s cannot be open", names, exc_info=True)
                return None
            return eqns if len(eqns) == len(present) else None

        def held_among(names: Sequence[str]) -> list[str]:
            if not names or traced_with(names) is not None:
                return []
            half = len(names) // 2
            return held_among(names[:half]) + held_among(names[half:]) if half else [*names]

        held = held_among(heard)
        numbered = dict(enumerate((name for name in heard if name not in held), 1))
        numbers = [[0] * eqn.outvars[0].aval.ndim for eqn in present]
        for bit in (1 << k for k in range(len(numbered).bit_length())):
            eqns = traced_with([name for number, name in numbered.items() if number & bit])
            for dims, before, after in zip(numbers, present, eqns or ()):
                for dim in _open_dims(after) - _open_dims(before):
                    dims[dim] |= bit
        names = [tuple(map(numbered.get, dims)) for dims in numbers]
        # A dimension with no name may have a held one, and otherwise is out of the rules' reach.
        held_axes = {axes_of(axes) for name, axes in self.rules if name in held}
        unruled = [
            line_of(eqn) or "an unknown line"
            for eqn, own in zip(present, names)
            if not any(own) and self._shards_beyond(eqn, set().union(*held_axes))
        ]
        return ConstraintNames(names, tuple(held), tuple(dict.fromkeys(unruled)))

    def _shards_beyond(self, eqn: compat.Eqn, axes: set[str]) -> bool:
        used = {axis for entry in _spec(eqn) for axis in axes_of(entry)}
        return any(self._solution.mesh.shape.get(axis, 1) > 1 for axis in used - axes)


def _constraints(jaxpr: compat.Jaxpr) -> list[compat.Eqn]:
    """List the constraints once for each call, since traces may share different bodies."""
    eqns = all_eqns(jaxpr, calls.bodies)
    return [eqn for eqn in eqns if eqn.primitive.name == "sharding_constraint"]


def _spec(eqn: compat.Eqn) -> Sequence[MeshAxes]:
    return getattr(eqn.params["sharding"], "spec", PartitionSpec()).partitions


def _open_dims(eqn: compat.Eqn) -> set[int]:
    return {dim for dim, entry in enumerate(_spec(eqn)) if entry is PartitionSpec.UNCONSTRAINED}
