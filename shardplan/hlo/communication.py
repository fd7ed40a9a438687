"""The collectives of a per-device HLO program, and the bytes that they move."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from shardplan.cost.compilers import CPU, Compiler
from shardplan.errors import ShardplanError
from shardplan.hlo.parser import Array, Instruction, Module, integers
from shardplan.hlo.walker import walk
from shardplan.sharding.axes import Axes
from shardplan.sharding.traffic import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    REDUCE_SCATTER,
    Transfer,
    wire_bytes,
)

_KINDS = {kind: kind for kind in (ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER)}
_KINDS |= {"ragged-all-to-all": ALL_TO_ALL, "collective-broadcast": PERMUTE}


class CompiledCollective(NamedTuple):
    kind: str
    devices: int
    """The size of a group. For a permute, how many devices its longest chain of sends joins."""
    wire_bytes: float
    """The bytes that one device sends in one execution."""
    count: int  # type: ignore[assignment]
    """The product of the enclosing loops' lengths. A loop of unknown length counts once."""
    source: str


def collectives(text: str, compiler: Compiler = CPU) -> list[CompiledCollective]:
    """List the collectives in program order, with those of every branch of a conditional."""
    return [
        CompiledCollective(kind, devices, sent, count, instruction.source)
        for instruction, count in walk(Module(text).entry)
        if is_collective(instruction)
        for kind, devices, sent in _stages(instruction, compiler)
    ]


def is_collective(instruction: Instruction) -> bool:
    return instruction.opcode.removesuffix("-start") in _KINDS


def kind_of(collective: Instruction) -> str:
    return _KINDS[collective.opcode.removesuffix("-start")]


def transfers(
    collective: Instruction, mesh: Axes, compiler: Compiler = CPU
) -> list[tuple[Transfer, int]]:
    """List what a collective sends along the mesh's axes, each with the size of its groups."""
    stages, found = _stages(collective, compiler), []
    for kind, devices, sent in stages:
        axes = spanned_axes(device_groups(collective), mesh)
        if len(stages) > 1:  # the HLO does not say along which axes a sum is partly scattered
            axes = _part(axes, devices, major=kind == REDUCE_SCATTER)
        found.append((Transfer(kind, axes, sent), devices))
    return found


def _stages(instruction: Instruction, compiler: Compiler) -> list[tuple[str, int, float]]:
    """The kind, group size and wire bytes of a collective. A partly scattered sum has two."""
    kind, groups = kind_of(instruction), device_groups(instruction)
    is_permute = "source_target_pairs" in instruction.attributes
    devices = _longest_chain(groups) if is_permute else max(map(len, groups))
    operands = instruction.operands[: 1 if instruction.opcode.startswith("ragged") else None]
    size = sum(_sent_bytes(array, kind, compiler) for each in operands for array in each.arrays)
    stages = [(kind, devices, size)]
    if instruction.opcode == ALL_REDUCE:
        parts = math.gcd(scattered_parts(instruction), devices)
        stages = [(REDUCE_SCATTER, parts, size), (ALL_REDUCE, devices // parts, size / parts)]
    return [(k, n, wire_bytes(k, n, held)) for k, n, held in stages if n > 1 and held]


def _sent_bytes(array: Array, kind: str, compiler: Compiler) -> float:
    """The passes that pack or widen elements narrower than a byte run after the partitioner."""
    if 0 < array.bits < 8:
        return array.size / compiler.packing(kind, 8 // array.bits)
    return array.nbytes


def scattered_parts(all_reduce: Instruction) -> int:
    """Into how many parts the result is cut, if each device keeps only a part of its own.

    This is how the partitioner spells a reduce-scatter. TPU and GPU backends merge the two later.
    """
    parts = 0
    for user in all_reduce.users:
        if user.opcode != "dynamic-slice" or not _varies_by_device(user.operands[1:]):
            return 1
        kept, whole = user.arrays[0].size, all_reduce.arrays[0].size
        parts = math.gcd(parts, whole // kept if kept and whole % kept == 0 else 1)
    return parts or 1


def _varies_by_device(values: list[Instruction]) -> bool:
    pending, seen = list(values), set(values)
    while pending:
        value = pending.pop()
        if value.opcode in ("partition-id", "replica-id"):
            return True
        fresh = [operand for operand in value.operands if operand not in seen]
        seen.update(fresh)
        pending += fresh
    return False


def device_groups(instruction: Instruction) -> list[list[int]]:
    """The devices that exchange data, by their position in the mesh. A permute's are its pairs."""
    if "source_target_pairs" in instruction.attributes:
        return np.reshape(instruction.integers("source_target_pairs"), (-1, 2)).tolist()
    groups = instruction.attributes.get("replica_groups", "{}")
    if groups.startswith("{"):  # {{0,1},{2,3}}, or {} for one group of all
        listed = re.findall(r"\{([\d, ]+)\}", groups)
        return list(map(integers, listed)) or [list(range(instruction.module.devices))]
    if iota := re.match(r"\[([\d,]+)\]<=(.*)", groups):  # [4,2]<=[2,4]T(1,0)
        return _devices(iota[2]).reshape(-1, integers(iota[1])[-1]).tolist()
    if mesh := re.match(r"mesh\[(.*?)\](?:, *device_ids=\((.*)\))? *\{(.*)\}", groups):
        return _along_mesh_axes(*mesh.groups()).tolist()  # mesh['x'=4,'y'=2] {'x':(1)2,'y'}
    raise ShardplanError(
        f"Cannot read the replica groups {groups!r} of the compiled instruction {instruction.name}:"
        " this version of XLA spells them in a new way. Use a version of JAX that shardplan is"
        " tested with, or report the spelling."
    )


def spanned_axes(groups: list[list[int]], mesh: Axes) -> Axes:
    """The smallest parts of the mesh's axes that hold each of these groups of devices."""
    places = np.unravel_index(np.array(groups), [axis.size for axis in mesh] or [1])
    axes = []
    for axis, along in zip(mesh, places):
        if np.ptp(along, axis=1).any():
            stride = math.gcd(axis.size, *np.unique(along - along[:, :1]).tolist())
            spans = (n for n in range(2 * stride, axis.size + 1, stride) if axis.size % n == 0)
            span = next(n for n in spans if not np.ptp(along // n, axis=1).any())
            axes.append(axis.part(axis.size // span, span // stride))
    return tuple(axes)


def _part(axes: Axes, devices: int, *, major: bool) -> Axes:
    """The most major, or most minor, parts of ``axes`` that have so many ``devices``."""
    taken = []
    for axis in axes if major else axes[::-1]:
        if (size := math.gcd(axis.size, devices)) > 1:
            taken.append(axis.part(axis.pre if major else axis.end // size, size))
            devices //= size
    return tuple(taken if major else taken[::-1])


def _devices(text: str) -> np.ndarray:
    """Read a list of devices, or a transposed range such as ``[2,4]T(1,0)``."""
    if not text.startswith("["):
        return np.array(integers(text))
    shape, _, order = (integers(part) for part in text.partition("T"))
    devices = np.arange(math.prod(shape)).reshape(shape)
    return (devices.transpose(order) if order else devices).ravel()


def _along_mesh_axes(axes: str, devices: str | None, used: str) -> np.ndarray:
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", axes)}
    positions = np.arange(math.prod(sizes.values()))
    coordinates = dict(zip(sizes, np.unravel_index(positions, tuple(sizes.values()))))
    members = 1
    for name, pre, part in re.findall(r"'([^']*)'(?::\((\d+)\)(\d+))?", used):
        size = int(part or sizes[name])
        stride = sizes[name] // (int(pre or 1) * size)
        coordinates[name] = coordinates[name] - coordinates[name] // stride % size * stride
        members *= size
    grouped = np.lexsort(tuple(coordinates.values())[::-1]).reshape(-1, members)
    return _devices(devices)[grouped] if devices else grouped


def _longest_chain(pairs: list[list[int]]) -> int:
    target = {pair[0]: pair[1] for pair in pairs}
    longest = 1
    for device in [*(target.keys() - target.values()), *target]:
        chain = {device}
        while device in target:
            device = target.pop(device)
            chain.add(device)
        longest = max(longest, len(chain))
    return longest
