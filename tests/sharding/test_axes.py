import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.sharding import axes as ax
from shardplan.sharding.axes import Axis
from shardplan.sharding.partition_spec import FineMesh
from shardplan.sharding.tiles import move_and_merge
from tests.helpers import make_mesh

X, Y, Z = ax.mesh_axes({"x": 2, "one": 1, "y": 8, "z": 6})
PIECES = (X, Y.part(1, 2), Y.part(2, 2), Y.part(4, 2), Z.part(1, 2), Z.part(2, 3))
lists = st.lists(st.sampled_from(PIECES), unique=True).map(ax.merge)
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def test_consecutive_sub_axes_merge_and_others_do_not():
    assert ax.merge([Y.part(1, 2), Y.part(2, 4)]) == (Y,)
    assert ax.merge([Y.part(2, 4), Y.part(1, 2)]) == (Y.part(2, 4), Y.part(1, 2))


@pytest.mark.parametrize(
    ("taken", "left"),
    [
        (Y.part(4, 2), (X, Y.part(1, 4))),
        (Y.part(1, 2), (X,)),
        (X, ()),
        (Axis("w", 1, 2, 2), (X, Y, Z)),
    ],
)
def test_trim(taken, left):
    assert ax.trim((X, Y, Z), [taken]) == left


def test_sub_axes_of_different_reshapes_clash():
    assert ax.clash(Z.part(1, 2), Z.part(3, 2))
    assert not ax.clash(Z.part(1, 2), Z.part(2, 3))
    assert ax.cut_points([Z.part(1, 2), Z.part(1, 3)]) is None


@seeded
@given(lists, lists)
def test_trim_gives_a_prefix_that_avoids_what_is_taken(axes, taken):
    left = ax.trim(axes, taken)
    assert ax.is_prefix(left, axes)
    assert ax.disjoint(left + taken)
    assert left == axes or not ax.disjoint(axes + taken)


@seeded
@given(lists, st.integers(1, 48))
def test_split_loses_nothing(axes, size):
    major, minor = ax.split(axes, size)
    assert size % ax.count(major) == 0
    assert ax.merge(major + minor) == axes


@seeded
@given(lists, lists)
def test_common_prefix(a, b):
    shared = ax.common_prefix(a, b)
    assert shared == ax.common_prefix(b, a)
    assert ax.is_prefix(shared, a) and ax.is_prefix(shared, b)


@seeded
@given(lists)
def test_unused_is_the_rest_of_the_mesh(used):
    rest = ax.unused((X, Y, Z), used)
    assert ax.disjoint(used + rest)
    assert ax.count(used + rest) == 96


def test_an_uneven_shard_is_padded():
    assert ax.local_shape((10, 3), ((Y,), ())) == (2, 3)
    assert not ax.is_even((10, 3), ((Y,), ()))


A, B = ax.mesh_axes({"a": 4, "b": 2})


def tile_assignment(tiling, mesh):
    """Positions in the flattened mesh, shaped ``[*tiles in each dimension, replicas]``."""
    cuts = ax.cut_points(ax.flat(tiling)) or {}
    pieces = ax.refine(mesh, cuts)
    order = [pieces.index(piece) for piece in ax.refine(ax.flat(tiling), cuts)]
    order += [position for position in range(len(pieces)) if position not in order]
    devices = np.arange(ax.count(mesh)).reshape([piece.size for piece in pieces])
    return devices.transpose(order).reshape([*map(ax.count, tiling), -1])


@pytest.mark.parametrize(
    "tiling",
    [((A,), (B,)), ((B, A), ()), ((), (B,)), ((A.part(2, 2),), (B, A.part(1, 2)))],
    ids=str,
)
def test_tiles_lie_where_jax_puts_them(tiling):
    mesh = make_mesh(a=4, b=2)
    tiles = tile_assignment(tiling, (A, B))
    fine = FineMesh(mesh, ax.flat(tiling))
    on_devices = jax.sharding.Mesh(mesh.devices.reshape(fine.mesh.axis_sizes), fine.mesh.axis_names)
    places = jax.NamedSharding(on_devices, fine.spec(tiling)).devices_indices_map(tiles.shape[:-1])
    for tile in np.ndindex(tiles.shape[:-1]):
        holders = [tuple(s.start or 0 for s in places[mesh.devices.flat[i]]) for i in tiles[tile]]
        assert holders == [tile] * tiles.shape[-1]


def test_moved_tiles_become_minor():
    assert move_and_merge(((), (A,), (), (B,)), 1, 3, 1) == ((), (), (), (B, A))
