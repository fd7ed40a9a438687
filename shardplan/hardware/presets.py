"""Known chips, and attached ones. docs/internals/cost-model.md gives each figure's source."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardplan import compat
from shardplan.errors import ShardplanError
from shardplan.hardware.description import Hardware
from shardplan.hardware.topology import slice_coords

_GIB = 2**30
_GPU_SHARE = 0.75
"""How much of a GPU's memory JAX takes by default."""
_CACHE_LINE = 64
"""The bytes that a GPU moves for an access, however few it needs."""
_OF_EIGHT = 2e12 / 8
"""A GPU's share of the host's memory in a usual server."""

# Fitted by ``benchmarks.published_steps``. A chip without published steps takes a relative's.
_AS_V5E: dict[str, Any] = {"efficiency": 0.84}
_AS_V5P: dict[str, Any] = {"efficiency": 0.88}
_AS_V6E = {"efficiency": 0.63, "tile": (8, 256, 256)}
_AS_A100: dict[str, Any] = {"efficiency": 0.73, "kernel_efficiency": 0.32}
_AS_H100 = {"efficiency": 0.61, "kernel_efficiency": 0.18}


def _tpu(name: str, tflops: float, int8: float, *rates: float, **more: Any) -> Hardware:
    gib, memory_tb, link_gb, scale_out_gb, host_gb = rates
    flops = _in_passes(tflops * 1e12) | {"int8": int8 * 1e12}
    if int8 > tflops:
        flops["int4"] = int8 * 2e12
    more.setdefault("tile", (8, 128, 128))
    return Hardware(
        flops,
        gib * _GIB,
        memory_tb * 1e12,
        link_gb * 1e9,
        1e-6,
        name=name,
        scale_out_bandwidth=scale_out_gb * 1e9,
        host_bandwidth=host_gb * 1e9,
        memory_model="tpu",
        overlap=None,
        index_latency=4e-9,
        **more,
    )


def _in_passes(rate: float) -> dict[str, float]:
    """A TPU multiplies float32 in one, three or six passes of bfloat16."""
    return {"bfloat16": rate, "float32:high": rate / 3, "float32:highest": rate / 6}


_FP8 = ("float8_e4m3fn", "float8_e5m2")
_AMD_FP8 = ("float8_e4m3fnuz", "float8_e5m2fnuz")


def _gpu(
    name: str, tflops: float, *rates: float, fp8: Sequence[str] = _FP8, **more: Any
) -> Hardware:
    gb, memory_tb, link_gb, scale_out_gb, host_gb = rates
    # At default precision float32 runs as TF32, at half the rate.
    flops = {"bfloat16": tflops * 1e12, "float32": tflops * 0.5e12, "int8": tflops * 2e12}
    flops["float32:highest"] = tflops * 1e12 / 16  # without the tensor cores
    more = {"domain": 8, "round_latency": 5e-6, "host_memory": _OF_EIGHT} | _AS_H100 | more
    return Hardware(
        flops | dict.fromkeys(fp8, tflops * 2e12),
        _GPU_SHARE * gb * 1e9,
        memory_tb * 1e12,
        link_gb * 1e9,
        10e-6,
        name=name,
        scale_out_bandwidth=scale_out_gb * 1e9,
        host_bandwidth=host_gb * 1e9,
        memory_model="gpu",
        overlap=None,
        tile=(8, 16, 64),
        index_latency=_CACHE_LINE / (memory_tb * 1e12),
        **more,
    )


_CUBES = {"torus": 3, "wraparound": 4}
_SQUARE = {"torus": 2, "wraparound": 16, "domain": 256}
_V4 = _CUBES | _AS_V5P | {"host_memory": 100e9, "domain": 4096}
_V5E = _SQUARE | _AS_V5E | {"host_memory": 48e9}
_V5P = _CUBES | _AS_V5P | {"host_memory": 112e9, "domain": 8960}
_V6E = _SQUARE | _AS_V6E | {"host_memory": 180e9}
_AMPERE: dict[str, Any] = {"fp8": (), **_AS_A100}
_TPU7X = replace(  # each device has half of a chip, and of its links
    _tpu("tpu7x", 1155, 1155, 94.75, 3.7, 45, 6.25, 16, domain=18432, **_CUBES, **_AS_V6E),
    flops=_in_passes(1155e12) | dict.fromkeys(_FP8, 2300e12),
    host_memory=120e9,
    devices_per_chip=2,
    round_latency=5.8e-6,
)

# TFLOP/s (and a TPU's int8 rate), memory and its TB/s, then GB/s of a link, of scale-out and of the
# host link.
PRESETS: dict[str, Hardware] = {
    hardware.name: hardware
    for hardware in (
        _tpu("tpu-v4", 275, 275, 30.75, 1.2, 45, 6.25, 16, **_V4),
        _tpu("tpu-v5e", 197, 394, 15.75, 0.81, 45, 3.125, 15, **_V5E),
        _tpu("tpu-v5p", 459, 918, 95.74, 2.8, 90, 6.25, 15, **_V5P),
        _tpu("tpu-v6e", 920, 1840, 31.25, 1.6, 90, 12.5, 32, **_V6E),
        _TPU7X,
        _gpu("a100", 312, 80, 2.0, 300, 25, 27, **_AMPERE),
        _gpu("a100-40gb", 312, 40, 1.555, 300, 25, 27, host_memory=125e9, **_AMPERE),
        _gpu("a100-pcie", 312, 80, 1.94, 27, 12.5, 27, host_memory=125e9, **_AMPERE),
        _gpu("a100-pcie-40gb", 312, 40, 1.555, 27, 12.5, 27, host_memory=125e9, **_AMPERE),
        _gpu("h100", 990, 80, 3.35, 370, 50, 55, bulk_latency=66e-6),
        _gpu("h100-pcie", 756, 80, 2.0, 55, 12.5, 55, host_memory=125e9),
        _gpu("h100-nvl", 835, 94, 3.9, 300, 25, 55, domain=2, host_memory=125e9),
        _gpu("h200", 990, 141, 4.8, 370, 50, 55),
        _gpu("h200-nvl", 835, 141, 4.8, 300, 25, 55, domain=2, host_memory=125e9),
        _gpu("gh200", 990, 96, 4.0, 370, 25, 360, domain=4, host_memory=120e9),
        _gpu("gh200-141gb", 990, 141, 4.8, 370, 25, 360, domain=4, host_memory=120e9),
        _gpu("b200", 2250, 180, 8.0, 900, 50, 55),
        _gpu("b300", 2250, 288, 8.0, 900, 100, 55),
        _gpu("gb200", 2500, 186, 8.0, 900, 50, 360, domain=72, host_memory=240e9),
        _gpu("gb300", 2500, 288, 8.0, 900, 100, 360, domain=72, host_memory=240e9),
        _gpu("l4", 121, 24, 0.3, 27, 12.5, 27, host_memory=48e9, **_AS_A100),
        _gpu("l40s", 362, 48, 0.86, 27, 12.5, 27, host_memory=125e9, **_AS_A100),
        _gpu("mi300x", 1307, 192, 5.3, 448, 50, 55, fp8=_AMD_FP8),
        Hardware(2e10, 16 * _GIB, 4e9, 1e9, 50e-6, name="cpu", memory_model="cpu"),
    )
}

GENERIC = Hardware(1e14, 2**50, 1e12, 5e10, 5e-6, name="generic", scale_out_bandwidth=12.5e9)
"""For a device that no preset matches. A guess at its memory must not refuse a program."""

_ALIASES = dict.fromkeys(("7x", "v7x", "tpu-7x", "tpu-v7x"), "tpu7x")
_KINDS = {
    r"v5 ?(lite|e)": "tpu-v5e",
    r"v6 ?(lite|e)": "tpu-v6e",
    r"tpu v5": "tpu-v5p",
    r"tpu v4$": "tpu-v4",
    r"tpu ?7x?$": "tpu7x",
    r"\ba100\b.*pcie.40gb": "a100-pcie-40gb",
    r"\ba100\b.*pcie": "a100-pcie",
    r"\ba100-sxm4-40gb": "a100-40gb",
    r"\bh100 pcie": "h100-pcie",
    r"\bh100 nvl": "h100-nvl",
    r"\bh200 nvl": "h200-nvl",
    r"\bgh200 14\dg": "gh200-141gb",
    **{rf"\b{name}\b": name for name in PRESETS},
}
"""Patterns of ``device_kind``. The first that matches counts."""


def for_device_kind(kind: str) -> Hardware:
    names = (name for pattern, name in _KINDS.items() if re.search(pattern, kind.lower()))
    preset = PRESETS.get(next(names, ""), GENERIC)
    profile = re.search(r"mig (\d)[cg]\.(?:\dg\.)?(\d+)gb", kind.lower())
    return _mig(preset, *map(int, profile.groups())) if profile else preset


def _mig(whole: Hardware, sevenths: int, gb: int) -> Hardware:
    """A part of a GPU. Parts reach one another only through the host."""
    memory = _GPU_SHARE * gb * 1e9
    if not isinstance(whole.flops, Mapping):
        return replace(whole, memory=memory)
    return replace(
        whole,
        name=f"{whole.name} (MIG {sevenths}g.{gb}gb)",
        flops={dtype: rate * sevenths / 7 for dtype, rate in whole.flops.items()},
        memory=memory,
        memory_bandwidth=whole.memory_bandwidth * min(1, memory / whole.memory),
        link_bandwidth=whole.host_bandwidth * sevenths / 7,
        host_memory=whole.host_memory and whole.host_memory * sevenths / 7,
    )


def resolve(hardware: Hardware | str) -> Hardware:
    """A ``Hardware``, a preset's name, or a TPU slice such as ``"v5p:4x4x4"``."""
    if isinstance(hardware, Hardware):
        return hardware
    chip, _, shape = str(hardware).lower().partition(":")
    preset = PRESETS.get(_ALIASES.get(chip, chip)) or PRESETS.get(f"tpu-{chip}")
    if preset is None:
        raise ShardplanError(
            f"hardware: {hardware!r} is not a preset. Use one of {', '.join(PRESETS)}, "
            "or describe the device with sp.Hardware(...)."
        )
    if not shape:
        return preset
    if (
        not re.fullmatch(r"[1-9]\d{0,3}(x[1-9]\d{0,3})*", shape)
        or shape.count("x") + 1 != preset.torus
    ):
        raise ShardplanError(
            f"hardware: {shape!r} is not a slice of {preset.name}. Write v4, v5p and TPU7x slices "
            'like "v5p:4x4x4", and v5e and v6e slices like "v5e:16x16".'
        )
    return replace(preset, name=f"{preset.name}:{shape}", torus=tuple(map(int, shape.split("x"))))


def for_devices(devices: Sequence[Any]) -> Hardware:
    """The preset for their kind, with what they say of their memory and their slices."""
    hardware = for_device_kind(devices[0].device_kind)
    slices = Counter(map(compat.slice_of, devices))
    is_bridged = hardware.name.endswith("-nvl")  # slice_index shows the host, not the pair
    if hardware.torus and hasattr(devices[0], "coords"):
        box = (slice_coords(devices).max(axis=0) + 1)[: int(str(hardware.torus))]
        hardware = resolve(f"{hardware.name}:{'x'.join(map(str, box))}")
    elif hardware.scale_out_bandwidth and hasattr(devices[0], "slice_index") and not is_bridged:
        largest = max(slices.values())
        hardware = replace(
            hardware, domain=largest if len(slices) > 1 else max(largest, hardware.domain)
        )
    return with_reported_memory(hardware, devices)


def with_reported_memory(hardware: Hardware, devices: Sequence[Any]) -> Hardware:
    limits = []
    for device in devices:
        # Those of other processes, and compile-only ones, cannot be asked.
        with contextlib.suppress(RuntimeError, AttributeError):
            limits.append((device.memory_stats() or {}).get("bytes_limit"))
    limit = min(filter(None, limits), default=None)
    if limit is None:
        return hardware
    if len({getattr(device, "process_index", 0) for device in devices}) > 1:
        limit -= limit % (_GIB // 4)  # hosts can differ by a little, and must plan alike
    return replace(hardware, memory=limit)
