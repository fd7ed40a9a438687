"""Where a saving is replanned, applying the remedy must save just that."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import shardplan as sp
from tests.helpers import shaped
from tests.report.programs import line
from tests.support import workloads

HARDWARE = sp.Hardware(1e12, 2**34, 1e11, 1e9, 1e-6)
X = shaped(256, 256)
MYSTERY = Primitive("mystery")
MYSTERY.def_abstract_eval(lambda x: x)


def plan(fn, pins, *args, **options):
    return sp.jit(fn, mesh={"x": 8}, in_shardings=pins, hardware=HARDWARE, **options).plan(*args)


def the(kind, found):
    (finding,) = [each for each in found.findings if each.kind == kind]
    return finding


def assert_saves(finding, before, after):
    seconds = before.cost.seconds - after.cost.seconds
    memory = before.cost.peak_memory - after.cost.peak_memory
    assert max(seconds, memory) > 0
    if finding.replanned:
        assert (finding.seconds_saved, finding.memory_saved) == pytest.approx((seconds, memory))
    else:
        assert seconds <= finding.seconds_saved * 1.001


def test_a_large_replicated_argument():
    def fn(x, w):
        return x @ w

    args = shaped(8, 256), shaped(256, 4096)
    before = plan(fn, (P(), P()), *args)
    finding = the("replicated", before)
    assert 'w is replicated over "x"' in finding.cause
    assert 'P(None, "x")' in finding.remedy
    assert finding.replanned
    assert_saves(finding, before, plan(fn, (P(), P(None, "x")), *args))


def test_a_pin_that_would_save_no_memory_is_not_suggested():
    finding = the("replicated", plan(lambda w: MYSTERY.bind(w).sum(), P(), X))
    assert not finding.replanned
    assert "search=True" in finding.remedy


def test_a_large_replicated_intermediate():
    def fn(x, batch, spec=None):
        table = jnp.sort(x[:, None] * x)  # line: table
        table = table if spec is None else lax.with_sharding_constraint(table, spec)
        return table.sum() + batch.sum()

    distant = sp.Hardware(1e12, 2**34, 1e11, 1e9, link_latency=1.0)
    f = sp.jit(
        fn, mesh={"x": 8}, in_shardings=(P(), P("x")), hardware=distant, static_argnames="spec"
    )
    found = f.plan(shaped(512), shaped(8))
    finding = the("replicated", found)
    assert finding.source == line(__file__, "table")
    assert finding.memory_saved == pytest.approx(found.cost.peak_memory * 7 / 8, rel=0.01)
    after = f.plan(shaped(512), shaped(8), spec=P("x"))
    assert after.cost.peak_memory < found.cost.peak_memory / 4


def test_repeated_compute():
    def fn(x):
        return (x @ x).sum(1)  # line: square

    found = sp.jit(fn, mesh={"a": 2, "b": 4}, hardware=HARDWARE).plan(X)
    finding = the("repeated", found)
    assert finding.source == line(__file__, "square")
    assert 'The 8 devices of "a" and "b"' in finding.cause
    assert finding.seconds_saved == pytest.approx(found.cost.seconds * 7 / 8, rel=0.02)
    assert_saves(finding, found, plan(fn, None, X, search=True))


@pytest.mark.parametrize("search", [False, True])
def test_a_constraint_that_only_adds_traffic(search):
    def fn(x, spec):
        y = lax.with_sharding_constraint(jnp.sin(x), spec)  # line: stale
        return lax.with_sharding_constraint(jnp.cos(y), P("x"))

    before, after = (
        plan(fn, (P("x"),), X, spec, static_argnums=1, search=search) for spec in (P(), P("x"))
    )
    finding = the("constraint", before)
    assert finding.source == line(__file__, "stale")
    assert_saves(finding, before, after)
    assert after.findings == ()


def test_opening_the_other_dimensions_of_a_constraint():
    def fn(x, spec):
        return jnp.cos(lax.with_sharding_constraint(jnp.sin(x), spec))

    pins = {"in_shardings": (P("a", "b"),), "out_shardings": P("a", "b")}
    f = sp.jit(fn, mesh={"a": 2, "b": 4}, hardware=HARDWARE, static_argnums=1, **pins)
    before, after = (f.plan(X, P("a", rest)) for rest in (None, P.UNCONSTRAINED))
    assert "P.UNCONSTRAINED" in the("constraint", before).remedy
    assert_saves(the("constraint", before), before, after)


def test_a_size_that_nothing_divides():
    before, after = (plan(jnp.sin, None, shaped(n, 251), search=True) for n in (1001, 1008))
    finding = the("padding", before)
    assert finding.remedy == "Pad that dimension to 1008."
    saved = before.cost.peak_memory - after.cost.peak_memory
    assert saved <= finding.memory_saved <= 1.01 * saved


def test_state_that_changes_sharding_between_steps():
    def fn(state, x):
        return {"w": state["w"] + x}  # line: drift

    finding = the("drift", plan(fn, (P(), P("x")), {"w": X}, X))
    assert finding.source == line(__file__, "drift")
    assert 'state/w goes in as P() and comes back as P("x")' in finding.cause
    assert finding.remedy == 'Pin it as P("x") in in_shardings.'
    assert finding.seconds_saved == pytest.approx(1e-6 + 256 * 256 * 4 * 7 / 8 / 1e9, rel=0.02)
    assert plan(fn, (P("x"), P("x")), {"w": X}, X).findings == ()


def test_a_scan_over_a_sharded_dimension():
    def fn(stack, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, stack)[0]

    args = shaped(8, 256, 256), shaped(4096, 256)
    before = plan(fn, (P("x"), P("x")), *args)
    finding = the("scan", before)
    assert 'as P(None, "x")' in finding.remedy
    assert_saves(finding, before, plan(fn, (P(None, "x"), P("x")), *args))


def test_slices_that_cut_across_shards():
    def fused(x):
        return x[:, :128] * x[:, 128:]  # line: halves

    before = plan(fused, P(None, "x"), X)
    finding = the("split", before)
    assert finding.source == line(__file__, "halves")
    assert finding.seconds_saved == pytest.approx(before.cost.communication_seconds)
    halves = shaped(256, 128), shaped(256, 128)
    assert plan(jnp.multiply, P(None, "x"), *halves).cost.wire_bytes == 0
    stacked = plan(lambda x: x[:, 0] * x[:, 1], P(None, None, "x"), shaped(256, 2, 128))
    assert stacked.cost.wire_bytes == 0


def test_a_stencil_is_not_waste():
    assert plan(lambda x: jnp.roll(x, 1, 0) - x, P("x"), X).findings == ()


def test_a_gather_at_a_reversed_dimension():
    def fn(x):
        return jnp.sin(x[::-1])

    before = plan(fn, P("x"), X)
    finding = the("reversed", before)
    assert_saves(finding, before, plan(fn, P("x"), X, reversed_dims="permute"))


def test_arguments_pinned_against_each_other():
    def fn(a, b):
        return a + b

    before = plan(fn, (P("x"), P(None, "x")), X, X)
    assert_saves(the("conflict", before), before, plan(fn, (P("x"), None), X, X))


def test_an_operation_that_needs_a_dimension_whole():
    finding = the("gather", plan(jnp.sort, P("x"), shaped(2**16)))
    assert 'a float32[65536] is first moved from P("x") to P()' in finding.cause
    assert finding.remedy.startswith('None of its other dimensions can take "x".')
    assert finding.source.startswith("test_findings.py:")
    assert plan(jnp.sort, P("x"), shaped(8, 2**16)).cost.wire_bytes == 0


@pytest.mark.parametrize(
    ("fn", "shape"),
    [(jnp.fft.fft2, (256, 3)), (jnp.fft.rfft2, (1000, 3)), (jnp.linalg.cholesky, (256, 256))],
)
def test_a_stack_is_advised_where_every_dimension_is_worked_along(fn, shape):
    assert "stack them" in the("gather", plan(fn, P("x"), shaped(*shape))).remedy
    assert plan(fn, P("x"), shaped(8, *shape)).cost.wire_bytes == 0


INSIDE_JAX = {
    "gamma": lambda x: jax.random.gamma(jax.random.key(0), x),
    "gamma_by_rbg": lambda x: jax.random.gamma(jax.random.key(0, impl="rbg"), x),
    "solve": lambda x: jnp.linalg.solve(x, x),
    "eigh": jnp.linalg.eigh,
    "median": jnp.median,
    "map_with_a_remainder": lambda x: lax.map(jnp.sin, x, batch_size=24),
}


@pytest.mark.parametrize("name", INSIDE_JAX)
def test_waste_inside_jax_is_told_by_the_users_line_and_by_real_axes(name):
    findings = plan(INSIDE_JAX[name], P("x"), X).findings
    assert findings
    for finding in findings:
        assert finding.source.startswith("test_findings.py:")
        assert "Shard a dimension" not in finding.remedy
        text = f"{finding.cause} {finding.remedy}"
        assert not re.search(r'""|\b(over|of|take) [ .,:]', text)


def test_another_dimension_is_advised_if_there_is_one():
    finding = the("gather", plan(jnp.sort, P(None, "x"), X))
    assert finding.remedy.endswith('as P("x").')
    assert plan(jnp.sort, P("x"), X).cost.wire_bytes == 0


def test_microbatches_that_each_lie_on_one_device():
    def fn(w, x, interleaved):
        stack = x.reshape(-1, 8, 256).swapaxes(0, 1) if interleaved else x.reshape(8, -1, 256)
        return lax.scan(lambda w, rows: (w * jnp.tanh(rows @ w).sum(), None), w, stack)[0]

    before, after = (
        plan(fn, (P(), P("x")), X, shaped(4096, 256), flag, static_argnums=2)
        for flag in (False, True)
    )
    assert "swapaxes(0, 1)" in the("scan", before).remedy
    assert after.cost.seconds < before.cost.seconds and after.cost.wire_bytes < 100


def test_no_dimension_is_advised_for_a_scan_if_none_divides():
    def fn(rows):
        return lax.scan(lambda h, row: (jnp.tanh(h + row), None), jnp.zeros(251), rows)[0]

    assert "leave dimension 0 unsharded" in the("scan", plan(fn, P("x"), shaped(256, 251))).remedy
    assert plan(fn, P(), shaped(256, 251)).cost.wire_bytes == 0


def test_a_loop_whose_lanes_vote():
    halve = jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x))
    assert 'devices of "x" exchange' in the("loop-flag", plan(halve, P("x"), shaped(64))).cause
    apart = jax.shard_map(halve, in_specs=P("x"), out_specs=P("x"))
    assert plan(apart, P("x"), shaped(64)).cost.wire_bytes == 0


def test_a_generator_that_every_device_runs_whole():
    def noise(x, impl):
        return x + jax.random.normal(jax.random.key(0, impl=impl), x.shape)

    before, after = (
        plan(noise, (P("x"),), X, i, static_argnums=1) for i in ("rbg", "threefry2x32")
    )
    assert "threefry" in the("repeated", before).remedy
    assert after.cost.peak_memory < before.cost.peak_memory and after.findings == ()


def test_printing_a_sharded_array():
    assert "host" in the("gather", plan(lambda x: jax.debug.print("{}", x), P("x"), X)).cause
    assert plan(lambda x: jax.debug.print("{}", x.sum()), P("x"), X).cost.wire_bytes < 100


def test_a_callback_on_a_sharded_array():
    def on_host(x):
        return jax.pure_callback(abs, shaped(*x.shape), x)

    assert "jax.shard_map" in the("gather", plan(on_host, P("x"), X)).remedy
    on_shards = jax.shard_map(on_host, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    assert plan(on_shards, P("x"), X).cost.wire_bytes == 0


def test_a_primitive_with_no_rule():
    kernel = Primitive("row_kernel")
    kernel.def_abstract_eval(lambda x: x)
    before = plan(kernel.bind, P("x"), X)
    finding = the("no-rule", before)
    assert "register_rule('row_kernel'" in finding.remedy
    sp.register_rule("row_kernel", "(i, j) -> (i, j)")
    assert plan(kernel.bind, P("x"), X).cost.wire_bytes == 0 < before.cost.wire_bytes


def test_a_rule_is_not_advised_for_an_export_that_cannot_be_taken_apart():
    def exported(rows):
        largest = jax.jit(lambda x: lax.approx_max_k(x, 4)[0])
        return jax.export.export(largest, platforms=["tpu"])(shaped(rows, 256)).call

    remedy = the("no-rule", plan(exported(256), P("x"), X)).remedy
    assert "shard_map" in remedy and "register_rule" not in remedy
    on_shards = jax.shard_map(exported(32), in_specs=P("x"), out_specs=P("x"), check_vma=False)
    assert plan(on_shards, P("x"), X).cost.wire_bytes == 0


@pytest.mark.parametrize("name", ["llama_8b", "moe", "decode", "recommender", "fft"])
def test_a_sound_tiling_raises_no_false_alarm(name):
    work = workloads.load(name)
    expert = work.experts[0]
    options = {"in_shardings": expert.in_specs, "donate_argnums": work.donate_argnums}
    found = sp.jit(expert.fn, mesh=expert.mesh, hardware="tpu-v5p", **options).plan(*work.args)
    unconfirmed = {finding.kind for finding in found.findings if not finding.replanned}
    assert unconfirmed <= ({"unfused"} if name in ("llama_8b", "moe") else set())  # their attention
