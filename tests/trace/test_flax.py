"""Linen models with a few pins, against one device."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, normal
from tests.support.counting import counting

MESH = {"data": 4, "model": 2}
# A large epsilon, or Adam would blow up the rounding noise of gradients that are truly zero.
ADAM = optax.adam(1e-2, eps=1e-3)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(32, 16, name="embed")(tokens)
        attention = nn.MultiHeadAttention(4, name="attention")
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        x += nn.Dense(16, name="down")(nn.gelu(nn.Dense(64, name="up")(nn.LayerNorm()(x))))
        return nn.Dense(32, name="head")(x[:, -1])


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(8, (3, 3), name="first")(images))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = nn.relu(nn.GroupNorm(4)(nn.Conv(16, (3, 3), strides=2, name="second")(x)))
        return nn.Dense(32, name="head")(nn.avg_pool(x, (2, 2)).reshape(len(x), -1))


MODELS = {
    "transformer": (
        Transformer(),
        np.random.default_rng(0).integers(32, size=(8, 8), dtype=np.int32),
        {
            "params/attention/[qkv]*/kernel": P(None, "model"),
            "params/attention/out/kernel": P("model"),
            "params/up/kernel": P(None, "model"),
            "params/down/kernel": P("model"),
        },
    ),
    "convnet": (
        ConvNet(),
        normal(8, 12, 12, 3),
        {
            "params/first/kernel": P(None, None, None, "model"),
            "params/second/kernel": P(None, None, "model"),
        },
    ),
}


def train_step(state, batch):
    def loss_of(params):
        logits = state.apply_fn({"params": params}, batch["inputs"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_batch_and_weight_pins_trains_as_on_one_device(name):
    model, inputs, pins = MODELS[name]
    batch = {"inputs": inputs, "labels": np.arange(8, dtype=np.int32)}
    shapes, tree = jax.tree.flatten(jax.eval_shape(model.init, jax.random.key(0), inputs)["params"])
    params = tree.unflatten(normal(*x.shape, seed=i, scale=0.3) for i, x in enumerate(shapes))
    state = expected = TrainState.create(apply_fn=model.apply, params=params, tx=ADAM)
    step = sp.jit(
        train_step, mesh=MESH, in_shardings=(sp.by_path(pins), P("data")), donate_argnums=0
    )
    state = jax.tree.map(lambda x: np.array(x) if hasattr(x, "shape") else x, state)
    losses = []
    with counting() as count:
        for _ in range(4):
            state, loss = step(state, batch)
            losses.append(float(loss))
    assert (count.plans, count.compilations["train_step"]) == (1, 1)

    one_device = jax.jit(train_step)
    for loss in losses:
        expected, wanted = one_device(expected, batch)
        assert loss == pytest.approx(float(wanted), rel=1e-4)
    assert losses[-1] < losses[0]
    assert_close(state.params, expected.params)

    adam = state.opt_state[0]
    weights, mu, nu = jax.tree.map(lambda x: x.sharding.spec, (state.params, adam.mu, adam.nu))
    assert weights == mu == nu and sum(map(any, jax.tree.leaves(weights))) >= len(pins)

    plan, compiled = step.plan(state, batch), step.lower(state, batch).compile()
    planned = jax.tree.leaves((plan.in_shardings, plan.out_shardings))
    actual = jax.tree.leaves((compiled.input_shardings[0], compiled.output_shardings))
    arrays = jax.tree.leaves((state, batch, state, jnp.zeros(())))
    for ours, theirs, array in zip(planned, actual, arrays, strict=True):
        assert ours.is_equivalent_to(theirs, array.ndim)
    assert not plan.unknown_primitives


def dense(partition):
    layer = nn.Dense(8, kernel_init=partition(nn.initializers.lecun_normal(), ("rows", "model")))
    return layer, layer.init(jax.random.key(0), normal(8, 8))


def kernel_spec(plan):
    return plan.in_shardings[0]["params"]["kernel"].value.spec


def test_with_partitioning_is_a_pin_that_in_shardings_overrides():
    (layer, variables), x = dense(nn.with_partitioning), normal(8, 8)
    mesh = {"rows": 4, "model": 2}
    f = sp.jit(layer.apply, mesh=mesh)
    assert kernel_spec(f.plan(variables, x)) == P("rows", "model")
    assert_close(f(variables, x), layer.apply(variables, x))
    pins = sp.by_path({"params/kernel": P("model")})
    f = sp.jit(layer.apply, mesh=mesh, in_shardings=(pins, None))
    assert kernel_spec(f.plan(variables, x)) == P("model")


def test_metadata_that_names_no_mesh_axis_is_refused_by_path():
    layer, variables = dense(nn.with_partitioning)
    with pytest.raises(sp.ShardplanError, match=r"variables/params/kernel.*metadata.*rows"):
        sp.jit(layer.apply, mesh=MESH).plan(variables, normal(8, 8))


def test_logical_axis_rules_decide_the_pins():
    (layer, variables), x = dense(nn.with_logical_partitioning), normal(8, 8)
    f = sp.jit(layer.apply, mesh=MESH)
    assert kernel_spec(f.plan(variables, x)) == P()
    with nn.logical_axis_rules([("rows", "data"), ("model", None)]):
        assert kernel_spec(f.plan(variables, x)) == P("data")
    for axis in [*MESH, *MESH]:
        with nn.logical_axis_rules([("model", axis)]):
            assert f(variables, x).sharding.spec == f(variables, x).sharding.spec == P(None, axis)


def test_a_logical_constraint_is_a_pin():
    f = sp.jit(lambda x: nn.with_logical_constraint(2 * x, ("batch", None)), mesh=MESH)
    with nn.logical_axis_rules([("batch", "data")]):
        assert f(normal(8, 8)).sharding.spec == P("data")


def test_statistics_of_lower_rank_do_not_inherit_a_parameters_metadata():
    _, variables = dense(nn.with_partitioning)
    factored = optax.adafactor(0.1, min_dim_size_to_factor=2)
    state = factored.init(variables)
    f = sp.jit(factored.update, mesh={"rows": 4, "model": 2})
    arguments = variables, state, variables
    assert_close(f(*arguments), jax.jit(factored.update)(*arguments))
