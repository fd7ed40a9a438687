import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hlo import dump
from tests.helpers import shaped

N = 1024
SQUARE = shaped(N, N)
SHARD = 4 * N * N // 8
ROWS = P("x")


def training(remat):
    def layer(x, w):
        return x + jnp.tanh(x @ w) @ w, None

    def loss(ws, x):
        return jnp.sum(lax.scan(jax.checkpoint(layer) if remat else layer, x, ws)[0] ** 2)

    return lambda ws, x: ws - 0.1 * jax.grad(loss)(ws, x)


def attention(q, k, v):
    scores = jnp.where(jnp.arange(N) % 3 > 0, jnp.einsum("bsd,btd->bst", q, k), -1e9)
    return jnp.einsum("bst,btd->bsd", jax.nn.softmax(scores), v)


def carried_cache(cache, x):
    def write(cache, i):
        return lax.dynamic_update_slice(cache, x[:, None] * i, (0, i, 0)), None

    return lax.scan(write, cache, jnp.arange(4))[0]


def scanned_cache(cache):
    return lax.scan(lambda total, row: (total + row, row * total), cache[0], cache)[1]


def shifted_carry(x):
    return lax.fori_loop(0, 4, lambda _, x: x[:, ::-1] + x, x)


def branches(x, flag):
    return lax.cond(flag, lambda: jnp.sort(x) * 2, lambda: x + 1)


LAYERS = (shaped(16, 128, 128), shaped(8192, 128)), (P(), ROWS)
CASES = {
    "fused chain": (lambda x: jnp.tanh(x * 2) + 1, (SQUARE,), ROWS, ()),
    "donated": (lambda x: jnp.tanh(x * 2) + 1, (SQUARE,), ROWS, 0),
    "fused into a sum": (
        lambda x: jnp.exp(x[:, :, None] - x[:, None, :4]).max(-1),
        (SQUARE,),
        ROWS,
        (),
    ),
    "gathered": (lambda x, w: x @ w, (SQUARE, SQUARE), ROWS, ()),
    "residuals": (training(remat=False), *LAYERS, 0),
    "remat": (training(remat=True), *LAYERS, 0),
    "attention": (attention, (shaped(8, N, 32),) * 3, ROWS, ()),
    "carried cache": (carried_cache, (shaped(8, N, 128), shaped(8, 128)), ROWS, 0),
    "scanned cache": (scanned_cache, (shaped(32, N, 128),), P(None, "x"), 0),
    "shifted carry": (shifted_carry, (SQUARE,), ROWS, 0),
    "branches": (branches, (SQUARE, shaped(dtype=bool)), (ROWS, P()), ()),
    "fft": (jnp.fft.fft2, (shaped(N, N, dtype=jnp.complex64),), ROWS, 0),
}


def planned(name, devices=8, **options):
    fn, args, pins, donated = CASES[name]
    return sp.jit(
        fn, mesh={"x": devices}, in_shardings=pins, donate_argnums=donated, **options
    ), args


def peak(name, *args, **options):
    step, shapes = planned(name, *args, **options)
    return step.plan(*shapes).cost.peak_memory


@pytest.mark.parametrize("name", CASES)
def test_the_peak_is_near_the_compilers(name):
    step, args = planned(name)
    assert peak(name) == pytest.approx(dump.peak_memory(step.lower(*args).compile()), rel=0.15)


def test_donation_saves_the_result():
    assert (peak("fused chain"), peak("donated")) == (2 * SHARD, SHARD)


def test_donation_is_lost_when_the_result_is_sharded_otherwise():
    assert peak("donated", out_shardings=P()) >= 9 * SHARD


def test_remat_saves_memory():
    assert peak("remat") < 0.6 * peak("residuals")


def test_a_tpu_keeps_one_array_of_attention_scores():
    """It computes the softmax inside the next product."""
    scores = 4 * N * N
    assert peak("attention") > 2 * scores
    step = sp.jit(attention, mesh={"x": 64}, in_shardings=ROWS, hardware="tpu-v5p")
    assert scores < step.plan(*[shaped(64, N, 32)] * 3).cost.peak_memory < 1.5 * scores


def test_a_tpu_gathers_a_result_beside_the_donated_argument():
    """Its compiler needed 35 GiB more for a replicated weight of that size with sharded moments."""

    def update(weight, change):
        return lax.with_sharding_constraint(weight - change, ROWS)

    pins = {"in_shardings": (P(), ROWS), "out_shardings": P(), "donate_argnums": 0}
    tpu, gpu = (
        sp.jit(update, mesh={"x": 64}, hardware=chip, **pins).plan(SQUARE, SQUARE).cost.peak_memory
        for chip in ("tpu-v5p", "h100")
    )
    assert gpu < 1.1 * 8 * SHARD
    assert 2 * 8 * SHARD <= tpu < 2.1 * 8 * SHARD
