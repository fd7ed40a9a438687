"""``custom_partitioning``: a routine that brings its own partitioner, and often its own rule."""

from __future__ import annotations

from collections.abc import Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from shardplan import compat
from shardplan.compat import Jaxpr
from shardplan.errors import ShardplanError
from shardplan.jaxprs.source import line_of
from shardplan.log import LOGGER
from shardplan.rules.registry import rule
from shardplan.rules.rule import Factor, Kind, Rule, RuleBuilder
from shardplan.rules.signature import OpSignature
from shardplan.rules.traits import LocalShapes, Traits, always
from shardplan.rules.work import hides_flops, jaxpr_flops
from shardplan.sharding.axes import Axes, Tiling
from shardplan.sharding.notation import bind
from shardplan.sharding.partition_spec import from_partition_spec


def _mesh(signature: OpSignature) -> AbstractMesh:
    """The mesh to show the partitioner: the traced one, if that only adds axes of size one."""
    sizes = {axis.name: axis.size for axis in signature.manual + signature.free}
    traced = dict(compat.mesh_of(signature.eqn).shape)
    if {name: size for name, size in traced.items() if size > 1} == sizes:
        sizes = traced
    return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def ask(signature: OpSignature, offered: Sequence[Tiling]) -> tuple[list[Tiling], Jaxpr] | None:
    """The tilings that the partitioner wants when it is offered these, and a shard's code.

    None if it fails: it may refuse these tilings, or need real devices.
    """
    mesh = _mesh(signature)
    specs = [PartitionSpec(*(tuple(a.name for a in axes) or None for axes in t)) for t in offered]
    try:
        wanted, code = compat.partitioner_answer(signature.eqn, mesh, specs)
        return [
            bind(from_partition_spec(spec), mesh.shape, len(tensor.shape), "A partitioner").tiling
            for spec, tensor in zip(wanted, signature.tensors)
        ], code
    except Exception as error:  # it is the user's code, and XLA reports what it raises there
        LOGGER.debug("a partitioner gave no answer for %s: %r", specs, error)
        return None


def whole(signature: OpSignature) -> list[Tiling]:
    return [((),) * len(tensor.shape) for tensor in signature.tensors]


def _flops(signature: OpSignature, local: LocalShapes) -> float:
    return jaxpr_flops(signature.params["call"]) / local.devices


_TRAITS = Traits(
    flops=_flops,
    flops_unknown=lambda signature: hides_flops(signature.params["call"]),
    decides=True,
    has_partitioner=True,
    holds_shapes=True,
    sees_batch=always,
)


@rule("custom_partitioning", _TRAITS)
def custom_partitioning(signature: OpSignature) -> Rule:
    """Its own ``sharding_rule``. Without one, the dimensions that its partitioner shards alike."""
    if not signature.free:
        return RuleBuilder(signature).build()
    try:
        declared = compat.declared_rule(signature.eqn, _mesh(signature))
    except ValueError as error:
        raise ShardplanError(
            f"{line_of(signature.eqn) or 'A call'}: the sharding_rule of this custom_partitioning "
            f"does not fit its arrays: {error}. Mend the rule given to def_partition."
        ) from error
    except (AttributeError, KeyError):  # a function that needs real devices, or a key's dtype
        declared = None
    if declared is None:
        return _probed(signature)
    kinds = {
        **dict.fromkeys(declared.reduction, Kind.REDUCTION),
        **dict.fromkeys(declared.permutation, Kind.PERMUTATION),
        **dict.fromkeys(declared.need_replication, Kind.REPLICATION),
    }
    factors = tuple(Factor(size, kinds.get(f, Kind.PASS)) for f, size in enumerate(declared.sizes))
    inputs = len(signature.operands)
    return Rule(declared.mappings[:inputs], declared.mappings[inputs:], factors)


def _probed(signature: OpSignature) -> Rule:
    """Offer each mesh axis on each dimension of each operand, and see where the answer has it."""
    builder, inputs = RuleBuilder(signature), len(signature.operands)
    taken: set[tuple[int, int]] = set()
    for operand, tensor in enumerate(signature.operands):
        for dim, size in enumerate(tensor.shape):
            for axis in signature.free:
                if (operand, dim) in taken or size % axis.size:
                    continue
                dims = _followers(signature, operand, dim, (axis,))
                places = {(t, d) for t, d in enumerate(dims) if d is not None}
                if (operand, dim) in places and not places & taken:
                    taken |= places
                    returned = any(t >= inputs for t, _ in places)
                    builder.factor(
                        dims[:inputs],
                        dims[inputs:],
                        Kind.PASS if returned else Kind.REDUCTION,
                        size=min(signature.tensors[t].shape[d] for t, d in places),
                    )
    is_silent = not taken and ask(signature, whole(signature)) is None
    return builder.build(origin="unknown" if is_silent else "built-in")


def _followers(signature: OpSignature, operand: int, dim: int, axes: Axes) -> list[int | None]:
    """The dimension of each tensor that gets ``axes`` when one dimension of an operand has them.

    A partitioner may follow its results instead, so the offer is then made again with ``axes``
    also on every equal dimension in that place.
    """
    size = signature.operands[operand].shape[dim]
    alike = [
        t for t, tensor in enumerate(signature.tensors) if tensor.shape[dim : dim + 1] == (size,)
    ]
    for holders in ([operand], alike):
        offered = [
            tuple(axes if t in holders and d == dim else () for d in range(len(tensor.shape)))
            for t, tensor in enumerate(signature.tensors)
        ]
        answer = ask(signature, offered)
        if answer is not None and answer[0][operand][dim] == axes:
            return [tiling.index(axes) if axes in tiling else None for tiling in answer[0]]
    return []
