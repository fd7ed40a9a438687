"""Keep some of the state, such as an optimizer's moments, in the host's memory between steps.

Each such array is fetched just before it is read and sent back as soon as it is made. An optimizer
updates all first moments, then all second ones, and then the weights, which would bring everything
to the device at once. So the update is put in another order, one weight at a time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import jax

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Var
from shardplan.jaxprs.backward import holds_backward_pass, is_backward
from shardplan.jaxprs.inline import inlined
from shardplan.jaxprs.rebuild import rebuilt, renamed, variables
from shardplan.rewrite.recompute.layers import may_offload

Pairs = Sequence[tuple[int, int]]
"""The position of an input, and that of the output which replaces it."""


def optimizer_state(jaxpr: Jaxpr, state: Pairs) -> list[tuple[int, int]]:
    """The state that the step updates, and that no forward or backward pass reads."""
    flat = inlined(jaxpr, checkpoints=False)
    modelled: set[Var] = set()
    for eqn in reversed(flat.eqns):
        if not modelled.isdisjoint(eqn.outvars) or is_backward(eqn) or holds_backward_pass(eqn):
            modelled.update(variables(eqn.invars))
    made = {var for eqn in flat.eqns for var in eqn.outvars}
    modelled.update(variables(flat.outvars) if modelled else ())  # state that is passed through
    return [
        (source, target)
        for source, target in (state if modelled else ())
        if flat.invars[source] not in modelled and may_offload(flat.invars[source])
        if not made.isdisjoint(variables([flat.outvars[target]]))
    ]


def with_state_on_host(jaxpr: Jaxpr, state: Pairs) -> Jaxpr:
    """Move these inputs and outputs of ``jaxpr`` to the host's memory."""
    # The search prices the values of unrolled layers by their variables.
    flat = inlined(jaxpr, checkpoints=False, renames=False)
    invars, outvars = list(flat.invars), list(flat.outvars)
    waiting: dict[Var, Var] = {}
    returned: dict[Var, list[int]] = {}
    for source, target in state:
        aval = invars[source].aval.update(memory_space=jax.memory.Space.Host)
        waiting[flat.invars[source]] = invars[source] = Var(aval)
        returned.setdefault(flat.outvars[target], []).append(target)
    eqns: list[Eqn] = []
    fetched: dict[Var, Var] = {}
    for eqn in _one_weight_at_a_time(flat, waiting):
        for var in variables(eqn.invars):
            if var in waiting and var not in fetched:
                eqns.append(compat.transfer_eqn(eqn, waiting[var], jax.memory.Space.Device))
                fetched[var] = eqns[-1].outvars[0]
        eqns.append(eqn.replace(renamed(eqn.invars, fetched)))
        for var in eqn.outvars:
            for target in returned.get(var, ()):
                eqns.append(compat.transfer_eqn(eqn, var, jax.memory.Space.Host))
                outvars[target] = eqns[-1].outvars[0]
    return rebuilt(flat, invars, outvars, eqns)


def _one_weight_at_a_time(jaxpr: Jaxpr, state: Collection[Var]) -> list[Eqn]:
    """Sort the equations by the last array of ``state`` that each has to wait for.

    The arrays are fetched in the order in which the results need them, those that need most first.
    """
    needs: dict[Var, frozenset[Var]] = {var: frozenset([var]) for var in state}
    waits_for = []
    for eqn in jaxpr.eqns:
        waits_for.append(frozenset().union(*(needs.get(var, ()) for var in variables(eqn.invars))))
        needs.update(dict.fromkeys(eqn.outvars, waits_for[-1]))
        if waits_for[-1] and eqn.effects:
            return list(jaxpr.eqns)
    position = {var: place for place, var in enumerate(jaxpr.invars)}
    groups = [needs.get(var, frozenset()) for var in variables(jaxpr.outvars) if var.aval.shape]
    turn: dict[Var, int] = {}
    for group in [*sorted(groups, key=len, reverse=True), state]:
        for var in sorted(group, key=position.__getitem__):
            turn.setdefault(var, len(turn))
    turns = [max(map(turn.__getitem__, each), default=-1) for each in waits_for]
    return [eqn for _, eqn in sorted(zip(turns, jaxpr.eqns), key=lambda pair: pair[0])]
