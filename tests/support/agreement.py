"""Set propagation's sharding of each tensor beside the one that jaxlib's Shardy gives it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import shardplan as sp
from shardplan.graph.ir import Graph, Op
from shardplan.rules.signature import CONSTRAINT
from shardplan.sharding.tensor import Sharding
from tests.support import shardy_oracle
from tests.support.random_programs import RandomProgram
from tests.support.shardy_oracle import Place


class Verdict(NamedTuple):
    """Both answers for one tensor. A constant has one for each use; None is replicated."""

    primitive: str
    shape: tuple[int, ...]
    ours: set[str | None]
    shardys: set[str | None]

    @property
    def agrees(self) -> bool:
        return self.ours == self.shardys


def _places(graph: Graph) -> Iterator[tuple[Place, Op, int]]:
    for ports in (graph.inputs, graph.outputs):
        yield from (((op.signature.name, index), op, op.outs[0]) for index, op in enumerate(ports))
    for op in graph.ops:
        if op.signature.eqn is not None or op.signature.name == CONSTRAINT:
            outer: Place = ()
            call = op.call
            while call is not None:
                outer, call = (*call.eqn.outvars[:1], *outer), call.parent
            yield from (((*outer, var), op, v) for var, v in zip(op.eqn.outvars, op.outs))


def compare(program: RandomProgram) -> list[Verdict]:
    """A verdict for each argument, result and intermediate that is not a scalar."""
    plan = sp.jit(program.fn, **program.options, reversed_dims="permute").plan(*program.args)
    solution = plan._solution
    assert solution is not None
    graph, tilings = solution.problem.graph, solution.problem.propagated_tilings
    theirs = shardy_oracle.shardings(
        solution.program.traced.jaxpr, program.mesh, program.in_shardings, program.out_shardings
    )
    verdicts: dict[Place, Verdict] = {}
    for place, op, value in _places(graph):
        if place in theirs and tilings[value]:
            blank = Verdict(op.signature.name, graph.tensors[value].shape, set(), theirs[place])
            text = str(Sharding.closed(tilings[value])) if any(tilings[value]) else None
            verdicts.setdefault(place, blank).ours.add(text)
    return list(verdicts.values())
