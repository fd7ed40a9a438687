"""The programs behind the saved plans in ``unsafe-sums-2/``. Change neither them nor those files.

The release that saved them left each total unreduced, and so gave a wrong value.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax


def balanced(trips, first, last, dtype="float32"):
    """For each trip, 256 rows that are zero but for the first and the last."""
    rows = np.zeros((trips, 256, 16), np.float32)
    rows[:, 0], rows[:, -1] = first, last
    return rows.astype(dtype)


def doubled(rows):
    return lax.scan(lambda total, x: (2 * total + x.sum(0), None), jnp.zeros(16), rows)[0]


def divided(rows):
    def add(total, x):
        return total + x.sum(0) / (rows[0, 0, 0] - 3), None

    return lax.scan(add, jnp.zeros(16), rows)[0]


def narrow(rows):
    def add(total, x):
        return total + x.T @ jnp.ones_like(x), None

    return lax.scan(add, jnp.zeros((16, 16), rows.dtype), rows)[0]


PROGRAMS = {
    "doubled": (doubled, balanced(140, 1, -1)),
    "divided": (divided, balanced(6, 3, -1)),
    "narrow": (narrow, balanced(200, 101, -100, jnp.bfloat16)),
}
