"""The collectives of a per-device HLO program, and the bytes that they move."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from shardplan.cost.compilers import CPU, Compiler
from shardplan.errors import ShardplanError
from shardplan.sharding.axes import Axes
from shardplan.sharding.traffic import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    REDUCE_SCATTER,
    wire_bytes,
)
from shardplan.verify.hlo_text import Array, Instruction, Module

_KINDS = {kind: kind for kind in (ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER)}
_KINDS |= {"ragged-all-to-all": ALL_TO_ALL, "collective-broadcast": PERMUTE}


class CompiledCollective(NamedTuple):
    kind: str
    devices: int
    """The size of a group. For a permute, how many devices its longest chain of sends joins."""
    wire_bytes: float
    """Per device, for one execution."""
    count: int  # type: ignore[assignment]
    """The product of the enclosing loops' lengths. A loop of unknown length counts once."""
    source: str


def collectives(text: str, compiler: Compiler = CPU) -> list[CompiledCollective]:
    """In program order, with those of every branch of a conditional."""
    module = Module(text)
    return [
        CompiledCollective(kind, devices, sent, count, module.source(instruction))
        for instruction, count in module.walk()
        for kind, devices, sent in transfers(instruction, module.devices, compiler)
    ]


def is_collective(instruction: Instruction) -> bool:
    return instruction.opcode.removesuffix("-start") in _KINDS


def kind_of(collective: Instruction) -> str:
    return _KINDS[collective.opcode.removesuffix("-start")]


def transfers(
    instruction: Instruction, all_devices: int, compiler: Compiler = CPU
) -> list[tuple[str, int, float]]:
    """The kind, group size and wire bytes of what one instruction sends under ``compiler``."""
    if not is_collective(instruction):
        return []
    kind = kind_of(instruction)
    devices = group_size(instruction, all_devices)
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


def group_size(instruction: Instruction, all_devices: int) -> int:
    if "source_target_pairs" in instruction.attributes:
        return _longest_chain(instruction.integers("source_target_pairs"))
    return max(map(len, device_groups(instruction, all_devices)))


def device_groups(instruction: Instruction, all_devices: int) -> list[list[int]]:
    """The devices that exchange data, by their position in the mesh. A permute's are its pairs."""
    if "source_target_pairs" in instruction.attributes:
        return np.reshape(instruction.integers("source_target_pairs"), (-1, 2)).tolist()
    groups = instruction.attributes.get("replica_groups", "{}")
    if groups.startswith("{"):  # {{0,1},{2,3}}, or {} for one group of all
        listed = re.findall(r"\{([\d, ]+)\}", groups)
        return list(map(_integers, listed)) or [list(range(all_devices))]
    if iota := re.match(r"\[([\d,]+)\]<=(.*)", groups):  # [4,2]<=[2,4]T(1,0)
        return _devices(iota[2]).reshape(-1, _integers(iota[1])[-1]).tolist()
    if mesh := re.match(r"mesh\[(.*?)\](?:, *device_ids=\((.*)\))? *\{(.*)\}", groups):
        return _along_mesh_axes(*mesh.groups()).tolist()  # mesh['x'=4,'y'=2] {'x':(1)2,'y'}
    raise ShardplanError(
        f"Cannot read the replica groups {groups!r} of the compiled instruction {instruction.name}:"
        " this version of XLA spells them in a new way. Use a version of JAX that shardplan is"
        " tested with, or report the spelling."
    )


def spanned_axes(groups: list[list[int]], mesh: Axes) -> Axes:
    """The least parts of the mesh's axes that hold each of these groups of devices."""
    places = np.unravel_index(np.array(groups), [axis.size for axis in mesh] or [1])
    axes = []
    for axis, along in zip(mesh, places):
        if np.ptp(along, axis=1).any():
            stride = math.gcd(axis.size, *np.unique(along - along[:, :1]).tolist())
            spans = (n for n in range(2 * stride, axis.size + 1, stride) if axis.size % n == 0)
            span = next(n for n in spans if not np.ptp(along // n, axis=1).any())
            axes.append(axis.part(axis.size // span, span // stride))
    return tuple(axes)


def _integers(text: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text)]


def _devices(text: str) -> np.ndarray:
    """From a list of devices, or from a transposed range such as ``[2,4]T(1,0)``."""
    if not text.startswith("["):
        return np.array(_integers(text))
    shape, _, order = (_integers(part) for part in text.partition("T"))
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


def _longest_chain(pairs: list[int]) -> int:
    target = dict(zip(pairs[::2], pairs[1::2]))
    longest = 1
    for device in [*(target.keys() - target.values()), *target]:
        chain = {device}
        while device in target:
            device = target.pop(device)
            chain.add(device)
        longest = max(longest, len(chain))
    return longest
