import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hlo import dump
from tests.helpers import assert_close, normal

# Links so slow that the search replicates all that it has room for.
SLOW_LINKS = sp.Hardware(1e10, "1GiB", 1e12, 1e8, 1e-5)
X = normal(64, 64, scale=0.1)
WEIGHTS = [X] * 4


def chain(x, weights):
    for w in weights:
        x = jnp.tanh(x @ w)
    return x


def searched(limit=6 * X.nbytes):
    options = {"in_shardings": (P("x"), None), "hardware": SLOW_LINKS, "memory_limit": limit}
    return sp.jit(chain, mesh={"x": 8}, search=True, **options)


def hungry_compiler(monkeypatch, factor):
    real = dump.peak_memory
    monkeypatch.setattr(dump, "peak_memory", lambda compiled: int(factor * real(compiled)))


def test_a_plan_that_fits_is_left_alone():
    f = searched("1GiB")
    assert f.plan(X, WEIGHTS) is f.tighten(X, WEIGHTS)


def test_a_plan_that_compiles_over_the_limit_is_searched_again(monkeypatch):
    f = searched()
    f(X, WEIGHTS)
    loose = f.verify(X, WEIGHTS)
    hungry_compiler(monkeypatch, 1.2 * loose.memory_limit / loose.compiled_peak_memory)
    assert not f.verify(X, WEIGHTS).fits
    plan = f.tighten(X, WEIGHTS)
    assert plan.cost.peak_memory < loose.predicted_peak_memory
    assert f.plan(X, WEIGHTS) is plan and f.verify(X, WEIGHTS).fits
    result = f(X, WEIGHTS)
    assert result.sharding == plan.out_shardings
    assert_close(result, chain(X, WEIGHTS))


def test_a_compiler_that_runs_out_of_memory_is_given_a_smaller_plan(monkeypatch):
    f, real, failures = searched("1GiB"), jax.stages.Lowered.compile, ["RESOURCE_EXHAUSTED: hbm"]

    def compile_or_fail(lowered, **options):
        if failures:
            raise jax.errors.JaxRuntimeError(failures.pop())
        return real(lowered, **options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_fail)
    assert f.plan(X, WEIGHTS).cost.peak_memory > f.tighten(X, WEIGHTS).cost.peak_memory


def test_a_program_that_cannot_fit_is_refused_and_keeps_its_plan(monkeypatch):
    f = searched()
    plan = f.plan(X, WEIGHTS)
    hungry_compiler(monkeypatch, 100)
    with pytest.raises(sp.ShardplanError, match=r"does not compile within.*more devices"):
        f.tighten(X, WEIGHTS)
    assert f.plan(X, WEIGHTS) is plan


def test_only_a_search_can_be_tightened():
    with pytest.raises(sp.ShardplanError, match="Pass search=True"):
        sp.jit(chain, mesh={"x": 8}).tighten(X, WEIGHTS)
