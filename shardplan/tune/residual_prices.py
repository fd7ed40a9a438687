"""What each value of a layer costs to keep and to recompute, read off a priced schedule.

The schedule is of a variant that recomputes much, so most values are there twice. The copy in the
backward pass gives the price. It is charged only for collectives that it alone causes: a weight is
gathered for the backward pass anyway.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardplan.compat import Var
from shardplan.cost.total import CostBreakdown
from shardplan.graph.ir import Op
from shardplan.jaxprs.rebuild import variables
from shardplan.rewrite.recompute import Layer
from shardplan.rules import TRAITS
from shardplan.rules.signature import EDGE, LINK
from shardplan.sharding.axes import Shape


class Price(NamedTuple):
    """Of one value, on one device, over all the trips of its layer."""

    bytes: float
    saving: float
    """The seconds to write it to memory and read it back."""
    offloading: float
    """The seconds to send it to the host and back."""
    recomputing: float
    """The seconds to run its producer again."""


class Prices(NamedTuple):
    values: list[dict[Var, Price]]
    """For each layer."""
    step: float
    """The seconds of the whole step."""
    memory: float
    """The bytes of a device."""


def residual_prices(layers: Sequence[Layer], breakdown: CostBreakdown, share: float) -> Prices:
    """For devices that each hold and run this ``share`` of what one of ``breakdown`` does."""
    hardware, measured = breakdown.cost_model.hardware, _Measured(layers, breakdown)
    found = []
    for layer in layers:
        runs = max(measured.runs.get(var, layer.trips) for var in layer.values.values())
        prices = {}
        for var in layer.values.values():
            size, producer = share * measured.size(var, layer.twin[var]), layer.producer.get(var)
            prices[var] = Price(
                bytes=size * layer.trips,
                saving=2 * size * runs / hardware.memory_bandwidth,
                offloading=2 * size * runs / hardware.host_bandwidth,
                recomputing=share * measured.seconds(layer, producer.outvars) if producer else 0.0,
            )
        found.append(prices)
    return Prices(found, share * breakdown.cost.seconds, hardware.memory)


class _Measured:
    def __init__(self, layers: Sequence[Layer], breakdown: CostBreakdown) -> None:
        self._breakdown, self._graph = breakdown, breakdown.schedule.graph
        self._forward = {var for layer in layers for eqn in layer.eqns for var in eqn.outvars}
        self._copies = {layer.twin[var] for layer in layers for var in layer.producer}
        self._owner = {op: self._variable_of(op) for op in self._graph.ops}
        self.runs: dict[Var, int] = {}
        self._sizes: dict[Var, int] = {}
        self._shares: dict[Shape, float] = {}
        self._measure_sizes()
        self._seconds: dict[Var | None, float] = defaultdict(float)
        for item in breakdown.items:
            self._seconds[self._owner[item.op]] += item.compute
        self._measure_collectives(layers)

    def _variable_of(self, op: Op) -> Var | None:
        """A result of the layer's equation that ``op`` is, or lies within."""
        eqn, call = op.eqn, op.call
        while eqn is not None:
            for var in eqn.outvars:
                if var in self._forward or var in self._copies:
                    return var
            eqn, call = (call.eqn, call.parent) if call else (None, None)
        return None

    def _measure_sizes(self) -> None:
        graph, tilings = self._graph, self._breakdown.schedule.decisions.tilings
        for op, owner in self._owner.items():
            if owner is not None and op.signature.name not in (LINK, EDGE):
                for var, value in zip(op.eqn.outvars, op.outs):
                    tensor = graph.tensors[value]
                    self._sizes[var] = size = tensor.local_bytes(tilings[value])
                    self.runs[var] = graph.block[value].trips
                    share = size / max(1, tensor.nbytes)
                    self._shares[tensor.shape] = min(share, self._shares.get(tensor.shape, 1))

    def _measure_collectives(self, layers: Sequence[Layer]) -> None:
        schedule, cost = self._breakdown.schedule, self._breakdown.cost
        network = self._breakdown.cost_model.network
        exposed = (cost.seconds - cost.compute_seconds) / (cost.communication_seconds or 1)
        activations = {layer.twin[var] for layer in layers for var in _activations(layer)}
        read_anyway = {v for v, op, _ in self._graph.reads() if self._owner[op] not in self._copies}
        for step, block in schedule.steps():
            owner = self._owner[step.op]
            if owner not in self._copies:
                continue
            if step.hop is not None and step.operand is not None:
                producer = self._graph.producer[step.ins[0].value]
                is_weight = producer is None or self._owner[producer] not in activations
                if is_weight or step.ins[0].value in read_anyway:
                    continue
            if owner in activations:
                seconds = sum(map(network.seconds, self._breakdown.transfers(step)))
                self._seconds[owner] += exposed * seconds * block.trips

    def size(self, var: Var, twin: Var) -> float:
        """A value that is no operation's result is taken to be sharded like others of its shape."""
        shape = getattr(var.aval, "shape", None)
        if shape is None:
            return 0
        estimate = var.aval.size * var.aval.dtype.itemsize * self._shares.get(shape, 1)
        return self._sizes.get(var, self._sizes.get(twin, estimate))

    def seconds(self, layer: Layer, results: Sequence[Var]) -> float:
        if not any(var in self._sizes or var in self._seconds for var in results):
            return 0.0  # only the backward pass needs it, so it runs once wherever it is
        again = [
            self._seconds[twin] for var in results if (twin := layer.twin[var]) in self._seconds
        ]
        return sum(again or (self._seconds.get(var, 0.0) for var in results))


def _activations(layer: Layer) -> set[Var]:
    """The values that are more than a cast or a view of the weights."""
    found = set(layer.inputs)
    for eqn in layer.eqns:
        if TRAITS[eqn.primitive.name].contraction or not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found
