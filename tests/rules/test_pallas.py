"""Rules that are read from a kernel's grid, and those of the kernels that JAX ships."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention, megablox, paged_attention
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.jaxprs.walk import all_eqns
from shardplan.rules import custom, rule_for
from shardplan.rules.work import is_unpriced, signature_of
from tests.emit.checks import checked
from tests.graph.planned import MESH
from tests.helpers import normal, shaped

X, W = normal(8, 16), normal(16, 8, seed=1)
ROWS = pl.BlockSpec((2, 16), lambda i: (i, 0))


def over_rows(kernel, **options):
    options = {"grid": (4,), "in_specs": [ROWS], "out_specs": ROWS} | options
    call = pl.pallas_call(kernel, shaped(8, 16), interpret=True, **options)
    return lambda x: call(x)


def doubles(x, out):
    out[...] = 2 * x[...]


def numbers_rows(x, out):
    out[...] = x[...] + pl.program_id(0)


def carries(x, out, total):
    pl.when(pl.program_id(0) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
    total[...] += x[...]
    out[...] = total[...]


def reads_last_step(x, out, last):
    out[...] = jnp.nan_to_num(last[...])
    last[...] = x[...]


def stages(x, out, copy):
    copy[...] = x[...]
    out[...] = 2 * copy[...]


SCRATCH = {"scratch_shapes": [pltpu.VMEM((2, 16), jnp.float32)]}


@pytest.mark.parametrize(
    ("kernel", "options", "is_local"),
    [
        (doubles, {}, True),
        (doubles, {"input_output_aliases": {0: 0}}, True),
        (stages, SCRATCH, True),
        (numbers_rows, {}, False),
        (carries, SCRATCH, False),
        (reads_last_step, SCRATCH, False),
        (doubles, {"in_specs": [pl.BlockSpec((2, 16), lambda i: (3 - i, 0))]}, False),
        (
            doubles,
            {"in_specs": [pl.BlockSpec((2, 16), lambda i: (0, 0))], "input_output_aliases": {0: 0}},
            False,
        ),
        (
            doubles,
            {"out_specs": pl.BlockSpec((2, 16), lambda i: (0, 0)), "input_output_aliases": {0: 0}},
            False,
        ),
    ],
)
def test_a_grid_is_shared_out_only_if_its_steps_are_independent(kernel, options, is_local):
    sent = checked(over_rows(kernel, **options), X, mesh=MESH, ins=P("x"), outs=P("x"))
    assert (sent == []) == is_local


def test_the_search_shares_out_a_grid_too():
    assert checked(over_rows(doubles), X, mesh={"x": 4}, ins=P("x"), outs=P("x"), search=True) == []


@pytest.mark.parametrize("has_rule", [False, True])
def test_vmap_adds_an_axis_that_program_id_does_not_count(has_rule, monkeypatch):
    monkeypatch.setattr(custom, "_USER_RULES", {})
    if has_rule:
        sp.register_rule("numbers_rows", "(b, i, j) -> (b, i, j)")
    fn, batch = jax.vmap(over_rows(numbers_rows)), normal(4, 8, 16)
    assert checked(fn, batch, mesh=MESH, ins=P("x")) == []
    assert checked(fn, batch, mesh=MESH, ins=P(None, "x"), outs=P(None, "x")) != []


def test_a_product_that_accumulates_in_scratch():
    def kernel(x, w, out, total):
        pl.when(pl.program_id(2) == 0)(lambda: total.__setitem__(..., jnp.zeros_like(total)))
        total[...] += x[...] @ w[...]
        out[...] = total[...]

    def fn(x, w):
        return pl.pallas_call(
            kernel,
            shaped(8, 8),
            grid=(4, 2, 4),
            in_specs=[
                pl.BlockSpec((2, 4), lambda i, j, k: (i, k)),
                pl.BlockSpec((4, 4), lambda i, j, k: (k, j)),
            ],
            out_specs=pl.BlockSpec((2, 4), lambda i, j, k: (i, j)),
            scratch_shapes=[pltpu.VMEM((2, 4), jnp.float32)],
            interpret=True,
        )(x, w)

    pins = P("x"), P(None, "y")
    assert checked(fn, X, W, mesh=MESH, ins=pins) == []
    assert sp.jit(fn, mesh=MESH, in_shardings=pins).plan(X, W).cost.flops == 2 * 2 * 16 * 4


def test_work_that_cannot_be_counted_is_unpriced():
    def iterates(x, out):
        out[...] = jax.lax.while_loop(lambda v: v.sum() < 9, lambda v: v @ v.T @ v, x[...])

    def unpriced(fn):
        eqns = all_eqns(jax.make_jaxpr(fn)(X))
        signature = signature_of(next(e for e in eqns if e.primitive.name.endswith("_call")))
        return is_unpriced(signature, rule_for(signature))

    assert unpriced(over_rows(iterates)) and unpriced(jax.ffi.ffi_call("theirs", shaped(8)))
    assert not unpriced(over_rows(doubles))
    assert not unpriced(over_rows(iterates, cost_estimate=pl.CostEstimate(100, 0, 0)))


@pytest.fixture
def _interpreted(monkeypatch):
    """Not all of JAX's kernels can be asked to run on a CPU."""
    call = pl.pallas_call
    monkeypatch.setattr(
        flash_attention.pl, "pallas_call", lambda *a, **k: call(*a, **k | {"interpret": True})
    )


def splash_kernel(masks, **options):
    mask = splash.MultiHeadMask(masks)
    return splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1, **options)


def test_splash_attention_with_grouped_heads_that_have_their_own_masks_and_sinks():
    masks = [splash.LocalMask((256, 256), (40 * head + 8, 0), 0) for head in range(4)]
    kernel = splash_kernel(masks, interpret=True)

    def loss(q, kv, sinks):
        return jnp.sin(jax.vmap(lambda q, kv: kernel(q, kv, kv, sinks=sinks))(q, kv))

    def fn(q, kv, sinks):
        result, pullback = jax.vjp(functools.partial(loss, sinks=sinks), q, kv)
        return result, pullback(result)

    args = (
        normal(2, 4, 256, 128, scale=0.3),
        normal(2, 2, 256, 128, seed=1, scale=0.3),
        4 + normal(4),
    )
    assert checked(fn, *args, mesh={"x": 2, "y": 2}, ins=(P("x", "y"), P("x", "y"), P())) == []


@pytest.mark.parametrize("kind", ["splash", "flash"])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_priced_forward_and_backward(kind, causal):
    length = 1024
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    attend = {
        "splash": jax.vmap(splash_kernel([mask] * 2)),
        "flash": functools.partial(flash_attention.flash_attention, causal=causal),
    }[kind]
    product = 2 * length**2 * 128 * (9 / 16 if causal else 1)  # 36 blocks of 64
    forward = lambda q: attend(q, q, q)  # noqa: E731
    for fn, products in ((forward, 2), (lambda q: jax.vjp(forward, q)[1](q), 2 + 3 + 4)):
        plan = sp.jit(fn, mesh=MESH, in_shardings=P("x", "y")).plan(shaped(4, 2, length, 128))
        assert (plan.collectives, plan.unknown_primitives) == ((), ())
        assert plan.cost.flops == pytest.approx(products * product, rel=1e-3)


@pytest.mark.usefixtures("_interpreted")
def test_flash_attention_runs_on_its_shards():
    def fn(q):
        return flash_attention.flash_attention(q, q, q, causal=True)

    assert checked(fn, normal(4, 2, 128, 128, scale=0.3), mesh=MESH, ins=P("x", "y")) == []


@pytest.mark.usefixtures("_interpreted")
def test_paged_attention_runs_on_its_shards():
    def fn(q, pages, lengths, table):
        options = {"pages_per_compute_block": 2, "attn_logits_soft_cap": 3.0}
        return paged_attention.paged_attention(q, pages, pages, lengths, table, **options)

    table = np.random.default_rng(0).permutation(32).reshape(8, 4).astype(np.int32)
    args = (
        normal(8, 8, 128),
        normal(4, 32, 16, 128, seed=1),
        np.arange(8, dtype=np.int32) * 8 + 3,
        table,
    )
    pins = P("x", "y"), P("y"), P("x"), P("x")
    assert checked(fn, *args, mesh=MESH, ins=pins) == []
    assert sp.jit(fn, mesh=MESH, in_shardings=pins).plan(*args).cost.flops == 4 * 2 * 4 * 64 * 128


def test_megablox_shards_rows_and_columns_forward_and_backward():
    def fn(x, w, sizes):
        result, pullback = jax.vjp(lambda x, w: megablox.gmm(x, w, sizes, interpret=True), x, w)
        return result, *pullback(result)

    args = (
        normal(256, 128, scale=0.1),
        normal(3, 128, 256, seed=1, scale=0.1),
        np.array([100, 0, 156], np.int32),
    )
    pins, mesh = (P("x"), P(None, None, "y"), P()), {"x": 2, "y": 2}
    sent = checked(fn, *args, mesh=mesh, ins=pins, outs=(P("x", "y"), *pins[:2]))
    assert sum(size for _, size in sent) <= (1 + 3) * 128 * 128 * 4  # each gradient is summed once
    forward = sp.jit(lambda *args: fn(*args)[0], mesh=mesh, in_shardings=pins).plan(*args)
    assert (forward.collectives, forward.cost.flops) == ((), 2 * 128**3)


@pytest.mark.parametrize("megacore_mode", [None, "batch"])
def test_paged_attention_on_shards_lowers_for_a_tpu(megacore_mode):
    def fn(q, pages, lengths, table):
        options = {"pages_per_compute_block": 4, "megacore_mode": megacore_mode}
        return paged_attention.paged_attention(q, pages, pages, lengths, table, **options)

    floats = [shaped(*shape, dtype=jnp.bfloat16) for shape in ((16, 32, 128), (4, 64, 16, 128))]
    args = *floats, shaped(16, dtype=np.int32), shaped(16, 8, dtype=np.int32)
    pins = P("x", "y"), P("y"), P("x"), P("x")
    step = sp.jit(fn, mesh={"x": 8, "y": 2}, hardware="tpu-v5p", in_shardings=pins)
    assert step.plan(*args).collectives == ()
    assert "-> (tensor<2x16x128xbf16>" in step.lower(*args).as_text()
