"""Tables of the seconds that it takes to reshard a value from one placement to another.

Finding a route is slow, and a table can have thousands of cells. But a route depends only on the
reshard's *pattern*: what happens to each sharded dimension, in any order, and to the partial axes.
On an axis x of four devices, both of

    f32[64, 128]       [x, -]     ->  [-, x]
    bf16[256, 8, 64]   [-, -, x]  ->  [x, -, -]

have the pattern "one dimension loses x, and one gains it", which is an all-to-all. Each pattern is
routed once, and its hops serve every value with that pattern.

To find the patterns of a whole table at once, each change to a dimension gets a random 56-bit code,
and a pattern is the sum of its codes. A dimension's size is part of its code only if the axes do
not divide it, or with ``exact``. In a small graph, how far it divides is part of it too.

A reshard is *tangled* if it has sub-axes at either end and several dimensions trade axes, as from
[x:(1)8, x:(8)2 y, z] to [z, y, x]. On three mesh axes these take nine tenths of the time to route,
and a good plan has no use for them. So with ``plain`` they get no route, and a prohibitive price.
The search can always do without: a gather and a slice are never tangled.
"""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardplan.cost.compilers import Compiler
from shardplan.cost.compute import copied
from shardplan.cost.total import CostModel
from shardplan.hardware.network import Rates
from shardplan.rules.signature import elements_in_a_byte
from shardplan.schedule.hops import LOCAL
from shardplan.schedule.routes import reduction, route, to_partial_sum
from shardplan.search.candidates import Candidates
from shardplan.search.labels import Placement, ValueLabels, deduplicate
from shardplan.search.terms import Reshard
from shardplan.sharding.axes import Axes, Shape, count, flat, is_prefix
from shardplan.sharding.traffic import ALL_REDUCE, Transfer


class _Route(NamedTuple):
    """Times are for each byte of the whole value."""

    copying: float
    sends: tuple[tuple[str, tuple[Rates, ...]], ...]
    """The kind of each collective, and its protocols."""

    def seconds(
        self, size: int, in_a_byte: int, hidden_kinds: frozenset[str], compiler: Compiler
    ) -> tuple[float, float, float]:
        """Returns the seconds of copying, of sending, and of sending that compute can hide."""
        sending = hideable = 0.0
        for kind, protocols in self.sends:
            sent = size / compiler.packing(kind, in_a_byte)
            seconds = min([latency + sent * per_byte for latency, per_byte in protocols])
            sending += seconds
            if kind in hidden_kinds:
                hideable += seconds
        return self.copying * size, sending, hideable


class _Parts(NamedTuple):
    """The distinct placements of a value, taken apart. Each part is as ``deduplicate`` gives it."""

    partials: tuple[tuple[tuple[Axes, bool], ...], np.ndarray]
    dims: list[tuple[tuple[Axes, ...], np.ndarray]]


class Reshards:
    def __init__(self, cost_model: CostModel, candidates: Candidates) -> None:
        self.network, self.copy_rate = cost_model.network, cost_model.copy_rate
        self.compiler, graph = cost_model.compiler, candidates.graph
        self.devices, self.exact = count(graph.mesh), candidates.thorough
        self.plain, self.is_small = candidates.plain_reshards, candidates.all_decide
        self._largest = Transfer.of(
            ALL_REDUCE, graph.mesh, max((t.nbytes for t in graph.tensors), default=0)
        )
        generator = random.Random(0)
        self._codes: dict[Hashable, int] = defaultdict(lambda: generator.getrandbits(56))
        self._routes: dict[int, _Route] = {}
        self._priced: dict[Hashable, dict[int, tuple[float, float, float]]] = defaultdict(dict)
        self._parts: dict[ValueLabels, _Parts] = {}

    def pairwise(self, term: Reshard) -> np.ndarray:
        """The three times of ``_Route.seconds``, from each label of the source to the target's."""
        source, target = term.source, term.target
        rows, columns = np.indices((len(source.distinct), len(target.distinct)), sparse=True)
        return self._seconds(term, rows, columns)[:, source.index][:, :, target.index]

    def unary(self, term: Reshard) -> np.ndarray:
        """Returns those times under each label of a variable that has both source and target."""
        return self._seconds(term, term.source.index, term.target.index)

    def _seconds(self, term: Reshard, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """From ``source.distinct[rows]`` to ``target.distinct[columns]``, broadcast together."""
        patterns = self._patterns(term, rows, columns)
        unique, examples, index = np.unique(patterns, return_index=True, return_inverse=True)
        example_rows = np.broadcast_to(rows, patterns.shape).flat[examples].tolist()
        example_columns = np.broadcast_to(columns, patterns.shape).flat[examples].tolist()
        times = []
        key = term.tensor.nbytes, elements_in_a_byte(term.tensor.dtype), term.hidden_kinds
        priced = self._priced[key]
        for pattern, row, column in zip(unique.tolist(), example_rows, example_columns):
            if pattern not in priced:
                if pattern not in self._routes:
                    ends = term.source.distinct[row], term.target.distinct[column]
                    self._routes[pattern] = self._route(term.tensor.shape, *ends, term.manual)
                priced[pattern] = self._routes[pattern].seconds(*key, self.compiler)
            times.append(priced[pattern])
        seconds = np.array(times).T
        seconds[0] /= term.sharers
        return seconds[:, index.ravel()].reshape(3, *patterns.shape)

    def _patterns(self, term: Reshard, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        source, target = self._split(term.source), self._split(term.target)
        (before, in_before), (after, in_after) = source.partials, target.partials
        codes = np.array([[self._codes[a, b] for b in after] for a in before])
        patterns = codes[in_before[rows], in_after[columns]]
        for size, (old, in_old), (new, in_new) in zip(term.tensor.shape, source.dims, target.dims):
            codes = np.array([[self._dim_code(size, a, b) for b in new] for a in old])
            patterns += codes[in_old[rows], in_new[columns]]
        if term.manual:  # routes differ there, so the patterns must too
            patterns += 1
        return patterns

    def _split(self, placements: ValueLabels) -> _Parts:
        if placements not in self._parts:
            partials = deduplicate((each.partial, each.may_scatter) for each in placements.distinct)
            dims = [deduplicate(axes) for axes in zip(*placements.tilings())]
            self._parts[placements] = _Parts(partials, dims)
        return self._parts[placements]

    def _dim_code(self, size: int, before: Axes, after: Axes) -> int:
        if not (before or after):
            return 0
        return self._codes[self._canonical_size(size, before, after), before, after]

    def _canonical_size(self, size: int, before: Axes, after: Axes) -> int:
        """The size at which a dimension is routed, which stands for all that route alike."""
        if not (before or after):
            return 1
        if self.exact or size % count(before) or size % count(after):
            return size
        return math.gcd(size, self.devices) if self.is_small else self.devices

    def _route(self, shape: Shape, source: Placement, target: Placement, manual: bool) -> _Route:
        if self.plain and _is_tangled(source, target):
            # However small the value is, it costs as much as an all-reduce of the largest.
            return _Route(0.0, (("tangled", ((self.network.seconds(self._largest), 0.0),)),))
        shape = tuple(map(self._canonical_size, shape, source.tiling, target.tiling))
        if target.partial and (source.may_scatter or not source.partial):
            hops = to_partial_sum(
                shape, source.tiling, source.partial, target.tiling, target.partial
            )
        elif source.partial:
            hops = reduction(
                shape, source.tiling, source.partial, target.tiling, source.may_scatter, manual
            )
        else:
            hops = route(shape, source.tiling, target.tiling, manual)
        elements, copying, sends = max(1, math.prod(shape)), 0.0, []
        for hop, before in zip(hops, (source.tiling, *(hop.tiling for hop in hops))):
            copying += copied(shape, before, hop) * self.copy_rate
            if hop.kind not in LOCAL:
                share, protocols = hop.sent / elements, self.network.protocols(hop.kind, hop.axes)
                scaled = tuple((latency, share * per_byte) for latency, per_byte in protocols)
                sends.append((hop.kind, scaled))
        return _Route(copying / elements, tuple(sends))


def _is_tangled(source: Placement, target: Placement) -> bool:
    if all(axis.is_whole for axis in flat(source.tiling + target.tiling)):
        return False
    ends = list(zip(source.tiling, target.tiling))
    losing = sum(not is_prefix(before, after) for before, after in ends)
    gaining = sum(not is_prefix(after, before) for before, after in ends)
    return losing * gaining > 1
