"""Partial sums that stay partial through loops, held to one device's values and compiled HLO."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.emit.checks import checked
from tests.helpers import (
    assert_close,
    make_mesh,
    normal,
    on_one_device,
    shaped,
)

DATA = {"data": 8}
TRIPS = 4
W, MICRO = normal(16, 32, scale=0.2), normal(TRIPS, 256, 16, seed=1)
PINS = (P(), P(None, "data"))
SLOW_LINKS = sp.Hardware(1e10, 2**30, 1e11, 1e8, 0)


def all_reduce(*arrays, devices=8):
    return 2 * (devices - 1) / devices * sum(x.nbytes for x in arrays)


def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w) ** 2)


gradient = jax.grad(loss)


def accumulate(add, start=jnp.zeros_like):
    def fn(w, micro):
        return lax.scan(lambda total, x: (add(total, w, x), None), start(w), micro)[0]

    return fn


def by_fori_loop(w, micro):
    return lax.fori_loop(0, TRIPS, lambda i, t: t + gradient(w, micro[i]), jnp.zeros_like(w))


def by_while_loop(w, micro):
    def add(carry):
        i, total = carry
        return i + 1, total + gradient(w, micro[i])

    return lax.while_loop(lambda c: c[0] < 2 + (w[0, 0] < 9), add, (0, jnp.zeros_like(w)))[1]


def nested(w, micro):
    def outer(total, pair):
        return lax.scan(lambda t, x: (t + gradient(w, x), None), total, pair)[0], None

    return lax.scan(outer, jnp.zeros_like(w), micro.reshape(2, 2, *micro.shape[1:]))[0]


def from_the_first(w, micro):
    return accumulate(lambda t, w, x: t + gradient(w, x), lambda w: gradient(w, micro[0]))(w, micro)


ONCE = {
    "scan": accumulate(lambda t, w, x: t + gradient(w, x)),
    "fori_loop": by_fori_loop,
    "while_loop": by_while_loop,
    "nested": nested,
    "from_the_first": from_the_first,
    "from_the_weights": accumulate(lambda t, w, x: t - gradient(w, x), lambda w: w),
    "mean": accumulate(lambda t, w, x: t + gradient(w, x) / TRIPS),
    "momentum": accumulate(lambda t, w, x: 0.9 * t + 0.1 * gradient(w, x) + w),
    "checkpointed": accumulate(lambda t, w, x: t + jax.grad(jax.checkpoint(loss))(w, x)),
    "constrained": accumulate(
        lambda t, w, x: lax.with_sharding_constraint(t + gradient(w, x), P())
    ),
    "flattened": accumulate(lambda t, w, x: t + gradient(w, x).ravel(), lambda w: 0 * w.ravel()),
}


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("name", ONCE)
def test_an_accumulated_gradient_is_reduced_once(name, search):
    options = {"search": search, "hardware": SLOW_LINKS}
    sent = checked(ONCE[name], W, MICRO, mesh=DATA, ins=PINS, outs=P(), **options)
    assert sum(size for _, size in sent) == all_reduce(W)


def train(weights, tokens):
    """An embedding, scanned layers with biases, and the loss as a metric."""

    def model_loss(weights, tokens):
        def layer(x, own):
            return x + jnp.tanh(x @ own["w"] + own["b"]), None

        return jnp.mean(lax.scan(layer, weights["table"][tokens], weights["layers"])[0] ** 2)

    def add(total, tokens):
        return jax.tree.map(jnp.add, total, jax.value_and_grad(model_loss)(weights, tokens)), None

    return lax.scan(add, (jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights)), tokens)[0]


WEIGHTS = {
    "table": normal(24, 16),
    "layers": {"w": normal(3, 16, 16, scale=0.2), "b": normal(3, 16, seed=2)},
}
TOKENS = np.random.default_rng(0).integers(0, 24, (TRIPS, 256), np.int32)


@pytest.mark.parametrize("search", [False, True])
def test_a_whole_model_is_reduced_once(search):
    options = {"search": search, "hardware": SLOW_LINKS}
    step = sp.jit(train, mesh=DATA, in_shardings=PINS, out_shardings=P(), **options)
    report = step.verify(WEIGHTS, TOKENS).compare_values()
    assert report.ok, report
    assert report.compiled_wire_bytes == all_reduce(np.float32(0), *jax.tree.leaves(WEIGHTS))


def test_a_histogram_is_reduced_once():
    def count(bins, tokens):
        return lax.scan(lambda bins, row: (bins.at[row].add(1), None), bins, tokens)[0]

    bins = np.arange(24, dtype=np.int32)
    sent = checked(count, bins, TOKENS, mesh=DATA, ins=PINS, outs=P())
    assert sent == [("all-reduce", all_reduce(bins))]


def test_a_few_rows_of_a_large_table_are_reduced_as_they_come():
    def fill(table, micro):
        def add(table, indexed):
            return table.at[indexed[0]].add(indexed[1].sum(0)), None

        return lax.scan(add, table, (jnp.arange(TRIPS), micro))[0]

    sent = checked(fill, normal(64, 16), MICRO, mesh=DATA, ins=PINS, outs=P())
    assert sent == [("all-reduce", all_reduce(MICRO[0, 0]))]


def test_only_the_axes_that_do_not_shard_the_total_are_put_off():
    mesh, pins = {"data": 2, "fsdp": 4}, (P("fsdp"), P(None, ("data", "fsdp")))
    step = sp.jit(ONCE["scan"], mesh=mesh, in_shardings=pins, out_shardings=P("fsdp"))
    assert step.verify(W, MICRO).compare_values().ok
    counts = {c.kind: c.count for c in step.plan(W, MICRO).collectives}
    assert (counts["reduce-scatter"], counts["all-reduce"]) == (TRIPS, 1)


NOT_LINEAR = {
    "read_in_the_loop": accumulate(lambda t, w, x: t + gradient(w + t, x)),
    "clipped": accumulate(lambda t, w, x: t + jnp.clip(gradient(w, x), -0.01, 0.01)),
    "squared": accumulate(lambda t, w, x: t + (g := gradient(w, x)) * g),
    "shifted": accumulate(lambda t, w, x: t + (gradient(w, x) + 1)),
    "divisor": accumulate(lambda t, w, x: t + 1 / (x**2).sum()),
    "unknown_scale": accumulate(lambda t, w, x: t + w[0, 0] * gradient(w, x)),
    "infinite_mask": accumulate(lambda t, w, x: t + gradient(w, x) * (jnp.inf * w)),
    "integer_division": accumulate(
        lambda t, w, x: t + lax.div((x > 0).sum(), 7), lambda w: jnp.zeros((), int)
    ),
    "rounded": accumulate(lambda t, w, x: t + x.sum(0).astype(int), lambda w: jnp.zeros(16, int)),
}


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("name", NOT_LINEAR)
def test_what_is_not_linear_is_reduced_first(name, search):
    step = sp.jit(NOT_LINEAR[name], mesh=DATA, in_shardings=PINS, search=search)
    assert_close(step(W, MICRO), on_one_device(NOT_LINEAR[name], W, MICRO))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_shares_cancel_before_they_are_narrowed(dtype):
    def fn(xs):
        return lax.scan(lambda t, x: (t + x.sum(0).astype(dtype), None), jnp.zeros(4, dtype), xs)[0]

    xs = np.zeros((TRIPS, 8, 4), np.float32)
    xs[:, 0], xs[:, 1] = 1e5, 1 - 1e5
    assert sp.jit(fn, mesh=DATA, in_shardings=P(None, "data"))(xs).tolist() == [TRIPS] * 4


def test_a_sum_that_only_a_solvers_derivative_reads_is_reduced():
    def fn(x, y):
        d = x.sum(0)
        solved = lax.custom_linear_solve(lambda v: d * v, y[0], lambda _, r: r / 2, symmetric=True)
        return d + y.sum(0), solved

    assert_close(sp.jit(fn, mesh=DATA, in_shardings=P("data"))(W, -W), fn(W, -W))


def test_a_loop_under_vmap_keeps_its_lanes_apart():
    def fn(w, micro):
        def until(trips):
            def add(carry):
                return carry[0] + 1, carry[1] + gradient(w, micro[0])

            return lax.while_loop(lambda c: c[0] < trips, add, (0, jnp.zeros_like(w)))[1]

        return jax.vmap(until)(jnp.arange(8))

    assert_close(sp.jit(fn, mesh=DATA, in_shardings=PINS)(W, MICRO), on_one_device(fn, W, MICRO))


def test_derivatives_pass_through_an_unreduced_total():
    fn = ONCE["momentum"]
    step = sp.jit(fn, mesh=DATA, in_shardings=PINS)

    def second_order(fn):
        return jax.grad(lambda w, micro: jnp.sum(jnp.sin(fn(w, micro))), (0, 1))

    assert_close(second_order(step)(W, MICRO), on_one_device(second_order(fn), W, MICRO))


@pytest.mark.parametrize("search", [False, True])
def test_reduced_and_unreduced_specs_give_one_all_reduce(search):
    def fn(w, micro):
        w = jax.sharding.reshard(w, P(None, None, reduced={"data"}))
        total = accumulate(lambda t, w, x: t + gradient(w, x), lambda w: gradient(w, micro[0]))
        return jax.sharding.reshard(total(w, micro), P())

    options = {"in_shardings": PINS, "search": search, "hardware": SLOW_LINKS}
    step = sp.jit(fn, mesh=make_mesh(AxisType.Explicit, **DATA), **options)
    assert_close(step(W, MICRO), on_one_device(from_the_first, W, MICRO))
    report = step.verify(W, MICRO)
    assert report.ok and report.compiled_wire_bytes == all_reduce(W), report


def test_the_search_gives_up_the_unreduced_total_when_memory_is_short():
    def fn(weights, micro):
        def deep_loss(weights, x):
            for w in weights:
                x = jnp.tanh(x @ w)
            return jnp.mean(x**2)

        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(deep_loss)(weights, x)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), micro)[0]

    args = [shaped(1024, 1024)] * 8, shaped(TRIPS, 4096, 1024)

    def plan(**options):
        options |= {"recompute": False, "microbatches": 1}
        pins = {"in_shardings": (P("data"), P(None, "data")), "out_shardings": P("data")}
        return sp.jit(fn, mesh=DATA, search=True, hardware=SLOW_LINKS, **pins, **options).plan(
            *args
        )

    def most_reductions(plan):
        return max(c.count for c in plan.collectives if "reduce" in c.kind)

    roomy = plan()
    tight = plan(memory_limit=int(0.7 * roomy.cost.peak_memory))
    assert (most_reductions(roomy), most_reductions(tight)) == (1, TRIPS)


@pytest.mark.parametrize("search", [False, True])
def test_a_saved_plan_keeps_its_sums_unreduced(tmp_path, search):
    original = sp.jit(train, mesh=DATA, in_shardings=PINS, search=search, hardware=SLOW_LINKS)
    original.plan(WEIGHTS, TOKENS).save(tmp_path / "plan.json")
    restored = sp.jit(train, plan=sp.load(tmp_path / "plan.json"))
    assert restored.plan(WEIGHTS, TOKENS).cost == original.plan(WEIGHTS, TOKENS).cost
    assert_close(restored(WEIGHTS, TOKENS), on_one_device(train, WEIGHTS, TOKENS))


@pytest.mark.parametrize("seed", range(12))
def test_random_accumulations_on_two_axes(seed):
    rng = np.random.default_rng(seed)
    mesh, specs = {"x": 4, "y": 2}, [P(), P("x"), P(None, "y"), P("y", "x"), P(("y", "x"))]
    steps = [
        lambda g: -g,
        lambda g: g / 3,
        lambda g: g[None].sum(0),
        lambda g: g.T.reshape(g.shape),
        lambda g: g[:, :13].sum(1, keepdims=True) + jnp.zeros_like(g),
        lambda g: lax.with_sharding_constraint(g, specs[seed % len(specs)]),
    ]
    chosen = [steps[k] for k in rng.integers(len(steps), size=3)]

    def add(total, w, x):
        term = chosen[0](x.T @ jnp.tanh(x @ w) / 256)
        return chosen[1](total).at[(x[:, 0] > 0).astype(int)].add(x @ w / 256) + chosen[2](term)

    ins = specs[rng.integers(len(specs))], P(None, *specs[1 + rng.integers(len(specs) - 1)])
    options = {"search": bool(seed % 2), "hardware": SLOW_LINKS}
    report = sp.jit(accumulate(add), mesh=mesh, in_shardings=ins, **options).verify(W, MICRO)
    assert report.compare_values().ok, report
