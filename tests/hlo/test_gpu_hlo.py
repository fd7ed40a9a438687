"""Reading what only the GPU compiler writes, from HLO that is written as it prints it."""

import json

import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import shardplan as sp
from shardplan.cost.compilers import GPU
from shardplan.hardware.network import Network
from shardplan.hlo import dump, flop_counts
from shardplan.hlo.parser import Module
from shardplan.hlo.pricing import Pricer
from tests.helpers import shaped

CONVOLUTION = "window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_o01i->b01f"
IMAGE, KERNEL, FEATURES = "8,64,64,32", "128,3,3,32", "8,64,64,128"
QUERY, KEY = "2,512,8,64", "2,512,2,64"


def calling(target, operands, result, attributes):
    lines = [f"%p{i} = bf16[{dims}] parameter({i})" for i, dims in enumerate(operands)]
    names = ", ".join(f"%p{i}" for i in range(len(operands)))
    lines.append(
        f"ROOT %call = (bf16[{result}], u8[0]{{0}}) custom-call({names}), "
        f'custom_call_target="{target}", {attributes}'
    )
    return "HloModule m\n\nENTRY %main () -> () {\n  " + "\n  ".join(lines) + "\n}\n"


def attention(mask, window=0, *, backward=False, escaped=False):
    settings = {
        "intermediate_tensor_shape": {"dimensions": ["2", "8", "512", "512"]},
        "mask_type": mask,
        "bmm1_dot_dimension_numbers": {"lhs_contracting_dimensions": ["3"]},
        "sliding_window_length": window,
    }
    config = json.dumps({"cudnn_fmha_backend_config": settings})
    target = "__cudnn$fmhaSoftmax" + "Backward" * backward
    attributes = f"backend_config={json.dumps(config) if escaped else config}"
    return calling(target, [QUERY, KEY, KEY], "2,8,512,64", attributes)


def flops(text):
    return flop_counts.flops(Module(text).entry.root)


def test_a_control_dependency_is_no_part_of_the_attribute_before_it():
    text = calling("f", ["4"], "4", "index=1, control-predecessors={%copy.7, %copy.8}")
    assert Module(text).entry.root.integers("index") == [1]


@pytest.mark.parametrize("target", ["__cublas$gemm", "__cublas$lt$matmul", "__cublas$lt$matmul$f8"])
def test_a_cublas_call_is_a_product(target):
    numbers = {"lhs_contracting_dimensions": ["1"], "lhs_batch_dimensions": ["0"]}
    config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": numbers}})
    text = calling(target, ["4,96,32", "4,96,64"], "4,32,64", f"backend_config={config}")
    assert flops(text) == 2 * 4 * 32 * 96 * 64


@pytest.mark.parametrize(
    ("kind", "operands", "result"),
    [
        ("Forward", [IMAGE, KERNEL], FEATURES),
        ("BiasActivationForward", [IMAGE, KERNEL, "128"], FEATURES),
        ("BackwardInput", [FEATURES, KERNEL], IMAGE),
        ("BackwardFilter", [IMAGE, FEATURES], KERNEL),
    ],
)
def test_a_convolution_and_its_gradients_do_the_same_work(kind, operands, result):
    text = calling(f"__cudnn$conv{kind}", operands, result, CONVOLUTION)
    assert flops(text) == 2 * (8 * 64 * 64) * 128 * (3 * 3 * 32)


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize(("backward", "products"), [(False, 2), (True, 5)])
@pytest.mark.parametrize(
    ("mask", "window", "keys"), [("NO_MASK", 0, 512), ("CAUSAL", 0, 256), ("CAUSAL", 128, 112)]
)
def test_attention_counts_the_keys_that_it_sees(mask, window, keys, backward, products, escaped):
    text = attention(mask, window, backward=backward, escaped=escaped)
    assert flops(text) == products * 2 * (2 * 512 * 8 * 64) * keys


def test_an_audit_prices_cudnn_attention_at_the_rate_of_a_product(monkeypatch):
    text, compile_ = attention("CAUSAL"), dump.partitioned_hlo
    monkeypatch.setattr(dump, "partitioned_hlo", lambda *args: (compile_(*args)[0], text))
    chip = sp.Hardware(1e9, 1e12, 1e30, 1e9, 0, efficiency=0.5, kernel_efficiency=0.1)
    step = sp.jit(jnp.sin, mesh={"x": 2}, in_shardings=P("x"), hardware=chip)
    cost = step.audit(shaped(8)).cost
    assert cost.seconds == pytest.approx(flops(text) / 0.5e9) and cost.flops == flops(text) > 0


def test_a_kernel_without_operands_is_priced_by_the_flops_that_it_states():
    text = """ENTRY %main () -> f32[8] {
      ROOT %k = f32[8] custom-call(), custom_call_target="k", backend_config={"flops": 2000}
}"""
    network = Network(sp.Hardware(1e3, 2**30, 1e9, 1e9, 0), ())
    (price,) = Pricer((), network, GPU, lambda _: None, False).prices(Module(text).entry)
    assert (price.flops, price.compute) == (2000, 2)
