"""Loops, branches, ``shard_map`` and kept calls, as bodies joined to the outside by links.

A link's ``params["role"]`` says what it does:

    carry           joins a loop's initial value, each trip's value and the final one
    invariant       gives every trip the same value
    slice, stack    take one row of a scan's operand for each trip, or add one to its result
    enter, leave    cross the boundary of a ``shard_map``
    inline          goes into a branch, or through the boundary of a call, in the same sharding
    pass            leaves the branches, or crosses a barrier, where shardings may differ

If its ``params["linear"]`` is true, it can carry a partial sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.graph.builder import Builder
from shardplan.graph.ir import Block, Call, Control, LinkOperand
from shardplan.jaxprs import calls
from shardplan.rules.signature import CONSTRAINT, LINK
from shardplan.sharding.axes import Axes, flat
from shardplan.sharding.tensor import Dim, Sharding


def build(builder: Builder, eqn: Eqn, ins: list[int]) -> list[int]:
    site = _Site(builder, eqn, ins)
    BUILDERS[eqn.primitive.name](site)
    producers = [builder.graph.producer[value] for value in site.outs]
    op = builder.op(eqn.primitive.name, site.ins, [], eqn, {})
    op.outs, op.control = site.outs, site.control
    assert all(producers), "every result comes from a link"
    builder.block.ops.append(op)
    return site.finish(site.outs)


class _Site:
    """One operation with bodies, while it is being built."""

    def __init__(self, builder: Builder, eqn: Eqn, ins: list[int]) -> None:
        self.builder, self.eqn, self.ins = builder, eqn, ins
        self.outs = [builder.value(var.aval) for var in eqn.outvars]
        self.control = Control(ports=[None] * len(ins))
        self.finish: Callable[[list[int]], list[int]] = list

    def body(self, jaxpr: Jaxpr, trips: int = 1, manual: Axes = ()) -> Block:
        """A body that has inputs, and no operations until it is filled."""
        outer = self.builder.block
        block = Block(
            free=tuple(axis for axis in outer.free if axis not in manual),
            manual=tuple(a for a in self.builder.graph.mesh if a in outer.manual + manual),
            trips=outer.trips * trips,
            jaxpr=jaxpr,
            call=Call(self.eqn, self.builder.call),
        )
        block.ins = [self.builder.value(var.aval, block) for var in jaxpr.invars]
        block.ports = [None] * len(jaxpr.outvars)
        self.control.bodies.append(block)
        return block

    def fill(self, block: Block) -> None:
        builder = self.builder
        outer = builder.block, builder.call
        builder.block, builder.call = block, block.call
        if self.eqn.primitive.name == "scan":  # its body is a call
            block.outs = builder.between_edges(block.jaxpr, block.ins, self.eqn, block.call)
        else:
            block.outs = builder.results_of(block.jaxpr, block.ins)
        builder.block, builder.call = outer

    def link(
        self,
        role: str,
        operand: int | None,
        returned: Sequence[tuple[Block, int]],
        targets: list[int],
        block: Block | None = None,
        **params: Any,
    ) -> None:
        """Link an ``operand``, and the results ``returned`` by bodies, to ``targets``."""
        sources = [] if operand is None else [self.ins[operand]]
        sources += [body.outs[index] for body, index in returned]
        link = self.builder.op(
            LINK, sources, targets, self.eqn, {"role": role, **params}, None, block
        )
        ports: list[LinkOperand] = [(link, k) for k in range(len(sources))]
        if operand is not None:
            self.control.ports[operand] = ports.pop(0)
        for (body, index), port in zip(returned, ports):
            body.ports[index] = port
        (self.control.leaving if operand is None else self.control.entering).append(link)
        ties = self.builder.graph.ties
        ties += [(targets[0], target) for target in targets[1:]]
        if role == "inline":
            ties.append((sources[0], targets[0]))


def _call(site: _Site) -> None:
    params = site.eqn.params
    body = site.body(calls.bodies(site.eqn)[0])
    operands: Sequence[int] = range(len(site.ins))
    if site.eqn.primitive.name == "custom_linear_solve":  # only the solver runs
        matvec, vecmat, solve, transposed = params["const_lengths"]
        start = matvec + vecmat
        operands = [*operands[start : start + solve], *operands[start + solve + transposed :]]
    barrier = params.get("differentiated") and params.get("prevent_cse")
    is_remat = site.eqn.primitive.name == "remat2"
    for operand, value in zip(operands, body.ins, strict=True):
        site.link("pass" if barrier else "inline", operand, [], [value])
    site.fill(body)
    for index, value in enumerate(site.outs):
        site.link("inline", None, [(body, index)], [value], linear=is_remat)


def _barrier(site: _Site) -> None:
    for index, value in enumerate(site.outs):
        site.link("pass", index, [], [value])


def _scan(site: _Site) -> None:
    params = site.eqn.params
    consts, carried = compat.scan_counts(params)
    body = site.body(params["jaxpr"], int(params["length"]))
    for index, value in enumerate(body.ins):
        if not consts <= index < consts + carried:
            site.link("invariant" if index < consts else "slice", index, [], [value])
    site.fill(body)
    for index, value in enumerate(site.outs):
        if index < carried:
            targets = [body.ins[consts + index], value]
            site.link("carry", consts + index, [(body, index)], targets, linear=True)
        else:
            site.link("stack", None, [(body, index)], [value], linear=True)


def _while(site: _Site) -> None:
    params = site.eqn.params
    cond, body = map(site.body, calls.bodies(site.eqn))  # `trips` counts them later
    first, second = params["cond_nconsts"], params["body_nconsts"]
    for index, value in enumerate(cond.ins[:first] + body.ins[:second]):
        site.link("invariant", index, [], [value])
    site.fill(cond)
    site.fill(body)
    # Under vmap the predicate may be an array, which the leading dimensions of each carry match.
    linear = not cond.jaxpr.outvars[0].aval.shape
    for index, value in enumerate(site.outs):
        targets = [body.ins[second + index], cond.ins[first + index], value]
        site.link("carry", first + second + index, [(body, index)], targets, linear=linear)


def _cond(site: _Site) -> None:
    branches = [site.body(jaxpr) for jaxpr in calls.bodies(site.eqn)]
    for index in range(1, len(site.ins)):
        site.link("inline", index, [], [branch.ins[index - 1] for branch in branches])
    for branch in branches:
        site.fill(branch)
    for index, value in enumerate(site.outs):
        site.link("pass", None, [(branch, index) for branch in branches], [value])


def _shard_map(site: _Site) -> None:
    builder, eqn = site.builder, site.eqn
    names = compat.manual_axes(eqn.params)
    takes_all = names == set(eqn.params["mesh"].axis_names)  # under whatever names
    manual = tuple(axis for axis in builder.block.free if takes_all or axis.name in names)
    body = site.body(eqn.params["jaxpr"], manual=manual)
    in_pins, out_pins = eqn.params["pins"]

    def pinned(value: int, given: Sharding) -> int:
        """Constrain ``value`` to the manual axes of ``given``. The free axes may follow them."""
        dims = tuple(Dim(axes, is_open=bool(body.free)) for axes in given.tiling)
        idle = tuple(axis for axis in manual if body.free and axis not in flat(given.tiling))
        aval = builder.graph.avals[value]
        return builder.synthetic(
            CONSTRAINT, [value], [aval], eqn, Sharding(dims, idle), manual=True
        ).outs[0]

    site.ins = list(map(pinned, site.ins, in_pins))
    for index, (value, pin) in enumerate(zip(body.ins, in_pins)):
        site.link("enter", index, [], [value], body, manual=pin.tiling)
    site.fill(body)
    for index, (value, pin) in enumerate(zip(site.outs, out_pins)):
        site.link("leave", None, [(body, index)], [value], body, manual=pin.tiling)
    site.finish = lambda outs: list(map(pinned, outs, out_pins))


BUILDERS: dict[str, Callable[[_Site], None]] = {
    **dict.fromkeys(calls.KEPT_CALLS, _call),
    "optimization_barrier": _barrier,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
