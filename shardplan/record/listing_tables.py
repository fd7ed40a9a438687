"""A graph and its decisions as tables that depend on none of the planner's own numbering."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from shardplan.graph.ir import Graph, Op
from shardplan.graph.naming import is_users_constraint
from shardplan.record.schema import ArrayType, Listing, Operation, Row, Sizes
from shardplan.rules.signature import CONSTRAINT, LINK, Tensor
from shardplan.sharding.notation import bind, spec
from shardplan.sharding.tensor import Sharding

T = TypeVar("T", bound=Hashable)


class Numbers(dict[T, int], Generic[T]):
    """A dict that gives each new key the next number."""

    def __missing__(self, entry: T) -> int:
        self[entry] = len(self)
        return self[entry]


class Numbering:
    """The operations and values that a listing has, in its order. Renamed values are left out."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.ops = list(graph.walk())
        self.values = [value for op in self.ops for value in op.outs]
        rows = {value: row for row, value in enumerate(self.values)}
        self.row = [rows.get(root) for root in graph.root]
        """The row of each of the graph's values, or None for a literal."""

    def row_of(self, op: Op) -> int:
        row = self.row[op.outs[0]]
        assert row is not None
        return row

    def undecided(self) -> Listing:
        """The program alone, with no shardings or places."""
        types = Numbers[Tensor]()
        operations = tuple(
            Operation(listed_name(op), 0, tuple([self.row[value] for value in op.ins]), ())
            for op in self.ops
        )
        values = tuple(
            Row(index, types[self.graph.tensors[value]], 0)
            for index, op in enumerate(self.ops)
            for value in op.outs
        )
        described = tuple(ArrayType(str(t.dtype), t.shape, t.itemsize) for t in types)
        return Listing(described, (), (), operations, values)


def listed_name(op: Op) -> str:
    """A primitive's name. What joins a body to the outside has a colon, as in ``scan:carry``."""
    if op.signature.name in (LINK, CONSTRAINT) and not is_users_constraint(op):
        return f"{op.eqn.primitive.name}:{op.signature.params.get('role', 'spec')}"
    return op.signature.name


def sharding_reader(mesh: Sizes) -> Callable[[str], Sharding]:
    """Make a function that parses the shardings of a listing."""

    @functools.cache
    def read(text: str) -> Sharding:
        written = spec(text)
        return bind(written, dict(mesh), len(written.sharding.dims), "a saved sharding")

    return read
