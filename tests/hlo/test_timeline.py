"""Final HLO as the TPU compiler spells it. ``benchmarks/tpu_judge.py`` reads the real one's."""

import dataclasses

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hardware.network import Network
from shardplan.hlo.timeline import timeline
from shardplan.sharding.axes import mesh_axes
from tests.helpers import shaped

MESH = mesh_axes({"x": 2, "y": 4})
CHIP = sp.Hardware(1e14, 2**34, 1e12, 1e6, 0, name="tpu-v5e")  # 1.5 GHz, and 1 ms a kilobyte
ROWS = "channel_id=1, replica_groups={{0,1,2,3},{4,5,6,7}}"
GATHER = f"f32[1000] all-gather(%p), {ROWS}"  # 3 ms


def cycles(milliseconds):
    return f'backend_config={{"estimated_cycles":"{int(1.5e6 * milliseconds)}"}}'


def computation(name, *lines):
    body = "".join(f"  {line}\n" for line in ("%p = f32[250] parameter(0)", *lines))
    return f"{name} (p: f32[250]) -> f32[250] {{\n{body}}}\n"


def milliseconds(*computations):
    text = "HloModule m, num_partitions=8\n" + computation("%light", "%n = f32[250] negate(%p)")
    rows = timeline(text + "".join(computations), MESH, Network(CHIP, MESH))
    return {r.kind: (round(1e3 * r.seconds, 3), round(1e3 * r.hidden_seconds, 3)) for r in rows}


def test_a_fused_collective_is_hidden_by_the_kernels_that_carry_it():
    found = milliseconds(
        computation("%begin", f"%g = {GATHER}"),
        computation("%async_collective_fusion.1", f"%g = {GATHER}"),
        computation("%end", f"%g = {GATHER}"),
        computation(
            "ENTRY %main",
            "%async-collective-start = f32[250] fusion(%p), calls=%begin",
            "%k = f32[250] fusion(%async-collective-start), calls=%async_collective_fusion.1, "
            + cycles(2),
            "%async-collective-done = f32[1000] fusion(%k), calls=%end",
        ),
    )
    assert found == {"kernel": (2, 0), "all-gather": (1, 2)}


def test_permutes_in_opposite_directions_run_at_once():
    def both_ways(back):
        return computation(
            "ENTRY %main",
            "%a = f32[250] collective-permute-start(%p), source_target_pairs={{0,1},{1,2}}",
            f"%b = f32[250] collective-permute-start(%p), source_target_pairs={back}",
            "%c = f32[250] collective-permute-done(%a)",
            "%d = f32[250] collective-permute-done(%b)",
            f"%k = f32[250] fusion(%c, %d), calls=%light, {cycles(1)}",
        )

    assert milliseconds(both_ways("{{1,0},{2,1}}"))["collective-permute"][0] == 1
    assert milliseconds(both_ways("{{0,1},{1,2}}"))["collective-permute"][0] == 2


@pytest.mark.parametrize(
    ("callee", "kind", "blocked"),
    [("all-reduce-scatter.3", "reduce-scatter", 7.5), ("fused", "all-reduce", 15)],
)
def test_a_blocking_reduction_in_a_loop(callee, kind, blocked):
    found = milliseconds(
        computation(f"%{callee}", f"%r = f32[250] all-reduce(%p), {ROWS}"),
        computation(
            "%body",
            f"%r = f32[250] fusion(%p), calls=%{callee}",
            f"%k = f32[250] fusion(%r), calls=%light, {cycles(1)}",
        ),
        computation(
            "ENTRY %main",
            "%w = f32[250] while(%p), condition=%light, body=%body, "
            'backend_config={"known_trip_count":{"n":"10"}}',
        ),
    )
    assert found == {"kernel": (10, 0), kind: (blocked, 0)}


def test_other_backends_give_no_times_and_a_report_shows_those_that_it_has():
    report = sp.jit(jnp.sum, mesh={"x": 8}, in_shardings=P("x")).verify(shaped(64))
    assert report.compiled_seconds is None and "step time" not in repr(report)
    text = computation("ENTRY %main", f"%k = f32[250] negate(%p), {cycles(2)}")
    timed = dataclasses.replace(report, times=timeline(text, MESH, Network(CHIP, MESH)))
    assert timed.compiled_seconds == pytest.approx(2e-3)
    assert "step time" in repr(timed) and "as the compiler estimates" in repr(timed)
