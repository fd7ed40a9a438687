"""The rewritten programs that the options allow. Nothing here knows a sharding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.planning.program import Program
from shardplan.rewrite import Rewrites
from shardplan.rewrite.offload import optimizer_state
from shardplan.rewrite.parts import (
    Candidate,
    Split,
    batch_candidates,
    chunk_candidates,
    why_coupled,
)
from shardplan.rewrite.recompute import Layer, Residuals
from shardplan.rewrite.recompute.layers import equal_layers
from shardplan.trace import calls

PLAIN = Rewrites(expands=True, unflattens=True)
"""What every search does to a program."""

_LARGE, _SMALL_ENOUGH = 0.04, 0.02
"""As shares of the budget: a value that is worth chunking, and a chunk of it."""
_MOST_REGIONS, _MOST_CHUNKS = 3, 32
_MOST_CHUNKED_FLOPS = 1.02


class Variants:
    def __init__(self, program: Program, devices: int, budget: float) -> None:
        self._program, self._options = program, program.options
        self._devices, self._budget = devices, budget
        self._state = sorted({*program.state, *program.kept})
        eqns = list(calls.equations(program.traced.jaxpr))
        self.has_backward_pass = any(map(compat.is_transposed, eqns))
        self.has_checkpoints = any(
            eqn.primitive.name == "remat2" and eqn.params["differentiated"] for eqn in eqns
        )
        self.ignores_checkpoints = self.has_checkpoints and "checkpoints" in self._options.ignore
        self.demands_parts = (self._options.microbatches or 1) > 1

    @cached_property
    def batch(self) -> Candidate | None:
        found = batch_candidates(self._program.traced.jaxpr, [source for source, _ in self._state])
        parts = self._options.microbatches or 1
        return next((each for each in found[:1] if each.size % parts == 0), None)

    def why_no_batch(self) -> str:
        jaxpr, state = self._program.traced.jaxpr, [source for source, _ in self._state]
        for each in batch_candidates(jaxpr, state):
            return f"The batch is {each.label}, and its parts must divide {each.size}."
        return why_coupled(jaxpr, state)

    def microbatches(self) -> Iterator[Split | None]:
        """From the whole batch on, each with at least half as many parts again as the last."""
        asked = self._options.microbatches
        if asked is None or asked == 1:
            yield None
        if asked is None and self.batch is not None:
            last = 1
            for parts in divisors(self.batch.size):
                if parts >= 1.5 * last:
                    yield self.batch.split(last := parts)
        elif asked is not None and asked > 1:
            if self.batch is None:
                raise ShardplanError(
                    f"{self._options.name} cannot run in microbatches={asked} parts. "
                    f"{self.why_no_batch()} Change that, or leave out `microbatches`."
                )
            yield self.batch.split(asked)

    def layers(self, rewrites: Rewrites) -> list[Layer]:
        options = self._options
        may_change = options.recompute or self._program.may_offload or self.ignores_checkpoints
        if not (self.has_backward_pass and may_change):
            return []
        return self._program.rewriter.recomputation(rewrites).layers

    def lean(self, microbatches: Split | None, *, offloads: bool = False) -> Rewrites:
        """Layers recompute all that they may, and with ``offloads`` put the rest on the host."""
        rewrites = replace(
            PLAIN, microbatches=microbatches, ignores_checkpoints=self.ignores_checkpoints
        )
        layers, choices = self.layers(rewrites), []
        for group in equal_layers(layers):
            layer = layers[group[0]]
            saved = () if self._options.recompute else _kept(layer, tuple(layer.values))
            if offloads:
                choices.append(Residuals(group, offloaded=_kept(layer, saved)))
            else:
                choices.append(Residuals(group, saved=saved))
        return replace(rewrites, residuals=tuple(choices))

    def chunkings(self, rewrites: Rewrites) -> Iterator[Rewrites]:
        """Whole, and then with one more region in chunks each time, the largest first."""
        yield (rewrites := replace(rewrites, chunks=()))
        for _ in range(_MOST_REGIONS if self._options.microbatches != 1 else 0):
            jaxpr = self._program.rewriter.apply(replace(rewrites, offloaded_state=()))
            split = next(filter(None, map(self._chunks_for, chunk_candidates(jaxpr))), None)
            if split is None:
                return
            yield (rewrites := replace(rewrites, chunks=(*rewrites.chunks, split)))

    def chunked(self, rewrites: Rewrites, regions: int = _MOST_REGIONS) -> Rewrites:
        *_, last = itertools.islice(self.chunkings(rewrites), regions + 1)
        return last

    def _chunks_for(self, region: Candidate) -> Split | None:
        share = region.bytes / self._devices / self._budget
        counts = [parts for parts in divisors(region.size) if parts <= _MOST_CHUNKS]
        if share < _LARGE or region.extra_flops > _MOST_CHUNKED_FLOPS or not counts:
            return None
        return region.split(next((n for n in counts if share / n <= _SMALL_ENOUGH), counts[-1]))

    @cached_property
    def optimizer_state(self) -> tuple[tuple[int, int], ...]:
        """The state that could be on the host. Where the user has given a memory, it stays."""
        program = self._program
        shared = {side for side, settled in program.settled.items() if settled.is_shared}
        movable = [
            (source, target)
            for source, target in self._state
            if source not in program.refs and (False, source) not in shared
            if not (program.inputs[source].names_memory or program.outputs[target].names_memory)
        ]
        return tuple(optimizer_state(program.traced.jaxpr, movable))


def _kept(layer: Layer, saved: tuple[str, ...]) -> tuple[str, ...]:
    """The values that the backward pass reads from memory, if it may find ``saved`` there."""
    kept = set(layer.restoration(Residuals((), saved)).saved)
    return tuple(name for name, var in layer.values.items() if var in kept)


def divisors(size: int) -> list[int]:
    """Above 1, in order."""
    small = [n for n in range(1, int(size**0.5) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)} - {1})
