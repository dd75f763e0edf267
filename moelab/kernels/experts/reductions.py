"""The backward's two small reductions: the routing weights' gradient, and a bias's. Both in a fixed order."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import cdiv
from moelab.kernels.launch import bind, pdl_wait
from moelab.routing import Routing

BLOCKS: dict[str, Any] = {"BLOCK_M": 32, "BLOCK_N": 128}


@triton.jit(do_not_specialize=["pairs", "blocks", "K", "E"])
def _topk_weights_grad(
    dots: tl.tensor,  # [pairs,blocks], in expert order
    position: tl.tensor,  # [pairs], unset where a pair has no expert
    ids: tl.tensor,  # [pairs]
    grad: tl.tensor,  # [T,H]
    bias: tl.tensor,  # [E,H] or None
    out: tl.tensor,  # [pairs]
    grad_stride: tl.tensor,
    pairs: tl.tensor,
    blocks: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    pair = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    expert = tl.load(ids + pair, pair < pairs, 0).to(tl.int64)
    mask = (pair < pairs) & (expert >= 0) & (expert < E)
    dots += tl.load(position + pair, mask, 0).to(tl.int64) * blocks
    total = tl.zeros([BLOCK_M, 1], tl.float32)
    for base in range(0, blocks, 8):
        block = base + tl.arange(0, 8)[None, :]
        total += tl.sum(tl.load(dots + block, mask & (block < blocks), 0.0), 1, keep_dims=True)
    if bias is not None:
        terms = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for base in range(0, H, BLOCK_N):
            column = base + tl.arange(0, BLOCK_N)[None, :]
            in_range = mask & (column < H)
            g = tl.load(grad + pair // K * grad_stride + column, in_range, 0.0).to(tl.float32)
            terms += g * tl.load(bias + expert * H + column, in_range, 0.0).to(tl.float32)
        total += tl.sum(terms, 1, keep_dims=True)
    tl.store(out + pair, total, pair < pairs)


@triton.jit
def _bias_grad(
    rows: tl.tensor,  # [pairs,N], in expert order
    bounds: tl.tensor,  # [E+1]
    sorted_weights: tl.tensor,  # [pairs] in expert order, or None to add the rows unweighted
    out: tl.tensor,  # [E,N]
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    expert, column = tl.program_id(0), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    stop = tl.load(bounds + expert + 1)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in tl.range(tl.load(bounds + expert), stop, BLOCK_M, num_stages=4):
        row = (base + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
        terms = tl.load(rows + row * N + column[None, :], (row < stop) & (column[None, :] < N), 0.0)
        terms = terms.to(tl.float32)
        if sorted_weights is not None:
            terms *= tl.load(sorted_weights + row, row < stop, 0.0)
        total += terms
    tl.store(out + expert.to(tl.int64) * N + column, tl.sum(total, 0), column < N)


def topk_weights_grad(
    dots: Tensor, position: Tensor, routing: Routing, grad: Tensor, down_bias: Tensor | None, num_experts: int
) -> Tensor:
    """[T,K]: each pair's partial `dots` added up, plus its expert's bias times its token's `grad`."""
    (pairs, blocks), out = dots.shape, routing.weights.new_empty(routing.ids.shape)
    sizes = {"blocks": blocks, "K": out.shape[1], "E": num_experts, "H": grad.shape[1]}
    launch = bind(_topk_weights_grad, out.device, **sizes, **BLOCKS)
    launch(
        cdiv(pairs, BLOCKS["BLOCK_M"]),
        dots,
        position,
        routing.ids,
        grad,
        down_bias,
        out,
        grad.stride(0),
        pairs,
    )
    return out


def bias_grad(rows: Tensor, bounds: Tensor, sorted_weights: Tensor | None) -> Tensor:
    """[E,N]: the sum of each expert's `rows`, weighted if `sorted_weights` are given."""
    out = rows.new_empty(len(bounds) - 1, rows.shape[1])
    launch = bind(_bias_grad, out.device, N=out.shape[1], **BLOCKS)
    launch((len(out), cdiv(out.shape[1], BLOCKS["BLOCK_N"])), rows, bounds, sorted_weights, out)
    return out
