"""One formula for the step time of any compiled program, read from its per-device HLO.

It knows nothing of plans or schedules. It shares only the hardware's rates with the planner.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from shardplan.hardware.description import Hardware, peak_flops
from shardplan.hardware.network import Network
from shardplan.hlo.backend_passes import Kernels, reassociate, simplified
from shardplan.hlo.communication import is_collective, transfers
from shardplan.hlo.flop_counts import flops
from shardplan.hlo.parser import Computation, Instruction, Module
from shardplan.hlo.walker import ONCE, Runs, enter
from shardplan.sharding.axes import mesh_axes


@dataclass(frozen=True)
class Score:
    """For one device and one call."""

    flops: float = 0
    memory_bytes: float = 0
    wire_bytes: float = 0
    compute_seconds: float = 0
    communication_seconds: float = 0

    def plus(self, other: Score, times: int = 1) -> Score:
        return Score(*(a + times * b for a, b in zip(vars(self).values(), vars(other).values())))

    def seconds(self, hardware: Hardware) -> float:
        times = self.compute_seconds, self.communication_seconds
        return sum(times) - (hardware.overlap or 0) * min(times)


def score(text: str, mesh: Mapping[str, int], hardware: Hardware) -> Score:
    """``text`` is the HLO just after partitioning, of a program on a mesh of this shape."""
    axes = mesh_axes(mesh)
    network = Network(hardware, axes)

    def scores(computation: Computation, runs: Runs) -> Iterator[Score]:
        computation = simplified(computation)
        kernels, merged = Kernels(computation), reassociate(computation)
        for each in computation.instructions:
            if each.opcode in ("while", "conditional"):
                yield from enter(each, runs, scores, lambda body: _total(body).seconds(hardware))
            elif not is_collective(each):
                yield Score().plus(_compute(each, kernels.traffic(each), hardware), runs.times)
            elif each not in merged:
                for transfer, _ in transfers(each, axes):
                    sent = Score(0, 0, transfer.wire_bytes, 0, network.seconds(transfer))
                    yield Score().plus(sent, runs.times)

    return _total(scores(Module(text).entry, ONCE))


def _total(scores: Iterable[Score]) -> Score:
    return functools.reduce(Score.plus, scores, Score())


def _compute(instruction: Instruction, traffic: float, hardware: Hardware) -> Score:
    seconds, work = traffic / hardware.memory_bandwidth, flops(instruction)
    if work:
        dtype = instruction.operands[0].arrays[0].jax_dtype
        seconds = max(seconds, work / (peak_flops(hardware, dtype) * hardware.efficiency))
    return Score(work, traffic, 0, seconds, 0)
