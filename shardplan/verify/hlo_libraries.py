"""The FLOPs of the calls to cuBLAS and cuDNN in a GPU's HLO.

Attention is such a call from the start. Products and convolutions become calls late, so they are
met in a program for one device, which is read in its final form.
"""

from __future__ import annotations

import math
import re

from shardplan.rules.attention import attention_flops
from shardplan.verify.hlo_text import Instruction

_CONVOLUTIONS = {"BackwardInput": (0, 1), "BackwardFilter": (1, -1)}
"""Among the operands and then the result, where the forward pass's output and kernel are."""


def flops(call: Instruction) -> float:
    """Zero for any other instruction."""
    target = call.attributes.get("custom_call_target", "").strip('"')
    arrays = [each.arrays[0] for each in (*call.operands, call) if each.arrays]
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        summed = _integers(call, "lhs_contracting_dimensions")
        return 2 * arrays[-1].size * math.prod(arrays[0].dims[dim] for dim in summed)
    if target.startswith("__cudnn$conv"):
        places = _CONVOLUTIONS.get(target.removeprefix("__cudnn$conv"), (-1, 1))
        output, kernel = (arrays[place] for place in places)
        features = kernel.dims[call.attributes["dim_labels"].split("_")[1].index("o")]
        return 2 * output.size * kernel.size / features
    if target.startswith("__cudnn$fmha"):
        *_, queries, keys = _integers(call, "dimensions")  # of the scores
        return attention_flops(
            *(array.dims for array in arrays[:3]),
            lengths=(queries, keys),
            is_causal="CAUSAL" in _setting(call, "mask_type"),
            window=next(iter(_integers(call, "sliding_window_length")), 0),
            is_backward="Backward" in target,
        )
    return 0


def _setting(call: Instruction, key: str) -> str:
    """From the JSON of its ``backend_config``, which XLA may print as an escaped string."""
    found = re.search(rf'"{key}\\?": ?(\[[^\]]*|[^,}}]*)', call.tail)
    return found[1] if found else ""


def _integers(call: Instruction, key: str) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", _setting(call, key))]
