"""Parse the text of an HLO module into computations and instructions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from shardplan.graph import counters
from shardplan.graph.counters import Apply, Carry, Expression

_ARRAY = re.compile(r"([a-z][a-z0-9]*)\[([0-9,<= ]*)\]")
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{\s*$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(")
_NAME = re.compile(r"%([\w.\-]+(?:#\d+)*)")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[(){}\[\],]')
_CALLEES = ("calls", "to_apply", "condition", "body", "branch_computations")
_BRANCHES = ("true_computation", "false_computation")
_EFFECTS = frozenset(["infeed", "outfeed", "send", "send-done", "recv", "recv-done"])
_COPIES = frozenset(["copy", "convert", "reshape", "bitcast"])
_SAME_ELEMENTS = _COPIES | {"broadcast", "slice", "dynamic-slice"}
_LAX_NAMES = {"subtract": "sub", "multiply": "mul", "minimum": "min", "maximum": "max"}


class Array(NamedTuple):
    dtype: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bits(self) -> int:
        """The width of one element. A token has none."""
        digits = re.search(r"\d+", self.dtype)
        return int(digits[0]) if digits else 8 * (self.dtype == "pred")

    @property
    def nbytes(self) -> float:
        return self.size * self.bits / 8


@dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    arrays: tuple[Array, ...]
    """The leaves of its result."""
    operands: list[Instruction] = field(repr=False)
    literal: str
    """What stands between the brackets of a constant or a parameter."""
    tail: str = field(repr=False)
    users: list[Instruction] = field(default_factory=list, repr=False)
    """The live instructions that read it."""

    @cached_property
    def attributes(self) -> dict[str, str]:
        found: dict[str, str] = {}
        key = ""
        for part in _split(self.tail)[0]:
            named = re.match(r"\s*([\w-]+)=(.*)", part)
            if named and (named[1], key) != ("device_ids", "replica_groups"):
                key = named[1]
                found[key] = named[2]
            elif key:
                found[key] += "," + part
        return found

    @property
    def nbytes(self) -> float:
        return sum(array.nbytes for array in self.arrays)

    @property
    def op_name(self) -> str:
        """JAX's scopes and transformations around it, and last its primitive."""
        return _field(self.attributes.get("metadata", ""), "op_name").strip('"')

    def integers(self, key: str) -> list[int]:
        return [int(n) for n in re.findall(r"\d+", self.attributes.get(key, ""))]

    def callees(self) -> list[str]:
        """The computations that it runs. A loop gives its condition, then its body."""
        if "%" not in self.tail:
            return []
        return [n for k in _CALLEES + _BRANCHES for n in _NAME.findall(self.attributes.get(k, ""))]


@dataclass(eq=False)
class Computation:
    name: str
    instructions: list[Instruction]
    """The live ones and the parameters, operands first."""
    root: Instruction


class Module:
    """An HLO module without its dead code."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[str, str]] = {}
        self._effectful: set[str] = set()
        counts = re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0])
        self.devices = math.prod(map(int, counts))
        entry, table = "", {}
        lines = iter(text.splitlines())
        for line in lines:
            if line.isalpha():
                table = self._tables[line] = {}
            elif line[:1].isdigit():
                key, _, table[key] = line.partition(" ")
            elif (header := _HEADER.match(line)) and not line.startswith("HloModule"):
                self.computations[header[2]] = self._read(header[2], lines)
                entry = header[2] if header[1] else entry
        if not self.computations:
            raise ValueError("The text holds no HLO computation.")
        self.entry = self.computations[entry or next(reversed(self.computations))]

    def _read(self, name: str, lines: Iterator[str]) -> Computation:
        known: dict[str, Instruction] = {}
        root = None
        for line in lines:
            if line.startswith("}"):
                break
            if match := _INSTRUCTION.match(line):
                is_root, key, shape, opcode = match.groups()
                parts, end = _split(line[match.end() :])
                inside, tail = ",".join(parts), line[match.end() + end + 1 :]
                operands = [_operand(each, known) for each in _NAME.findall(inside)]
                known[key] = Instruction(key, opcode, _arrays(shape), operands, inside, tail)
                root = known[key] if is_root else root
        root = root or known[next(reversed(known))]
        live = {root}
        for instruction in reversed(known.values()):
            if self._has_effect(instruction):
                self._effectful.add(name)
                live.add(instruction)
            if instruction in live:
                live.update(instruction.operands)
                for operand in dict.fromkeys(instruction.operands):
                    operand.users.append(instruction)
        kept = [each for each in known.values() if each in live or each.opcode == "parameter"]
        return Computation(name, kept, root)

    def _has_effect(self, instruction: Instruction) -> bool:
        return (
            instruction.opcode in _EFFECTS
            or "custom_call_has_side_effect=true" in instruction.tail
            or bool(self._effectful and self._effectful.intersection(instruction.callees()))
        )

    def called(self, instruction: Instruction) -> list[Computation]:
        return [self.computations[name] for name in instruction.callees()]

    def walk(self) -> Iterator[tuple[Instruction, int]]:
        """Each instruction of each call, with how often it runs. Every branch is visited."""
        return self._walk(self.entry, 1)

    def _walk(self, computation: Computation, count: int) -> Iterator[tuple[Instruction, int]]:
        for instruction in computation.instructions:
            yield instruction, count
            trips = self.trips(instruction) if instruction.opcode == "while" else None
            if trips != 0 and not instruction.opcode.endswith(("-update", "-done")):
                for callee in self.called(instruction):
                    yield from self._walk(callee, count * (trips or 1))

    def trips(self, loop: Instruction) -> int | None:
        """The most trips of a loop that counts from one constant to another, else None."""
        if known := re.search(r'known_trip_count\\?":\s*\{\\?"n\\?":\s*\\?"(\d+)', loop.tail):
            return int(known[1])
        condition, body = self.called(loop)
        first, following = _origin(loop.operands[0]), _origin(body.root)
        if {first.opcode, following.opcode} != {"tuple"}:
            return None
        state = {each for c in (condition, body) for each in c.instructions if not each.operands}
        found = counters.bound(
            partial(self._expression, state),
            (condition.root,),
            [(each,) for each in first.operands],
            [(each,) for each in following.operands],
        )
        return None if found is None else found.trips

    def _expression(self, state: set[Instruction], path: tuple[Instruction, ...]) -> Expression:
        """``path`` is an instruction, then the calls and fusions that it lies in."""
        value, *callers = path
        opcode, operands = value.opcode, [(each, *callers) for each in value.operands]
        if opcode == "constant":
            is_whole = re.fullmatch(r"-?\d+", value.literal)
            return int(value.literal) if is_whole else None
        if opcode == "parameter" and callers:
            return Apply("same", [(callers[0].operands[int(value.literal)], *callers[1:])])
        if opcode in ("call", "fusion"):
            return Apply("same", [(self.called(value)[0].root, *path)])
        if opcode == "get-tuple-element":
            whole, index = value.operands[0], value.integers("index")[0]
            return Carry(index) if whole in state else None
        is_flag = [
            array.dtype == "pred" for each in (value, *value.operands) for array in each.arrays
        ]
        if opcode in ("reduce", "all-reduce"):
            return Apply("vote", operands[:1]) if all(is_flag) else None
        if opcode in _SAME_ELEMENTS:
            return Apply("same", operands[:1]) if len(set(is_flag[:2])) == 1 else None
        if opcode == "select":
            return Apply("select_n", [operands[0], operands[2], operands[1]])
        name = value.attributes["direction"].lower() if opcode == "compare" else opcode
        name = _LAX_NAMES.get(name, name)
        return Apply(name, operands) if name in counters.FOLLOWED else None

    def source(self, instruction: Instruction) -> str:
        """``file.py:LINE``, or nothing if the compiler kept no location."""
        path, line = next(self.stack(instruction), ("", 0))
        name = re.split(r"[/\\]", path)[-1]
        return f"{name}:{line}" if name else ""

    def stack(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        """The file and line of each Python frame that the compiler kept, innermost first."""
        metadata = instruction.attributes.get("metadata", "")
        frame = int(_field(metadata, "stack_frame_id") or 0)
        if not frame and (line := _field(metadata, "source_line")):
            yield _field(metadata, "source_file").strip('"'), int(line)
        # XLA prints a parent's number too high by one. The first frame has none, and so shows it.
        excess = int(_field(self._row("StackFrames", "1"), "parent_frame_id") or 0)
        while row := self._row("StackFrames", str(frame)):
            location = self._row("FileLocations", _field(row, "file_location_id"))
            path = self._row("FileNames", _field(location, "file_name_id"))
            if line := _field(location, "line"):
                yield path.strip('"'), int(line)
            frame = min(frame - 1, int(_field(row, "parent_frame_id") or 0) - excess)

    def _row(self, table: str, key: str) -> str:
        return self._tables.get(table, {}).get(key, "")


def _split(text: str) -> tuple[list[str], int]:
    """Cut at the outermost commas, up to an unmatched closing bracket, and say where that is."""
    parts, depth, start, end = [], 0, 0, len(text)
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0:
            end = token.start()
            break
        if depth == 0 and token[0] == ",":
            parts.append(text[start : token.start()])
            start = token.end()
    return [*parts, text[start:end]], end


def _arrays(shape: str) -> tuple[Array, ...]:
    return tuple(
        Array(dtype, tuple(map(int, re.findall(r"\d+", dims))))
        for dtype, dims in _ARRAY.findall(shape)
    )


def _operand(name: str, known: dict[str, Instruction]) -> Instruction:
    """Newer XLA prints an element of a tuple as ``%tuple#1``, with no instruction of its own."""
    if name not in known:
        parent, _, index = name.rpartition("#")
        whole = _operand(parent, known)
        arrays = whole.arrays[int(index) : int(index) + 1]
        known[name] = Instruction(name, "get-tuple-element", arrays, [whole], "", f"index={index}")
    return known[name]


def _origin(value: Instruction) -> Instruction:
    while value.opcode in _COPIES:
        value = value.operands[0]
    return value


def _field(text: str, key: str) -> str:
    match = re.search(rf'\b{key}=("[^"]*"|\d+)', text)
    return match[1] if match else ""
