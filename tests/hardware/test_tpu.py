"""The TPU compiler is a stand-in here. ``benchmarks/tpu_compile.py`` runs the real one."""

import importlib.util
import os
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

import shardplan as sp


@pytest.mark.parametrize(
    ("topology", "mesh", "cause"),
    [
        ("tpu-v5p", {"x": 64}, "not a TPU slice"),
        ("v5p:4x4", {"x": 16}, "not a slice of tpu-v5p"),
        ("v5p:4x4x4", {"x": 8}, "has 64 chips"),
        ("v5p:4x4x4", 64, "by axis name"),
    ],
)
def test_a_wrong_slice_or_mesh_is_refused(topology, mesh, cause):
    with pytest.raises(sp.ShardplanError, match=cause):
        sp.tpu_mesh(topology, mesh)


def test_without_the_compiler_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(sp.ShardplanError, match=r"jax\[tpu\]"):
        sp.tpu_mesh("v5e:2x4", {"x": 8})


def test_the_compiler_is_told_not_to_look_for_a_slice_before_it_loads(monkeypatch):
    seen = {}

    def load(topology, platform):
        seen.update(os.environ, topology=topology)
        return SimpleNamespace(devices=jax.devices())

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(topologies, "get_topology_desc", load)
    with (
        mock.patch.dict(os.environ, TPU_SKIP_MDS_QUERY="0"),
        mock.patch.object(jax.config, "update"),
    ):
        mesh = sp.tpu_mesh("TPU-v5e:2x4", {"x": 4, "y": 2})
    assert dict(mesh.shape) == {"x": 4, "y": 2}
    expected = {
        "topology": "v5e:2x4",
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    }
    assert expected.items() <= seen.items()
