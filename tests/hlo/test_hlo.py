import inspect
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from shardplan import hlo
from shardplan.errors import ShardplanError
from shardplan.hlo import dump


def on(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()[:8]).reshape(4, 2), ("x", "y")), P(*spec))


def lower(fn, shardings, out, *shapes, **options):
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    return jax.jit(fn, in_shardings=shardings, out_shardings=out, **options).lower(*args)


def summary(text):
    return [(c.kind, c.devices, c.wire_bytes, c.count) for c in hlo.collectives(text)]


def compiled_summary(*args):
    return summary(dump.partitioned_hlo(lower(*args))[1])


def module(*lines):
    body = "\n  ".join(("%p = f32[16]{0} parameter(0)", *lines))
    return f"HloModule m, num_partitions=8\n\nENTRY %main (p: f32[16]) -> f32[] {{\n  {body}\n}}\n"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (("x",), (), ("all-gather", 4, 768, 1)),
        (("x",), (None, "x"), ("all-to-all", 4, 192, 1)),
        ((("x", "y"),), (("y", "x"),), ("collective-permute", 3, 128, 1)),
    ],
)
def test_reshards(before, after, expected):
    assert compiled_summary(lambda x: x * 2, on(*before), on(*after), (16, 32)) == [expected]


@pytest.mark.parametrize(
    ("out", "expected"),
    [((), ("all-reduce", 4, 768, 1)), (("x",), ("reduce-scatter", 4, 384, 1))],
)
def test_partial_sums(out, expected):
    shardings = (on(None, "x"), on("x"))
    assert compiled_summary(jnp.dot, shardings, on(*out), (16, 512), (512, 16)) == [expected]


def test_nested_loops_multiply_and_the_source_is_the_users():
    def inner(x, _):
        return x + x.sum(0), None

    def outer(x, _):
        return jax.lax.scan(inner, x, length=3)[0], None

    lowered = lower(lambda x: jax.lax.scan(outer, x, length=5)[0], on("x"), on("x"), (16, 32))
    compiled, text = dump.partitioned_hlo(lowered)
    (found,) = hlo.collectives(text)
    assert (found.count, found.source) == (
        15,
        f"test_hlo.py:{inspect.getsourcelines(inner)[1] + 1}",
    )
    assert [c.count for c in hlo.collectives(compiled.as_text())] == [15]


def test_an_unknown_loop_counts_once_and_every_branch_is_listed():
    def step(x, n):
        x = jax.lax.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, c[1] + c[1].sum(0)), (0, x))
        return jax.lax.cond(n > 0, lambda x: x - x.max(0), lambda x: x - x.min(0), x[1])

    found = compiled_summary(step, (on("x"), on()), on("x"), (16, 32), ())
    assert [(kind, count) for kind, _, _, count in found] == [("all-reduce", 1)] * 3


@pytest.mark.parametrize(
    ("groups", "devices"),
    [
        ("{}", 8),
        ("{{0,1},{2,3},{4,5},{6,7}}", 2),
        ("[2,4]<=[4,2]T(1,0)", 4),
        ("mesh['x'=4,'y'=2] {'y'}", 2),
        ("mesh['x'=4,'y'=2] {'x':(1)2,'y'}", 4),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'a'}", 4),
    ],
)
def test_replica_group_spellings(groups, devices):
    line = (
        f"ROOT %g = f32[{16 * devices}] all-gather(%p), replica_groups={groups}, dimensions={{0}}"
    )
    assert summary(module(line)) == [("all-gather", devices, 64 * (devices - 1), 1)]


def test_an_unknown_spelling_is_refused():
    with pytest.raises(ShardplanError, match="replica groups"):
        hlo.collectives(module("ROOT %r = f32[16] all-reduce(%p), replica_groups=ring(8)"))


def test_dead_and_lonely_collectives_move_nothing():
    text = module(
        "%dead = f32[16] all-reduce(%p), replica_groups={}",
        "%self = f32[16] collective-permute(%p), source_target_pairs={{0,0},{1,1}}",
        "ROOT %r = f32[16] all-reduce(%self), replica_groups=[8,1]<=[8]",
    )
    assert summary(text) == []


def test_tuples_and_asynchronous_pairs():
    text = module(
        "%t = (f32[16]{0}, /*index=1*/f32[16]{0}) all-to-all(%p, %p), replica_groups=[4,2]<=[8]",
        "%s = (f32[16]{0:T(128)}, f32[32]{0}) all-gather-start(%t#1), replica_groups=[4,2]<=[8]",
        "ROOT %d = f32[32]{0} all-gather-done(%s)",
    )
    assert summary(text) == [("all-to-all", 2, 64, 1), ("all-gather", 2, 64, 1)]


@pytest.mark.parametrize(
    ("index", "root", "expected"),
    [
        ("partition-id()", "%s", [("reduce-scatter", 2, 32, 1), ("all-reduce", 4, 48, 1)]),
        ("partition-id()", "%s, %r", [("all-reduce", 8, 112, 1)]),
        ("constant(3)", "%s", [("all-reduce", 8, 112, 1)]),
    ],
)
def test_an_all_reduce_is_scattered_only_if_each_device_keeps_its_own_part(index, root, expected):
    text = module(
        "%r = f32[16] all-reduce(%p), replica_groups={}",
        f"%i = u32[] {index}",
        "%s = f32[8] dynamic-slice(%r, %i), dynamic_slice_sizes={8}",
        f"ROOT %t = (f32[8]) tuple({root})",
    )
    assert summary(text) == expected


def test_a_program_that_was_compiled_before_is_dumped_again():
    lowered = lower(lambda x: x * 3, on("x"), on(), (16, 32))
    lowered.compile()
    for _ in range(2):  # the final HLO would have twice the bytes, in float32
        assert summary(dump.partitioned_hlo(lowered)[1]) == [("all-gather", 4, 768, 1)]


def test_the_persistent_cache_does_not_hide_the_dump(tmp_path):
    script = f"""
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from shardplan.hlo import dump
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
mesh = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=jax.devices("cpu"))
x = jax.ShapeDtypeStruct((8,), "float32", sharding=NamedSharding(mesh, P("x")))
lowered = jax.jit(lambda x: (x * 2).sum()).lower(x)
lowered.compile()
for _ in range(2):
    assert "fusion" not in dump.partitioned_hlo(lowered)[1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert any(tmp_path.iterdir())


def test_the_users_dump_flags_hide_nothing():
    hiding = {
        "xla_dump_hlo_module_re": "another",
        "xla_dump_hlo_pipeline_re": "another",
        "xla_dump_hlo_as_long_text": False,
        "xla_dump_disable_metadata": True,
        "xla_enable_dumping": False,
    }
    lowered = lower(lambda x: x.sum(0), on("x"), on(), (16, 32))
    plain, hidden = (hlo.collectives(dump.partitioned_hlo(lowered, o)[1]) for o in ({}, hiding))
    assert plain and hidden == plain


def test_without_a_dump_no_figures_are_given():
    compiled = lower(lambda x: x * 3, on("x"), on(), (16, 32)).compile()
    with pytest.raises(ShardplanError, match="no dump"):
        dump.partitioned_hlo(SimpleNamespace(compile=lambda compiler_options: compiled))


def test_one_of_several_gpu_processes_tunes_its_kernels_alone(monkeypatch):
    lowered = SimpleNamespace(compile=lambda compiler_options: compiler_options)
    assert dump.compile_alone(lowered, {}) == {}
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    options = dump.compile_alone(lowered, {})
    monkeypatch.undo()
    assert options == {"xla_gpu_shard_autotuning": False}
    jax.jit(jnp.sin).lower(1.0).compile(options)  # XLA refuses a name that it does not know


def test_one_device_has_no_collectives():
    _, text = dump.partitioned_hlo(jax.jit(jnp.sin).lower(jnp.ones(4)))
    assert "sine" in text
    assert hlo.collectives(text) == []


@pytest.mark.parametrize(("donated", "expected"), [((), 512), ((0,), 256)])
def test_peak_memory_is_per_device_and_counts_a_donation_once(donated, expected):
    lowered = lower(lambda x: x * 2, on("x"), on("x"), (16, 32), donate_argnums=donated)
    assert dump.peak_memory(lowered.compile()) == expected


def test_the_dump_is_found_under_the_name_that_the_tpu_compiler_gives_it():
    def compile_like_a_tpu(compiler_options):
        folder = Path(compiler_options["xla_dump_to"])
        (folder / "m.0004.after_dce.before_tpu-spmd-partitioning.txt").write_text("whole")
        (folder / "m.0005.after_tpu-spmd-partitioning.before_inliner.txt").write_text("partitioned")
        return SimpleNamespace(as_text=lambda: "final")

    assert dump.partitioned_hlo(SimpleNamespace(compile=compile_like_a_tpu))[1] == "partitioned"
