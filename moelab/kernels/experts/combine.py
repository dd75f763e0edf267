"""The weighted sum over each token's experts: in fp32 and in a fixed order, so always the same bits."""

from typing import Any

import torch
import triton
import triton.language as tl

from moelab.kernels.device import cdiv, next_power_of_2
from moelab.kernels.launch import Launcher, cached, pdl_wait


@triton.jit(do_not_specialize=["E", "K"])
def combine(
    y: tl.tensor,  # [pairs,H]
    position: tl.tensor,  # [T,K]: each pair's row of y. None adds each token's K rows, unweighted.
    ids: tl.tensor,  # [T,K]
    topk_weights: tl.tensor,  # [T,K], or None for weights of 1
    out: tl.tensor,  # [T,H]
    out_stride: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    BLOCK_TOPK: tl.constexpr,
    BLOCK_H: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    blocks = tl.cdiv(H, BLOCK_H)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK_H + tl.arange(0, BLOCK_H)
    total = tl.zeros([BLOCK_H], tl.float32)
    for base in range(0, K, BLOCK_TOPK):
        k = base + tl.arange(0, BLOCK_TOPK)
        row, mask, weight = token * K + k, k < K, tl.full([BLOCK_TOPK], 1.0, tl.float32)
        if position is not None:
            expert = tl.load(ids + row, mask, 0).to(tl.int64)
            if topk_weights is not None:
                weight = tl.load(topk_weights + row, mask, 0.0).to(tl.float32)
            row = tl.load(position + row, mask, 0).to(tl.int64)
            mask &= (expert >= 0) & (expert < E)
        pdl_wait(PDL)  # this late, because the previous kernel has already waited for the routing
        rows = y + row[:, None] * H + column[None, :]
        values = tl.load(rows, mask[:, None] & (column[None, :] < H), 0.0, eviction_policy="evict_first")
        total += tl.sum(tl.where(mask, weight, 0.0)[:, None] * values.to(tl.float32), 0)
    tl.store(out + token * out_stride + column, total, column < H)


@cached
def bind_combine(device: torch.device, experts: int, hidden: int, terms: int) -> tuple[Launcher, int]:
    """The kernel and its programs for each token. Launch it right after the projection that writes y."""
    blocks: Any = {
        "BLOCK_TOPK": min(next_power_of_2(terms), 8),
        "BLOCK_H": min(next_power_of_2(hidden), 1024),
    }
    return Launcher(combine, device, E=experts, H=hidden, K=terms, **blocks), cdiv(hidden, blocks["BLOCK_H"])
