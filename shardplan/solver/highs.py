"""Solve an integer program with HiGHS, and keep its debugging lines out of the user's output.

The HiGHS in SciPy 1.17 and 1.18 calls ``printf`` whenever it repairs a solution, and no option
stops it. So while it runs, the C library's ``stdout`` is a stream in memory. File descriptor 1 is
left alone, so Python and child processes write as usual. What other C code prints meanwhile is
passed on when the solver returns.
"""

from __future__ import annotations

import contextlib
import ctypes
import platform
import re
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

_DEBUGGING = re.compile(rb"HighsMipSolverData::.*\n")
_STDOUT = {"glibc": "stdout", "darwin": "__stdoutp"}.get(platform.libc_ver()[0] or sys.platform)
"""The name of the C library's variable. In musl and on Windows it cannot be written."""


def solve(
    costs: np.ndarray,
    is_integer: np.ndarray,
    bounds: Bounds,
    constraints: Sequence[LinearConstraint],
    branch_nodes: int,
) -> np.ndarray | None:
    """The cheapest solution that HiGHS finds in so many ``branch_nodes``, or None."""
    options = {"node_limit": branch_nodes, "mip_rel_gap": 1e-3, "presolve": False}
    with _filter.applied() if _filter else contextlib.nullcontext():
        return milp(
            costs, integrality=is_integer, bounds=bounds, constraints=constraints, options=options
        ).x


class _StdoutFilter:
    """Its stream is never closed, since another thread may be about to write to it."""

    def __init__(self, variable: str) -> None:
        self._libc, self._lock = ctypes.CDLL(None), threading.Lock()
        self._stdout = ctypes.c_void_p.in_dll(self._libc, variable)
        self._text, self._length = ctypes.c_void_p(), ctypes.c_size_t()
        self._libc.open_memstream.restype = ctypes.c_void_p
        self._stream = ctypes.c_void_p(
            self._libc.open_memstream(ctypes.byref(self._text), ctypes.byref(self._length))
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            original = ctypes.c_void_p(self._stdout.value)
            try:
                self._stdout.value = self._stream.value
                yield
            finally:
                self._stdout.value = original.value
                if text := _DEBUGGING.sub(b"", self._drained()):
                    self._libc.fwrite(
                        text, ctypes.c_size_t(1), ctypes.c_size_t(len(text)), original
                    )
                    self._libc.fflush(original)

    def _drained(self) -> bytes:
        self._libc.flockfile(self._stream)
        try:
            self._libc.fflush(self._stream)
            text = ctypes.string_at(self._text, self._length.value)
            self._libc.rewind(self._stream)
            return text
        finally:
            self._libc.funlockfile(self._stream)


_filter = _StdoutFilter(_STDOUT) if _STDOUT else None
