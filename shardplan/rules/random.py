"""Random keys and bits."""

from __future__ import annotations

from dataclasses import replace

from shardplan import compat
from shardplan.rules.registry import rule
from shardplan.rules.rule import Kind, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import FusionClass, Traits, always


def _is_counter_based(signature: OpSignature) -> bool:
    """Whether each output depends on its key and position alone. Not so for ``rbg`` keys."""
    return not any(map(compat.is_rbg_key, signature.tensors))


def _derives_from_bits(signature: OpSignature) -> bool:
    """An ``unsafe_rbg`` key is split by drawing bits, and a plain ``rbg`` key by threefry."""
    key = signature.results[0]
    return compat.is_rbg_key(key) and not compat.derives_with_threefry(key)


_KEYED = Traits(sees_batch=lambda signature: not _is_counter_based(signature))
_DERIVED = Traits(sees_batch=_derives_from_bits)


@rule("random_bits", replace(_KEYED, fusion=FusionClass.SHUFFLE, xla_knows_positions=True))
@rule("random_split", replace(_DERIVED, xla_knows_positions=True))
@rule("raw_bits", replace(_KEYED, xla_knows_positions=True))
def draw(signature: OpSignature) -> Rule:
    """Keys pass through, and each shard draws its own part, unless the keys are ``rbg``."""
    keys, builder = len(signature.operands[0].shape), RuleBuilder(signature)
    builder.across(range(keys), Kind.PASS if _is_counter_based(signature) else Kind.REPLICATION)
    with signature.eqn.ctx.manager:  # it is lowered in the mode that it was traced in
        is_partitionable = compat.threefry_is_partitionable()
    if _is_counter_based(signature) and is_partitionable:
        for dim in range(keys, len(signature.results[0].shape)):
            builder.factor([], [dim] * len(signature.results), positional=True)
    return builder.build()


@rule("random_seed random_fold_in", _DERIVED)
def derive(signature: OpSignature) -> Rule:
    """Elementwise on keys, unless they are ``rbg``."""
    builder = RuleBuilder(signature)
    kind = Kind.PASS if _is_counter_based(signature) else Kind.REPLICATION
    for dim, size in enumerate(signature.results[0].shape):
        operands = [dim if t.shape[dim : dim + 1] == (size,) else None for t in signature.operands]
        builder.factor(operands, [dim], kind, size=size)
    return builder.build()


@rule("random_gamma random_poisson", replace(_KEYED, expands=True, may_hang=True))
def rejection_sample(signature: OpSignature) -> Rule:
    """Planned as the loop that it lowers to. With ``rbg`` keys it stays whole."""
    builder = RuleBuilder(signature)
    for dim, size in enumerate(signature.results[0].shape):
        follows = signature.operands[1].shape[dim : dim + 1] == (size,)
        builder.factor([None, dim if follows else None], [dim], Kind.REPLICATION)
    return builder.build()


@rule("rng_uniform", Traits(sees_batch=always, runs_once=True))
@rule("rng_bit_generator", Traits(sees_batch=always))
def generator(signature: OpSignature) -> Rule:
    """XLA's own generators give other bits in pieces, so every device draws them all."""
    return RuleBuilder(signature).build()
