"""Solve an integer program by branch and bound, with a limit on the work that is a count.

HiGHS solves the linear relaxations. Its own integer solver (highs.py) finds better solutions, but
its limit on nodes leaves out the cuts and heuristics before the first branch. On programs with
thousands of unknowns those can take ten seconds.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import OptimizeResult, linprog

TOLERANCE = 1e-6
"""An unknown that is this near to an integer counts as that integer."""
_GAP = 1e-3
"""A branch is dropped unless it could improve the best solution by this share of its cost."""
_SETUP_ITERATIONS = 100
"""Setting up a relaxation takes about as long as this many simplex iterations."""


class IntegerProgram(NamedTuple):
    """Minimise ``costs @ x`` over ``x >= 0``, where the first ``binaries`` unknowns are 0 or 1.

    The constraints are ``inequalities @ x <= limits`` and ``equalities @ x == totals``.
    """

    costs: np.ndarray
    binaries: int
    inequalities: sparse.sparray
    limits: np.ndarray
    equalities: sparse.sparray | None = None
    totals: np.ndarray | None = None

    def relaxed(self, iterations: int, bounds: np.ndarray | None = None) -> OptimizeResult:
        """Solves the linear relaxation. It fails if it needs more simplex iterations."""
        costs, _, *constraints = self
        options = {"maxiter": iterations, "presolve": False}
        return linprog(costs, *constraints, bounds, "highs-ds", options=options)


def branch_and_bound(
    program: IntegerProgram, iterations: int, cutoff: float = np.inf
) -> np.ndarray | None:
    """Returns the cheapest solution under ``cutoff`` that so many simplex iterations find, if any.

    Each dive sets the largest fractional binary to 1, or to 0 if that is infeasible, until the
    relaxation is integral. The next dive starts from the open branch with the lowest bound.
    """
    bounds = np.zeros((len(program.costs), 2))
    bounds[: program.binaries, 1], bounds[program.binaries :, 1] = 1, np.inf
    best, branches = None, [(-np.inf, bounds)]
    is_diving = True
    while branches and iterations > 0:
        lowest = min(range(len(branches)), key=lambda index: branches[index][0])
        bound, bounds = branches.pop(-1 if is_diving else lowest)
        is_diving = False
        if bound >= cutoff * (1 - _GAP):
            continue
        relaxed = program.relaxed(iterations, bounds)
        iterations -= _SETUP_ITERATIONS + relaxed.nit
        if not relaxed.success:
            is_diving = True
        elif relaxed.fun < cutoff * (1 - _GAP):
            values = relaxed.x[: program.binaries]
            fractions = np.where(values > 1 - TOLERANCE, 0, values)
            if fractions.max() < TOLERANCE:
                best, cutoff = relaxed.x, relaxed.fun
                continue
            for value in (0, 1):
                branch = bounds.copy()
                branch[fractions.argmax()] = value
                branches.append((relaxed.fun, branch))
            is_diving = True
    return best
