"""Recomputation for unrolled layers.

A layer is recomputed just before the first backward equation that needs it. Left at that, XLA
would merge the copy with the original. So the copy reads everything through one barrier, which also
holds it back until the cotangent ``g`` arrives::

    h = x @ w; a = tanh(h)      ->     h = x @ w; a = tanh(h)
    ...                                ...
                                       x', w', g' = optimization_barrier(x, w, g)
                                       h' = x' @ w'; a' = tanh(h')
    d = g * (1 - a * a)                d = g' * (1 - a' * a')
    dx = d @ w.T                       dx = d @ w'.T

The backward pass reads ``w'`` too, so a weight that was gathered need not stay gathered.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardplan import compat
from shardplan.compat import Eqn, Jaxpr, Var
from shardplan.jaxprs.backward import is_backward
from shardplan.jaxprs.rebuild import renamed, variables
from shardplan.rewrite.recompute.boundaries import layer_ends
from shardplan.rewrite.recompute.layers import Layer, Residuals
from shardplan.rules import TRAITS


class UnrolledLayer(NamedTuple):
    layer: Layer
    end: int
    """The place after its last forward equation."""
    resumes: int
    """The place of the first backward equation that needs it."""


class Unrolled:
    """The layers at the top level of a jaxpr. None has a result that is in ``once``."""

    def __init__(self, jaxpr: Jaxpr, once: Collection[Var]) -> None:
        self._eqns, self._once = jaxpr.eqns, once
        self._is_backward = list(map(is_backward, jaxpr.eqns))
        self._made_at = {var: place for place, eqn in enumerate(self._eqns) for var in eqn.outvars}
        self._forward_reads: dict[Var, list[int]] = defaultdict(list)
        self._backward_reads: dict[Var, list[int]] = defaultdict(list)
        self._activations: set[Var] = set()
        for place, eqn in enumerate(self._eqns):
            reads = self._backward_reads if self._is_backward[place] else self._forward_reads
            for var in variables(eqn.invars):
                reads[var].append(place)
            is_derived = not self._activations.isdisjoint(variables(eqn.invars))
            if is_derived or _starts_activations(eqn):
                arrays = (var for var in eqn.outvars if isinstance(var.aval, compat.ShapedArray))
                self._activations.update(arrays)
        for var in variables(jaxpr.outvars):
            self._forward_reads[var].append(len(self._eqns))
        self.layers = [each for span in self._spans() if (each := self._layer(span))]

    def _spans(self) -> Iterator[range]:
        start = 0
        for backward, run in itertools.groupby(self._is_backward):
            stop = start + len(list(run))
            if not backward and stop < len(self._eqns):
                forward = self._eqns[start:stop]
                ends = [start + end for end in layer_ends(forward, self._activations)]
                yield from itertools.starmap(range, itertools.pairwise([start, *ends]))
            start = stop

    def _layer(self, span: range) -> UnrolledLayer | None:
        def is_read_only_here(var: Var) -> bool:
            return all(place in span for place in self._forward_reads[var])

        eqns = self._eqns[span.start : span.stop]
        made = [var for eqn in eqns for var in eqn.outvars]
        own = list(filter(is_read_only_here, made))
        first_reads = [self._backward_reads[var][0] for var in own if self._backward_reads[var]]
        if not first_reads or any(var in self._once for var in made):
            return None
        resumes = min(first_reads)
        read = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars))
        inputs = [
            var
            for var in read
            if var in self._activations and self._made_at[var] not in span
            if all(place < span.stop for place in self._forward_reads[var])
        ]
        outer = [var for var in read if self._made_at.get(var, -1) not in span]
        wanted = [
            var
            for var in (*own, *outer)
            if any(place >= resumes for place in self._backward_reads[var])
        ]
        layer = Layer(eqns, inputs, wanted, outliving=set(made).difference(own))
        return UnrolledLayer(layer, span.stop, resumes)

    def rewritten(self, eqns: Sequence[Eqn], choices: Mapping[Layer, Residuals]) -> list[Eqn]:
        """Recompute the chosen layers. ``eqns`` are the jaxpr's own, perhaps with new bodies."""
        ending = {each.end: each.layer for each in self.layers if each.layer in choices}
        resuming = defaultdict(list)
        for each in reversed(self.layers):
            if each.layer in choices:
                resuming[each.resumes].append(each.layer)
        plans = {layer: layer.restoration(choices[layer]) for layer in ending.values()}
        sends = {layer: list(map(layer.to_host, plan.offloaded)) for layer, plan in plans.items()}
        current: dict[Var, Var] = {}  # what the backward pass reads in place of a variable
        result: list[Eqn] = []
        for place, eqn in enumerate(eqns):
            if place in ending:
                result += sends[ending[place]]
            for layer in resuming[place]:
                given, saved, offloaded, recomputed = plans[layer]
                on_host = [send.outvars[0] for send in sends[layer]]
                cotangents = self._cotangent(place)
                held = renamed([*given, *saved, *on_host, *cotangents], current)
                fetched = [Var(var.aval) for var in on_host]
                arrived = [Var(var.aval) for var in cotangents]
                released = [*renamed(given + saved, layer.twin), *fetched, *arrived]
                result.append(compat.barrier_eqn(eqn, held, released))
                result += [*map(layer.from_host, offloaded, fetched), *recomputed]
                current.update(zip(cotangents, arrived))
                current.update((var, layer.twin[var]) for var in (*layer.wanted, *offloaded))
            is_forward = not self._is_backward[place]
            result.append(eqn if is_forward else eqn.replace(renamed(eqn.invars, current)))
        return result

    def _cotangent(self, place: int) -> list[Var]:
        """The latest array from the backward pass that it still has to read, if there is one."""
        for earlier in reversed(range(place)):
            if not self._is_backward[earlier]:
                break
            for var in self._eqns[earlier].outvars:
                if var in self._activations and max(self._backward_reads[var], default=0) >= place:
                    return [var]
        return []


def _starts_activations(eqn: Eqn) -> bool:
    """Whether ``eqn`` makes activations of arguments, as a lookup does and a cast does not."""
    traits = TRAITS[eqn.primitive.name]
    return bool(eqn.invars) and (traits.decides or not traits.absorbs) and not traits.keeps_elements
