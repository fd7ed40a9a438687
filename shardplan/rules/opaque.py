"""JAX's primitives that have no factor rule, and why, and the operations of foreign modules."""

from __future__ import annotations

from shardplan.jaxprs.calls import WITH_BODIES
from shardplan.rules.custom import written_rule
from shardplan.rules.registry import describe, names, rule
from shardplan.rules.rule import Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import Traits, always

describe("ffi_call", Traits(landmark=True, trusts_operands=True))
describe("call_exported", Traits(holds_shapes=True))


def _is_custom_call(signature: OpSignature) -> bool:
    return not signature.params["target_name"].startswith(("stablehlo.", "chlo."))


@rule(
    "stablehlo",
    Traits(
        flops_unknown=_is_custom_call,
        decides=True,
        xla_gathers=True,
        holds_shapes=True,
        sees_batch=always,
    ),
)
def kept(signature: OpSignature) -> Rule:
    """An operation of an exported module that is no primitive. A batch passes through."""
    if signature.params["rule"] is None:
        return RuleBuilder(signature).build(origin="unknown")
    return written_rule(signature, signature.params["rule"])


REASONS: dict[str, frozenset[str]] = {
    "Planned through its body, or through each operand alone.": WITH_BODIES
    | {"optimization_barrier"},
    "Rewritten to a pin or to other primitives before planning.": names("""
        reshard call_hi_primitive
    """),
    "Refs are turned into array operations before planning.": names("""
        accum_grad_in_ref addupdate empty_ref free_ref freeze get swap new_ref run_state pin unpin
        create_linear
    """),
    "Only its author knows its rule; give one with `register_rule`.": names("""
        ffi_call core_map mpmd_map cudnn_fusion tpu_custom_call fused_call
    """),
    "Planned through the operations of its module.": names("call_exported"),
    "Occurs only inside a Pallas kernel.": names("""
        broadcast_to delay get_global masked_load masked_swap multiple_of num_programs program_id
        run_scoped semaphore_read semaphore_signal semaphore_wait jaxpr_call einshape_lo reciprocal
    """),
    "Occurs only inside a program of GPU runtime commands, for one device.": names("""
        thunky.all_gather thunky.all_reduce thunky.all_to_all thunky.async_done thunky.async_start
        thunky.call_jax thunky.call_thunky_nested thunky.collective_group
        thunky.collective_permute thunky.cond thunky.copy thunky.custom_call
        thunky.inline_constant thunky.memset thunky.memzero thunky.ptx_kernel
        thunky.reduce_scatter thunky.while
    """),
    "Occurs only while JAX transforms or lowers a function, never in a finished jaxpr.": names("""
        call_hi_primitive_linearized custom_jvp_call_jaxpr custom_lin iota_2x32_shape unreachable
        box_get box_set new_box log_extend log_read new_log tie zeros_like dot_product_attention_bwd
        dot_product_attention_fwd dot_product_attention_fp8_bwd dot_product_attention_fp8_fwd
    """),
    "Belongs to symbolic shapes or to `checkify`, which must be applied first.": names("""
        check dim_as_value dimension_size shape_assertion
    """),
    "A cuDNN call for FP8 attention or an LSTM; give a rule with `register_rule`.": names("""
        dot_product_attention_fp8_bwd_wrapper dot_product_attention_fp8_fwd_wrapper rnn_bwd rnn_fwd
    """),
    "Orders the operations of its body, which reshards between them would upset.": names("""
        program_order
    """),
    "Moves arrays between processes; call it outside the planned function.": names("""
        global_array_to_host_local_array host_local_array_to_global_array
    """),
    "Half of an asynchronous operation. Its future has no shape to shard.": names("""
        compute_on_done dynamic_update_slice_async_done dynamic_update_slice_async_start
    """),
    "Half of an asynchronous or point-to-point transfer inside a `shard_map`.": names("""
        all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
        pbroadcast_done pbroadcast_dynamic pbroadcast_start ppermute_done ppermute_start precv
        psend psum_done psum_invariant_start psum_start reduce_scatter_done reduce_scatter_start
        unreduced_psum_start unreduced_reduce_scatter_start
    """),
}

NEVER_EXPANDED = frozenset().union(*REASONS.values()) - {"call_exported"}
"""Any other primitive with no rule is planned as what it lowers to."""
