"""What a part may do with its term of a sum, before the terms of all parts are added.

Terms may be large and cancel, so that their sum is small. An operation that enlarges or rounds
each term can then overflow, or lose the sum, where the function as written does not. So terms are
held in float32 or wider, and are only moved, added, and scaled by constants that shrink them.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np

from shardplan.compat import Eqn, Literal
from shardplan.rules import TRAITS
from shardplan.rules.linearity import SCALINGS, Positions, is_safe_scale, linear_in


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def term_type(dtype: Any) -> Any:
    """The dtype in which the terms of a sum of this dtype are held."""
    return np.dtype(np.float32) if is_narrow(dtype) else dtype


def runs_on_terms(eqn: Eqn, given: Collection[int]) -> Positions | None:
    """The operands that must be terms if the ``given`` ones are, or None if ``eqn`` needs sums."""
    if not all(hasattr(atom.aval, "dtype") for atom in (*eqn.invars, *eqn.outvars)):
        return None
    dtypes = ([atom.aval.dtype for atom in side] for side in (eqn.invars, eqn.outvars))
    linear = linear_in(eqn.primitive.name, *dtypes)
    return next((each for each in linear if set(given) <= set(each) and _is_safe(eqn, each)), None)


def _is_safe(eqn: Eqn, positions: Positions) -> bool:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if jnp.issubdtype(dtype, jnp.integer):  # they wrap, and so any order gives the same
        return True
    if name == "convert_element_type":
        return jnp.finfo(term_type(dtype)).bits >= jnp.finfo(eqn.invars[0].aval.dtype).bits
    if name not in SCALINGS:
        return not TRAITS[name].contraction
    scale = eqn.invars[1 - positions[0]]
    is_known = type(scale) is Literal and not scale.aval.shape
    return is_known and is_safe_scale(name, complex(scale.val), term_type(dtype))
