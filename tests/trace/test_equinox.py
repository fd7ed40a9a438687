import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, normal
from tests.support.counting import counting

MESH = {"data": 4, "model": 2}
X = normal(8, 8)


def create():
    return eqx.nn.MLP(8, 8, 16, 1, activation=jnp.tanh, key=jax.random.key(0))


def train_step(model, state, optimizer, x):
    loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - x) ** 2))(model)
    updates, state = optimizer.update(grads, state)
    return eqx.apply_updates(model, updates), state, loss


def test_a_module_trains_as_under_filter_jit():
    optimizer = optax.sgd(0.1, momentum=0.9)
    pins = (sp.by_path({"layers/0/weight": P("model")}), None, None, P("data"))
    step = sp.jit(train_step, mesh=MESH, in_shardings=pins, donate_argnums=(0, 1))
    ours, theirs = ((m, optimizer.init(eqx.filter(m, eqx.is_array))) for m in (create(), create()))
    with counting() as count:
        for _ in range(3):
            *ours, loss = step(*ours, optimizer, X)
            *theirs, expected = eqx.filter_jit(train_step)(*theirs, optimizer, X)
            assert_close(loss, expected)
    assert count.plans == 1 and ours[0].activation is jnp.tanh
    assert ours[1][0].trace.layers[0].weight.sharding.spec == P("model")
    assert_close(*eqx.filter((ours, theirs), eqx.is_array))


def test_a_leaf_that_is_not_an_array_is_part_of_the_signature():
    f = sp.jit(lambda layer, key: layer(X, key=key), mesh=MESH)
    key = jax.random.key(0)
    for layer in [
        eqx.nn.Dropout(0.5),
        eqx.nn.Dropout(0.25),
        eqx.nn.Dropout(0.5, inference=True),
    ] * 2:
        assert_close(f(layer, key), layer(X, key=key))


def test_a_module_is_planned_from_shapes_and_created_sharded():
    pins = (sp.by_path({"*/weight": P("model")}), P("data"))
    f = sp.jit(lambda model, x: jax.vmap(model)(x), mesh=MESH, in_shardings=pins)
    model = f.plan(eqx.filter_eval_shape(create), X).init(create)
    assert model.layers[1].weight.sharding.spec == P("model")
    assert_close(f(model, X), jax.vmap(create())(X))
