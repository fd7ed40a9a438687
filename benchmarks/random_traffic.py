"""Random pinned programs: one device's values, the predicted bytes, and less traffic than jax.jit.

python -m benchmarks.random_traffic [--count 200] [--first 0] [--search]
"""

from __future__ import annotations

import argparse
import math
import sys
from typing import Any

import jax

import shardplan as sp
from shardplan import hlo
from shardplan.hardware import meshes
from shardplan.hlo import dump
from tests.support.forced import QUICK_COMPILE
from tests.support.random_programs import generate
from tests.support.random_traffic import Outcome, one_device, planned
from tests.support.traffic import baselines, comparison, compile_and_count, use_devices

MARGIN = 1.05
MOST_WORSE = 0.01
"""The share of programs that may move more than MARGIN times what jax.jit moves."""


def plain_bytes(seed: int) -> float:
    return compile_and_count(lowered_by_jit(generate(seed)))[1]


def lowered_by_jit(program: Any) -> jax.stages.Lowered:
    pins: Any = {"in_shardings": program.in_shardings, "out_shardings": program.out_shardings}
    with jax.set_mesh(meshes.require_devices(meshes.from_sizes(program.mesh), "jax.jit")):
        return jax.jit(program.fn, **pins).lower(*program.args)


def is_worse(outcome: Outcome, plain: float | None) -> bool:
    return plain is not None and outcome.compiled > MARGIN * plain + 1e-6


def explain(program: Any, *, search: bool) -> None:
    """Print each of our collectives that jax.jit has no equal of, and the reverse."""
    text = dump.partitioned_hlo(lowered_by_jit(program), QUICK_COMPILE)[1]
    theirs = [(c.kind, c.wire_bytes, c.count) for c in hlo.collectives(text)]
    ours, as_shardy = (
        sp.jit(program.fn, **program.options, search=search, reversed_dims=choice).plan(
            *program.args
        )
        for choice in ("block", "permute")
    )
    for c in ours.collectives:
        if (c.kind, c.wire_bytes, c.count) in theirs:
            theirs.remove((c.kind, c.wire_bytes, c.count))
        else:
            print(f"    only ours: {c.count} x {c.kind} of {c.wire_bytes:,.0f}: {c.reason}")
    for kind, size, count in theirs:
        print(f"    only jax.jit's: {count} x {kind} of {size:,.0f}")
    sent = [sum(c.wire_bytes * c.count for c in plan.collectives) for plan in (ours, as_shardy)]
    if sent[1] < sent[0]:
        print(f'    with reversed_dims="permute", which is what jax.jit does: {sent[1]:,.0f}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--search", action="store_true", help="also run each program searched")
    options = parser.parse_args()
    use_devices(8)
    modes = {"propagated": False} | ({"searched": True} if options.search else {})
    rows: dict[str, list[tuple[Outcome, float | None]]] = {mode: [] for mode in modes}
    seeds = range(options.first, options.first + options.count)
    for seed, plain in zip(seeds, baselines(plain_bytes, seeds)):
        program = generate(seed)
        expected = one_device(program)
        for mode, search in modes.items():
            outcome = planned(program, expected, search=search)
            rows[mode].append((outcome, plain))
            notes = list(outcome.faults)
            if not math.isclose(outcome.predicted, outcome.compiled):
                notes.append(f"predicted {outcome.predicted:,.0f}")
            if plain is None or outcome.compiled > plain + 1e-6:
                notes.append("jax.jit fails" if plain is None else f"jax.jit moves {plain:,.0f}")
            if notes:
                print(f"{seed} {mode}: {outcome.compiled:,.0f}; {'; '.join(notes)}", flush=True)
            if is_worse(outcome, plain):
                explain(program, search=search)
        jax.clear_caches()
    verdicts = [summarize(mode, found) for mode, found in rows.items()]
    sys.exit(not all(verdicts))


def summarize(mode: str, rows: list[tuple[Outcome, float | None]]) -> bool:
    """Print the totals, and say whether all values are right and the traffic is lower."""
    is_lower, totals = comparison([(outcome.compiled, plain) for outcome, plain in rows])
    right = sum(not outcome.faults for outcome, _ in rows)
    exact = sum(math.isclose(outcome.predicted, outcome.compiled) for outcome, _ in rows)
    worse = sum(is_worse(*row) for row in rows)
    print(
        f"{mode}: of {len(rows)} programs, {right} give one device's values and {exact} compile to "
        f"the predicted bytes. {totals} Over {MARGIN - 1:.0%} higher in {worse}."
    )
    # A search minimises time, and may well send more to compute less.
    return (
        right == len(rows) and is_lower and (mode == "searched" or worse <= MOST_WORSE * len(rows))
    )


if __name__ == "__main__":
    main()
