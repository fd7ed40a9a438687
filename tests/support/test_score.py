import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hlo import dump
from tests.helpers import make_mesh, shaped
from tests.support.score import score

MESH = {"x": 4, "y": 2}
HOSTS_OF_TWO = sp.Hardware(
    1e12, 1e12, 1e11, 1e10, 0, domain=2, scale_out_bandwidth=1e9, scale_out_latency=0
)
N = 256
BYTES = 4 * N * N


def scored(fn, ins, out):
    ins, out = jax.tree.map(lambda spec: NamedSharding(make_mesh(**MESH), spec), (ins, out))
    lowered = jax.jit(fn, in_shardings=ins, out_shardings=out).lower(*[shaped(N, N)] * len(ins))
    return score(dump.partitioned_hlo(lowered)[1], MESH, HOSTS_OF_TWO)


@pytest.mark.parametrize(("axis", "seconds"), [("x", BYTES * 3 / 4 / 1e9), ("y", BYTES / 2 / 1e10)])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_collective_is_priced_on_its_own_mesh_axis(axis, seconds, dim):
    found = scored(lambda x: x, (P(*[None] * dim, axis),), P())
    assert found.communication_seconds == pytest.approx(seconds)


def test_a_loop_counts_each_trip():
    found = scored(lambda x, w: lax.fori_loop(0, 5, lambda _, x: x @ w, x), (P("x"), P()), P("x"))
    assert (found.flops, found.wire_bytes) == (5 * 2 * N**3 / 4, 0)


def test_light_operations_are_fused():
    found = scored(lambda x: jnp.tanh(x * 2) * x + 1, (P("x"),), P("x"))
    assert found.memory_bytes == pytest.approx(2 * BYTES / 4, abs=16)


def test_sums_that_are_added_are_reduced_once():
    ins = (P(None, "y"), P("y"), P("y"))
    assert scored(lambda x, a, b: x @ a + x @ b, ins, P()).wire_bytes == BYTES
    assert scored(lambda x, a, b: (x @ a) * (x @ b), ins, P()).wire_bytes == 2 * BYTES


def test_a_call_is_no_barrier_to_fusion():
    double = jax.shard_map(
        lambda x: x * 2, mesh=make_mesh(**MESH), in_specs=P("x"), out_specs=P("x")
    )
    found = scored(lambda x: double(jnp.sin(x)) + 1, (P("x"),), P("x"))
    assert found.memory_bytes == pytest.approx(2 * BYTES / 4, abs=16)
