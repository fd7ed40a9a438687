"""Predict the peak of the host memory that offloaded arrays take."""

from __future__ import annotations

import numpy as np

from shardplan import compat
from shardplan.cost.memory import Memory
from shardplan.graph.ir import Graph


def host_peak(graph: Graph, memory: Memory) -> int:
    """The peak of one device's arrays on the host, from their lifetimes in ``memory``."""
    changes = np.zeros(len(memory.timeline) + 2)
    for each in memory.allocations:
        value, tiling = each.buffer.value, each.buffer.tiling
        is_on_host = not each.size and tiling and not compat.is_on_device(graph.avals[value])
        if is_on_host and (each.is_argument or each.slot is None):
            size = graph.tensors[value].packed_bytes(tiling)
            changes[each.start] += size
            changes[each.end + 1] -= size
    return int(changes.cumsum().max())
