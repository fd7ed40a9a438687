"""A planned function under JAX's own transformations."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal
from tests.support.counting import counting

MESH = {"x": 4, "y": 2}
X, W = normal(8, 16), normal(16, 8, seed=1, scale=0.2)
PINS = (P("x", "y"), P("y", "x"))

TRANSFORMS = {
    "jit": lambda f: jax.jit(lambda x, w: f(x, w) + 1),
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jit of grad": lambda f: jax.jit(jax.grad(f, (0, 1))),
    "jvp": lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, 2 * x, 3 * x]), w),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: lambda x, w: jax.lax.scan(lambda c, _: (c, f(c, w)), x, length=2)[1],
    "sp.jit": lambda f: sp.jit(jax.grad(f), mesh=MESH),
}


def loss(x, w):
    return jnp.sum(jnp.cumsum(jnp.tanh(x @ w), axis=0) ** 2)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transformed_function_gives_one_devices_values(name):
    transform = TRANSFORMS[name]
    planned = sp.jit(loss, mesh=MESH, in_shardings=PINS)
    assert_close(transform(planned)(X, W), transform(loss)(X, W))


@pytest.mark.parametrize("name", ["jit", "grad", "jit of grad", "vmap"])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_transformations_under_an_ambient_mesh(name, axis_type):
    transform = TRANSFORMS[name]
    with jax.set_mesh(make_mesh(axis_type, **MESH)):
        result = transform(sp.jit(loss, in_shardings=PINS))(*jax.device_put((X, W), (P("x"), P())))
    assert_close(result, transform(loss)(X, W))


@pytest.mark.parametrize(
    ("name", "axis_type"),  # JAX's own grad needs an Explicit mesh to be ambient
    [
        *((name, AxisType.Auto) for name in ("jit", "grad", "vmap")),
        *((name, AxisType.Explicit) for name in ("jit", "vmap")),
    ],
)
def test_transformations_of_sharded_arguments_with_no_ambient_mesh(name, axis_type):
    transform, mesh = TRANSFORMS[name], make_mesh(axis_type, **MESH)
    x, w = (jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip((X, W), PINS))
    assert_close(transform(sp.jit(loss))(x, w), transform(loss)(X, W))


def test_an_outer_jit_follows_the_plan_and_donates_nothing():
    f = sp.jit(lambda x: x * 2, mesh=MESH, out_shardings=P(None, "x"), donate_argnums=0)
    x = jnp.asarray(X)
    assert jax.jit(f)(x).sharding.spec == P(None, "x")
    assert not x.is_deleted()


def test_a_function_that_closes_over_a_tracer_is_not_reused():
    box = []
    f = sp.jit(lambda x: jnp.sum(x * box[-1]), mesh=MESH, in_shardings=P("x"))

    def scaled(scale):
        box.append(scale)
        return f(X) * scale

    for scale in (2.0, 3.0):
        assert_close(jax.grad(scaled)(scale), 2 * scale * X.sum())


def test_repeated_gradients_plan_once():
    grad = jax.grad(sp.jit(loss, mesh=MESH, in_shardings=PINS))
    with counting() as count:
        grad(X, W), grad(X, W)
    assert count.plans == 1


def test_eval_shape_needs_no_devices():
    f = sp.jit(lambda x: x.T, mesh={"x": 8, "y": 16}, in_shardings=PINS[0])
    assert jax.eval_shape(f, X).shape == (16, 8)


@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_custom_derivatives_hold_beside_refs_and_may_write_them(around):
    @jax.custom_vjp
    def damped(seen, x):
        return x

    def backward(seen, cotangent):
        seen[...] = cotangent
        return None, cotangent / 8

    damped.defvjp(lambda seen, x: (x, seen), backward)
    mesh, x = make_mesh(x=4), normal(8, 8)

    def run(jit):
        seen = jax.new_ref(jnp.zeros((8, 8), device=jax.NamedSharding(mesh, P())))
        step = around(jit(lambda x, seen: jnp.sin(damped(seen, x)).sum()))
        return jax.grad(step)(x, seen), seen[...]

    assert_close(run(sp.jit(mesh=mesh, in_shardings=(P("x"), None))), run(jax.jit))
