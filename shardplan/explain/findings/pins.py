"""Waste that comes from what the user asked for. Each remedy is tried in a plan of its own."""

from __future__ import annotations

from collections.abc import Iterator

from shardplan.explain.costs import is_blocked_gather
from shardplan.explain.findings.analysis import Saving, StepTraffic, WasteAnalysis, as_spec
from shardplan.graph.ir import Graph, Op
from shardplan.graph.naming import is_users_constraint, maker_of
from shardplan.record.schema import Finding
from shardplan.report.folding import grouped, without_numbers
from shardplan.report.text import plural
from shardplan.rules.signature import INPUT
from shardplan.schedule.hops import SLICE
from shardplan.schedule.routes import route
from shardplan.sharding.axes import flat
from shardplan.sharding.traffic import ALL_GATHER, Transfer

_MOST_SUSPECTS = 5

Suspect = tuple[list[Op], list[StepTraffic]]
"""Pinned operations, and the collectives that their pins may cause."""


def _worth_a_trial(analysis: WasteAnalysis, suspects: list[Suspect]) -> list[Suspect]:
    """Pick the few suspects whose collectives take the most time."""
    priced = [(analysis.ceiling(suspect[1]).seconds, suspect) for suspect in suspects]
    priced.sort(key=lambda pair: -pair[0])
    return [suspect for seconds, suspect in priced[:_MOST_SUSPECTS] if analysis.matters(seconds)]


def _free_gain(analysis: WasteAnalysis, pinned: list[Op]) -> Saving | None:
    """What dropping these pins saves, unless that spends memory which they were there to save."""
    saving = analysis.trial(dict.fromkeys(pinned))
    gains = saving and analysis.matters(saving.seconds) and not analysis.matters(0, -saving.memory)
    return saving if gains else None


def constraints(analysis: WasteAnalysis) -> Iterator[Finding]:
    graph = analysis.graph
    # A helper's one line may hold all of a model's constraints, so the signature tells them apart.
    open_ops = (op for op in graph.ops if is_users_constraint(op) and op not in analysis.explained)
    written = grouped(open_ops, lambda o: (analysis.source(o), o.signature))
    touching: dict[int, list[StepTraffic]] = {}
    for move in analysis.moves(lambda _: written):
        for value in (*(buffer.value for buffer in move.step.ins), *move.step.op.outs):
            touching.setdefault(value, []).append(move)

    def nearby(ops: list[Op]) -> list[StepTraffic]:
        values = [graph.root[value] for op in ops for value in op.ins + op.outs]
        return list(dict.fromkeys(move for value in values for move in touching.get(value, ())))

    for ops, moves in _worth_a_trial(analysis, [(ops, nearby(ops)) for ops in written.values()]):
        if saving := _free_gain(analysis, ops):
            op, makers = ops[0], [maker_of(graph, each.ins[0]) for each in ops]
            analysis.blame(moves)
            analysis.explained.update(ops, filter(None, makers))
            yield analysis.finding(
                "constraint",
                op,
                f"The constraint {as_spec(analysis.tilings[op.outs[0]])} on "
                f"{analysis.label(op.ins[0])} only adds traffic.",
                "Remove it, or write P.UNCONSTRAINED for the dimensions that it is not about.",
                saving,
            )


def reversed_dimensions(analysis: WasteAnalysis) -> Iterator[Finding]:
    moves = analysis.moves(lambda move: is_blocked_gather(analysis.solution, move.step))
    saving = analysis.trial({}, unblock=True) if moves and analysis.is_propagated else None
    if saving is not None:
        step = max(moves, key=lambda move: move.seconds).step
        analysis.blame(moves)
        yield analysis.finding(
            "reversed",
            step.op,
            f"{analysis.label(step.ins[0].value)} is gathered, because nothing propagates "
            "along a reversed dimension.",
            'Pass reversed_dims="permute", or pin both sides alike.',
            saving,
        )


def drifting_state(analysis: WasteAnalysis) -> Iterator[Finding]:
    """Report state that comes back in another sharding, and so is moved before every call."""
    graph, tilings = analysis.graph, analysis.tilings
    pairs = [(graph.inputs[i], graph.outputs[o]) for i, o in analysis.program.state]
    pairs = [(a, b) for a, b in pairs if tilings[a.outs[0]] != tilings[b.outs[0]]]
    computed = _computed_from_inputs(graph) if pairs else set()
    pairs = [(a, b) for a, b in pairs if b.outs[0] in computed]
    if not pairs:
        return
    between_calls = sum(_seconds_to_move(analysis, after, before) for before, after in pairs)
    if not analysis.matters(between_calls):
        return
    before, after = max(pairs, key=lambda pair: pair[0].signature.results[0].nbytes)
    given, returned = (as_spec(tilings[port.outs[0]]) for port in (before, after))
    remedies = {
        f"Pin it as {returned} in in_shardings.": 1,
        f"Pin it as {given} in out_shardings, or donate it, which keeps its sharding.": 0,
    }
    tried = {}
    for remedy, side in remedies.items():
        within = analysis.trial({op: tilings[pair[side].outs[0]] for pair in pairs for op in pair})
        if within and analysis.matters(within.seconds + between_calls):
            tried[remedy] = within._replace(seconds=within.seconds + between_calls)
    tried = tried or {"Return it as it came in.": Saving(between_calls, 0, replanned=False)}
    remedy = max(tried, key=tried.__getitem__)
    others = f" So do {plural(len(pairs) - 1, 'other array')}." if len(pairs) > 1 else ""
    analysis.explained.update(op for pair in pairs for op in pair)
    yield analysis.finding(
        "drift",
        after,
        f"{analysis.paths[before]} goes in as {given} and comes back as {returned}, so it is moved "
        f"again before the next call.{others}",
        remedy,
        tried[remedy],
    )


def _seconds_to_move(analysis: WasteAnalysis, source: Op, target: Op) -> float:
    tensor, model = source.signature.results[0], analysis.solution.problem.cost_model
    hops = route(
        tensor.shape, analysis.tiling(source.outs[0]), analysis.tiling(target.outs[0]), False
    )
    transfers = [
        Transfer(h.kind, h.axes, h.sent * tensor.itemsize, tensor.dtype)
        for h in hops
        if h.kind != SLICE
    ]
    return sum(model.network.seconds(model.compiler.as_sent(each)) for each in transfers)


def _computed_from_inputs(graph: Graph) -> set[int]:
    computed: set[int] = set()
    for op in graph.walk():
        if op.signature.name == INPUT or any(graph.root[value] in computed for value in op.ins):
            computed.update(op.outs)
    return computed


def conflicts(analysis: WasteAnalysis) -> Iterator[Finding]:
    """Report arguments that are pinned to one sharding, and then have to be moved to another."""
    if not analysis.is_propagated:
        return
    carriers = _carriers(analysis)

    def is_avoidable(move: StepTraffic) -> bool:
        step = move.step
        if step.hop is None or step.ins[0].partial or step.ins[0].value not in carriers:
            return False
        # Gathering a weight where it is used is the price of storing it sharded.
        return step.hop.kind != ALL_GATHER

    def culprit(move: StepTraffic) -> str:
        return without_numbers(f"{analysis.paths[carriers[move.step.ins[0].value]]} ")

    groups = grouped(analysis.moves(is_avoidable), culprit).values()
    suspects = [([carriers[move.step.ins[0].value] for move in moves], moves) for moves in groups]
    for ports, moves in _worth_a_trial(analysis, suspects):
        if saving := _free_gain(analysis, ports):
            step = max(moves, key=lambda move: move.seconds).step
            assert step.ends is not None
            analysis.blame(moves)
            yield analysis.finding(
                "conflict",
                step.op,
                f"{analysis.label(step.ins[0].value)} is moved to {as_spec(step.ends[1])} "
                f"here, because {analysis.names(ports)} comes in as "
                f"{as_spec(analysis.tilings[ports[0].outs[0]])}.",
                "If the caller can, leave that argument to the planner (None in in_shardings).",
                saving,
            )


def _carriers(analysis: WasteAnalysis) -> dict[int, Op]:
    """Map each value that still has the axes of a pinned argument behind it to that argument."""
    graph, found = analysis.graph, {}
    for op in graph.walk():
        if op.signature.name == INPUT and op.signature.pin is not None:
            found[op.outs[0]] = op
        elif op.signature.pin is None:
            sources = [v for value in op.ins if (v := graph.root[value]) in found]
            for value in op.outs:
                axes = flat(analysis.tilings[value])
                same = (found[v] for v in sources if axes and flat(analysis.tilings[v]) == axes)
                if port := next(same, None):
                    found[value] = port
    return found
