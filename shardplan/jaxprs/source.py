"""The line of the user's code, and the named scopes, behind an operation."""

from __future__ import annotations

import functools
import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from shardplan import compat

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_paths()["stdlib"] + os.sep
_LIBRARY = re.compile(
    r"[/\\](jax|jaxlib)[/\\](_src|experimental)[/\\]|-packages[/\\](jax|jaxlib|flax|optax|equinox|"
    r"blackjax|diffrax|lineax|optimistix|chex|einops|jaxtyping|haiku|opt_einsum|numpy)[/\\]"
)


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    if filename.startswith(PACKAGE):
        return os.path.basename(filename) == "demo.py"
    if filename.startswith(_STDLIB) and "-packages" not in filename:
        return False
    return not (_LIBRARY.search(filename) or filename.startswith("<frozen"))


class Function(NamedTuple):
    path: str
    name: str
    first_line: int


class Frame(NamedTuple):
    function: Function
    line: int

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.function.path)}:{self.line}"


Stack = tuple[Frame, ...]
"""The user's frames, innermost first."""


def _user_frames(eqn: compat.Eqn) -> Iterator[Frame]:
    for frame in compat.frames(eqn):
        if is_users(frame.file_name):
            function = Function(frame.file_name, frame.function_name, frame.function_start_line)
            yield Frame(function, frame.line_num)
        # Jitted functions are traced once, so frames beyond this belong to their first caller.
        elif "trace_to_jaxpr" in frame.function_name:
            break


class Stacks:
    """The stack of each equation, up to the edge of its jaxpr. Repeated layers share theirs."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Stack, compat.Eqn]] = {}

    def of(self, eqn: compat.Eqn | None) -> Stack:
        if eqn is None:
            return ()
        key = compat.frames_key(eqn)
        if key not in self._known:  # the equation is kept, so that its key stays its own
            self._known[key] = tuple(_user_frames(eqn)), eqn
        return self._known[key][0]


def line_of(eqn: compat.Eqn) -> str | None:
    """``file.py:LINE`` of the innermost frame of the user's that made ``eqn``."""
    return next((frame.source for frame in _user_frames(eqn)), None)


def definition_of(fn: Any) -> str:
    """``file.py:LINE`` where ``fn`` is defined, looking through wrappers.

    For a library's function, such as ``jnp.sort``, it is the user's line that is running now.
    """
    for _ in range(32):
        inner = getattr(fn, "__wrapped__", None) or getattr(fn, "func", None)
        if inner is None:
            break
        fn = inner
    code = getattr(fn, "__code__", None)
    defined = [(code.co_filename, code.co_firstlineno)] if code else []
    running = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    for filename, line in itertools.chain(defined, running):
        if is_users(filename):
            return f"{os.path.basename(filename)}:{line}"
    return "unknown:0"
