"""Find the scans over layers, and how each runs on one microbatch.

Such a scan carries an array through contractions, and steps through weights. Only its own rows need
be independent: a loss that couples them comes after the pipeline, and sees them all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import jax
import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Jaxpr, Var
from shardplan.errors import ShardplanError
from shardplan.jaxprs.backward import holds_backward_pass, is_backward
from shardplan.rewrite.parts.cuts import Cut, OpSpec, Partial, State
from shardplan.rewrite.parts.flat import Flat, Node, elements, nbytes
from shardplan.rewrite.parts.flows import Coupled, Follower, Narrower
from shardplan.rewrite.parts.splits import analysis_of
from shardplan.rewrite.safety import Change, hazard_in

_MOST_LEFT_OUT = 0.25
"""The share of the layers' FLOPs that may be in scans which cannot be pipelined."""


class NoPipeline(ShardplanError):
    """Raised when the layers cannot be pipelined. It names the line at fault, and the fix."""


@dataclass(frozen=True, eq=False)
class LayerScan:
    node: Node
    spec: OpSpec
    source: str
    runs: int
    """How often the whole scan runs in a step."""

    @property
    def flops(self) -> float:
        return self.runs * self.node.flops

    @property
    def carried_bytes(self) -> int:
        """The bytes that pass from one layer to the next, for the whole batch."""
        consts, carried = compat.scan_counts(self.node.eqn.params)
        return sum(map(nbytes, self.node.eqn.invars[consts : consts + carried]))

    @property
    def weight_bytes(self) -> int:
        start = sum(compat.scan_counts(self.node.eqn.params))
        stacks = zip(self.node.eqn.invars[start:], self.spec.operands[start:])
        return sum(nbytes(atom) for atom, state in stacks if state is None)


@dataclass(eq=False)
class Layers:
    flat: Flat
    rows: int
    """The number of microbatches must divide this."""
    scans: list[LayerScan] = field(default_factory=list)

    @property
    def main(self) -> LayerScan:
        """The first of the scans over the stack that has the most work."""
        length = max(self.scans, key=lambda scan: scan.flops).node.trips
        return next(scan for scan in self.scans if scan.node.trips == length)

    @cached_property
    def constrained(self) -> dict[str, str]:
        """The mesh axes that constraints within the layers name, each with its first line."""
        lines: dict[str, str] = {}
        for scan in self.scans:
            for node in _nodes_within(scan.node):
                if node.name in ("sharding_constraint", "reshard"):
                    params = node.eqn.params
                    sharding = params.get("sharding", params.get("dst_sharding"))
                    for axis in jax.tree.leaves(tuple(getattr(sharding, "spec", ()))):
                        lines.setdefault(axis, node.source or scan.source)
        return lines


def layers_of(jaxpr: Jaxpr, microbatches: int | None = None) -> Layers:
    """Find the scans over layers that can run in so many microbatches, or raise ``NoPipeline``."""
    analysis = analysis_of(jaxpr)
    if (Layers, microbatches) not in analysis.found:
        analysis.found[Layers, microbatches] = _Finder(analysis.flat, microbatches).layers()
    return analysis.found[Layers, microbatches]


class _Finder:
    def __init__(self, flat: Flat, microbatches: int | None) -> None:
        self._flat, self._microbatches = flat, microbatches
        self._scans: dict[Node, LayerScan] = {}
        self._refused: list[tuple[float, str]] = []
        self._rows = microbatches or 0
        self._activations: dict[tuple[int, ...], Cut] = {}
        """How carries of these shapes were cut, so that their cotangents are cut alike."""

    def layers(self) -> Layers:
        self._visit(self._flat, 1, "unknown:0")
        left_out = sum(flops for flops, _ in self._refused)
        if left_out > _MOST_LEFT_OUT * (left_out + sum(s.flops for s in self._scans.values())):
            # A backward pass has the most FLOPs, but its forward pass tells the cause better.
            most = max(flops for flops, _ in self._refused)
            raise NoPipeline(next(why for flops, why in self._refused if 4 * flops >= most))
        if not self._scans:
            line = _busiest_line(self._flat)
            raise NoPipeline(
                f"Its layers{f', as at {line},' if line else ''} do not run in a scan over their "
                "weights. Stack the weights, and run the layers with jax.lax.scan, nnx.scan or "
                "nn.scan."
            )
        return Layers(self._flat, self._rows, list(self._scans.values()))

    def _visit(self, flat: Flat, runs: int, around: str) -> None:
        residuals: dict[Var, State] = {}
        for node in flat.nodes:
            if not node.bodies or not node.flops or node.name == "shard_map":
                continue
            source, refusal = node.source or around, None
            if _may_be_layers(node):
                try:
                    spec = self._spec(node, residuals, source)
                except NoPipeline as error:
                    refusal = str(error)
                else:
                    if _reads_weights(node, spec.operands):
                        self._scans[node] = LayerScan(node, spec, source, runs)
                        carried = compat.scan_counts(node.eqn.params)[1]
                        residuals.update(zip(node.eqn.outvars[carried:], spec.results[carried:]))
                        continue
            before = len(self._scans)
            for body in node.bodies:
                self._visit(body, runs * node.trips, source)
            if refusal and len(self._scans) == before:  # else it was a loop around the layers
                self._refused.append((runs * node.flops, refusal))

    def _spec(self, node: Node, residuals: dict[Var, State], source: str) -> OpSpec:
        if hazard := hazard_in(node.eqn.params["jaxpr"], Change.MAP | Change.SPECULATE):
            raise NoPipeline(hazard.describe(source))
        refusals = []
        for given in _guesses(node, residuals, self._activations):
            cuts = [(x, s) for x, s in zip(node.eqn.invars, given) if isinstance(s, Cut)]
            rows = math.gcd(*(x.aval.shape[cut.dim] // cut.stride for x, cut in cuts))
            try:
                spec = self._followed(node, given, rows)
            except Coupled as coupled:
                refusals.append(coupled)
                continue
            _check_reductions(node, spec, source)
            consts, carried = compat.scan_counts(node.eqn.params)
            for atom, state in list(zip(node.eqn.invars, spec.operands))[consts : consts + carried]:
                if isinstance(state, Cut):
                    self._activations[atom.aval.shape] = state
            return spec
        if not refusals:
            raise NoPipeline(f"What the layers at {source} carry has no rows. Give it a batch.")
        raise NoPipeline(_why(refusals[0], source))

    def _followed(self, node: Node, given: tuple[State, ...], rows: int) -> OpSpec:
        size = math.gcd(rows, self._rows)
        while size > 1:
            try:
                spec = Follower(size).forward(node, given)
            except Narrower as narrower:
                size = narrower.size
                continue
            if self._microbatches in (None, size):
                self._rows = size
                return spec
            break
        raise Coupled(node, "has too few rows to divide")


def _may_be_layers(node: Node) -> bool:
    if node.name != "scan" or not _reads_weights(node, (None,) * len(node.eqn.invars)):
        return False
    consts, carried = compat.scan_counts(node.eqn.params)
    carries = node.eqn.invars[consts : consts + carried]
    return not holds_backward_pass(node.eqn) and any(elements(atom) > 1 for atom in carries)


def _reads_weights(scan: Node, states: tuple[State, ...]) -> bool:
    """Whether ``scan`` steps through weights, and not only rows and keys as a recurrence does."""
    start = sum(compat.scan_counts(scan.eqn.params))
    return any(
        state is None
        and atom.aval.ndim > 1
        and any(jnp.issubdtype(atom.aval.dtype, kind) for kind in (jnp.inexact, jnp.int8))
        for atom, state in zip(scan.eqn.invars[start:], states[start:])
    )


def _guesses(
    scan: Node, residuals: dict[Var, State], activations: dict[tuple[int, ...], Cut]
) -> Iterator[tuple[State, ...]]:
    """Yield guesses at the states of the operands of ``scan``, the likeliest first."""
    consts, carried = compat.scan_counts(scan.eqn.params)
    atoms = scan.eqn.invars
    shapes = [getattr(atom.aval, "shape", ()) for atom in atoms[consts : consts + carried]]
    stacks = [residuals.get(x) if type(x) is Var else None for x in atoms[consts + carried :]]
    cut = [state if isinstance(state, Cut) else None for state in stacks]
    if any(cut):  # a backward pass: the rows are those of its forward pass
        yield (*[None] * consts, *map(activations.get, shapes), *cut)
        yield (*[None] * (consts + carried), *cut)
        return
    largest = max(shapes, key=math.prod)
    for dim in (dim for dim, size in enumerate(largest) if size > 1):
        yield (*[None] * consts, *(Cut(dim) if s == largest else None for s in shapes), *cut)


def _why(coupled: Coupled, source: str) -> str:
    first = coupled.nodes[0]
    line = next(filter(None, (node.source for node in coupled.nodes)), source)
    why = (
        f"The rows of the batch are coupled at {line}, where {first.name} {coupled.how}. Let the "
        "layers treat each row by itself, and combine the rows after the scan."
    )
    if is_backward(coupled.nodes[-1].eqn):  # a weight's gradient is a sum over the rows
        why += " If they compute weights from other weights, do that before the scan."
    return why


def _check_reductions(scan: Node, spec: OpSpec, source: str) -> None:
    """Refuse bitwise reductions: the stages combine terms with scatters, and none is bitwise."""
    for atom, state in zip((*scan.eqn.invars, *scan.eqn.outvars), spec.operands + spec.results):
        is_bitwise = isinstance(state, Partial) and state.combine in ("or", "and")
        if is_bitwise and atom.aval.dtype != bool:
            raise NoPipeline(f"The layers at {source} reduce bits over rows. Do that after them.")


def _nodes_within(node: Node) -> Iterator[Node]:
    for body in node.bodies:
        for inner in body.nodes:
            yield inner
            yield from _nodes_within(inner)


def _busiest_line(flat: Flat) -> str | None:
    """The line whose contractions have the most FLOPs."""
    flops: dict[str | None, float] = {}
    for node in flat.nodes:
        flops[node.source] = flops.get(node.source, 0) + node.flops
    return max(filter(None, flops), key=flops.__getitem__, default=None)
