import jax.numpy as jnp
import pytest

import shardplan as sp
from tests.helpers import shaped


def two_layers(x, w):
    return jnp.tanh(x @ w) @ w.T


def searched(limit):
    step = sp.jit(two_layers, mesh={"x": 4}, search=True, memory_limit=limit, microbatches=1)
    try:
        return step.plan(shaped(256, 256), shaped(256, 256))
    except sp.ShardplanError as error:
        return error.plan


@pytest.mark.parametrize("limit", [1_000, 200_000, 350_000, 450_000])
def test_the_bound_lies_between_the_unlimited_one_and_the_plans_time(limit):
    plan, unlimited = searched(limit), searched(2**30).search.lower_bound
    assert 0.999 * unlimited <= plan.search.lower_bound <= plan.cost.seconds
    assert plan.search.gap == 1 - plan.search.lower_bound / plan.cost.seconds


def test_a_refused_plan_is_bounded_by_the_model_and_not_by_its_own_time():
    plan = searched(1_000)
    assert plan.cost.peak_memory > 1_000
    assert plan._solution.search.bound <= plan.cost.seconds * (1 + 1e-6)
