"""A ``custom_partitioning`` runs through its own partitioner, which is asked what it will send."""

from __future__ import annotations

from dataclasses import replace

from shardplan.algorithms.collectives import own_transfers
from shardplan.algorithms.strategy import Strategy, algorithm
from shardplan.compat import Jaxpr
from shardplan.jaxprs.walk import counted_eqns
from shardplan.rules import TRAITS
from shardplan.rules.partitioned import ask, whole
from shardplan.rules.signature import OpSignature
from shardplan.rules.work import signature_of
from shardplan.sharding.axes import flat
from shardplan.sharding.traffic import ALL_GATHER, Transfer


@algorithm("custom_partitioning")
def custom_partitioning(strategy: Strategy) -> Strategy | None:
    """Accept only tilings that the partitioner takes as they are. XLA would reshard any others."""
    signature, tilings = strategy.signature, [*strategy.operands, *strategy.results]
    if strategy.uneven or not all(axis.is_whole for axis in flat(strategy.assignment)):
        return None  # a partitioner is told of neither padding nor sub-axes
    is_cut, inputs = any(strategy.assignment), len(strategy.operands)
    if (answer := ask(signature, tilings)) is not None:
        wanted, code = answer
        if is_cut and wanted != tilings:
            return None
        transfers = _written_in(code, signature)
        if not is_cut:  # it may shard its results all the same
            transfers += [
                Transfer.of(ALL_GATHER, flat(tiling), tensor.local_bytes(tiling), tensor.dtype)
                for tensor, tiling in zip(signature.results, wanted[inputs:])
                if any(tiling)
            ]
    elif is_cut and (strategy.mixes or ask(signature, whole(signature)) is not None):
        return None
    else:  # it answers only on real devices, so its rule is taken at its word
        transfers = strategy.all_reduces()
    return strategy.left_to_xla(transfers, "its own partitioner")


def _written_in(code: Jaxpr, signature: OpSignature) -> list[Transfer]:
    """The collectives in the code of one shard."""
    transfers: list[Transfer] = []
    for eqn, count in counted_eqns(code):
        if TRAITS[eqn.primitive.name].collective:
            inner = replace(signature_of(eqn), manual=signature.free)
            transfers += own_transfers(inner, tuple(whole(inner))) * count
    return transfers
