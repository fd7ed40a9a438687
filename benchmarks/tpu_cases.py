"""The bfloat16 programs that are put before the TPU compiler, and a cache of what it makes."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

import shardplan as sp
from benchmarks.compiling import CACHE, Program, argument_bytes
from shardplan.hlo import dump
from shardplan.verify.compare import is_out_of_memory
from tests.support import workloads
from tests.support.workloads import LLAMA_70B, Expert, Workload, meshes
from tests.support.workloads.prefill import Prefill

_load = partial(workloads.load, dtype="bfloat16")


def _prefill(**sizes: Any) -> Workload:
    model = replace(LLAMA_70B, dtype="bfloat16", **sizes)
    return Prefill(model).workload(meshes((8, 8), (16, 4)), 0)


TUNED: dict[str, Callable[[], Workload]] = {
    **{name: partial(_load, name) for name in workloads.NAMES},
    "prefill": partial(_prefill, batch=16, seq=2048),
    "decode_16": partial(_load, "decode", layers=16),
}
"""The cost model was corrected on these."""
HELD_OUT: dict[str, Callable[[], Workload]] = {
    "decode_wide": partial(
        _load, "decode", layers=32, width=4096, hidden=14336, heads=32, batch=256, seq=2048
    ),
    "prefill_long": partial(
        _prefill, layers=40, width=5120, hidden=13824, heads=40, batch=8, seq=4096
    ),
    "llama_3b": partial(
        _load, "llama_8b", layers=28, width=3072, hidden=8192, heads=24, batch=128, seq=1024
    ),
}


class Case(NamedTuple):
    name: str
    slice: str

    def workload(self) -> Workload:
        return (TUNED | HELD_OUT)[self.name]()


def compiled(lowered: jax.stages.Lowered, case: Case, options: Mapping[str, Any]) -> Program | None:
    """The final HLO and the peak, or None if the compiler runs out of memory. It is cached."""
    described = f"{jax.__version__}{case.slice}{sorted(options.items())}{lowered.as_text()}"
    path = CACHE / f"tpu-{hashlib.sha256(described.encode()).hexdigest()[:24]}.json"
    if not path.exists():
        try:
            executable = lowered.compile(compiler_options=dict(options))
            found = [executable.as_text(), dump.peak_memory(executable)]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            found = []
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    found = json.loads(path.read_text())
    return Program(*found) if found else None


def compiled_expert(
    case: Case, work: Workload, expert: Expert, options: Mapping[str, Any]
) -> Program | None:
    mesh = sp.tpu_mesh(case.slice, expert.mesh)
    with jax.set_mesh(mesh):
        return compiled(expert.jit(mesh, work.donate_argnums).lower(*work.args), case, options)


def ranked_experts(case: Case, work: Workload) -> list[Expert]:
    """Those whose arguments fit, by their predicted time. Those predicted not to fit come last."""

    def predicted(expert: Expert) -> tuple[float, float]:
        pins: dict[str, Any] = {"in_shardings": expert.in_specs, "out_shardings": expert.out_specs}
        step = sp.jit(
            expert.fn,
            mesh=expert.mesh,
            hardware=case.slice,
            donate_argnums=work.donate_argnums,
            **pins,
        )
        plan = step.plan(*work.args)
        if argument_bytes(work, expert) > plan.hardware.memory:
            return math.inf, math.inf
        return max(plan.cost.peak_memory, 1.1 * plan.hardware.memory), plan.cost.seconds

    ranks = {expert: predicted(expert) for expert in work.experts}
    return sorted((e for e in ranks if math.isfinite(ranks[e][0])), key=ranks.__getitem__)
