"""The schedule: the one program that cost, report and emission all read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardplan.algorithms import Strategy
from shardplan.graph.ir import Block, Graph, Op
from shardplan.schedule.hops import LOCAL, Hop
from shardplan.sharding.axes import Axes, Tiling, count
from shardplan.sharding.traffic import Transfer


@dataclass(eq=False)
class Decisions:
    """The output of propagation or of the search."""

    tilings: list[Tiling]
    """The tiling of each value, by its id."""
    strategies: list[Strategy | None]
    """The strategy of each operation, by its id. The scheduler fills in those that are None."""
    relays: dict[int, Tiling] = field(default_factory=dict)
    """For some values, an intermediate tiling from which several readers' reshards continue."""


@dataclass(eq=False, slots=True)
class Buffer:
    """A value in one tiling."""

    value: int
    tiling: Tiling
    partial: Axes = ()
    """The axes over which it has still to be reduced."""


@dataclass(eq=False, slots=True)
class Step:
    """An operation run by a ``strategy``, one ``hop`` of a reshard, or control flow."""

    op: Op
    ins: list[Buffer]
    outs: list[Buffer]
    strategy: Strategy | None = None
    hop: Hop | None = None
    operand: int | None = None
    """Which operand of ``op`` a hop prepares; None if it moves a result."""
    ends: tuple[Tiling, Tiling] | None = None
    """Where the route of a hop starts and ends."""
    bodies: Sequence[Body] = ()

    @property
    def reduces(self) -> bool:
        """Whether the step is a hop that adds up partial results."""
        return self.hop is not None and count(self.outs[0].partial) < count(self.ins[0].partial)


@dataclass(eq=False)
class Body:
    block: Block
    ins: list[Buffer] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outs: list[Buffer] = field(default_factory=list)


@dataclass(eq=False)
class Schedule:
    graph: Graph
    decisions: Decisions
    main: Body

    def steps(self, body: Body | None = None) -> Iterator[tuple[Step, Block]]:
        body = body or self.main
        for step in body.steps:
            yield step, body.block
            for inner in step.bodies:
                yield from self.steps(inner)

    def transfers(self, step: Step) -> Sequence[Transfer]:
        """The collectives of one step, without those of its bodies."""
        if step.hop is not None and step.hop.kind not in LOCAL:
            hop, tensor = step.hop, self.graph.tensors[step.ins[0].value]
            return (Transfer(hop.kind, hop.axes, hop.sent * tensor.itemsize, tensor.dtype),)
        return step.strategy.transfers if step.strategy else ()
