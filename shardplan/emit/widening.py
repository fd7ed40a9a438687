"""Widen the bfloat16 operands of a product whose result is float32, for the CPU backend.

That backend widens them anyway, but in JAX 0.10 it misses some layouts and then cannot run them.
Microbatches and pipelines make such a product of every bfloat16 gradient.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr
from shardplan.jaxprs.rebuild import map_eqns


def with_wide_products(jaxpr: Jaxpr) -> Jaxpr:
    return map_eqns(jaxpr, _widened)


def _widened(eqn: Eqn) -> Eqn:
    if eqn.primitive.name != "dot_general":
        return eqn
    dtypes = [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    if dtypes != [jnp.bfloat16, jnp.bfloat16, jnp.float32]:
        return eqn

    def product(*operands: jax.Array) -> jax.Array:
        return eqn.primitive.bind(*(x.astype(jnp.float32) for x in operands), **eqn.params)

    (call,) = compat.traced_in_place_of(eqn, jax.jit(product)).eqns
    return call.replace(eqn.invars, eqn.outvars, source_info=eqn.source_info)
