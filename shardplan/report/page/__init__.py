"""A plan as one HTML page that needs no other file and no network."""

from __future__ import annotations

import base64
import functools
import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import jinja2

from shardplan.record.schema import Record, Variant
from shardplan.report import summary
from shardplan.report.caveats import caveats
from shardplan.report.folding import fold_collectives, fold_live, grouped
from shardplan.report.text import saving
from shardplan.report.values import Value, Values
from shardplan.rewrite.pipeline import Pipeline
from shardplan.sharding.axes import local_size
from shardplan.units import format_bytes, format_seconds, type_name

_MOST_ROWS = 2000
"""The table of values shows this many of the largest, after equal ones are folded."""
_MOST_LINES, _MOST_AT_PEAK, _MOST_COLLECTIVES = 12, 8, 500
_MOST_CELLS = 3000
"""In a larger schedule, each box shows a group of microbatches that go round together."""


@functools.cache
def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(bytes=format_bytes, seconds=format_seconds, saving=saving)
    return environment.from_string(_asset("page.html"))


def render(record: Record, values: Values, verdict: Iterable[summary.Verdict]) -> str:
    rows, script = _rows(record, values), _asset("page.js")
    kept = sorted(rows, key=lambda row: -row["bytes"])[:_MOST_ROWS]
    collectives, timeline = fold_collectives(record.collectives), record.memory.timeline
    findings, questions = record.findings_at_hand()
    return _template().render(
        title=summary.title(record),
        verdict=verdict,
        caveats=caveats(record),
        findings=findings,
        unsearched=summary.unsearched(questions) if questions else "",
        no_waste=summary.no_waste(record),
        rewrites=summary.main_rewrites(record, _MOST_LINES),
        saved=fold_live(record.memory.saved)[:_MOST_AT_PEAK],
        tradeoff=_tradeoff_chart(record),
        pipeline=record.rewrites.pipeline,
        boxes=_boxes,
        lines=record.lines[:_MOST_LINES],
        memory=_memory_chart(timeline, summary.memory_limit(record)) if timeline else None,
        peak=record.cost.peak_memory,
        at_peak=fold_live(record.memory.at_peak)[:_MOST_AT_PEAK],
        collectives=collectives[:_MOST_COLLECTIVES],
        collectives_left_out=max(0, len(collectives) - _MOST_COLLECTIVES),
        rows_left_out=len(rows) - len(kept),
        data={
            "mesh": record.header.mesh,
            "rows": [row | {"why": row["why"]()} for row in kept],
        },
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _rows(record: Record, values: Values) -> list[dict[str, Any]]:
    """The ports by folded path, and the intermediates with those of repeated layers as one."""

    def row(name: str, value: Value, arrays: int) -> dict[str, Any]:
        itemsize = record.listing.types[record.listing.values[value._row].type].itemsize
        tiling = value.sharding.tiling
        return {
            "name": name,
            "type": type_name(value.dtype, value.shape),
            "sharding": str(value.sharding),
            "bytes": local_size(value.shape, tiling) * itemsize,
            "count": arrays,
            "source": value.source,
            "scope": _any_layer(value.scope),
            "shape": value.shape,
            "tiling": tiling,
            "why": value.why,
        }

    ports = [
        row(r.paths, values.rows[r.first.value], r.arrays)
        for r in summary.port_rows(record, full=True)
    ]
    alike = grouped(
        values.intermediates,
        lambda v: (v.primitive, v.source, v.shape, v.dtype, v.sharding, _any_layer(v.scope)),
    )
    return ports + [row(group[0].primitive, group[0], len(group)) for group in alike.values()]


@functools.lru_cache(maxsize=4096)
def _any_layer(scope: str) -> str:
    return re.sub(r"\d+(?=/|$)", "*", scope)


def _memory_chart(timeline: Sequence[int], limit: float) -> dict[str, Any]:
    """Lay out the memory chart in percent. A limit far above the peak is left off it."""
    peak = max(timeline)
    top = 1.12 * (max(peak, limit) if limit <= 2 * peak else peak) or 1
    width = 100 / len(timeline)
    heights = [100 - 100 * used / top for used in timeline]
    steps = "".join(f"V{y:.1f}H{(i + 1) * width:.2f}" for i, y in enumerate(heights))
    return {
        "outline": f"M0 100{steps}V100",
        "peak": peak,
        "peak_at": ((timeline.index(peak) + 0.5) * width, min(heights)),
        "limit": limit,
        "limit_at": 100 - 100 * limit / top if math.isfinite(limit) and limit < top else None,
    }


def _tradeoff_chart(record: Record) -> dict[str, Any] | None:
    """Step time against memory for each variant that was searched, in percent of the chart."""
    if record.search is None or len(record.search.variants) < 2:
        return None
    chosen = Variant("this plan", record.cost.seconds, record.cost.peak_memory)
    points, limit = [*record.search.variants, chosen], summary.memory_limit(record)
    most = max(point.peak_memory for point in points)
    right = 1.1 * (max(most, limit) if limit <= 2 * most else most) or 1
    fastest, slowest = (pick(point.seconds for point in points) for pick in (min, max))
    span = slowest - fastest or 1
    return {
        "points": [
            (p, 100 * p.peak_memory / right, 90 - 80 * (p.seconds - fastest) / span, p is chosen)
            for p in points
        ],
        "limit": limit,
        "limit_at": 100 * limit / right if limit < right else None,
        "fastest": fastest,
        "slowest": slowest,
        "right": right,
    }


class _Box(NamedTuple):
    tick: int
    ticks: int
    stage: int
    colour: str
    title: str


def _boxes(pipeline: Pipeline) -> list[_Box]:
    """Lay out a pipeline's schedule, with a row for each stage and a column for each tick.

    The hue tells the microbatch, and later repeats are darker.
    """
    stages, count, repeats = pipeline.stages, pipeline.microbatches, pipeline.repeats
    group = stages if stages * count * repeats > _MOST_CELLS else 1
    starts, found = pipeline.tick_of(), []
    for stage in range(stages):
        for repeat in range(repeats):
            for first in range(0, count, group):
                width = min(group, count - first)
                which = f"es {first + 1} to {first + width}" if width > 1 else f" {first + 1}"
                colour = f"hsl({210 + 300 * first // count} 65% {72 - 36 * repeat // repeats}%)"
                title = f"stage {stage + 1}: microbatch{which}, repeat {repeat + 1}"
                found.append(_Box(int(starts[stage, repeat, first]), width, stage, colour, title))
    return found
