"""The grouped GEMM for quantised matrices, and the `matmul` and `store` that the other paths take for them.

It follows `experts/grouped.py`, with the inner loops of `fp8.py` and `unpack.py`, and has no backward.
"""

import triton
import triton.language as tl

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
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if prefetched is not None:
        prefetch(prefetched, matrices, n_blocks, prefetchers, CONFIG)
    pdl_wait(PDL)
    if tl.program_id(0) < tl.load(tiles) * n_blocks:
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
    store(out, rows, rows < stop, pid_n, matrices, activated(acc, CONFIG), CONFIG)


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
    if CONFIG.loop == "fp8":
        acc = fp8.matmul(a, rows, mask, w, matrices, expert, pid_n, CONFIG, start)
    else:
        acc = unpack.matmul(a, a_stride, rows, mask, w, matrices, expert, pid_n, CONFIG, start)
    return scale_and_bias(acc, tl.arange(0, CONFIG.BLOCK_N)[None, :], matrices, expert, pid_n, CONFIG)


@triton.jit
def scale_and_bias(
    acc: tl.tensor,
    columns: tl.tensor,  # as `weight_rows` takes them, along either axis of `acc`
    matrices: tl.tuple,
    expert: tl.tensor,
    pid_n: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """Apply what the inner loops leave out."""
    w_rows, w_mask, height = weight_rows(columns, pid_n, matrices.N, CONFIG)
    if CONFIG.native and CONFIG.scale_kind == "e4m3":  # see `unpack._scaled`
        acc *= 256.0
    if CONFIG.global_scales > 0:
        index = expert
        if CONFIG.global_scales > 1:  # each covers an equal run of the matrix's rows
            run = height // CONFIG.global_scales
            index = expert * CONFIG.global_scales + tl.where(w_mask, w_rows, 0) // run
        scale = tl.load(matrices.global_scales + index)
        if CONFIG.loop == "unpack" and matrices.a_global_scale is not None:  # the FP8 loop has applied it
            scale *= tl.load(matrices.a_global_scale)
        acc *= scale
    if matrices.bias is not None:
        acc += tl.load(matrices.bias + expert.to(tl.int64) * height + w_rows, w_mask, 0.0).to(tl.float32)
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
    else:
        codes = encode_result(result, rows, mask, columns, pid_n, matrices, CONFIG)
        store_rows(out, rows, mask, first, N, codes.to(out.dtype.element_ty, bitcast=True))


@triton.jit
def encode_result(
    result: tl.tensor,  # one FP8 block wide
    rows: tl.tensor,
    mask: tl.tensor,
    columns: tl.tensor,
    pid_n: tl.tensor,
    matrices: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """The result's FP8 codes. Its block scales, if it has any, are stored."""
    KIND: tl.constexpr = "" if CONFIG.out_format == "fp8" else "fp32"
    NATIVE: tl.constexpr = CONFIG.native
    result = tl.where(columns < matrices.N, result, 0.0)
    codes, scales = encode_blocks(result, matrices.out_scales, 8, KIND, NATIVE)
    if KIND != "":
        tl.store(matrices.out_scales + rows.to(tl.int64) * tl.cdiv(matrices.N, 128) + pid_n, scales, mask)
    return codes
