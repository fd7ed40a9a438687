"""Searched bfloat16 training steps, compiled by the real TPU compiler with no TPU at hand.

It needs ``jax[tpu]``, and each case takes minutes to compile.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from typing import NamedTuple

import shardplan as sp
from shardplan.hlo import dump
from tests.support.workloads import GIB, LLAMA_8B, LLAMA_70B, Llama, meshes

TOLERANCE = 0.25


class Case(NamedTuple):
    model: Llama
    slice: str
    mesh: tuple[int, int]
    memory_limit: int


CASES = {
    "8b-v5p": Case(LLAMA_8B, "v5p:4x4x4", (16, 4), 8 * GIB),
    "8b-v5e": Case(replace(LLAMA_8B, batch=256), "v5e:16x16", (16, 16), 16 * GIB),
    "70b-v5p": Case(LLAMA_70B, "v5p:4x4x4", (16, 4), 96 * GIB),
}


def peaks(case: Case) -> tuple[int, int]:
    """Predicted and compiled."""
    (shape,) = meshes(case.mesh)
    mesh = sp.tpu_mesh(case.slice, shape)
    work = replace(case.model, dtype="bfloat16").workload((shape,), case.memory_limit)
    step = sp.jit(
        work.fn,
        mesh=mesh,
        search=True,
        memory_limit=case.memory_limit,
        donate_argnums=work.donate_argnums,
    )
    compiled = dump.peak_memory(step.lower(*work.args).compile())
    assert compiled is not None
    return step.plan(*work.args).cost.peak_memory, compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    failed = False
    for name in parser.parse_args().only:
        case = CASES[name]
        predicted, compiled = peaks(case)
        failed |= compiled > case.memory_limit or abs(compiled / predicted - 1) > TOLERANCE
        print(
            f"{name}: limit {case.memory_limit / GIB:.0f} GiB, "
            f"predicted {predicted / GIB:.2f} GiB, compiled {compiled / GIB:.2f} GiB, "
            f"which is {compiled / predicted:.3f} of the prediction",
            flush=True,
        )
    sys.exit(failed)


if __name__ == "__main__":
    main()
