"""Operations that make, relabel or shift elements without computing on them."""

from __future__ import annotations

import math
from dataclasses import replace

from shardplan.rules.registry import rule
from shardplan.rules.rule import Kind, OpClass, Rule, RuleBuilder
from shardplan.rules.signature import CONSTANT, OpSignature
from shardplan.rules.traits import FusionClass, Traits

_REPEATED = Traits(fusion=FusionClass.REPEATED)
_SHUFFLE = Traits(fusion=FusionClass.SHUFFLE, moves=True)


@rule(
    "iota", replace(_REPEATED, folds_constants=True, xla_knows_positions=True, xla_propagates=True)
)
@rule("empty", _REPEATED)
@rule(["empty2", CONSTANT])
def source(signature: OpSignature) -> Rule:
    """Each device can make its own shard."""
    builder = RuleBuilder(signature)
    for dim in range(len(signature.results[0].shape)):
        builder.factor(
            [],
            [dim],
            positional=signature.name == CONSTANT or dim == signature.params.get("dimension"),
        )
    return builder.build()


def _broadcast_dims(signature: OpSignature, dims: frozenset[int]) -> frozenset[int]:
    return frozenset(int(signature.params["broadcast_dimensions"][dim]) for dim in dims)


@rule(
    "broadcast_in_dim",
    replace(
        _REPEATED,
        moves=True,
        folds_constants=True,
        reversed_dims=_broadcast_dims,
        xla_propagates=True,
        linear_in=((0,),),
    ),
)
def broadcast(signature: OpSignature) -> Rule:
    """Kept dimensions pass through, and new ones can be sharded freely."""
    before, after = signature.operands[0].shape, signature.results[0].shape
    sources = {int(to): dim for dim, to in enumerate(signature.params["broadcast_dimensions"])}
    builder = RuleBuilder(signature)
    for dim, size in enumerate(after):
        kept = dim in sources and before[sources[dim]] == size
        builder.factor([sources[dim] if kept else None], [dim])
    return builder.build(OpClass.BROADCAST)


@rule("tile", replace(_REPEATED, moves=True))
def tile(signature: OpSignature) -> Rule:
    """A repeated dimension is the repeats times the operand's dimension."""
    builder = RuleBuilder(signature)
    for dim, repeats in enumerate(signature.params["reps"]):
        if repeats > 1:
            builder.factor([], [dim], size=int(repeats))
        builder.factor([dim], [dim])
    return builder.build(OpClass.BROADCAST)


def _transposed_dims(signature: OpSignature, dims: frozenset[int]) -> frozenset[int]:
    return frozenset(map(signature.params["permutation"].index, dims))


@rule(
    "transpose",
    replace(
        _SHUFFLE,
        read_through=True,
        same_array=True,
        reversed_dims=_transposed_dims,
        xla_propagates=True,
        linear_in=((0,),),
    ),
)
def transpose(signature: OpSignature) -> Rule:
    """Every dimension passes through."""
    builder = RuleBuilder(signature)
    for to, dim in enumerate(signature.params["permutation"]):
        builder.factor([dim], [to])
    return builder.build(OpClass.RELABEL)


def _reshaped_dims(signature: OpSignature, dims: frozenset[int]) -> frozenset[int]:
    """Follow ``dims`` through a reshape that only adds or removes dimensions of size one."""
    before, after = signature.operands[0].shape, signature.results[0].shape
    old, new = ([d for d, size in enumerate(shape) if size > 1] for shape in (before, after))
    same_order = signature.name == "squeeze" or signature.params["dimensions"] is None
    if same_order and [before[d] for d in old] == [after[d] for d in new]:
        return frozenset(to for dim, to in zip(old, new) if dim in dims)
    return frozenset()


@rule(
    "reshape squeeze",
    Traits(
        fusion=FusionClass.VIEW,
        moves=True,
        folds_constants=True,
        same_array=True,
        reversed_dims=_reshaped_dims,
        linear_in=((0,),),
    ),
)
def reshape(signature: OpSignature) -> Rule:
    """The factors that both shapes share, major first, pass through; the rest stay whole."""
    before, after = signature.operands[0].shape, signature.results[0].shape
    order = (signature.name == "reshape" and signature.params["dimensions"]) or range(len(before))
    old = [[dim, before[dim]] for dim in order if before[dim] > 1]
    new = [[dim, size] for dim, size in enumerate(after) if size > 1]
    builder = RuleBuilder(signature)
    while old:
        shared = math.gcd(old[0][1], new[0][1])
        if shared > 1:
            builder.factor([old[0][0]], [new[0][0]], size=shared)
            for side in (old, new):
                side[0][1] //= shared
                if side[0][1] == 1:
                    side.pop(0)
            continue
        # Out of step: nothing is shared until both sides have covered the same elements.
        covered_old = covered_new = 1
        while covered_old == 1 or covered_old != covered_new:
            if covered_old <= covered_new:
                dim, size = old.pop(0)
                builder.factor([dim], [], Kind.REPLICATION, size=size)
                covered_old *= size
            else:
                dim, size = new.pop(0)
                builder.factor([], [dim], Kind.REPLICATION, size=size)
                covered_new *= size
    return builder.build(OpClass.RELABEL)


@rule("stack unstack", _SHUFFLE)
def stack(signature: OpSignature) -> Rule:
    """The stacked dimension stays whole; the others pass through."""
    axis, builder = signature.params["axis"], RuleBuilder(signature)
    part = signature.operands[0] if signature.name == "stack" else signature.results[0]
    for dim in range(len(part.shape)):
        stacked = dim + (dim >= axis)
        before, after = (dim, stacked) if signature.name == "stack" else (stacked, dim)
        builder.factor([before] * len(signature.operands), [after] * len(signature.results))
    return builder.build()


def _reversed_again(signature: OpSignature, dims: frozenset[int]) -> frozenset[int]:
    return dims ^ frozenset(map(int, signature.params["dimensions"]))


@rule(
    "slice",
    Traits(fusion=FusionClass.PARTIAL_READ, moves=True, read_through=True, folds_constants=True),
)
@rule("pad concatenate split rotate", _SHUFFLE)
@rule("rev", replace(_SHUFFLE, reversed_dims=_reversed_again))
def shift(signature: OpSignature) -> Rule:
    """Along some dimensions elements change position, and so may change shard."""
    builder = RuleBuilder(signature)
    whole = (
        signature.results[0]
        if signature.name in ("concatenate", "rotate")
        else signature.operands[0]
    )
    for dim, size in enumerate(whole.shape):
        moves = shifts_along(signature, dim)
        kind = Kind.PERMUTATION if moves else Kind.PASS
        builder.across([dim], kind, size=size, reversed=moves and signature.name == "rev")
    return builder.build()


def shifts_along(signature: OpSignature, dim: int) -> bool:
    if signature.name == "rev":
        return dim in signature.params["dimensions"]
    if signature.name == "rotate":
        return dim == signature.params["dim"]
    if signature.name == "pad":
        return any(signature.params["padding_config"][dim])
    return len({tensor.shape[dim] for tensor in signature.tensors}) > 1
