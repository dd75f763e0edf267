"""vLLM 0.35's Triton GEMMs on block-FP8 experts, as peers of `--suite quantized`.

Its CUDA helpers have stand-ins, which lean its way: moelab's kernels quantise the tokens and add the
results, the activation and its quantising are one kernel, and sorting the tokens is left out of the time.
"""

import functools
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.vllm_source import load, sort_pairs
from moelab import Quantized
from moelab.kernels.experts.forward import combine
from moelab.kernels.quantized.tokens import encode_rows

fused_moe = load("fused_moe")
BLOCK = [128, 128]


@triton.jit
def _activate(h: tl.tensor, values: tl.tensor, scales: tl.tensor, blocks: tl.tensor, I: tl.constexpr) -> None:
    """SwiGLU on 16 blocks of 128, and their quantising."""
    block = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    place, mask = block[:, None] * 128 + tl.arange(0, 128)[None, :], (block < blocks)[:, None]
    gates = h + place + (block // (I // 128) * I)[:, None]
    gate, up = tl.load(gates, mask).to(tl.float32), tl.load(gates + I, mask).to(tl.float32)
    wide = gate * tl.sigmoid(gate) * up
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-4) / 448
    tl.store(values + place, (wide * (1 / scale)[:, None]).to(tl.float8e4nv), mask)
    tl.store(scales + block, scale, block < blocks)


def default(
    x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor, in_order: bool = False
) -> Callable[[], Tensor]:
    """At vLLM's default tile. `in_order` keeps the activations sorted, so that TMA can read them."""
    (tokens, top_k), (experts, hidden, width) = ids.shape, down.shape
    if width % 128:
        raise ValueError(f"this adapter needs an I that is a multiple of 128, got {width}")
    config = fused_moe.get_default_config(tokens, experts, width, hidden, top_k, "fp8_w8a8", BLOCK)
    schedule = sort_pairs(ids, experts, config["BLOCK_SIZE_M"])
    rows = len(schedule[0]) if in_order else ids.numel()

    def gemm(a: Tensor, scales: Tensor | None, w: Quantized, out: Tensor, last: bool) -> None:
        fused_moe.invoke_fused_moe_triton_kernel(
            a, w.values, out, scales, w.scales, weights, *schedule, last, 1 if last else top_k, config,
            getattr(tl, str(x.dtype).removeprefix("torch.")), True, False, False, False, False, BLOCK,
            A_is_sorted=in_order and last, C_is_sorted=in_order and not last,
        )  # fmt: skip

    def run() -> Tensor:
        h, y, out = x.new_empty(rows, 1, 2 * width), x.new_empty(tokens, top_k, hidden), torch.empty_like(x)
        values = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(rows, width // 128, dtype=torch.float32)
        gemm(*encode_rows(x, "fp8_block", None), gate_up, h, last=False)
        _activate[triton.cdiv(scales.numel(), 16),](h, values, scales, scales.numel(), width)
        gemm(values, scales, down, y, last=True)
        combine(y.flatten(0, 1), None, ids, None, experts, out)
        return out

    return run


in_order = functools.partial(default, in_order=True)
