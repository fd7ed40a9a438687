"""A record with its mesh: all that it takes to run a plan."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from jax.sharding import AxisType

from shardplan.hardware import meshes
from shardplan.record.schema import Record
from shardplan.sharding.partition_spec import AnyMesh


@dataclass(eq=False)
class RecordedPlan:
    record: Record
    path: str | None = None
    """The file that it was loaded from."""
    planned_on: AnyMesh | None = None
    """The mesh, if it was planned in this process."""

    @cached_property
    def mesh(self) -> AnyMesh:
        """The mesh, which is made on first use so that loading a plan touches no device."""
        if self.planned_on is not None:
            return self.planned_on
        sizes, explicit = dict(self.record.header.mesh), self.record.header.explicit_axes
        types = tuple(AxisType.Explicit if name in explicit else AxisType.Auto for name in sizes)
        return meshes.from_sizes(sizes, types)

    @property
    def origin(self) -> str:
        """The name of the plan in messages."""
        return self.path or f"The plan of {self.record.header.name}"
