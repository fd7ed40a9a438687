"""A ``shard_map`` or a constraint on another mesh over the plan's devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import assert_close, normal

X = normal(16, 8)


def view(order=slice(None), **sizes):
    devices = np.array(jax.devices()[order][: np.prod(list(sizes.values()))])
    return Mesh(devices.reshape(*sizes.values()), tuple(sizes))


def program(mesh):
    first, last = mesh.axis_names[0], mesh.axis_names[-1]
    ring = [(i, (i + 1) % mesh.shape[last]) for i in range(mesh.shape[last])]

    def local(x):
        x = lax.ppermute(x * lax.axis_index(last), last, ring)
        return lax.psum(x, first), x

    outs = P(mesh.axis_names[1:] or None), P(mesh.axis_names)
    mapped = jax.shard_map(local, mesh=mesh, in_specs=P(mesh.axis_names), out_specs=outs)

    def f(x):
        total, moved = mapped(jnp.sin(x))
        return total * 2, moved + x

    return f


VIEWS = {
    "joined": {"z": 8},
    "split": {"u": 2, "v": 2, "w": 2},
    "across": {"u": 2, "v": 4},
    "swapped": {"y": 2, "x": 4},
    "resized": {"x": 2, "y": 4},
    "reversed": {"order": slice(None, None, -1), "x": 4, "y": 2},
    "reversed and joined": {"order": slice(None, None, -1), "z": 8},
}


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_a_shard_map_runs_and_is_priced_on_any_view(name, search):
    fn = program(view(**VIEWS[name]))
    f = sp.jit(fn, mesh=view(x=4, y=2), in_shardings=P("x", "y"), search=search)
    assert_close(f(X), jax.jit(fn)(X))
    report = f.verify(X)
    assert report.ok and report.compiled_wire_bytes > 0, report


def test_a_view_that_matches_the_argument_moves_nothing_else():
    fn = program(view(u=2, v=4))
    f = sp.jit(fn, mesh=view(x=4, y=2), in_shardings=P(("x", "y")))
    inside = [c for c in f.plan(X).collectives if c.kind != "all-gather"]
    assert [(c.devices, len(c.axes)) for c in inside] == [(4, 2), (2, 1)]
    ours, theirs = (jax.grad(lambda x, g=g: g(x)[0].sum())(X) for g in (f, jax.jit(fn)))
    assert_close(ours, theirs)


def test_a_constraint_on_a_view_is_a_pin():
    sharding = NamedSharding(view(z=8), P(None, "z"))
    f = sp.jit(lambda x: lax.with_sharding_constraint(x + 1, sharding), mesh=view(x=4, y=2))
    assert f(X).sharding.spec == P(None, ("x", "y"))


@pytest.mark.parametrize("size", [8, 16])
def test_a_shard_map_on_an_abstract_mesh_with_or_without_devices(size):
    mesh = AbstractMesh((size,), ("d",), (AxisType.Auto,))

    def fn(x):
        total = jax.shard_map(lambda x: lax.psum(x, "d"), mesh=mesh, in_specs=P("d"), out_specs=P())
        return total(lax.with_sharding_constraint(x, P("d")))

    f = sp.jit(fn, mesh=mesh)
    assert [c.kind for c in f.plan(X).collectives] == ["all-reduce"]
    if size == jax.device_count():
        assert_close(f(X), X.reshape(8, 2, 8).sum(0))


def sine(mesh, **options):
    spec = P(mesh.axis_names[0])
    return lambda x: jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec, **options)(x)


@pytest.mark.parametrize(
    ("make", "sizes", "message"),
    [
        (lambda: sine(view(slice(4, 8), x=4)), {"x": 4}, r"devices \[4, 5, 6, 7\], but"),
        (lambda: sine(view(z=4)), {"x": 8}, r"devices \[0, 1, 2, 3\], but"),
        (lambda: sine(view(z=8)), {"x": 16}, "cannot be made by splitting"),
        (lambda: sine(view(u=2, v=3)), {"x": 3, "y": 2}, "cannot be made by splitting"),
        (lambda: sine(view(u=2, v=4), axis_names={"u"}), {"x": 8}, "Make all of its axes manual"),
        (
            lambda: lambda x: lax.with_sharding_constraint(sine(view(z=8))(x), P("x")),
            {"x": 8},
            "Give a NamedSharding",
        ),
    ],
)
def test_a_mesh_that_is_no_view_is_refused(make, sizes, message):
    with pytest.raises(sp.ShardplanError, match=rf"test_views.py:\d+: .*{message}"):
        sp.jit(make(), mesh=sizes).plan(X)
