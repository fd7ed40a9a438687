"""The rest of what ``jax.jit`` offers: stages, caches, options, memory orders and ``checkify``."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, compiled_wire_bytes, make_mesh, normal, shaped
from tests.support.counting import counting

MESH = {"x": 4, "y": 2}
X, W = normal(8, 16), normal(16, 8, seed=1)
ROWS, COLUMNS = (0, 1), (1, 0)


def on(*spec):
    return NamedSharding(make_mesh(**MESH), P(*spec))


def layer(x, w):
    return jnp.tanh(x @ w)


def planned_layer(**options):
    return sp.jit(layer, **{"mesh": MESH, "in_shardings": (P("x", "y"), P("y"))} | options)


@pytest.mark.parametrize("clear", [lambda f: f.clear_cache(), lambda f: jax.clear_caches()])
def test_clearing_the_cache_traces_again(clear):
    scale = {"by": 2.0}
    f, x = sp.jit(lambda x: x * scale["by"]), jax.device_put(X, on("x"))
    for _ in range(3):  # the last call takes the C++ path
        f(x)
    scale["by"] = 3.0
    assert_close(f(x), 2 * X)
    clear(f)
    for _ in range(3):
        assert_close(f(x), 3 * X)


def test_jax_does_not_keep_a_function_alive():
    f = planned_layer()
    f(X, W)
    dispatcher = weakref.ref(f._dispatcher)
    del f
    gc.collect()
    assert dispatcher() is None


def test_trace_gives_the_planned_program():
    f = planned_layer()
    with jax.set_mesh(make_mesh(**MESH)):
        traced = f.trace(X, W)
        lowered = traced.lower()
    assert isinstance(traced, jax.stages.Traced) and isinstance(f, jax.stages.Wrapped)
    assert compiled_wire_bytes(lowered) == f.plan(X, W).cost.wire_bytes > 0
    assert_close(lowered.compile()(X, W), layer(X, W))


def test_eval_shape_gives_planned_shardings_and_compiles_nothing():
    f = sp.jit(lambda x, n: {"y": x[:, :n], "n": 1.0}, in_shardings=on("x"), static_argnums=1)
    with counting() as count:
        shapes = f.eval_shape(shaped(8, 16), 3)
    assert shapes["y"] == jax.ShapeDtypeStruct((8, 3), np.float32, sharding=on("x"))
    assert shapes["n"].weak_type and not count.compilations


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_an_exported_function_runs_the_plan(axis_type):
    f = planned_layer(mesh=make_mesh(axis_type, **MESH))
    exported = jax.export.export(f)(shaped(8, 16), shaped(16, 8))
    args = jax.device_put((X, W), f.plan(X, W).in_shardings)
    assert_close(exported.call(*args), layer(X, W))
    assert compiled_wire_bytes(jax.jit(exported.call).lower(*args)) == f.plan(X, W).cost.wire_bytes


def test_exporting_needs_no_devices_but_fixed_sizes():
    f = planned_layer(mesh={"x": 64, "y": 2})
    exported = jax.export.export(f, platforms=["tpu"])(shaped(64, 16), W)
    assert (exported.nr_devices, exported.platforms) == (128, ("tpu",))
    with pytest.raises(sp.ShardplanError, match=r"Argument x has the symbolic shape \(b, 16\)"):
        jax.export.export(f)(shaped(*jax.export.symbolic_shape("b, 16")), W)


def parameter_names(lowered):
    lines = lowered.compile().as_text().partition("ENTRY")[2].splitlines()
    return sorted(
        line.split('op_name="')[1].split('"')[0] for line in lines if "parameter(" in line
    )


def test_parameters_are_named_as_under_jax_jit():
    def f(params, n, batch, *args, shift):
        return params["w"] * n + batch + args[0] + shift

    x = jax.device_put(X, on("x"))
    ours, theirs = (
        parameter_names(jit(f, static_argnums=1).lower({"w": x}, 2, x, x, shift=x))
        for jit in (sp.jit, jax.jit)
    )
    assert ours == theirs and "batch" in ours


@pytest.mark.parametrize("keep", [False, True])
def test_keep_unused_is_given_or_inherited(keep):
    def first(x, unused):
        return x + 1

    x = jax.device_put(X, on("x"))
    inner = jax.jit(first, keep_unused=keep)
    overridden = sp.jit(jax.jit(first, keep_unused=not keep), keep_unused=keep)
    for f in (sp.jit(first, keep_unused=keep), sp.jit(inner), overridden):
        assert parameter_names(f.lower(x, x)) == parameter_names(inner.lower(x, x))
    for _ in range(3):
        assert_close(f(x, x), X + 1)
    # The caller holds it either way.
    assert f.verify(x, x).compiled_peak_memory == 3 * X.nbytes // 4


def test_an_unused_argument_that_is_donated_is_overwritten():
    old, x = jax.device_put((X, 2 * X), on("x"))
    f = sp.jit(lambda old, x: x + 1, donate_argnums=0)
    assert f.lower(old, x).compile().memory_analysis().alias_size_in_bytes == X.nbytes // 4


@pytest.mark.parametrize("inline", [False, True])
def test_inline_is_given_or_inherited(inline):
    def calls(f):
        return "func.func private @layer" in jax.jit(lambda *a: f(*a)).lower(X, W).as_text()

    inner = jax.jit(layer, inline=inline)
    for f in (planned_layer(inline=inline), sp.jit(inner, mesh=MESH)):
        assert calls(f) == calls(inner) == (not inline)
    with pytest.raises(sp.ShardplanError, match="inline is 'yes'"):
        planned_layer(inline="yes")


def order(x):
    return x.format.layout.major_to_minor


def in_order(major_to_minor, *spec):
    return jax.device_put(jax.device_put(X, on(*spec)), Format(Layout(major_to_minor), on(*spec)))


def test_an_argument_is_taken_in_its_own_memory_order():
    f = sp.jit(lambda x: x * 2)
    arrays = [in_order(ROWS, "x"), in_order(COLUMNS, "x")]
    with counting() as count:
        for x in arrays * 3:
            assert_close(f(x), 2 * X)
    assert (count.plans, count.compilations["<lambda>"]) == (1, 2)
    assert_close(f.lower(arrays[1]).compile()(arrays[1]), 2 * X)
    assert f.verify(arrays[1]).compare_values().ok
    assert_close(sp.jit(lambda x: x * 2, in_shardings=P("y"))(arrays[1]), 2 * X)


@pytest.mark.parametrize("inherited", [False, True])
def test_a_format_pins_the_sharding_and_the_memory_order(inherited):
    ins, outs = Format(Layout(COLUMNS), on("x")), Format(Layout(COLUMNS), on(None, "y"))
    pins = {"in_shardings": ins, "out_shardings": outs}
    f = sp.jit(jax.jit(jnp.sin, **pins)) if inherited else sp.jit(jnp.sin, **pins)
    (taken,), _ = f.lower(X).compile().input_formats
    assert (taken.layout.major_to_minor, taken.sharding) == (COLUMNS, on("x"))
    for x in [X, jnp.asarray(X), in_order(COLUMNS, "x"), in_order(ROWS, "x"), in_order(ROWS)] * 2:
        result = f(x)
        assert (order(result), result.sharding) == (COLUMNS, on(None, "y"))
        assert_close(result, np.sin(X))
    with jax.debug_nans():
        assert order(f(X)) == COLUMNS


def test_the_compiler_may_choose_the_memory_order():
    free = Format(Layout.AUTO, on(None, "x"))
    f = sp.jit(lambda x, unused, y: x.T + y, in_shardings=(free, free, None))
    for x in (X, in_order(ROWS, None, "x"), in_order(COLUMNS, None, "x")) * 2:
        assert_close(f(x, x, 1.0), X.T + 1)
    with pytest.raises(sp.ShardplanError, match="Pass y by position"):
        sp.jit(lambda x, y: x + y, in_shardings=free)(X, y=X)


def lookup(table, rows):
    return lax.scan(lambda total, row: (total + table[row], None), table[0], rows)[0]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("around", [lambda f: f, lambda f: jax.jit(lambda *args: f(*args))])
def test_checkify_finds_an_index_out_of_bounds_along_a_sharded_dimension(around, axis_type):
    f = sp.jit(lookup, mesh=make_mesh(axis_type, **MESH), in_shardings=(P("x", "y"), None))
    checked = checkify.checkify(around(f), checkify.index_checks)
    error, total = checked(X, np.array([1, 7]))
    assert error.get() is None
    assert_close(total, X[0] + X[1] + X[7])
    assert "index 8 is out of bounds" in checked(X, np.array([1, 8]))[0].get()


def test_checkify_sees_the_users_checks_and_shard_map():
    mesh = make_mesh(**MESH)

    def f(x):
        checkify.check(x.max() < 10, "too large")
        return jax.shard_map(jnp.log, mesh=mesh, in_specs=P("x"), out_specs=P("x"))(x)

    checked = checkify.checkify(sp.jit(f, mesh=mesh), checkify.all_checks)
    assert checked(abs(X))[0].get() is None
    assert "nan" in checked(X)[0].get()
    assert "too large" in checked(abs(X) + 10)[0].get()


def test_the_collector_runs_while_the_users_code_and_the_compiler_do():
    seen = []

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(gc.isenabled())

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        sp.jit(lambda x: seen.append(gc.isenabled()) or x + 1, mesh=MESH)(X)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(seen) >= 2 and all(seen)
