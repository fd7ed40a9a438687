"""Where in the source an equation was made, and under which scopes and metadata."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from shardplan.compat.jaxprs import Eqn
from shardplan.compat.private import (
    config,
    source_info_util,
    warn_slower,
)


def scope_names(eqn: Eqn) -> list[str]:
    """The ``jax.named_scope`` names around ``eqn``, without the transformations."""
    stack = eqn.source_info.name_stack.stack
    return [entry.name for entry in stack if isinstance(entry, source_info_util.Scope)]


def is_transposed(eqn: Eqn) -> bool:
    """Whether ``eqn`` was made under a transposition. Ask ``jaxprs.backward``, which checks it."""
    stack = eqn.source_info.name_stack.stack
    return any(e.name == "transpose" and not isinstance(e, source_info_util.Scope) for e in stack)


def in_scope(eqn: Eqn, name: str) -> Any:
    """The source info of ``eqn``, within one more ``jax.named_scope``."""
    return eqn.source_info.replace(name_stack=eqn.source_info.name_stack.extend(name))


def placed_under(call: Eqn, eqn: Eqn, *, keeps_frames: bool) -> Any:
    """The source info for ``eqn``, from the body of ``call``, once that is inlined."""
    stack = call.source_info.name_stack + eqn.source_info.name_stack
    return (eqn if keeps_frames else call).source_info.replace(name_stack=stack)


def metadata_of(eqn: Eqn) -> Mapping[str, Any]:
    """What ``set_xla_metadata`` had set when ``eqn`` was made."""
    return eqn.ctx.xla_metadata or {}


def current_metadata() -> Mapping[str, Any]:
    current = config.xla_metadata_context_manager.value
    return {} if current is None else current.val


class _LazyFrame(NamedTuple):
    """Has the fields of jaxlib's ``Frame``. Line numbers are slow to find, and few are needed."""

    file_name: str
    function_name: str
    function_start_line: int
    code: Any
    instruction: int
    line_of: Callable[[Any, int], int]

    @property
    def line_num(self) -> int:
        return self.line_of(self.code, self.instruction)


def frames(eqn: Eqn) -> Iterator[Any]:
    """The frames that made ``eqn``, innermost first."""
    traceback = eqn.source_info.traceback
    if not traceback:
        return iter(())
    try:
        raw, line_of = traceback.raw_frames(), traceback.code_addr2line
    except AttributeError:
        warn_slower("raw traceback frames", "reports are slower to make")
        return iter(traceback.frames)
    return (
        _LazyFrame(code.co_filename, code.co_name, code.co_firstlineno, code, instruction, line_of)
        for code, instruction in zip(*raw)
    )


def frames_key(eqn: Eqn) -> Hashable:
    """Quick to make, and equal for equations with equal frames, for as long as those live."""
    traceback = eqn.source_info.traceback
    if not hasattr(traceback, "raw_frames"):
        return id(traceback)
    codes, instructions = traceback.raw_frames()
    return *map(id, codes), *instructions
