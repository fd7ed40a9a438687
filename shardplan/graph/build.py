"""Flatten a normalized jaxpr into a graph."""

from __future__ import annotations

from collections.abc import Sequence

from shardplan.compat import Jaxpr
from shardplan.graph import control
from shardplan.graph.builder import Builder
from shardplan.graph.ir import Block, Graph
from shardplan.graph.trips import count_trips
from shardplan.rules.signature import INPUT, OUTPUT
from shardplan.sharding.axes import Axes
from shardplan.sharding.tensor import Sharding


def build_graph(
    jaxpr: Jaxpr,
    mesh: Axes,
    in_pins: Sequence[Sharding | None],
    out_pins: Sequence[Sharding | None],
    unreduced: Sequence[Axes] = (),
) -> Graph:
    """Build the graph. ``unreduced`` has the axes over which each result stays a partial sum."""
    graph = Graph(mesh, Block(mesh, jaxpr=jaxpr))
    builder = Builder(graph, dict.fromkeys(control.BUILDERS, control.build))
    for index, (var, pin) in enumerate(zip(jaxpr.invars, in_pins, strict=True)):
        graph.inputs.append(builder.synthetic(INPUT, [], [var.aval], pin=pin))
        assert graph.inputs[index].outs == [index]
    results = builder.inline(jaxpr, range(len(graph.inputs)))
    partials = unreduced or [()] * len(results)
    for result, atom, pin, axes in zip(results, jaxpr.outvars, out_pins, partials, strict=True):
        value = builder.use(result)
        output = builder.synthetic(OUTPUT, [value], [atom.aval], pin=pin, unreduced=axes)
        graph.outputs.append(output)
    count_trips(graph)
    return graph
