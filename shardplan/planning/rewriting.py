"""Search the rewrites together with the sharding, on one mesh.

Each variant of the program needs a sharding search of its own, so only a few can be tried:

1. The program as it is written. If it fits with room to spare, that is the answer.
2. *Lean* variants, which recompute all that they can: for more and more microbatches, each whole
   and with its largest values in chunks. A lean plan prices every value of a layer, and shows how
   much memory is left. From those ``ResidualChoice`` says what to keep, and what that would gain.
   This stops when more microbatches no longer promise a faster step. A variant is searched only if
   its *ideal peak*, with every array sharded over all devices, leaves the margin free.
3. If none keeps the margin, the same with residuals or the optimizer's state on the host, and then
   with the variants that could only fit without it.
4. The most promising variant is searched with its choice of residuals. The peak that comes out
   corrects the room, and the choice is made again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from shardplan.cost.problem import Problem
from shardplan.planning.program import Program
from shardplan.planning.variants import PLAIN, Variants
from shardplan.rewrite import Rewrites
from shardplan.rewrite.lanes import widest_lanes
from shardplan.search import driver
from shardplan.search.driver import WORTH_A_REWRITE, SearchResult
from shardplan.search.fitting import free_memory
from shardplan.search.residuals import ResidualChoice

Search = Callable[[Problem, float], SearchResult]
"""Finds the shardings for a problem under a memory limit."""

_KEEPS_MARGIN, _FITS, _OVERFLOWS, _OVERFLOWS_HOST = range(4)
_Rank = tuple[int, float]
"""One of those levels, and what orders plans within it. Less is better."""

_WORTH_MORE_PARTS = 0.01
_COMFORTABLE = 0.7
"""A variant whose ideal peak is within this share of the budget fits on most meshes."""
_CORRECTIONS = 3
_CLOSE_ENOUGH = 0.002
"""The share of the step that another choice of residuals must promise, to be searched."""


class _Lead(NamedTuple):
    """A lean variant's plan, and what keeping more would make of it."""

    lean: SearchResult
    choice: ResidualChoice | None
    seconds: float
    """Promised, with the best residuals that fit."""
    ideal_seconds: float
    """The same with no limit on memory."""


class _Ideal(NamedTuple):
    """Bytes on a device, if every array could be sharded over all of them."""

    peak: float
    arguments: float


class _Offloads(NamedTuple):
    residuals: bool = False
    state: tuple[tuple[int, int], ...] = ()


class RewriteSearch:
    def __init__(
        self, program: Program, mesh: Mapping[str, int], limit: float, margin: float, search: Search
    ) -> None:
        self._program, self._search = program, search
        self._limit, self._budget = limit, limit * (1 - margin)
        self._devices = math.prod(mesh.values())
        self._variants = Variants(program, self._devices, self._budget)
        self._tried: dict[Rewrites, SearchResult] = {}
        self._problem = functools.lru_cache(1)(functools.partial(program.problem_on, mesh))
        self._ideals: dict[Rewrites, _Ideal] = {}

    def opening(self) -> Rewrites:
        """One variant that is likely to fit, by which to compare the shapes of a mesh."""
        if self._may_fit_as_written():
            return PLAIN
        ceiling = _COMFORTABLE * self._budget
        for lean in self._lean_variants(_Offloads(), ceiling):
            for variant in self._variants.chunkings(lean):
                if self._ideal_peak(variant) <= ceiling:
                    return variant
        return variant

    def searched(self, rewrites: Rewrites) -> SearchResult:
        if rewrites in self._tried:
            return self._tried[rewrites]
        found = self._search(self._problem(rewrites), self._limit)
        if rewrites == PLAIN and (lanes := widest_lanes(self._program.traced.jaxpr, self._devices)):
            in_lanes = self._problem(replace(PLAIN, lanes=tuple(lanes.items())))
            found = driver.unless_beaten(found, self._search(in_lanes, self._limit))
        self._tried[rewrites] = found
        return found

    def best(self, written: SearchResult | None = None) -> SearchResult:
        """``written`` is the plan of the program as it is written, if that has been searched."""
        if written is None and self._may_fit_as_written():
            written = self.searched(PLAIN)
        if written is not None:
            self._tried[PLAIN] = written
            if written.fits and not self._may_gain(written):
                return written
        found = self._rewritten(written)
        if written is not None and not self._beats(found, written):
            found = written
        costs = [(rewrites, each.breakdown.cost) for rewrites, each in self._tried.items()]
        return replace(found, variants=costs)

    def _beats(self, found: SearchResult, written: SearchResult) -> bool:
        enough = written.breakdown.cost.seconds * (1 - WORTH_A_REWRITE)
        gains = not written.fits or found.breakdown.cost.seconds <= enough
        return gains and self._rank(found) < self._rank(written)

    def _rank(self, found: SearchResult) -> _Rank:
        cost, host = found.breakdown.cost, self._program.hardware.host_memory or math.inf
        if found.problem.rewrites.offloads and cost.host_memory > host:
            return _OVERFLOWS_HOST, cost.host_memory
        if cost.peak_memory > self._limit:
            return _OVERFLOWS, cost.peak_memory
        if cost.peak_memory > self._budget:  # 1% of the limit is worth 1% of the step
            return _FITS, cost.seconds * (1 + (cost.peak_memory - self._budget) / self._limit)
        return _KEEPS_MARGIN, cost.seconds

    def _ideal(self, rewrites: Rewrites) -> _Ideal:
        """It is far quicker than a search."""
        if rewrites not in self._ideals:
            memory, devices = self._problem(rewrites).unsharded().memory, self._devices
            self._ideals[rewrites] = _Ideal(memory.peak / devices, memory.timeline[0] / devices)
        return self._ideals[rewrites]

    def _ideal_peak(self, rewrites: Rewrites) -> float:
        return self._ideal(rewrites).peak

    def _may_fit_as_written(self) -> bool:
        variants = self._variants
        if variants.demands_parts:
            return False
        saves_everything = variants.has_backward_pass and not variants.has_checkpoints
        return not saves_everything or self._ideal_peak(PLAIN) <= self._limit

    def _may_gain(self, written: SearchResult) -> bool:
        """Whether a step that fits could be faster by enough."""
        breakdown, worth = written.breakdown, WORTH_A_REWRITE * written.breakdown.cost.seconds
        bound = written.unlimited_bound
        is_squeezed = bound is not None and breakdown.cost.seconds - bound > worth
        if is_squeezed or self._variants.ignores_checkpoints:
            return True
        # A cheap value is quicker to recompute than to write to memory and read back.
        held = breakdown.memory.peak - breakdown.memory.timeline[0]
        traffic = 2 * held / self._program.hardware.memory_bandwidth
        is_heavy = held > free_memory(breakdown) and traffic > worth
        return is_heavy and not self._variants.has_checkpoints

    def _rewritten(self, written: SearchResult | None) -> SearchResult:
        state = self._variants.optimizer_state if self._program.may_offload else ()
        rounds = [[_Offloads()]]
        if self._program.may_offload:
            rounds.append([_Offloads(residuals=True), *([_Offloads(state=state)] if state else [])])
        if state:
            rounds.append([_Offloads(residuals=True, state=state)])
        leads: list[_Lead] = []
        for ceiling, ways in itertools.product((self._budget, self._limit), rounds):
            for offloads in ways:
                leads += self._leads(written, offloads, ceiling)
            if any(map(self._is_within_budget, leads)):
                break
        if all(self._promise(lead)[0] > _FITS for lead in leads):
            leanest = (self._smallest(offloads) for ways in rounds for offloads in ways)
            for variant in sorted(leanest, key=self._ideal_peak):
                leads.append(self._lead(self.searched(variant), None))
                if self._promise(leads[-1])[0] != _OVERFLOWS_HOST:
                    break
        return self._with_residuals(min(leads, key=self._promise))

    def _lean_variants(self, offloads: _Offloads, ceiling: float) -> Iterator[Rewrites]:
        """With more and more microbatches, but for the numbers that are clearly too few.

        The peak is about ``fixed + shrinking / parts``. At least the arguments are fixed, and two
        numbers of parts show how much more is.
        """
        splits = list(self._variants.microbatches())
        fewest, before = 1.0, None
        for split in splits:
            parts = split.parts if split else 1
            if parts < fewest and split is not splits[-1]:
                continue
            lean = self._variants.lean(split, offloads=offloads.residuals)
            yield (lean := replace(lean, offloaded_state=offloads.state))
            if self._ideal_peak(lean) > ceiling and split is not splits[-1]:
                peak, fixed = self._ideal(self._variants.chunked(lean))
                if before is not None:
                    fixed = max(fixed, (parts * peak - math.prod(before)) / (parts - before[0]))
                fewest = parts * (peak - fixed) / (ceiling - fixed) if fixed < ceiling else math.inf
                before = (parts, peak) if split else None  # one part needs no accumulators

    def _smallest(self, offloads: _Offloads) -> Rewrites:
        """More parts are not always smaller, since their accumulators take memory."""
        variants = self._lean_variants(offloads, self._limit)
        return min(map(self._variants.chunked, variants), key=self._ideal_peak)

    def _leads(
        self, written: SearchResult | None, offloads: _Offloads, ceiling: float
    ) -> Iterator[_Lead]:
        """Each is clearly better than those before it."""
        best: _Lead | None = None
        for lean in self._lean_variants(offloads, ceiling):
            before = best
            for lead in self._chunked_leads(lean, written, ceiling):
                if best is None or self._improves(lead, best):
                    yield (best := lead)
                if self._is_within_budget(best) and _is_no_slower(best, lead.ideal_seconds):
                    if lead is best:
                        return  # more room would not help
                    break  # nor would more chunks, which only make room
            if before is not None and best is before:
                return

    def _chunked_leads(
        self, lean: Rewrites, written: SearchResult | None, ceiling: float
    ) -> Iterator[_Lead]:
        """With more and more chunks. Prices are the unchunked variant's, whose values are known."""
        whole = previous = None
        for variant in self._variants.chunkings(lean):
            if variant == PLAIN and written is not None:
                found = written
            elif self._ideal_peak(variant) > ceiling:
                continue
            elif previous is None or self._is_worth_more_room(previous, variant):
                found = self.searched(variant)
            else:
                continue
            if not variant.chunks:
                whole = found
            elif whole is None and lean.residuals and self._rank(found)[0] == _KEEPS_MARGIN:
                whole = self._search(self._problem(lean), math.inf)
            yield (previous := self._lead(self._at_its_smallest(found), whole))

    def _is_worth_more_room(self, lead: _Lead, chunked: Rewrites) -> bool:
        """Whether ``chunked`` frees memory with which ``lead`` would fit, or be faster."""
        freed = self._ideal_peak(lead.lean.problem.rewrites) - self._ideal_peak(chunked)
        peak = lead.lean.breakdown.memory.peak - freed
        if not self._is_within_budget(lead):
            return peak <= (self._budget if lead.lean.fits else self._limit)
        if lead.choice is None:
            return freed > _WORTH_MORE_PARTS * self._budget
        return not _is_no_slower(lead, _promised(lead.lean, lead.choice, self._budget - peak))

    def _at_its_smallest(self, lean: SearchResult) -> SearchResult:
        """A large unrolled layer may hold more while it is recomputed than it would have saved."""
        rewrites = lean.problem.rewrites
        if self._rank(lean)[0] == _KEEPS_MARGIN or rewrites.chunks or not rewrites.residuals:
            return lean
        choice = self._choice(lean, lean)
        most = choice.total(choice.within(math.inf) or rewrites.residuals).bytes
        for room in (0.75 * most, 0.5 * most, most) if most <= self._budget else ():
            if self._rank(lean)[0] != _KEEPS_MARGIN and (residuals := choice.within(room)):
                richer = self.searched(replace(rewrites, residuals=residuals))
                lean = min(lean, richer, key=self._rank)
        return lean

    def _is_within_budget(self, lead: _Lead) -> bool:
        return self._rank(lead.lean)[0] == _KEEPS_MARGIN

    def _promise(self, lead: _Lead) -> _Rank:
        level, value = self._rank(lead.lean)
        return level, lead.seconds if level == _KEEPS_MARGIN else value

    def _improves(self, lead: _Lead, best: _Lead) -> bool:
        level, value = self._promise(best)
        return self._promise(lead) <= (level, value * (1 - _WORTH_MORE_PARTS))

    def _lead(self, lean: SearchResult, priced: SearchResult | None) -> _Lead:
        rewrites, cost = lean.problem.rewrites, lean.breakdown.cost
        squeeze = cost.seconds - min(cost.seconds, lean.unlimited_bound or math.inf)
        if priced is None or not rewrites.residuals or cost.peak_memory > self._budget:
            return _Lead(lean, None, cost.seconds, cost.seconds - squeeze)
        choice = self._choice(lean, priced)
        fitting = _promised(lean, choice, self._budget - cost.peak_memory)
        return _Lead(lean, choice, fitting, _promised(lean, choice, math.inf) - squeeze)

    def _choice(self, lean: SearchResult, priced: SearchResult) -> ResidualChoice:
        options = self._program.options
        host = (self._program.hardware.host_memory or math.inf) - _state_on_host(lean)
        return ResidualChoice(
            self._variants.layers(lean.problem.rewrites),
            priced.breakdown,
            recomputes=options.recompute,
            host=host if self._program.may_offload else 0,
        )

    def _with_residuals(self, lead: _Lead) -> SearchResult:
        best, choice, lean = lead.lean, lead.choice, lead.lean.problem.rewrites
        if choice is None:
            return best
        start, start_peak = choice.total(lean.residuals), best.breakdown.memory.peak
        # What is kept outside a loop counts with the compiler's slack, as a temporary.
        is_scanned = all(layer.trips > 1 for layer in self._variants.layers(lean))
        growth = 1.0 if is_scanned else self._program.compiler.slack
        room, too_much = start.bytes + (self._budget - start_peak) / growth, math.inf
        promised = start.seconds
        for _ in range(_CORRECTIONS):
            residuals = choice.within(min(room, too_much))
            worth = _CLOSE_ENOUGH * best.breakdown.cost.seconds
            if residuals is None or (total := choice.total(residuals)).seconds > promised - worth:
                break
            variant = replace(lean, residuals=residuals)
            found = self.searched(self._variants.chunked(variant, len(lean.chunks)))
            peak = found.breakdown.memory.peak
            if self._rank(found) < self._rank(best):
                best, promised = found, total.seconds
            else:  # it is over the budget, or fits only with a slower sharding
                too_much = start.bytes + 0.9 * (total.bytes - start.bytes)
            room = total.bytes + (self._budget - peak) / growth
        return best


def _promised(lean: SearchResult, choice: ResidualChoice, room: float) -> float:
    """The step's seconds if it used ``room`` more bytes for residuals."""
    residuals = lean.problem.rewrites.residuals
    start = choice.total(residuals)
    richer = choice.total(choice.within(start.bytes + room) or residuals)
    return lean.breakdown.cost.seconds + richer.seconds - start.seconds


def _is_no_slower(lead: _Lead, seconds: float) -> bool:
    return lead.seconds <= seconds * (1 + _WORTH_MORE_PARTS)


def _state_on_host(found: SearchResult) -> int:
    graph, tilings = found.problem.graph, found.breakdown.schedule.decisions.tilings
    inputs = (graph.inputs[source].outs[0] for source, _ in found.problem.rewrites.offloaded_state)
    return sum(graph.tensors[value].packed_bytes(tilings[value]) for value in inputs)
