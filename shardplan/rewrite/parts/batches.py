"""Find the batch: the dimension of the arguments along which nearly all the work is independent."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Jaxpr
from shardplan.jaxprs.backward import is_backward
from shardplan.rewrite.parts.cuts import Cut, Partial
from shardplan.rewrite.parts.flat import Flat, Node, nbytes
from shardplan.rewrite.parts.phases import MOST_FLOPS, Phases, Seeds, phases_for
from shardplan.rewrite.parts.splits import MICROBATCH, Analysis, Candidate, Split, analysis_of

_MOST_STRANDED = 0.25
"""The share of the batch's work that may stay outside the loops, as a contrastive loss does."""
_TRIED_ALIKE = 3
"""Of the arguments of one type, such as unrolled layers' weights, only this many are tried."""


def batch_candidates(jaxpr: Jaxpr, state: Collection[int]) -> list[Candidate]:
    """List the possible batches, best first. ``state`` has the inputs that come back as results."""
    trials = _trials(analysis_of(jaxpr), frozenset(state))
    return [trial.candidate(jaxpr) for trial in trials if trial.is_good]


def why_coupled(jaxpr: Jaxpr, state: Collection[int]) -> str:
    """A sentence on why there is no candidate, with the line that couples the rows."""
    trials = _trials(analysis_of(jaxpr), frozenset(state))
    if not trials:
        return "No argument, apart from the state, has a dimension that could be a batch."
    return max(trials, key=lambda trial: trial.likelihood).why(jaxpr)


def batch_plans(analysis: Analysis, seed: Split) -> dict[Flat, Phases]:
    if seed not in analysis.plans:
        flat = analysis.scopes[seed.scope].flat
        inputs = {flat.invars[index]: Cut(dim, seed.stride) for index, dim in seed.seeds}
        size = math.gcd(*(var.aval.shape[cut.dim] // cut.stride for var, cut in inputs.items()))
        analysis.plans[seed] = {flat: phases_for(flat, Seeds(inputs), size, analysis.followers)}
    return analysis.plans[seed]


@dataclass(eq=False)
class _Trial:
    """One guess at the batch."""

    analysis: Analysis
    seed: Split

    def __post_init__(self) -> None:
        self.scope = self.analysis.scopes[self.seed.scope]
        self.flat = self.scope.flat
        self.phases = batch_plans(self.analysis, self.seed)[self.flat]
        self.covered = self.phases.covered * self.scope.runs
        self.reach = self.covered + self.phases.stranded * self.scope.runs
        """The work that depends on these rows, whether or not it can be split."""
        total = self.analysis.flat.flops or sum(map(self.flat.work, self.flat.nodes))
        self.extra_flops = 1 + self.phases.repeated * self.scope.runs / max(1, total)

    @cached_property
    def inputs(self) -> set[tuple[int, int]]:
        """The inputs of the scope that the loops read in parts."""
        places = {var: index for index, var in enumerate(self.flat.invars)}
        given = (want for loop in self.phases.loops for want in loop.needs.given)
        return {(places[v], s.dim) for v, s in given if v in places and isinstance(s, Cut)}

    @cached_property
    def first(self) -> Node:
        """The first contraction on parts, or failing that the first reader of the batch."""
        region = [self.flat.nodes[index] for index in self.phases.specs]
        readers = self.flat.readers[self.flat.invars[self.seed.seeds[0][0]]]
        return next((node for node in region if node.flops), self.flat.nodes[readers[0]])

    @property
    def is_feature(self) -> bool:
        """Whether the first thing that happens to this dimension is that it is contracted."""
        states = [self.phases.states.get(var) for var in self.first.eqn.outvars]
        is_summed = all(isinstance(state, Partial) for state in states)
        feeds_on = self.flat.feeds_flops[self.flat.nodes.index(self.first)]
        return bool(self.first.flops) and not self.first.bodies and is_summed and feeds_on

    @property
    def is_good(self) -> bool:
        return (
            bool(self.phases.loops)
            and self.extra_flops <= MOST_FLOPS
            and self.covered >= (1 - _MOST_STRANDED) * self.reach
        )

    @property
    def likelihood(self) -> tuple[float, ...]:
        """A key that ranks guesses at the batch: by their work, and then by a leading dimension."""
        share = self.reach / max(1, self.analysis.flat.flops or self.reach)
        return round(share, 1), -self.seed.scope, -self.seed.seeds[0][1], self.phases.size

    def label(self, jaxpr: Jaxpr) -> str:
        index, dim = self.seed.seeds[0]
        if self.scope.around:
            return f"{self.flat.invars[index].aval.str_short(True)} along dimension {dim}"
        names = jaxpr.debug_info.arg_names or ()
        name = names[index] if len(names) == len(jaxpr.invars) else ""
        for old, new in (("['", "/"), ("']", ""), ("[", "/"), ("]", ""), (".", "/")):
            name = name.replace(old, new)
        return f"{name or f'argument {index}'} dimension {dim}"

    def candidate(self, jaxpr: Jaxpr) -> Candidate:
        states = self.phases.states
        return Candidate(
            self.seed,
            self.scope.source(self.first),
            self.label(jaxpr),
            self.phases.size,
            sum(nbytes(var) for var, state in states.items() if isinstance(state, Cut)),
            self.extra_flops,
            () if self.scope.around else tuple(sorted(self.inputs)),
        )

    def why(self, jaxpr: Jaxpr) -> str:
        phases, rows = self.phases, f"The rows of {self.label(jaxpr)}"
        is_stranded = not phases.specs or self.covered < (1 - _MOST_STRANDED) * self.reach
        if is_stranded and phases.refusals:
            coupled = max(phases.refusals, key=lambda each: bool(each.nodes[-1].flops))
            lines = filter(None, (node.source for node in coupled.nodes))
            line = next(lines, None) or self.scope.source(coupled.nodes[-1])
            return f"{rows} are coupled at {line}, where {coupled.nodes[0].name} {coupled.how}."
        if (node := phases.feedback()) is not None:
            price = f" and {self.extra_flops:.2g} times the FLOPs" if phases.loops else ""
            return (
                f"{rows} are coupled at {self.scope.source(node)}, where {node.name} combines them "
                f"and the rest depends on its result. Parts would take {phases.count} passes"
                f"{price}."
            )
        return f"{rows}, read at {self.scope.source(self.first)}, lead to no work to split."


def _trials(analysis: Analysis, state: frozenset[int]) -> list[_Trial]:
    """The guesses that reach about as much work as any, best first."""
    if (MICROBATCH, state) not in analysis.found:
        trials = _in_scope(analysis, 0, _data(analysis.flat, state))
        most = max((trial.reach for trial in trials), default=0)
        if not any(trial.is_good and 2 * trial.reach >= most for trial in trials):
            trials += _in_users_loop(analysis)
        trials = [trial for trial in trials if 2 * trial.reach >= most]
        top = max((trial.covered for trial in trials), default=0) or 1
        trials.sort(key=lambda trial: trial.likelihood, reverse=True)
        trials.sort(key=lambda trial: (-round(trial.covered / top, 1), round(trial.extra_flops, 1)))
        analysis.found[MICROBATCH, state] = trials
    return analysis.found[MICROBATCH, state]


def _data(flat: Flat, state: Collection[int]) -> list[int]:
    """The inputs that may hold a batch, in the order in which they are read."""
    inputs = [
        index
        for index, var in enumerate(flat.invars)
        if index not in state
        and flat.readers.get(var)
        and max(getattr(var.aval, "shape", ()), default=0) > 1
        and compat.is_on_device(var.aval)
    ]
    return sorted(inputs, key=lambda index: flat.readers[flat.invars[index]][0])


def _in_scope(analysis: Analysis, scope: int, inputs: Sequence[int]) -> list[_Trial]:
    flat = analysis.scopes[scope].flat
    returned = {(a.aval.shape, a.aval.dtype) for a in flat.outvars if hasattr(a.aval, "dtype")}
    has_gradients = any(is_backward(e) for n in flat.nodes for e in (n.eqn, *n.calls))
    trials: list[_Trial] = []
    tried: Counter[object] = Counter()
    for index in inputs:
        aval = flat.invars[index].aval
        tried[aval.shape, aval.dtype] += 1
        for dim, size in enumerate(
            aval.shape if tried[aval.shape, aval.dtype] <= _TRIED_ALIKE else ()
        ):
            if size > 1 and not any(
                (index, dim) in trial.inputs for trial in trials if trial.is_good
            ):
                trial = _Trial(analysis, Split(MICROBATCH, 1, scope, ((index, dim),)))
                if not trial.is_feature:
                    trials.append(trial)

    def is_weight(trial: _Trial) -> bool:
        """Whether it cuts only weights: inputs whose types come back among the gradients."""
        avals = [flat.invars[index].aval for index, _ in trial.inputs or trial.seed.seeds]
        return has_gradients and all(
            (a.shape, a.dtype) in returned and jnp.issubdtype(a.dtype, jnp.inexact) for a in avals
        )

    for group in (list(itertools.filterfalse(is_weight, trials)), trials):
        found = [*group, *_joint(analysis, scope, group)]
        if any(trial.is_good for trial in found):
            break
    return found


def _joint(analysis: Analysis, scope: int, trials: Sequence[_Trial]) -> Iterator[_Trial]:
    """Yield guesses that cut several arguments, as two towers with a contrastive loss need."""
    leading = [trial for trial in trials if trial.seed.seeds[0][1] == 0]
    for size in dict.fromkeys(trial.phases.size for trial in leading):
        alike = [trial for trial in leading if trial.phases.size == size]
        if 1 < len(alike) <= _TRIED_ALIKE:
            seeds = tuple(seed for trial in alike for seed in trial.seed.seeds)
            joint = _Trial(analysis, Split(MICROBATCH, 1, scope, seeds))
            if joint.covered > max(trial.covered for trial in alike):
                yield joint


def _in_users_loop(analysis: Analysis) -> Iterator[_Trial]:
    """Yield guesses within the user's accumulation loop, whose whole trips may be coupled."""
    for number, scope in enumerate(analysis.scopes):
        loop = scope.around[0] if len(scope.around) == 1 else None
        if loop and loop.name == "scan" and loop.flops >= 0.9 * analysis.flat.flops > 0:
            consts, carried = compat.scan_counts(loop.eqn.params)
            yield from _in_scope(analysis, number, _data(scope.flat, range(consts + carried)))
