"""The user's functions that only wrap an operation, such as ``shard(x, ...)`` or a dense layer.

A line inside one says nothing of which call is meant, so reports name its caller. They are told
by what the trace shows of them, and no source is read.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from shardplan import compat
from shardplan.jaxprs import calls
from shardplan.jaxprs.source import Frame, Function, Stack, Stacks
from shardplan.rules import TRAITS
from shardplan.rules.signature import CONSTRAINT

_CONSTRAINTS = frozenset([CONSTRAINT, "reshard"])
_SUM_OF_GRADIENTS = "add_any"
"""Differentiation puts it on any line that reads a value which other lines read too."""
_AROUND_A_PRODUCT = frozenset(["transpose", _SUM_OF_GRADIENTS])
"""What differentiation adds to the line of a product."""
_MOST_LINES_OF_A_LAYER = 5
"""Enough for a dense layer: its casts, its product and its bias."""
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


@dataclass
class _Use:
    """What the trace shows of one function."""

    made: dict[int, set[str]] = field(default_factory=lambda: defaultdict(set))
    """The primitives that each of its lines makes, itself or through calls."""
    callers: set[Frame] = field(default_factory=set)

    def wrapping_lines(self) -> set[int]:
        """The lines that stand for their caller."""
        names = set().union(*self.made.values())
        if names <= _CONSTRAINTS | {_SUM_OF_GRADIENTS}:
            return set(self.made)
        is_shared = len(self.callers) > 1
        if len(self.made) == 1:
            return set(self.made) if is_shared or _is_bare_product(names) else set()
        heavy = [kept for made in self.made.values() if (kept := set(filter(_is_heavy, made)))]
        is_layer = len(heavy) == 1 and all(TRAITS[name].contraction for name in heavy[0])
        if is_shared and is_layer and len(self.made) <= _MOST_LINES_OF_A_LAYER:
            # A constraint that the layer adds is its own decision.
            return {line for line, made in self.made.items() if not made & _CONSTRAINTS}
        return set()


def _is_heavy(name: str) -> bool:
    return not TRAITS[name].absorbs and not TRAITS[name].keeps_elements


def _is_bare_product(names: set[str]) -> bool:
    traits = [TRAITS[name] for name in names - _AROUND_A_PRODUCT]
    return any(t.contraction for t in traits) and all(t.contraction or t.same_array for t in traits)


class Helpers:
    def __init__(self, jaxpr: compat.Jaxpr, stacks: Stacks) -> None:
        uses: dict[Function, _Use] = defaultdict(_Use)
        for stack, names in _primitives_by_stack(jaxpr, stacks).items():
            for frame, caller in itertools.pairwise(stack):
                if frame.function.name not in _COMPREHENSIONS:
                    uses[frame.function].made[frame.line] |= names
                    uses[frame.function].callers.add(caller)
        self._wrapping = {
            (function, line) for function, use in uses.items() for line in use.wrapping_lines()
        }

    def lines(self) -> set[tuple[str, int]]:
        """The file and number of each line that stands for its caller."""
        return {(function.path, line) for function, line in self._wrapping}

    def blamed(self, stack: Stack) -> Frame:
        """The innermost frame that is not a helper's."""
        return next((frame for frame in stack if frame not in self._wrapping), stack[-1])


def _primitives_by_stack(jaxpr: compat.Jaxpr, stacks: Stacks) -> dict[Stack, set[str]]:
    found: dict[Stack, set[str]] = defaultdict(set)
    pending: list[tuple[compat.Jaxpr, Stack]] = [(jaxpr, ())]
    seen: set[tuple[int, Stack]] = set()
    for outer, around in pending:  # it grows as it is read
        for eqn in outer.eqns:
            stack, name = stacks.of(eqn) + around, eqn.primitive.name
            if name not in calls.WITH_BODIES:
                found[stack].add(name)
            for body in calls.bodies(eqn):
                if (id(body), stack) not in seen:
                    seen.add((id(body), stack))
                    pending.append((body, stack))
    return found
