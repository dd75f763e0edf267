"""The projections for a small batch, with no sort: every row tile is the whole batch, masked.

Reading an expert's weights takes so long that multiplying them by rows of zeros is free, and cheaper than
a sort. A program owns one expert and one block of columns. It looks for its tokens in the ids, and returns
if it has none. A token's result goes to row t * K + k, for the first k that names the expert.
"""

import triton
import triton.language as tl

from moelab.kernels.experts.activation import activated
from moelab.kernels.launch import pdl_wait


@triton.jit(do_not_specialize=["T", "K", "E", "n_blocks"])
def unsorted_gemm(
    a: tl.tensor,  # x [T,H], or h [pairs,I]
    ids: tl.tensor,  # [T,K]
    position: tl.tensor,  # [T,K]: the up projection writes each pair's row here; None for the down projection
    w: tl.tensor,
    matrices: tl.tuple,
    out: tl.tensor,  # [pairs,N]
    a_stride: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    n_blocks: tl.tensor,
    BLOCK_TOPK: tl.constexpr,
    MATMUL: tl.constexpr,  # these two are functions, for plain or for quantised matrices
    STORE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if position is not None:  # the down projection follows this one, so it may read the ids before it waits
        pdl_wait(PDL)
    owner, pid_n = tl.program_id(0) // n_blocks, tl.program_id(0) % n_blocks
    token, k = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_TOPK)[None, :]
    pair, pairs = token[:, None] * K + k, T * K
    exists = (token[:, None] < T) & (k < K)
    chosen = tl.load(ids + pair, exists, 0).to(tl.int64)
    # With fewer pairs than experts, the grid runs over the pairs, and an expert's first pair does its work.
    expert = tl.where(pairs < E, tl.load(ids + tl.minimum(owner, pairs - 1)).to(tl.int64), owner)
    mine = exists & (chosen == expert)
    rows = tl.min(tl.where(mine, pair, pairs), 1)
    first = tl.min(rows)
    if position is None:
        pdl_wait(PDL)
    if first == pairs or expert < 0 or expert >= E or (pairs < E and first != owner):
        return
    if position is not None and pid_n == 0:
        tl.store(position + pair, rows[:, None], mine)
    a_rows, mask = rows if position is None else token, rows < pairs
    acc = MATMUL(a, a_stride, a_rows, mask, w, matrices, expert.to(tl.int32), pid_n, CONFIG)
    STORE(out, rows, mask, pid_n, matrices, activated(acc, CONFIG), CONFIG)
