"""Programs that a rewrite could change. Each gives what plain ``jax.jit`` gives, or is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import batching, mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan import compat
from shardplan.jaxprs.walk import all_eqns
from shardplan.rewrite import Rewrites
from shardplan.rewrite.lanes import independent_scans
from shardplan.rewrite.parts import Split, in_parts
from shardplan.rewrite.pipeline import Pipeline, pipelined
from tests.helpers import assert_close, make_mesh, normal, shaped
from tests.support.parts import Traced
from tests.support.pipelines import training
from tests.support.rewriting import rewritten_by

W, X = normal(4, 8, 8, scale=0.4), normal(8, 8, seed=1)
ROWS = {"mesh": {"x": 4}, "in_shardings": P("x")}
SEARCHED = {"mesh": {"s": 2}, "search": True, "hardware": "tpu-v5e"}


def same(fn, *args, tolerance=1e-4, **options):
    step = sp.jit(fn, **options)
    found, expected = step(*args), jax.jit(fn)(*args)
    assert_close(found, expected, tolerance)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert jax.typeof(a).weak_type == jax.typeof(b).weak_type
    return step.plan(*args)


def layers(layer):
    return lambda w, x, *rest: lax.scan(lambda h, w: (layer(h, w, *rest), None), x, w)[0]


# Lanes


@pytest.mark.parametrize("guarded", [jnp.linalg.pinv, lambda a: jnp.linalg.eigh(a)[1]])
def test_a_guard_around_an_iteration_keeps_its_scan_out_of_lanes(guarded):
    def invert(stack, branch=guarded):
        return lax.map(lambda a: lax.cond(jnp.isfinite(a).all(), branch, jnp.negative, a), stack)

    assert not independent_scans(jax.make_jaxpr(invert)(W))
    assert independent_scans(jax.make_jaxpr(lambda stack: invert(stack, jnp.linalg.inv))(W))
    assert independent_scans(jax.make_jaxpr(lambda stack: lax.map(guarded, stack))(W))


def test_lanes_keep_a_local_64_bits():
    def count(x):
        with jax.enable_x64(True):
            add = lambda total, row: (total + row.astype(jnp.int64).sum(), None)  # noqa: E731
            return lax.scan(add, jnp.int64(0), x)[0].astype(jnp.float32)

    assert same(count, jnp.full((8, 8), 2**30, jnp.int32), **ROWS).cost.wire_bytes < 64


def test_lanes_keep_weak_types():
    same(lambda x: lax.scan(lambda n, row: (n + 1.0, (row * 2, 3.0)), 0.0, x), X, **ROWS)


def test_a_narrow_position_is_not_clamped_in_its_own_type():
    def write(at):
        return lax.dynamic_update_slice(jnp.zeros(300), X[0], (at,), allow_negative_indices=False)

    same(lambda starts: lax.map(write, starts), jnp.arange(10, 90, 10, dtype=jnp.int8), **ROWS)


def test_a_narrow_total_stalls_where_it_does_on_one_device():
    def total(x):
        return lax.scan(lambda t, row: (t + row, None), jnp.zeros(2, jnp.bfloat16), x)[0]

    step, ones = sp.jit(total, **ROWS), jnp.ones((400, 2), jnp.bfloat16)
    assert step(ones).tolist() == jax.jit(total)(ones).tolist() == [256, 256]


def test_a_primitive_with_no_rule_is_never_mapped():
    doubled = compat.Primitive("doubled_by_a_later_jax")
    doubled.def_abstract_eval(lambda aval: aval)
    mlir.register_lowering(doubled, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))
    batching.fancy_primitive_batchers[doubled] = lambda _, xs, dims: (3 * xs[0], dims[0])
    same(lambda x: lax.map(doubled.bind, x), X, **ROWS)
    with pytest.raises(sp.ShardplanError, match=r"doubled_by_a_later_jax at test_safety.py:\d+"):
        sp.jit(layers(lambda h, w: h @ doubled.bind(w)), pipeline="s", **SEARCHED).plan(W, X)


def test_lanes_stay_under_an_outer_gradient_where_that_is_safe():
    step = sp.jit(lambda x: lax.map(lambda row: jax.nn.relu(jnp.sort(row)), x), **ROWS)
    traced = jax.make_jaxpr(jax.grad(lambda x: step(x).sum()))(X)
    lengths = {e.params["length"] for e in all_eqns(traced) if e.primitive.name == "scan"}
    assert lengths == {2}


def test_a_cond_of_host_arrays_stays_out_of_lanes():
    def magnitude(row):
        on_host = [lambda r, k=k: jax.device_put(k * r, jax.memory.Space.Host) for k in (1, -1)]
        return jax.device_put(lax.cond(row[0] > 0, *on_host, row), jax.memory.Space.Device)

    same(lambda x: lax.map(magnitude, x), X, **ROWS)


def with_users_rule(row):
    sine = jax.custom_jvp(lax.sin)
    sine.defjvp(lambda x, t: (lax.sin(*x), t[0] * scaled_by_its_batch(*x)))
    return sine(row)


@pytest.mark.parametrize(
    "trip",
    [
        with_users_rule,
        lambda r: lax.custom_root(
            lambda y: y - r, r, lambda _, y: y, lambda _, y: y * scaled_by_its_batch(r)
        ),
        lambda r: lax.custom_linear_solve(
            jnp.negative, r, lambda _, b: -b, lambda _, b: -b * scaled_by_its_batch(r)
        ),
    ],
)
def test_code_that_only_a_derivative_runs_is_not_mapped(trip):
    def total(x):
        return lax.map(trip, x).sum()

    assert_close(jax.grad(sp.jit(total, **ROWS))(X), jax.grad(total)(X))


# Parts


def test_narrow_terms_that_cancel_do_not_overflow():
    def step(w, x, sign):
        def loss(w):
            h = lax.scan(lambda h, w: (h @ w[0] + w[1], None), x, w)[0]
            return (h * sign[:, None]).astype(jnp.float32).sum() * 1024

        return jax.grad(loss)(w)

    w = jnp.stack([jnp.eye(4, dtype=jnp.float16)] * 2), jnp.zeros((2, 4), jnp.float16)
    x, sign = jnp.ones((256, 4), jnp.float16), jnp.tile(jnp.array([1, -1], jnp.float16), 128)
    traced = Traced(step, w, x, sign)
    traced.check_batch(2)
    traced.check(pipelined(traced.jaxpr, Pipeline("s", 2, 2, 1)))


@pytest.mark.parametrize(
    "trip",
    [
        lambda t, s, zero: 2 * t + s,
        lambda t, s, zero: t + t + s,
        lambda t, s, zero: jnp.cumsum(t) + s,
        lambda t, s, zero: t.sum() + s,
        lambda t, s, zero: lax.cond(zero == 0, lambda t: t + t, lambda t: t, t) + s,
        lambda t, s, zero: t + s / zero,
    ],
)
def test_terms_are_never_enlarged(trip):
    def total(w, x, zero):
        return lax.scan(lambda t, w: (trip(t, (x @ w).sum(0), zero), None), jnp.zeros(8), w)[0]

    jaxpr = jax.make_jaxpr(total)(W, X, 0.0)
    with pytest.raises(sp.ShardplanError, match="cannot be cut"):
        in_parts(jaxpr, Split("microbatch", 2, 0, ((1, 0),)))


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float64])
def test_terms_are_not_rounded_to_float32(dtype):
    """Each part's term would lose the 1 that is all of the sum."""

    def total(w, x):
        def trip(t, w):
            return t + (x @ w).sum(dtype=dtype).astype(jnp.float32), None

        return lax.scan(trip, jnp.float32(0), w)[0]

    with jax.enable_x64(True):
        w, x = jnp.ones((2, 1, 1), dtype), jnp.array([[2**30 + 1], [-(2**30)]], dtype)
        with pytest.raises(sp.ShardplanError, match="cannot be cut"):
            in_parts(jax.make_jaxpr(total)(w, x), Split("microbatch", 2, 0, ((1, 0),)))


def test_a_running_maximum_may_start_weakly_typed():
    def largest(w, x):
        return lax.scan(lambda top, w: (jnp.maximum(top, (x @ w).max()), None), -jnp.inf, w)[0]

    traced = Traced(largest, W, X)
    traced.check(in_parts(traced.jaxpr, Split("microbatch", 2, 0, ((1, 0),))))


def test_terms_may_shrink():
    def total(w, x):
        return lax.scan(lambda t, w: (0.9 * t + (x @ w).mean(0), None), jnp.ones(8), w)[0]

    traced = Traced(total, W, X)
    traced.check(in_parts(traced.jaxpr, Split("microbatch", 2, 0, ((1, 0),))))


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint])
@pytest.mark.parametrize(
    "prepare", [lambda w: jnp.sqrt(jnp.abs(w)), lambda w: 3 * w / jnp.linalg.norm(w, axis=0)]
)
def test_gradients_are_scaled_after_their_terms_are_added(prepare, wrap):
    """The slope of the root is infinite at zero, and terms of both signs would give a NaN."""
    w = np.where(np.abs(W) < 0.1, 0, W)
    traced = Traced(training(wrap(lambda h, w: jnp.tanh(h @ prepare(w)))), w, X)
    traced.check_batch(tolerance=1e-4)
    traced.check(pipelined(traced.jaxpr, Pipeline("s", 2, 2, 1)), tolerance=1e-4)


@jax.custom_vjp
def clip_gradient(w):
    return w


clip_gradient.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.5, 0.5),))


@pytest.mark.parametrize("rewrite", [{"microbatches": 2}, {"pipeline": "s"}])
def test_an_outer_gradient_is_that_of_the_written_function(rewrite):
    def loss(w, x, scale):
        h = layers(lambda h, w: jnp.tanh(h @ clip_gradient(w) * scale))(w, x)
        return (h**2).sum() + h.max(0).sum()

    def planned(w, x, scale):
        return sp.jit(lambda w, x: loss(w, x, scale), **SEARCHED, **rewrite)(w, x)

    args = W, np.concatenate([X[:5], X[:3]]), 1.5
    expected = jax.grad(loss, (0, 1, 2))(*args)
    assert_close(jax.grad(jax.jit(planned), (0, 1, 2))(*args), expected)


def test_two_towers_whose_result_has_the_shape_of_the_batch():
    def towers(first, second, a, b):
        return jnp.tanh(a @ first) * jnp.tanh(b @ second)

    args = W[0], W[1], normal(16, 8), normal(16, 8, seed=1)
    (rewrite,) = same(towers, *args, **SEARCHED, microbatches=2).rewrites
    assert rewrite.what == "runs {a,b} in 2 parts"


# Pipelines


def scaled_by_its_batch(w):
    scaled = jax.custom_batching.custom_vmap(lambda w: w / jnp.abs(w).max())
    scaled.def_vmap(lambda size, mapped, w: (w / jnp.abs(w).max(), True))
    return scaled(w)


def with_split_key(w):
    key = jax.random.fold_in(jax.random.key(1, impl="unsafe_rbg"), jnp.int32(w[0, 0] > 0))
    return w * (jax.random.key_data(jax.random.split(key))[0, 0] % 2)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (scaled_by_its_batch, "not known to give the same results"),
        (with_split_key, "rbg key"),
        (jnp.linalg.pinv, "might never end"),
    ],
)
def test_a_pipeline_that_could_change_the_function_is_refused_with_its_line(prepare, cause):
    fn = layers(lambda h, w: jnp.tanh(h @ prepare(w)))
    with pytest.raises(sp.ShardplanError, match=rf"at test_safety.py:\d+ .*{cause}"):
        sp.jit(fn, pipeline="s", **SEARCHED).plan(W, X)


def test_a_pipeline_that_merged_weights_forbid_says_where_to_merge_them():
    fn = training(lambda h, w: jnp.tanh(h @ (w[:, :2] @ w[:2])))
    with pytest.raises(sp.ShardplanError, match="weights from other weights, do that before"):
        pipelined(jax.make_jaxpr(fn)(W, X), Pipeline("s", 2, 2, 1))


def test_the_cpu_runs_the_float32_gradient_of_a_bfloat16_pipeline():
    fn = training(lambda h, w: jnp.tanh(h @ w))
    args = W[:2].astype(jnp.bfloat16), normal(8, 3, 8).astype(jnp.bfloat16)
    with rewritten_by(lambda _: Rewrites(pipeline=Pipeline("s", 2, 2, 1))):
        same(fn, *args, tolerance=2e-2, mesh={"s": 2})


def test_pipelined_layers_share_one_dropout_key():
    fn = layers(lambda h, w, key: jnp.tanh(h @ w) * jax.random.bernoulli(key, 0.8, h.shape))
    traced = Traced(fn, W, X, jax.random.key(0))
    traced.check(pipelined(traced.jaxpr, Pipeline("s", 2, 2, 1)))


def test_a_pipeline_runs_on_explicit_axes():
    def layer(h, w):
        return jax.reshard(jnp.tanh(h @ w), P("d"))

    mesh = make_mesh(AxisType.Explicit, s=2, d=2)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("d"))
        plan = same(training(layer), W, x, **SEARCHED | {"mesh": mesh}, pipeline="s")
    assert "pipeline" in {rewrite.kind for rewrite in plan.rewrites}


def test_layers_that_stack_values_on_the_host_get_no_pipeline():
    def fn(w, x):
        def layer(h, w):
            return jnp.tanh(h @ w), jax.device_put(h, jax.memory.Space.Host)

        return lax.scan(layer, x, w)

    args = shaped(8, 512, 512), shaped(64, 512)
    assert not sp.jit(fn, pipeline=True, **SEARCHED).plan(*args).rewrites
    with pytest.raises(sp.ShardplanError, match="on the device"):
        sp.jit(fn, pipeline="s", **SEARCHED).plan(*args)
