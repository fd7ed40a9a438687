"""``mesh=N`` for programs that name axes. The oracle is a search on every mesh there is."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, make_mesh, normal, on_one_device, shaped

HARDWARE = sp.Hardware(1e12, 2**34, 1e11, 1e9, 1e-6)
ARGS = normal(16, 32, scale=0.1), normal(32, 16, seed=1, scale=0.1), normal(64, 16, seed=2)


def searched(fn, mesh=8, **options):
    return sp.jit(fn, mesh=mesh, search=True, **{"hardware": HARDWARE} | options)


def mlp(up, down, x, shard=lambda h: h):
    return shard(jnp.tanh(x @ up)) @ down


def annotated(up, down, x):
    up = lax.with_sharding_constraint(up, P(None, "model"))
    hidden = lax.with_sharding_constraint(jnp.tanh(x @ up), P("data", "model"))
    return lax.with_sharding_constraint(hidden @ down, P("data"))


def shapes(batch, hidden):
    return shaped(256, hidden), shaped(hidden, 256), shaped(batch, 256)


@pytest.mark.parametrize(("batch", "hidden"), [(4096, 256), (4, 65536), (64, 65536)])
def test_no_other_sizes_are_faster(batch, hidden):
    args = shapes(batch, hidden)
    plan = searched(annotated, 16).plan(*args)
    assert set(plan.mesh.axis_names) == {"data", "model"}
    assert plan.mesh.size == 16
    for data in (1, 2, 4, 8, 16):
        other = searched(annotated, {"data": data, "model": 16 // data}).plan(*args)
        assert plan.cost.seconds <= 1.006 * other.cost.seconds
    assert batch != 4096 or plan.mesh.shape["model"] == 1
    assert all(other.mesh != dict(plan.mesh.shape) for other in plan.search.runners_up)


def test_axes_that_are_used_alike_are_sized_as_one():
    batch, model = tuple(f"b{i}" for i in range(6)), tuple(f"m{i}" for i in range(6))

    def fn(*args):
        return mlp(*args, lambda h: lax.with_sharding_constraint(h, P(batch, model)))

    plan = searched(fn, 64).plan(*shapes(4096, 256))
    assert set(plan.mesh.axis_names) == {*batch, *model}
    sized = {name for other in plan.search.runners_up for name, n in other.sizes if n > 1}
    assert sized <= {"b0", "m0", "x"}
    assert plan.mesh.shape["b0"] == 64


def own(spec):
    return NamedSharding(make_mesh(model=4, data=2), spec)


def summed_in_parts(h):
    """The identity, if it is traced for the size that it runs on."""
    size = jax.sharding.get_abstract_mesh().shape["data"]
    parts = jax.shard_map(
        lambda y: y * lax.psum(1, "data"), in_specs=P("data"), out_specs=P("data")
    )
    return parts(h) / size


@pytest.mark.parametrize(
    "shard",
    [
        lambda h: lax.with_sharding_constraint(h, P("data", "model")),
        lambda h: lax.with_sharding_constraint(h, own(P("data", "model"))),
        jax.shard_map(lambda y: y, in_specs=P("data", "model"), out_specs=P("data", "model")),
        summed_in_parts,
    ],
    ids=["spec", "named", "shard_map", "reads_sizes"],
)
def test_it_runs_and_replays_on_the_sizes_that_it_picks(shard, tmp_path):
    def fn(*args):
        return mlp(*args, shard)

    step, expected = searched(fn), on_one_device(mlp, *ARGS)
    plan = step.plan(*ARGS)
    assert plan.mesh.shape["data"] == 8
    assert_close(step(*ARGS), expected)
    assert step.verify(*ARGS).ok
    plan.save(tmp_path / "plan.json")
    assert_close(sp.jit(fn, plan=sp.load(tmp_path / "plan.json"))(*ARGS), expected)


@pytest.mark.parametrize("ignore", [(), "constraints"])
def test_a_gradient_through_constraints_on_a_mesh_of_its_own(ignore):
    def loss(up, down, x, shard=lambda h: lax.with_sharding_constraint(h, own(P("data", "model")))):
        hidden = jax.checkpoint(lambda h: jnp.where(shard(h) > 0, shard(h), 0))(x @ up)
        return jnp.sum(shard(hidden) @ down)

    expected = on_one_device(jax.grad(lambda *args: loss(*args, lambda h: h)), *ARGS)
    step = searched(jax.grad(loss), in_shardings=(None, None, P("data")), ignore=ignore)
    assert step.plan(*ARGS).mesh.axis_names == ("model", "data")
    assert_close(step(*ARGS), expected)


def test_a_named_sharding_gives_its_names_and_their_order(tmp_path):
    pins = own(P(None, "model")), own(P("model")), own(P("data"))
    plan = searched(mlp, in_shardings=pins).plan(*ARGS)
    assert tuple(plan.mesh.shape.items()) == (("model", 1), ("data", 8))
    assert {"model": 4, "data": 2} in [other.mesh for other in plan.search.runners_up]
    plan.save(tmp_path / "plan.json")
    again = sp.jit(mlp, in_shardings=pins, plan=sp.load(tmp_path / "plan.json"))
    assert_close(again(*ARGS), on_one_device(mlp, *ARGS))


def test_a_shard_map_on_a_mesh_of_its_own_still_runs():
    def fn(*args):
        mesh, spec = make_mesh(model=4, data=2), P("data", "model")
        mapped = jax.shard_map(
            lambda y: y * lax.psum(1, "model") / 4, mesh=mesh, in_specs=spec, out_specs=spec
        )
        return mlp(*args, lambda h: mapped(lax.with_sharding_constraint(h, own(spec))))

    assert_close(searched(fn)(*ARGS), on_one_device(mlp, *ARGS))


def test_logical_rules_name_the_axes():
    def fn(up, down, x):
        return mlp(up.value, down, x, lambda h: nn.with_logical_constraint(h, ("batch", "mlp")))

    up, *others = shapes(4, 65536)
    with nn.logical_axis_rules([("batch", "data"), ("mlp", "model"), ("heads", "unused")]):
        plan = searched(fn).plan(nn.LogicallyPartitioned(up, (None, "mlp")), *others)
    assert dict(plan.mesh.shape) == {"data": 1, "model": 8}
    assert plan.in_shardings[0].value.spec == P(None, "model")
    assert plan.find(primitive="sharding_constraint")


def test_ignored_constraints_leave_the_mesh_free():
    def poor(*args):
        return mlp(*args, lambda h: lax.with_sharding_constraint(h, P(None, "model")))

    args = shapes(4096, 256)
    best = searched(mlp).plan(*args).cost.seconds
    assert searched(poor, ignore="constraints").plan(*args).cost.seconds <= 1.001 * best


@pytest.mark.parametrize("pin", [None, P("data")])
def test_a_free_search_uses_the_names_that_have_devices_in_the_code(pin):
    mesh = make_mesh(stage=1, data=2, model=4)

    def fn(*args):
        hidden = NamedSharding(mesh, P(("stage", "data"), "model"))
        return mlp(*args, lambda h: lax.with_sharding_constraint(h, hidden))

    step = searched(fn, ignore="constraints", in_shardings=(None, None, pin))
    sizes = dict(step.plan(*shapes(4, 65536)).mesh.shape)
    assert sizes.keys() == mesh.shape.keys() and sizes["stage"] == 1


def test_the_functions_own_errors_come_through():
    with pytest.raises(KeyError, match="weights"):
        searched(lambda params: params["weights"]).plan({"w": ARGS[0]})


def test_a_refusal_for_memory_names_the_smallest_peak():
    with pytest.raises(sp.ShardplanError, match="smallest peak found"):
        searched(annotated, 4, memory_limit=1024).plan(*ARGS)
