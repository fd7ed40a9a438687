"""A call, traced for each mesh that a search may pick."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.hardware import meshes
from shardplan.hardware.description import Hardware
from shardplan.program.axis_names import NamedAxes
from shardplan.program.options import Options
from shardplan.program.target import target_of
from shardplan.program.traced import Program
from shardplan.sharding.partition_spec import AnyMesh
from shardplan.trace.arguments import Arguments


@dataclass(frozen=True, eq=False)
class Tracings:
    options: Options
    hardware: Hardware
    memory_limit: int
    devices: int
    mesh: AnyMesh | None
    """None if the search picks it."""
    program_on: Callable[[Mapping[str, int]], Program]
    axes: NamedAxes = field(default_factory=NamedAxes)
    """The names that a mesh must have, if the search picks it."""

    @staticmethod
    def of(program: Program, mesh: AnyMesh | int) -> Tracings:
        """For a mesh that is given, or for a program that names no axis and so suits any mesh."""
        devices, given = (mesh, None) if isinstance(mesh, int) else (mesh.size, mesh)
        options, limit = program.options, program.memory_limit
        return Tracings(options, program.hardware, limit, devices, given, lambda _: program)

    @staticmethod
    def named(options: Options, arguments: Arguments, devices: int, axes: NamedAxes) -> Tracings:
        """A function that names axes may read their sizes, so it is traced for each mesh."""
        programs: dict[tuple[tuple[str, int], ...], Program] = {}
        reset = compat.shard_map_resetter()

        def program_on(sizes: Mapping[str, int]) -> Program:
            key, free = tuple(sizes.items()), [None] * len(arguments.arrays)
            if key not in programs:
                try:
                    programs[key] = Program(options, arguments, meshes.from_sizes(sizes), free)
                except ShardplanError:
                    raise
                except Exception as error:  # it has traced before, so these sizes are the cause
                    raise ShardplanError(
                        f"{options.name} cannot be traced on the mesh {dict(sizes)}: {error!r}. "
                        "Give `mesh` the sizes that it was written for."
                    ) from error
                finally:
                    reset()
            return programs[key]

        hardware = target_of(options, arguments, devices).hardware
        limit = options.memory_limit or int(hardware.memory)
        return Tracings(options, hardware, limit, devices, None, program_on, axes)
