"""The primitives that run other jaxprs: calls, loops, branches and ``shard_map``."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from shardplan import compat

FLATTENED_CALLS = frozenset(["jit", "closed_call", "call", "eval_jaxpr"])
"""Calls with no meaning of their own, whose signature emission may change."""

CUSTOM_DERIVATIVES = frozenset(["custom_jvp_call", "custom_vjp_call"])
KEPT_CALLS = CUSTOM_DERIVATIVES | frozenset(
    [
        "custom_vmap_call",
        "custom_linear_solve",
        "linear_call",
        "remat2",
        "remat_opt",
        "composite",
        "xla_metadata_call",
        "compute_on",
    ]
)
"""Calls that stay as they are around a planned body."""

CONTROL_FLOW = frozenset(["scan", "while", "cond", "shard_map"])
WITH_BODIES = FLATTENED_CALLS | KEPT_CALLS | CONTROL_FLOW


def bodies(eqn: compat.Eqn) -> list[compat.Jaxpr]:
    """The jaxprs that run when ``eqn`` runs. Only the primitives in ``WITH_BODIES`` have any."""
    if eqn.primitive.name not in WITH_BODIES:
        return []
    params = eqn.params
    match eqn.primitive.name:
        case "while":
            return [params["cond_jaxpr"], params["body_jaxpr"]]
        case "cond":
            return list(params["branches"])
        case "custom_linear_solve":
            return [params["jaxprs"].solve]
    return [params[_body_key(params)]]


def with_bodies(eqn: compat.Eqn, new: Sequence[compat.Jaxpr]) -> dict[str, Any]:
    """The parameters of ``eqn`` with other :func:`bodies`."""
    params = eqn.params
    match eqn.primitive.name:
        case "while":
            return params | {"cond_jaxpr": new[0], "body_jaxpr": new[1]}
        case "cond":
            return params | {"branches": tuple(new)}
        case "custom_linear_solve":
            return params | {"jaxprs": params["jaxprs"]._replace(solve=new[0])}
    return params | {_body_key(params): new[0]}


def map_bodies(eqn: compat.Eqn, change: Callable[..., compat.Jaxpr], *more: Any) -> compat.Eqn:
    """Replace the bodies by ``map(change, bodies, *more)``. If none changes, ``eqn`` stays."""
    old = bodies(eqn)
    new = list(map(change, old, *more))
    return eqn if all(map(operator.is_, old, new)) else eqn.replace(params=with_bodies(eqn, new))


def _body_key(params: dict[str, Any]) -> str:
    return next(key for key, value in params.items() if compat.is_jaxpr(value))
