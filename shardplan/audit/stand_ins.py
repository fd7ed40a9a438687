"""Stand-ins for an accelerator's kernels, in a program that is compiled for simulated devices.

The CPU compiler refuses a TPU kernel, turns an interpreted one into a loop of unknown length, and
multiplies a ragged product's rows by every group. None of that happens on the chip. Inside a
``shard_map`` the partitioner leaves a kernel alone, so an opaque call that states the kernel's
FLOPs gives the same collectives, and the right work.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any

import jax

from shardplan import compat
from shardplan.graph.ir import Graph
from shardplan.rules import TRAITS
from shardplan.rules.signature import OpSignature, Tensor
from shardplan.rules.traits import LocalShapes
from shardplan.trace.expectations import fill_in

StandIns = dict[compat.Primitive, Callable[..., Any]]


def stand_ins(graph: Graph) -> StandIns:
    """A lowering for each kind of kernel that only ever runs on one device's shards."""
    signatures = [op.signature for op in graph.ops if op.signature.eqn is not None]
    kernels = [each for each in signatures if TRAITS[each.name].ragged_dims is not None]
    partitioned = {each.name for each in kernels if each.free or each.eqn.effects}
    return {
        each.eqn.primitive: functools.partial(_opaque_call, each.name)
        for each in kernels
        if each.name not in partitioned
    }


def _opaque_call(name: str, context: Any, /, *values: Any, **params: Any) -> Any:
    operands, results = (
        tuple(Tensor(aval.shape, aval.dtype, aval.dtype.itemsize) for aval in avals)
        for avals in (context.avals_in, context.avals_out)
    )
    signature, traits = OpSignature(name, params, operands, results, ()), TRAITS[name]
    assert traits.flops is not None and traits.ragged_dims is not None
    flops = traits.flops(signature, LocalShapes(tuple(t.shape for t in signature.tensors), 1))
    if traits.ragged_dims(signature):
        flops *= fill_in(compat.metadata_in_lowering(context)) or 1
    estimate = json.dumps({"flops": round(flops)})
    lowering = jax.ffi.ffi_lowering("shardplan_kernel", api_version=2, backend_config=estimate)
    return lowering(context, *values)
