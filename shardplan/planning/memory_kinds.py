"""What the memory at the peak is for."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from shardplan.cost.memory import Allocation
from shardplan.graph.ir import Call, Graph, Op
from shardplan.jaxprs.backward import is_backward
from shardplan.planning.solution import Solution
from shardplan.record.schema import MemoryKinds
from shardplan.rules import TRAITS


def memory_by_kind(solution: Solution) -> MemoryKinds:
    totals: Counter[str] = Counter()
    for kind, allocation in kinds_at_peak(solution):
        totals[kind] += allocation.size
    return MemoryKinds(**totals)


def kinds_at_peak(solution: Solution) -> Iterator[tuple[str, Allocation]]:
    """Each allocation that is live then, with the name of a field of ``MemoryKinds``."""
    program, graph, memory = solution.program, solution.problem.graph, solution.breakdown.memory
    state = {graph.inputs[index].outs[0] for index, _ in (*program.state, *program.kept)}
    if not state:  # a function that returns gradients has a result of each weight's shape
        weights = {op.signature.results[0].shape for op in graph.outputs}
    else:
        weights = {graph.tensors[value].shape for value in state}
    if pipeline := solution.problem.rewrites.pipeline:  # it holds stacks of layers by stage
        stacks = [shape for shape in weights if shape and shape[0]]
        weights |= {(*pipeline.layers_of_stages(shape[0]).shape, *shape[1:]) for shape in stacks}
    backward = [each.start for each in memory.allocations if in_backward_pass(each.step.op)]
    backward.sort()
    activations = _activations(graph)
    for each in memory.live_at_peak():
        later = bisect.bisect_right(backward, each.start)
        meets_backward = later < len(backward) and backward[later] <= each.end
        is_weight_shaped = graph.tensors[each.buffer.value].shape in weights
        is_gathered = each.step.hop is not None and not each.step.reduces
        if each.is_argument:
            yield "state" if each.buffer.value in state else "inputs", each
        elif in_backward_pass(each.step.op):
            yield "gradients" if is_weight_shaped and not is_gathered else "temporaries", each
        elif is_weight_shaped and graph.root[each.buffer.value] not in activations:
            # It is an accumulator, or else a copy of a weight.
            yield "gradients" if meets_backward and each.step.bodies else "temporaries", each
        else:
            yield "activations" if meets_backward else "temporaries", each


def _activations(graph: Graph) -> set[int]:
    """What follows from a contraction and from no backward pass. It may have a weight's shape."""
    readers: dict[int, list[Op]] = defaultdict(list)
    for value, op, _ in graph.reads():
        if op.control is None:
            readers[value].append(op)

    def following(ops: Iterable[Op]) -> set[int]:
        pending = [value for op in ops for value in op.outs]
        found = set(pending)
        while pending:
            new = {value for op in readers[pending.pop()] for value in op.outs} - found
            found |= new
            pending += new
        return found

    contractions = (op for op in graph.ops if TRAITS[op.signature.name].contraction)
    return following(contractions) - following(filter(in_backward_pass, graph.ops))


def sites(op: Op) -> Iterator[Call]:
    """The calls and loops around an operation, innermost first."""
    call = op.call
    while call is not None:
        yield call
        call = call.parent


def in_backward_pass(op: Op) -> bool:
    eqns = (op.eqn, *(site.eqn for site in sites(op)))
    return any(eqn is not None and is_backward(eqn) for eqn in eqns)
