"""Sums whose shares are large and cancel. Putting off their reduction must not change them."""

import functools
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import make_mesh, on_one_device
from tests.saved import released_sums
from tests.saved.released_sums import balanced

MESH, ROWS = {"x": 4}, P(None, "x")
SLOW_LINKS = sp.Hardware(1e10, 2**30, 1e11, 1e8, 0)
PRODUCT = (16, 16)


def product(x):
    return x.T @ jnp.ones_like(x)


def assert_same(ours, theirs):
    """Infinities and NaNs must be in the same places too."""
    assert ours.dtype == theirs.dtype
    np.testing.assert_allclose(*(np.asarray(x, np.float64) for x in (ours, theirs)), rtol=0.01)


def by_scan(add, start, rows):
    return lax.scan(lambda total, x: (add(total, x), None), start, rows)[0]


def by_while(add, start, rows):
    def advance(carry):
        return carry[0] + 1, add(carry[1], rows[carry[0]])

    return lax.while_loop(lambda carry: carry[0] < len(rows), advance, (0, start))[1]


def nested(add, start, rows):
    return by_scan(functools.partial(by_scan, add), start, rows.reshape(2, -1, *rows.shape[1:]))


def unrolled(add, start, rows):
    return functools.reduce(add, rows[1:12], add(start, rows[0]))


STEPS = {
    "same": lambda x, given: x,
    "negated": lambda x, given: -x,
    "transposed": lambda x, given: x.T,
    "halved": lambda x, given: x / 2,
    "thirded": lambda x, given: x * (1 / 3),
    "doubled": lambda x, given: 2 * x,
    "over_a_half": lambda x, given: x / 0.5,
    "huge": lambda x, given: x * float(jnp.finfo(x.dtype).max / 8),
    "over_zero": lambda x, given: x / 0.0,
    "infinite": lambda x, given: x * np.inf,
    "times_given": lambda x, given: x * given.astype(x.dtype),
    "over_given": lambda x, given: x / given.astype(x.dtype),
    "copied": lambda x, given: lax.reduce_sum(jnp.broadcast_to(x, (2, *x.shape)), [0]),
}
"""Each is linear in ``x``. ``given`` is an argument, so its value is not known when planning."""


def adversarial(rng, dtype):
    """Small integers, so that each trip's sum is exact in every type and in any order."""
    trips, kind = 140, rng.integers(4)
    size = rng.integers(60, 120, (1, 16))
    rows = balanced(trips, size + (0 if kind == 0 else 1), -size)
    if kind == 2:
        rows[rng.random(trips) < 0.5] = 0
    if kind == 3:
        rows[rng.integers(12), rng.integers(256), :4] = [np.inf, -np.inf, np.nan, np.inf]
        rows[rng.integers(12), rng.integers(256), 3] = -np.inf
    return rows.astype(dtype)


@pytest.mark.parametrize("seed", range(32))
def test_random_linear_recurrences_give_one_devices_values(seed):
    rng = np.random.default_rng(seed)
    loop = [by_scan, by_while, nested, unrolled][seed % 4]
    types = ["ff", "ff", "bb", "bf", "hh", "hf"][rng.integers(6)]
    made, kept = ({"f": jnp.float32, "b": jnp.bfloat16, "h": jnp.float16}[t] for t in types)
    on_term, on_total = (STEPS[rng.choice(["same"] * 8 + list(STEPS))] for _ in range(2))
    rows, given = adversarial(rng, made), np.float32(rng.choice([0, 0.5, 2, np.inf]))

    def fn(rows, given):
        def add(total, x):
            return on_total(total, given) + on_term(product(x), given).astype(kept)

        return loop(add, jnp.zeros(PRODUCT, kept), rows)

    options = {"search": seed % 3 == 0, "hardware": SLOW_LINKS}
    step = sp.jit(fn, mesh=MESH, in_shardings=(ROWS, P()), **options)
    assert_same(step(rows, given), on_one_device(fn, rows, given))


@pytest.mark.parametrize("name", STEPS)
def test_each_linear_step_keeps_a_balanced_total(name):
    def fn(rows, given):
        def add(total, x):
            return STEPS[name](total + product(x), given)

        return by_scan(add, jnp.zeros(PRODUCT), rows)

    step = sp.jit(fn, mesh=MESH, in_shardings=(ROWS, P()))
    for rows in balanced(140, 100, -100), balanced(140, 101, -100):
        for given in np.float32([0, 2]):
            assert_same(step(rows, given), on_one_device(fn, rows, given))


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_products_are_reduced_before_they_are_added(dtype, search):
    def fn(rows):
        return functools.reduce(jnp.add, map(product, rows))

    step = sp.jit(fn, mesh=MESH, in_shardings=ROWS, search=search, hardware=SLOW_LINKS)
    assert_same(step(balanced(24, 101, -100, dtype)), np.full(PRODUCT, 24, dtype))


def test_an_unreduced_result_has_the_right_sum():
    def fn(rows, count):
        total = jnp.einsum("ri,rj->ij", rows, jnp.ones_like(rows), out_sharding=P())
        return total / count

    mesh = make_mesh(AxisType.Explicit, **MESH)
    with jax.set_mesh(mesh):
        step = sp.jit(fn, in_shardings=(P("x"), P()), out_shardings=P(unreduced={"x"}))
        terms = step(balanced(1, 3, -1)[0], np.float32(0))
        assert np.isposinf(jax.reshard(terms, P())).all()


FOUR = jnp.float32(4)
SAFE = {
    "quotient": ("float32", lambda g: g / 3),
    "reciprocal": ("float32", lambda g: g * (1 / 3)),
    "computed_reciprocal": ("float32", lambda g: g * (1 / jnp.asarray(3))),
    "closed_over_array": ("float32", lambda g: g / FOUR),
    "inside_a_call": ("float32", lambda g: jax.jit(jnp.divide)(g, 3)),
    "widened": ("bfloat16", lambda g: g.T),
    "widened_half": ("float16", lambda g: g.T),
    "widened_quotient": ("bfloat16", lambda g: g.astype("float32") / 3),
    "quartered_and_widened": ("bfloat16", lambda g: g / 4),
}


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("name", SAFE)
def test_safe_terms_of_a_float32_total_are_reduced_once(name, search):
    dtype, term = SAFE[name]

    def fn(rows):
        return by_scan(lambda total, x: total + term(product(x)), jnp.zeros(PRODUCT), rows)

    rows = balanced(8, 101, -100, dtype)
    step = sp.jit(fn, mesh=MESH, in_shardings=ROWS, search=search, hardware=SLOW_LINKS)
    assert {c.count for c in step.plan(rows).collectives} == {1}
    assert_same(step(rows), on_one_device(fn, rows))


def test_a_scale_that_is_computed_before_the_loop_is_known_inside_it():
    def fn(rows):
        share = 1 / jnp.asarray(len(rows), "float32")
        return by_scan(lambda total, x: total + share * product(x), jnp.zeros(PRODUCT), rows)

    (once,) = sp.jit(fn, mesh=MESH, in_shardings=ROWS).plan(balanced(8, 2, 1)).collectives
    assert once.count == 1


def test_one_equation_is_judged_at_each_call_by_the_scale_that_it_gets():
    scaled = jax.jit(jnp.multiply)

    def fn(rows):
        def total(scale):
            return by_scan(lambda t, x: scaled(t, scale) + product(x), jnp.zeros(PRODUCT), rows)

        return total(0.5), total(2.0)

    rows, step = balanced(140, 1, -1), sp.jit(fn, mesh=MESH, in_shardings=ROWS)
    assert sorted(c.count for c in step.plan(rows).collectives) == [1, 140]
    assert not np.any(step(rows))


def test_integers_wrap_alike_under_any_scale():
    def fn(rows):
        return by_scan(lambda total, x: 3 * total + x.sum(0), jnp.zeros(16, "int32"), rows)

    rows, step = balanced(140, 101, -100, "int32"), sp.jit(fn, mesh=MESH, in_shardings=ROWS)
    assert [c.count for c in step.plan(rows).collectives] == [1]
    np.testing.assert_array_equal(step(rows), on_one_device(fn, rows))


@pytest.mark.parametrize("out", [P(), P("x"), P(("x", "y")), P("y")], ids=str)
@pytest.mark.parametrize("rows", [P("x"), P(("x", "y"))], ids=str)
def test_a_bfloat16_product_cancels_as_it_does_under_jax_jit(rows, out):
    mesh, (x,) = make_mesh(x=4, y=2), balanced(1, 256, -256, jnp.bfloat16)
    x[1] = 1  # the first device's share is 257, which is no bfloat16
    pins = {"in_shardings": NamedSharding(mesh, rows), "out_shardings": NamedSharding(mesh, out)}
    step = sp.jit(product, mesh=mesh, **pins)
    assert_same(step(x), jax.jit(product, **pins)(x))
    assert step.verify(x).ok


def test_a_saved_plan_judges_the_scale_that_it_is_run_with(tmp_path):
    def decaying(rate):
        def fn(rows):
            return by_scan(lambda total, x: rate * total + product(x), jnp.zeros(PRODUCT), rows)

        return fn

    rows = balanced(140, 1, -1)
    sp.jit(decaying(0.5), mesh=MESH, in_shardings=ROWS).plan(rows).save(tmp_path / "plan.json")
    assert not np.any(sp.jit(decaying(2.0), plan=sp.load(tmp_path / "plan.json"))(rows))


@pytest.mark.parametrize(
    "path",
    sorted(Path(released_sums.__file__).parent.glob("unsafe-sums-*/*.json")),
    ids=lambda path: path.stem,
)
def test_a_released_plan_that_put_off_an_unsafe_sum_gives_right_values(path):
    fn, rows = released_sums.PROGRAMS[path.stem.partition("-")[0]]
    plan = sp.load(path)
    step = sp.jit(fn, plan=plan)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*was traced by JAX")
        assert_same(step(rows), on_one_device(fn, rows))
    assert step.plan(rows).in_shardings == plan.in_shardings
    assert step.verify(rows).ok
