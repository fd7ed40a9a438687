"""Pytrees as Python source, in which what repeats is written once.

Equal subtrees are first made one object. Then siblings that are equal become a comprehension, a
``dict.fromkeys`` or a product, and a subtree that is still used in several places gets a name::

    params_shardings = {
        "embedding": a,
        **{f"layer_{i}": dict.fromkeys(("k", "q", "v"), b) for i in range(32)},
    }
    in_shardings = (dict.fromkeys(("mu", "nu", "params"), params_shardings), c)
    out_shardings = params_shardings
"""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.record import pytrees
from shardplan.record.schema import Node
from shardplan.report.folding import grouped
from shardplan.report.text import literal

Key = str | int
Tree = tuple[Sequence[Node], Iterable[str]]
"""The nodes of a tree, and the source of each leaf."""

_WIDTH, _SHORT = 100, 60
_LONGEST_PERIOD = 8
_NUMBERED = re.compile(r"([A-Za-z_.\- ]*)(0|[1-9]\d{0,8})([\w.\- ]*)", re.ASCII)
"""A key that is safe in an f-string, around its first number."""


@dataclass(frozen=True, eq=False)
class _Container:
    kind: str
    keys: tuple[Key, ...]
    children: tuple[_Container | str, ...]


_Subtree = _Container | str


class _Entry(NamedTuple):
    """Some of a container's children, as ``before``, the ``values`` and ``after``."""

    before: str
    values: tuple[_Subtree, ...]
    after: str = ""


def assignments(trees: Mapping[str, Tree]) -> str:
    """Source that gives each name its tree. Other names that it defines end in ``_shardings``."""
    known: dict[tuple[object, ...], _Container] = {}

    def shared(node: Node, children: list[_Subtree]) -> _Subtree:
        if node.kind == "none":
            return "None"
        kind = node.kind if node.kind in ("tuple", "list", "dict") else "ordered"
        fields = kind, node.keys, tuple(children)
        return known.setdefault(fields, _Container(*fields))

    roots: dict[str, _Subtree] = {}
    for name, (nodes, leaves) in trees.items():
        roots[name] = pytrees.fold(nodes, list[_Subtree](leaves), shared)
    return _Writer(list(known.values()), roots).source()


def tuple_of(items: Iterable[str]) -> str:
    """Write a tuple on one line if it is short, and otherwise with several items on each."""
    rows, items = [""], list(items)
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) > _SHORT:
            rows.append("")
        rows[-1] += f"{item}, "
    if len(rows) > 1:
        return "(\n" + "".join(f"    {row.rstrip()}\n" for row in rows) + ")"
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


class _Writer:
    def __init__(self, containers: list[_Container], roots: Mapping[str, _Subtree]) -> None:
        """``containers`` has children before their parents."""
        self._roots = roots
        self._entries = {each: list(_entries(each)) for each in containers}
        uses = Counter(roots.values())
        uses.update(v for each in self._entries.values() for entry in each for v in entry.values)
        leaves: dict[_Subtree, int] = {}
        words: dict[_Subtree, str] = {}
        for each in containers:
            leaves[each] = sum(leaves.get(child, 1) for child in each.children)
        for each in reversed(containers):
            for key, child in zip(each.keys, each.children):
                if word := "_".join(re.findall("[A-Za-z]+", str(key))) or words.get(each):
                    words.setdefault(child, word)
        self._names: dict[_Subtree, str] = {}
        taken = set(roots)
        for each in containers:
            if uses[each] > 1 and leaves[each] > 1:
                word = words.get(each, "state")
                names = (f"{word}{f'_{n}' if n > 1 else ''}_shardings" for n in itertools.count(1))
                self._names[each] = next(name for name in names if name not in taken)
                taken.add(self._names[each])

    def source(self) -> str:
        lines = [
            f"{name} = {self._whole(each, 0, len(name))}" for each, name in self._names.items()
        ]
        lines += [
            f"{name} = {self._text(root, 0, len(name))}" for name, root in self._roots.items()
        ]
        return "\n\n".join(lines)

    def _text(self, tree: _Subtree, indent: int, used: int) -> str:
        """Write a subtree, or its name. ``used`` columns are taken, besides the indentation."""
        return self._names.get(tree) or self._whole(tree, indent, used)

    def _whole(self, tree: _Subtree, indent: int, used: int) -> str:
        if isinstance(tree, str):
            return tree
        start, end = _BRACKETS[tree.kind]
        entries = self._entries[tree]
        if tree.kind == "dict" and len(entries) == 1 and entries[0].before.startswith("**"):
            return self._entry(entries[0], indent, used).removeprefix("**")
        rows = [self._entry(entry, indent + 4, 0) for entry in entries]
        comma = "," if tree.kind == "tuple" and len(rows) == 1 else ""
        line = f"{start}{', '.join(rows)}{comma}{end}"
        if "\n" not in line and indent + used + len(line) + len(" = ") <= _WIDTH:
            return line
        margin = " " * indent
        return f"{start}\n" + "".join(f"{margin}    {row},\n" for row in rows) + margin + end

    def _entry(self, entry: _Entry, indent: int, used: int) -> str:
        before = entry.before.replace("\n", "\n" + " " * indent)
        used += len(entry.before.rpartition("\n")[2]) + len(entry.after)
        values = (self._text(value, indent, used) for value in entry.values)
        return before + ", ".join(values) + entry.after


_BRACKETS = {
    "tuple": ("(", ")"),
    "list": ("[", "]"),
    "dict": ("{", "}"),
    "ordered": ("OrderedDict({", "})"),
}


def _entries(container: _Container) -> Iterator[_Entry]:
    if container.kind in ("tuple", "list"):
        yield from _repeats(container.children)
        return
    children, is_ordered = dict(zip(container.keys, container.children)), container.kind != "dict"

    def likeness(key: Key) -> tuple[_Subtree, str | None]:
        return children[key], _numbered(key)[0]

    runs = [list(keys) for _, keys in itertools.groupby(children, likeness)]
    for keys in runs if is_ordered else grouped(children, likeness).values():
        child, pattern = likeness(keys[0])
        if len(keys) == 1:
            yield _Entry(f"{literal(keys[0])}: ", (child,))
        elif pattern is None:
            yield _Entry(f"**dict.fromkeys({tuple_of(map(literal, keys))}, ", (child,), ")")
        else:
            numbers = [_numbered(key)[1] for key in keys]
            source = _numbers(numbers if is_ordered else sorted(numbers), pattern, keys)
            yield _Entry(f"**{{{pattern}: ", (child,), f" for i in {source}}}")


def _numbered(key: Key) -> tuple[str | None, int]:
    """Source that makes such a key of a number ``i``, and this key's number."""
    if isinstance(key, int):
        return "i", key
    match = _NUMBERED.fullmatch(key)
    return (f'f"{match[1]}{{i}}{match[3]}"', int(match[2])) if match else (None, 0)


def _numbers(numbers: list[int], pattern: str, keys: list[Key]) -> str:
    """Source for the numbers of two or more keys, in their order."""
    first, second, *_ = rising = sorted(numbers)
    spaced = range(first, rising[-1] + 1, second - first)
    if len(spaced) == len(rising) and list(spaced) == rising:
        source = repr(spaced).replace("(0, ", "(") if spaced.step == 1 else repr(spaced)
        if numbers == rising:
            return source
        if keys == sorted(keys):  # as JAX orders the keys layer_1, layer_10, layer_2
            return f"sorted({source}, key=lambda i: {pattern})"
    return repr(tuple(numbers))


def _repeats(children: tuple[_Subtree, ...]) -> Iterator[_Entry]:
    """A run of equal items, or of a short cycle of them, becomes ``*[a, b] * 16``."""
    start = 0

    def repeats(period: int) -> int:
        cycle, times = children[start : start + period], 1
        while children[start + times * period : start + (times + 1) * period] == cycle:
            times += 1
        return times

    while start < len(children):
        period = max(range(1, _LONGEST_PERIOD + 1), key=lambda n: n * (repeats(n) - 1))
        times = repeats(period)
        if times * period > 2 and times > 1:
            yield _Entry("*[", children[start : start + period], f"] * {times}")
            start += times * period
        else:
            yield _Entry("", (children[start],))
            start += 1
