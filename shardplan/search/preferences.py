"""Of the plans that are nearly as fast, find the one that an engineer would accept.

The fastest plan will spend any memory that the limit allows on the smallest gain, and it breaks
near-ties at random. So after it is found, the model is solved again with two more costs:

- Memory. Each doubling of the peak counts as 5% more step time.
- Unconventional shardings. The convention is a sharded batch, whole small arrays, and equal layers
  sharded alike. Each departure from it has a penalty of a small share of the step.

The cost of memory is not a sum of terms, so its slope is put on the memory row of the peak. An
answer is kept only if, once scheduled and simulated, it fits and costs less in all.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict

import numpy as np

from shardplan.cost.problem import Problem
from shardplan.rules.signature import OpSignature
from shardplan.search import thresholds
from shardplan.search.column_generation import ColumnGeneration
from shardplan.search.fitting import MEMORY_EXPONENT, Answer, free_memory, rank, within_budget
from shardplan.search.model import Model
from shardplan.search.rows import memory_row
from shardplan.sharding.axes import Tiling, count, flat
from shardplan.solver.local_search import Rank
from shardplan.solver.messages import minimise
from shardplan.solver.mrf import Labels
from shardplan.solver.table import CostTable, weighted_sum

_STEEPER = 2.0
"""Memory's cost is concave in the peak, so its slope alone would miss a gain that is far off."""
_MUCH_SMALLER = 1.5
_ROUNDS = 3
_PORT_PENALTY = 2e-4
"""The share of the step that an argument or a result must gain to be sharded unconventionally."""
_MINORITY_PENALTY = 1e-3
"""The share of the step that an argument must gain to be sharded unlike others of its type."""
_PADDING = 1e-3
"""The share of a scanned slice's possible tile padding that is charged as memory traffic."""


def preferred(problem: Problem, generation: ColumnGeneration, fastest: Answer) -> Answer:
    model, budget, peak = generation.model, generation.budget, fastest.breakdown.memory.peak
    if not thresholds.LEAST_PEAK_WITH_PREFERENCES <= peak <= budget:
        return fastest
    seconds = fastest.breakdown.cost.seconds
    penalty = penalties(model, fastest.labels, seconds)

    def penalised_rank(answer: Answer) -> Rank:
        excess, priced_seconds = rank(answer.breakdown, budget)
        return excess, priced_seconds * (1 + penalty.at(answer.labels) / seconds)

    memory, parts = fastest.breakdown.memory, [*generation.lagrangian(), (1.0, penalty)]
    rows = []
    if peak > free_memory(fastest.breakdown):
        rows.append(memory_row(model, memory, int(memory.timeline.argmax()), fastest.labels))
        parts.append((_STEEPER * MEMORY_EXPONENT * seconds / peak, rows[0]))
    generation.tick()
    labels = minimise(weighted_sum(parts).mrf(), fastest.labels).labels
    if labels == fastest.labels:
        return fastest
    plain = Answer(labels, problem.breakdown(model.decisions(labels)))
    if penalised_rank(plain) < penalised_rank(fastest):
        return plain
    smaller = plain.breakdown.memory.peak
    if not rows or smaller * _MUCH_SMALLER > peak:
        return fastest
    # One MRF cannot balance compute against communication. Column generation can, under a
    # budget halfway between the two peaks.
    tighter = generation.under(math.sqrt(smaller * peak), rows)
    return min(fastest, within_budget(problem, tighter, _ROUNDS), key=penalised_rank)


def penalties(model: Model, labels: Labels, seconds: float) -> CostTable:
    """Returns the seconds charged for unconventional shardings, in a step of ``seconds``."""
    parts = (
        (seconds, _port_penalties(model)),
        (seconds, _minority_penalties(model, labels)),
        (1, _padding_penalties(model)),
    )
    return weighted_sum(parts)


def _port_penalties(model: Model) -> CostTable:
    """A small array is best whole. A large one is best sharded, and along its first dimension."""
    graph, table = model.variables.graph, CostTable(model.starts)
    state = {graph.inputs[index] for index, _ in graph.carried}
    by_variable = {}
    for port in graph.outputs + graph.inputs:
        node, tilings = model.port_tilings(port)
        shards = np.array([count(flat(tiling)) for tiling in tilings])
        if model.is_small(port):
            by_variable[node] = 1.0 * (shards > 1)
        else:
            leading = shards if port in state else np.array([count(at[0]) for at in tilings])
            by_variable[node] = 1 - np.log(shards * leading) / (2 * np.log(count(graph.mesh)) or 1)
    for node, penalty in by_variable.items():
        table.add_unary(node, _PORT_PENALTY * penalty)
    return table


def _minority_penalties(model: Model, labels: Labels) -> CostTable:
    """Arguments of one type, as the weights of equal layers are, are best as most of them are."""
    table = CostTable(model.starts)
    kinds: dict[OpSignature, list[tuple[int, list[Tiling]]]] = defaultdict(list)
    for port in model.variables.graph.inputs:
        kinds[port.signature].append(model.port_tilings(port))
    for members in kinds.values():
        votes = Counter(tilings[labels[node]] for node, tilings in members)
        usual = {tiling for tiling, n in votes.items() if n > 2}
        for node, tilings in dict(members).items() if usual else ():
            table.add_unary(
                node, _MINORITY_PENALTY * np.array([tiling not in usual for tiling in tilings])
            )
    return table


def _padding_penalties(model: Model) -> CostTable:
    """A loop may copy what it slices into a layout whose tiles lie along a short dimension."""
    table, compiler = CostTable(model.starts), model.cost_model.compiler
    for op, (node, strategies) in model.variables.of_op.items():
        if op.signature.params.get("role") == "slice":
            tensor, trips = op.signature.results[0], model.variables.graph.block[op.outs[0]].trips
            sizes = [
                compiler.worst_padding(tensor, each.results[0]) for each in strategies.distinct
            ]
            seconds = trips * np.array(sizes) / model.cost_model.hardware.memory_bandwidth
            table.add_unary(model.classes[node], _PADDING * seconds[strategies.index])
    return table
