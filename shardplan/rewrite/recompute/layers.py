"""A layer: a piece of the forward pass, and what its backward pass reads of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardplan import compat
from shardplan.compat import Eqn, Var
from shardplan.jaxprs.rebuild import renamed, variables
from shardplan.jaxprs.walk import inner_jaxprs
from shardplan.rewrite.safety import Change, allows
from shardplan.rules import TRAITS

RECOMPUTED, OFFLOADED = "shardplan_recomputed", "shardplan_offloaded"
"""The scopes of the equations that are run again, and of those that fetch from the host."""


@dataclass(frozen=True)
class Residuals:
    """What some equal layers keep for their backward pass. They recompute all else that they can.

    Values go by the names in ``Layer.values``. Any set of names gives the same results.
    """

    layers: tuple[int, ...]
    saved: tuple[str, ...] = ()
    offloaded: tuple[str, ...] = ()


class Restoration(NamedTuple):
    """How a backward pass gets its values."""

    given: list[Var]
    """The values that are there anyway, such as weights."""
    saved: list[Var]
    offloaded: list[Var]
    recomputed: list[Eqn]


class Layer:
    """The body of a scan, or a run of unrolled equations.

    Attributes:
        eqns: The forward equations.
        inputs: The activations that enter. They take memory if they are kept.
        wanted: The forward values that the backward pass reads.
        trips: How many copies of a kept value are alive at once.
        values: By name, those that take memory if they are kept. All others are given.
        producer: Of each value that can be recomputed.
        twin: For each forward value, the variable that holds it in the backward pass.
    """

    def __init__(
        self,
        eqns: Sequence[Eqn],
        inputs: Sequence[Var],
        wanted: Iterable[Var],
        trips: int = 1,
        outliving: Collection[Var] = (),
    ) -> None:
        """The values in ``outliving`` are there anyway, since later layers read them."""
        self.eqns, self.inputs, self.trips = eqns, inputs, trips
        self.wanted = list(dict.fromkeys(wanted))
        self.values = {f"input.{place}": var for place, var in enumerate(inputs)}
        self.producer: dict[Var, Eqn] = {}
        self._made_by: dict[Var, Eqn] = {}
        seen: Counter[str] = Counter()
        for eqn in eqns:
            name, repeats = eqn.primitive.name, allows(eqn, Change.REPEAT) and not _is_discrete(eqn)
            for var in eqn.outvars:
                self._made_by[var] = eqn
                if var not in outliving:
                    self.values[f"{name}.{seen[name]}"] = var
                    if repeats:
                        self.producer[var] = eqn
                seen[name] += 1
        self.selected = self._selected(outliving)
        read = [*self.wanted, *inputs, *(a for eqn in eqns for a in (*eqn.invars, *eqn.outvars))]
        self.twin = {var: Var(var.aval) for var in dict.fromkeys(variables(read))}

    def _selected(self, outliving: Collection[Var]) -> dict[Var, list[Var]]:
        """Map each result of a maximum or the like to its operands.

        The derivative of ``m = max(x)`` tests ``x == m``. A recomputed ``x`` may be rounded in
        another way, and then nothing would equal a saved ``m``. So ``m`` is recomputed whenever
        ``x`` is, and where ``m`` cannot be, ``x`` is not.
        """
        operands: dict[Var, list[Var]] = {}
        for eqn in self.eqns:
            traits, read = TRAITS[eqn.primitive.name], variables(eqn.invars)
            if traits.selects and _is_float(eqn.outvars[0]):
                operands[eqn.outvars[0]] = read
            elif (traits.keeps_elements or traits.moves) and read and read[0] in operands:
                operands.update(dict.fromkeys(eqn.outvars, operands[read[0]]))
        for var in reversed(operands):
            if var in outliving or var not in self.producer:
                for operand in operands[var]:
                    self.producer.pop(operand, None)
        return operands

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """A key that is equal for layers which can share one choice of residuals."""
        names = {var: name for name, var in self.values.items()}
        wiring = ((eqn.primitive.name, *map(names.get, variables(eqn.invars))) for eqn in self.eqns)
        kinds = ((name, var.aval, var in self.producer) for name, var in self.values.items())
        return self.trips, *wiring, *kinds, frozenset(map(names.get, self.wanted))

    def restoration(self, choice: Residuals) -> Restoration:
        def named(names: Iterable[str]) -> set[Var]:
            return {self.values[name] for name in names if name in self.values}

        kept = named(choice.saved + choice.offloaded)
        while True:
            read, made = self._needs(kept)
            stale = {var for var in read if not made.isdisjoint(self.selected.get(var, ()))}
            if kept.isdisjoint(stale):
                break
            kept -= stale
        offloaded = set(filter(may_offload, named(choice.offloaded)))
        own = set(self.values.values())
        ordered = [var for var in self.twin if var in read]
        return Restoration(
            given=[var for var in ordered if var not in own],
            saved=[var for var in ordered if var in own and var not in offloaded],
            offloaded=[var for var in ordered if var in offloaded],
            recomputed=[self._again(e, made) for e in self.eqns if not made.isdisjoint(e.outvars)],
        )

    def _needs(self, kept: Collection[Var]) -> tuple[set[Var], set[Var]]:
        """The values that the backward pass takes from the forward one, and those that it makes."""
        needed, made = set(self.wanted), set()
        for eqn in reversed(self.eqns):
            for var in eqn.outvars:
                if var in needed and var in self.producer and var not in kept:
                    made.add(var)
                    needed.update(variables(eqn.invars))
        return needed - made, made

    def _again(self, eqn: Eqn, made: Collection[Var]) -> Eqn:
        results = [self.twin[var] if var in made else Var(var.aval) for var in eqn.outvars]
        source_info = compat.in_scope(eqn, RECOMPUTED)
        return eqn.replace(renamed(eqn.invars, self.twin), results, source_info=source_info)

    def to_host(self, var: Var) -> Eqn:
        return compat.transfer_eqn(self._near(var), var, jax.memory.Space.Host)

    def from_host(self, var: Var, on_host: Var) -> Eqn:
        """Make the equation that fetches ``var`` from the host, as its twin."""
        eqn = compat.transfer_eqn(self._near(var), on_host, jax.memory.Space.Device)
        return eqn.replace(outvars=[self.twin[var]], source_info=compat.in_scope(eqn, OFFLOADED))

    def _near(self, var: Var) -> Eqn:
        """The equation whose line stands for ``var``: its producer, or else its first reader."""
        readers = (eqn for eqn in self.eqns if var in variables(eqn.invars))
        return self._made_by.get(var) or next(readers, self.eqns[0])


def equal_layers(layers: Sequence[Layer]) -> list[tuple[int, ...]]:
    """Group the positions of the layers that can share one choice of residuals."""
    groups: dict[object, list[int]] = {}
    for index, layer in enumerate(layers):
        groups.setdefault(layer.outline, []).append(index)
    return [tuple(group) for group in groups.values()]


def may_offload(var: Var) -> bool:
    aval = var.aval
    is_array = isinstance(aval, compat.ShapedArray) and aval.ndim > 0 and aval.size > 0
    return is_array and compat.is_on_device(aval) and _is_float(var)


def _is_discrete(eqn: Eqn) -> bool:
    """Whether ``eqn`` picks indices by floats, as a router does. Rounding could change them."""
    if TRAITS[eqn.primitive.name].is_light or not any(map(_is_float, eqn.invars)):
        return False
    has_indices = any(_has_dtype(var, jnp.integer) for var in eqn.outvars)
    return has_indices and not inner_jaxprs(eqn)


def _is_float(var: Var) -> bool:
    return _has_dtype(var, jnp.inexact)


def _has_dtype(var: Var, kind: type) -> bool:
    return isinstance(var.aval, compat.ShapedArray) and jnp.issubdtype(var.aval.dtype, kind)
