"""The inner loop for "fp8" and "fp8_block", on the FP8 tensor cores.

Those accumulate with about 14 bits, so each product over 128 numbers is scaled and summed apart, in fp32.
A wide tile is computed as two pieces in turn, because only one piece's product fits beside both sums.
Under 64 rows the operands are swapped, since only the right one may be narrow.
"""

import triton
import triton.language as tl

from moelab.kernels.experts.blocks import dot, weight_rows
from moelab.kernels.quantized.codes import from_code

BLOCK = tl.constexpr(128)


@triton.jit
def matmul(
    a: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    expert: tl.tensor,
    pid_n: tl.tensor,
    CONFIG: tl.constexpr,
    start: tl.tensor,
) -> tl.tensor:
    """As `grouped.matmul`, before the weights' global scale and the bias."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    PIECE: tl.constexpr = CONFIG.BLOCK_N // CONFIG.pieces
    SWAP_AB: tl.constexpr = CONFIG.swap_ab
    BLOCKS: tl.constexpr = (CONFIG.D + BLOCK - 1) // BLOCK
    UNROLL: tl.constexpr = CONFIG.BLOCK_K // BLOCK
    d, tile = tl.arange(0, BLOCK)[None, :], (expert, pid_n)
    # A wide tile has no registers for masks. Its masked rows read row 0, and are never stored.
    if CONFIG.pieces == 2 and BLOCK_M > 64:
        rows, mask = tl.where(mask, rows, 0), tl.full([BLOCK_M], True, tl.int1)
    if not isinstance(a, tl.tensor_descriptor):
        a += rows.to(tl.int64)[:, None] * CONFIG.D + d
    acc = tl.zeros([PIECE, BLOCK_M] if SWAP_AB else [BLOCK_M, PIECE], tl.float32)
    second = acc
    ahead = load_scales(matrices, tile, rows, mask, 0, CONFIG)
    for outer in range((BLOCKS + UNROLL - 1) // UNROLL):
        for inner in tl.static_range(UNROLL):
            step = outer * UNROLL + inner
            k_mask = tl.full([1, BLOCK], True, tl.int1) if CONFIG.EVEN_K else step * BLOCK + d < CONFIG.D
            scale, other = ahead[0] * ahead[1], ahead[0] * ahead[2]
            ahead = load_scales(matrices, tile, rows, mask, tl.minimum(step + 1, BLOCKS - 1), CONFIG)
            if isinstance(a, tl.tensor_descriptor):
                tokens = a.load([start, step * BLOCK])
            else:
                tokens = tl.load(a + step * BLOCK, mask[:, None] & k_mask, 0.0)
            acc = _add_product(
                tokens, _weights(w, matrices, tile, 0, step, k_mask, CONFIG), scale, acc, CONFIG
            )
            if CONFIG.pieces == 2:
                weights = _weights(w, matrices, tile, 1, step, k_mask, CONFIG)
                second = _add_product(tokens, weights, other, second, CONFIG)
    if SWAP_AB:
        acc, second = acc.T, second.T
    if CONFIG.pieces == 2:
        acc = tl.join(acc, second).permute(0, 2, 1).reshape(BLOCK_M, 2 * PIECE)
    return acc


@triton.jit
def _add_product(
    tokens: tl.tensor, weights: tl.tensor, scale: tl.tensor, acc: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    if not CONFIG.native:
        tokens, weights = from_code(tokens, 8).to(tl.float16), from_code(weights, 8).to(tl.float16)
    product = dot(weights, tokens.T) if CONFIG.swap_ab else dot(tokens, weights.T)
    return (
        multiply_add(product, scale, acc) if CONFIG.native and CONFIG.pieces == 2 else acc + product * scale
    )


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """In asm, or the compiler delays it until both pieces' products are live."""
    return tl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], tl.float32, False, 1
    )


@triton.jit
def _weights(
    w: tl.tensor,
    matrices: tl.tuple,
    tile: tl.tuple,
    INDEX: tl.constexpr,
    step: tl.tensor,
    k_mask: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tensor:
    """[PIECE,128]: one step of piece INDEX."""
    PIECE: tl.constexpr = CONFIG.BLOCK_N // CONFIG.pieces
    expert, pid_n = tile
    if CONFIG.w_load == "pointers":
        row, w_mask, height = weight_rows(INDEX * PIECE + tl.arange(0, PIECE), pid_n, matrices.N, CONFIG)
        start = w + (expert.to(tl.int64) * height + row) * CONFIG.D
        piece = tl.load(
            start[:, None] + step * BLOCK + tl.arange(0, BLOCK)[None, :], w_mask[:, None] & k_mask, 0.0
        )
    elif CONFIG.gate == "first":
        piece = w.load([2 * expert + INDEX, pid_n * CONFIG.BLOCK_OUT, step * BLOCK]).reshape(PIECE, BLOCK)
    else:
        piece = w.load([expert, pid_n * CONFIG.BLOCK_N + INDEX * PIECE, step * BLOCK]).reshape(PIECE, BLOCK)
    return piece


@triton.jit
def load_scales(
    matrices: tl.tuple,
    tile: tl.tuple,
    rows: tl.tensor,
    mask: tl.tensor,
    step: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """The tokens' scales and each piece's. The compiler prefetches only operands, so these come early."""
    if matrices.a_scales is None:
        by_token = tl.load(matrices.a_global_scale)
    else:
        start = matrices.a_scales + rows.to(tl.int64) * ((CONFIG.D + BLOCK - 1) // BLOCK)
        by_token = tl.load(start + step, mask, 0.0)
        by_token = by_token[None, :] if CONFIG.swap_ab else by_token[:, None]
    scale = _block_scale(matrices, tile, 0, step, CONFIG)
    return by_token, scale, _block_scale(matrices, tile, 1, step, CONFIG) if CONFIG.pieces == 2 else scale


@triton.jit
def _block_scale(
    matrices: tl.tuple, tile: tl.tuple, INDEX: tl.constexpr, step: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """The weights' scales for one step of piece INDEX: a number, if the piece lies in one block."""
    PIECE: tl.constexpr = CONFIG.BLOCK_N // CONFIG.pieces
    if matrices.block_scales is None:
        scale = 1.0
    elif CONFIG.uniform and (CONFIG.pieces == 2 or CONFIG.gate != "first"):
        scale = _scales_of(INDEX * PIECE, matrices, tile, step, CONFIG)
    else:
        lane = INDEX * PIECE + tl.arange(0, PIECE)
        if CONFIG.uniform:
            gate, up = (
                _scales_of(0, matrices, tile, step, CONFIG),
                _scales_of(PIECE // 2, matrices, tile, step, CONFIG),
            )
            scale = tl.where(lane < PIECE // 2, gate, up)
        else:
            scale = _scales_of(lane, matrices, tile, step, CONFIG)
        scale = scale[:, None] if CONFIG.swap_ab else scale[None, :]
    return scale


@triton.jit
def _scales_of(
    lane: tl.tensor, matrices: tl.tuple, tile: tl.tuple, step: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    expert, pid_n = tile
    row, _, height = weight_rows(lane, pid_n, matrices.N, CONFIG)
    band = expert * tl.cdiv(height, BLOCK) + tl.minimum(row, height - 1) // BLOCK
    return tl.load(matrices.block_scales + band.to(tl.int64) * ((CONFIG.D + BLOCK - 1) // BLOCK) + step)
