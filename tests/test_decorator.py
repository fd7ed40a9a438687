import copy
import functools
import inspect
import operator
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal, shaped
from tests.support.counting import counting

MESH = {"x": 4, "y": 2}
X, W = normal(8, 16), normal(16, 4, seed=1)


def layer(x, w):
    return jnp.tanh(x @ w)


def put(array, *axes, mesh=None):
    return jax.device_put(array, NamedSharding(mesh or make_mesh(**MESH), P(*axes)))


def specs(tree):
    return jax.tree.map(lambda sharding: sharding.spec, tree)


def test_importing_and_decorating_touch_no_device():
    code = """
import sys, jax, shardplan as sp
sp.jit(lambda x: x, mesh={"x": 3}, hardware="tpu-v5p")
jax.config.update("jax_num_cpu_devices", 3)  # raises once a backend is up
assert jax.device_count() == 3 and "flax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_both_decorator_forms_keep_the_name_and_docstring():
    @sp.jit(mesh=MESH, in_shardings=P("x"))
    def double(x):
        """Twice x."""
        return 2 * x

    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert_close(double(X), 2 * X)
    assert_close(sp.jit(layer, mesh=MESH)(X, W), layer(X, W))
    assert_close(copy.deepcopy(double)(X), 2 * X)
    assert_close(pickle.loads(pickle.dumps(sp.jit(operator.neg, mesh=MESH)))(X), -X)
    assert callable(double) and list(inspect.signature(double).parameters) == ["x"]


def test_a_method_can_be_called_and_planned():
    class Scaler:
        factor = 3.0

        @sp.jit(mesh=MESH, in_shardings=P("x"), static_argnums=0)
        def scale(self, x):
            return self.factor * x

    assert_close(Scaler().scale(X), 3 * X)
    assert Scaler().scale.plan(X).out_shardings.spec == P("x")


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_results_come_back_on_the_users_mesh(axis_type):
    mesh = make_mesh(axis_type, **MESH)
    f = sp.jit(layer, mesh=mesh, in_shardings=(P("x"), P(None, "y")))
    for x in (X, put(X, "x", mesh=mesh), put(X, None, "y", mesh=mesh)):
        result = f(x, W)
        assert result.sharding == NamedSharding(mesh, P("x", "y"))
        assert_close(result, layer(X, W))


def test_a_mesh_may_mix_auto_and_explicit_axes():
    mesh = jax.make_mesh((4, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))
    result = sp.jit(layer, mesh=mesh)(put(X, "x", "y", mesh=mesh), W)
    assert result.sharding.mesh == mesh
    assert_close(result, layer(X, W))


def test_a_mesh_keeps_its_own_order_of_devices():
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ("x", "y"))
    result = sp.jit(layer, mesh=mesh, in_shardings=(P("x"), None))(put(X, "y"), put(W))
    assert result.sharding == NamedSharding(mesh, P("x"))
    assert_close(result, layer(X, W))


def test_sizes_become_an_auto_mesh_over_the_first_devices():
    mesh = sp.jit(layer, mesh={"x": 2})(put(X, "x"), W).sharding.mesh
    assert list(mesh.devices) == jax.devices()[:2] and mesh.axis_types == (AxisType.Auto,)


def test_an_abstract_mesh_runs_on_the_local_devices():
    f = sp.jit(layer, mesh=AbstractMesh((4, 2), ("x", "y")), in_shardings=(P("x"), None))
    assert_close(f(X, W), layer(X, W))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_default_mesh_is_the_ambient_one_else_the_arguments(axis_type):
    f, mesh, other = sp.jit(layer), make_mesh(axis_type, **MESH), make_mesh(axis_type, z=8)
    assert f(put(X, "x", mesh=mesh), W).sharding == NamedSharding(mesh, P("x"))
    with jax.set_mesh(other):
        result = f(put(X, "z", mesh=other), jnp.asarray(W))
        assert result.sharding == NamedSharding(other, P("z"))
        assert f(X, W).sharding.mesh == other
    assert_close(result, layer(X, W))


def test_another_ambient_mesh_of_the_same_shape_is_followed():
    f = sp.jit(layer)
    for devices in (jax.devices()[:4], jax.devices()[4:]):
        with jax.set_mesh(Mesh(np.array(devices), ("x",))):
            assert [f(X, W).devices() for _ in range(3)] == [set(devices)] * 3


def test_the_mesh_may_come_from_a_named_sharding():
    sharding = NamedSharding(make_mesh(**MESH), P("x"))
    assert sp.jit(layer, in_shardings=(sharding, None))(X, W).sharding == sharding


def test_planning_and_lowering_for_more_devices_than_exist():
    f = sp.jit(layer, mesh={"x": 64, "y": 4}, in_shardings=(P("x"), P(None, "y")))
    with jax.set_mesh(make_mesh(z=8)):
        plan, lowered = f.plan(shaped(128, 16), W), f.lower(shaped(128, 16), W)
    assert dict(plan.mesh.shape) == {"x": 64, "y": 4}
    assert plan.out_shardings.spec == P("x", "y")
    assert isinstance(lowered, jax.stages.Lowered) and "num_partitions = 256" in lowered.as_text()


def test_the_lowered_function_compiles_and_takes_the_same_arguments():
    f = sp.jit(layer, mesh=MESH, in_shardings=P("x"))
    assert_close(f.lower(X, w=W).compile()(X, w=W), layer(X, W))


def test_explicit_requests_inside_the_function_are_pins():
    mesh = make_mesh(AxisType.Explicit, **MESH)

    def f(x, w):
        product = jnp.dot(x, w, out_sharding=P("x", None))
        return jax.sharding.reshard(product, P(None, "y"))

    arguments = put(X, "x", "y", mesh=mesh), put(W, "y", mesh=mesh)
    result = sp.jit(f)(*arguments)
    assert result.sharding == NamedSharding(mesh, P(None, "y"))
    assert_close(result, X @ W)


def test_a_plan_gives_the_argument_types_that_explicit_code_needs():
    def f(x):
        assert jax.typeof(x).sharding.spec[0] == "x"
        return 2 * x

    plan = sp.jit(f, mesh=make_mesh(AxisType.Explicit, **MESH), in_shardings=P("x")).plan(X)
    assert_close(sp.jit(f, plan=plan)(X), 2 * X)


def test_every_kind_of_leaf_pins():
    tree = {"a": X, "b": X, "c": X, "d": {"up": {"kernel": W, "bias": W[0]}, "down": W}, "e": X}
    pins = {
        "a": P("x", P.UNCONSTRAINED),
        "b": NamedSharding(make_mesh(**MESH), P(None, "y")),
        "c": sp.spec('[{"x"}p1, {}]'),
        "d": sp.by_path({"*/up/kernel": P("y"), "up/*": P("x")}),
        "e": None,
    }
    f = sp.jit(lambda t: (t["a"] + t["b"], t["e"] * t["c"]), mesh=MESH, in_shardings=(pins,))
    assert specs(f.plan(tree).in_shardings[0]) == {
        "a": P("x", "y"),
        "b": P(None, "y"),
        "c": P("x"),
        "d": {"up": {"kernel": P("y"), "bias": P("x")}, "down": P()},
        "e": P("x"),
    }
    assert_close(f(tree), (2 * X, X * X))


@pytest.mark.parametrize("pattern", ["tree/w", "0/w", "w", "*/w"])
def test_by_path_over_all_arguments(pattern):
    f = sp.jit(lambda tree: tree, mesh=MESH, in_shardings=sp.by_path({pattern: P("x")}))
    assert specs(f.plan({"w": W, "x": X}).in_shardings) == ({"w": P("x"), "x": P()},)


def test_out_shardings_propagate_backwards():
    f = sp.jit(lambda x: {"y": x + 1}, mesh=MESH, out_shardings=sp.by_path({"y": P(None, "x")}))
    assert f.plan(X).in_shardings[0].spec == f(X)["y"].sharding.spec == P(None, "x")


def test_a_memory_kind_is_kept():
    host = NamedSharding(make_mesh(**MESH), P("x"), memory_kind="pinned_host")
    f = sp.jit(lambda x: x * 2, in_shardings=host, out_shardings=host)
    assert f.plan(X).in_shardings == (host,) and f.plan(X).out_shardings == host
    assert "pinned_host" in f.lower(X).as_text()
    assert_close(f(X), 2 * X)


def test_state_that_lives_on_the_host_stays_there():
    host = NamedSharding(make_mesh(**MESH), P("x"), memory_kind="pinned_host")

    @sp.jit(donate_argnums=0)
    def step(x):
        return jax.device_put(jax.device_put(x, jax.memory.Space.Device) + 1, jax.memory.Space.Host)

    x = jax.device_put(X, host)
    assert step.plan(x).in_shardings == (host,) and step.plan(x).out_shardings == host
    assert_close(step(step(x)), X + 2)


def test_a_committed_sharding_is_a_pin_unless_one_is_written():
    assert sp.jit(layer).plan(put(X, "y"), W).out_shardings.spec == P("y")
    abstract = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=put(X, "x").sharding)
    assert sp.jit(layer).plan(abstract, W).out_shardings.spec == P("x")
    f = sp.jit(layer, in_shardings=(P("x"), None))
    for x in (put(X, "y"), put(X, "y"), jax.device_put(X, jax.devices()[3])):
        assert f(x, put(W)).sharding.spec == P("x") and not x.is_deleted()


def test_keyword_arguments_are_free():
    f = sp.jit(lambda x, *, shift: x + shift, mesh=MESH, in_shardings=(P("x"),))
    assert specs(f.plan(X, shift=X).in_shardings) == (P("x"),)
    assert not f.plan(X, shift=X).collectives
    for _ in range(3):
        assert_close(f(X, shift=2 * X), 3 * X)


def test_static_arguments_by_position_or_name():
    @sp.jit(mesh=MESH, in_shardings=P("x"), static_argnames="power")
    def f(x, power, offset=0.0):
        return (x**power if isinstance(power, int) else -x) + offset

    for _ in range(3):
        assert_close(f(X, 2), X**2)
        assert_close(f(X, power=3), X**3)
        assert_close(f(X, 2.0), -X)
    assert len(f.plan(X, 2, X).in_shardings) == 2


def test_python_numbers_are_traced_and_stay_weakly_typed():
    f = sp.jit(lambda x, scale: x * scale, mesh=MESH)
    half = jnp.ones(8, jnp.bfloat16)
    with counting() as count:
        results = [f(half, 2.0), f(half, 3.0)]
    assert count.plans == 1
    assert [(r.dtype, r[0]) for r in results] == [(jnp.bfloat16, 2), (jnp.bfloat16, 3)]
    assert f(half, 4.0).dtype == jnp.bfloat16
    assert f(half, jnp.float32(2)).dtype == jnp.float32
    assert f(half, np.float32(2)).dtype == jnp.float32


def test_unused_empty_and_closed_over_values():
    weights = put(W, "y")
    f = sp.jit(lambda x, unused, none: (x @ weights, x, 1.5, None), mesh=MESH)
    for _ in range(2):
        assert_close(f(put(X, "x"), W, None), (X @ W, X, np.float32(1.5), None))
    assert sp.jit(lambda: None, mesh=MESH)() is None
    assert sp.jit(lambda x: x + 1, mesh=MESH, in_shardings=P("x"))(X[:0]).shape == (0, 16)


def test_typed_keys_in_and_out():
    def draw(keys):
        return jax.vmap(lambda key: (jax.random.split(key)[0], jax.random.normal(key, (4,))))(keys)

    keys = ours = jax.random.split(jax.random.key(0), 8)
    f = sp.jit(draw, mesh=MESH, in_shardings=P("x"))
    for _ in range(3):
        (ours, drawn), (keys, expected) = f(ours), draw(keys)
        assert_close(drawn, expected)
    assert ours.sharding.spec[0] == "x"


@pytest.mark.parametrize("place", [lambda x: put(x, "x"), jnp.array])
def test_refs_are_updated_in_place(place):
    total, closed_over = jax.new_ref(place(X)), jax.new_ref(place(X))

    @sp.jit(mesh=MESH, in_shardings=(None, P("x")))
    def add(total, x):
        total[...] += x
        closed_over[...] -= x

    add(total, X)
    add(total, X)
    assert_close((total[...], closed_over[...]), (3 * X, -X))


def test_a_jitted_functions_options_are_kept_unless_given():
    mesh = make_mesh(**MESH)
    inner = jax.jit(
        lambda x, n: x * n,
        in_shardings=NamedSharding(mesh, P("x")),
        static_argnums=1,
        donate_argnums=0,
    )
    x = put(X, "x")
    assert sp.jit(inner)(x, 2).sharding.spec == P("x") and x.is_deleted()
    x = put(X, "y")
    result = sp.jit(inner, in_shardings=P("y"), donate_argnums=())(x, 2)
    assert result.sharding.spec == P("y") and not x.is_deleted()


def test_wrappers_of_a_jitted_function_are_not_dropped():
    inner = jax.jit(lambda x: jnp.sum(x**2))

    @functools.wraps(inner)
    def negated(x):
        return -inner(x)

    for wrapper in (jax.grad(inner), jax.vmap(inner), negated):
        assert_close(sp.jit(wrapper, mesh=MESH, in_shardings=P("x"))(X), wrapper(X))


def test_compiler_options_reach_the_compiler(tmp_path):
    sp.jit(layer, mesh=MESH, compiler_options={"xla_dump_to": str(tmp_path)})(X, W)
    assert any(tmp_path.iterdir())


def test_hardware_is_read_from_the_devices_or_given():
    assert sp.jit(layer, mesh=MESH).plan(X, W).hardware.name == "cpu"
    assert sp.jit(layer, mesh=MESH, hardware="h100").plan(X, W).hardware.name == "h100"


def test_jax_options_are_part_of_the_signature():
    f, wide = sp.jit(lambda x: x + 1, mesh=MESH), np.ones(8)
    assert [f(wide).dtype for _ in range(3)] == [np.float32] * 3
    with jax.enable_x64():
        assert f(wide).dtype == np.float64


def test_disable_jit_runs_the_function_eagerly():
    seen = []
    f = sp.jit(lambda x: seen.append(float(x[0, 0])) or 2 * x, mesh=MESH)
    with jax.disable_jit():
        assert_close(f(X), 2 * X)
    assert seen == [X[0, 0]]


def update(state, x):
    grad = x.T @ jnp.tanh(x @ state["w"])
    return {"w": state["w"] - 0.01 * grad, "seen": state["seen"] + x}, grad.sum()


@pytest.mark.parametrize("donate", [(), 0])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_loop_plans_and_compiles_once(donate, axis_type):
    mesh = make_mesh(axis_type, **MESH)
    step = sp.jit(update, mesh=mesh, in_shardings=(None, P("x", "y")), donate_argnums=donate)
    state, expected = jax.tree.map(jnp.asarray, [{"w": W, "seen": X}] * 2)
    with counting() as count:
        plan = step.plan(state, X)
        for _ in range(4):
            state, _ = step(state, X)
    assert (count.plans, count.compilations["update"]) == (1, 1)
    assert step.plan(state, X) is plan
    for _ in range(4):
        expected, _ = update(expected, X)
    assert_close(state, expected)


def test_donated_state_keeps_its_sharding_and_its_buffers():
    state = {"a": put(X, "x"), "b": put(X, None, "y")}
    swap = sp.jit(lambda s: (s["b"] * 2, {"a": s["b"] + 1, "b": s["a"] + 1}), donate_argnames="s")
    _, new = swap(s=state)
    assert (new["a"].sharding.spec, new["b"].sharding.spec) == (P("x"), P(None, "y"))
    assert state["a"].is_deleted() and state["b"].is_deleted()
    memory = swap.lower(s=new).compile().memory_analysis()
    assert memory.alias_size_in_bytes == X.nbytes // 4 + X.nbytes // 2


def test_donating_one_argument_spares_another_that_shares_its_memory():
    kept = jnp.asarray(X)
    step = sp.jit(lambda a, b: a + b, mesh=MESH, donate_argnums=0)
    step(jnp.copy(kept), kept)
    assert_close(kept, X)


def test_another_committed_sharding_is_another_plan():
    f = sp.jit(layer)
    with counting() as count:
        for axis in "xyxy":
            assert f(put(X, axis), W).sharding.spec == P(axis)
    assert count.plans == 2
