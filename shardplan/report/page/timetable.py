"""The picture of a pipeline's schedule: a row for each stage, and a column for each tick."""

from __future__ import annotations

from typing import NamedTuple

from shardplan.rewrite.pipeline import Pipeline

_MOST_CELLS = 3000
"""With more cells than this, each box shows a group of microbatches that go round together."""


class Box(NamedTuple):
    tick: int
    ticks: int
    stage: int
    colour: str
    title: str


def boxes(pipeline: Pipeline) -> list[Box]:
    """Lay out the schedule's boxes. The hue tells the microbatch, and later repeats are darker."""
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
                found.append(Box(int(starts[stage, repeat, first]), width, stage, colour, title))
    return found
