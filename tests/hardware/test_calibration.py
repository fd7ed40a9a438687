import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.hardware import calibration, presets
from tests.helpers import shaped


def test_the_attached_devices_are_measured(monkeypatch):
    monkeypatch.setattr(calibration, "_CPU", calibration._Sizes(16, 2**12, 2**12))
    hardware = sp.calibrate(seconds=0.001)
    assert hardware.name == "cpu (calibrated)" and hardware.link_latency > 0
    assert sp.jit(jnp.dot, mesh={"x": 8}, hardware=hardware).plan(*[shaped(8, 8)] * 2).cost.seconds


def pretend(monkeypatch, preset):
    """Devices of this kind, on which any step takes 10 us and 1 ns for each element."""
    monkeypatch.setattr(presets, "for_devices", lambda devices: preset)
    monkeypatch.setattr(
        calibration._Bench, "_time", lambda self, step, start: seconds(jax.eval_shape(start).size)
    )


def seconds(elements):
    return 10e-6 + 1e-9 * elements


@pytest.mark.parametrize(
    ("preset", "mesh"),
    [
        (presets.resolve("h100"), {"x": 8}),
        (presets.resolve("v5e:2x4"), {"x": 8}),
        (dataclasses.replace(presets.resolve("h100"), domain=4), {"x": 2, "y": 4}),
    ],
)
def test_the_cost_model_then_predicts_the_timed_all_reduce(monkeypatch, preset, mesh):
    pretend(monkeypatch, preset)
    hardware = sp.calibrate()
    assert hardware.flops["float32"] == pytest.approx(2 * 256**3 / seconds(256**2))
    assert hardware.memory_bandwidth == pytest.approx(2 * 2**25 / seconds(2**23))
    for axis, size in mesh.items():
        pins = {"in_shardings": P(axis), "out_shardings": P()}
        f = sp.jit(lambda x: x.sum(0), mesh=mesh, hardware=hardware, **pins)
        (collective,) = f.plan(shaped(64 * size, 256, 1024)).collectives
        assert collective.seconds == pytest.approx(seconds(256 * 1024), rel=0.01)


def test_rates_that_are_not_timed_keep_their_ratios(monkeypatch):
    pretend(monkeypatch, preset := presets.resolve("h100"))
    hardware = sp.calibrate()
    ratios = [
        hardware.flops[key] / hardware.flops["bfloat16"] for key in ("int8", "float32:highest")
    ]
    assert ratios == pytest.approx([2, 1 / 16])
    assert hardware.kernel_efficiency == pytest.approx(preset.kernel_efficiency / preset.efficiency)


def test_a_bad_duration_is_refused():
    with pytest.raises(sp.ShardplanError, match="seconds is 0"):
        sp.calibrate(seconds=0)
