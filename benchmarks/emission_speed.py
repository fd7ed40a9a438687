"""Time scheduling and emission on an unrolled Llama training step, in CPU seconds.

python -m benchmarks.emission_speed [--layers 126]
"""

from __future__ import annotations

import argparse

import jax
from jax.sharding import AbstractMesh, AxisType

from benchmarks.propagation_speed import Step, equations, seconds
from shardplan.cost.problem import collector_paused
from shardplan.emit import emit
from shardplan.graph.build import build_graph
from shardplan.graph.normalize import normalize
from shardplan.propagate import propagate
from shardplan.rules import Rules
from shardplan.schedule.build import build_schedule
from shardplan.schedule.choose import Strategies
from shardplan.schedule.ir import Decisions
from shardplan.sharding.axes import mesh_axes
from shardplan.trace.pins import to_pin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=126)
    step = Step(parser.parse_args().layers)
    jaxpr, sizes = step.jaxpr, step.mesh
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
    with collector_paused():
        pins = [to_pin(s, v.aval.shape, sizes, "") for s, v in zip(step.specs, jaxpr.invars)]
        graph = build_graph(normalize(jaxpr, sizes), mesh_axes(sizes), pins, step.free)
        strategies = Strategies(Rules(block_reversed=True))
        decisions = Decisions(propagate(graph, strategies.rules), [None] * len(graph.ops))
        scheduling = seconds(lambda: build_schedule(graph, strategies, decisions))
        schedule = build_schedule(graph, strategies, decisions)
        emitting = seconds(lambda: emit(schedule, mesh))
    print(f"jax {jax.__version__}, {equations(jaxpr):,} equations")
    print(f"schedule {scheduling:.2f} s, emit {emitting:.2f} s")


if __name__ == "__main__":
    main()
