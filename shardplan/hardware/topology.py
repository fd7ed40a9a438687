"""Where each position of a mesh lies on the hardware, and how a collective's groups spread there.

Devices that know their place (``slice_index``, ``coords``) are asked. Absent or simulated ones are
put where :func:`shardplan.compat.device_mesh` would put real ones.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from shardplan import compat
from shardplan.hardware.description import Hardware, domain_size
from shardplan.sharding.axes import Axes
from shardplan.sharding.partition_spec import AnyMesh
from shardplan.units import divisors


class Spread(NamedTuple):
    """How the worst-placed groups of a collective lie."""

    devices: int
    near: int
    """The fewest members that a group has in any domain that it reaches."""
    extents: tuple[int, ...] = ()
    """How many places it takes along each axis of the torus."""
    on_chip: int = 1
    """How many members share a chip."""


@dataclass(frozen=True, eq=False)
class Topology:
    """Each array has an entry for each position of the mesh, in row-major order."""

    domains: np.ndarray
    torus: tuple[int, ...] = ()
    """The chips of one slice along each axis; empty for a switch."""
    coords: tuple[np.ndarray, ...] = ()
    """Along each axis of the torus, and last within the chip."""

    def spread(self, mesh: Axes, axes: Axes) -> Spread:
        groups = _groups(mesh, axes)
        near = _fewest_alike(self.domains[groups])
        if not self.torus:
            return Spread(groups.shape[1], near)
        counts = np.stack([_distinct(along[groups]) for along in self.coords], axis=1)
        *extents, on_chip = counts[np.argmax(counts.prod(axis=1))].tolist()
        return Spread(groups.shape[1], near, tuple(extents), on_chip)


def assumed(hardware: Hardware, sizes: Sequence[int]) -> Topology:
    """For a mesh without devices: domains are filled in turn, and minor axes stay inside them."""
    devices = math.prod(sizes)
    domain = min(domain_size(hardware) or devices, devices)
    block = math.gcd(domain, devices)
    within = compat.within_block(sizes, block)
    firsts = np.arange(0, devices, block)
    if not hardware.torus:
        grids = np.arange(devices).reshape(len(firsts), *within)
        return Topology(compat.join_blocks(grids, sizes).ravel() // domain)
    on_chip = math.gcd(hardware.devices_per_chip, block)
    torus = torus_shape(hardware, block // on_chip)
    grids = np.add.outer(firsts, compat.torus_order(torus, on_chip, within))
    slices, places = np.divmod(compat.join_blocks(grids, sizes).ravel(), block)
    return Topology(slices, torus, np.unravel_index(places, (*torus, on_chip)))


def observed(hardware: Hardware, mesh: AnyMesh) -> Topology | None:
    """What the devices of ``mesh`` say of their places, or None if :func:`assumed` must do."""
    if not isinstance(mesh, Mesh):
        return None
    devices = list(mesh.devices.flat)
    if hardware.torus:
        return _on_torus(hardware, devices) if hasattr(devices[0], "coords") else None
    if devices[0].platform != "cpu":
        return Topology(_domains(hardware, devices))
    # Simulated devices have no place. But in an order of the user's own they stand for the
    # accelerators with the same ids.
    ids = mesh.device_ids.ravel()
    is_reordered = bool((np.diff(ids) < 0).any())
    return Topology(ids // hardware.domain) if is_reordered and hardware.domain else None


def _domains(hardware: Hardware, devices: Sequence[Any]) -> np.ndarray:
    """A domain is a slice, or a run of ids in it if the hardware's domains are smaller."""
    seen: Counter[int] = Counter()
    numbers: dict[tuple[int, int], int] = {}
    domains = {}
    for device in sorted(devices, key=lambda device: device.id):
        index = compat.slice_of(device)
        run = seen[index] // (hardware.domain or len(devices))
        domains[device.id] = numbers.setdefault((index, run), len(numbers))
        seen[index] += 1
    return np.array([domains[device.id] for device in devices])


def _on_torus(hardware: Hardware, devices: Sequence[Any]) -> Topology:
    slices = np.array([compat.slice_of(device) for device in devices])
    coords = slice_coords(devices)[:, : _dimensions(hardware)]
    cores = np.array([getattr(device, "core_on_chip", 0) for device in devices])
    return Topology(slices, tuple((coords.max(axis=0) + 1).tolist()), (*coords.T, cores))


def slice_coords(devices: Sequence[Any]) -> np.ndarray:
    """A row for each TPU, counted from the corner of those that share its slice."""
    slices = np.array([compat.slice_of(device) for device in devices])
    coords = np.array([device.coords for device in devices])
    for index in np.unique(slices):
        coords[slices == index] -= coords[slices == index].min(axis=0)
    return coords


def _dimensions(hardware: Hardware) -> int:
    return len(hardware.torus) if isinstance(hardware.torus, tuple) else hardware.torus


def torus_shape(hardware: Hardware, chips: int) -> tuple[int, ...]:
    """The given slice, or else the most compact one with this many chips."""
    if isinstance(hardware.torus, tuple) and math.prod(hardware.torus) == chips:
        return hardware.torus
    shape = [1] * _dimensions(hardware)
    while chips > 1:
        prime = max(n for n in divisors(chips) if len(divisors(n)) == 2)
        shape[shape.index(min(shape))] *= prime
        chips //= prime
    return tuple(sorted(shape))


def _groups(mesh: Axes, axes: Axes) -> np.ndarray:
    """A row of mesh positions for each group of a collective over ``axes``."""
    shape: list[int] = []
    inside: list[int] = []
    for whole in mesh:
        parts = [axis for axis in axes if axis.name == whole.name]
        cuts = sorted({1, whole.size, *(n for axis in parts for n in (axis.pre, axis.end))})
        if any(end % start for start, end in pairwise(cuts)):  # no one reshape shows them all
            parts, cuts = [whole], [1, whole.size]
        for start, end in pairwise(cuts):
            if any(axis.pre <= start < axis.end for axis in parts):
                inside.append(len(shape))
            shape.append(end // start)
    outside = [dim for dim in range(len(shape)) if dim not in inside]
    positions = np.arange(math.prod(shape)).reshape(shape).transpose(outside + inside)
    return positions.reshape(-1, math.prod(shape[dim] for dim in inside))


def _run_starts(rows: np.ndarray) -> np.ndarray:
    """Where a new value begins, once each row is sorted."""
    return np.diff(np.sort(rows, axis=1), axis=1, prepend=-1) != 0


def _distinct(rows: np.ndarray) -> np.ndarray:
    return _run_starts(rows).sum(axis=1)


def _fewest_alike(rows: np.ndarray) -> int:
    """How often the rarest value of any row occurs in it."""
    return int(np.diff(np.flatnonzero(_run_starts(rows)), append=rows.size).min())
