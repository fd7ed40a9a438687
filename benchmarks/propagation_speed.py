"""Time propagation against Shardy's pipeline, on an unrolled Llama training step with remat.

python -m benchmarks.propagation_speed [--layers 126] [--repeats 3]

Our side is all of ``.plan()`` less the time that it spends tracing. Shardy's side is its pass
pipeline alone, on a module that is already lowered and parsed.
Times are the least CPU seconds of the repeats.
"""

from __future__ import annotations

import argparse
import dataclasses
import gc
import resource
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
from jax.sharding import AbstractMesh, AxisType

import shardplan as sp
from shardplan import compat
from shardplan.jaxprs import calls
from shardplan.program import traced
from tests.support import shardy_oracle
from tests.support.workloads import GIB, LLAMA_405B, meshes


class Step:
    """The traced step, with its state and its batch pinned for FSDP and tensor parallelism."""

    def __init__(self, layers: int) -> None:
        model = dataclasses.replace(LLAMA_405B, layers=layers, scanned=False, dtype="bfloat16")
        work = model.workload(meshes((64, 8)), 90 * GIB)
        expert = next(expert for expert in work.experts if expert.strategy == "fsdp x tensor")
        self.work, self.in_specs = work, expert.in_specs
        self.mesh, self.specs = expert.mesh, jax.tree.leaves(expert.in_specs)
        sizes, types = tuple(self.mesh.values()), (AxisType.Auto,) * len(self.mesh)
        with compat.ambient_mesh(AbstractMesh(sizes, tuple(self.mesh), types)):
            self.jaxpr = compat.without_dead_code(jax.make_jaxpr(work.fn)(*work.args))
        self.free = [None] * len(self.jaxpr.outvars)

    def plan_seconds(self) -> float:
        """Times ``.plan()``, and subtracts the call in which it traces the step."""
        trace, tracing = traced.trace, []

        def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            result = trace(*args, **kwargs)
            tracing.append(time.process_time() - start)
            return result

        step = sp.jit(self.work.fn, mesh=self.mesh, in_shardings=self.in_specs)
        gc.collect()  # the plan of the repeat before
        with mock.patch.object(traced, "trace", timed):
            return seconds(lambda: step.plan(*self.work.args)) - sum(tracing)

    def shardy_seconds(self) -> float:
        module = shardy_oracle.lower(self.jaxpr, self.mesh, self.specs, self.free)
        return seconds(lambda: shardy_oracle.run_pipeline(module))


def seconds(run: Callable[[], Any]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def equations(jaxpr: compat.Jaxpr) -> int:
    """Each call site counts its body again."""
    nested = (eqn for eqn in jaxpr.eqns if eqn.primitive.name in calls.WITH_BODIES)
    return len(jaxpr.eqns) + sum(equations(b) for eqn in nested for b in calls.bodies(eqn))


def peak_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=126)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    repeats, few = range(options.repeats), max(1, options.layers // 10)
    large, small = Step(options.layers), Step(few)
    ours = min(large.plan_seconds() for _ in repeats)
    memory = peak_gib()
    shardy = min(large.shardy_seconds() for _ in repeats)
    print(f"jax {jax.__version__}, {options.layers} layers, {equations(large.jaxpr):,} equations")
    print(f"shardplan {ours:.2f} s, Shardy {shardy:.2f} s: {ours / shardy:.2f} of its time")
    print(f"peak memory of the process, tracing included: {memory:.2f} GiB")
    tenfold = Step(10 * few)
    pairs = [(small.plan_seconds(), tenfold.plan_seconds()) for _ in repeats]
    short, long = map(min, zip(*pairs))
    print(f"{few} layers {short:.3f} s, {10 * few} layers {long:.3f} s: {long / short:.1f} times")


if __name__ == "__main__":
    main()
