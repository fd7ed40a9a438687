"""Each rewrite, over bodies drawn from every primitive, gives one device's values or a refusal."""

import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.rewrite import Rewrites
from shardplan.rewrite.lanes import widest_lanes
from shardplan.rewrite.parts import Split, chunk_candidates
from shardplan.rewrite.passes import PassManager
from shardplan.rewrite.pipeline import Pipeline
from shardplan.rules import TRAITS
from tests.helpers import normal
from tests.rules.cases import CASES
from tests.rules.test_coverage import installed_primitives
from tests.support.parts import Traced
from tests.support.rewriting import rewritten_by

NAMES = sorted(CASES.keys() & installed_primitives())
MAY_HANG = [name for name in NAMES if TRAITS[name].may_hang]
ENDING = [name for name in NAMES if name not in MAY_HANG]
GROUPS = [ENDING[start::12] for start in range(12)] + [MAY_HANG]
W, X = normal(2, 4, 4, scale=0.6), normal(2, 8, 4, seed=1)


def applying(name, rng):
    """A function of a row that calls the primitive on one of two sets of operands."""
    fn, first = CASES[name][rng.integers(len(CASES[name]))](rng)
    second = [np.flip(x, 0) if x.ndim else x for x in first]

    def apply(row):
        results = fn(*(jnp.where(row[0] > 0, a, b) for a, b in zip(first, second)))
        return row + 0.1 * sum(map(digest, jax.tree.leaves(results)))

    return apply


def digest(x):
    """A small number that changes with any element of ``x``, and with its place."""
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    x = x % 7 if jnp.issubdtype(x.dtype, jnp.integer) else x
    finite = jnp.nan_to_num(jnp.abs(x).astype(jnp.float32), nan=2, posinf=3)
    return jnp.mean(jnp.tanh(finite).ravel() * np.linspace(0.5, 1.5, x.size, dtype="f4"))


@functools.cache
def can_map(apply):
    try:
        jaxpr = jax.make_jaxpr(jax.vmap(apply))(X[0])
    except NotImplementedError:
        return False
    return "ragged_dot_general" not in str(jaxpr)  # JAX maps it, and then cannot lower it


def program(on_rows, on_weights):
    """It has a map for lanes, layers for a pipeline, and a wide product for chunks."""

    def layer(h, w):
        wide = jnp.tile(w + 0.1 * on_weights(w[0]), 16)
        scores = h @ wide
        return jnp.tanh(scores * jnp.tile(jax.vmap(on_rows)(h), 16)) @ wide.T / 16, None

    def fn(w, x):
        h = lax.map(lambda x: lax.scan(layer, x, w)[0], x)
        return h, h.max(1)

    return fn


def in_lanes(jaxpr):
    return Rewrites(lanes=tuple(widest_lanes(jaxpr, 2).items()))


def in_microbatches(jaxpr):
    return Rewrites(microbatches=Split("microbatch", 2, 0, ((1, 1),)))


def in_chunks(jaxpr):
    return Rewrites(chunks=tuple(each.split(2) for each in chunk_candidates(jaxpr)[:1]))


def in_stages(jaxpr):
    return Rewrites(pipeline=Pipeline("x", 2, 2, 1))


REWRITES = in_lanes, in_microbatches, in_chunks, in_stages


def side_by_side(functions):
    return lambda row: sum((fn(row) for fn in functions), row) / (1 + len(functions))


@functools.lru_cache(64)
def traced_with(functions):
    mapped, others = (side_by_side([f for f in functions if can_map(f) == k]) for k in (1, 0))
    return Traced(program(mapped, others), W, X)


@functools.lru_cache(4)
def rewritten(functions, choose):
    """None if the rewrite is refused."""
    jaxpr = traced_with(functions).jaxpr
    try:
        chosen = choose(jaxpr)
        return None if chosen == Rewrites() else PassManager(jaxpr).apply(chosen)
    except sp.ShardplanError:
        return None


def refused(functions, choose):
    """The functions that cause a refusal. Nothing is compiled to find them."""
    if rewritten(functions, choose) is not None:
        return ()
    if len(functions) == 1:
        return functions
    return refused(functions[::2], choose) + refused(functions[1::2], choose)


@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0])
def test_every_primitive_under_every_rewrite(group):
    rng = np.random.default_rng(list(group[0].encode()))
    # Under jit each is traced once, however many programs it is in.
    functions = tuple(jax.jit(applying(name, rng)) for name in group)
    refusals = 0
    for choose in REWRITES:
        if choose is not in_stages or group is not MAY_HANG:
            causes = refused(functions, choose)
            refusals += len(causes)
            allowed = tuple(each for each in functions if each not in causes)
            traced_with(allowed).check(rewritten(allowed, choose), tolerance=1e-4)
    assert refusals <= 6


def under_cond(inner):
    return lambda row: lax.cond(row[1] > 0, inner, jnp.sin, row)


def in_while_loop(inner):
    def apply(row):
        def trip(carry):
            return carry[0] + 1, inner(carry[1])

        start = jnp.int32(row[1] > 0), lax.stop_gradient(row)
        return row + lax.while_loop(lambda carry: carry[0] < 2, trip, start)[1]

    return apply


def with_normalised_gradient(inner):
    @jax.custom_vjp
    def mark(row):
        return row

    mark.defvjp(lambda row: (row, None), lambda _, g: (g / (0.1 + jnp.abs(g).max()),))
    return lambda row: inner(mark(row))


def with_own_tangent(inner):
    outer = jax.custom_jvp(lambda row: inner(row))
    outer.defjvp(lambda x, t: (outer(*x), 2 * t[0] * jnp.cos(x[0])))
    return outer


def with_own_batching(inner):
    scale = jax.custom_batching.custom_vmap(lambda row: jnp.abs(row).max())
    scale.def_vmap(lambda size, _, rows: (jnp.full(size, jnp.abs(rows).max()), True))
    return lambda row: inner(row) / (1 + scale(lax.stop_gradient(row)))


def through_a_ref(inner):
    def apply(row):
        ref = jax.new_ref(jnp.zeros_like(row))
        ref[...] += inner(row)
        ref[1] = ref[2]
        return ref[...]

    return apply


def without_the_ref(inner):
    """It stands in on one device, where JAX 0.10 loses a gradient through a Ref in a scan."""
    return lambda row: inner(row)[jnp.array([0, 2, 2, 3])]


def with_noise(kind):
    def wrap(inner):
        def apply(row):
            key = jax.random.fold_in(jax.random.key(3, impl=kind), jnp.int32(row[2] > 0))
            return inner(row) + jax.random.uniform(jax.random.split(key)[1], row.shape)

        return apply

    return wrap


def with_weak_count(inner):
    def apply(row):
        count = lax.fori_loop(0, 2, lambda _, n: n + 0.5, 0.0)
        return inner(row) + (count * jnp.sign(row).astype(jnp.bfloat16)).astype(row.dtype)

    return apply


def in_narrow(dtype):
    return lambda inner: lambda row: inner(row) * (jnp.sign(row).astype(dtype) * 0.75).astype("f4")


def with_local_x64(inner):
    def apply(row):
        with jax.enable_x64(True):
            large = (jnp.int64(2**40) + (row > 0).astype(jnp.int64)).sum() >> 38
            large = large.astype(jnp.float32)
        return inner(row) * large / 16

    return apply


FEATURES = [
    *(under_cond, in_while_loop, with_normalised_gradient, with_own_tangent, with_own_batching),
    *(through_a_ref, with_weak_count, with_local_x64),
    *map(with_noise, ("threefry2x32", "rbg", "unsafe_rbg")),
    *map(in_narrow, (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn)),
]


def drawn_program(seed, stand_ins):
    rng = np.random.default_rng(seed)
    inner = next(filter(can_map, (applying(name, rng) for name in rng.permutation(NAMES))))
    features = [stand_ins.get(feature, feature) for feature in FEATURES]
    # With both a Ref and a custom rule, an outer gradient is JAX's own, and so no better.
    has_ref = FEATURES[seed] is through_a_ref
    others = [under_cond] if has_ref else [each for each in FEATURES if each is not through_a_ref]
    on_rows = others[rng.integers(len(others))](jnp.sin)
    return program(on_rows, features[seed](jax.jit(inner)))


def with_gradient(fn):
    def loss(w, x):
        return sum(jnp.sin(each).sum() for each in fn(w, x))

    return jax.jit(lambda w, x: (fn(w, x), jax.grad(loss, (0, 1))(w, x)))


@pytest.mark.parametrize("seed", range(len(FEATURES)))
def test_planned_rewrites_and_their_derivatives(seed):
    fn, tied = drawn_program(seed, {}), np.concatenate([X[:, :5], X[:, :3]], 1)
    expected = with_gradient(drawn_program(seed, {through_a_ref: without_the_ref}))(W, tied)
    differentiated, applied = REWRITES[seed % 4], 0
    for choose in REWRITES:
        step = sp.jit(fn, mesh={"x": 2}, in_shardings=(P(), P("x")))
        with rewritten_by(lambda jaxpr, choose=choose: replace(choose(jaxpr), expands=True)):
            try:
                found = (with_gradient if choose is differentiated else jax.jit)(step)(W, tied)
            except sp.ShardplanError as error:
                assert re.search(r"test_safety_properties.py:\d|cannot be cut", str(error))
                continue
        applied += 1
        for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
            assert jax.typeof(a).weak_type == jax.typeof(b).weak_type
            np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-4, strict=True)
    assert applied >= 2
