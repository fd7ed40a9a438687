"""Which stage runs which microbatch, through which of its layers, at each tick.

With 2 stages, the microbatches a to d, and 2 repeats (capitals are the second):

    tick       0  1  2  3  4  5  6  7  8
    stage 0    a  b  A  B  c  d  C  D  .         layers 0 and 2
    stage 1    .  a  b  A  B  c  d  C  D         layers 1 and 3

Microbatches go round in groups of as many as there are stages. So one comes back to the first stage
just as that is free for it, and none has to wait in a buffer. The dots are the *bubble*.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MOST_FILLER = 1 / 32
"""The share of layers that may be added, and skipped, so that they divide: 126 run as 128."""


class Timetable(NamedTuple):
    """Arrays of shape ``[ticks, stages]``. The bubble repeats the nearest busy tick's entry."""

    microbatch: np.ndarray
    repeat: np.ndarray
    is_busy: np.ndarray


@dataclass(frozen=True)
class Pipeline:
    axis: str
    """The mesh axis along which the stages lie."""
    stages: int
    microbatches: int
    repeats: int
    """How often a microbatch passes through each stage."""

    def __str__(self) -> str:
        repeats = f" and {self.repeats} repeats" if self.repeats > 1 else ""
        return f"{self.stages} stages, with {self.microbatches} microbatches{repeats}"

    @property
    def is_valid(self) -> bool:
        is_positive = min(self.stages - 1, self.microbatches, self.repeats) >= 1
        return is_positive and (self.repeats == 1 or self.microbatches % self.stages == 0)

    @property
    def ticks(self) -> int:
        return self.microbatches * self.repeats + self.stages - 1

    @property
    def bubble(self) -> float:
        """The share of the ticks in which a stage has no microbatch."""
        return (self.stages - 1) / self.ticks

    def layers_a_tick(self, layers: int) -> int:
        return -(-layers // (self.stages * self.repeats))

    def filler(self, layers: int) -> int:
        return -layers % (self.stages * self.repeats)

    def divides(self, layers: int) -> bool:
        return self.filler(layers) <= _MOST_FILLER * layers

    def layers_of_stages(self, layers: int) -> np.ndarray:
        """The layers of each stage, in the order in which it runs them. The filler comes last."""
        numbers = np.arange(layers + self.filler(layers)).reshape(self.repeats, self.stages, -1)
        return numbers.swapaxes(0, 1).reshape(self.stages, -1)

    def timetable(self) -> Timetable:
        stages, turns = self.stages, self.microbatches * self.repeats
        late = np.subtract.outer(np.arange(self.ticks), np.arange(stages)).astype(np.int32)
        turn = late.clip(0, turns - 1)
        microbatch = turn // (stages * self.repeats) * stages + turn % stages
        return Timetable(microbatch, turn // stages % self.repeats, turn == late)

    def tick_of(self) -> np.ndarray:
        """The inverse of the timetable: ``[stages, repeats, microbatches]``."""
        stage, repeat, microbatch = np.indices((self.stages, self.repeats, self.microbatches))
        group, place = np.divmod(microbatch, self.stages)
        return ((group * self.repeats + repeat) * self.stages + place + stage).astype(np.int32)
