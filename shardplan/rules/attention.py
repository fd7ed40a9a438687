"""cuDNN's fused attention, which ``jax.nn.dot_product_attention`` can lower to."""

from __future__ import annotations

import math

from shardplan.rules.registry import rule
from shardplan.rules.rule import Kind, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import LocalShapes, Traits
from shardplan.sharding.axes import Shape

_FORWARD = "query key value bias length length unused unused unused unused"
_ROLES = {
    "dot_product_attention_fwd_wrapper": (_FORWARD, "query statistics"),
    "dot_product_attention_bwd_wrapper": (
        f"{_FORWARD} statistics query query",
        "query key value bias",
    ),
}
"""What each operand and result is shaped like. An optional one that is absent is empty."""


def _flops(signature: OpSignature, local: LocalShapes) -> float:
    params, (query, key, value) = signature.params, local.shapes[:3]
    along = 1 if params["layout"] == 0 else 2
    return attention_flops(
        query,
        key,
        value,
        lengths=(query[along], key[along]),
        is_causal=getattr(params["mask_type"], "name", "").endswith("CAUSAL"),
        window=params["sliding_window_length"] or 0,
        is_backward="bwd" in signature.name,
    )


def attention_flops(
    *shapes: Shape, lengths: tuple[int, int], is_causal: bool, window: int, is_backward: bool
) -> float:
    """Count two products forward and five backward, over the keys that are not masked.

    ``shapes`` are the query's, the key's and the value's. A ``window`` of 0 stands for none.
    """
    (query, key, value), (queries, keys) = shapes, lengths
    seen = _mean_keys(queries, min(keys, window or keys)) if is_causal else keys
    of_keys, of_values = (3, 2) if is_backward else (1, 1)
    return 2 * math.prod(query[:-1]) * seen * (of_keys * key[-1] + of_values * value[-1])


def _mean_keys(queries: int, window: float) -> float:
    """The mean number of keys that a causal query sees, with at most ``window`` each."""
    window = min(window, queries)
    return window - window * window / (2 * queries)


def _drops_out(signature: OpSignature) -> bool:
    """Whether the call has dropout, whose mask cuDNN would draw differently on a shard."""
    return bool(signature.params.get("dropout_rate"))


_TRAITS = Traits(
    flops=_flops, tuned=True, decides=True, sees_batch=_drops_out, trusts_operands=True
)


@rule(_ROLES, _TRAITS, takes_empty_arrays=True)
def attention(signature: OpSignature) -> Rule:
    """The batch and the heads pass through. Packed, paged and modified attention stay whole."""
    operands, results = (roles.split() for roles in _ROLES[signature.name])
    arrays = [(role, t.shape) for role, t in zip(operands + results, signature.tensors)]
    inputs, builder = len(operands), RuleBuilder(signature)
    is_modified = any(0 not in shape for role, shape in arrays if role == "unused")
    if len(signature.operands) != inputs or is_modified or _drops_out(signature):
        return builder.build()
    heads = 2 if signature.params["layout"] == 0 else 1  # BTNH or BNTH
    query, key = signature.operands[0].shape, signature.operands[1].shape
    sums_bias = len(signature.results) == 4

    def factor(places: dict[str, int], length: int, size: int, kind: Kind = Kind.PASS) -> None:
        dims = [None if 0 in shape else places.get(role) for role, shape in arrays]
        if dims[3] is not None and arrays[3][1][dims[3]] != length:  # the bias is broadcast
            if sums_bias:
                return
            dims[3] = None
        builder.factor(dims[:inputs], dims[inputs:], kind, size=size)

    by_query = {"query": heads, "bias": 1, "statistics": 1}
    factor(dict.fromkeys([*by_query, "key", "value", "length"], 0), query[0], query[0])
    factor(by_query | {"key": heads, "value": heads}, query[heads], key[heads])
    if query[heads] > key[heads]:  # the heads of one group share a key, and so stay together
        factor(by_query, query[heads], query[heads] // key[heads], Kind.REPLICATION)
    return builder.build()
