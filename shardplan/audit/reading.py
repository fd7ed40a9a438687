"""Price a compiled program by source line, from its HLO just after partitioning.

Collectives are priced on the links that a plan's are. An instruction takes the longer of the times
for its FLOPs and for its memory traffic, once fused as in :mod:`shardplan.verify.hlo_work`.
Collectives hide behind compute by the rule in :mod:`shardplan.cost.overlap`.
"""

from __future__ import annotations

import linecache
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardplan.cost.overlap import Node, hidden_kinds
from shardplan.cost.products import tile_waste
from shardplan.cost.total import Cost
from shardplan.explain.costs import axis_name, whole
from shardplan.hardware.description import Hardware, peak_flops
from shardplan.hardware.network import Network
from shardplan.planning.program import Program
from shardplan.record.schema import Collective, Line
from shardplan.report.folding import grouped, shared_scope
from shardplan.sharding.axes import Axes, mesh_axes
from shardplan.sharding.traffic import ALL_GATHER, ALL_REDUCE, COLLECTIVES, REDUCE_SCATTER, Transfer
from shardplan.trace.source import is_users
from shardplan.units import type_name
from shardplan.verify import hlo, hlo_libraries, hlo_work
from shardplan.verify.hlo_text import Array, Computation, Instruction, Module

_DTYPES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
_WRAPPERS = re.compile(r"\b(?:jvp|transpose|vmap)\(")
_JAX_SCOPES = re.compile(
    r"while|body|cond|branch_\d+_fun|closed_call|checkpoint|rematted_computation|shard_map|"
    r"custom_[jv]\w+|.*(\(|->).*"
)
_LONGEST_CODE = 160
_NEIGHBOURS = 8
"""How far to look for a source line, from an instruction that the compiler gave none."""


class Place(NamedTuple):
    source: str
    code: str
    scope: str
    primitive: str


class _Item(NamedTuple):
    """One instruction, over a whole call."""

    place: Place
    flops: float = 0
    compute: float = 0
    wire_bytes: float = 0
    communication: float = 0
    hideable: float = 0


@dataclass
class Reading:
    """For one device and one call. A ``cond`` costs what its most expensive branch does."""

    cost: Cost
    collectives: tuple[Collective, ...] = field(repr=False)
    """Of every branch, in program order."""
    lines: tuple[Line, ...] = field(repr=False)
    """Most expensive first."""
    hideable: Mapping[str, float] = field(repr=False)
    """For each line, the part of its communication that can run beside compute."""
    hidden_share: float
    merged_seconds: float
    """The step, if the backend merges equal collectives and adds partial sums before it reduces.

    The CPU's does neither, and the HLO that is read comes before any backend does.
    """


def read(
    text: str, peak: int, program: Program, mesh: Mapping[str, int], trips: Mapping[str, int]
) -> Reading:
    """``trips`` are those that ``sp.expect`` states, by the source line of each loop."""
    module = Module(text)
    reader, merger = (_Reader(module, program, mesh, trips, merges) for merges in (False, True))
    items = reader.items(module.entry, _Runs())
    compute, communication = sum(i.compute for i in items), sum(i.communication for i in items)
    overlap = program.hardware.overlap
    share = program.compiler.hidden_share if overlap is None else overlap
    by_line = grouped(items, lambda item: item.place.source)
    hideable = {source: sum(item.hideable for item in group) for source, group in by_line.items()}
    sent, flops = sum(i.wire_bytes for i in items), sum(i.flops for i in items)
    lines = [
        Line(
            source,
            group[0].place.code,
            sum(item.compute for item in group),
            sum(item.communication for item in group),
            sum(item.wire_bytes for item in group),
            shared_scope(item.place.scope for item in group),
        )
        for source, group in by_line.items()
    ]
    lines.sort(key=lambda line: -line.compute_seconds - line.communication_seconds)
    cost = Cost(sent, flops, peak, _seconds(items, share), compute, communication)
    merged = min(cost.seconds, _seconds(merger.items(module.entry, _Runs()), share))
    return Reading(cost, tuple(reader.collectives), tuple(lines), hideable, share, merged)


def _seconds(items: list[_Item], hidden_share: float) -> float:
    compute, hideable = sum(i.compute for i in items), sum(i.hideable for i in items)
    return compute + sum(i.communication for i in items) - hidden_share * min(compute, hideable)


class _Runs(NamedTuple):
    """How often a computation runs in one call."""

    times: int = 1
    unbounded: bool = False
    stated: bool = False


class _Reader:
    def __init__(
        self,
        module: Module,
        program: Program,
        mesh: Mapping[str, int],
        trips: Mapping[str, int],
        merges: bool,
    ) -> None:
        self._merges = merges
        self.module, self._hardware, self._stated = module, program.hardware, trips
        self._mesh, self._compiler = mesh_axes(mesh), program.compiler
        self._network = Network(program.hardware, self._mesh, program.target.topology(mesh))
        self._helpers, self._default = program.locator.helper_lines(), program.locator.default
        self.collectives: list[Collective] = []

    def items(self, computation: Computation, runs: _Runs) -> list[_Item]:
        computation = hlo_work.simplified(computation, self.module, merges_collectives=self._merges)
        kernels = hlo_work.Kernels(computation)
        merged = hlo_work.reassociate(computation) if self._merges else set()
        hides = self._hidden_kinds(computation)
        items: list[_Item] = []
        for instruction in computation.instructions:
            if instruction.opcode == "while":
                items += self._loop(instruction, runs)
            elif instruction.opcode == "conditional":
                branches = [self.items(each, runs) for each in self.module.called(instruction)]
                items += max(branches, key=lambda b: sum(i.compute + i.communication for i in b))
            elif not hlo.is_collective(instruction):
                items += self._work(instruction, kernels.traffic(instruction), runs.times)
            elif instruction not in merged:
                items += self._sends(instruction, runs, hides.get(instruction, frozenset()))
        return items

    def _hidden_kinds(self, computation: Computation) -> dict[Instruction, frozenset[str]]:
        instructions = computation.instructions
        if self._hardware.overlap is not None:  # the user's one number holds for every collective
            return dict.fromkeys(instructions, COLLECTIVES)
        numbers = {each: number for number, each in enumerate(instructions)}
        nodes = [
            Node([numbers[operand] for operand in each.operands], [number], self._multiplies(each))
            for each, number in numbers.items()
        ]
        return {instructions[n]: kinds for n, kinds in hidden_kinds(nodes, self._compiler).items()}

    def _multiplies(self, instruction: Instruction) -> bool:
        inner = (each for body in self.module.called(instruction) for each in body.instructions)
        return bool(hlo_work.flops(instruction)) or any(map(self._multiplies, inner))

    def _loop(self, loop: Instruction, runs: _Runs) -> list[_Item]:
        stated = self._stated.get(self._place(loop).source)
        trips = self.module.trips(loop) if stated is None else stated
        if trips == 0:
            return []
        inner = _Runs(
            runs.times * (trips or 1),
            runs.unbounded or trips is None,
            runs.stated or stated is not None,
        )
        return [item for part in self.module.called(loop) for item in self.items(part, inner)]

    def _work(self, instruction: Instruction, traffic: float, times: int) -> Iterator[_Item]:
        seconds, flops = traffic / self._hardware.memory_bandwidth, hlo_work.flops(instruction)
        if flops:
            seconds = max(seconds, flops / _rate(instruction, self._hardware))
        if seconds:
            yield _Item(self._place(instruction), flops * times, seconds * times)

    def _sends(
        self, instruction: Instruction, runs: _Runs, hides: frozenset[str]
    ) -> Iterator[_Item]:
        stages = hlo.transfers(instruction, self.module.devices, self._compiler)
        place = self._place(instruction)
        groups = hlo.device_groups(instruction, self.module.devices)
        for kind, devices, sent in stages:
            axes = hlo.spanned_axes(groups, self._mesh)
            if len(stages) > 1:  # the HLO does not say along which axes a sum is partly scattered
                axes = _part(axes, devices, major=kind == REDUCE_SCATTER)
            seconds = self._network.seconds(Transfer(kind, axes, sent))
            self.collectives.append(
                Collective(
                    kind=kind,
                    axes=tuple(map(axis_name, axes)),
                    wire_bytes=whole(sent),
                    count=runs.times,
                    source=place.source,
                    reason=_reason(kind, instruction, place.primitive),
                    seconds=seconds,
                    devices=devices,
                    unbounded=runs.unbounded,
                    stated=runs.stated,
                    scope=place.scope,
                )
            )
            total = seconds * runs.times
            yield _Item(place, 0, 0, sent * runs.times, total, total if kind in hides else 0)

    def _place(self, instruction: Instruction) -> Place:
        for each in _near(instruction):
            if frames := [frame for frame in self.module.stack(each) if is_users(frame[0])]:
                path, line = next((f for f in frames if f not in self._helpers), frames[-1])
                *scopes, primitive = _WRAPPERS.sub("", each.op_name).replace(")", "").split("/")
                scope = "/".join(
                    name for name in scopes if name and not _JAX_SCOPES.fullmatch(name)
                )
                code = linecache.getline(path, line).strip()[:_LONGEST_CODE]
                return Place(f"{os.path.basename(path)}:{line}", code, scope, primitive)
        return Place(self._default, "", "", "")


def _rate(instruction: Instruction, hardware: Hardware) -> float:
    """The FLOPs a second that it reaches, by its dtype, its precision and its shape."""
    arrays = [array for each in instruction.operands for array in each.arrays]
    dtype = _dtype(max(arrays, key=lambda array: array.nbytes))
    peak = peak_flops(hardware, dtype)
    if isinstance(hardware.flops, Mapping):
        precisions = re.findall(r"\w+", instruction.attributes.get("operand_precision", ""))
        peak = min([peak, *(hardware.flops.get(f"{dtype}:{each}", peak) for each in precisions)])
    if instruction.opcode not in ("dot", "convolution") and not hlo_libraries.flops(instruction):
        return peak * (hardware.kernel_efficiency or hardware.efficiency)
    if instruction.opcode == "dot" and hardware.tile:
        left, right = arrays[:2]
        batch, summed = (
            math.prod(left.dims[dim] for dim in instruction.integers(f"lhs_{kind}_dims"))
            for kind in ("batch", "contracting")
        )
        rows, columns = (side.size // (batch * summed) for side in (left, right))
        peak /= tile_waste(rows, summed, columns, hardware.tile)
    return peak * hardware.efficiency


def _near(instruction: Instruction) -> Iterator[Instruction]:
    """Itself, and then in turn its first readers and what it reads."""
    yield instruction
    after = before = instruction
    for _ in range(_NEIGHBOURS):
        after, before = (after.users or [after])[0], (before.operands or [before])[0]
        yield from (after, before)


def _reason(kind: str, collective: Instruction, primitive: str) -> str:
    given, made = collective.operands[0].arrays[0], collective.arrays[0]
    what = f"each device's {type_name(_dtype(given), given.dims)}"
    if kind == ALL_GATHER:
        what += f" is gathered to {type_name(_dtype(made), made.dims)}"
    elif kind in (ALL_REDUCE, REDUCE_SCATTER):
        what += " is a partial result"
    else:
        what += " is exchanged"
    return f"{what}, at {primitive}" if primitive else what


def _dtype(array: Array) -> str:
    """As JAX spells it."""
    if array.dtype == "pred":
        return "bool"
    spelt = re.sub(r"^[a-z]+", lambda kind: _DTYPES.get(kind[0], kind[0]), array.dtype)
    return re.sub(r"(?<=\d)e(?=\d)", "_e", spelt, count=1)


def _part(axes: Axes, devices: int, *, major: bool) -> Axes:
    """The most major, or most minor, ``devices`` of ``axes``."""
    taken = []
    for axis in axes if major else axes[::-1]:
        if (size := math.gcd(axis.size, devices)) > 1:
            taken.append(axis.part(axis.pre if major else axis.end // size, size))
            devices //= size
    return tuple(taken if major else taken[::-1])
