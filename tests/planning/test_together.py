import copy
import itertools
import logging
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal, shaped

CHIP = sp.Hardware(1e10, 2**34, memory_bandwidth=4e9, link_bandwidth=1e9, link_latency=1e-7)
BATCH, PROMPT, LENGTH, WIDTH, VOCAB = 8, 16, 24, 64, 128

pytestmark = pytest.mark.filterwarnings("error:.*(together|shares no array)")


def searching(fn, **options):
    return sp.jit(fn, **{"mesh": {"x": 4}, "search": True, "hardware": CHIP} | options)


def total(plans, times):
    return sum(n * plan.cost.seconds for n, plan in zip(times, plans))


def advance(params, cache, tokens, start):
    x = params["embed"][tokens]
    keys = jax.lax.dynamic_update_slice(cache["keys"], x @ params["key"], (0, start, 0))
    is_seen = jnp.arange(LENGTH) <= start + jnp.arange(tokens.shape[1])[:, None]
    scores = jnp.where(is_seen, jnp.einsum("bqd,bkd->bqk", x, keys), -1e9)
    x = x + jax.nn.softmax(scores) @ keys
    x = x + jnp.tanh(x @ params["up"]) @ params["down"]
    return {"keys": keys}, (x[:, -1:] @ params["out"]).argmax(-1)


def prefill(params, prompts):
    return advance(params, {"keys": jnp.zeros((BATCH, LENGTH, WIDTH))}, prompts, 0)


def decode(params, cache, token, position):
    return advance(params, cache, token, position)


def serving():
    shapes = {"embed": (VOCAB, WIDTH), "key": (WIDTH, WIDTH), "up": (WIDTH, 256)}
    shapes |= {"down": (256, WIDTH), "out": (WIDTH, VOCAB)}
    params = {name: normal(*s, seed=i, scale=0.3) for i, (name, s) in enumerate(shapes.items())}
    prompts = np.random.default_rng(0).integers(0, VOCAB, (BATCH, PROMPT), np.int32)
    return (params, prompts), (params, *jax.eval_shape(prefill, params, prompts), np.int32(0))


def generate(prefill, decode, params, prompts):
    cache, token = prefill(params, prompts)
    tokens = [token]
    for position in range(PROMPT, LENGTH):
        cache, token = decode(params, cache, token, np.int32(position))
        tokens.append(token)
    return np.concatenate(tokens, axis=1)


@pytest.fixture(scope="module")
def served():
    reading, writing = serving()
    steps = searching(prefill), searching(decode, donate_argnums=1)
    steps[1].plan(*writing)  # which the joint plan has to replace
    return steps, sp.plan_together([(steps[0], reading, 1), (steps[1], writing, 64)])


def test_prefill_and_decoding_agree_and_beat_either_leading(served):
    (reading, writing), (_, (first, second)) = serving(), served
    assert first.in_shardings[0] == second.in_shardings[0]
    assert first.out_shardings[0] == second.in_shardings[1] == second.out_shardings[0]

    a, b = searching(prefill).plan(*reading), searching(decode, donate_argnums=1).plan(*writing)
    assert a.in_shardings[0] != b.in_shardings[0]
    pins = a.in_shardings[0], a.out_shardings[0], None, None
    after_a = searching(decode, donate_argnums=1, in_shardings=pins).plan(*writing)
    weights, cache, *_ = b.in_shardings
    after_b = searching(prefill, in_shardings=(weights, None), out_shardings=(cache, None))
    for led in (a, after_a), (after_b.plan(*reading), b):
        assert total((first, second), (1, 64)) <= total(led, (1, 64))


def test_later_calls_run_those_plans_and_give_one_devices_tokens(served, caplog):
    ((params, prompts), writing), (steps, plans) = serving(), served
    placed = jax.device_put(params, plans[0].in_shardings[0])
    with caplog.at_level(logging.INFO, "shardplan"):
        tokens = generate(*steps, placed, prompts)
    assert "compile took" in caplog.text and "search took" not in caplog.text
    assert steps[0].plan(placed, prompts) is plans[0] and steps[1].plan(*writing) is plans[1]
    np.testing.assert_array_equal(tokens, generate(prefill, decode, params, prompts))

    cache, token = steps[0](placed, prompts)
    token, position = jax.device_put((token, np.int32(PROMPT)), plans[1].in_shardings[2:])
    with jax.transfer_guard("disallow_explicit"):
        steps[1](placed, cache, token, position)
    moved = jax.device_put(params, NamedSharding(plans[0].mesh, P(None, "x")))
    cache, _ = steps[0](placed, prompts)
    with jax.transfer_guard("disallow_explicit"), pytest.raises(RuntimeError, match="Disallowed"):
        steps[1](moved, cache, token, position)


def test_each_plan_saves_and_loads_by_itself(served, tmp_path):
    calls, (_, plans), steps = serving(), served, []
    for fn, args, plan, donated in zip((prefill, decode), calls, plans, (None, 1)):
        plan.save(tmp_path / "plan.json")
        steps.append(sp.jit(fn, plan=sp.load(tmp_path / "plan.json"), donate_argnums=donated))
        again = steps[-1].plan(*args)
        assert again.cost == plan.cost and not plan.diff(again)
        assert "Planned with" in again.report()
    np.testing.assert_array_equal(generate(*steps, *calls[0]), generate(prefill, decode, *calls[0]))


def test_what_the_steps_settled_is_not_called_the_users_pin(served):
    _, (plan, _) = served
    assert "the pin" not in plan.report(full=True) + plan.find("params/up")[0].why()
    assert not any(port.pinned for port in plan._record.inputs + plan._record.outputs)


def test_a_call_with_other_shapes_is_told_that_it_is_alone(served):
    (params, prompts), _ = serving()
    with pytest.warns(UserWarning, match=r"planned together.*prompts is int32\[8,4\]"):
        served[0][0].plan(params, prompts[:, :4])


def pulls(weights, a, b):
    return a @ weights[0], b @ weights[1]


@pytest.mark.parametrize("overlap", [0.0, 0.9])
@pytest.mark.parametrize("times", [(1, 1), (1, 1000), (40, 0.5)])
def test_the_sum_is_the_least_over_every_sharding_of_the_shared_arrays(times, overlap):
    """One step wants both weights by rows, and the other by columns. Each cares most for one."""
    chip = sp.Hardware(1e11, 2**34, 1e11, 1e9, 1e-7, overlap=overlap)
    weights = shaped(256, 256), shaped(256, 256)
    calls = [(weights, shaped(64, 256), shaped(4, 256)), (weights, shaped(4, 256), shaped(64, 256))]
    wishes = [(P(None, "x"), P()), (P(), P(None, "x"))]

    def steps(pins):
        return [
            searching(pulls, hardware=chip, in_shardings=(pins, given, given), out_shardings=made)
            for given, made in wishes
        ]

    costs = [
        total([step.plan(*args) for step, args in zip(steps(pins), calls)], times)
        for pins in itertools.product([P(), P("x"), P(None, "x")], repeat=2)
    ]
    plans = sp.plan_together(zip(steps(None), calls, times))
    assert plans[0].in_shardings[0] == plans[1].in_shardings[0]
    assert total(plans, times) == pytest.approx(min(costs), rel=1e-3)


def test_it_finds_what_neither_leader_would():
    """One step's updates come by rows, and the other's by columns. Each has one that is cheap."""

    def update(weights, updates):
        return tuple(map(jnp.add, weights, updates))

    def steps(pins=None):
        return [searching(update, in_shardings=(pins, at)) for at in (P("x"), P(None, "x"))]

    weights, updates = (
        (shaped(256, 256), shaped(256, 256)),
        (shaped(256, 256), shaped(256, 256, dtype=np.int8)),
    )
    calls = (weights, updates), (weights, jax.tree.map(copy.copy, updates[::-1]))
    together = sp.plan_together(zip(steps(), calls, (1, 1)))
    assert [each.spec[0] for each in together[0].in_shardings[0]] == ["x", None]
    for leader, args in zip(steps(), calls):
        followers = steps(leader.plan(*args).in_shardings[0])
        led = [step.plan(*args) for step, args in zip(followers, calls)]
        assert total(together, (1, 1)) < 0.95 * total(led, (1, 1))


def loss_of(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return jnp.mean(jnp.square(x))


ADAM = optax.adam(1e-2)


def train(state, x):
    loss, gradients = jax.value_and_grad(loss_of)(state["params"], x)
    updates, moments = ADAM.update(gradients, state["moments"])
    return {"params": optax.apply_updates(state["params"], updates), "moments": moments}, loss


def evaluate(params, x):
    return loss_of(params, x)


def training(make, width, tokens, eval_tokens):
    params = [make(width, width), make(width, width)]
    moments = jax.eval_shape(ADAM.init, params) if make is shaped else ADAM.init(params)
    state = {"params": params, "moments": moments}
    return (state, make(tokens, width)), (params, make(eval_tokens, width))


def test_training_with_evaluation_on_a_mesh_that_the_search_picks(tmp_path):
    seeds = itertools.count()
    (state, x), (params, y) = training(
        lambda *s: normal(*s, seed=next(seeds), scale=0.2), 64, 8, 512
    )
    steps = searching(train, mesh=4, donate_argnums=0), searching(evaluate, mesh=4)
    first, second = sp.plan_together([(steps[0], (state, x), 100), (steps[1], (params, y), 1)])
    assert first.mesh == second.mesh and first.mesh.size == 4
    assert first.out_shardings[0]["params"] == second.in_shardings[0]
    expected, _ = jax.jit(train)(state, x)
    state, _ = steps[0](state, x)
    second.save(tmp_path / "plan.json")
    for step in steps[1], sp.jit(evaluate, plan=sp.load(tmp_path / "plan.json")):
        assert_close(step(state["params"], y), evaluate(expected["params"], y))


def constrained(w, x):
    return jax.lax.with_sharding_constraint(x @ w, P("data", "model"))


def summed(w, x):
    specs = {"in_specs": (P("model"), P("data", "model")), "out_specs": P("data")}
    return jax.shard_map(lambda w, x: jax.lax.psum(x @ w, "model"), **specs)(w, x)


@pytest.mark.parametrize("first", [constrained, summed, lambda w, x: x @ w])
def test_a_device_count_sizes_the_axes_that_any_step_names(first):
    w, xs = normal(64, 64), (normal(512, 64, seed=1), normal(2, 64, seed=2))

    def planned(mesh):
        steps = searching(first, mesh=mesh), searching(summed, mesh=mesh)
        return steps, sp.plan_together([(step, (w, x), 1) for step, x in zip(steps, xs)])

    steps, plans = planned(4)
    assert plans[0].mesh == plans[1].mesh and {"data", "model"} <= set(plans[0].mesh.axis_names)
    assert plans[0].in_shardings[0] == plans[1].in_shardings[0]
    for data in (1, 2):  # the second step has too few rows for more
        _, others = planned({"data": data, "model": 4 // data})
        assert total(plans, (1, 1)) <= 1.01 * total(others, (1, 1))
    for step, x in zip(steps, xs):
        assert_close(step(w, x), x @ w)


def on_each_device(shapes, shardings):
    pairs = zip(jax.tree.leaves(shapes), jax.tree.leaves(shardings), strict=True)
    return sum(np.prod(at.shard_shape(x.shape), dtype=int) * 4 for x, at in pairs if x.shape)


def test_the_optimizers_state_counts_against_the_limit_while_evaluation_runs():
    """Alone, training keeps whole moments. Beside them, evaluation would have no room."""
    chip = sp.Hardware(1e12, 2**40, 1e13, 1e8, 1e-3)
    calls, limit = training(shaped, 512, 8, 14336), 27 * 2**20
    options = {"hardware": chip, "microbatches": 1}
    alone = searching(train, memory_limit=limit, donate_argnums=0, **options).plan(*calls[0])
    steps = (
        searching(train, donate_argnums=0, **options),
        searching(evaluate, memory_limit=limit, **options),
    )
    first, second = sp.plan_together(zip(steps, calls, (1, 1)))

    def moments(plan):
        return on_each_device(calls[0][0]["moments"], plan.in_shardings[0]["moments"])

    assert second.cost.peak_memory + moments(alone) > limit
    assert second.cost.peak_memory + moments(first) <= limit and first.cost.peak_memory <= limit
    assert "comes off the memory limit" in second.report()
    assert steps[1].verify(*calls[1]).memory_limit == pytest.approx(limit - moments(first), abs=4)


def test_steps_that_fit_only_apart_are_refused_and_keep_their_plans():
    calls, options = training(shaped, 512, 8, 2048), {"memory_limit": "5.2MiB", "microbatches": 1}
    steps = searching(train, donate_argnums=0, **options), searching(evaluate, **options)
    before = [step.plan(*args) for step, args in zip(steps, calls)]
    with pytest.raises(sp.ShardplanError, match=r"fit together in 5.2 MiB.*While evaluate") as info:
        sp.plan_together(zip(steps, calls, (1, 1)))
    assert isinstance(info.value.plan, sp.Plan)
    assert [step.plan(*args) for step, args in zip(steps, calls)] == before


def scaled(w, x):
    return x @ w


@pytest.mark.parametrize(
    "ours, theirs, expected",
    [
        (P(("y", "x")), None, P(("y", "x"))),
        (sp.spec('[{"x"}, {?}]'), sp.spec('[{?}, {"y"}]'), P("x", "y")),
    ],
)
def test_a_pin_in_one_step_holds_in_all(ours, theirs, expected):
    w, mesh = shaped(64, 64), make_mesh(x=2, y=2)
    steps = [searching(scaled, mesh=mesh, in_shardings=(pin, None)) for pin in (ours, theirs)]
    for plan in sp.plan_together([(step, (w, shaped(32, 64)), 1) for step in steps]):
        assert plan.in_shardings[0].is_equivalent_to(NamedSharding(mesh, expected), 2)


def test_two_networks_of_one_architecture_are_not_taken_for_one():
    def update(ours, theirs):
        return {"w": ours["w"] + theirs["w"].mean()}

    a, b = {"w": shaped(64, 64)}, {"w": shaped(64, 64)}
    steps = [searching(update, in_shardings=(pin, None)) for pin in (P("x"), P(None, "x"))]
    first, second = sp.plan_together([(steps[0], (a, b), 1), (steps[1], (b, a), 1)])
    assert first.in_shardings == second.in_shardings[::-1]
    assert first.in_shardings[0] != first.in_shardings[1]


def test_an_nnx_model_is_shared_by_its_variables():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def learn(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean(jnp.square(model(x))))(model))

    model = nnx.Linear(64, 256, rngs=nnx.Rngs(0))
    optimizer, x = nnx.Optimizer(model, ADAM, wrt=nnx.Param), normal(8, 64)
    steps = searching(learn), searching(lambda model, x: model(x))
    calls = (model, optimizer, x), (model, normal(4096, 64))
    first, second = sp.plan_together(zip(steps, calls, (1000, 1)))
    assert (
        first.in_shardings[0]
        == second.in_shardings[0]
        != searching(steps[1].__wrapped__).plan(*calls[1]).in_shardings[0]
    )
    steps[0](*calls[0])
    assert_close(steps[1](*calls[1]), model(calls[1][1]))


def test_a_step_that_shares_nothing_is_named():
    calls = [(searching(scaled), (shaped(8, 8), shaped(8, 8)), 1) for _ in range(2)]
    with pytest.warns(UserWarning, match="scaled shares no array"):
        sp.plan_together(calls)


W = shaped(64, 64)
ARGS = W, shaped(32, 64)
HOST = NamedSharding(make_mesh(x=4), P("x"), memory_kind="pinned_host")


@pytest.mark.parametrize(
    "other, words",
    [
        ((scaled, ARGS, 1), "Step 1 is a function"),
        ((searching(scaled), ARGS), r"list of \(step, args, times\)"),
        ((searching(scaled), W, 1), "Give a tuple"),
        *[((searching(scaled), ARGS, n), "positive number") for n in (0, -1, "2", True, np.nan)],
        ((searching(scaled, search=False), ARGS, 1), "Pass search=True"),
        ((searching(scaled, mesh=4), ARGS, 1), "on x=4, and scaled is on 4 devices"),
        ((searching(scaled, hardware="tpu-v5e"), ARGS, 1), "different hardware"),
        ((searching(scaled, in_shardings=(P(), None)), ARGS, 1), "disagree: w of scaled"),
        ((searching(lambda w: 1, in_shardings=HOST), (W,), 1), "pinned_host memory"),
        (None, "listed twice"),
    ],
)
def test_bad_input_is_refused(other, words):
    first = searching(scaled, in_shardings=(P("x"), None)), ARGS, 1
    with pytest.raises(sp.ShardplanError, match=words):
        sp.plan_together([first, other or first])


@pytest.mark.parametrize("steps", [[], None, searching(scaled)])
def test_no_list_is_refused(steps):
    with pytest.raises(sp.ShardplanError, match="takes a list"):
        sp.plan_together(steps)


def test_the_manuals_example_holds():
    page = (Path(__file__).parents[2] / "docs/guides/together.md").read_text(encoding="utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    assert "assert" in code
    exec(compile(code, "together.md", "exec"), {})
