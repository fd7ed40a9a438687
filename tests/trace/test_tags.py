"""``reduced`` and ``unreduced`` axes on arguments and results. ``jax.jit`` is the oracle."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal

X, W = normal(8, 8), normal(8, 8, seed=1)
OPEN, SHARED = P(None, "y", unreduced={"x"}), P(None, "y", reduced={"x"})


@pytest.fixture(autouse=True)
def mesh():
    mesh = make_mesh(AxisType.Explicit, x=4, y=2)
    with jax.set_mesh(mesh):
        yield mesh


def product(x, w):
    return jnp.dot(x, w, out_sharding=OPEN)


def factors():
    return jax.device_put(X, P(None, "x")), jax.device_put(W, P("x", "y"))


def total(x):
    return jax.reshard(x, P())


def assert_same(ours, theirs):
    assert jax.typeof(ours) == jax.typeof(theirs)
    assert_close(total(ours), total(theirs))


@pytest.mark.parametrize("search", [False, True])
def test_an_unreduced_argument_is_summed_once_and_priced(search):
    def finish(x):
        return jnp.tanh(jax.reshard(x + x, P(None, "y")))

    terms = jax.jit(product)(*factors())
    f = sp.jit(finish, out_shardings=P(None, "y"), search=search)
    for _ in range(3):
        assert_same(f(terms), jax.jit(finish)(terms))
    assert f.plan(terms).in_shardings[0].spec == OPEN
    report = f.verify(terms)
    assert report.ok and report.compiled_wire_bytes == 2 * 3 / 4 * X.nbytes / 2
    assert_close(f(jax.reshard(terms, P(None, "y"))), jnp.tanh(2 * X @ W))


def test_an_unreduced_result_feeds_the_next_call(tmp_path):
    def add(so_far, x, w):
        return so_far + product(x, w)

    ours = sp.jit(product)(*factors())
    assert_same(ours, jax.jit(product)(*factors()))
    step = sp.jit(add, donate_argnums=0)
    step.plan(ours, *factors()).save(tmp_path / "plan.json")
    restored = sp.jit(add, plan=sp.load(tmp_path / "plan.json"), donate_argnums=0)
    for f in (step, step, step, restored):
        ours = f(ours, *factors())
    assert jax.typeof(ours).sharding.spec == OPEN
    assert_close(total(ours), 5 * X @ W)


@pytest.mark.parametrize("search", [False, True])
def test_an_unreduced_result_is_not_summed(search):
    def accumulate(so_far, x, w):
        so_far += product(x, w)
        return jax.lax.fori_loop(0, 3, lambda i, total: total + product(x * i, w), so_far)

    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    for fn, args in (
        (product, factors()),
        (accumulate, (jax.jit(product)(*factors()), *factors())),
        (gradient, (jax.device_put(W, P(reduced={"x", "y"})), jax.device_put(X, P(("y", "x"))))),
    ):
        f = sp.jit(fn, in_shardings=tuple(x.sharding for x in args), search=search)
        assert_same(f(*args), jax.jit(fn)(*args))
        report = f.verify(*args)
        assert report.ok and report.compiled_wire_bytes == 0


def test_an_unreduced_result_has_derivatives():
    def loss(jit, x, w):
        return jnp.tanh(total(jit(product)(x, w))).sum()

    differentiate = jax.jit(jax.value_and_grad(loss, argnums=1), static_argnums=0)
    jax.tree.map(assert_same, *(differentiate(jit, *factors()) for jit in (sp.jit, jax.jit)))


def test_the_gradient_of_a_reduced_argument_is_unreduced():
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    w, x = jax.device_put(W, SHARED), jax.device_put(X, P("x"))
    f = sp.jit(gradient)
    for _ in range(3):
        for weights in (w, jax.device_put(W, P(None, "y"))):
            assert_same(f(weights, x), jax.jit(gradient)(weights, x))
    assert_same(sp.jit(lambda w: w * 2)(w), w * 2)


def test_tags_in_pins(mesh):
    made = sp.jit(jnp.dot, out_shardings=NamedSharding(mesh, OPEN))(*factors())
    assert jax.typeof(made).sharding.spec == OPEN
    summed = sp.jit(lambda x: x, in_shardings=OPEN, out_shardings=P())
    for given in (made, X @ W):
        assert_same(summed(given), total(made))
    assert_close(sp.jit(jnp.sin, in_shardings=SHARED)(W), jnp.sin(W))


def test_tags_under_outer_transformations():
    def loss(jit, x, w):
        finish = jit(lambda terms: jnp.tanh(jax.reshard(terms, P(None, "y"))))
        return finish(product(x, w)).sum()

    def shared_loss(jit, w, x):
        return jit(lambda w, x: jnp.tanh(x @ w).sum())(w, x)

    shared = jax.device_put(W, SHARED), jax.device_put(X, P("x"))
    for fn, args in ((loss, factors()), (shared_loss, shared)):
        differentiate = jax.jit(jax.value_and_grad(fn, argnums=1), static_argnums=0)
        jax.tree.map(assert_same, differentiate(sp.jit, *args), differentiate(jax.jit, *args))


def test_tags_that_cannot_hold_are_refused():
    terms = jax.jit(product)(*factors())
    with pytest.raises(sp.ShardplanError, match=r"Argument x has the spec .* is pinned to"):
        sp.jit(lambda x: x, in_shardings=P("x"))(terms)
    with pytest.raises(sp.ShardplanError, match="must be Explicit axes"):
        sp.jit(lambda x: x, mesh={"x": 4, "y": 2})(terms)
    with pytest.raises(sp.ShardplanError, match="x is unreduced"):
        sp.jit(lambda x: x).verify(terms).compare_values()
