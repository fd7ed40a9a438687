"""Read the rewrites of a plan of an earlier format in the terms of the present one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs import calls
from shardplan.jaxprs.walk import equations
from shardplan.record.schema import Record
from shardplan.rewrite import Rewrites
from shardplan.rewrite.lanes import only_adds_up, scans_of
from shardplan.rules.registry import RULES, names

_LISTED_WITHOUT_RULE = calls.FLATTENED_CALLS | names("""
    custom_jvp_call custom_linear_solve remat2 scan while cond optimization_barrier reshard
""")
_NEVER_LISTED = names("""
    pure_callback io_callback debug_callback debug_print buffer_callback rng_uniform
    rng_bit_generator nonbatchable nondifferentiable_backward nontraceable announce_jaxpr
    select_if_vmap unvmap_all unvmap_any unvmap_max
""")


def rewrites_of(record: Record, jaxpr: Jaxpr) -> Rewrites:
    """Format 2 counts only some of the scans when it says which run in lanes."""
    rewrites = record.rewrites
    if record.header.counts_all_scans or not rewrites.lanes:
        return rewrites
    places = [index for index, scan in enumerate(scans_of(jaxpr)) if _is_counted(scan)]
    return replace(
        rewrites, lanes=tuple((places[k], lanes) for k, lanes in rewrites.lanes if k < len(places))
    )


def _is_counted(scan: Eqn) -> bool:
    def has_type(dtype: Any) -> bool:
        return jnp.issubdtype(dtype, jnp.number) and dtype.itemsize > 1 and dtype != jnp.float16

    for eqn in equations(scan.params["jaxpr"]):
        name = eqn.primitive.name
        if name not in _LISTED_WITHOUT_RULE and (name not in RULES or name in _NEVER_LISTED):
            return False
        if eqn.effects or any(compat.is_rbg_key(atom.aval) for atom in eqn.invars):
            return False
        branches = calls.bodies(eqn) if name in ("cond", "while") else ()
        if any(e.primitive.name == "while" for body in branches for e in equations(body)):
            return False
    return only_adds_up(scan, has_type)
