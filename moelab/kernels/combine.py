"""The weighted sum over each token's experts: in fp32 and in a fixed order, so always the same bits."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import await_inputs, launch_options
from moelab.tiles import cdiv, power_of_2

BLOCK = 1024
SLOTS = 8  # rows that are loaded at once


@triton.jit(do_not_specialize=["E", "K"])
def _combine(
    y: tl.tensor,  # [pairs,H]
    position: tl.tensor,  # [T,K] or None: each pair's row of y, unset where it has no expert
    ids: tl.tensor,  # [T,K]
    shares: tl.tensor,  # [T,K], or None for weights of 1
    out: tl.tensor,  # [T,H]
    out_stride: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    K: tl.tensor,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(H, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for base in range(0, K, SLOTS):
        k = base + tl.arange(0, SLOTS)
        row, live, share = token * K + k, k < K, tl.full([SLOTS], 1.0, tl.float32)
        if position is not None:
            expert = tl.load(ids + row, live, 0).to(tl.int64)
            if shares is not None:
                share = tl.load(shares + row, live, 0.0).to(tl.float32)
            row = tl.load(position + row, live, 0).to(tl.int64)
            live &= (expert >= 0) & (expert < E)
        await_inputs(CHAINED)  # only now, since the projection that writes y has awaited the routing
        rows = y + row[:, None] * H + column[None, :]
        values = tl.load(rows, live[:, None] & (column[None, :] < H), 0.0, eviction_policy="evict_first")
        total += tl.sum(tl.where(live, share, 0.0)[:, None] * values.to(tl.float32), 0)
    tl.store(out + token * out_stride + column, total, column < H)


def combine(
    y: Tensor, position: Tensor | None, ids: Tensor, shares: Tensor | None, num_experts: int, out: Tensor
) -> None:
    """Fill `out` [T,H] from y [T*K,H], directly after the projection that writes y.

    Without `position`, add each token's rows of y unweighted.
    """
    tokens, hidden = out.shape
    terms = len(y) // tokens
    block = min(power_of_2(hidden), BLOCK)
    _combine[tokens * cdiv(hidden, block),](
        y, position, ids, shares, out, out.stride(0), num_experts, hidden, terms,
        min(power_of_2(terms), SLOTS), block, **launch_options(y.device),
    )  # fmt: skip
