"""Predicted against compiled wire bytes and peak memory, on 64 simulated CPU devices.

Each workload is pinned as its usual expert pins it, and planned by propagation.
"""

from __future__ import annotations

import sys

import jax
from rich.console import Console
from rich.table import Table

from benchmarks import compiling
from shardplan import hlo
from shardplan.decorator import Planned
from shardplan.units import format_bytes
from tests.support import workloads
from tests.support.workloads import Workload
from tests.support.workloads.pinned import pinned

WIRE_TOLERANCE, MEMORY_TOLERANCE = 0.05, 0.25


def figures(step: Planned, work: Workload) -> list[tuple[float, float]]:
    """Predicted and compiled: the wire bytes, then the peak memory."""
    cost = step.plan(*work.args).cost
    program = compiling.compile_program(step.lower(*work.args))
    sent = sum(each.wire_bytes * each.count for each in hlo.collectives(program.hlo))
    return [(cost.wire_bytes, sent), (cost.peak_memory, program.peak_memory)]


def main() -> None:
    parser = compiling.arguments(__doc__)
    parser.add_argument("--all-experts", action="store_true")
    parser.add_argument(
        "--boundary-only", action="store_true", help="leave out the activation constraints"
    )
    options = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 64)
    columns = ("predicted", "compiled", "ratio")
    table = Table(
        "", "pins", *(f"{what}\n{c}" for what in ("wire", "peak") for c in columns), box=None
    )
    failed = False
    for name in options.only:
        work = workloads.load(name)
        for expert in work.experts[: None if options.all_experts else 1]:
            step, cells = pinned(work, expert, constraints=not options.boundary_only), []
            tolerances = WIRE_TOLERANCE, MEMORY_TOLERANCE
            for (predicted, compiled), tolerance in zip(figures(step, work), tolerances):
                ratio = predicted / compiled
                cells += [format_bytes(predicted), format_bytes(compiled), f"{ratio:.3f}"]
                failed |= abs(ratio - 1) > tolerance
            table.add_row(name, expert.name, *cells)
    Console(width=120).print(table)
    sys.exit(failed)


if __name__ == "__main__":
    main()
