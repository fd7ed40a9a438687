"""Choose, in a step that is already differentiated, what the backward pass recomputes.

``Recomputation`` finds the *layers* of a jaxpr: the bodies of forward scans (scans.py), and
pieces of unrolled code (boundaries.py, unrolled.py). Given the values that each is to keep
(layers.py), it writes the jaxpr again. Which to keep is for ``tune/residuals.py`` to say.

A user's checkpoint is one equation of the backward pass, so what it recomputes stays recomputed. To
ignore checkpoints they are inlined, and each copy of a forward value is replaced by that value
(numbering.py). That gives the step as if it had been written without them.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence

from shardplan import compat
from shardplan.compat import Jaxpr, Var
from shardplan.jaxprs import calls
from shardplan.jaxprs.backward import holds_backward_pass, is_backward
from shardplan.jaxprs.inline import inlined
from shardplan.jaxprs.rebuild import rebuilt, renamed
from shardplan.rewrite.broadcasts import BroadcastSinker
from shardplan.rewrite.recompute.layers import OFFLOADED, RECOMPUTED, Layer, Residuals
from shardplan.rewrite.recompute.numbering import Known, Numbers
from shardplan.rewrite.recompute.scans import ScannedLayer, paired_scans
from shardplan.rewrite.recompute.unrolled import Unrolled

__all__ = ["OFFLOADED", "RECOMPUTED", "Layer", "Residuals", "recomputation_of", "recomputed"]

_SEARCHED_INSIDE = calls.CONTROL_FLOW | calls.FLATTENED_CALLS


_KNOWN: weakref.WeakKeyDictionary[Jaxpr, dict[bool, Recomputation]] = weakref.WeakKeyDictionary()


def recomputed(jaxpr: Jaxpr, choices: Sequence[Residuals], ignores_checkpoints: bool) -> Jaxpr:
    """Make layers keep what ``choices`` say. A layer that no choice lists stays as it is."""
    main = recomputation_of(jaxpr, ignores_checkpoints)
    layers = dict(enumerate(main.layers))
    chosen = {layers[k]: choice for choice in choices for k in choice.layers if k in layers}
    return compat.without_dead_code(main.rewritten(chosen))


def recomputation_of(jaxpr: Jaxpr, ignores_checkpoints: bool) -> Recomputation:
    """Find the layers of ``jaxpr`` once, so that the search and the pass see the same variables."""
    known = _KNOWN.setdefault(jaxpr, {})
    if ignores_checkpoints not in known:
        known[ignores_checkpoints] = Recomputation(jaxpr, ignores_checkpoints)
    return known[ignores_checkpoints]


class Recomputation:
    """The layers of the main function, or of a body that holds a whole backward pass."""

    def __init__(self, jaxpr: Jaxpr, ignores_checkpoints: bool) -> None:
        jaxpr, numbers = inlined(jaxpr, checkpoints=ignores_checkpoints), None
        jaxpr = compat.with_eqns(jaxpr, list(map(BroadcastSinker().sunk, jaxpr.eqns)))
        if ignores_checkpoints:
            numbers = Numbers()
            numbers.learn(jaxpr.eqns)
            jaxpr = _without_copies(jaxpr, numbers)
        self._jaxpr, eqns = jaxpr, jaxpr.eqns
        self._scanned = {
            (first, second): ScannedLayer(eqns[first], eqns[second], numbers)
            for first, second in paired_scans(eqns)
            if is_backward(eqns[second])
        }
        paired = {place for pair in self._scanned for place in pair}
        self._inner = {
            place: [Recomputation(body, ignores_checkpoints) for body in calls.bodies(eqn)]
            for place, eqn in enumerate(eqns)
            if place not in paired and eqn.primitive.name in _SEARCHED_INSIDE
            if holds_backward_pass(eqn)
        }
        once = {var for place in (*paired, *self._inner) for var in eqns[place].outvars}
        self._unrolled = Unrolled(jaxpr, once)
        self.layers: list[Layer] = [
            *(each.layer for each in self._scanned.values()),
            *(each.layer for each in self._unrolled.layers),
            *(layer for bodies in self._inner.values() for body in bodies for layer in body.layers),
        ]

    def rewritten(self, choices: Mapping[Layer, Residuals]) -> Jaxpr:
        eqns = list(self._jaxpr.eqns)
        for (first, second), scanned in self._scanned.items():
            if scanned.layer in choices:
                eqns[first], eqns[second] = scanned.rewritten(choices[scanned.layer])
        for place, bodies in self._inner.items():
            eqn, new = eqns[place], [body.rewritten(choices) for body in bodies]
            if eqn.primitive.name == "while":  # JAX does not look for dead code inside one
                new = list(map(compat.without_dead_code, new))
            eqns[place] = eqn.replace(params=calls.with_bodies(eqn, new))
        return compat.with_eqns(self._jaxpr, self._unrolled.rewritten(eqns, choices))


def _without_copies(jaxpr: Jaxpr, numbers: Numbers) -> Jaxpr:
    """Make the backward pass read forward values in place of its own copies of them.

    What every layer makes alike, such as a causal mask, stays a copy. To read the first layer's
    would have that layer recomputed at the very start of the backward pass.
    """
    forward = (var for eqn in jaxpr.eqns if not is_backward(eqn) for var in eqn.outvars)
    makers = Counter((numbers[var], var.aval) for var in forward)
    known, eqns = Known(numbers), []
    originals: dict[Var, Var] = {}
    for eqn in jaxpr.eqns:
        if is_backward(eqn) and (found := known.originals(eqn)):
            originals |= found
            continue
        if not is_backward(eqn):
            known.add(var for var in eqn.outvars if makers[numbers[var], var.aval] == 1)
        eqns.append(eqn.replace(renamed(eqn.invars, originals)))
    return rebuilt(jaxpr, jaxpr.invars, renamed(jaxpr.outvars, originals), eqns)
