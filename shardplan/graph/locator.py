"""The source line and the named scopes of each operation of a graph."""

from __future__ import annotations

from functools import cached_property

from shardplan import compat
from shardplan.graph.helpers import Helpers
from shardplan.graph.ir import Call, Op
from shardplan.jaxprs.source import Stack, Stacks


class Locator:
    """Finds and remembers source lines and scopes. ``default`` serves when there is no line."""

    def __init__(self, default: str, jaxpr: compat.Jaxpr) -> None:
        self.default, self._jaxpr = default, jaxpr
        self._stacks = Stacks()
        self._callers: dict[Call | None, Stack] = {None: ()}
        self._lines: dict[tuple[int, Call | None], str] = {}
        self._scopes: dict[Call | None, list[str]] = {None: []}

    @cached_property
    def _helpers(self) -> Helpers:
        return Helpers(self._jaxpr, self._stacks)

    def helper_lines(self) -> set[tuple[str, int]]:
        """The file and number of each line that :meth:`line` looks past."""
        return self._helpers.lines()

    def line(self, op: Op) -> str:
        """The innermost line of the user's that is not in a helper."""
        key = id(self._stacks.of(op.eqn)), op.call
        if key not in self._lines:
            stack = self._stack(op)
            self._lines[key] = self._helpers.blamed(stack).source if stack else self.default
        return self._lines[key]

    def innermost_line(self, op: Op) -> str:
        """The line that a compiler knows the operation by."""
        stack = self._stack(op)
        return stack[0].source if stack else self.default

    def _stack(self, op: Op) -> Stack:
        return self._stacks.of(op.eqn) + self._stack_around(op.call)

    def _stack_around(self, call: Call | None) -> Stack:
        if call not in self._callers:
            assert call is not None
            self._callers[call] = self._stacks.of(call.eqn) + self._stack_around(call.parent)
        return self._callers[call]

    def scope(self, op: Op) -> str:
        return "/".join(self._outer(op.call) + (compat.scope_names(op.eqn) if op.eqn else []))

    def _outer(self, call: Call | None) -> list[str]:
        if call not in self._scopes:
            assert call is not None
            self._scopes[call] = self._outer(call.parent) + compat.scope_names(call.eqn)
        return self._scopes[call]
