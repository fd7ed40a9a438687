"""What many tests share: seeded arrays, and the two oracles (one device, compiled HLO)."""

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

from shardplan import hlo
from shardplan.hlo import dump


def normal(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def make_mesh(axis_type=AxisType.Auto, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (axis_type,) * len(sizes))


def on_one_device(fn, *args, axes=()):
    """``fn`` under plain ``jax.jit``. ``axes`` are the names that its constraints mention."""
    devices = np.array(jax.devices()[:1]).reshape((1,) * len(axes))
    args = jax.device_get(args)
    if not axes:
        return jax.jit(fn)(*args)
    with jax.set_mesh(Mesh(devices, tuple(axes))):
        return jax.jit(fn)(*args)


def assert_close(actual, expected, tolerance=1e-4):
    def check(a, b):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(check, actual, expected)


def compiled_collectives(lowered):
    return hlo.collectives(dump.partitioned_hlo(lowered)[1])


def compiled_wire_bytes(lowered):
    return sum(c.wire_bytes * c.count for c in compiled_collectives(lowered))
