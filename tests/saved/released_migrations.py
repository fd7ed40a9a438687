"""The programs behind the saved plans in ``migrated-2/``. Change neither them nor those files.

Each has a rewrite that format 3 numbers in another way, writes in another way, or refuses.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from tests.helpers import normal


def later_scan_in_lanes(w, x):
    w = lax.scan(lambda w, _: (jnp.tanh(w), None), w, length=2)[0]
    return lax.map(lambda row: jnp.sort(row @ w), x)


def guarded_and_plain_maps(stack):
    def invert(a):
        return lax.cond(jnp.isfinite(a).all(), jnp.linalg.pinv, jnp.zeros_like, a)

    return lax.map(invert, stack), lax.map(jnp.sort, stack)


def step(w, x, prepare=lambda w: w):
    def loss(w):
        layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ prepare(w).astype(h.dtype)), None))
        return jnp.mean(lax.scan(layer, x, w)[0].astype(jnp.float32) ** 2)

    return w - jax.grad(loss)(w)


def narrow_step(w, x):
    return step(w, x.astype(jnp.bfloat16))


def step_with_an_iteration(w, x):
    return step(w, x, lambda w: w / lax.stop_gradient(jnp.linalg.svd(w)[1][0]))


W, X = normal(4, 8, 8, scale=0.4), normal(64, 8)
SEARCHED = {"search": True, "hardware": "tpu-v5e", "in_shardings": (None, P("x"))}
PROGRAMS = {
    "lanes": (later_scan_in_lanes, (W[0], X), {"in_shardings": (P(), P("x"))}),
    "guarded": (guarded_and_plain_maps, (W,), {"in_shardings": P("x")}),
    "narrow": (narrow_step, (W, X), SEARCHED | {"microbatches": 2, "ignore": "checkpoints"}),
    "iteration": (step_with_an_iteration, (W, X), SEARCHED | {"pipeline": "x"}),
}
"""Each is planned on the mesh ``{"x": 2}``."""
