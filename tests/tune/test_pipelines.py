"""The option ``pipeline``: values on eight devices, what is refused, and what is reported."""

import dataclasses
import inspect
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, normal, on_one_device, shaped
from tests.support.pipelines import SLOW_LINKS, dense, only_schedule, training
from tests.support.workloads.llama import Llama

W, X = normal(4, 8, 8, scale=0.3), normal(16, 8, seed=1)
LARGE = shaped(8, 2048, 2048), shaped(1024, 2048)
"""Its weights outweigh its rows, so on slow links it is faster as a pipeline."""


def pipeline_of(plan):
    return next((each for each in plan.rewrites if each.kind == "pipeline"), None)


def check_training(fn, state, batch, mesh, repeats, **options):
    """Three steps, each from the state that the last gave."""
    step = sp.jit(fn, mesh=mesh, search=True, pipeline="stage", hardware=SLOW_LINKS, **options)
    with only_schedule(4, repeats):
        plan = step.plan(state, batch)
    assert ("2 repeats" in pipeline_of(plan).what) == (repeats == 2)
    ticks = 4 * repeats + mesh["stage"] - 1
    handovers = [c for c in plan.collectives if c.kind == "collective-permute" and c.count == ticks]
    assert [c.axes for c in handovers].count(("stage",)) >= 2
    actual, expected, plain = state, state, jax.jit(fn)
    for _ in range(3):
        (actual, loss), (expected, expected_loss) = step(actual, batch), plain(expected, batch)
        assert_close((actual, loss), (expected, expected_loss))
    return step


@pytest.mark.parametrize(
    ("mesh", "repeats", "remat"),
    [({"stage": 4, "x": 2}, 1, True), ({"x": 4, "stage": 2}, 2, False)],
)
def test_a_llama_gives_one_devices_values(mesh, repeats, remat):
    model = Llama(4, 16, 32, 4, 2, 4, vocab=32, batch=16, seq=8, remat=remat)
    args = jax.jit(model.init)(jax.random.key(0))
    step = check_training(model.step, *args, mesh, repeats)
    assert repeats == 1 or step.verify(*args).ok


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        hidden = nn.gelu(nn.Dense(16)(nn.LayerNorm()(x))) * mask[..., None]
        return x + nn.Dense(8)(nn.Dropout(0.3, deterministic=False)(hidden)), None


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens, mask):
        rngs = {"params": True, "dropout": True}
        layers = nn.scan(Block, {"params": 0}, split_rngs=rngs, in_axes=nn.broadcast, length=8)
        return nn.Dense(12)(layers()(nn.Embed(12, 8)(tokens), mask)[0])


@pytest.mark.parametrize("repeats", [1, 2])
def test_a_flax_model_with_dropout_and_a_masked_loss_gives_one_devices_values(repeats):
    model, optimizer = Tagger(), optax.sgd(0.1, momentum=0.9)
    tokens, labels = np.random.default_rng(0).integers(12, size=(2, 16, 4))
    mask = normal(16, 4) > normal(16, 1, seed=1)

    def train(state, batch):
        (params, moments, count), (tokens, labels, mask) = state, batch

        def loss(params):
            rngs = {"dropout": jax.random.fold_in(jax.random.key(1), count)}
            logits = model.apply(params, tokens, mask, rngs=rngs)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(where=mask)

        value, grads = jax.value_and_grad(loss)(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments, count + 1), value

    params = jax.jit(model.init)(jax.random.key(0), tokens, mask)
    state = params, optimizer.init(params), jnp.int32(0)
    args = state, (tokens, labels, mask)
    step = check_training(train, *args, {"stage": 4, "x": 2}, repeats, recompute=False)
    assert repeats == 2 or step.verify(*args).ok


def constrained(x, w):
    return lax.with_sharding_constraint(dense(x, w), P("data"))


def manual(x, w):
    return jax.shard_map(dense, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


@pytest.mark.parametrize("layer", [constrained, manual])
def test_the_users_own_shardings_hold_within_the_stages(layer):
    mesh, fn = {"stage": 4, "data": 2}, training(layer)
    step = sp.jit(fn, mesh=mesh, search=True, pipeline="stage", microbatches=4, hardware=SLOW_LINKS)
    assert_close(step(W, X), on_one_device(fn, W, X, axes=tuple(mesh)))
    in_loop = [c for c in step.plan(W, X).collectives if c.count > 1 and "stage" in c.axes]
    assert {c.kind for c in in_loop} == {"collective-permute"}


@pytest.mark.parametrize(("layer", "axis"), [(constrained, "stage"), (manual, "x")])
def test_with_a_device_count_the_named_axes_share_a_stage(layer, axis):
    fn = training(layer)
    step = sp.jit(fn, mesh=4, search=True, pipeline=axis, microbatches=4, hardware=SLOW_LINKS)
    plan = step.plan(W, X)
    assert f" along {axis} " in pipeline_of(plan).what
    assert (plan.mesh.size, plan.mesh.axis_names[0]) == (4, axis)
    assert_close(step(W, X), on_one_device(fn, W, X, axes=("data",)))


def test_a_wish_adds_the_stages_axis_to_those_that_the_code_names():
    step = sp.jit(training(constrained), mesh=8, search=True, pipeline=True, hardware=SLOW_LINKS)
    plan = step.plan(*LARGE)
    assert pipeline_of(plan) is not None
    assert (plan.mesh.shape["stage"], "data" in plan.mesh.shape) == (4, True)


def test_a_constraint_on_the_stages_axis_is_refused():
    step = sp.jit(training(constrained), mesh={"data": 4}, search=True, pipeline="data")
    with pytest.raises(sp.ShardplanError, match=f"{line_with(constrained, 'P(')}.*of their own"):
        step.plan(W, X)


def test_state_keeps_its_shapes_and_a_saved_plan_replays_with_no_search(tmp_path, monkeypatch):
    fn = training()
    step = sp.jit(fn, mesh=8, search=True, pipeline="pp", hardware=SLOW_LINKS, donate_argnums=0)
    with only_schedule(4, 2):
        plan = step.plan(W, X)
    assert plan.mesh.shape["pp"] == 2
    plan.save(tmp_path / "plan.json")
    monkeypatch.delattr("shardplan.search.driver.search")
    again = sp.jit(fn, plan=sp.load(tmp_path / "plan.json"), donate_argnums=0)
    replayed = again.plan(W, X)
    assert (replayed.rewrites, replayed.cost) == (plan.rewrites, plan.cost)
    weights = replayed.init(lambda: jnp.asarray(W), at="weights")
    np.testing.assert_array_equal(weights, W)
    assert_close(again(weights, X), jax.jit(fn)(W, X))
    with pytest.raises(sp.ShardplanError):
        sp.jit(training(scanned=False), plan=plan, donate_argnums=0).plan(W, X)


def batch_norm(x, w):
    mean = (x @ w).mean(0)
    return dense(x - mean, w)


def printing(x, w):
    jax.debug.print("{}", w[0, 0])
    return dense(x, w)


def drawing(x, w):
    key = jax.random.fold_in(jax.random.key(0, impl="rbg"), w.argmax())
    return dense(x, w) * jax.random.bernoulli(key, 0.5, x.shape)


def waiting(x, w):
    return dense(x, w) * lax.while_loop(lambda n: n < w.argmax(), lambda n: n + 1, 0)


def line_with(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"pipelines.py:{first + next(k for k, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize(
    ("fn", "layers", "line", "words"),
    [
        (training(scanned=False), 4, line_with(dense, "@"), "jax.lax.scan"),
        (training(), 6, line_with(training, "lax.scan"), "a size that divides 6"),
        (training(batch_norm), 4, line_with(batch_norm, "mean(0)"), "each row by itself"),
        (training(printing), 4, line_with(printing, "debug"), "use them after it"),
        (training(drawing), 4, line_with(drawing, "bernoulli"), "threefry"),
        (training(waiting), 4, line_with(waiting, "while_loop"), "fixed bounds"),
    ],
    ids=["unrolled", "indivisible", "coupled", "effect", "rbg", "while"],
)
def test_a_demand_is_refused_with_the_line_and_the_fix_and_a_wish_falls_back(
    fn, layers, line, words
):
    args, options = (shaped(layers, 8, 8), X), {"mesh": {"stage": 4}, "search": True}
    with pytest.raises(sp.ShardplanError, match=f"{line}.*{words}"):
        sp.jit(fn, pipeline="stage", **options).plan(*args)
    assert pipeline_of(sp.jit(fn, pipeline=True, **options).plan(*args)) is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pipeline": 4}, "name of the mesh axis"),
        ({"pipeline": "stage", "search": False}, "search=True"),
        ({"pipeline": "pp"}, "no such axis"),
        ({"pipeline": "one"}, "two or more devices"),
        ({"pipeline": "stage", "microbatches": 1}, "above 1"),
        ({"pipeline": "stage", "microbatches": 3}, "divides 16"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(sp.ShardplanError, match=words):
        sp.jit(training(), **{"mesh": {"stage": 4, "one": 1}, "search": True} | options).plan(W, X)


def large(hardware=SLOW_LINKS, mesh=8, **options):
    step = sp.jit(
        training(), mesh=mesh, search=True, hardware=hardware, donate_argnums=0, **options
    )
    return step.plan(*LARGE)


def test_slow_links_get_a_finding_and_then_a_pipeline_that_is_reported():
    plain, piped = large(), large(pipeline=True)
    (finding,) = [each for each in plain.findings if each.kind == "pipeline"]
    saved = plain.cost.seconds - piped.cost.seconds
    assert "pipeline=True" in finding.remedy
    assert finding.seconds_saved == pytest.approx(saved, rel=0.1)
    assert pipeline_of(piped).source == finding.source == line_with(training, "lax.scan")
    assert dict(piped.mesh.shape) == {"stage": 4, "x": 2}  # a stage is a host
    assert not [each for each in piped.findings if each.kind == "pipeline"]
    report = " ".join(str(piped.report()).split())
    assert re.search(r"4 stages along stage.*bubble is \d+%.*a stage peaks at \d", report)
    assert "stage 4: microbatch 2, repeat 1" in piped.to_html()


def test_on_a_given_mesh_the_stages_take_the_axis_between_hosts():
    assert " along hosts " in pipeline_of(large(mesh={"hosts": 2, "chips": 2}, pipeline=True)).what


def test_fast_links_get_neither():
    fast = dataclasses.replace(SLOW_LINKS, link_bandwidth=1e13, scale_out_bandwidth=1e13)
    plain, wished = large(fast), large(fast, pipeline=True)
    assert (wished.cost, pipeline_of(wished)) == (plain.cost, None)
    assert not [each for each in plain.findings if each.kind == "pipeline"]


def test_a_tight_limit_is_met_by_recomputation_and_by_filling_the_pipeline_several_times():
    fn, args = training(), (normal(16, 8, 8, scale=0.1), normal(4096, 8))
    options = {"mesh": {"stage": 2}, "search": True, "pipeline": "stage", "hardware": SLOW_LINKS}
    step = sp.jit(fn, memory_limit="700KiB", **options)
    assert {"pipeline", "microbatch"} <= {each.kind for each in step.plan(*args).rewrites}
    assert_close(step(*args), jax.jit(fn)(*args))


def test_a_batch_that_would_need_millions_of_ticks_is_refused():
    step = sp.jit(training(), mesh={"stage": 4}, search=True, pipeline="stage")
    with pytest.raises(sp.ShardplanError, match=r"30,000,001 rows.*Pad the batch"):
        step.plan(shaped(8, 1024, 1024), shaped(30_000_001, 1024))
