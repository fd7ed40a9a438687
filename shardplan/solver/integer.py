"""Recombine the labels of known labellings under constraints, as an integer program.

Say each of two variables costs 5 and loads a row by 0.75 under label 0, or costs 8 and loads it by
0.25 under label 1. Of the labellings (0, 0) and (1, 1), the first overloads the row and the second
costs 16. One label from each fits exactly and costs 13.

The program has a binary x[u, i] for "u has label i". The product x[u, i] x[v, j] that a pairwise
cost needs is a continuous y[u, v, i, j], which makes every ``CostTable`` linear:

    minimise    t + EXCESS_PENALTY * e
    subject to  objective(x, y) <= t                 for each objective
                row(x, y) <= 1 + e, with e >= 0      for each row
                sum_i x[u, i] = 1                    for each variable
                sum_j y[u, v, i, j] = x[u, i]        for each pair, and likewise over i
"""

from __future__ import annotations

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint

from shardplan.solver import highs
from shardplan.solver.branching import TOLERANCE, IntegerProgram, branch_and_bound
from shardplan.solver.mrf import Labels, unrestricted
from shardplan.solver.table import CostTable

EXCESS_PENALTY = 1000.0
"""The cost of exceeding the rows by 1. Rows are soft, so that there is always a solution."""
_MAX_UNKNOWNS = 3000
"""A relaxation of this size takes under a tenth of a second."""
_ROOT_ITERATIONS, _BRANCH_ITERATIONS = 6000, 2000
"""Simplex iterations for the first relaxation, which needs about 1,000, and for all the others."""
_HIGHS_NODES = 60

_Pair = tuple[int, int]


def recombine(
    objectives: list[CostTable],
    rows: list[CostTable],
    known: list[Labels],
    cutoff: float,
    is_thorough: bool = False,
) -> Labels | None:
    """Minimise the largest of ``objectives``, with each of ``rows`` at most 1.

    ``known`` is best first. The result is None if nothing is found that costs under ``cutoff``.
    It branches only over the labels that the linear relaxation or the best of ``known`` uses. If it
    ``is_thorough``, HiGHS takes all the labels, for a bounded number of nodes.
    """
    pairs = list(dict.fromkeys(pair for costs in objectives + rows for pair in costs.pairwise))
    kept = _kept_labels(np.diff(objectives[0].starts), pairs, known)
    program, of_node = _program(objectives, rows, kept, pairs)
    relaxed = program.relaxed(_ROOT_ITERATIONS)
    if not relaxed.success or relaxed.fun >= cutoff:
        return None
    if is_thorough:
        solution = _solved_by_highs(program)
    else:
        kept = [
            np.union1d(subset[relaxed.x[x] > TOLERANCE], [label])
            for subset, x, label in zip(kept, of_node, known[0])
        ]
        program, of_node = _program(objectives, rows, kept, pairs)
        solution = branch_and_bound(program, _BRANCH_ITERATIONS, cutoff)
    if solution is None:
        return None
    return unrestricted([solution[x].argmax() for x in of_node], kept)


def _solved_by_highs(program: IntegerProgram) -> np.ndarray | None:
    width = len(program.costs)
    bounds = Bounds(0, np.r_[np.ones(width - 2), np.inf, np.inf])
    constraints = [
        LinearConstraint(program.equalities, program.totals, program.totals),
        LinearConstraint(program.inequalities, ub=program.limits),
    ]
    is_integer = np.arange(width) < program.binaries
    return highs.solve(program.costs, is_integer, bounds, constraints, _HIGHS_NODES)


def _program(
    objectives: list[CostTable], rows: list[CostTable], kept: list[np.ndarray], pairs: list[_Pair]
) -> tuple[IntegerProgram, list[np.ndarray]]:
    """Returns the program over the ``kept`` labels, and the positions of each variable's x."""
    tables = objectives + rows
    unknowns = _Unknowns(kept, pairs)
    inequalities = np.zeros((len(tables), unknowns.width + 2))  # the last two unknowns are t and e
    inequalities[: len(objectives), -2] = -1
    inequalities[len(objectives) :, -1] = -1
    upper = np.concatenate([np.zeros(len(objectives)), np.ones(len(rows))])
    unary = np.concatenate([start + subset for start, subset in zip(tables[0].starts, kept)])
    for line, costs in zip(inequalities, tables):
        line[: len(unary)] = costs.unary[unary]
        for (u, v), table in costs.pairwise.items():
            line[unknowns.of_pair[u, v]] += table[kept[u]][:, kept[v]].ravel()

    objective = np.r_[np.zeros(unknowns.width), 1, EXCESS_PENALTY]
    constraints = sparse.csr_array(inequalities), upper, *unknowns.equalities()
    return IntegerProgram(objective, len(unary), *constraints), unknowns.of_node


def _kept_labels(sizes: np.ndarray, pairs: list[_Pair], known: list[Labels]) -> list[np.ndarray]:
    """All labels if the program is then small enough, or else those of the best of ``known``."""
    kept = [np.arange(size) for size in sizes]
    for used in range(len(known), 0, -1):
        free = [len(subset) if len(subset) > 1 else 0 for subset in kept]
        if sum(free) + sum(free[u] * free[v] for u, v in pairs) <= _MAX_UNKNOWNS:
            break
        kept = [np.unique(labels) for labels in zip(*known[:used])]
    return kept


class _Unknowns:
    """Numbers the x of each variable, then the y of each pair, and ties them together."""

    def __init__(self, kept: list[np.ndarray], pairs: list[_Pair]) -> None:
        self.width = 0
        self.of_node = [self._new(len(subset)) for subset in kept]
        self.of_pair: dict[_Pair, np.ndarray] = {}
        self._pairs_with_y: list[_Pair] = []
        for u, v in pairs:
            if len(kept[u]) == 1:  # then y is the other variable's x
                self.of_pair[u, v] = self.of_node[v]
            elif len(kept[v]) == 1:
                self.of_pair[u, v] = self.of_node[u]
            else:
                self.of_pair[u, v] = self._new(len(kept[u]) * len(kept[v]))
                self._pairs_with_y.append((u, v))

    def _new(self, count: int) -> np.ndarray:
        self.width += count
        return np.arange(self.width - count, self.width)

    def equalities(self) -> tuple[sparse.sparray, np.ndarray]:
        """Each variable's x add up to 1, and each pair's y add up to the x at either end."""
        height = len(self.of_node)
        rows = [np.repeat(np.arange(height), [len(x) for x in self.of_node])]
        unknowns = [np.concatenate(self.of_node)]
        signs = [np.ones(len(unknowns[0]))]
        for u, v in self._pairs_with_y:
            y, ends = self.of_pair[u, v], (self.of_node[u], self.of_node[v])
            for x, label_in_y in zip(ends, np.indices([len(x) for x in ends])):
                rows += [height + label_in_y.ravel(), height + np.arange(len(x))]
                unknowns += [y, x]
                signs += [np.ones(len(y)), -np.ones(len(x))]
                height += len(x)
        entries = np.concatenate(signs), (np.concatenate(rows), np.concatenate(unknowns))
        matrix = sparse.csr_array(entries, shape=(height, self.width + 2))
        totals = np.zeros(height)
        totals[: len(self.of_node)] = 1
        return matrix, totals
