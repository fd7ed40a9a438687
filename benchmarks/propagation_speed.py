"""Time propagation against Shardy's pipeline, on an unrolled Llama training step with remat.

python -m benchmarks.propagation_speed [--layers 126] [--repeats 3]

Our side runs from the traced jaxpr to a sharding for every value, so it includes building the
graph. Shardy's side is its pass pipeline alone, on a module that is already lowered and parsed.
Times are the least CPU seconds of the repeats.
"""

from __future__ import annotations

import argparse
import dataclasses
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType

from shardplan import compat
from shardplan.cost.problem import collector_paused
from shardplan.graph.build import build_graph
from shardplan.graph.normalize import normalize
from shardplan.jaxprs import calls
from shardplan.propagate import propagate
from shardplan.rules.table import Rules
from shardplan.sharding.axes import Tiling, mesh_axes
from shardplan.trace.pins import to_pin
from tests.support import shardy_oracle
from tests.support.workloads import GIB, LLAMA_405B, meshes


class Step:
    """The traced step, with its state and its batch pinned for FSDP and tensor parallelism."""

    def __init__(self, layers: int) -> None:
        model = dataclasses.replace(LLAMA_405B, layers=layers, scanned=False, dtype="bfloat16")
        work = model.workload(meshes((64, 8)), 90 * GIB)
        expert = next(expert for expert in work.experts if expert.strategy == "fsdp x tensor")
        self.mesh, self.specs = expert.mesh, jax.tree.leaves(expert.in_specs)
        sizes, types = tuple(self.mesh.values()), (AxisType.Auto,) * len(self.mesh)
        with compat.ambient_mesh(AbstractMesh(sizes, tuple(self.mesh), types)):
            self.jaxpr = compat.without_dead_code(jax.make_jaxpr(work.fn)(*work.args))
        self.free = [None] * len(self.jaxpr.outvars)

    def propagate(self) -> list[Tiling]:
        jaxpr, mesh = self.jaxpr, self.mesh
        with collector_paused():
            pins = [to_pin(s, v.aval.shape, mesh, "") for s, v in zip(self.specs, jaxpr.invars)]
            graph = build_graph(normalize(jaxpr, mesh), mesh_axes(mesh), pins, self.free)
            return propagate(graph, Rules(block_reversed=True)).tilings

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
    ours = min(seconds(large.propagate) for _ in repeats)
    memory = peak_gib()
    shardy = min(large.shardy_seconds() for _ in repeats)
    print(f"jax {jax.__version__}, {options.layers} layers, {equations(large.jaxpr):,} equations")
    print(f"shardplan {ours:.2f} s, Shardy {shardy:.2f} s: {ours / shardy:.2f} of its time")
    print(f"peak memory of the process, tracing included: {memory:.2f} GiB")
    tenfold = Step(10 * few)
    pairs = [(seconds(small.propagate), seconds(tenfold.propagate)) for _ in repeats]
    short, long = map(min, zip(*pairs))
    print(f"{few} layers {short:.3f} s, {10 * few} layers {long:.3f} s: {long / short:.1f} times")


if __name__ == "__main__":
    main()
