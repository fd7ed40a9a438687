"""Choose the sizes of the mesh axes that a program names, given the number of devices.

There are too many ways to try them all. For the names data, fsdp and tensor the order might be:

    each axis alone, as large as its pins allow   data=64 | fsdp=64 | tensor=8 x x=8
    every split between the best two              fsdp=32 x data=2 | fsdp=16 x data=4 | ...
    from the best, while that gains: move a       fsdp=32 x tensor=2 | fsdp=16 x tensor=4 | ...
    factor to another axis, or reorder the axes

The spare axis ``x`` takes the devices that no name can use. If the program has a name that binds
nothing, as when its constraints are ignored, that is the spare one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence

from shardplan.hardware.description import domain_size
from shardplan.rewrite.pipeline import Pipeline
from shardplan.sharding.partition_spec import MeshShape
from shardplan.tune import thresholds
from shardplan.tune.config import Config, Trial
from shardplan.tune.moves.recomputation import likely_to_fit
from shardplan.tune.objective import REFUSED, Key
from shardplan.tune.tuner import Tuner
from shardplan.units import divisors


class NamedSizes:
    """Shares out the devices among the names. With a pipeline, those are one stage's devices."""

    def __init__(self, tuner: Tuner, pipeline: Pipeline | None = None) -> None:
        axes, hardware = tuner.tracings.axes, tuner.objective.hardware
        self._tuner, self._pipeline = tuner, pipeline
        self._stages = {pipeline.axis: pipeline.stages} if pipeline else {}
        self._devices = tuner.devices // math.prod(self._stages.values())
        self._names, self._distinct, idle = (
            [name for name in names if name not in self._stages]
            for names in (axes.names, axes.distinct, axes.idle)
        )
        self._own = axes.own
        unused = (name for name in _spare_names() if name not in (*axes.names, *self._stages))
        count = max(1, 3 - len(self._distinct))  # so that there can be three axes
        self._spares = list(itertools.islice(itertools.chain(idle, unused), count))
        is_one_switch = not hardware.torus and not 0 < domain_size(hardware) < self._devices
        self._keeps_order = bool(self._own) or is_one_switch
        self._trials: dict[MeshShape, Trial] = {}

    def first_mesh(self) -> MeshShape:
        """The mesh that the code was written for, or else one that no pin can refuse."""
        own = {name: size for name, size in self._own.items() if name not in self._stages}
        is_complete = math.prod(own.values()) == self._devices
        return self._mesh(own if is_complete else {self._spares[0]: self._devices})

    def configs(self, start: Trial) -> Iterator[Config]:
        devices, spare = self._devices, self._spares[0]
        self._trials[start.config.mesh] = start
        alone: dict[str, Key] = {}
        for name in [*self._distinct, spare]:
            for size in reversed(divisors(devices)):
                alone[name] = yield from self._try({spare: devices // size, name: size})
                if alone[name][0] != REFUSED or name == spare:
                    break
        ranked = sorted(alone, key=alone.__getitem__) + self._spares[1:]
        for size in reversed(divisors(devices)):
            yield from self._try({ranked[0]: devices // size, ranked[1]: size})
            yield from self._try({ranked[1]: size, ranked[0]: devices // size})
        best = None
        while best is not self._best:
            best = self._best
            sizes = {n: size for n, size in best.config.mesh if size > 1 and n not in self._stages}
            for neighbour in _neighbours(sizes, ranked, self._spares):
                yield from self._try(neighbour)
                if best is not self._best:
                    break

    @property
    def _best(self) -> Trial:
        return min(self._trials.values(), key=self._tuner.key)

    def _try(self, sizes: Mapping[str, int]) -> Generator[Config, None, Key]:
        """Yields the best config on this mesh if that is new, and returns how it did."""
        mesh, best = self._mesh(sizes), self._best
        if mesh not in self._trials:
            if sum(each.has_plan for each in self._trials.values()) >= thresholds.MOST_NAMED_MESHES:
                return REFUSED, 0
            config = best.config.with_(mesh=mesh)
            if not best.has_plan:
                config = likely_to_fit(self._tuner, Config(mesh, pipeline=self._pipeline))
            yield config
            self._trials[mesh] = self._tuner.evaluate(config)
        return self._tuner.key(self._trials[mesh])

    def _mesh(self, sizes: Mapping[str, int]) -> MeshShape:
        """Every name stays. The first axis gets the slowest links, so the stages come first."""
        used = {name: size for name, size in sizes.items() if size > 1}
        order = [*self._names, *self._spares] if self._keeps_order else [*used, *self._names]
        order = [*self._own, *order] if self._stages.keys() & self._own else [*self._stages, *order]
        every = dict.fromkeys(self._names, 1) | used | self._stages
        return tuple((name, every[name]) for name in dict.fromkeys(order) if name in every)


def _neighbours(
    sizes: dict[str, int], targets: Sequence[str], spares: Sequence[str]
) -> Iterator[dict[str, int]]:
    """With one axis last, or with one axis or a prime factor of it given to another."""
    for name in sizes:
        yield {other: size for other, size in sizes.items() if other != name} | {name: sizes[name]}
    idle_spares = [name for name in spares if name not in sizes]
    # The axes in use come first, so that a move which gained is soon tried again.
    for target in dict.fromkeys([*reversed(sizes), *targets]):
        if target in idle_spares[1:]:  # they are all alike
            continue
        for source, size in sizes.items():
            primes = [n for n in reversed(divisors(size)) if len(divisors(n)) == 2]
            for factor in [*primes, size] if source != target else ():
                yield sizes | {source: size // factor, target: sizes.get(target, 1) * factor}


def _spare_names() -> Iterator[str]:
    yield from "xyz"
    yield from (f"x{number}" for number in itertools.count(2))
