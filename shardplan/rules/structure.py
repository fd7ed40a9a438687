"""The boundary, constraints, links, and operations that talk to the host or to other shards."""

from __future__ import annotations

from shardplan.rules.registry import rule
from shardplan.rules.rule import OpClass, Rule, RuleBuilder
from shardplan.rules.signature import CONSTRAINT, EDGE, INPUT, LINK, OUTPUT, OpSignature
from shardplan.rules.traits import FusionClass, Traits, always, same_dims
from shardplan.sharding.axes import count
from shardplan.sharding.traffic import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER

_ALL_REDUCES = "psum psum_invariant pmax pmin pxor unreduced_psum unreduced_pmax unreduced_pmin"
_ALL_GATHERS = "all_gather all_gather_invariant all_gather_reduced"
_REDUCE_SCATTERS = "reduce_scatter unreduced_reduce_scatter pmax_scatter pmin_scatter"
_CASTS = "preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p"


@rule(INPUT)
@rule([OUTPUT, "pvary"], Traits(fusion=FusionClass.VIEW))
@rule(EDGE, Traits(reversed_dims=same_dims))
@rule(
    CONSTRAINT,
    Traits(fusion=FusionClass.VIEW, same_array=True, reversed_dims=same_dims, linear_in=((0,),)),
)
@rule(_ALL_REDUCES, Traits(collective=ALL_REDUCE))
@rule("ppermute pbroadcast", Traits(collective=PERMUTE))
@rule(_CASTS)
def identity(signature: OpSignature) -> Rule:
    """Every dimension passes through."""
    if len({tensor.shape for tensor in signature.tensors}) > 1:
        return RuleBuilder(signature).build()
    op_class = OpClass.EDGE if signature.name in (OUTPUT, EDGE) else OpClass.ELEMENTWISE
    return RuleBuilder(signature).across(range(len(signature.results[0].shape))).build(op_class)


@rule(LINK, Traits(reversed_dims=same_dims))
def link(signature: OpSignature) -> Rule:
    """A value passes through into, around and out of a body."""
    role, builder = signature.params["role"], RuleBuilder(signature)
    before, after = signature.operands[0].shape, signature.results[0].shape
    if role in ("slice", "stack"):  # the scanned dimension is read or written a step at a time
        for dim in range(min(len(before), len(after))):
            builder.factor([dim + (role == "slice")], [dim + (role == "stack")])
        return builder.build(OpClass.SLICING)
    if role in ("enter", "leave"):  # outside a shard_map, the manual axes are a major factor
        for dim, (axes, size) in enumerate(
            zip(signature.params["manual"], map(min, before, after))
        ):
            if axes:
                outside = ([dim], []) if role == "enter" else ([], [dim])
                builder.factor(*outside, size=count(axes), fixed=axes)
            builder.factor([dim], [dim], size=size)
        return builder.build(OpClass.EDGE)
    return builder.across(range(len(after))).build(OpClass.EDGE)


@rule(_ALL_GATHERS, Traits(collective=ALL_GATHER))
@rule(_REDUCE_SCATTERS, Traits(collective=REDUCE_SCATTER))
@rule("all_to_all ragged_all_to_all", Traits(collective=ALL_TO_ALL))
def collective(signature: OpSignature) -> Rule:
    """The dimensions that a tiled collective leaves alone pass through."""
    before, after = signature.operands[0].shape, signature.results[0].shape
    builder = RuleBuilder(signature)
    if len(before) == len(after) and len(signature.tensors) == 2 and signature.params.get("tiled"):
        keys = ("all_gather_dimension", "scatter_dimension", "split_axis", "concat_axis")
        changed = [signature.params.get(key) for key in keys]
        builder.across(dim for dim in range(len(before)) if dim not in changed)
    return builder.build()


@rule("pure_callback io_callback", Traits(host_result=True, sees_batch=always, runs_once=True))
def callback(signature: OpSignature) -> Rule:
    """The host needs all of each operand. Each device may be handed only its part of a result."""
    builder, shapes = RuleBuilder(signature), [tensor.shape for tensor in signature.results]
    for shape in dict.fromkeys(shapes if not signature.manual else ()):
        for dim, size in enumerate(shape):
            builder.factor([], [dim if each == shape else None for each in shapes], size=size)
    return builder.build()


@rule("debug_callback debug_print buffer_callback", Traits(sees_batch=always))
@rule("axis_index platform_index create_token after_all dce_sink inspect_sharding")
def whole(signature: OpSignature) -> Rule:
    """Needs all of each operand, or has none."""
    return RuleBuilder(signature).build()
