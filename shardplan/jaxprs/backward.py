"""Tell the backward pass from the forward pass.

JAX marks what its backward pass makes only in an equation's name stack, and does not document
that. Without the mark, no step would seem to have a backward pass: nothing would be recomputed or
offloaded, and plans would silently get worse. So the mark is checked before its first use.
"""

from __future__ import annotations

import functools

import jax

from shardplan import compat
from shardplan.compat import Eqn
from shardplan.errors import ShardplanError
from shardplan.jaxprs.calls import bodies
from shardplan.jaxprs.walk import equations


def is_backward(eqn: Eqn) -> bool:
    """Whether a backward pass made ``eqn``. The equations in its bodies are not marked again."""
    check_mark()
    return compat.is_transposed(eqn)


def holds_backward_pass(eqn: Eqn) -> bool:
    """Whether ``eqn`` differentiates within its bodies, as a loop that adds up gradients does."""
    inside = (inner for body in bodies(eqn) for inner in equations(body))
    return not is_backward(eqn) and any(map(is_backward, inside))


@functools.cache
def check_mark() -> None:
    """Raise unless the gradient of a sine starts with no mark and ends with one."""
    with compat.ambient_mesh(None):
        jaxpr = jax.make_jaxpr(jax.grad(jax.lax.sin))(jax.ShapeDtypeStruct((), "float32"))
    if compat.is_transposed(jaxpr.eqns[0]) or not compat.is_transposed(jaxpr.eqns[-1]):
        raise ShardplanError(
            f"JAX {jax.__version__} does not mark the backward pass in its name stacks as "
            f"expected, so it cannot be told from the forward pass. {compat.VERSION_ADVICE}"
        )
