"""The grouped GEMM for quantised matrices, and the `matmul` and `store` that the other paths take for them.

It follows `experts/grouped.py`, with the inner loops of `fp8.py` and `unpack.py`, and has no backward.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from moelab.kernels.experts.activation import activated
from moelab.kernels.experts.blocks import store_rows, weight_rows
from moelab.kernels.experts.grouped import find_tile
from moelab.kernels.experts.prefetch import prefetch
from moelab.kernels.launch import pdl_wait
from moelab.kernels.quantized import fp8, unpack
from moelab.kernels.quantized.codes import encode_blocks


@triton.jit(do_not_specialize=["K", "n_blocks", "group_m"])
def quantized_gemm(
    a: tl.tensor,  # the parameters are those of `grouped_gemm`
    a_half: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    out: tl.tensor,
    saved: tl.tensor,  # always None
    prefetched: tl.tensor,
    a_stride: tl.tensor,
    K: tl.tensor,
    n_blocks: tl.tensor,
    group_m: tl.tensor,
    prefetchers: tl.tensor,
    PERSISTENT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if prefetched is not None:
        prefetch(prefetched, matrices, n_blocks, prefetchers, CONFIG)
    pdl_wait(PDL)
    jobs = tl.load(tiles) * n_blocks
    if PERSISTENT:
        for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), flatten=True):
            tile = find_tile(tiles, job, n_blocks, group_m, BLOCK_M)
            _compute_tile(a, a_stride, order, K, w, matrices, out, tile, BLOCK_M, CONFIG)
    elif tl.program_id(0) < jobs:
        tile = find_tile(tiles, tl.program_id(0), n_blocks, group_m, BLOCK_M)
        _, start, stop, _ = tile
        if a_half is not None and stop - start <= BLOCK_M // 2:
            _compute_tile(a_half, a_stride, order, K, w, matrices, out, tile, BLOCK_M // 2, CONFIG)
        else:
            _compute_tile(a, a_stride, order, K, w, matrices, out, tile, BLOCK_M, CONFIG)


@triton.jit
def _compute_tile(
    a: tl.tensor,
    a_stride: tl.tensor,
    order: tl.tensor,
    K: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    out: tl.tensor,
    tile: tl.tuple,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    expert, start, stop, pid_n = tile
    rows = start + tl.arange(0, BLOCK_M)
    a_rows = rows if order is None else tl.load(order + rows, rows < stop, 0) // K
    acc = matmul(a, a_stride, a_rows, rows < stop, w, matrices, expert, pid_n, CONFIG, start)
    result = activated(acc, CONFIG)
    if isinstance(out, tl.tensor_descriptor):
        outer, inner, row = to_ragged_indices(start, stop - start, 0)
        out.store(
            [outer, inner, row, pid_n * CONFIG.BLOCK_OUT], result.to(out.dtype).reshape(out.block_shape)
        )
    else:
        store(out, rows, rows < stop, pid_n, matrices, result, CONFIG)


@triton.jit
def matmul(
    a: tl.tensor,
    a_stride: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    pid_n: tl.tensor,
    CONFIG: tl.constexpr,
    start: tl.tensor = None,
) -> tl.tensor:
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    w_rows, w_mask, height = weight_rows(tl.arange(0, BLOCK_N), pid_n, matrices.N, CONFIG)
    if CONFIG.loop == "fp8":
        acc = fp8.matmul(a, rows, mask, w, matrices, expert, pid_n, CONFIG, start)
    else:
        acc = unpack.matmul(a, a_stride, rows, mask, w, matrices, expert, pid_n, CONFIG, start)
    if CONFIG.global_scales > 0:
        index = expert
        if CONFIG.global_scales > 1:  # each covers an equal run of the matrix's rows
            index = expert * CONFIG.global_scales + tl.where(w_mask, w_rows, 0) // (
                height // CONFIG.global_scales
            )
        scale = tl.load(matrices.global_scales + index)
        if CONFIG.loop == "unpack" and matrices.a_global_scale is not None:  # the FP8 loop has applied it
            scale *= tl.load(matrices.a_global_scale)
        acc *= scale
    if matrices.bias is not None:
        bias = tl.load(matrices.bias + expert.to(tl.int64) * height + w_rows, w_mask, 0.0)
        acc += bias.to(tl.float32)[None, :]
    return acc


@triton.jit
def store(
    out: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    pid_n: tl.tensor,
    matrices: tl.tuple,
    result: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    """Activations may be stored as the down projection takes them, which saves a launch of `tokens.py`."""
    N, first = matrices.N, pid_n * CONFIG.BLOCK_OUT
    columns = first + tl.arange(0, result.shape[1])[None, :]
    if CONFIG.out_format == "":
        store_rows(out, rows, mask, first, N, result)
    elif CONFIG.out_format == "permuted":
        tl.store(out + rows.to(tl.int64)[:, None] * N + unpack.place_in_sum(columns), result, mask[:, None])
    else:  # the tile is one FP8 block wide
        KIND: tl.constexpr = "" if CONFIG.out_format == "fp8" else "fp32"
        NATIVE: tl.constexpr = CONFIG.native
        codes, scales = encode_blocks(
            tl.where(columns < N, result, 0.0), matrices.out_scales, 8, KIND, NATIVE
        )
        store_rows(out, rows, mask, first, N, codes.to(out.dtype.element_ty, bitcast=True))
        if KIND != "":
            tl.store(matrices.out_scales + rows.to(tl.int64) * tl.cdiv(N, 128) + first // 128, scales, mask)
