"""The primitives that Equinox defines, which Diffrax, Lineax and Optimistix loop with."""

from __future__ import annotations

from dataclasses import replace

import jax.numpy as jnp

from shardplan.rules.elementwise import elementwise
from shardplan.rules.registry import rule
from shardplan.rules.rule import OpClass, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.structure import identity, whole
from shardplan.rules.traits import Traits, always

_SEES_BATCH = Traits(sees_batch=always)

rule(
    "nonbatchable nondifferentiable_backward nontraceable announce_jaxpr",
    replace(_SEES_BATCH, only_marks=True),
)(identity)
rule("select_if_vmap", _SEES_BATCH)(elementwise)
rule("unvmap_all unvmap_any", replace(_SEES_BATCH, votes=True))(whole)
rule("unvmap_max", _SEES_BATCH)(whole)


@rule("maybe_set", Traits(expands=True))
def maybe_set(signature: OpSignature) -> Rule:
    """Planned as the ``xs.at[i].set(x)`` that it lowers to."""
    _, array, row, *indices = signature.operands
    builder = RuleBuilder(signature)
    plain = all(not i.shape and jnp.issubdtype(i.dtype, jnp.integer) for i in indices)
    if plain and indices and signature.params["i_treedef"].num_leaves == len(indices):
        for dim in range(len(row.shape) * (row.shape == array.shape[len(indices) :])):
            builder.factor([None, len(indices) + dim, dim], [len(indices) + dim])
    return builder.build(OpClass.SLICING)
