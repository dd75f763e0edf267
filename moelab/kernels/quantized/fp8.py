"""The inner loop for "fp8" and "fp8_block", on the FP8 tensor cores.

Those add with about 14 bits, so each product over 128 numbers leaves them, is scaled, and is summed in fp32.
A wide tile is two pieces that take turns, because the registers hold one piece's product beside both sums.
Under 64 rows the operands change places, since only the right one may be narrow.
"""

import triton
import triton.language as tl

from moelab.kernels.products import dot, weight_rows
from moelab.kernels.quantized.codes import from_code

BLOCK = tl.constexpr(128)


@triton.jit
def multiply(
    a: tl.tensor,
    source: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """As `gemm.multiply`, before the weights' global scale and the bias."""
    PIECE: tl.constexpr = SPEC.columns // SPEC.pieces
    SWAPPED: tl.constexpr = SPEC.swapped
    BLOCKS: tl.constexpr = (SPEC.length + BLOCK - 1) // BLOCK
    UNROLL: tl.constexpr = SPEC.depth // BLOCK
    d, place = tl.arange(0, BLOCK)[None, :], (expert, block)
    # A wide tile has no registers for masks. Its dead rows read row 0, and are never stored.
    if SPEC.pieces == 2 and ROWS > 64:
        source, live = tl.where(live, source, 0), tl.full([ROWS], True, tl.int1)
    if first is None:
        a += source.to(tl.int64)[:, None] * SPEC.length + d
    acc = tl.zeros([PIECE, ROWS] if SWAPPED else [ROWS, PIECE], tl.float32)
    second = acc
    ahead = _load_scales(layout, place, source, live, 0, SPEC)
    for outer in range((BLOCKS + UNROLL - 1) // UNROLL):
        for inner in tl.static_range(UNROLL):
            step = outer * UNROLL + inner
            within = tl.full([1, BLOCK], True, tl.int1) if SPEC.even else step * BLOCK + d < SPEC.length
            scale, other = ahead[0] * ahead[1], ahead[0] * ahead[2]
            ahead = _load_scales(layout, place, source, live, tl.minimum(step + 1, BLOCKS - 1), SPEC)
            if first is None:
                tokens = tl.load(a + step * BLOCK, live[:, None] & within, 0.0)
            else:
                tokens = a.load([first, step * BLOCK])
            acc = _add_product(tokens, _weights(w, layout, place, 0, step, within, SPEC), scale, acc, SPEC)
            if SPEC.pieces == 2:
                weights = _weights(w, layout, place, 1, step, within, SPEC)
                second = _add_product(tokens, weights, other, second, SPEC)
    if SWAPPED:
        acc, second = acc.T, second.T
    if SPEC.pieces == 2:
        acc = tl.join(acc, second).permute(0, 2, 1).reshape(ROWS, 2 * PIECE)
    return acc


@triton.jit
def _add_product(
    tokens: tl.tensor, weights: tl.tensor, scale: tl.tensor, acc: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    if not SPEC.native:
        tokens, weights = from_code(tokens, 8).to(tl.float16), from_code(weights, 8).to(tl.float16)
    product = dot(weights, tokens.T) if SPEC.swapped else dot(tokens, weights.T)
    if SPEC.native and SPEC.pieces == 2:  # pinned here, or it is put off until both products need registers
        operands = [product, scale, acc]
        acc = tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, tl.float32, False, 1
        )
    else:
        acc += product * scale
    return acc


@triton.jit
def _weights(
    w: tl.tensor,
    layout: tl.tuple,
    place: tl.tuple,
    INDEX: tl.constexpr,
    step: tl.tensor,
    within: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """[PIECE,128]: one step of piece INDEX."""
    PIECE: tl.constexpr = SPEC.columns // SPEC.pieces
    expert, block = place
    if SPEC.source == "pointers":
        row, inside, rows = weight_rows(INDEX * PIECE + tl.arange(0, PIECE), block, layout.width, SPEC)
        start = w + (expert.to(tl.int64) * rows + row) * SPEC.length
        tile = tl.load(
            start[:, None] + step * BLOCK + tl.arange(0, BLOCK)[None, :], inside[:, None] & within, 0.0
        )
    elif SPEC.gates == "first":
        tile = w.load([2 * expert + INDEX, block * SPEC.outputs, step * BLOCK]).reshape(PIECE, BLOCK)
    else:
        tile = w.load([expert, block * SPEC.columns + INDEX * PIECE, step * BLOCK]).reshape(PIECE, BLOCK)
    return tile


@triton.jit
def _load_scales(
    layout: tl.tuple, place: tl.tuple, source: tl.tensor, live: tl.tensor, step: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """The tokens' scales and each piece's. The compiler prefetches only operands, so these come early."""
    if layout.scales.tokens is None:
        by_token = tl.load(layout.scales.input)
    else:
        start = layout.scales.tokens + source.to(tl.int64) * ((SPEC.length + BLOCK - 1) // BLOCK)
        by_token = tl.load(start + step, live, 0.0)
        by_token = by_token[None, :] if SPEC.swapped else by_token[:, None]
    scale = _block_scale(layout, place, 0, step, SPEC)
    return by_token, scale, _block_scale(layout, place, 1, step, SPEC) if SPEC.pieces == 2 else scale


@triton.jit
def _block_scale(
    layout: tl.tuple, place: tl.tuple, INDEX: tl.constexpr, step: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The weights' scales for one step of piece INDEX: a number, if the piece lies in one block."""
    PIECE: tl.constexpr = SPEC.columns // SPEC.pieces
    if layout.scales.blocks is None:
        scale = tl.full([], 1.0, tl.float32)
    elif SPEC.uniform and (SPEC.pieces == 2 or SPEC.gates != "first"):
        scale = _scales_of(INDEX * PIECE, layout, place, step, SPEC)
    else:
        lane = INDEX * PIECE + tl.arange(0, PIECE)
        if SPEC.uniform:
            gate, up = (
                _scales_of(0, layout, place, step, SPEC),
                _scales_of(PIECE // 2, layout, place, step, SPEC),
            )
            scale = tl.where(lane < PIECE // 2, gate, up)
        else:
            scale = _scales_of(lane, layout, place, step, SPEC)
        scale = scale[:, None] if SPEC.swapped else scale[None, :]
    return scale


@triton.jit
def _scales_of(
    lane: tl.tensor, layout: tl.tuple, place: tl.tuple, step: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    expert, block = place
    row, _, rows = weight_rows(lane, block, layout.width, SPEC)
    band = expert * tl.cdiv(rows, BLOCK) + tl.minimum(row, rows - 1) // BLOCK
    return tl.load(layout.scales.blocks + band.to(tl.int64) * ((SPEC.length + BLOCK - 1) // BLOCK) + step)
