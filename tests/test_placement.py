"""``plan.init`` and ``plan.template``."""

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan import demo, placement
from shardplan.explain.live import LiveRecord
from shardplan.verify.compare import verify
from tests.helpers import assert_close, make_mesh, normal, shaped
from tests.support.counting import counting

MESH = {"x": 4, "y": 2}


def weights(key):
    return {"w": jax.random.normal(key, (8, 8)), "b": jnp.ones(8)}


def plan_for_two(mesh=MESH):
    shapes = jax.eval_shape(weights, jax.random.key(0))
    f = sp.jit(
        lambda actor, critic: actor["w"] @ critic["w"], mesh=mesh, in_shardings=(P("x"), P("y"))
    )
    return f.plan(shapes, shapes)


def test_an_nnx_transformer_goes_from_no_annotations_to_training_from_a_saved_plan(
    tmp_path, monkeypatch
):
    for name, size in {"LAYERS": 1, "WIDTH": 64, "LENGTH": 8}.items():
        monkeypatch.setattr(demo, name, size)
    shapes = nnx.eval_shape(demo.create)
    whole = sum(x.size * 4 for x in jax.tree.leaves(shapes))
    search = sp.jit(
        demo.train_step, mesh=MESH, search=True, memory_limit=whole, donate_argnums=(0, 1)
    )
    search.plan(*shapes, demo.batch(0)).save(tmp_path / "plan.json")

    plan = sp.load(tmp_path / "plan.json")
    step = sp.jit(demo.train_step, plan=plan, donate_argnums=(0, 1))
    ours, theirs = plan.init(demo.create), nnx.jit(demo.create)()
    arrays = jax.tree.leaves(nnx.state(ours))
    assert [x.sharding for x in arrays] == jax.tree.leaves(plan.in_shardings[:2])
    assert sum(x.addressable_data(0).nbytes for x in arrays) < whole
    one_device = nnx.jit(demo.train_step)
    with counting() as count:
        losses = [float(step(*ours, demo.batch(seed))) for seed in range(3)]
    assert (count.plans, count.compilations["train_step"]) == (1, 1)
    expected = [float(one_device(*theirs, demo.batch(seed))) for seed in range(3)]
    assert losses == pytest.approx(expected, rel=1e-4)

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(ours))
        checkpointer.wait_until_finished()
        graphdef, target = nnx.split(plan.template(shapes))
        restored = nnx.merge(graphdef, checkpointer.restore(tmp_path / "state", target))
    assert [x.sharding for x in jax.tree.leaves(nnx.state(restored))] == [
        x.sharding for x in arrays
    ]
    assert step(*restored, demo.batch(3)) == step(*ours, demo.batch(3))


def test_a_train_state_from_one_device_is_restored_for_a_loaded_plan(tmp_path):
    sgd = optax.sgd(0.1, momentum=0.9)

    def create():
        return TrainState.create(apply_fn=None, params=weights(jax.random.key(0)), tx=sgd)

    def update(state):
        return state.apply_gradients(grads=state.params)

    pins = sp.by_path({"params/w": P("x", "y")})
    sp.jit(update, mesh=MESH, in_shardings=pins).plan(create()).save(tmp_path / "plan.json")
    plan = sp.load(tmp_path / "plan.json")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", jax.jit(create)())
        checkpointer.wait_until_finished()
        state = checkpointer.restore(tmp_path / "state", plan.template(jax.eval_shape(create)))
    assert state.opt_state[0].trace["w"].sharding.spec == P("x", "y")
    assert_close(sp.jit(update, plan=plan)(state), jax.jit(update)(create()))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_no_device_builds_a_whole_array(axis_type):
    def make(key):
        return jax.nn.initializers.lecun_normal()(key, (2048, 2048))

    sharding = jax.NamedSharding(make_mesh(axis_type, **MESH), P("x", "y"))
    inputs = [("w", jax.ShapeDtypeStruct((2048, 2048), jnp.float32, sharding=sharding))]
    key = jax.random.key(0)
    dispatcher, _ = placement.initializer(inputs, make, (key,), {}, None)
    entry, arguments = dispatcher.find((key,), {})
    report = verify(LiveRecord(entry.runner.solution), entry.runner, arguments)
    assert report.compiled_peak_memory < 2048 * 2048 * 4 and not report.compiled_wire_bytes


def test_parts_are_matched_in_order_by_key_or_where_told():
    plan, key = plan_for_two(), jax.random.key(1)
    actor, critic = plan.init(lambda: (weights(key), weights(key)))
    assert (actor["w"].sharding.spec, critic["w"].sharding.spec) == (P("x"), P("y"))
    assert_close(critic, weights(key))
    assert plan.template({"critic": weights(key)})["critic"]["b"].sharding.spec == P("y")
    assert plan.init(weights, key, at="critic")["w"].sharding.spec == P("y")
    assert plan.template(normal(8), at="actor/b").sharding.spec == P("x")


@pytest.mark.parametrize(
    ("like", "at", "message"),
    [
        ({"w": shaped(8, 8)}, None, "could be actor or critic.*at='critic'"),
        ({"w": shaped(8, 4)}, None, r"shape \(8, 8\) for actor/w, not \(8, 4\).*actor, critic"),
        ({"v": {"u": shaped(8)}}, None, "no argument like /v/u"),
        ({"w": shaped(8, 8)}, "judge", "no argument judge/w.*Correct at='judge'"),
    ],
)
def test_state_that_has_no_one_place_is_refused(like, at, message):
    with pytest.raises(sp.ShardplanError, match=message):
        plan_for_two().template(like, at=at)


def test_init_takes_a_function_and_needs_the_devices():
    with pytest.raises(sp.ShardplanError, match="takes a function that makes the state"):
        plan_for_two().init(weights(jax.random.key(0)))
    with pytest.raises(sp.ShardplanError, match="needs 64 devices"):
        plan_for_two({"x": 8, "y": 8}).init(weights, jax.random.key(0), at="actor")


def test_a_ref_that_is_made_once_stays_one_ref():
    def tied():
        return dict.fromkeys("ab", jax.new_ref(jnp.ones(8)))

    apart = {name: jax.new_ref(jnp.ones(8)) for name in "ab"}
    plan = sp.jit(lambda refs: refs["a"][...] + refs["b"][...], mesh=MESH).plan(apart)
    made = plan.init(tied)
    made["a"][...] += 1
    assert_close(made["b"][...], jnp.full(8, 2.0))
