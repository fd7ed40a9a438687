"""Choose for each value of each layer whether to save, offload or recompute it.

It is a small integer program. Each value v has binary variables ``save``, ``offload`` and
``recompute``, where the last belongs to its producer. Write ``has(v)`` for their sum.

    minimise     the seconds of all that is chosen
    subject to   has(v) >= 1               if the backward pass reads v
                 has(u) >= recompute(v)    if the producer of v reads u
                 the saved bytes fit the room on the device, and the offloaded ones on the host

Equal layers share their variables, so the program's size does not grow with the depth.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint

from shardplan.compat import Var
from shardplan.cost.total import CostBreakdown
from shardplan.jaxprs.rebuild import variables
from shardplan.rewrite.recompute import Layer, Residuals
from shardplan.rewrite.recompute.layers import equal_layers, may_offload
from shardplan.solver import highs
from shardplan.tune import thresholds
from shardplan.tune.residual_prices import Prices, residual_prices


class _Total(NamedTuple):
    """Predicted for a choice, on one device. Only differences in seconds mean something."""

    bytes: float
    seconds: float


class Forecast:
    """What a plan would gain if its layers used more memory for residuals than under ``start``.

    Args:
      priced: Gives a plan that has the layers' values, when their prices are first needed.
      share: How much of what one device of that plan holds and runs falls to one of ours.
      host: How many bytes may be offloaded.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        start: tuple[Residuals, ...],
        priced: Callable[[], CostBreakdown],
        *,
        share: float,
        recomputes: bool,
        host: float,
    ) -> None:
        self._layers, self._start, self._recomputes, self._host = layers, start, recomputes, host
        self._priced, self._share = priced, share
        self._choices: dict[float, tuple[Residuals, ...]] = {}
        self.is_scanned = all(layer.trips > 1 for layer in layers)

    @cached_property
    def _prices(self) -> Prices:
        return residual_prices(self._layers, self._priced(), self._share)

    def choice(self, free_bytes: float) -> tuple[Residuals, ...]:
        """The fastest residuals that take at most so many bytes more."""
        if free_bytes not in self._choices:
            room = self._total(self._start).bytes + free_bytes
            found = self._solve(equal_layers(self._layers), room)
            self._choices[free_bytes] = self._topped_up(found, room) if found else self._start
        return self._choices[free_bytes]

    def saving(self, free_bytes: float) -> float:
        """The seconds that the choice for so many bytes saves."""
        return self._total(self._start).seconds - self._total(self.choice(free_bytes)).seconds

    def extra_bytes(self, choice: Sequence[Residuals]) -> float:
        return self._total(choice).bytes - self._total(self._start).bytes

    def _total(self, choices: Sequence[Residuals]) -> _Total:
        size = seconds = 0.0
        for choice in choices:
            layer, prices = self._layers[choice.layers[0]], self._prices.values[choice.layers[0]]
            plan, count = layer.restoration(choice), len(choice.layers)
            original = {twin: var for var, twin in layer.twin.items()}
            size += count * sum(prices[var].bytes for var in plan.saved)
            seconds += count * sum(prices[var].saving for var in plan.saved)
            seconds += count * sum(prices[var].offloading for var in plan.offloaded)
            for eqn in plan.recomputed:
                made = next(original[var] for var in eqn.outvars if var in original)
                seconds += count * prices[made].recomputing
        return _Total(size, seconds)

    def _topped_up(self, choices: list[Residuals], room: float) -> tuple[Residuals, ...]:
        """Give the room that is left to the last few of the largest group of equal layers."""
        group = max(choices, key=lambda choice: len(choice.layers))
        count, left = len(group.layers), room - self._total(choices).bytes
        richer = self._solve([group.layers], np.inf) if count > 1 else None
        if richer is None:
            return tuple(choices)
        before, after = self._total([group]), self._total(richer)
        few = int(min(count - 1, count * left / max(1, after.bytes - before.bytes)))
        gain = few / count * (before.seconds - after.seconds)
        if few < 1 or gain <= thresholds.LEAST_GAIN * self._prices.step:
            return tuple(choices)
        return (
            *(choice for choice in choices if choice is not group),
            dataclasses.replace(group, layers=group.layers[:-few]),
            dataclasses.replace(richer[0], layers=group.layers[-few:]),
        )

    def _solve(self, groups: Sequence[tuple[int, ...]], room: float) -> list[Residuals] | None:
        program = _Program()
        for group in groups:
            self._add(program, group)
        chosen = program.solve(room, self._host)
        if chosen is None:
            return None

        def names(group: tuple[int, ...], action: str) -> tuple[str, ...]:
            values = self._layers[group[0]].values
            return tuple(name for name, var in values.items() if (action, var) in chosen)

        return [Residuals(group, names(group, "save"), names(group, "offload")) for group in groups]

    def _add(self, program: _Program, group: tuple[int, ...]) -> None:
        layer, weight = self._layers[group[0]], len(group) / self._prices.step
        columns: dict[Var, list[int]] = {}
        for var, price in self._prices.values[group[0]].items():
            size, columns[var] = len(group) * price.bytes, []
            if self._recomputes and var in layer.producer:
                first = layer.producer[var].outvars[0]
                columns[var].append(
                    program.column(("recompute", first), weight * price.recomputing)
                )
                if var in layer.selected:
                    continue
            cost = weight * price.saving + size * thresholds.FULL_DEVICE_GAIN / self._prices.memory
            columns[var].append(program.column(("save", var), cost, on_device=size))
            if self._host and may_offload(var):
                cost = weight * price.offloading
                columns[var].append(program.column(("offload", var), cost, on_host=size))
        for var in filter(columns.__contains__, layer.wanted):
            program.require(columns[var], None)
        for var, eqn in layer.producer.items() if self._recomputes else ():
            for operand in filter(columns.__contains__, variables(eqn.invars)):
                program.require(columns[operand], columns[var][0])


class _Program:
    """Binary columns, and rows that each say that one of some columns is needed."""

    def __init__(self) -> None:
        self._columns: dict[Hashable, int] = {}
        self._amounts: list[tuple[float, float, float]] = []
        self._entries: list[tuple[int, int, int]] = []
        self._least: list[int] = []

    def column(self, key: Hashable, cost: float, on_device: float = 0, on_host: float = 0) -> int:
        if key not in self._columns:
            self._columns[key] = len(self._amounts)
            self._amounts.append((cost, on_device, on_host))
        return self._columns[key]

    def require(self, any_of: Sequence[int], given: int | None) -> None:
        """One of ``any_of`` must be chosen if ``given`` is; with None, in any case."""
        row = len(self._least)
        self._entries += [(1, row, column) for column in any_of]
        if given is not None:
            self._entries.append((-1, row, given))
        self._least.append(int(given is None))

    def solve(self, room: float, host: float) -> set[Hashable] | None:
        if not self._entries:
            return set()
        costs, on_device, on_host = np.array(self._amounts).T
        signs, *places = zip(*self._entries)
        needs = sparse.coo_array((signs, places), shape=(len(self._least), len(costs)))
        unit = max(1, on_device.max())  # the solver's tolerances are for numbers near one
        solution = highs.solve(
            1e3 * costs,
            is_integer=np.ones(len(costs)),
            bounds=Bounds(0, 1),
            constraints=[
                LinearConstraint(needs.tocsr(), lb=self._least),
                LinearConstraint([on_device / unit, on_host / unit], ub=[room / unit, host / unit]),
            ],
            branch_nodes=thresholds.MOST_BRANCH_NODES,
        )
        if solution is None:
            return None
        return {key for key, column in self._columns.items() if solution[column] > 0.5}
