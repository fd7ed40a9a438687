"""Move what a scan does with its finished sums into a scan of its own.

A layer that scales its weights has a backward pass that scales their gradient, which is a sum over
the rows. A part has only a term of that sum, and may not scale it (terms.py). But nothing else in
the scan needs the result, so it can wait until the terms are added::

    scan g, x, s:                            scan g, x:
      d = x^T @ g                    ->        carry ...; stack x^T @ g
      carry ...; stack d * s                 scan d, s:
                                               stack d * s
"""

from __future__ import annotations

from collections.abc import Sequence

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Var
from shardplan.jaxprs.backward import is_backward
from shardplan.jaxprs.inline import inlined
from shardplan.jaxprs.rebuild import renamed, variables
from shardplan.jaxprs.walk import inner_jaxprs
from shardplan.rewrite.parts.terms import runs_on_terms
from shardplan.rewrite.safety import Change, allows
from shardplan.rules import TRAITS


def with_tail_apart(scan: Eqn) -> list[Eqn]:
    """Split ``scan`` in two if it works on finished sums. Otherwise return it alone."""
    if not is_backward(scan) or scan.params["jaxpr"].constvars:
        return [scan]
    body = inlined(scan.params["jaxpr"], checkpoints=True)
    consts, carried = compat.scan_counts(scan.params)
    tail = _tail(body, consts, carried)
    made = {var for eqn in tail for var in eqn.outvars}
    results = list(zip(body.outvars, scan.outvars))
    late = [(inner, outer) for inner, outer in results if made.intersection(variables([inner]))]
    read = list(dict.fromkeys(v for eqn in tail for v in variables(eqn.invars) if v not in made))
    outer = dict(zip(body.invars, scan.invars))
    fixed = [var for var in body.invars[:consts] if var in read]
    rows = [var for var in body.invars[consts + carried :] if var in read]
    handed = [var for var in read if var not in fixed and var not in rows]
    if not late or max(var.aval.size for var in handed) > max(var.aval.size for var, _ in late):
        return [scan]  # what it would have to stack still has rows

    stacks = [compat.stack_of(var, scan.params["length"]) for var in handed]
    early = [pair for pair in results if pair not in late]
    head = [eqn for eqn in body.eqns if made.isdisjoint(eqn.outvars)]
    first = compat.make_jaxpr(body.invars, [x for x, _ in early] + handed, head, body)
    own = {var: Var(var.aval) for var in read}
    tail = [eqn.replace(renamed(eqn.invars, own)) for eqn in tail]
    inputs = renamed([*fixed, *rows, *handed], own)
    second = compat.make_jaxpr(inputs, [x for x, _ in late], tail, body)
    operands = [*renamed(fixed + rows, outer), *stacks]
    return [
        compat.scan_eqn(scan, first, consts, scan.invars, [y for _, y in early] + stacks),
        compat.scan_eqn(scan, second, len(fixed), operands, [y for _, y in late], carried=0),
    ]


def _tail(body: Jaxpr, consts: int, carried: int) -> list[Eqn]:
    """The equations that cannot run on terms, or follow one that cannot, and that can wait."""
    urgent = _urgent(body.eqns, body.outvars[:carried])
    varying = set(body.invars[consts : consts + carried])
    sums: set[Var] = set()
    late: set[Var] = set()
    tail = []
    for eqn in body.eqns:
        reads = variables(eqn.invars)
        if varying.isdisjoint(reads):
            continue
        varying.update(eqn.outvars)
        if not urgent.isdisjoint(eqn.outvars) and not inner_jaxprs(eqn):
            continue
        terms = [k for k, atom in enumerate(eqn.invars) if sums.intersection(variables([atom]))]
        can_wait = urgent.isdisjoint(eqn.outvars)
        if can_wait and (late.intersection(reads) or (terms and not runs_on_terms(eqn, terms))):
            late.update(eqn.outvars)
            tail.append(eqn)
        elif terms or _sums_up(eqn):
            sums.update(set(eqn.outvars) - urgent)
    return tail


def _urgent(eqns: Sequence[Eqn], carries: Sequence[Var]) -> set[Var]:
    """The values that the next trip, a contraction or an effect depends on."""
    urgent = set(variables(carries))
    for eqn in reversed(eqns):
        if not allows(eqn, Change.REPEAT):
            urgent.update(eqn.outvars)
        is_heavy = TRAITS[eqn.primitive.name].flops or eqn.primitive.name in ("scan", "while")
        if is_heavy or not urgent.isdisjoint(eqn.outvars) or not eqn.outvars:
            urgent.update(variables(eqn.invars))
    return urgent


def _sums_up(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    return TRAITS[name].contraction or name == "reduce_sum" or bool(inner_jaxprs(eqn))
