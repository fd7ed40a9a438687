"""The helpers that all passes share: walking, inlining, outlining, pruning, the backward mark."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import shardplan as sp
from shardplan import compat
from shardplan.jaxprs import backward
from shardplan.jaxprs.inline import Inliner, inlined, is_plain_call
from shardplan.jaxprs.rebuild import liveness, map_eqns
from shardplan.jaxprs.walk import all_eqns, counted_eqns, equations
from shardplan.rewrite.parts.flat import assemble

X = np.linspace(0, 1, 8, dtype=np.float32)


@jax.jit
def layer(x):
    return jnp.sin(x) * X


@jax.jit
def block(x):
    return layer(layer(x)) + 1


def scanned(x):
    return lax.scan(lambda x, _: (block(x), None), x, length=3)[0]


def names(eqns):
    return [eqn.primitive.name for eqn in eqns]


def test_a_shared_body_is_walked_once_or_once_a_call():
    jaxpr = jax.make_jaxpr(scanned)(X)
    assert names(equations(jaxpr)).count("sin") == 1
    assert names(all_eqns(jaxpr)).count("sin") == 2
    assert sum(n for eqn, n in counted_eqns(jaxpr) if eqn.primitive.name == "sin") == 6


def test_only_what_changes_is_copied():
    jaxpr = jax.make_jaxpr(scanned)(X)
    assert map_eqns(jaxpr, lambda eqn: eqn) is jaxpr
    cosines = map_eqns(
        jaxpr, lambda eqn: eqn.replace(primitive=lax.cos_p) if eqn.primitive is lax.sin_p else eqn
    )
    assert names(equations(cosines)).count("cos") == 1
    assert "sin" not in names(equations(cosines))


def test_inlining_and_outlining_keep_the_values():
    jaxpr = jax.make_jaxpr(block)(X)
    flat = inlined(jaxpr, checkpoints=False)
    assert names(flat.eqns).count("sin") == 2
    inliner = Inliner(is_plain_call)
    results = inliner.add(jaxpr, jaxpr.invars)
    nested = assemble(jaxpr.invars, results, inliner.placed, jaxpr)
    assert [eqn.params["name"] for eqn in nested.eqns] == ["block"]
    for made in flat, nested:
        np.testing.assert_allclose(compat.evaluate(made, X)[0], block(X), rtol=1e-6)


def test_what_an_effect_reads_is_live():
    def fn(x):
        lax.cos(x)
        jax.debug.callback(print, lax.exp(x))
        return lax.sin(x)

    jaxpr = jax.make_jaxpr(fn)(X)
    assert liveness(jaxpr.eqns, jaxpr.outvars, compat.has_side_effects) == [False, True, True, True]


def test_a_loop_that_differentiates_is_no_backward_pass_but_holds_one():
    grad = jax.grad(lambda x: scanned(x).sum())
    scans = [eqn for eqn in jax.make_jaxpr(grad)(X).eqns if eqn.primitive.name == "scan"]
    assert list(map(backward.is_backward, scans)) == [False, True]
    assert not any(map(backward.holds_backward_pass, scans))
    loop = jax.make_jaxpr(lambda xs: lax.map(grad, xs))(np.stack([X, X])).eqns[-1]
    assert backward.holds_backward_pass(loop) and not backward.is_backward(loop)


@pytest.mark.parametrize("mark", [False, True])
def test_a_search_stops_if_jax_marks_no_equation_or_every_one(monkeypatch, mark):
    monkeypatch.setattr(compat, "is_transposed", lambda eqn: mark)
    backward.check_mark.cache_clear()
    step = sp.jit(jax.grad(lambda x: block(x).sum()), mesh={"x": 2}, search=True)
    with pytest.raises(sp.ShardplanError, match="does not mark the backward pass"):
        step.plan(X)
