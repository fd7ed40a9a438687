"""Which collectives can run beside compute, and so may be hidden.

A collective hides only if the compiler makes it asynchronous, and if some product neither waits for
it nor is waited for. XLA moves nothing into or out of a loop's trip, so each trip, each branch and
the main function are looked at alone. Within one of them a value is

    early   if it needs no product, and the first product does not need it
    late    if no product needs it, and it does not need the last product

In the body of a scan over layers, with its backward pass beside it:

    h = x @ w1      x and w1 are needed at once       dh  = dy @ w2.T
    y = h @ w2      h is waited for; w2 is early      dw2 = h.T @ dy     dw2 is late
                                                      dx  = dh @ w1.T
                                                      dw1 = x.T @ dh     nothing follows it

Each compiler says which kinds of collective it overlaps on such values. None of this depends on the
shardings, so the search and the price of a schedule agree on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardplan.cost.compilers import Compiler
from shardplan.graph.ir import Block, Graph, Op
from shardplan.hardware.description import Hardware
from shardplan.rules import TRAITS
from shardplan.sharding.traffic import COLLECTIVES

_NONE: frozenset[str] = frozenset()
_OWN_SCHEDULE = ("scan", "while", "cond")


def step_seconds(compute: float, communication: float, hideable: float, share: float) -> float:
    """The time of a step, in which ``share`` of the ``hideable`` communication is hidden.

    No more communication can hide than there is compute to hide it.
    """
    return compute + communication - share * min(compute, hideable)


def hidden_share(hardware: Hardware, compiler: Compiler) -> float:
    """The share of hideable communication that is hidden: the user's figure, or the compiler's."""
    return compiler.hidden_share if hardware.overlap is None else hardware.overlap


class Node(NamedTuple):
    """An operation, or a whole loop or ``cond``."""

    ins: list[int]
    outs: list[int]
    is_product: bool


class Overlap:
    """The kinds of collective that can hide, for each value and each operation.

    Attributes:
        share: How much of the shorter of compute and hideable communication is hidden.
    """

    def __init__(self, graph: Graph, hardware: Hardware, compiler: Compiler) -> None:
        self._graph, self._compiler = graph, compiler
        self._kinds: dict[int, frozenset[str]] = {}
        self.share = hidden_share(hardware, compiler)
        if hardware.overlap is None:
            self._anywhere = _NONE
            self._classify(graph.main)
        else:  # the user's one number holds for every collective
            self._anywhere = COLLECTIVES if self.share else _NONE

    def kinds(self, value: int) -> frozenset[str]:
        """The kinds of collective that can hide in a reshard of ``value``."""
        return self._kinds.get(self._graph.root[value], self._anywhere)

    def within(self, op: Op) -> frozenset[str]:
        """The kinds of collective that can hide among an operation's own transfers.

        A collective in the user's ``shard_map`` hides as a reshard of its results would. Other
        operations wait for what they send, such as halos.
        """
        if TRAITS[op.signature.name].collective is None or not op.outs:
            return self._anywhere
        return frozenset.intersection(*map(self.kinds, op.outs))

    def _classify(self, block: Block) -> bool:
        """Note the early and the late values. Returns whether ``block`` has any product."""
        nodes = list(self._nodes(block))
        self._kinds |= hidden_kinds(nodes, self._compiler)
        return any(node.is_product for node in nodes)

    def _nodes(self, block: Block) -> Iterator[Node]:
        """Yield the block's operations in program order, with calls inlined."""
        root = self._graph.root

        def node(ins: list[int], outs: list[int], is_product: bool = False) -> Node:
            return Node([root[value] for value in ins], outs, is_product)

        for op in block.ops:
            if op.control is None:
                yield node(op.ins, op.outs, TRAITS[op.signature.name].flops is not None)
            elif op.signature.name in _OWN_SCHEDULE:
                have_products = [self._classify(body) for body in op.control.bodies]
                yield node(op.ins, op.outs, any(have_products))
            else:
                yield from (node(link.ins, link.outs) for link in op.control.entering)
                for body in op.control.bodies:
                    yield from self._nodes(body)
                yield from (node(link.ins, link.outs) for link in op.control.leaving)


def hidden_kinds(nodes: list[Node], compiler: Compiler) -> dict[int, frozenset[str]]:
    """For the early and the late values of one block, the kinds of collective that can hide."""
    products = [node for node in nodes if node.is_product]
    if not products:
        return {}
    values = {value for node in nodes for value in node.ins + node.outs}
    backwards = [Node(node.outs, node.ins, node.is_product) for node in reversed(nodes)]
    made_of_products = _reached(nodes, (value for node in products for value in node.outs))
    read_by_products = _reached(backwards, (value for node in products for value in node.ins))
    early = values - made_of_products - _reached(backwards, products[0].ins)
    late = values - read_by_products - _reached(nodes, products[-1].outs)
    kinds = dict.fromkeys(early, compiler.hides_early)
    for value in late:
        kinds[value] = kinds.get(value, _NONE) | compiler.hides_late
    return kinds


def _reached(nodes: list[Node], start: Iterable[int]) -> set[int]:
    """The values in ``start``, and all values that depend on them."""
    reached = set(start)
    for node in nodes:
        if not reached.isdisjoint(node.ins):
            reached.update(node.outs)
    return reached
