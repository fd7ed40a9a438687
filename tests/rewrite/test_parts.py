"""A step in microbatches or chunks is the same function, or is refused with the line at fault."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardplan as sp
from shardplan.jaxprs.walk import all_eqns
from shardplan.rewrite.parts import (
    Split,
    batch_candidates,
    chunk_candidates,
    in_parts,
    why_coupled,
)
from tests.helpers import normal
from tests.support.parts import Traced, every_split, loops, shapes
from tests.support.training_steps import BLOCKS, ROWS, TOKENS, VOCABULARY, WIDTH, TrainingStep

W, X = normal(2, 6, 6, scale=0.4), normal(16, 6, seed=1)


def model(w, x):
    return jnp.tanh(x @ w[0]) @ w[1]


def descending(loss):
    def step(w, *batch):
        value, grad = jax.value_and_grad(loss)(w, *batch)
        return jax.tree.map(jnp.subtract, w, grad), value

    return step


def line_with(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"test_parts.py:{first + next(k for k, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(("blocks", "scanned"), [(BLOCKS[1:2], False), (BLOCKS[:1], True)])
def test_a_masked_mean_with_clipping_and_a_loss_for_each_row(blocks, scanned):
    fn = TrainingStep(blocks, scanned=scanned)
    traced = Traced(fn, *fn.arguments())
    assert traced.batch.label.endswith("dimension 0")
    assert (traced.batch.size, traced.batch.extra_flops) == (ROWS, 1)
    jaxpr = traced.check_batch(4, tolerance=2e-4)
    assert len(loops(jaxpr, 4)) == 1
    assert not {(ROWS, TOKENS, WIDTH), (ROWS, TOKENS, VOCABULARY)} & shapes(jaxpr)


@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint32])
def test_each_part_draws_its_own_rows_of_the_same_bits(partitionable, dtype):
    def noisy(w, x, key):
        bits = jax.random.bits(key, (16, 3, 5), dtype)
        return jnp.where(model(w, x)[:, :1, None] > 0, bits, ~bits)

    with jax.threefry_partitionable(partitionable):
        jaxpr = Traced(noisy, W, X, jax.random.key(3)).check_batch(8)
    assert all(eqn.primitive.name != "random_bits" for eqn in all_eqns(jaxpr))


def test_bits_that_depend_on_the_shape_are_drawn_whole():
    def loss(w, x, key):
        return jnp.mean(model(w, x) * jax.random.normal(key, x.shape))

    Traced(descending(loss), W, X, jax.random.key(3, impl="rbg")).check_batch()


def root_mean_square(w, x):
    return jnp.sqrt(jnp.mean(model(w, x) ** 2))


def contrastive(w, x):
    a, b = model(w, x), model(w[::-1], x)
    return -jnp.trace(jax.nn.log_softmax(a[:, :2] @ b[:, :2].T))


def load_balancing(w, x):
    gates = jax.nn.softmax(model(w, x))
    return jnp.sum(gates.mean(0) * jax.nn.one_hot(gates.argmax(1), 6).mean(0))


def worst_row(w, x):
    return model(w, x).sum(1).max()


@pytest.mark.parametrize("loss", [root_mean_square, contrastive, load_balancing, worst_row])
def test_a_coupled_loss_runs_in_phases(loss):
    traced = Traced(descending(loss), W, X)
    assert 1 <= traced.batch.extra_flops <= 1.5
    assert len(loops(traced.check_batch(), 4)) >= 2


def test_labels_that_index_the_batch_do_not_couple_it():
    def loss(w, x, labels):
        return -jax.nn.log_softmax(model(w, x))[jnp.arange(16), labels].mean()

    traced = Traced(descending(loss), W, X, np.arange(16, dtype=np.int32) % 6)
    assert len(loops(traced.check_batch(), 4)) == 1


def test_narrow_gradients_add_up_in_float32():
    def total(w, x):
        return x.T @ (x @ w)

    ones = jnp.ones((1024, 2), jnp.bfloat16)  # in bfloat16, 512 + 2 is 512
    Traced(total, ones[:2], ones).check_batch(1024, tolerance=0)


def batch_norm(w, x):
    for _ in range(4):
        x = model(w, x)
        x = x - x.mean(0)
    return jnp.sum(x**4)


def scanned_batch_norm(w, x):
    def layer(x, w):
        mean = (x @ w).mean(0)
        return jnp.tanh(x @ w - mean), None

    return jnp.sum(lax.scan(layer, x, w)[0] ** 2)


def sorted_rows(w, x):
    x = jnp.sort(x, axis=0)
    return jnp.sum(model(w, lax.cumsum(x @ w[0], axis=0)) ** 2)


def printing(w, x):
    def layer(x, w):
        jax.debug.print("{}", x[0, 0] * 0)
        return jnp.tanh(x @ w), None

    return jnp.sum(lax.scan(layer, x, w)[0] ** 2)


@pytest.mark.parametrize(
    ("loss", "text"), [(batch_norm, "mean(0)"), (scanned_batch_norm, "mean(0)"), (printing, "{}")]
)
def test_demanded_parts_are_refused_at_the_line_that_couples_the_rows(loss, text):
    step = sp.jit(descending(loss), mesh={"x": 2}, search=True, microbatches=4, donate_argnums=0)
    with pytest.raises(sp.ShardplanError, match=f"coupled at .*{line_with(loss, text)}"):
        step.plan(W, X)


def test_a_running_sum_over_the_rows_is_named():
    jaxpr = Traced(descending(sorted_rows), W, X).jaxpr
    assert not batch_candidates(jaxpr, [0])
    assert line_with(sorted_rows, "jnp.sort") in why_coupled(jaxpr, [0])


def test_parts_must_divide_the_batch():
    step = sp.jit(descending(root_mean_square), mesh={"x": 2}, search=True, microbatches=3)
    with pytest.raises(sp.ShardplanError, match="must divide 16"):
        step.plan(W, X)


def test_effects_happen_once_in_order_and_on_whole_values():
    seen = []

    def step(w, x):
        jax.debug.callback(lambda x: seen.append(x.shape), x, ordered=True)
        grad, rows = jax.grad(lambda w: ((y := model(w, x)).sum(), y[:, 0]), has_aux=True)(w)
        jax.debug.callback(lambda rows: seen.append(rows.shape), rows, ordered=True)
        jax.debug.callback(lambda: seen.append("last"), ordered=True)
        return w - grad

    traced = Traced(step, W, X)
    jax.block_until_ready(traced.run(in_parts(traced.jaxpr, traced.batch.split(4))))
    jax.effects_barrier()
    assert seen == [(16, 6), (16,), "last"]


def mixing(w, x):
    """Much that looks like a batch and is not, along one dimension or another."""
    y = jnp.concatenate([x @ w[0], jnp.roll(x, 1, 0) @ w[1]])
    z = (y.reshape(8, 24) + jnp.arange(8)[:, None]).reshape(32, 6)[8:24] * x[::-1]
    gram = z.T @ x + 1
    return gram @ gram, jnp.argmax(z, 0), (z > 0).any(0), jnp.pad(z @ w[0], ((4, 4), (0, 0))).min(0)


def test_any_cut_that_is_accepted_gives_the_same_function():
    traced = Traced(mixing, W, X)
    assert len(list(map(traced.check, every_split(traced.jaxpr, (4, 2))))) >= 3


@pytest.mark.parametrize("scanned", [True, False])
def test_chunks_of_logits_and_attention_scores(scanned):
    def loss(w, x):
        def layer(x, w):
            scores = jnp.where(jnp.tri(32, dtype=bool), x @ w @ x.T, -1e9)
            return x + jax.nn.softmax(scores) @ x, None

        layer = jax.checkpoint(layer)
        x = lax.scan(layer, x, w["layers"])[0] if scanned else layer(x, w["layers"][0])[0]
        return jax.nn.logsumexp(x @ w["out"], axis=1).mean()

    traced = Traced(descending(loss), {"layers": W, "out": normal(6, 80)}, normal(32, 6))
    jaxpr = traced.jaxpr
    for large in ((32, 80), (32, 32)):
        region = chunk_candidates(jaxpr)[0]
        assert region.bytes == 4 * math.prod(large)
        jaxpr = traced.check(in_parts(jaxpr, region.split(4)), tolerance=1e-4)
        assert large not in shapes(jaxpr)


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
def test_a_custom_derivative_survives_in_a_part(rule):
    if rule == "jvp":
        scaled = jax.custom_jvp(model)
        scaled.defjvp(lambda xs, ts: (model(*xs), 3 * jax.jvp(model, xs, ts)[1]))
    else:
        scaled = jax.custom_vjp(model)
        scaled.defvjp(lambda *xs: (model(*xs), xs), lambda xs, g: jax.vjp(model, *xs)[1](3 * g))

    def loss(w, x):
        return jnp.sum(scaled(w, x) ** 2)

    step = sp.jit(loss, mesh={"x": 1}, search=True, microbatches=4)
    actual, expected = (jax.jit(jax.grad(each, (0, 1)))(W, X) for each in (step, loss))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)


@pytest.mark.parametrize("seeds", [((9, 0),), ((1, 5),), ((1, 1),), ()])
def test_a_split_from_another_program_is_refused(seeds):
    jaxpr = Traced(descending(root_mean_square), W, X).jaxpr
    with pytest.raises(sp.ShardplanError, match="search again"):
        in_parts(jaxpr, Split("microbatch", 4, 0, seeds))
