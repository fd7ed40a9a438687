"""Find the layers of an unrolled forward pass, by where the fewest bytes are alive."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from shardplan.compat import Eqn, Var
from shardplan.jaxprs.rebuild import variables
from shardplan.jaxprs.walk import eqns_within
from shardplan.rules import TRAITS

_REACH = 16
"""A value that is read this many contractions later is a skip connection, and is not counted."""
_NEIGHBOURS, _TOLERANCE = 4, 1.1
"""A layer ends where about as few bytes are alive as anywhere within so many contractions."""
_LONGEST_PERIOD = 8
_ENOUGH_CONTRACTIONS = 4
"""A layer with fewer contractions has little to recompute, so several are joined."""


def is_heavy(eqn: Eqn) -> bool:
    """Whether ``eqn`` is a contraction or a kernel, or holds one."""
    traits = (TRAITS[each.primitive.name] for each in eqns_within(eqn))
    return any(each.contraction or each.flops is not None for each in traits)


def layer_ends(eqns: Sequence[Eqn], activations: Collection[Var]) -> list[int]:
    """The places at which a layer ends. What follows the last one is the loss.

    In a transformer only the residual stream is alive after the attention and after the MLP. So
    there are two ends a layer, and the pieces between them repeat with a period of two.
    """
    heavy = [place for place, eqn in enumerate(eqns) if is_heavy(eqn)]
    widths = _live_bytes(eqns, heavy, activations)
    gaps = [a + 1 + int(widths[a + 1 : b + 1].argmin()) for a, b in itertools.pairwise(heavy)]
    ends = [
        gap
        for k, gap in enumerate(gaps)
        if widths[gap] <= _TOLERANCE * widths[gaps[max(0, k - _NEIGHBOURS) : k + _NEIGHBOURS]].min()
    ]
    if not ends:
        return []
    counts = np.searchsorted(heavy, [0, *ends])
    pieces = [
        tuple(tuple(var.aval for var in eqns[place].outvars) for place in heavy[a:b])
        for a, b in itertools.pairwise(counts)
    ]
    span = _period(pieces)
    wanted = math.ceil(_ENOUGH_CONTRACTIONS * len(pieces) / (span * counts[-1]))
    span *= max(1, min(wanted, math.isqrt(len(pieces) // span)))
    return [*ends[span - 1 : -1 : span], ends[-1]]


def _live_bytes(eqns: Sequence[Eqn], heavy: list[int], activations: Collection[Var]) -> np.ndarray:
    """The bytes alive before each equation, of activations that the forward pass soon reads."""
    last_read = {var: place for place, eqn in enumerate(eqns) for var in variables(eqn.invars)}
    contractions = np.searchsorted(heavy, np.arange(len(eqns)))
    changes = np.zeros(len(eqns) + 1)
    for place, eqn in enumerate(eqns):
        for var in eqn.outvars:
            last = last_read.get(var, place)
            if var in activations and contractions[last] - contractions[place] < _REACH:
                size = var.aval.size * var.aval.dtype.itemsize
                changes[place + 1] += size
                changes[last + 1] -= size
    return changes.cumsum()


def _period(pieces: Sequence[object]) -> int:
    """The shortest period with which most pieces repeat, or 1 if there is none."""
    for period in range(1, min(_LONGEST_PERIOD, len(pieces) // 2) + 1):
        repeats = [a == b for a, b in zip(pieces, pieces[period:])]
        if sum(repeats) > 0.75 * len(repeats):
            return period
    return 1
