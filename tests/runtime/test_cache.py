"""Threads, interrupts and memory."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.cost import problem
from shardplan.runtime import cache, computation, dispatch
from tests.helpers import assert_close, make_mesh, normal, shaped
from tests.support.counting import counting

MESH = {"x": 4, "y": 2}
X = normal(8, 8)


def square(x):
    return x @ x


def test_threads_that_call_at_once_share_one_plan():
    f, start = sp.jit(square, mesh=MESH, in_shardings=P("x")), threading.Barrier(6)

    def call(scale):
        start.wait()
        return jax.block_until_ready(f(scale * X))

    with counting() as count, ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, range(6)))
    assert (count.plans, count.compilations["square"]) == (1, 1)
    assert_close(results, [square(scale * X) for scale in range(6)])


@pytest.mark.parametrize(
    ("module", "stage"), [(jax, "make_jaxpr"), (problem, "build_schedule"), (computation, "emit")]
)
@pytest.mark.parametrize("search", [False, True])
def test_an_interrupt_leaves_the_function_usable(monkeypatch, module, stage, search):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    f, x = sp.jit(square, mesh=MESH, search=search, donate_argnums=0), jnp.array(X)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, stage, interrupt)
        f(x)
    assert gc.isenabled() and jax.sharding.get_abstract_mesh().empty
    with ThreadPoolExecutor(1) as pool:  # which would block on a lock that was left held
        assert_close(pool.submit(f, x).result(timeout=120), square(X))


def test_old_plans_are_dropped(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_PLANS", 3)
    f, programs = sp.jit(lambda x: x + 1, mesh=MESH), []
    for size in range(1, 7):
        f(X[:size])
        programs.append(weakref.ref(f.plan(shaped(size, 8))._solution.program))
    gc.collect()
    assert [program() is not None for program in programs] == [False] * 3 + [True] * 3
    assert_close(f(X[:1]), X[:1] + 1)


def test_no_argument_or_result_is_kept_alive():
    f, x = sp.jit(square, mesh=MESH), jnp.array(X)
    alive = [weakref.ref(x), weakref.ref(f(x)), weakref.ref(f(x))]
    del x
    gc.collect()
    assert [ref() for ref in alive] == [None] * 3


def test_a_warm_call_does_not_look_for_its_plan(monkeypatch):
    f = sp.jit(lambda x, n: n * x, mesh=MESH, static_argnums=1)
    for _ in range(2):
        f(X, 2), f(X[:4], 2), f(X, 3)
    monkeypatch.setattr(dispatch, "Arguments", None)
    assert_close((f(X, 2), f(X[:4], 2), f(X, 3)), (2 * X, 2 * X[:4], 3 * X))


def test_a_warm_function_still_sees_every_difference():
    mesh = make_mesh(**MESH)
    x, y = (jax.device_put(X, jax.NamedSharding(mesh, P(axis))) for axis in "xy")
    free, pinned = sp.jit(square), sp.jit(square, mesh=mesh, in_shardings=P("x"))
    for _ in range(3):
        assert (free(x).sharding.spec[0], free(y).sharding.spec[0]) == ("x", "y")
        assert_close((pinned(x), pinned(y), pinned(X), pinned(jnp.array(X))), (square(X),) * 4)
    assert "dot_general" in str(jax.make_jaxpr(lambda: pinned(x))())
    with jax.disable_jit():
        assert_close(pinned(X), square(X))
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        pinned(X * np.inf)


def test_effects_happen_in_every_call():
    seen = []
    f = sp.jit(lambda x: jax.debug.callback(seen.append, x.sum()) or x, mesh=MESH)
    for _ in range(4):
        f(X)
    jax.effects_barrier()
    assert len(seen) == 4


def test_a_dropped_function_is_collected():
    f = sp.jit(square, mesh=MESH)
    f(X), f(X), f(X)
    program = weakref.ref(f.plan(X)._solution.program)
    del f
    gc.collect()
    assert program() is None


def test_an_owner_of_a_planned_method_is_freed_with_its_plans():
    class Trainer:
        def __init__(self):
            self.step = sp.jit(self.double, mesh={"x": 8})

        def double(self, x):
            return 2 * x

    trainer = Trainer()
    assert trainer.step.plan(X) is trainer.step.plan(X)
    alive = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert alive() is None


def test_a_warm_call_can_be_planned_again():
    f = sp.jit(lambda x: 2 * x, mesh={"x": 8})
    y = f(f(f(X)))
    assert sp.jit(f.__call__, mesh={"x": 8}).plan(y).cost.wire_bytes == 0


@pytest.mark.parametrize(("is_streamed", "plans"), [(False, 1), (True, 2)])
def test_state_pinned_to_the_host_may_start_on_the_device(is_streamed, plans):
    """A function that fetches one row at a time must not keep the plan that holds them all."""
    device = jax.NamedSharding(make_mesh(x=4), P())
    host = device.with_memory_kind("pinned_host")

    def fetch(x):
        return jax.device_put(x, jax.memory.Space.Device)

    def double(state):
        new = jax.lax.map(lambda row: 2 * fetch(row), state) if is_streamed else 2 * fetch(state)
        return jax.device_put(new, jax.memory.Space.Host)

    step, first = sp.jit(double, in_shardings=host, out_shardings=host), normal(4, 8)
    with counting() as count:
        last = step(step(step(jax.device_put(first, device))))
    assert (count.plans, count.compilations["double"]) == (plans, plans)
    assert_close(np.asarray(last), 8 * first)
