"""The FLOPs of code that the planner does not take apart: a kernel's body, a library's routine."""

from __future__ import annotations

from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs.walk import all_eqns, inner_jaxprs, trips_of
from shardplan.rules.registry import RULES, TRAITS
from shardplan.rules.rule import Rule
from shardplan.rules.signature import OpSignature, Tensor
from shardplan.rules.traits import LocalShapes


def is_unpriced(signature: OpSignature, rule: Rule) -> bool:
    """Whether the arithmetic of an operation without bodies is unknown, or known only in part.

    ``register_rule(..., flops=)`` mends that wherever ``custom.takes_user_rule`` holds.
    """
    if rule.flops is not None or signature.eqn is None:
        return False
    traits = TRAITS[signature.name]
    if traits.flops_unknown is not None:
        return traits.flops_unknown(signature)
    return signature.name not in RULES


def signature_of(eqn: Eqn) -> OpSignature:
    """Make the signature of an equation on arrays that is in no graph."""
    operands, results = (
        tuple(Tensor(a.aval.shape, a.aval.dtype, a.aval.dtype.itemsize) for a in atoms)
        for atoms in (eqn.invars, eqn.outvars)
    )
    return OpSignature(eqn.primitive.name, eqn.params, operands, results, (), eqn=eqn)


def own_flops(eqn: Eqn) -> float | None:
    """The FLOPs of ``eqn`` on one device, or None if its primitive has no formula for them."""
    if (count := TRAITS[eqn.primitive.name].flops) is None:
        return None
    signature = signature_of(eqn)
    return count(signature, LocalShapes(tuple(t.shape for t in signature.tensors), 1))


def jaxpr_flops(jaxpr: Jaxpr) -> float:
    """Count the FLOPs of one run: of each ``cond``'s costliest branch, and one ``while`` trip."""
    total = 0.0
    for eqn in jaxpr.eqns:
        if (own := own_flops(eqn)) is not None:
            total += own
        elif inner := [jaxpr_flops(body) for body in inner_jaxprs(eqn)]:
            total += max(inner) if eqn.primitive.name == "cond" else sum(inner) * trips_of(eqn)
    return total


def hides_flops(jaxpr: Jaxpr) -> bool:
    """Whether :func:`jaxpr_flops` misses some: in a loop of unknown length, or in foreign code."""
    for eqn in all_eqns(jaxpr):
        name = eqn.primitive.name
        if name == "while" and jaxpr_flops(eqn.params["body_jaxpr"]):
            return True
        if name in ("ffi_call", "wgmma", "tcgen05_mma"):
            return True
    return False
