"""``sp.sweep``: plan a step at every combination of the settings that only its caller can vary."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import math
import numbers
import os
import pickle
import sys
import traceback
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardplan.cost.problem import collector_paused
from shardplan.decorator import Planned
from shardplan.errors import ShardplanError
from shardplan.explain.live import LiveRecord
from shardplan.jaxprs.source import is_users
from shardplan.log import LOGGER
from shardplan.plan import Plan
from shardplan.record.atomic_write import write_text
from shardplan.record.recorded import RecordedPlan
from shardplan.report import points
from shardplan.report.points import Outcome

_GARBAGE = 1.25
"""Python's heap may grow by this factor before the collector is run."""


class _Packed:
    """A plan's record, compressed. A live plan also holds its jaxpr, graph and search."""

    def __init__(self, plan: Plan) -> None:
        record = plan._record
        assert isinstance(record, LiveRecord)
        self._bytes = zlib.compress(pickle.dumps(record.complete()))
        self._mesh = plan.mesh
        self._in_use: Callable[[], Plan | None] = lambda: None

    def keep(self, live: Plan) -> None:
        self._in_use = lambda: live

    def plan(self) -> Plan:
        plan = self._in_use()
        if plan is None:
            with collector_paused():
                record = pickle.loads(zlib.decompress(self._bytes))
            plan = Plan._with(RecordedPlan(record, planned_on=self._mesh), None)
            self._in_use = weakref.ref(plan)
        return plan


@dataclass(frozen=True, eq=False, repr=False)
class Row(Outcome):
    """One point of a sweep. It has either a ``plan`` or an ``error``."""

    _packed: _Packed | None = None

    @property
    def plan(self) -> Plan | None:
        """The best row's is live. The others are as ``sp.load`` would give them."""
        return None if self._packed is None else self._packed.plan()

    def __repr__(self) -> str:
        return f"<Row {points.one_line(self)}>"


class Sweep:
    """What ``sp.sweep`` found. Print it for a table; a notebook shows a chart too."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self.rows = tuple(sorted(rows, key=lambda row: row.rank))
        """Best first. Those without a plan come last, in the order in which they were tried."""
        self.best = self.rows[0] if self.rows[0].error is None else None

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The rows as CSV, in seconds and bytes. With a ``path`` it is also written there."""
        text = points.to_csv(self.rows)
        if path is not None:
            write_text(path, text, "the sweep")
        return text

    def to_html(self) -> str:
        """A chart of speed against memory, and the table. It needs no script and no network."""
        return points.to_html(self.rows)

    def __repr__(self) -> str:
        return points.table(self.rows)

    def _repr_html_(self) -> str:
        return self.to_html()


def sweep(build: Callable[..., Any], /, **choices: Iterable[Any]) -> Sweep:
    """Plan ``build(**point)`` at every combination of ``choices``, and rank the points.

    Args:
      build: Returns ``(step, args)``: a function under ``sp.jit``, and its arrays or shapes. The
        points are ranked by predicted time. If it returns ``(step, args, work)``, where ``work``
        counts the tokens or samples of one call, they are ranked by throughput. To have the step
        planned inside a ``with`` block, ``yield`` there instead of returning.
      choices: A list of values for each keyword of ``build``.
    """
    grid = _grid(build, choices)
    rows: list[Row] = []
    leader: tuple[Row, Plan] | None = None
    heap = sys.getallocatedblocks()
    for point in grid:
        row, plan = _tried(build, point)
        rows.append(row)
        if plan and (leader is None or row.rank < leader[0].rank):
            leader = row, plan
        del plan
        # Plans have cycles, and Python seldom gets to them, since planning pauses its collector.
        if sys.getallocatedblocks() > _GARBAGE * heap:
            gc.collect()
            heap = sys.getallocatedblocks()
        _show_progress(len(rows), len(grid), row)
    if leader and leader[0]._packed:
        leader[0]._packed.keep(leader[1])
    return Sweep(rows)


def _grid(build: Callable[..., Any], choices: Mapping[str, Any]) -> list[dict[str, Any]]:
    if not callable(build) or isinstance(build, Planned):
        raise ShardplanError(
            f"sp.sweep was given {build!r}. Give a function that takes the settings of one point "
            "and returns (step, args)."
        )
    listed = {}
    for name, values in choices.items():
        is_several = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
        if not is_several or isinstance(values, str | bytes | Mapping):
            raise ShardplanError(
                f"The choice {name} is {values!r}. Give a list of values, as {name}=[{values!r}]."
            )
        listed[name] = list(values)
        if not listed[name]:
            raise ShardplanError(f"The choice {name} has no values. Give at least one.")
    try:
        inspect.signature(build, follow_wrapped=False).bind(**choices)
    except TypeError as error:
        raise ShardplanError(
            f"build cannot be called with the choices {list(choices)}: {error}. Give one choice "
            "for each of its parameters."
        ) from None
    return [dict(zip(listed, values)) for values in itertools.product(*listed.values())]


def _tried(build: Callable[..., Any], point: dict[str, Any]) -> tuple[Row, Plan | None]:
    try:
        with _entered(build(**point)) as built:
            step, args, work = _checked(built)
            plan = step.plan(*args)
            outcome = points.outcome_of(point, plan._record, plan.cost, work)
            if outcome.error:
                return Row(point, outcome.error), None
            return Row(**vars(outcome), _packed=_Packed(plan)), plan
    except Exception as error:
        # Only text is kept, since a traceback holds all that its frames held.
        LOGGER.debug("sweep: a point raised", exc_info=True)
        return Row(point, _reason(error)), None


def _entered(built: Any) -> contextlib.AbstractContextManager[Any]:
    if inspect.isgenerator(built):
        return contextlib.contextmanager(lambda: built)()
    is_context = isinstance(built, contextlib.AbstractContextManager)
    return built if is_context else contextlib.nullcontext(built)


def _checked(built: Any) -> tuple[Planned, Sequence[Any], float | None]:
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        raise ShardplanError(
            f"build returned a {type(built).__name__} that is neither (step, args) nor "
            "(step, args, work). Return one of the two."
        )
    step, args, work = built if len(built) == 3 else (*built, None)
    if not isinstance(step, Planned):
        raise ShardplanError(
            f"build returned a {type(step).__name__} as its step. Return sp.jit(fn, ...)."
        )
    if not isinstance(args, tuple | list):
        raise ShardplanError(
            f"build returned a {type(args).__name__} as its args. Return a tuple, as (x,)."
        )
    if work is not None and not (isinstance(work, numbers.Real) and 0 < float(work) < math.inf):
        raise ShardplanError(
            f"build returned {work!r} as its work. Return a positive number, such as the tokens "
            "of one call."
        )
    return step, args, None if work is None else float(work)


def _reason(error: Exception) -> str:
    if isinstance(error, ShardplanError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_users(f.filename)]
    where = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{where}: {error}"


def _show_progress(done: int, total: int, outcome: Outcome) -> None:
    """A terminal gets a line for each point, and a notebook one line that is overwritten."""
    line = f"[{done}/{total}] {points.one_line(outcome)}"
    LOGGER.info("sweep %s", line)
    if sys.stderr is not None and sys.stderr.isatty():
        print(line, file=sys.stderr, flush=True)
    elif type(sys.stdout).__module__.startswith("ipykernel"):
        print(f"\r{line:100.100}", end="\n" if done == total else "", flush=True)
