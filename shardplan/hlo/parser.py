"""Parse the text of an HLO module into computations and instructions."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_ARRAY = re.compile(r"([a-z][a-z0-9]*)\[([0-9,<= ]*)\]")
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) .*\{\s*$")
_INSTRUCTION = re.compile(r"\s*(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\(")
_NAME = re.compile(r"%([\w.\-]+(?:#\d+)*)")
_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[(){}\[\],]')
_CALLEES = ["calls", "to_apply", "condition", "body", "branch_computations"]
_CALLEES += ["true_computation", "false_computation"]
_DTYPES = {"bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex", "pred": "bool"}
_EFFECTS = frozenset(["infeed", "outfeed", "send", "send-done", "recv", "recv-done"])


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

    @property
    def jax_dtype(self) -> str:
        """The name that JAX has for its dtype."""
        spelt = re.sub(r"^[a-z]+", lambda kind: _DTYPES.get(kind[0], kind[0]), self.dtype)
        return re.sub(r"(?<=\d)e(?=\d)", "_e", spelt, count=1)


@dataclass(eq=False)
class Instruction:
    module: Module = field(repr=False)
    name: str
    opcode: str
    arrays: tuple[Array, ...]
    """The arrays of its result, with tuples flattened."""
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
        """The path of JAX's scopes and transformations around it, which ends in its primitive."""
        return _field(self.attributes.get("metadata", ""), "op_name")

    @property
    def called(self) -> list[Computation]:
        """The computations that it runs. A loop gives its condition, then its body."""
        listed = (self.attributes.get(key, "") for key in _CALLEES if "%" in self.tail)
        return [self.module.computations[name] for name in _NAME.findall(" ".join(listed))]

    @property
    def source(self) -> str:
        """Its ``file.py:LINE``, or the empty string if the compiler kept no location."""
        path, line = next(self.stack(), ("", 0))
        name = re.split(r"[/\\]", path)[-1]
        return f"{name}:{line}" if name else ""

    def integers(self, key: str) -> list[int]:
        return integers(self.attributes.get(key, ""))

    def config(self, key: str) -> str:
        """A value from the JSON of its ``backend_config``, which XLA may print escaped."""
        found = re.search(rf'"{key}\\?": ?(\[[^\]]*|[^,}}]*)', self.tail)
        return found[1] if found else ""

    def stack(self) -> Iterator[tuple[str, int]]:
        """Yield the file and line of each Python frame that the compiler kept, innermost first."""
        metadata, row_of = self.attributes.get("metadata", ""), self.module.row
        frame = int(_field(metadata, "stack_frame_id") or 0)
        if not frame and (line := _field(metadata, "source_line")):
            yield _field(metadata, "source_file"), int(line)
        # XLA prints a parent's number too high by one. The first frame has none, and so shows it.
        excess = int(_field(row_of("StackFrames", "1"), "parent_frame_id") or 0)
        while row := row_of("StackFrames", str(frame)):
            location = row_of("FileLocations", _field(row, "file_location_id"))
            path = row_of("FileNames", _field(location, "file_name_id"))
            if line := _field(location, "line"):
                yield path.strip('"'), int(line)
            frame = min(frame - 1, int(_field(row, "parent_frame_id") or 0) - excess)


@dataclass(eq=False)
class Computation:
    name: str
    instructions: list[Instruction]
    """Every instruction comes after its operands."""
    root: Instruction

    @classmethod
    def pruned(
        cls,
        name: str,
        instructions: list[Instruction],
        root: Instruction,
        kept: Container[Instruction],
    ) -> Computation:
        """Drop what neither ``root`` nor anything ``kept`` needs, and fill in the ``users``."""
        live = []
        for each in reversed(instructions):
            if each is root or each.users or each in kept:
                live.append(each)
                for operand in dict.fromkeys(each.operands):
                    operand.users.append(each)
        return cls(name, live[::-1], root)


class Module:
    """An HLO module without its dead code."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self._tables: dict[str, dict[str, str]] = {}
        self._effectful: set[Computation] = set()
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
                arrays = tuple(Array(t, tuple(integers(dims))) for t, dims in _ARRAY.findall(shape))
                known[key] = Instruction(self, key, opcode, arrays, operands, inside, tail)
                root = known[key] if is_root else root
        root = root or known[next(reversed(known))]
        effects = set(filter(self.has_effect, known.values()))
        parameters = {each for each in known.values() if each.opcode == "parameter"}
        computation = Computation.pruned(name, list(known.values()), root, effects | parameters)
        if effects:
            self._effectful.add(computation)
        return computation

    def has_effect(self, instruction: Instruction) -> bool:
        return (
            instruction.opcode in _EFFECTS
            or "custom_call_has_side_effect=true" in instruction.tail
            or bool(self._effectful and self._effectful.intersection(instruction.called))
        )

    def row(self, table: str, key: str) -> str:
        """A row of one of the tables of source locations that precede the computations."""
        return self._tables.get(table, {}).get(key, "")


def _split(text: str) -> tuple[list[str], int]:
    """Split at the outermost commas up to an unmatched closing bracket, and give its position."""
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


def integers(text: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text)]


def _operand(name: str, known: dict[str, Instruction]) -> Instruction:
    """Newer XLA prints an element of a tuple as ``%tuple#1``, with no instruction of its own."""
    if name not in known:
        parent, _, index = name.rpartition("#")
        whole = _operand(parent, known)
        arrays = whole.arrays[int(index) : int(index) + 1]
        opcode, tail = "get-tuple-element", f"index={index}"
        known[name] = Instruction(whole.module, name, opcode, arrays, [whole], "", tail)
    return known[name]


def _field(text: str, key: str) -> str:
    match = re.search(rf'\b{key}=("[^"]*"|\d+)', text)
    return match[1].strip('"') if match else ""
