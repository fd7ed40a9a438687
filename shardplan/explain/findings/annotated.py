"""What the code's own constraints and Flax metadata cost, found by searching without them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from shardplan.explain.findings.analysis import Saving, WasteAnalysis
from shardplan.graph.ir import Graph, Op
from shardplan.graph.naming import is_users_constraint, origin_of
from shardplan.planning.solution import Solution
from shardplan.record.schema import Finding
from shardplan.report.folding import grouped
from shardplan.rules.signature import INPUT
from shardplan.schedule.ir import Schedule
from shardplan.sharding.axes import Tiling, count

_MOST_LINES = 4


def annotations_of(solution: Solution) -> dict[str, list[Op]]:
    """The pins that bound a search, by the name under which ``ignore`` would lift them."""
    graph, program = solution.problem.graph, solution.program
    ports = zip(graph.inputs + graph.outputs, program.inputs + program.outputs)
    written = {
        "constraints": list(filter(is_users_constraint, graph.ops)),
        "metadata": [op for op, port in ports if port.is_metadata and op.signature.pin],
    }
    return {kind: ops for kind, ops in written.items() if ops and solution.search is not None}


def costly_annotations(analysis: WasteAnalysis) -> Iterator[Finding]:
    solution, program = analysis.solution, analysis.program
    kinds = annotations_of(solution)
    if not kinds:
        return
    rewrites = solution.problem.rewrites
    rewrites = replace(rewrites, ignored=tuple(sorted({*rewrites.ignored, *kinds})))
    free = solution.search.again(program.problem_on(solution.mesh.shape, rewrites))
    ours, theirs = analysis.cost, free.breakdown.cost
    saving = Saving(ours.seconds - theirs.seconds, ours.peak_memory - theirs.peak_memory, True)
    if not free.fits or not analysis.matters(saving.seconds):
        return
    suspects = [op for ops in kinds.values() for op in ops]
    blamed = _by_weight(analysis, _overruled(analysis, suspects, free.breakdown.schedule))
    ignore = sorted({*program.options.ignore, *kinds})
    yield analysis.finding(
        "annotations",
        blamed[0],
        f"The code's own annotations take {saving.seconds / ours.seconds:.0%} of the step. A "
        f"search without them departs from {_listed(analysis, blamed)}.",
        f"Change those, or pass ignore={tuple(ignore)!r}.".replace("'", '"'),
        saving,
    )


def _overruled(analysis: WasteAnalysis, pinned: list[Op], free: Schedule) -> list[Op]:
    """The pins whose arrays ``free`` cuts into other pieces; all of them if there are none.

    The names of the axes are left out of it, since a search may swap two that are alike.
    """
    graph, locator = analysis.graph, analysis.program.locator

    def place(within: Graph, value: int) -> Hashable:
        """What tells a value in both graphs, of which only one has the constraints."""
        maker = origin_of(within, value)
        if maker is None:
            return None
        if maker.signature.name == INPUT:
            return maker.outs[0]
        shape = within.tensors[value].shape
        return maker.signature.name, shape, locator.line(maker), locator.scope(maker)

    def pieces(tiling: Tiling) -> tuple[int, ...]:
        return tuple(map(count, tiling))

    chosen: dict[Hashable, set[tuple[int, ...]]] = defaultdict(set)
    for op in free.graph.walk():
        for value in op.outs:
            chosen[place(free.graph, value)].add(pieces(free.decisions.tilings[value]))
    overruled = [
        op
        for op in pinned
        if chosen[place(graph, (op.ins or op.outs)[0])] != {pieces(analysis.tiling(op.outs[0]))}
    ]
    return overruled or pinned


def _by_weight(analysis: WasteAnalysis, pinned: list[Op]) -> list[Op]:
    """Sort pins by the traffic next to them, and then by the bytes that they leave on a device."""
    root = analysis.graph.root
    seconds: dict[int, float] = defaultdict(float)
    for move in analysis.moves(lambda _: True):
        for value in {*(buffer.value for buffer in move.step.ins), *move.step.op.outs}:
            seconds[value] += move.seconds

    def weight(ops: list[Op]) -> tuple[float, int]:
        values = {root[value] for op in ops for value in op.ins + op.outs}
        return sum(seconds[value] for value in values), sum(map(analysis.held, ops))

    places = grouped(pinned, lambda op: analysis.paths.get(op) or analysis.source(op)).values()
    return [op for ops in sorted(places, key=weight, reverse=True) for op in ops]


def _listed(analysis: WasteAnalysis, blamed: list[Op]) -> str:
    lines = [*dict.fromkeys(analysis.source(op) for op in blamed if op not in analysis.paths)]
    ports = [op for op in blamed if op in analysis.paths]
    parts = []
    if lines:
        more = f" and {len(lines) - _MOST_LINES} more" if len(lines) > _MOST_LINES else ""
        parts.append(f"the constraints at {', '.join(lines[:_MOST_LINES])}{more}")
    if ports:
        parts.append(f"the metadata of {analysis.names(ports)}")
    return ", and from ".join(parts)
