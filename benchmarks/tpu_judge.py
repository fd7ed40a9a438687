"""Searched plans beside the two best experts, all judged by the TPU compiler's final HLO.

python -m benchmarks.tpu_judge [NAME ...] [--slice v5e:8x8] [--held-out] [--lines]

It needs jax[tpu] and no TPU. Compiled programs are cached; a training step takes minutes.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from typing import NamedTuple

import shardplan as sp
from benchmarks.compiling import Program
from benchmarks.tpu_cases import HELD_OUT, TUNED, Case, compiled, compiled_expert, ranked_experts
from shardplan.hardware import presets
from shardplan.hardware.network import Network
from shardplan.hlo.timeline import CompiledTime, timeline
from shardplan.sharding.axes import mesh_axes
from shardplan.units import format_bytes, format_seconds

MOST_SLOWDOWN, MOST_MEAN = 1.02, 0.95
MOST_MEMORY, WORTH_THE_MEMORY = 1.5, 0.95
PEAK_TOLERANCE = 0.15


class Judged(NamedTuple):
    name: str
    rows: tuple[CompiledTime, ...]
    peak: int

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)


def judged(name: str, program: Program | None, case: Case, mesh: dict[str, int]) -> Judged | None:
    """None if the compiler ran out of memory."""
    if program is None:
        return None
    (text, peak), axes = program, mesh_axes(mesh)
    rows = timeline(text, axes, Network(presets.resolve(case.slice), axes))
    assert rows is not None and peak is not None
    return Judged(name, rows, peak)


def show(found: Judged, lines: bool) -> None:
    blocked = sum(row.seconds for row in found.rows if not row.kind.startswith("kernel"))
    print(
        f"  {found.name:44} {format_seconds(found.seconds):>10}, {blocked / found.seconds:4.0%} "
        f"blocked, {format_bytes(found.peak):>10}",
        flush=True,
    )
    for row in found.rows[:12] if lines else ():
        print(f"      {format_seconds(row.seconds):>10}  {row.kind:20} {row.source}")


def compare(case: Case, lines: bool) -> tuple[float, bool]:
    """The searched plan's time over the best expert's, and whether it meets the other targets."""
    work = case.workload()
    best_two = ranked_experts(case, work)[:2]
    print(f"{case.name} on {case.slice}")
    programs = ((expert, compiled_expert(case, work, expert, {})) for expert in best_two)
    experts = [found for e, p in programs if (found := judged(e.name, p, case, dict(e.mesh)))]
    steps = (
        sp.jit(
            work.fn,
            mesh=sp.tpu_mesh(case.slice, mesh),
            search=True,
            hardware=case.slice,
            donate_argnums=work.donate_argnums,
        )
        for mesh in {tuple(e.mesh.items()): e.mesh for e in best_two}.values()
    )
    step = min(steps, key=lambda step: step.plan(*work.args).cost.seconds)
    plan = step.plan(*work.args)
    name = f"searched, predicted {format_seconds(plan.cost.seconds)}"
    ours = judged(name, compiled(step.lower(*work.args), case, {}), case, dict(plan.mesh.shape))
    if ours is None or not experts:
        sys.exit(f"{case.name}: {'no expert' if ours else 'the searched plan'} fits the chip.")
    for found in (*experts, ours):
        show(found, lines)
    best = min(experts, key=lambda found: found.seconds)
    time, memory = ours.seconds / best.seconds, ours.peak / best.peak
    peak = plan.cost.peak_memory / ours.peak
    print(f"  time {time:.2f}, memory {memory:.2f}; predicted peak over compiled {peak:.2f}")
    is_frugal = memory <= MOST_MEMORY or time <= WORTH_THE_MEMORY
    return time, time <= MOST_SLOWDOWN and is_frugal and abs(peak - 1) <= PEAK_TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(TUNED | HELD_OUT)}")
    parser.add_argument("--slice", default="v5e:8x8")
    parser.add_argument("--held-out", action="store_true", help="run the sizes not tuned on")
    parser.add_argument("--lines", action="store_true", help="list each program's longest lines")
    options = parser.parse_args()
    sp.tpu_mesh(options.slice, {"all": 64})  # before anything touches a device
    names = options.names or list(HELD_OUT if options.held_out else TUNED)
    times, passes = zip(*(compare(Case(name, options.slice), options.lines) for name in names))
    mean = statistics.geometric_mean(times)
    print(f"Geometric mean {mean:.2f}; {sum(passes)} of {len(passes)} meet the other targets.")
    sys.exit(not (all(passes) and mean <= MOST_MEAN))


if __name__ == "__main__":
    main()
