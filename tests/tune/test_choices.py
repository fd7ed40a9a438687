"""The choice among meshes and rewrites: it is consistent, and its moves combine."""

import functools
import itertools
import logging
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan import tune
from shardplan.planning import together
from shardplan.search.driver import MARGIN
from shardplan.tune import thresholds
from tests.helpers import assert_close, normal, on_one_device, shaped
from tests.support.pipelines import SLOW_LINKS, training


def planned(fn, *args, **options):
    """None if nothing fits."""
    options = {"mesh": {"x": 4}, "hardware": "tpu-v5e", "donate_argnums": 0} | options
    try:
        return sp.jit(fn, search=True, **options).plan(*args)
    except sp.ShardplanError as error:
        if error.plan is None:
            raise
        return None


def random_step(seed):
    rng = random.Random(seed)
    depth, width = rng.choice([2, 4, 12]), rng.choice([128, 512, 1024])
    hidden, rows = width * rng.choice([1, 4]), rng.choice([2048, 8192, 32768])
    activation, classes = rng.choice([jnp.tanh, jax.nn.gelu]), rng.choice([0, 0, 8 * width])
    wrap = rng.choice([lambda layer: layer] * 3 + [jax.checkpoint])
    layer = wrap(lambda x, w: (x + activation(x @ w[0]) @ w[1], None))

    def step(params, x):
        def loss(params):
            h = lax.scan(layer, x, params[:2])[0]
            return jnp.mean(jax.nn.logsumexp(h @ params[2], 1) if classes else h**2)

        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params))

    params = shaped(depth, width, hidden), shaped(depth, hidden, width), shaped(width, classes)
    return rng, step, (params[: 3 if classes else 2], shaped(rows, width))


def check_consistency(seed):
    rng, step, args = random_step(seed)
    plan = functools.partial(planned, step, *args, mesh=rng.choice([{"x": 4}, {"x": 8}, 4]))
    ample = plan()
    limits = [ample.cost.peak_memory * rng.uniform(0.1, 0.9)]
    limits += [limits[0] * rng.uniform(1.02, 1.15), limits[0] * rng.uniform(1.2, 2)]
    free = [plan(memory_limit=int(limit)) for limit in limits]
    for less, more in itertools.combinations([*free, ample], 2):
        assert less is None or more.cost.seconds <= 1.1 * less.cost.seconds
    for options in {"microbatches": rng.choice([1, 2, 8, 32])}, {"recompute": False}:
        forced = plan(memory_limit=int(limits[1]), **options)
        if forced and forced.cost.peak_memory <= (1 - MARGIN) * limits[1]:
            assert free[1].cost.seconds <= 1.1 * forced.cost.seconds, options


@pytest.mark.parametrize("seed", range(4))
def test_neither_more_freedom_nor_more_memory_makes_a_plan_slower(seed):
    check_consistency(seed)


def test_the_margin_is_not_kept_at_any_price():
    """At the larger limit, only thousands of microbatches leave the whole margin free."""

    def step(params, x):
        def loss(params):
            return jnp.mean(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0] ** 2)

        return params - jax.grad(loss)(params)

    args = shaped(16, 2048, 2048), shaped(8192, 2048)
    least = planned(step, *args, microbatches=2048).cost
    found = planned(step, *args, memory_limit=int(least.peak_memory / (1 - MARGIN)) + 1)
    assert found.cost.seconds < least.seconds / 10


def test_lanes_go_with_recomputation():
    def step(w, x, images):
        def factor(m):
            return jnp.linalg.cholesky(m @ m.T + jnp.eye(509))[0, 0]

        return training()(w, x)[0], lax.map(factor, images)

    args = shaped(8, 256, 256), shaped(65536, 256), shaped(1024, 509, 7)
    plan = planned(step, *args, memory_limit="220MiB")
    assert plan.rewrites and plan._solution.problem.rewrites.lanes


def test_a_device_count_and_a_pipeline_get_sub_axes(monkeypatch):
    refined, seen = tune.tuner.driver.refined, []

    def watched(found, *args):
        seen.append(found.problem.rewrites.pipeline is not None)
        return refined(found, *args)

    monkeypatch.setattr(tune.tuner.driver, "refined", watched)
    w, x = normal(4, 8, 8, scale=0.3), normal(16, 8)
    for options in {}, {"pipeline": "stage"}:
        step = sp.jit(training(), mesh=8, search=True, hardware=SLOW_LINKS, **options)
        assert_close(step(w, x), jax.jit(training())(w, x))
    assert seen == [False, True]


def test_named_axes_go_with_rewrites_and_a_pipeline():
    fn = training(lambda x, w: lax.with_sharding_constraint(x + jnp.tanh(x @ w), P("data")))
    args = normal(16, 8, 8, scale=0.1), normal(4096, 8)
    options = {"pipeline": "stage", "hardware": SLOW_LINKS, "memory_limit": "400KiB"}
    step = sp.jit(fn, mesh=4, search=True, **options)
    assert {"pipeline", "recompute"} <= {each.kind for each in step.plan(*args).rewrites}
    assert_close(step(*args), on_one_device(fn, *args, axes=("data",)))


def test_an_optional_pipeline_runs_microbatches_that_nothing_else_can():
    def step(w, x):
        def loss(w):
            h = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0]
            for _ in range(4):
                h = h @ w[0]
                h = (h - h.mean(0)) / jnp.sqrt(h.var(0) + 1e-3)
            return jnp.mean(h**3)

        return w - jax.grad(loss)(w)

    plan = planned(step, shaped(4, 64, 64), shaped(32, 64), pipeline=True, microbatches=4)
    assert plan.rewrites[0].kind == "pipeline"


def test_a_refusal_says_that_an_exported_module_cannot_be_rewritten():
    args = shaped(8, 64, 64), shaped(4096, 64)
    exported = jax.export.export(jax.jit(training()))(*args)
    step = sp.jit(lambda *args: exported.call(*args), mesh=2, search=True, memory_limit="2MiB")
    with pytest.raises(sp.ShardplanError, match="exported module 'step' can be sharded, but not"):
        step.plan(*args)


def test_the_searches_are_counted(caplog, monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_SEARCHES", 1)
    with caplog.at_level(logging.INFO, "shardplan"):
        planned(lambda w, x: x @ w, shaped(64, 64), shaped(256, 64), mesh=64, donate_argnums=())
    messages = [record.getMessage() for record in caplog.records]
    assert sum(text.startswith("search") and "sub-axes" not in text for text in messages) == 2


def test_meshes_do_not_use_up_the_searches_for_rewrites(monkeypatch):
    args = training(), shaped(4, 256, 256), shaped(65536, 256)
    ample = planned(*args, mesh=4, microbatches=2)
    monkeypatch.setattr(thresholds, "MOST_SEARCHES", 2)
    assert planned(*args, mesh=4, microbatches=2).cost == ample.cost


def test_the_stages_keep_their_axis_if_it_is_named_like_one_of_the_searchs_own():
    plan = planned(training(), shaped(4, 64, 64), shaped(1024, 64), mesh=8, pipeline="x")
    for mesh, rewrites, _ in plan._solution.tried:
        assert dict(mesh)["x"] == rewrites.pipeline.stages


def test_showing_a_plan_starts_no_search(monkeypatch):
    fn = training(lambda x, w: lax.with_sharding_constraint(x + jnp.tanh(x @ w), P(None, "x")))
    args = shaped(8, 2048, 2048), shaped(1024, 2048)
    plan = planned(fn, *args, mesh={"hosts": 4, "x": 2}, hardware=SLOW_LINKS)
    with monkeypatch.context() as patched:
        patched.delattr("shardplan.search.driver.search")
        for text in " ".join(str(plan).split()), plan.to_html():
            assert "pipeline=True would save, read plan.findings" in text
    assert "pipeline" in {finding.kind for finding in plan.findings}
    assert "Pass pipeline=True" in str(plan) and "read plan.findings" not in str(plan)


def test_steps_that_are_planned_together_do_not_keep_the_margin_at_any_price():
    args = training(), shaped(4, 256, 256), shaped(4096, 256)
    fast, slow = (planned(*args, microbatches=n)._solution for n in (1, 256))

    def priced(solution, limit):
        solution.program.stated_limit = limit
        return together._priced_seconds([solution], [1])

    tight = fast.breakdown.memory.peak
    assert slow.breakdown.memory.peak < (1 - MARGIN) * tight
    assert priced(fast, 2 * tight) < priced(fast, tight) < priced(slow, tight)
