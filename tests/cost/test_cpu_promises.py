"""What is predicted for CPU devices, against what their compiler makes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax, random
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hlo.communication import is_collective, kind_of
from shardplan.hlo.parser import Module
from shardplan.hlo.walker import walk
from shardplan.sharding.traffic import wire_bytes
from tests.helpers import make_mesh, shaped

SHAPE = 512, 512
DRAWS = {
    "normal": lambda key: random.normal(key, SHAPE),
    "bytes": lambda key: random.bits(key, SHAPE, jnp.uint8),
    "bernoulli": lambda key: random.bernoulli(key, 0.9, SHAPE),
    "two draws": lambda key: random.randint(key, SHAPE, 0, 10),
    "split": lambda key: random.key_data(random.split(key, SHAPE))[..., 0],
    "a key a row": lambda key: jax.vmap(lambda k: random.gumbel(k, (512,)))(random.split(key, 512)),
    "a key a number": lambda key: jax.vmap(lambda i: random.uniform(random.fold_in(key, i)))(
        jnp.arange(512 * 512)
    ),
}


def peaks_of_sum(draw, key):
    rows = NamedSharding(make_mesh(x=8), P("x"))
    total = sp.jit(lambda key: lax.with_sharding_constraint(draw(key), rows).sum(), mesh=rows.mesh)
    report = total.verify(key)
    return report.predicted_peak_memory, report.compiled_peak_memory


@pytest.mark.parametrize("name", DRAWS)
def test_threefry_takes_the_memory_that_is_predicted(name):
    predicted, compiled = peaks_of_sum(DRAWS[name], random.key(0))
    assert compiled <= predicted <= 2 * compiled


@pytest.mark.parametrize("name", ["normal", "bytes"])
def test_so_does_threefry_that_is_not_partitionable(name):
    with jax.threefry_partitionable(False):
        predicted, compiled = peaks_of_sum(DRAWS[name], random.key(0))
    assert compiled <= predicted <= 2 * compiled


@pytest.mark.parametrize("name", ["normal", "split"])
@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg", "threefry4x32"])
def test_other_keys_take_no_more_than_is_predicted(impl, name):
    predicted, compiled = peaks_of_sum(DRAWS[name], random.key(0, impl=impl))
    assert compiled <= predicted


def test_dropout_in_chunks_compiles_within_its_limit():
    def attend(q, k, key):
        weights = jax.nn.softmax(q @ k.T)
        return (weights * random.bernoulli(key, 0.9, weights.shape)) @ k

    step = sp.jit(attend, mesh={"x": 4}, search=True, memory_limit="8MiB")
    args = shaped(2048, 32), shaped(2048, 32), random.key(0)
    assert {each.kind for each in step.plan(*args).rewrites} == {"chunk"}
    assert step.verify(*args).compiled_peak_memory <= 8 * 2**20


def test_arrays_on_the_host_count_for_cpu_devices_only():
    host = NamedSharding(make_mesh(x=8), P("x"), memory_kind="pinned_host")
    x = jax.ShapeDtypeStruct(SHAPE, "float32", sharding=host)
    report = sp.jit(lambda x: x, mesh=host.mesh, donate_argnums=0).verify(x)
    assert report.compiled_peak_memory == report.predicted_peak_memory == 512 * 512 * 4 // 8
    cost = sp.jit(lambda x: x, mesh=host.mesh, donate_argnums=0, hardware="h100").plan(x).cost
    assert cost.peak_memory == 0 < cost.host_memory


def test_a_plan_for_cpu_devices_does_not_count_on_offload():
    def train(w, x):
        def layer(h, w):
            return h + jnp.tanh(h @ w) @ w.T, None

        return w - jax.grad(lambda w: jnp.mean(lax.scan(layer, x, w)[0] ** 2))(w)

    def step(**options):
        return sp.jit(train, mesh={"x": 4}, search=True, microbatches=1, **options)

    args = shaped(8, 16, 64), shaped(2048, 16)
    limit = step(recompute=False).plan(*args).cost.peak_memory // 2
    with pytest.raises(sp.ShardplanError, match="Offload frees nothing on CPU"):
        step(memory_limit=limit, offload=True, recompute=False).plan(*args)
    recomputing = step(memory_limit=limit, offload=True)
    assert {each.kind for each in recomputing.plan(*args).rewrites} == {"recompute"}
    assert recomputing.verify(*args).compiled_peak_memory <= limit


def own_gather(x):
    specs = {"in_specs": P("x"), "out_specs": P(), "check_vma": False}
    return jax.shard_map(lambda x: lax.all_gather(x, "x", tiled=True), **specs)(x)


MOVES = {
    "gather": (lambda x: x, P()),
    "all-to-all": (lambda x: x, P(None, "x")),
    "roll": (lambda x: jnp.roll(x, 3, 0), P("x")),
    "flip": (lambda x: x[::-1], P("x")),
    "own gather": (own_gather, P()),
}


def moving(fn, out, **options):
    return sp.jit(fn, mesh=make_mesh(x=8), in_shardings=P("x"), out_shardings=out, **options)


def finally_sent(step, x):
    """By the compiler's last HLO, at the width of the dtypes there."""
    module = Module(step.lower(x).compile().as_text())
    return sum(
        wire_bytes(kind_of(each), 8, sum(operand.nbytes for operand in each.operands))
        for each, _ in walk(module.entry)
        if is_collective(each)
    )


@pytest.mark.parametrize("name", MOVES)
@pytest.mark.parametrize(("dtype", "bits"), [("int4", 4), ("float4_e2m1fn", 4), ("uint2", 2)])
def test_narrow_elements_are_priced_as_they_travel(name, dtype, bits):
    x = jax.ShapeDtypeStruct((64, 128), dtype)
    in_bytes = moving(*MOVES[name]).plan(jax.ShapeDtypeStruct(x.shape, "int8")).cost.wire_bytes
    on_cpu, on_gpu = moving(*MOVES[name]), moving(*MOVES[name], hardware="h100")
    assert on_gpu.plan(x).cost.wire_bytes == in_bytes * bits / 8
    assert not on_cpu.verify(x).mismatches and not on_gpu.verify(x).mismatches
    if (name, dtype) != ("own gather", "float4_e2m1fn"):  # which the CPU sends as float16
        assert on_cpu.plan(x).cost.wire_bytes == finally_sent(on_cpu, x)


@pytest.mark.parametrize("hardware", [None, "h100"])
def test_a_reduction_sends_a_byte_for_each_narrow_element(hardware):
    step = moving(lambda x: x.max(0), P(), hardware=hardware)
    x = jax.ShapeDtypeStruct((64, 128), "int4")
    assert step.plan(x).cost.wire_bytes == finally_sent(step, x)
    assert not step.verify(x).mismatches


@pytest.mark.parametrize("name", ["gather", "all-to-all"])
def test_a_four_bit_reshard_holds_unpacked_copies(name):
    report = moving(*MOVES[name]).verify(jax.ShapeDtypeStruct((768, 128), "int4"))
    assert report.predicted_peak_memory == pytest.approx(report.compiled_peak_memory, rel=0.15)
