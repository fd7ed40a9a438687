"""What a plan holds of a split, and what the search is told of one before it picks."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from shardplan.compat import Jaxpr
from shardplan.errors import ShardplanError
from shardplan.rewrite.parts.flat import Flat, Node, flatten
from shardplan.rewrite.parts.flows import Follower
from shardplan.rewrite.parts.phases import Phases

MICROBATCH, CHUNK = "microbatch", "chunk"


@dataclass(frozen=True)
class Split:
    kind: str
    """``"microbatch"`` or ``"chunk"``."""
    parts: int
    scope: int
    """The jaxpr or body that holds the seeds, by its place in ``Analysis.scopes``."""
    seeds: tuple[tuple[int, int], ...]
    """Pairs of a value and its dimension. The value is an input of the scope for a microbatch. For
    a chunk it is an equation, which stands for all those of the same line and shapes."""
    stride: int = 1
    """How many neighbouring rows stay together, as in the block of a kernel."""

    @property
    def name(self) -> str:
        """The scope of its loops."""
        return f"shardplan_{self.kind}_{self.scope}_{self.seeds[0][0]}"


@dataclass(frozen=True)
class Candidate:
    seed: Split
    """The split, with its number of parts left at 1."""
    source: str
    label: str
    size: int
    """The number of parts must divide this."""
    bytes: int
    """The size of the values that shrink: their total for a microbatch, the largest for a chunk."""
    extra_flops: float
    """The FLOPs of the whole program in parts, over those without."""
    inputs: tuple[tuple[int, int], ...] = ()
    """The program's inputs that are cut, each with its dimension."""

    @property
    def kind(self) -> str:
        return self.seed.kind

    def split(self, parts: int) -> Split:
        if parts < 1 or self.size % parts:
            raise ShardplanError(
                f"{self.source}: {self.label} cannot be cut into {parts} equal parts. Choose a "
                f"number that divides {self.size}."
            )
        return replace(self.seed, parts=parts)


@dataclass(eq=False)
class Scope:
    """The program, or a body within it."""

    flat: Flat
    around: tuple[Node, ...]
    """The equations that it stands in, outermost first."""
    runs: int = 0
    """How often it runs, over all the places that share it."""

    def source(self, node: Node) -> str:
        lines = (each.source for each in (node, *reversed(self.around)))
        return next(filter(None, lines), "unknown:0")


class Analysis:
    """All that has been worked out about one jaxpr. It lives as long as that does."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.flat = flatten(jaxpr)
        scopes: dict[Flat, Scope] = {}
        for flat, around, runs in _bodies(self.flat, (), 1):
            scopes.setdefault(flat, Scope(flat, around)).runs += runs
        self.scopes = list(scopes.values())
        self.followers: dict[int, Follower] = {}
        self.plans: dict[Split, dict[Flat, Phases]] = {}
        """For a split with one part, the loops of each scope."""
        self.found: dict[Any, Any] = {}


def _bodies(
    flat: Flat, around: tuple[Node, ...], runs: int
) -> Iterator[tuple[Flat, tuple[Node, ...], int]]:
    yield flat, around, runs
    for node in flat.nodes:
        for body in node.bodies:
            yield from _bodies(body, (*around, node), runs * node.trips)


_ANALYSES: weakref.WeakKeyDictionary[Jaxpr, Analysis] = weakref.WeakKeyDictionary()


def analysis_of(jaxpr: Jaxpr) -> Analysis:
    if jaxpr not in _ANALYSES:
        _ANALYSES[jaxpr] = Analysis(jaxpr)
    return _ANALYSES[jaxpr]
