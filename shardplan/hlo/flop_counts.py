"""Count the FLOPs of one HLO instruction, also of a call to cuBLAS, cuDNN or a Pallas kernel."""

from __future__ import annotations

import math
import re

from shardplan.hlo.parser import Array, Instruction, integers
from shardplan.rules.attention import attention_flops

_CONVOLUTIONS = {"BackwardInput": (0, 1), "BackwardFilter": (1, -1)}
"""The positions of the forward pass's output and kernel, among the operands and the result."""


def flops(instruction: Instruction) -> float:
    """The FLOPs of a product, a convolution, an FFT or a kernel. Other instructions have none."""
    if instruction.opcode == "custom-call":  # a Pallas kernel may carry its own estimate
        stated = integers(instruction.config("flops"))
        return stated[0] if stated else library_flops(instruction)
    if instruction.opcode not in ("dot", "convolution", "fft"):
        return 0
    result, first = instruction.arrays[0], instruction.operands[0].arrays[0]
    if instruction.opcode == "dot":
        return _product(result, first, instruction.integers("lhs_contracting_dims"))
    if instruction.opcode == "fft":
        per_element = 2.5 if "RFFT" in instruction.attributes["fft_type"] else 5
        length = math.prod(instruction.integers("fft_length"))
        return per_element * max(result.size, first.size) * math.log2(length)
    holes = re.search(r"lhs_dilate=([\dx]+)", instruction.attributes.get("window", ""))
    dilation = math.prod(integers(holes[1])) if holes else 1
    return _convolution(instruction, result, instruction.operands[1].arrays[0]) / dilation


def library_flops(call: Instruction) -> float:
    """The FLOPs of a call to cuBLAS or cuDNN, or zero for any other instruction."""
    target = call.attributes.get("custom_call_target", "").strip('"')
    arrays = [each.arrays[0] for each in (*call.operands, call) if each.arrays]
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _product(arrays[-1], arrays[0], integers(call.config("lhs_contracting_dimensions")))
    if target.startswith("__cudnn$conv"):
        places = _CONVOLUTIONS.get(target.removeprefix("__cudnn$conv"), (-1, 1))
        return _convolution(call, *(arrays[place] for place in places))
    if target.startswith("__cudnn$fmha"):
        *_, queries, keys = integers(call.config("dimensions"))  # of the scores
        return attention_flops(
            *(array.dims for array in arrays[:3]),
            lengths=(queries, keys),
            is_causal="CAUSAL" in call.config("mask_type"),
            window=next(iter(integers(call.config("sliding_window_length"))), 0),
            is_backward="Backward" in target,
        )
    return 0


def _product(result: Array, left: Array, summed: list[int]) -> int:
    return 2 * result.size * math.prod(left.dims[dim] for dim in summed)


def _convolution(instruction: Instruction, output: Array, kernel: Array) -> float:
    features = kernel.dims[instruction.attributes["dim_labels"].split("_")[1].index("o")]
    return 2 * output.size * kernel.size / features
