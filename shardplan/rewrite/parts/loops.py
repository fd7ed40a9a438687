"""Write each phase as a scan over the parts, among the equations that stay outside.

The accumulators are written as ``schedule/sums.py`` looks for them: a carry that starts at zero,
and that nothing reads but the addition of the next term.
"""

from __future__ import annotations

import functools
import graphlib
import heapq
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Var
from shardplan.jaxprs.inline import Placed, outlined
from shardplan.rewrite.parts.cuts import SUM, Cut, Partial, State
from shardplan.rewrite.parts.flat import Flat, Node, call_like, map_flat
from shardplan.rewrite.parts.phases import Loop, Phases
from shardplan.rewrite.parts.terms import term_type
from shardplan.rewrite.parts.writing import Parts, Writer, unfolded
from shardplan.rules.reductions import extreme

_COMBINE = {
    "add": lax.add,
    "max": lax.max,
    "min": lax.min,
    "or": lax.bitwise_or,
    "and": lax.bitwise_and,
}


def rewritten(jaxpr: Jaxpr, flat: Flat, plans: Mapping[Flat, Phases], parts: Parts) -> Jaxpr:
    """Write the loops of ``plans`` into ``jaxpr``, whose flat form is ``flat``."""

    def with_loops(flat: Flat, eqns: list[Eqn]) -> list[Placed] | None:
        if (phases := plans.get(flat)) is None:
            return None
        groups = {i: [Placed(eqns[i], flat.nodes[i].calls)] for i in sorted(phases.outside)}
        groups |= {loop.first: _loop(flat, loop, parts) for loop in phases.loops}
        return _in_order(flat, groups)

    return map_flat(jaxpr, flat, with_loops)


def _in_order(flat: Flat, groups: Mapping[int, list[Placed]]) -> list[Placed]:
    """Sort the groups topologically, and otherwise by their keys. Effects keep their order."""
    writer = {id(v): key for key, group in groups.items() for p in group for v in p.eqn.outvars}
    waits = {
        key: {writer.get(id(atom), key) for each in group for atom in each.eqn.invars} - {key}
        for key, group in groups.items()
    }
    with_effects = [key for key in sorted(groups) if flat.nodes[key].has_effects]
    for earlier, later in itertools.pairwise(with_effects):
        waits[later].add(earlier)
    sorter = graphlib.TopologicalSorter(waits)
    sorter.prepare()
    ready, placed = list[int](), []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, key)
        key = heapq.heappop(ready)
        placed += groups[key]
        sorter.done(key)
    return placed


def _loop(flat: Flat, loop: Loop, parts: Parts) -> list[Placed]:
    """Write the scan of one phase, and the equations that rearrange its operands and results."""
    nodes = [flat.nodes[index] for index, _ in loop.needs.steps]
    depth = _shared_calls(nodes)
    at = next((node for node in nodes if node.flops), nodes[0])
    around = at.calls[:depth]
    site = Node(at.eqn.replace(source_info=(*at.calls, at.eqn)[depth].source_info), around, ())
    outer, inner, count = Writer(parts, site), Writer(parts, site), parts.count

    cut = [(var, state) for var, state in loop.needs.given if isinstance(state, Cut)]
    consts = list(dict.fromkeys(var for var, s in loop.needs.given if not isinstance(s, Cut)))
    fixed = [inner.given(var, None) for var in consts]
    rows = [inner.given(var, state) for var, state in cut]
    xs = [outer.add(site, in_stack, [var], var.aval, cut=s, parts=count) for var, s in cut]
    inner.run(flat, loop.needs)
    if inner.is_numbered:
        rows.append(inner.number)
        xs.append(outer.add(site, lax.iota, [], inner.number.aval, dtype=np.int32, size=count))

    carried = {var: s for var, s in loop.exports.items() if not isinstance(s, Cut)}
    stacked = {var: s for var, s in loop.exports.items() if isinstance(s, Cut)}
    first = [
        outer.add(site, start_of, [], var.aval, like=var.aval, state=s)
        for var, s in carried.items()
    ]
    old = [Var(atom.aval) for atom in first]
    new = _accumulate(inner, flat, carried, old)
    ys = [inner.env[var, state] for var, state in stacked.items()]

    template = _scan_carrying(len(carried))
    eqns = outlined(inner.placed, new + ys, call_like, depth)
    body = compat.make_jaxpr(fixed + old + rows, new + ys, eqns, template.params["jaxpr"])
    if any(node.bodies for node in nodes):  # a scan may give residuals that this phase never reads
        body = compat.without_dead_code(body)
    totals = [Var(var.aval) for var in old]
    stacks = [compat.stack_of(y, count) for y in ys]
    like = site.eqn.replace(
        primitive=template.primitive,
        params=template.params | {"length": count},
        effects=body.effects,
        source_info=compat.in_scope(site.eqn, parts.name),
    )
    scan = compat.scan_eqn(like, body, len(consts), consts + first + xs, totals + stacks)
    outer.placed.append(Placed(scan, around))
    names = {}
    for (var, state), result in zip((carried | stacked).items(), totals + stacks):
        made = outer.add(site, finished, [result], var.aval, like=var.aval, state=state)
        names[id(made)] = var  # what stays outside reads it by its old name
    return [
        Placed(eqn.replace(outvars=[names.get(id(var), var) for var in eqn.outvars]), path)
        for eqn, path in outer.placed
    ]


def _accumulate(
    inner: Writer, flat: Flat, carried: Mapping[Var, State], old: Sequence[Var]
) -> list[Any]:
    """The next value of each carry. A term is added as soon as it is made, and so freed."""
    steps, inner.placed, new = inner.placed, [], {}
    terms = {id(inner.env[pair]): (pair, carry) for pair, carry in zip(carried.items(), old)}
    for step in steps:
        inner.placed.append(step)
        for term in step.eqn.outvars:
            if id(term) in terms:
                (var, state), carry = terms[id(term)]
                at = flat.nodes[flat.producer[var]]
                new[var] = inner.add(at, _combined, [carry, term], carry.aval, state=state)
    return [new[var] for var in carried]


def _shared_calls(nodes: Sequence[Node]) -> int:
    levels: Iterator[tuple[Eqn, ...]] = zip(*(node.calls for node in nodes))
    return sum(1 for _ in itertools.takewhile(lambda sites: len(set(map(id, sites))) == 1, levels))


@functools.cache
def _scan_carrying(count: int) -> Eqn:
    def scan(first: list[jax.Array]) -> Any:
        return lax.scan(
            lambda carry, _: ([-x for x in carry], lax.iota(np.int32, 1)), first, length=2
        )

    with compat.ambient_mesh(None):
        return jax.make_jaxpr(scan)([jax.ShapeDtypeStruct((), np.int32)] * count).eqns[-1]


def in_stack(x: jax.Array, cut: Cut, parts: int) -> jax.Array:
    leading = jnp.moveaxis(unfolded(x, cut, parts), cut.dim + 1, 0)
    return lax.reshape(leading, (parts, *cut.shape(x.shape, parts)))


def start_of(like: Any, state: State) -> jax.Array:
    dtype = term_type(like.dtype) if state == SUM else like.dtype
    value: Any = 0
    if state == Partial("and"):
        value = ~np.zeros((), dtype)
    elif state in (Partial("max"), Partial("min")):
        value = extreme(dtype, lowest=state == Partial("max"))
    start = lax.full(like.shape, value, dtype)
    varying = tuple(sorted(like.mat.varying, key=str))
    return lax.pcast(start, varying, to="varying") if varying else start


def _combined(carry: jax.Array, term: jax.Array, state: State) -> jax.Array:
    if not isinstance(state, Partial):  # every part gives the same
        return term
    return _COMBINE[state.combine](carry, term)


def finished(x: jax.Array, like: Any, state: State) -> jax.Array:
    """Turn a result of the loop into the whole value, of the type ``like``."""
    if isinstance(state, Cut):
        rest = x.shape[state.dim + 1] // state.stride
        apart = lax.reshape(
            x, (*x.shape[: state.dim + 1], rest, state.stride, *like.shape[state.dim + 1 :])
        )
        x = lax.reshape(jnp.moveaxis(apart, 0, state.dim + 1), like.shape)
    return compat.typed_as(x, like)
