"""The grouped GEMM for plain matrices: both projections of a large batch, and the input's gradient.

The sort has put the pairs in expert order, and cut each expert's rows into tiles of BLOCK_M. A program
multiplies one of those tiles by BLOCK_N rows of that expert's matrix. The up projection gathers its tokens
as it loads them, and applies the activation before it stores.

From the top: the kernel, how it finds a tile, what it does with one, and the loop over D. `projection.py`
launches it, and defines `CONFIG` and `matrices`. On Hopper, the largest batches go to `hopper/gemm.py`.
"""

import triton
import triton.language as tl

from moelab.kernels.experts.activation import apply_activation, split_gate
from moelab.kernels.experts.blocks import accumulate, store_rows, weight_rows, wgmma_wait
from moelab.kernels.experts.prefetch import prefetch
from moelab.kernels.launch import pdl_wait


@triton.jit(do_not_specialize=["K", "n_blocks", "group_m"])
def grouped_gemm(
    a: tl.tensor,  # x [T,D], or [pairs,D] in expert order. A pointer, or a TMA descriptor.
    a_half: tl.tensor,  # the same for tiles of half the height, or None if there are none
    order: tl.tensor,  # [pairs]: the pair in each row, or None if `a` is in expert order
    tiles: tl.tensor,  # the sort's table of row tiles
    w: tl.tensor,  # the experts' matrices: a pointer or a descriptor
    matrices: tl.tuple,  # their sizes, strides and bias
    out: tl.tensor,  # [pairs,N] in expert order
    saved: tl.tensor,  # for the backward: pre-activations [pairs,2N], gates first ([pairs,N] if ungated)
    prefetched: tl.tensor,  # w as a pointer, to pull its start into L2 while the sort runs, or None
    a_stride: tl.tensor,
    # The rest are fixed when the kernel is bound.
    K: tl.tensor,  # experts per token. BLOCK_K, EVEN_K and k are about the sum over D, as in any GEMM.
    n_blocks: tl.tensor,  # blocks of columns
    group_m: tl.tensor,  # see `find_tile`
    prefetchers: tl.tensor,  # how many programs prefetch
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if prefetched is not None:
        prefetch(prefetched, matrices, n_blocks, prefetchers, CONFIG)
    pdl_wait(PDL)
    if tl.program_id(0) < tl.load(tiles) * n_blocks:  # the grid is sized for the worst routing
        tile = find_tile(tiles, tl.program_id(0), n_blocks, group_m, BLOCK_M)
        _, start, stop, _ = tile
        if a_half is not None and stop - start <= BLOCK_M // 2:
            _compute_tile(a_half, a_stride, order, K, w, matrices, out, saved, tile, BLOCK_M // 2, CONFIG)
        else:
            _compute_tile(a, a_stride, order, K, w, matrices, out, saved, tile, BLOCK_M, CONFIG)


@triton.jit
def find_tile(
    tiles: tl.tensor, job: tl.tensor, n_blocks: tl.tensor, group_m: tl.tensor, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """A job's expert, its range of rows, and its block of columns.

    As in Triton's matmul tutorial, up to `group_m` row tiles run side by side on one block of columns, so
    that they share its weights through L2.
    """
    row_tile = job // n_blocks
    entry = tiles + 2 + 4 * row_tile  # the table has two counts, then four numbers for each row tile
    expert, first_tile = tl.load(entry), tl.load(entry + 1)
    begin, end = tl.load(entry + 2), tl.load(entry + 3)  # all of the expert's rows

    # Split the expert's tiles into groups of nearly equal size, and find this job's group.
    expert_tiles = tl.cdiv(end - begin, BLOCK_M)
    full_size = tl.cdiv(expert_tiles, tl.cdiv(expert_tiles, group_m))
    group_start = (row_tile - first_tile) // full_size * full_size
    group_size = tl.minimum(full_size, expert_tiles - group_start)

    # A group's jobs run down its tiles first, and then across the columns.
    job_in_group = job - (first_tile + group_start) * n_blocks
    start = begin + (group_start + job_in_group % group_size) * BLOCK_M
    return expert, start, tl.minimum(start + BLOCK_M, end), job_in_group // group_size


@triton.jit
def _compute_tile(
    a: tl.tensor,
    a_stride: tl.tensor,
    order: tl.tensor,
    K: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    out: tl.tensor,
    saved: tl.tensor,
    tile: tl.tuple,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    expert, start, stop, pid_n = tile
    rows = start + tl.arange(0, BLOCK_M)
    mask = rows < stop
    a_rows = rows if order is None else tl.load(order + rows, mask, 0) // K  # pair -> token
    acc = matmul(a, a_stride, a_rows, mask, w, matrices, expert, pid_n, CONFIG, start)

    gate, up = split_gate(acc, CONFIG)
    column, N = pid_n * CONFIG.BLOCK_OUT, matrices.N
    if saved is not None:
        stride = N * (CONFIG.BLOCK_N // CONFIG.BLOCK_OUT)
        store_rows(saved, rows, mask, column, N, gate, stride)
        if CONFIG.gate != "":
            store_rows(saved + N, rows, mask, column, N, up, stride)
    store_rows(out, rows, mask, column, N, apply_activation(gate, up, CONFIG))


@triton.jit
def matmul(
    a: tl.tensor,
    a_stride: tl.tensor,
    rows: tl.tensor,  # [BLOCK_M]: which rows of `a` to read
    mask: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    pid_n: tl.tensor,
    CONFIG: tl.constexpr,
    start: tl.tensor = None,  # a descriptor reads consecutive rows from here, and ignores the mask
) -> tl.tensor:
    """a[rows] @ w[expert].T + bias, in one block of columns: [BLOCK_M, BLOCK_N] in fp32."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    BLOCK_K: tl.constexpr = CONFIG.BLOCK_K
    w_rows, w_mask, height = weight_rows(tl.arange(0, BLOCK_N), pid_n, matrices.N, CONFIG)
    d = tl.arange(0, BLOCK_K)
    if not isinstance(a, tl.tensor_descriptor):
        a = (a + rows.to(tl.int64) * a_stride)[:, None] + d[None, :]
    if CONFIG.w_load == "pointers":
        w += expert.to(tl.int64) * matrices.expert_stride + w_rows.to(tl.int64)[None, :] * matrices.row_stride

    acc = tl.zeros([BLOCK_N, BLOCK_M] if CONFIG.swap_ab else [BLOCK_M, BLOCK_N], tl.float32)
    error = tl.zeros_like(acc)  # Kahan's compensation, which only fp32 input uses
    for step in range(tl.cdiv(matrices.D, BLOCK_K)):
        k = step * BLOCK_K
        k_mask = tl.full([BLOCK_K], True, tl.int1) if CONFIG.EVEN_K else k + d < matrices.D
        if isinstance(a, tl.tensor_descriptor):
            a_block = a.load([start, k])
        else:
            a_block = tl.load(a + k, mask[:, None] & k_mask[None, :], 0.0)
        if CONFIG.w_load == "pointers":
            offsets = (k + d).to(tl.int64)[:, None] * matrices.column_stride
            w_block = tl.load(w + offsets, k_mask[:, None] & w_mask[None, :], 0.0)
        elif CONFIG.w_load == "tma_transposed":
            w_block = w.load([expert, k, pid_n * BLOCK_N]).reshape(BLOCK_K, BLOCK_N)
        elif CONFIG.gate == "first":  # w is described as [2E,N,D], so one load brings gate and up rows
            w_block = w.load([2 * expert, pid_n * CONFIG.BLOCK_OUT, k]).reshape(BLOCK_N, BLOCK_K).T
        else:
            w_block = w.load([expert, pid_n * BLOCK_N, k]).reshape(BLOCK_N, BLOCK_K).T
        if CONFIG.swap_ab:
            acc, error = accumulate(w_block.T, a_block.T, acc, error)
            wgmma_wait()
        else:
            acc, error = accumulate(a_block, w_block, acc, error)  # acc += tl.dot(a_block, w_block)

    if CONFIG.swap_ab:
        acc = acc.T
    if matrices.bias is not None:
        bias = tl.load(matrices.bias + expert.to(tl.int64) * height + w_rows, w_mask, 0.0)
        acc += bias.to(tl.float32)[None, :]
    return acc
