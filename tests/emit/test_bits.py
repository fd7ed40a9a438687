"""Moving an element keeps its bits, whatever its type."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import shardplan as sp
from shardplan.emit.derivatives import run_as
from tests.emit.checks import checked
from tests.helpers import make_mesh, normal
from tests.support.forced import Forced

MESH = {"x": 4, "y": 2}
ROWS = np.int32([7, 0, 3, 4])


def odd_values(dtype):
    """Both zeros, denormals, and quiet and signalling NaNs with payloads."""
    limit = 2 if dtype == np.bool_ else 16 if dtype.name == "int4" else 256
    choices = np.array([0, 0, 1, 0x7D, 0x7F, 0x80, 0x80, 0xA5, 0xFF]) % limit
    drawn = np.random.default_rng(0).choice(choices, (8, 256 * dtype.itemsize))
    return drawn.astype(np.uint8).view(dtype)


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", "float8_e5m2", "float8_e8m0fnu", "complex64", "int4", "bool"]
)
@pytest.mark.parametrize(
    ("moves", "outs"),
    [
        (lambda x, rows, _: (x[rows], x[rows[::-1]], x), (P(), P(None, "x"), P(None, "x"))),
        # Alone, so that these stay sharded. Unsharded, XLA's own code loses payloads on a CPU.
        (lambda x, *_: (x[3],), (P(),)),
        (lambda x, _, xp: (xp.roll(x, 1, 0),), (P("x"),)),
    ],
    ids=["reads", "row", "roll"],
)
def test_reads_shifts_and_reshards(dtype, moves, outs):
    x = odd_values(jnp.dtype(dtype))
    step = sp.jit(
        lambda x, rows: moves(x, rows, jnp),
        mesh=MESH,
        in_shardings=(P("x"), P()),
        out_shardings=outs,
    )
    for ours, expected in zip(step(x, ROWS), moves(x, ROWS, np), strict=True):
        assert_array_equal(np.asarray(ours).view(np.uint8), expected.view(np.uint8))
    assert dtype == "int4" or step.verify(x, ROWS).ok  # a plan counts whole bytes


def test_a_gather_of_shards_that_are_mostly_padding():
    forced = Forced(lambda x: x[:, ::-1], [odd_values(np.dtype("f4"))[:3]], {"x": 8})
    (op,) = forced.ops
    forced.force(op, forced.strategies.get(op.signature, (forced.graph.mesh, ())))
    assert "all-reduce" in forced.describe()
    assert forced.faults(values=False) + forced.bit_faults() == []


def test_masked_reads_that_are_added_are_reduced_once_as_floats():
    def fn(a, b, rows):
        return a[rows] + b[rows[::-1]]

    args, ins = (normal(64, 4), normal(64, 4, seed=1), 9 * ROWS), (P("x"), P("x"), P())
    assert checked(fn, *args, mesh=MESH, ins=ins, outs=P()) == [("all-reduce", 96)]


def test_64_bits_inside_a_function_that_is_called_with_32():
    def fn(x):
        with jax.enable_x64():
            wide = 1 + x.astype(jnp.float64) * 2.0**-30
            return ((jnp.roll(wide, 1, 0) + wide[5] - 2) * 2.0**30).astype(jnp.float32)

    x = np.arange(64, dtype="f4").reshape(8, 8)
    assert_array_equal(sp.jit(fn, mesh=MESH, in_shardings=P("x"))(x), np.roll(x, 1, 0) + x[5])


def test_twins_may_hold_a_primitive_that_jax_expands_before_lowering():
    def buckets(edges, x):
        return [jnp.searchsorted(edges, x)]

    (found,) = jax.jit(run_as(buckets, buckets))(jnp.arange(4.0), jnp.array([0.5, 9.0]))
    assert found.tolist() == [1, 4]


@pytest.mark.parametrize("partitionable", [False, True])
def test_random_bits_are_planned_in_the_mode_that_they_were_traced_in(partitionable):
    def fn(key):
        with jax.threefry_partitionable(partitionable):
            return jax.random.bits(key, (64, 8))

    with jax.threefry_partitionable(not partitionable):
        assert checked(fn, jax.random.key(0), mesh=MESH, ins=P(), outs=P("x")) == []


def in_a_shard_map(body):
    mesh = make_mesh(m=2, x=4)
    return mesh, jax.shard_map(body, mesh=mesh, in_specs=P("m"), out_specs=P("m"), axis_names={"m"})


def test_a_reshard_inside_a_shard_map_keeps_bits_and_derivatives():
    def body(x):
        x = jax.lax.with_sharding_constraint(x, P(None, "x"))
        return jax.lax.with_sharding_constraint(x, P("x"))

    (mesh, fn), x = in_a_shard_map(body), odd_values(jnp.dtype("bfloat16"))
    step = sp.jit(fn, mesh=mesh)
    assert "all-to-all" in {collective.kind for collective in step.plan(x).collectives}
    assert_array_equal(np.asarray(step(x)).view(np.uint8), x.view(np.uint8))
    assert_array_equal(jax.grad(lambda x: step(x).sum())(np.zeros_like(x)), np.ones_like(x))


def test_a_gather_of_mostly_padding_inside_a_shard_map_keeps_negative_zeros():
    mesh, fn = in_a_shard_map(jnp.negative)
    forced = Forced(fn, [np.zeros((2, 2), "f4")], mesh.shape)
    (op,) = (op for op in forced.graph.ops if op.signature.name == "neg")
    forced.force(op, forced.strategies.get(op.signature, ((), op.signature.free)))
    assert "all-reduce" in forced.describe()
    assert forced.bit_faults() == []
