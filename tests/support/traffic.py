"""Count what a compiled program sends, also where XLA may abort on it."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context
from typing import IO, Any

import jax

from shardplan import hlo
from shardplan.hlo import dump
from tests.support.forced import QUICK_COMPILE


@contextlib.contextmanager
def _xla_log() -> Iterator[IO[bytes]]:
    """What XLA writes to the process's standard error."""
    with tempfile.TemporaryFile() as log:
        saved = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(saved, 2)
            os.close(saved)


def compile_and_count(lowered: jax.stages.Lowered) -> tuple[Any, float, bool]:
    """The executable, its wire bytes, and whether XLA rebuilt some array whole on the way."""
    with _xla_log() as log:
        compiled, text = dump.partitioned_hlo(lowered, QUICK_COMPILE)
        log.seek(0)
        warned = b"involuntary full rematerialization" in log.read().lower()
    return compiled, sum(c.wire_bytes * c.count for c in hlo.collectives(text)), warned


def use_devices(count: int) -> None:
    jax.config.update("jax_num_cpu_devices", count)


def baselines(measure: Callable[[int], float], seeds: Sequence[int]) -> Iterator[float | None]:
    """Each seed's figure, from a child process. None where XLA fails or aborts under jax.jit."""
    pending, setup = list(seeds), (use_devices, (jax.device_count(),))
    while pending:
        with ProcessPoolExecutor(1, get_context("spawn"), *setup) as child:
            try:
                while pending:
                    yield child.submit(measure, pending.pop(0)).result()
            except (BrokenProcessPool, jax.errors.JaxRuntimeError):
                yield None


def comparison(pairs: Sequence[tuple[float, float | None]]) -> tuple[bool, str]:
    """Whether our total is below the baseline's, where there is one, and a sentence about it."""
    both = [(ours, plain) for ours, plain in pairs if plain is not None]
    total, baseline = map(sum, zip(*both))
    lower, higher = (sum(sign * (a - b) > 1e-6 for a, b in both) for sign in (-1, 1))
    return total < baseline, (
        f"Wire bytes: {total:,.0f}, against {baseline:,.0f} under jax.jit; lower in {lower}, "
        f"higher in {higher}. jax.jit fails on {len(pairs) - len(both)}."
    )
