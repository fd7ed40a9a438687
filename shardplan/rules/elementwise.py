"""Operations that treat each element alone."""

from __future__ import annotations

from dataclasses import replace

from shardplan.rules.registry import rule
from shardplan.rules.rule import OpClass, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import FusionClass, Traits, same_dims

_ARITHMETIC = """
    abs acos acosh acospi and asin asinh asinpi atan atan2pi atanh atanpi bessel_i0e bessel_i1e
    ceil clz complex cosh cospi digamma eq eq_to exp2m1 floor fma fmuladd ge gt imag
    integer_pow is_finite le le_to lgamma log2 log2p1 lt lt_to mulhi ne nextafter
    not one_minus_square or philox2x32 philox4x32 polygamma polynomial population_count
    random_clone real reduce_precision round select_n shift_left shift_right_arithmetic
    shift_right_logical sign sinh sinpi square tanpi threefry2x32 threefry4x32
    xla_metadata_value xor zeta
"""
_TRANSCENDENTAL = """
    atan2 cbrt cos erf erf_inv erfc exp exp2 expm1 log log1p logistic pow rem rsqrt sin sqrt
    tan tanh
"""
_ITERATIVE = "igamma igammac igamma_grad_a random_gamma_grad regularized_incomplete_beta"
"""The primitives that loop until all elements converge. XLA would ask all devices each trip."""

_FUSED = Traits(fusion=FusionClass.ELEMENTWISE, folds_constants=True)
_SAME_ARRAY = replace(_FUSED, same_array=True, reversed_dims=same_dims, linear_in=((0,),))
_VIEW = Traits(fusion=FusionClass.VIEW, folds_constants=True)


@rule(_ARITHMETIC, _FUSED)
@rule("clamp max min", replace(_FUSED, selects=True))
@rule(_TRANSCENDENTAL, replace(_FUSED, transcendental=True))
@rule(_ITERATIVE, replace(_FUSED, xla_gathers=True, may_hang=True))
@rule("add add_any", replace(_FUSED, adds=True, linear_in=((0, 1),)))
@rule("sub", replace(_FUSED, linear_in=((0, 1),)))
@rule("mul", replace(_FUSED, linear_in=((0,), (1,))))
@rule("div", replace(_FUSED, transcendental=True, linear_in=((0,),), rounds_integers=True))
@rule("neg", replace(_FUSED, linear_in=((0,),)))
@rule("conj", replace(_FUSED, reversed_dims=same_dims))
@rule("copy", _SAME_ARRAY)
@rule("convert_element_type", replace(_SAME_ARRAY, casts=True))
@rule("stop_gradient", replace(_VIEW, same_array=True, reversed_dims=same_dims))
@rule("name", replace(_VIEW, same_array=True, linear_in=((0,),)))
@rule("stage", _VIEW)
@rule("shard_alike", Traits(fusion=FusionClass.VIEW))
@rule("device_put", Traits(crosses_host_link=True))  # all others have become constraints
@rule("layout_constraint relayout with_memory_space_constraint")
def elementwise(signature: OpSignature) -> Rule:
    """Every dimension passes through. An operand may be a scalar, or be broadcast."""
    builder = RuleBuilder(signature)
    for dim, size in enumerate(signature.results[0].shape):
        operands = [dim if t.shape[dim : dim + 1] == (size,) else None for t in signature.operands]
        builder.factor(operands, [dim] * len(signature.results), size=size)
    return builder.build(OpClass.ELEMENTWISE)


@rule("bitcast_convert_type", Traits(fusion=FusionClass.SHUFFLE))
@rule("random_wrap random_unwrap", Traits(fusion=FusionClass.VIEW))
@rule("to_edtype from_edtype")
def reinterpret(signature: OpSignature) -> Rule:
    """A change of element width adds or removes a last dimension, which stays whole."""
    before, after = (len(tensor.shape) for tensor in signature.tensors)
    op_class = OpClass.ELEMENTWISE if before == after else OpClass.OTHER
    return RuleBuilder(signature).across(range(min(before, after))).build(op_class)
