"""Every expert on every token, with the routing weights as per-expert scales.

The work does not depend on the routing, and the weights are read in place. `down` is not one matrix in
this layout, so its kernel sums over the experts, with one GEMM for each.
"""

import triton
import triton.language as tl

from moelab.kernels.experts.activation import activated
from moelab.kernels.experts.blocks import store_rows
from moelab.kernels.launch import pdl_wait


@triton.jit
def _find_tile(T: tl.tensor, n_blocks: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """A program's tokens, column block and remaining index. Tokens vary fastest, to share weights in L2."""
    job, m_blocks = tl.program_id(0), tl.cdiv(T, BLOCK_M)
    token = job % m_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    return token.to(tl.int64), job // m_blocks % n_blocks, job // m_blocks // n_blocks


@triton.jit(do_not_specialize=["T", "n_blocks"])
def dense_up(
    x: tl.tensor,  # [T,H]
    w: tl.tensor,
    matrices: tl.tuple,
    h: tl.tensor,  # [E,T,I]
    x_stride: tl.tensor,
    T: tl.tensor,
    n_blocks: tl.tensor,
    MATMUL: tl.constexpr,  # these two are functions, for plain or for quantised matrices
    STORE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, pid_n, expert = _find_tile(T, n_blocks, BLOCK_M)
    result = activated(MATMUL(x, x_stride, token, token < T, w, matrices, expert, pid_n, CONFIG), CONFIG)
    STORE(h, expert.to(tl.int64) * T + token, token < T, pid_n, matrices, result, CONFIG)


@triton.jit(do_not_specialize=["T", "splits", "K", "E", "n_blocks"])
def dense_down(
    h: tl.tensor,  # [E,T,I]
    ids: tl.tensor,  # [T,K]
    topk_weights: tl.tensor,  # [T,K]
    w: tl.tensor,
    matrices: tl.tuple,
    partial: tl.tensor,  # [T,splits,H]: each split's sum over its experts
    h_stride: tl.tensor,
    T: tl.tensor,
    splits: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    n_blocks: tl.tensor,
    BLOCK_TOPK: tl.constexpr,
    MATMUL: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    token, pid_n, split = _find_tile(T, n_blocks, BLOCK_M)
    k = tl.arange(0, BLOCK_TOPK)[None, :]
    exists = (token[:, None] < T) & (k < K)
    chosen = tl.load(ids + token[:, None] * K + k, exists, 0).to(tl.int64)
    chosen = tl.where(exists & (chosen >= 0) & (chosen < E), chosen, -1).to(tl.int32)
    weight = tl.load(topk_weights + token[:, None] * K + k, exists, 0.0).to(tl.float32)
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for expert in range(split, E, splits):
        expert = tl.cast(expert, tl.int32)
        y = MATMUL(
            h, h_stride, expert.to(tl.int64) * T + token, token < T, w, matrices, expert, pid_n, CONFIG
        )
        scale = tl.sum(tl.where(chosen == expert, weight, 0.0), 1)[:, None]
        routed = tl.max((chosen == expert).to(tl.int32), 1)[:, None] > 0
        total += tl.where(routed, scale * y, 0.0)  # a scale of 0 would let another expert's NaN through
    store_rows(partial, token * splits + split, token < T, pid_n * BLOCK_N, matrices.N, total)
