import ctypes
import os
import threading

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from shardplan.solver import highs

LIBC = ctypes.CDLL(None)


def test_only_the_solvers_own_lines_are_dropped(capfd, monkeypatch):
    def other_thread():
        os.write(1, b"to the descriptor\n")
        LIBC.puts(b"from C")

    def noisy(*args, **options):
        LIBC.puts(b"HighsMipSolverData::transformNewIntegerFeasibleSolution tmpSolver.run();")
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        return milp(*args, **options)

    monkeypatch.setattr(highs, "milp", noisy)
    for _ in range(2):
        at_least_one = LinearConstraint([[1, 1]], lb=1)
        found = highs.solve(np.array([2, 1]), np.ones(2), Bounds(0, 1), [at_least_one], 10)
        assert found.tolist() == [0, 1]
    LIBC.puts(b"afterwards")
    LIBC.fflush(None)
    assert capfd.readouterr().out == 2 * "to the descriptor\nfrom C\n" + "afterwards\n"
