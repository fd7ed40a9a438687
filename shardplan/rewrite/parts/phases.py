"""Decide which equations of one jaxpr run in a loop over parts, and in which loop.

The *region* is what the cut reaches from its seeds. Everything else stays outside and sees whole
values: the totals of partial sums, and the rows of all parts put back together. Where the region
reads such a value in turn, it has to wait for a later loop, or *phase*::

    e = model(x) - y                loop 0:   s += sum((model(x[p]) - y[p])**2)
    loss = sqrt(sum(e**2))    ->              loss = sqrt(s)
    dw = backward(e / loss)         loop 1:   dw += backward((model(x[p]) - y[p]) / loss)

A later loop computes again what it needs of an earlier one, since to keep it would save no memory.

What comes before the first contraction is not in the region, though the cut is followed through
it. It is made in the loop as far as that wants it in parts, and outside as far as it is wanted
whole. So the sum of a mask costs no phase.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Var
from shardplan.rewrite.parts import cuts
from shardplan.rewrite.parts.cuts import SUM, Cut, OpSpec, Partial, State, States
from shardplan.rewrite.parts.flat import Flat, Node, elements, nbytes
from shardplan.rewrite.parts.flows import Coupled, Follower, Narrower, Needs
from shardplan.rules import TRAITS

MOST_FLOPS = 1.5
"""Phases may raise the FLOPs to this many times the original's."""
MOST_PHASES = 4
"""The most phases that a batch, or each seed of a chunk, may take."""
_SMALL = 16
"""Rows are kept for a later phase if that takes this many times less than the largest value."""


@dataclass(eq=False)
class Loop:
    first: int
    """The first node of its phase."""
    needs: Needs
    exports: dict[Var, State]


@dataclass(eq=False)
class Seeds:
    inputs: Mapping[Var, Cut] = field(default_factory=dict)
    results: Mapping[Var, Cut] = field(default_factory=dict)
    """The results of contractions that are cut, each with its cut."""
    may_join: Callable[[int], bool] = lambda index: True
    """Whether a node may be in the region."""
    most_phases: int = MOST_PHASES
    """With more phases no loops are planned, since that takes time quadratic in the depth."""


def phases_for(flat: Flat, seeds: Seeds, size: int, followers: dict[int, Follower]) -> Phases:
    """Plan the loops for the largest divisor of ``size`` that the equations allow."""
    results = dict(seeds.results)
    while True:
        follower = followers.setdefault(size, Follower(size))
        try:
            phases = Phases(flat, replace(seeds, results=results), follower)
        except Narrower as narrower:
            size, results = narrower.size, dict(seeds.results)
            continue
        # A contraction that a loop wants in parts, as of noise or of another argument, is a seed.
        if phases.drawn_in.keys() <= results.keys():
            return phases
        results = phases.drawn_in | results


def _is_off_device(atom: Any) -> bool:
    return isinstance(atom.aval, compat.ShapedArray) and not compat.is_on_device(atom.aval)


class Phases:
    def __init__(self, flat: Flat, seeds: Seeds, follower: Follower) -> None:
        self.flat, self.size, self.follower, self._seeds = flat, follower.size, follower, seeds
        self.specs: dict[int, OpSpec] = {}
        """How each node in the region runs, by its position."""
        self.states: dict[Var, State] = {}
        """The state of each value that the region makes."""
        self.refusals: list[Coupled] = []
        self.stranded = 0.0
        """The work that stays outside because it depends on rows that were put back together."""
        self.drawn_in: dict[Var, Cut] = {}
        self.loops: list[Loop] = []
        self.outside: set[int] = set()
        self._hints = dict(seeds.inputs)
        """The cuts of values before the region."""
        self._phase: dict[Var, int] = {}
        self._after: dict[Var, int] = {}
        """How many loops must have ended before a value is whole outside them."""
        self._early: dict[Var, int] = {}
        """The first loop that can read each value whole. One that all parts share comes sooner."""
        self._joined: set[Var] = set()
        """The cut values that something outside reads."""
        self._returned = set(flat.results)
        self._spread()
        self.count = len(set(self._phase.values()))
        if self.count <= seeds.most_phases:
            self._gather()

    @property
    def covered(self) -> float:
        return sum(self.flat.work(self.flat.nodes[index]) for index in self.specs)

    @property
    def repeated(self) -> float:
        """The work that is done more than once."""
        runs = [*self.outside, *(index for loop in self.loops for index, _ in loop.needs.steps)]
        work = [self.flat.work(self.flat.nodes[index]) for index in runs]
        return sum(work) - sum(dict(zip(runs, work)).values()) if len(self.loops) > 1 else 0.0

    def feedback(self) -> Node | None:
        """The node that makes the first later phase wait."""
        var = next((var for var, phase in self._phase.items() if phase), None)
        node = None
        while var is not None:
            node = self.flat.nodes[self.flat.producer[var]]
            waits = (v for v in node.reads if self._early.get(v))
            var = min(waits, key=lambda v: isinstance(self.states.get(v), Cut), default=None)
            if var in self.states and not self._phase[var] and isinstance(self.states[var], Cut):
                break
        return node

    def _spread(self) -> None:
        after, early, tainted, last_effect = self._after, self._early, set[Var](), 0
        for index, node in enumerate(self.flat.nodes):
            refusals, outs = len(self.refusals), node.eqn.outvars
            spec = self._spec(index, node)
            if spec is not None:
                phase = self._first_loop(node, spec)
                self.specs[index] = spec
                for var, state in zip(outs, spec.results):
                    self.states[var], self._phase[var], after[var] = state, phase, phase + 1
                    early[var] = phase if state is None else phase + 1
                continue
            rows = [var for var in node.reads if isinstance(self.states.get(var), Cut)]
            self._joined.update(rows)
            if rows or len(self.refusals) > refusals or not tainted.isdisjoint(node.reads):
                tainted.update(outs)
                self.stranded += self.flat.work(node)
            outside = max([after.get(var, 0) for var in node.reads], default=0)
            inside = max([early.get(var, 0) for var in node.reads], default=0)
            if node.has_effects:
                outside = inside = last_effect = max(outside, last_effect)
            for var in outs if outside else ():
                after[var], early[var] = outside, inside

    def _first_loop(self, node: Node, spec: OpSpec) -> int:
        phase = 0
        for atom, state in zip(node.eqn.invars, spec.operands):
            if type(atom) is not compat.Literal:
                is_at_hand = state is not None and self.states.get(atom) == state
                phase = max(phase, self._phase[atom] if is_at_hand else self._early.get(atom, 0))
        return phase

    def _spec(self, index: int, node: Node) -> OpSpec | None:
        """How ``node`` runs on a part, or None if it stays outside the region."""
        if not self._seeds.may_join(index):
            return None
        rows = [var for var in node.reads if isinstance(self.states.get(var), Cut)]
        if rows:
            spec = self._forward(node, {var: self.states[var] for var in rows})
            # Rows that are joined anyway need no later loop. Nor may rows be made again to be
            # compared with their maximum, as its derivative does: they might round differently.
            is_exact = node.name == "eq" and jnp.issubdtype(rows[0].aval.dtype, jnp.inexact)
            if spec and (is_exact or self._joined.issuperset(rows)):
                is_later = self._first_loop(node, spec) > max(self._phase[var] for var in rows)
                return None if is_later else spec
            return spec
        for position, var in enumerate(node.eqn.outvars if node.flops else ()):
            if var in self._seeds.results:
                return self.follower.backward(node, position, self._seeds.results[var])
        if hints := {var: self._hints[var] for var in node.reads if var in self._hints}:
            spec = self._forward(node, hints)
            if spec is None or node.flops or not self.flat.feeds_flops[index]:
                return spec
            results = zip(node.eqn.outvars, spec.results)
            self._hints.update((var, state) for var, state in results if isinstance(state, Cut))
        elif self._saves_accumulator(node):
            return cuts.partial_spec(node.eqn, (SUM,) * len(node.reads))
        return None

    def _forward(self, node: Node, known: Mapping[Var, State]) -> OpSpec | None:
        atoms = node.eqn.invars
        given: States = tuple([None if type(a) is compat.Literal else known.get(a) for a in atoms])
        if node.name in cuts.MARKS and any(map(_is_off_device, (*atoms, *node.eqn.outvars))):
            return None  # a loop can neither rearrange an array on the host, nor carry one
        try:
            return self.follower.forward(node, given)
        except Coupled as coupled:
            self.refusals.append(coupled)
            return None

    def _saves_accumulator(self, node: Node) -> bool:
        """Whether ``node`` adds or passes on partial sums, so that they can share one carry."""
        reads, traits = node.reads, TRAITS[node.name]
        if not reads or self.states.get(reads[0]) != SUM or len(reads) != len(node.eqn.invars):
            return False
        return (traits.adds or traits.same_array or node.name == "reduce_sum") and all(
            self.states.get(var) == SUM
            and self._phase[var] == self._phase[reads[0]]
            and len(self.flat.readers[var]) == 1
            and var not in self._returned
            and elements(var) >= elements(node.eqn.outvars[0])
            and var.aval.dtype.itemsize <= node.eqn.outvars[0].aval.dtype.itemsize
            for var in reads
        )

    def _gather(self) -> None:
        """Walk back from the results to find what runs outside, and what each loop must give."""
        flat, exports = self.flat, dict[int, dict[Var, State]]()
        self.outside = {index for index, node in enumerate(flat.nodes) if node.has_effects}

        def need_whole(pending: list[Var]) -> None:
            while pending:
                var = pending.pop()
                if var in self.states:
                    exports.setdefault(self._phase[var], {})[var] = self.states[var]
                elif var in flat.producer and flat.producer[var] not in self.outside:
                    self.outside.add(flat.producer[var])
                    pending += flat.nodes[flat.producer[var]].reads

        need_whole([*flat.results, *(v for i in sorted(self.outside) for v in flat.nodes[i].reads)])
        own: dict[int, list[int]] = {}
        for index in self.specs:
            own.setdefault(self._phase[flat.nodes[index].eqn.outvars[0]], []).append(index)
        largest = max((nbytes(v) for v, s in self.states.items() if isinstance(s, Cut)), default=0)
        for phase in sorted(own, reverse=True):
            if phase in exports:
                reads = {var for index in own[phase] for var in flat.nodes[index].reads}
                earlier = [
                    var
                    for var in reads - self._joined
                    if isinstance(self.states.get(var), Cut) and self._phase[var] < phase
                ]
                keeps = sum(map(nbytes, earlier)) * _SMALL <= largest
                needs = Needs(flat, self._in_loop(phase, keeps))
                ordered = sorted(exports[phase], key=self._place)
                needs.add((var, self.states[var]) for var in ordered)
                need_whole([var for var, _ in needs.given])
                self.loops.insert(
                    0, Loop(own[phase][0], needs, {v: self.states[v] for v in ordered})
                )

    def _place(self, var: Var) -> tuple[int, int]:
        index = self.flat.producer[var]
        return index, self.flat.nodes[index].eqn.outvars.index(var)

    def _in_loop(self, phase: int, keeps: bool) -> Callable[[int, int, State], OpSpec | None]:
        """Make the ``how`` of one loop's ``Needs``. It ``keeps`` earlier rows, or remakes them."""

        def how(index: int, position: int, state: State) -> OpSpec | None:
            node = self.flat.nodes[index]
            var = node.eqn.outvars[position]
            is_ready = self._after.get(var, 0) <= phase
            if index in self.specs:
                own = self.states[var]
                # A maximum is made again along with the rows that it will be compared with.
                is_joined = var in self._joined and not TRAITS[node.name].selects
                is_kept = keeps or is_joined or isinstance(own, Partial)
                if is_ready and (is_kept or own not in (None, state)):
                    return None
                return self.specs[index]
            grows = elements(var) > max(map(elements, node.reads), default=0)
            if node.flops:
                may_draw = self._seeds.may_join(index) and self.states.keys().isdisjoint(node.reads)
            else:
                may_draw = grows or self._seeds.may_join(index)
            spec = self.follower.backward(node, position, state) if may_draw else None
            if spec is not None:
                if node.flops and isinstance(state, Cut):
                    self.drawn_in.setdefault(var, state)
                return spec
            is_fill = node.name == "broadcast_in_dim" and grows and not isinstance(state, Cut)
            return None if is_ready and not is_fill else cuts.whole_spec(node.eqn)

        return how
