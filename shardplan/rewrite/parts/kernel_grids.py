"""A Pallas kernel on a part: the same kernel and blocks, on a shorter grid."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from shardplan import compat
from shardplan.compat import Eqn
from shardplan.rules.grids import Walk, independent_walks, reads_position, walk_along
from shardplan.rules.rule import Rule
from shardplan.rules.signature import OpSignature
from shardplan.rules.work import signature_of

Dims = Sequence[int | None]
"""The dimension that is cut in each operand and result."""


def most_parts(signature: OpSignature, rule: Rule, dims: Dims) -> int:
    """The number that the parts must divide. It is 1 if no axis of the grid walks ``dims``."""
    walks = _walks(signature, dims)
    if rule.origin == "user":  # whose word it is that the steps are independent
        walks = [walk for walk in walks if not reads_position(signature.params, walk.axis)]
    else:
        walks = [walk for walk in walks if walk in independent_walks(signature)]
    return walks[0].size if len(walks) == 1 == len(_walks(signature, dims)) else 1


def _walks(signature: OpSignature, dims: Dims) -> list[Walk]:
    axes = range(len(signature.params["grid_mapping"].grid))
    walks = (walk_along(signature, axis) for axis in axes)
    return [walk for walk in walks if walk is not None and walk.dims == tuple(dims)]


def shorter(eqn: Eqn, dims: Dims, avals: Sequence[Any], parts: int) -> dict[str, Any]:
    """The parameters of the kernel for one part, whose operands and results have ``avals``."""
    (walk,) = _walks(signature_of(eqn), dims)
    mapping, estimate = eqn.params["grid_mapping"], eqn.params["cost_estimate"]
    grid = tuple(n // parts if axis == walk.axis else n for axis, n in enumerate(mapping.grid))
    if estimate is not None:
        shares = {name: total // parts for name, total in dataclasses.asdict(estimate).items()}
        estimate = dataclasses.replace(estimate, **shares)
    results = zip(eqn.params["out_avals"], avals[len(eqn.invars) :])
    return {
        "grid_mapping": compat.with_grid(mapping, grid, [aval.shape for aval in avals]),
        "out_avals": tuple(old.update(shape=new.shape) for old, new in results),
        "cost_estimate": estimate,
    }
