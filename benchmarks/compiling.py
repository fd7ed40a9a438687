"""Compile full-size workloads for simulated CPU devices, and remember the results."""

from __future__ import annotations

import argparse
import hashlib
import json
import math
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
from jax.sharding import AxisType, Mesh

from shardplan.cost.compilers import CPU
from shardplan.hlo import dump
from tests.support import workloads
from tests.support.workloads import Expert, MeshShape, Workload

OPTIONS = {
    **CPU.options,  # so that the experts get the same memory-minded order as our plans
    "xla_backend_optimization_level": 0,  # the machine code is never run
    "xla_llvm_disable_expensive_passes": True,
}
CACHE = Path(
    os.environ.get("SHARDPLAN_BENCH_CACHE", Path(tempfile.gettempdir(), "shardplan-bench"))
)


class Program(NamedTuple):
    hlo: str
    """Just after partitioning."""
    peak_memory: int


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=workloads.NAMES, default=workloads.NAMES)
    return parser


def auto_mesh(shape: MeshShape) -> Mesh:
    return jax.make_mesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape))


def compile_program(lowered: jax.stages.Lowered) -> Program:
    """The result is kept on disk, under a hash of the lowered program and of JAX's version."""
    key = hashlib.sha256(f"{jax.__version__}{OPTIONS}{lowered.as_text()}".encode()).hexdigest()
    path = CACHE / f"{key[:24]}.json"
    if not path.exists():
        compiled, text = dump.partitioned_hlo(lowered, OPTIONS)
        CACHE.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([text, dump.peak_memory(compiled)]))
    return Program(*json.loads(path.read_text()))


def argument_bytes(work: Workload, expert: Expert) -> int:
    """On one device. An expert whose arguments alone do not fit is not worth compiling."""
    specs = jax.tree.leaves(jax.tree.broadcast(expert.in_specs, work.args))
    return sum(
        arg.size
        * arg.dtype.itemsize
        // math.prod(expert.mesh[axis] for axis in jax.tree.leaves(tuple(spec)))
        for spec, arg in zip(specs, jax.tree.leaves(work.args))
    )


def compile_expert(work: Workload, expert: Expert) -> Program:
    """Under plain ``jax.jit``."""
    mesh = auto_mesh(expert.mesh)
    with jax.set_mesh(mesh):
        return compile_program(expert.jit(mesh, work.donate_argnums).lower(*work.args))
