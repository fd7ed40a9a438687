"""``ignore=``, and the finding that says when to use it."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal, on_one_device, shaped
from tests.report.programs import line
from tests.support import workloads

HARDWARE = sp.Hardware(1e12, 2**34, 1e11, 1e9, 1e-6)
ARGS = normal(64, 64, scale=0.1), normal(1024, 64, seed=1)
BOTH = ("constraints", "metadata")


def searched(fn, **options):
    return sp.jit(fn, **{"mesh": {"x": 8}, "search": True, "hardware": HARDWARE} | options)


def bare(w, x, poorly=lambda h: h):
    return jnp.tanh(poorly(jnp.tanh(x @ w)) @ w)


def constrained(w, x):
    hidden = lax.with_sharding_constraint(jnp.tanh(x @ w), P("x"))
    hidden = lax.with_sharding_constraint(hidden @ w, P(None, "x"))  # line: poor
    return lax.with_sharding_constraint(jnp.tanh(hidden @ w), P("x"))


def boxed(w, x):
    return bare(w.value, x)


def annotations(plan):
    return [finding for finding in plan.findings if finding.kind == "annotations"]


def columns():
    return NamedSharding(make_mesh(x=8), P(None, "x"))


@pytest.mark.parametrize(
    "poorly",
    [
        lambda h: lax.with_sharding_constraint(h, P(None, "x")),
        lambda h: jax.device_put(h, columns()),
        lambda h: jax.jit(lambda y: y, out_shardings=columns())(h),
        lambda h: jax.checkpoint(lambda y: lax.with_sharding_constraint(y, P()))(h),
    ],
    ids=["constraint", "device_put", "jit", "nested"],
)
def test_every_kind_of_constraint_can_be_ignored(poorly):
    def fn(w, x):
        return bare(w, x, poorly)

    best = searched(bare).plan(*ARGS).cost.seconds
    assert searched(fn).plan(*ARGS).cost.seconds > 1.1 * best
    assert searched(fn, ignore="metadata").plan(*ARGS).cost.seconds > 1.1 * best
    free = searched(fn, ignore="constraints")
    assert free.plan(*ARGS).cost.seconds == pytest.approx(best)
    assert free.verify(*ARGS).ok
    assert_close(free(*ARGS), on_one_device(bare, *ARGS))


def test_a_poorly_annotated_workload_is_planned_as_well_as_the_bare_one():
    work = workloads.load("llama_8b", "small")
    options = {"mesh": work.mesh, "donate_argnums": work.donate_argnums}
    best = searched(work.fn, **options).plan(*work.args).cost.seconds
    poor = work.experts[0].fn
    assert searched(poor, **options).plan(*work.args).cost.seconds > 1.05 * best
    assert searched(poor, ignore=BOTH, **options).plan(*work.args).cost.seconds <= 1.005 * best


def test_pins_and_shard_maps_still_hold():
    def fn(w, x):
        return jax.shard_map(jnp.tanh, in_specs=P(None, "x"), out_specs=P(None, "x"))(x @ w)

    step = searched(fn, ignore=BOTH, in_shardings=(P("x"), None))
    assert step.plan(*ARGS).in_shardings[0].spec == P("x")
    assert step.plan(*ARGS).find(primitive="tanh")[0].shape == (1024, 8)
    assert_close(step(*ARGS), jnp.tanh(ARGS[1] @ ARGS[0]))


def test_metadata_that_does_not_fit_the_mesh_can_be_ignored():
    args = nn.Partitioned(ARGS[0], ("elsewhere", None)), ARGS[1]
    with pytest.raises(sp.ShardplanError, match="unknown mesh axis"):
        searched(boxed).plan(*args)
    assert_close(searched(boxed, ignore="metadata")(*args), on_one_device(bare, *ARGS))


def test_a_saved_plan_ignores_the_same_with_no_option(tmp_path):
    def fn(w, x):
        return constrained(w.value, x)

    args = nn.Partitioned(ARGS[0], (None, "x")), ARGS[1]
    plan = searched(fn, ignore=BOTH).plan(*args)
    plan.save(tmp_path / "plan.json")
    again = sp.jit(fn, plan=sp.load(tmp_path / "plan.json"))
    assert again.plan(*args).cost == plan.cost
    assert again.plan(*args).in_shardings[0].value.spec == P()
    assert_close(again(*args), on_one_device(constrained, *ARGS, axes=("x",)))
    obeying = searched(fn).plan(*args)
    assert searched(fn, plan=obeying, ignore=BOTH).plan(*args).cost == obeying.cost


def test_the_report_gives_the_saving_and_the_line():
    plan = searched(constrained).plan(*ARGS)
    free = searched(constrained, ignore="constraints").plan(*ARGS)
    (finding,) = annotations(plan)
    assert finding.seconds_saved == pytest.approx(plan.cost.seconds - free.cost.seconds)
    assert finding.source == line(__file__, "poor")
    assert finding.cause.count("test_ignore.py") == 1
    assert 'ignore=("constraints",)' in plan.report()
    assert not annotations(free)


def test_the_report_names_costly_metadata():
    plan = searched(boxed).plan(nn.Partitioned(ARGS[0], (None, "x")), ARGS[1])
    (finding,) = annotations(plan)
    assert "the metadata of w" in finding.cause
    assert 'ignore=("metadata",)' in finding.remedy


def test_good_annotations_are_not_blamed():
    def fn(w, x):
        return bare(w, x, lambda h: lax.with_sharding_constraint(h, P("x")))

    assert not annotations(searched(fn).plan(*ARGS))


@pytest.mark.parametrize(
    ("pin", "is_pinned"),
    [(P(P.UNCONSTRAINED, P.UNCONSTRAINED), False), (P(P.UNCONSTRAINED, None), True)],
)
def test_a_wholly_open_pin_does_not_print_as_pinned(pin, is_pinned):
    report = searched(jnp.tanh, in_shardings=pin).plan(shaped(1024, 64)).report()
    assert (")*" in report) == is_pinned


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": 8, "ignore": "constraints"},
        {"mesh": {"z": 8}, "ignore": "constraints"},
        {"mesh": {"x": 4, "y": 2}, "search": False},
        {"mesh": 8},
    ],
)
def test_a_gradient_through_constraints_on_a_smaller_mesh(options):
    rows = NamedSharding(make_mesh(x=2, y=2), P("x"))

    def step(w, x):
        def layer(h, w):
            return jnp.tanh(lax.with_sharding_constraint(h @ w, rows)), None

        return w - jax.grad(lambda w: lax.scan(layer, x, w)[0].sum())(w)

    args = normal(4, 8, 8, scale=0.4), normal(8, 8)
    assert_close(searched(step, **options)(*args), jax.jit(step)(*args))
