"""Find the regions worth chunking: large values between one contraction and the next.

A contraction whose result is much larger than an operand, as logits and attention scores are,
is a seed. Its region is all that touches the values of that size which are joined to it, and the
small statistics between them, such as a softmax's sums. Seeds of one line and one shape go
together: those of unrolled layers, and that of a forward pass with its recomputed copy.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence

from shardplan.compat import Jaxpr, Var
from shardplan.rewrite.parts.cuts import Cut, cut_spec
from shardplan.rewrite.parts.flat import Flat, Node, elements, nbytes
from shardplan.rewrite.parts.phases import MOST_FLOPS, MOST_PHASES, Phases, Seeds, phases_for
from shardplan.rewrite.parts.splits import CHUNK, Analysis, Candidate, Split, analysis_of
from shardplan.rules import TRAITS

_MOST_REGIONS = 6
_LEAST = 256
"""A region that is so many times smaller than the largest is not looked at."""

Group = dict[int, list[int]]
"""The positions of the seed nodes, by the position of their scope."""


def chunk_candidates(jaxpr: Jaxpr) -> list[Candidate]:
    """List the regions that can be chunked, largest first, once for each dimension to cut."""
    analysis = analysis_of(jaxpr)
    if CHUNK not in analysis.found:
        analysis.found[CHUNK] = list(_candidates(analysis))
    return list(analysis.found[CHUNK])


def _candidates(analysis: Analysis) -> Iterator[Candidate]:
    regions: list[list[Candidate]] = []
    taken: set[Var] = set()
    for group in _groups(analysis):
        scope, (index, *_) = next(iter(group.items()))
        (var,) = analysis.scopes[scope].flat.nodes[index].eqn.outvars
        if regions and (
            len(regions) == _MOST_REGIONS or nbytes(var) * _LEAST < regions[0][0].bytes
        ):
            break
        if var in taken:
            continue
        dims = [dim for dim, size in enumerate(var.aval.shape) if size > 1]
        found = [_candidate(analysis, Split(CHUNK, 1, scope, ((index, dim),))) for dim in dims]
        if good := [candidate for candidate in found if candidate is not None]:
            regions.append(sorted(good, key=lambda each: (round(each.extra_flops, 2), -each.size)))
            for number, seeds in group.items():
                taken |= _large_values(analysis.scopes[number].flat, seeds)
    for region in sorted(regions, key=lambda region: -region[0].bytes):
        yield from region


def _candidate(analysis: Analysis, seed: Split) -> Candidate | None:
    plans = chunk_plans(analysis, seed)
    size = math.gcd(*(phases.size for phases in plans.values()))
    runs = {scope.flat: scope.runs for scope in analysis.scopes}
    repeated = sum(phases.repeated * runs[flat] for flat, phases in plans.items())
    extra_flops = 1 + repeated / max(1, analysis.flat.flops)
    if size < 2 or extra_flops > MOST_FLOPS:
        return None
    scope, ((index, dim),) = analysis.scopes[seed.scope], seed.seeds
    node = scope.flat.nodes[index]
    cut = (v for phases in plans.values() for v, s in phases.states.items() if isinstance(s, Cut))
    label = f"{node.eqn.outvars[0].aval.str_short(True)} along dimension {dim}"
    return Candidate(seed, scope.source(node), label, size, max(map(nbytes, cut)), extra_flops)


def chunk_plans(analysis: Analysis, seed: Split) -> dict[Flat, Phases]:
    """The loops of each scope in which the region need never be whole."""
    if seed not in analysis.plans:
        ((index, dim),) = seed.seeds
        group = next((g for g in _groups(analysis) if index in g.get(seed.scope, ())), {})
        flats = {analysis.scopes[scope].flat: seeds for scope, seeds in group.items()}
        plans = {flat: _phases(analysis, flat, seeds, dim) for flat, seeds in flats.items()}
        analysis.plans[seed] = {flat: plan for flat, plan in plans.items() if plan is not None}
    return analysis.plans[seed]


def _phases(analysis: Analysis, flat: Flat, seeds: Sequence[int], dim: int) -> Phases | None:
    large = _large_values(flat, seeds)
    seed = flat.nodes[seeds[0]].eqn
    wide, spec = elements(seed.outvars[0]), cut_spec(seed, len(seed.invars), Cut(dim))
    if spec is None or any(
        s and 2 * elements(x) > wide for x, s in zip(seed.invars, spec.operands)
    ):
        return None  # along this dimension it is no larger than what it is made of
    if not large.isdisjoint(flat.results):
        return None
    narrow = min(map(elements, seed.invars[:2]))
    members = {flat.producer.get(var) for var in large}
    members.update(index for var in large for index in flat.readers.get(var, ()))

    def may_join(index: int) -> bool:
        node = flat.nodes[index]
        return index in members or (
            not node.flops and all(elements(var) < narrow for var in node.eqn.outvars)
        )

    results = {flat.nodes[index].eqn.outvars[0]: Cut(dim) for index in seeds}
    size = next(iter(results)).aval.shape[dim]
    start = Seeds({}, results, may_join, MOST_PHASES * len(seeds))
    phases = phases_for(flat, start, size, analysis.followers)
    is_whole = any(not large.isdisjoint(loop.exports) for loop in phases.loops)
    if is_whole or not results.keys() <= phases.states.keys():
        return None
    if any(isinstance(s, Cut) and elements(var) >= 2 * wide for var, s in phases.states.items()):
        return None  # it has run into a larger region
    return phases if phases.loops else None


def _large_values(flat: Flat, seeds: Sequence[int]) -> set[Var]:
    """The seeds' results, and those about as large that no contraction separates from them."""
    pending = [flat.nodes[index].eqn.outvars[0] for index in seeds]
    large, least = set(pending), elements(pending[0]) // 2 + 1
    while pending:
        var = pending.pop()
        for index in (flat.producer.get(var), *flat.readers.get(var, ())):
            if index is not None and not flat.nodes[index].flops:
                touched = (*flat.nodes[index].reads, *flat.nodes[index].eqn.outvars)
                new = {other for other in touched if elements(other) >= least} - large
                large |= new
                pending += new
    return large


def _groups(analysis: Analysis) -> list[Group]:
    """Group the seeds that have the same line and shapes, with the largest results first."""
    if "groups" not in analysis.found:
        groups: dict[Hashable, Group] = {}
        sizes: dict[Hashable, int] = {}
        for number, scope in enumerate(analysis.scopes):
            for index, node in enumerate(scope.flat.nodes):
                if _is_seed(node):
                    avals = [atom.aval for atom in (*node.eqn.invars, *node.eqn.outvars)]
                    numbers = str(node.eqn.params.get("dimension_numbers"))
                    key = scope.source(node), numbers, *((a.shape, a.dtype) for a in avals)
                    groups.setdefault(key, {}).setdefault(number, []).append(index)
                    sizes[key] = elements(node.eqn.outvars[0])
        analysis.found["groups"] = [groups[key] for key in sorted(groups, key=lambda k: -sizes[k])]
    return analysis.found["groups"]


def _is_seed(node: Node) -> bool:
    eqn = node.eqn
    if not TRAITS[node.name].contraction or len(eqn.outvars) != 1:
        return False
    return elements(eqn.outvars[0]) >= 2 * min(map(elements, eqn.invars[:2])) > 0
