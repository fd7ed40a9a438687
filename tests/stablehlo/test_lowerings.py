"""An operation with no rule is planned as what it lowers to: a function, or a StableHLO module."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan import compat
from shardplan.graph.normalize import normalize
from shardplan.jaxprs.walk import all_eqns
from shardplan.rules import custom
from shardplan.rules.registry import names as listed
from tests.emit.checks import checked
from tests.graph.planned import MESH, run
from tests.helpers import assert_close, make_mesh, normal, shaped
from tests.rules.test_soundness import draws_of
from tests.support.forced import QUICK_COMPILE

X, W = normal(8, 16), normal(16, 8, seed=1)


def exported(fn, *args, **options):
    return jax.export.export(jax.jit(fn), **options)(*args).call


def names(jaxpr):
    return {eqn.primitive.name for eqn in all_eqns(jaxpr)}


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_a_sparse_product_keeps_its_columns(kind):
    matrix = kind.fromdense(normal(8, 8) * (normal(8, 8, seed=2) > 0))
    assert checked(lambda x: matrix @ x, X, mesh=MESH, ins=P(None, ("x", "y"))) == []


@pytest.mark.parametrize("sampler", [jax.random.gamma, jax.random.poisson])
def test_samplers_give_the_same_bits_and_share_only_a_flag(sampler):
    step = sp.jit(sampler, mesh={"x": 8}, in_shardings=(None, P("x")))
    key, rates = jax.random.key(3), 8 * X**2
    assert {(c.kind, c.wire_bytes) for c in step.plan(key, rates).collectives} == {
        ("all-reduce", 1.75)
    }
    np.testing.assert_array_equal(step(key, rates), jax.jit(sampler)(key, rates))


def test_equinox_still_reduces_across_an_outer_vmap():
    step = sp.jit(lambda x: eqxi.unvmap_any(x > 0), mesh=MESH, in_shardings=P("x"))
    assert [c.wire_bytes for c in step.plan(X).collectives] == [1.5]
    assert jax.vmap(step)(np.stack([X, -abs(X)])).tolist() == [True, True]


def test_a_primitive_keeps_its_own_derivative():
    rounds = Primitive("straight_through")
    rounds.def_abstract_eval(lambda x: x)
    mlir.register_lowering(rounds, mlir.lower_fun(jnp.round, multiple_results=False))
    ad.defjvp(rounds, lambda tangent, x: tangent)
    step = sp.jit(lambda x: rounds.bind(x), mesh=MESH, in_shardings=P("x"))
    assert step.plan(X).collectives == ()
    np.testing.assert_array_equal(jax.grad(lambda x: step(x).sum())(X), np.ones_like(X))


def test_a_lowering_that_is_written_by_hand():
    def lowering(ctx, x):
        return [stablehlo.multiply(x, stablehlo.sine(x))]

    wave = Primitive("wave")
    wave.def_abstract_eval(lambda x: x)
    mlir.register_lowering(wave, lowering)
    assert checked(lambda x: wave.bind(x), X, mesh=MESH, ins=P("x", "y")) == []


def test_a_primitive_that_cannot_be_read_is_flagged():
    foreign = Primitive("foreign")
    foreign.def_abstract_eval(lambda x: x)
    mlir.register_lowering(foreign, jax.ffi.ffi_lowering("someone_elses_kernel"))
    plan = sp.jit(lambda x: foreign.bind(x), mesh=MESH, in_shardings=P("x")).plan(X)
    assert plan.unknown_primitives == ("foreign",)


def test_expansions_can_be_switched_off():
    jaxpr = jax.make_jaxpr(exported(jnp.sin, X))(X)
    assert "call_exported" in names(normalize(jaxpr, MESH, expansions=False))
    assert "call_exported" not in names(normalize(jaxpr, MESH))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x[:0] @ x.T, 2 * x),
        lambda x: x.at[np.zeros(0, int)].add(x[:0]),
        lambda x: lax.dynamic_update_slice(x, x[:0], (1, 0)),
        lambda x: (lax.top_k(x, 0), x[np.zeros(0, int)]),
    ],
)
def test_an_empty_array_gathers_nothing(fn):
    assert checked(fn, X, mesh=MESH, ins=P("x", "y")) == []


@pytest.mark.parametrize(
    "name",
    sorted(
        listed("""
    argmax bitcast_convert_type clamp concatenate conv_general_dilated cumsum dot_general
    dynamic_slice dynamic_update_slice eigh erf fft gather iota lt_to pad random_bits reduce_max
    reduce_window_max rev round scatter scatter-add scatter-mul select_and_scatter_add slice sort
    top_k transpose
    """)
    ),
)
def test_a_module_that_is_read_back_gives_the_same_bits(name):
    fn, args = draws_of(name)[0]
    call = exported(fn, *args)
    read = normalize(jax.make_jaxpr(call)(*args), {}, inline_all=True)
    assert "call_exported" not in names(read)

    def evaluate(jaxpr, *args):
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*compat.consts_of(jaxpr), *args]))
        value = lambda atom: atom.val if isinstance(atom, compat.Literal) else env[atom]  # noqa: E731
        for eqn in jaxpr.eqns:
            operands = [*map(value, eqn.invars)]
            if eqn.primitive.name == "shardplan_inlined":
                env.update(zip(eqn.outvars, evaluate(eqn.params["jaxpr"], *operands)))
            else:
                env.update(zip(eqn.outvars, compat.bind(eqn.primitive, operands, eqn.params)))
        return [*map(value, jaxpr.outvars)]

    both = jax.jit(
        lambda *a: (evaluate(read, *a), jax.tree.leaves(call(*a))), compiler_options=QUICK_COMPILE
    )
    for actual, expected in zip(*both(*args), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def network(x, w):
    return jax.nn.softmax(jnp.tanh(x @ w) @ w.T)


def test_an_exported_model_is_planned_as_its_source_is():
    (batch,) = jax.export.symbolic_shape("batch")
    call, pins = exported(network, shaped(batch, 16), W), (P("x"), P(None, "y"))
    sent = checked(call, X, W, mesh=MESH, ins=pins, outs=P("x"))
    assert sent == checked(network, X, W, mesh=MESH, ins=pins, outs=P("x")) != []
    flops = [sp.jit(f, mesh=MESH, in_shardings=pins).plan(X, W).cost.flops for f in (call, network)]
    assert flops[0] == flops[1]


@pytest.mark.parametrize("name", ["sparse", "beta", "exported"])
def test_the_search_plans_through_a_lowering_too(name):
    matrix = sparse.BCOO.fromdense(normal(8, 8) * (normal(8, 8, seed=2) > 0))
    fn, pin, most = {
        "sparse": (lambda x: matrix @ x, P(None, "x"), 0),
        "beta": (lambda x: jax.random.beta(jax.random.key(3), 1 + x**2, 2.0), P("x"), 64),
        "exported": (exported(lambda x: network(x, W), X), P("x"), 0),
    }[name]
    slow = sp.Hardware(1e12, "1GiB", 1e12, 1e6, 0.0)
    sent = checked(fn, X, mesh={"x": 8}, ins=pin, outs=pin, search=True, hardware=slow)
    assert sum(size for _, size in sent) <= most


def test_loops_branches_keys_and_kept_operations_in_an_export():
    def fn(key, x):
        x = lax.fori_loop(0, 3, lambda i, x: lax.switch(i, [jnp.sin, jnp.cos], x), x)
        x = jnp.sort(x * jax.random.bernoulli(key, 0.8, x.shape)).reshape(8, 4, 4)
        return jnp.linalg.cholesky(x @ x.mT + jnp.eye(4))

    key = jax.random.key(0)
    assert checked(exported(fn, key, X), key, X, mesh=MESH, ins=(None, P("x"))) == []


def test_the_gradient_of_an_export():
    call = jax.export.export(jax.jit(network))(X, W).call
    gradient = jax.grad(lambda w, x: call(x, w)[:, 0].sum())
    pins = {"mesh": MESH, "ins": (P(), P("x")), "outs": P()}
    source = jax.grad(lambda w, x: network(x, w)[:, 0].sum())
    assert checked(gradient, W, X, **pins) == checked(source, W, X, **pins)


def test_an_export_for_several_devices_keeps_its_shardings():
    rows = NamedSharding(make_mesh(**MESH), P("x"))
    call = jax.export.export(jax.jit(jnp.sin, in_shardings=rows, out_shardings=rows))(X).call
    assert run(call, X, expected=np.sin(X)).out_shardings.spec == P("x")


def test_a_users_rule_for_an_export_is_left_to_xla(monkeypatch):
    monkeypatch.setattr(custom, "_USER_RULES", {})
    sp.register_rule("call_exported", "(i, k), (k, j) -> (i, j) reduction={k}")
    call = exported(jnp.matmul, X, W)
    assert checked(call, X, W, mesh=MESH, ins=(P("x", "y"), P("y"))) == [("all-reduce", 64)]


def test_a_kept_operation_can_be_mapped():
    sorts = Primitive("sorts")
    sorts.def_abstract_eval(lambda x: x)
    mlir.register_lowering(sorts, lambda ctx, x: mlir.lower_fun(jnp.sort, False)(ctx, x))
    step = sp.jit(lambda x: sorts.bind(x), mesh=MESH, in_shardings=P("x"))
    assert_close(jax.vmap(step)(np.stack([X, -X])), np.sort(np.stack([X, -X])))
