"""vLLM 0.35's Triton expert GEMMs and Gumbel sampler, as peers of `python -m moelab.bench`.

Its CUDA helpers cannot be loaded without the engine. Small Triton kernels stand in for the activation and
the sum, and sorting the tokens is left out of the time, which favours vLLM.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.vllm_source import load, sort_pairs

fused_moe, sampler = load("fused_moe"), load("gumbel")


@triton.jit
def _swiglu(h: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(h + row * 2 * width + col, col < width).to(tl.float32)
    up = tl.load(h + row * 2 * width + width + col, col < width).to(tl.float32)
    tl.store(out + row * width + col, gate * tl.sigmoid(gate) * up, col < width)


@triton.jit
def _sum(y: tl.tensor, out: tl.tensor, width: tl.tensor, K: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    col = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for slot in tl.static_range(K):
        total += tl.load(y + (row * K + slot) * width + col, col < width).to(tl.float32)
    tl.store(out + row * width + col, total, col < width)


def experts(
    x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor, **tile: int
) -> Callable[[], Tensor]:
    """At vLLM's default tile, with any of its settings replaced by `tile`."""
    (tokens, top_k), (num_experts, hidden, width) = ids.shape, down.shape
    config = fused_moe.get_default_config(tokens, num_experts, width, hidden, top_k, None) | tile
    schedule = sort_pairs(ids, num_experts, config["BLOCK_SIZE_M"])
    dtype = getattr(tl, str(x.dtype).removeprefix("torch."))

    def gemm(a: Tensor, w: Tensor, out: Tensor, last: bool) -> None:
        fused_moe.invoke_fused_moe_triton_kernel(
            a, w, out, None, None, weights, *schedule, last, 1 if last else top_k, config,
            dtype, False, False, False, False, False,
        )  # fmt: skip

    def run() -> Tensor:
        h, y = x.new_empty(tokens, top_k, 2 * width), x.new_empty(tokens, top_k, hidden)
        activated, out = x.new_empty(tokens * top_k, width), torch.empty_like(x)
        gemm(x, gate_up, h, last=False)
        _swiglu[tokens * top_k, triton.cdiv(width, 1024)](h, activated, width, 1024)
        gemm(activated, down, y, last=True)
        _sum[tokens, triton.cdiv(hidden, 1024)](y, out, hidden, top_k, 1024)
        return out

    return run


# The large tile that vLLM's tuner picks for a prefill.
wide = functools.partial(
    experts, BLOCK_SIZE_M=128, BLOCK_SIZE_N=256, BLOCK_SIZE_K=64, GROUP_SIZE_M=16, num_warps=8, num_stages=4
)


def gumbel(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Any:
    """It has no filters. Each row is a request of its own, and its position gives it noise of its own."""
    if top_k or top_p < 1:
        return NotImplemented
    rows = torch.arange(len(logits), device=logits.device)
    temperatures, seeds = torch.full_like(rows, temperature, dtype=torch.float32), torch.full_like(rows, seed)
    return functools.partial(sampler.gumbel_sample, logits, rows, temperatures, seeds, rows, True, False)
