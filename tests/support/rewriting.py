"""Plan with rewrites that a test picks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from shardplan.compat import Jaxpr
from shardplan.planning import planner
from shardplan.planning.propagating import propagated
from shardplan.rewrite import Rewrites


@contextlib.contextmanager
def rewritten_by(choose: Callable[[Jaxpr], Rewrites]) -> Iterator[None]:
    """Propagation starts from the rewrites that ``choose`` gives for the traced program."""

    def from_chosen(program: Any, mesh: Any) -> Any:
        return propagated(program, mesh, choose(program.traced.jaxpr))

    with mock.patch.object(planner, "propagated", from_chosen):
        yield
