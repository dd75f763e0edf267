"""The backward's two small reductions: the routing weights' gradient, and a bias's. Both in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import await_inputs, launch_options
from moelab.routing import Routing
from moelab.tiles import cdiv

ROWS, COLUMNS = 32, 128


@triton.jit(do_not_specialize=["pairs", "blocks", "K", "E"])
def _share_gradient(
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    pair = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    expert = tl.load(ids + pair, pair < pairs, 0).to(tl.int64)
    live = (pair < pairs) & (expert >= 0) & (expert < E)
    dots += tl.load(position + pair, live, 0).to(tl.int64) * blocks
    total = tl.zeros([ROWS, 1], tl.float32)
    for base in range(0, blocks, 8):
        block = base + tl.arange(0, 8)[None, :]
        total += tl.sum(tl.load(dots + block, live & (block < blocks), 0.0), 1, keep_dims=True)
    if bias is not None:
        terms = tl.zeros([ROWS, COLUMNS], tl.float32)
        for base in range(0, H, COLUMNS):
            column = base + tl.arange(0, COLUMNS)[None, :]
            inside = live & (column < H)
            g = tl.load(grad + pair // K * grad_stride + column, inside, 0.0).to(tl.float32)
            terms += g * tl.load(bias + expert * H + column, inside, 0.0).to(tl.float32)
        total += tl.sum(terms, 1, keep_dims=True)
    tl.store(out + pair, total, pair < pairs)


@triton.jit
def _bias_gradient(
    rows: tl.tensor,  # [pairs,N], in expert order
    bounds: tl.tensor,  # [E+1]
    shares: tl.tensor,  # [pairs] in expert order, or None to add the rows unweighted
    out: tl.tensor,  # [E,N]
    N: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    expert, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stop = tl.load(bounds + expert + 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for base in tl.range(tl.load(bounds + expert), stop, ROWS, num_stages=4):
        row = (base + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        terms = tl.load(rows + row * N + column[None, :], (row < stop) & (column[None, :] < N), 0.0)
        terms = terms.to(tl.float32)
        if shares is not None:
            terms *= tl.load(shares + row, row < stop, 0.0)
        total += terms
    tl.store(out + expert.to(tl.int64) * N + column, tl.sum(total, 0), column < N)


def share_gradient(
    dots: Tensor, position: Tensor, routing: Routing, grad: Tensor, down_bias: Tensor | None, num_experts: int
) -> Tensor:
    """[T,K]: each pair's partial `dots` added up, plus its expert's bias times its token's `grad`."""
    (pairs, blocks), out = dots.shape, routing.weights.new_empty(routing.ids.shape)
    _share_gradient[cdiv(pairs, ROWS),](
        dots, position, routing.ids, grad, down_bias, out, grad.stride(0), pairs, blocks, out.shape[1],
        num_experts, grad.shape[1], ROWS, COLUMNS, **launch_options(out.device),
    )  # fmt: skip
    return out


def bias_gradient(rows: Tensor, bounds: Tensor, shares: Tensor | None) -> Tensor:
    """[E,N]: the sum of each expert's `rows`, weighted if `shares` are given."""
    out = rows.new_empty(len(bounds) - 1, rows.shape[1])
    _bias_gradient[len(out), cdiv(out.shape[1], COLUMNS)](
        rows, bounds, shares, out, out.shape[1], ROWS, COLUMNS, **launch_options(out.device)
    )
    return out
