"""The search picks rewrites for a plain model, within what the options allow."""

import re
from dataclasses import replace
from functools import cache, partial, reduce

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen
from jax import lax

import shardplan as sp
from tests.helpers import assert_close, normal

MESH = {"data": 4}
CHIP = sp.Hardware(1e11, "1GiB", 1e11, 1e10, 1e-7, host_bandwidth=1e11)
KIB = 1024
LAYERS, WIDTH, HIDDEN, ROWS = 8, 16, 64, 512


def layer(x, w):
    hidden = jnp.tanh(x @ w["up"])
    return x + hidden @ w["down"], None


def mean_square(y):
    return jnp.mean(y**2)


def train(state, x, layer=layer, reduce=mean_square):
    def loss(params):
        return reduce(lax.scan(layer, x, params)[0])

    value, grads = jax.value_and_grad(loss)(state["params"])
    momentum = jax.tree.map(lambda m, g: 0.9 * m + g, state["momentum"], grads)
    params = jax.tree.map(lambda p, m: p - 0.01 * m, state["params"], momentum)
    return {"params": params, "momentum": momentum}, value


def arguments(rows=ROWS, hidden=HIDDEN):
    make = partial(normal, scale=0.1)
    params = {"up": make(LAYERS, WIDTH, hidden), "down": make(LAYERS, hidden, WIDTH)}
    return {"params": params, "momentum": dict(params)}, make(rows, WIDTH)


def searched(fn=train, **options):
    return sp.jit(
        fn, **{"mesh": MESH, "search": True, "hardware": CHIP, "donate_argnums": 0} | options
    )


@cache
def roomy():
    return searched().plan(*arguments())


def kinds(plan):
    return {rewrite.kind for rewrite in plan.rewrites}


def refusal(step, *args):
    with pytest.raises(sp.ShardplanError, match="does not fit") as caught:
        step.plan(*args)
    return caught.value


def test_a_step_with_room_stays_as_written():
    assert roomy().rewrites == () and roomy().cost.host_memory == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"microbatches": 1}, {"recompute"}),
        ({"recompute": False}, {"microbatch"}),
        ({"recompute": False, "microbatches": 1, "offload": True}, {"offload"}),
    ],
)
def test_each_rewrite_alone_makes_the_step_fit(options, expected):
    limit, args = roomy().cost.peak_memory // 2, arguments()
    step = searched(memory_limit=limit, **options)
    plan = step.plan(*args)
    assert kinds(plan) == expected and plan.cost.peak_memory <= limit
    assert (plan.cost.host_memory > 0) == ("offload" in expected)
    assert all(re.search(r"test_rewrites.py:\d+", each.source) for each in plan.rewrites)
    assert all(each.memory_saved > 0 for each in plan.rewrites)
    assert_close(step(*args), jax.jit(train)(*args))
    verification = step.verify(*args)
    assert not verification.mismatches
    if "offload" not in expected:  # a CPU's host is its device
        assert verification.compiled_peak_memory < 0.65 * roomy().cost.peak_memory


def test_a_maximum_is_offloaded_without_its_operand_being_recomputed():
    def rectified(x, w):
        return x + jnp.maximum(x @ w["up"], 0) @ w["down"], None

    fn, args = partial(train, layer=rectified), arguments()
    options = {"recompute": False, "microbatches": 1, "offload": True}
    step = searched(fn, memory_limit=roomy().cost.peak_memory // 2, **options)
    assert kinds(step.plan(*args)) == {"offload"}
    assert step.plan(*args).cost.flops == roomy().cost.flops
    assert_close(step(*args), jax.jit(fn)(*args))


def test_steps_in_a_while_loop_are_recomputed():
    def twice(state, x):
        def advance(carry):
            return carry[0] + 1, train(carry[1], x)[0]

        return lax.while_loop(lambda carry: carry[0] < 2, advance, (0, state))[1]

    args = arguments()
    step = searched(twice, memory_limit=roomy().cost.peak_memory // 2, microbatches=1)
    assert kinds(step.plan(*args)) == {"recompute"}
    assert_close(step(*args), jax.jit(twice)(*args))


def test_recomputed_flops_are_executed_but_not_in_the_mfu():
    cost = (
        searched(memory_limit=roomy().cost.peak_memory // 2, microbatches=1).plan(*arguments()).cost
    )
    plain = roomy().cost
    assert cost.flops == pytest.approx(plain.flops * 7 / 6, rel=0.02)  # one more of six products
    assert cost.mfu * cost.seconds == pytest.approx(plain.mfu * plain.seconds)


def test_demanded_parts_are_made_even_with_room():
    (rewrite,) = searched(microbatches=4, recompute=False).plan(*arguments()).rewrites
    assert rewrite.kind == "microbatch" and "runs x in 4 parts" in str(rewrite)
    with pytest.raises(sp.ShardplanError, match=r"microbatches=3.*must divide 512"):
        searched(microbatches=3).plan(*arguments())


def test_a_loss_that_is_summed_over_parts_from_zero_fits_a_tight_limit():
    limit = roomy().cost.peak_memory // 5
    assert searched(memory_limit=limit, microbatches=2).plan(*arguments()).cost.peak_memory <= limit


def test_coupled_rows_refuse_demanded_parts_and_otherwise_stay_whole():
    def normalised(x, w):
        return layer(x - x.mean(0), w)

    coupled, line = partial(train, layer=normalised), normalised.__code__.co_firstlineno + 1
    with pytest.raises(sp.ShardplanError, match=rf"test_rewrites.py:{line}"):
        searched(coupled, microbatches=2).plan(*arguments())
    plan = searched(coupled, memory_limit=roomy().cost.peak_memory // 2).plan(*arguments())
    assert kinds(plan) == {"recompute"}


def test_checkpoints_hold_unless_ignored():
    fn, args = partial(train, layer=jax.checkpoint(layer)), arguments()
    kept, step = searched(fn).plan(*args), searched(fn, ignore="checkpoints")
    assert kept.rewrites == () and kept.cost.flops > 1.1 * roomy().cost.flops
    assert step.plan(*args).cost.flops == roomy().cost.flops
    assert_close(step(*args), jax.jit(fn)(*args))


def test_ignored_checkpoints_leave_unrolled_layers_as_small_as_with_none():
    def masked(x, w):
        return layer(jnp.where(jnp.arange(WIDTH) % 2, x, 0), w)[0]

    def smallest_peak(layer):
        def loss(params, x):
            return mean_square(reduce(layer, params, x) @ params[0]["up"][:, :1])

        state, x = arguments()
        params = [{name: w[i] for name, w in state["params"].items()} for i in range(6)]
        options = {"memory_limit": KIB, "microbatches": 1, "ignore": "checkpoints"}
        step = searched(jax.value_and_grad(loss), **options)
        return refusal(step, params, x).plan.cost.peak_memory

    assert smallest_peak(jax.checkpoint(masked)) <= 1.1 * smallest_peak(masked)


def test_a_refusal_has_totals_remedies_and_the_smallest_plan():
    error = refusal(searched(memory_limit=64 * KIB, recompute=False, microbatches=1), *arguments())
    for words in "state", "saved activations", "recompute=True", "Without `microbatches`":
        assert words in str(error)
    assert error.plan.rewrites == () and "offload=True" in str(error)
    least = refusal(searched(memory_limit=16 * KIB), *arguments())
    assert kinds(least.plan) >= {"microbatch"} and "microbatches" in str(least)
    assert least.plan.cost.peak_memory < error.plan.cost.peak_memory / 3
    assert searched(memory_limit=least.plan.cost.peak_memory).plan(*arguments()).rewrites


@pytest.mark.parametrize("scanned", [True, False])
def test_activations_of_a_weights_shape_are_still_activations(scanned):
    def step(weights, x):
        def loss(weights):
            if scanned:
                return mean_square(lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0])
            return mean_square(reduce(lambda x, w: jnp.tanh(x @ w), weights, x))

        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights))

    def saved_by_row(rows):
        weights = normal(4, 32, 32) if scanned else [normal(32, 32)] * 4
        plan = sp.jit(step, mesh={"data": 1}, donate_argnums=0).plan(weights, normal(rows, 32))
        return float(re.search(r"([\d.]+) KiB of saved activations", str(plan))[1]) / rows

    assert saved_by_row(32) == pytest.approx(saved_by_row(33), rel=0.05)


def test_optimizer_state_goes_to_the_host_if_that_has_room(tmp_path):
    args, options = arguments(rows=8, hidden=512), {"microbatches": 1, "offload": True}
    smallest = refusal(searched(memory_limit=KIB, microbatches=1), *args).plan.cost.peak_memory
    limit = smallest - 16 * KIB
    step = searched(memory_limit=limit, **options)
    (state, _), expected = args, args[0]
    for _ in range(2):
        (state, _), (expected, _) = step(state, args[1]), jax.jit(train)(expected, args[1])
    assert_close(state, expected)
    assert state["momentum"]["up"].sharding.memory_kind == "pinned_host"
    assert state["params"]["up"].sharding.memory_kind == "device"
    step.plan(*args).save(tmp_path / "plan.json")
    again = sp.jit(train, plan=sp.load(tmp_path / "plan.json"), donate_argnums=0)
    assert_close(again(state, args[1]), jax.jit(train)(expected, args[1]))
    cramped = replace(CHIP, host_memory=KIB)
    error = refusal(searched(memory_limit=limit, hardware=cramped, **options), *args)
    assert "the host's 1.0 KiB" in str(error) and error.plan.cost.host_memory == 0


def test_the_users_own_arrays_on_a_full_host_do_not_rule_out_recomputation():
    def logged(state, x):
        return train(state, x), jax.device_put(x, jax.memory.Space.Host)

    options = {"memory_limit": roomy().cost.peak_memory * 9 // 10, "microbatches": 1}
    ample, cramped = (
        searched(logged, hardware=chip, **options).plan(*arguments())
        for chip in (CHIP, replace(CHIP, host_memory=KIB))
    )
    assert cramped.cost == ample.cost and cramped.cost.host_memory > KIB


def test_the_room_that_offloaded_state_leaves_is_used_by_unrolled_layers():
    def step(state, x):
        def loss(params):
            return mean_square(reduce(lambda x, w: layer(x, w)[0], params, x))

        params, momentum = state
        momentum = jax.tree.map(jnp.add, momentum, jax.grad(loss)(params))
        return jax.tree.map(jnp.subtract, params, momentum), momentum

    params = [{"up": normal(WIDTH, 512), "down": normal(512, WIDTH)}] * 4
    args = (params, params), normal(16, WIDTH)
    smallest = refusal(searched(step, memory_limit=KIB, microbatches=1), *args).plan.cost
    options = {"memory_limit": smallest.peak_memory - 4 * KIB, "microbatches": 1, "offload": True}
    plan = searched(step, **options).plan(*args)
    assert "offload" in kinds(plan)
    assert plan.cost.flops == searched(step).plan(*args).cost.flops


def test_large_logits_are_chunked():
    def gradient(w, x, labels):
        def loss(w):
            return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

        return w - jax.grad(loss)(w)

    def normalised(w, x, labels):  # so that the batch itself cannot be split cheaply
        return gradient(w, jnp.sort(x, axis=0), labels)

    args = normal(8, 512), normal(1024, 8), jnp.arange(1024) % 512
    step = searched(normalised, memory_limit=256 * KIB)
    assert kinds(step.plan(*args)) & {"chunk", "microbatch"}
    assert all(each.memory_saved > 256 * KIB for each in step.plan(*args).rewrites)
    assert_close(step(*args), jax.jit(normalised)(*args))


def test_tighten_rewrites_until_the_compiler_agrees(monkeypatch):
    monkeypatch.setattr("shardplan.search.driver.MARGIN", -1.0)  # as if the model were far too low
    limit, args = 3 * roomy().cost.peak_memory // 4, arguments()
    step = searched(memory_limit=limit)
    step.tighten(*args)
    assert step.plan(*args).rewrites and step.verify(*args).compiled_peak_memory <= limit


def test_the_page_plots_the_variants_that_were_searched():
    plan = searched(memory_limit=roomy().cost.peak_memory // 2).plan(*arguments())
    assert "full recomputation" in plan.to_html() and "full recomputation" not in roomy().to_html()


def test_the_page_does_not_call_offload_recomputation():
    options = {"recompute": False, "microbatches": 1, "offload": True}
    slow = replace(CHIP, host_bandwidth=1e9)  # so that a second variant keeps what it can
    step = searched(memory_limit=3 * roomy().cost.peak_memory // 4, hardware=slow, **options)
    page = step.plan(*arguments()).to_html()
    assert "saved a layer, offload" in page and "full recomputation" not in page


def test_a_rewritten_step_lists_the_other_meshes():
    step = searched(mesh=4, memory_limit=roomy().cost.peak_memory // 2, microbatches=1)
    plan = step.plan(*arguments())
    assert plan.rewrites and len(plan.search.runners_up) == 1


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(LAYERS):
            hidden = linen.Dropout(0.2, deterministic=False)(linen.gelu(linen.Dense(HIDDEN)(x)))
            x = x + linen.Dense(WIDTH)(hidden)
        return x


def linen_step():
    def step(params, x, key):
        grads = jax.grad(lambda p: mean_square(Linen().apply(p, x, rngs={"dropout": key})))(params)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

    x, key = normal(ROWS, WIDTH), jax.random.key(0)
    return step, jax.jit(step), lambda: (Linen().init(key, x), x, key)


def equinox_step():
    def step(model, x):
        grads = eqx.filter_grad(lambda model: mean_square(jax.vmap(model)(x)))(model)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.01 * g, grads))

    def create():
        model = eqx.nn.MLP(WIDTH, WIDTH, 32, LAYERS, jax.nn.gelu, key=jax.random.key(0))
        return model, normal(ROWS, WIDTH)

    return step, eqx.filter_jit(step), create


@pytest.mark.parametrize("library", [linen_step, equinox_step])
def test_unrolled_library_models_are_recomputed_in_parts(library):
    fn, reference, create = library()
    whole = searched(fn, recompute=False, microbatches=2).plan(*create())
    step = searched(fn, microbatches=2, memory_limit=2 * whole.cost.peak_memory // 3)
    assert kinds(step.plan(*create())) >= {"recompute", "microbatch"}
    assert_close(*eqx.filter((step(*create()), reference(*create())), eqx.is_array))
