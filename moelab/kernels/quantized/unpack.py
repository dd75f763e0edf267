"""The inner loop for formats that Hopper cannot multiply: weights are unpacked in registers, step by step.

The weights are the product's left operand, which tensor cores take from registers, and the tokens its right
one, which may be as narrow as 16. There, four threads share a row, and each wants two neighbouring numbers
out of every eight. It gets 16 neighbouring bytes instead, and unpacks two numbers at a time, from the two
halves of a word. The order of a dot product's terms is free, so the tokens are permuted to match:

    in memory     (thread, word, half, pair)
    in the sum    (word, pair, thread, half)      pair: which of the 4 (FP4) or 2 (FP8) in a word
"""

import triton
import triton.language as tl

from moelab.kernels.experts.blocks import accumulate, weight_rows, wgmma_wait
from moelab.kernels.quantized.codes import from_code, from_scale

BOTH = tl.constexpr(0x10001)  # times it, 16 bits are in both halves of a word


@triton.jit
def in_register_order(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Rows from the order in memory to the order in the sum."""
    PAIRS: tl.constexpr = 16 // BITS
    return x.reshape(x.numel // (32 * PAIRS), 4, 4, 2, PAIRS).permute(0, 2, 4, 1, 3).reshape(x.shape)


@triton.jit
def place_in_sum(column: tl.tensor) -> tl.tensor:
    """Where `in_register_order` puts each column, for FP4."""
    thread, word, half, pair = column // 32 % 4, column // 8 % 4, column // 4 % 2, column % 4
    return column // 128 * 128 + word * 32 + pair * 8 + thread * 2 + half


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
    start: tl.tensor,
) -> tl.tensor:
    """As `grouped.matmul`, before the global scales and the bias. `a` is from `widen_rows`."""
    BLOCK_M: tl.constexpr = rows.shape[0]
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    BLOCK_K: tl.constexpr = CONFIG.BLOCK_K
    WORDS: tl.constexpr = BLOCK_K * CONFIG.bits // 32  # of a row, in one step
    SCALES: tl.constexpr = BLOCK_K // CONFIG.block
    ALL_WORDS: tl.constexpr = CONFIG.D * CONFIG.bits // 32
    ALL_SCALES: tl.constexpr = CONFIG.D // CONFIG.block
    # A thread holds rows i and i + 8 of the result. Make them a gate row and its up row.
    lane = tl.arange(0, BLOCK_N)
    column, side = lane // 16 * 8 + lane % 8, lane // 8 % 2
    if CONFIG.gate == "first":
        lane = side * (BLOCK_N // 2) + column
    elif CONFIG.gate == "interleaved":
        lane = 2 * column + side
    row, w_mask, height = weight_rows(lane, pid_n, matrices.N, CONFIG)
    row, w_mask = (expert.to(tl.int64) * height + row)[:, None], w_mask[:, None] | CONFIG.EVEN_N
    word, scale = tl.arange(0, WORDS)[None, :], tl.arange(0, SCALES)[None, :]
    words = w.to(tl.pointer_type(tl.int32)) + row * ALL_WORDS + word
    scales = matrices.block_scales + row * ALL_SCALES + scale
    if not isinstance(a, tl.tensor_descriptor):
        a = (a + rows.to(tl.int64) * a_stride)[:, None] + tl.arange(0, BLOCK_K)[None, :]

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    error = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range((CONFIG.D + BLOCK_K - 1) // BLOCK_K):
        if isinstance(a, tl.tensor_descriptor):
            tokens = a.load([start, step * BLOCK_K])
        else:
            tokens = tl.load(a + step * BLOCK_K, mask[:, None], 0.0)
        packed = tl.load(
            words + step * WORDS, w_mask & ((step * WORDS + word < ALL_WORDS) | CONFIG.EVEN_K), 0
        )
        k_mask = (step * SCALES + scale < ALL_SCALES) | CONFIG.EVEN_K
        codes = tl.load(scales + step * SCALES, w_mask & k_mask, 0)
        pairs = to_pairs(packed, tokens.dtype, CONFIG)
        weights = to_weights(pairs, codes.reshape(BLOCK_N, SCALES, 1), tokens.dtype, CONFIG)
        acc, error = accumulate(weights, tokens.T, acc, error)
        if CONFIG.wait:
            wgmma_wait()

    if CONFIG.gate == "first":
        acc = acc.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(1, 0, 2, 3).reshape(BLOCK_N, BLOCK_M)
    elif CONFIG.gate == "interleaved":
        acc = acc.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 1, 3).reshape(BLOCK_N, BLOCK_M)
    return acc.T


@triton.jit
def to_pairs(words: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """A step's words -> [rows, blocks, block / 2] words that each hold two weights, unscaled.

    With nothing but arithmetic, joins and reshapes after the loads, the compiler has each thread load its own
    words. One `arange` would send the unpacked weights through shared memory.
    """
    BITS: tl.constexpr = CONFIG.bits
    NATIVE: tl.constexpr = CONFIG.native
    pairs = tl.join(words, words >> 8)
    if BITS == 4:
        pairs = tl.join(_pair(pairs, 0, DTYPE, BITS, NATIVE), _pair(pairs, 4, DTYPE, BITS, NATIVE))
    else:
        pairs = _pair(pairs, 0, DTYPE, BITS, NATIVE)
    return pairs.reshape(words.shape[0], CONFIG.BLOCK_K // CONFIG.block, CONFIG.block // 2)


@triton.jit
def to_weights(pairs: tl.tensor, codes: tl.tensor, DTYPE: tl.constexpr, CONFIG: tl.constexpr) -> tl.tensor:
    """Those pairs and their blocks' scales [rows,blocks,1] -> the step's weights, in the order of the sum."""
    BITS: tl.constexpr = CONFIG.bits
    KIND: tl.constexpr = CONFIG.scale_kind
    ROWS: tl.constexpr = pairs.shape[0]
    if CONFIG.native:
        both = _scaled(pairs, codes.to(tl.uint32), DTYPE, BITS, KIND)
        both = tl.join(both.to(tl.uint16), (both >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
    else:
        scale = from_scale(codes, KIND)
        both = tl.join(from_code(pairs & 255, BITS) * scale, from_code(pairs >> 16, BITS) * scale).to(DTYPE)
    both = both.reshape(ROWS, CONFIG.BLOCK_K * BITS // 512, 4, 64 // BITS, 2)
    return both.permute(0, 1, 3, 2, 4).reshape(ROWS, CONFIG.BLOCK_K)


@triton.jit
def _pair(
    words: tl.tensor, AT: tl.constexpr, DTYPE: tl.constexpr, BITS: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    """The code at bit AT of each half of a word. NATIVE moves its fields to their places in a float."""
    SHIFT: tl.constexpr = (7 if tl.bfloat16 == DTYPE else 10) - (1 if BITS == 4 else 3)
    SIZE: tl.constexpr = (1 << BITS - 1) - 1
    words = words.to(tl.uint32)
    if not NATIVE:
        words = words >> AT & (2 * SIZE + 1) * BOTH
    elif SHIFT + BITS <= 16 - BITS:  # one multiplication makes two copies, which do not overlap
        words = (words & (2 * SIZE + 1 << AT) * BOTH) * ((1 << SHIFT) + (1 << 16 - BITS) >> AT)
        words &= (0x8000 | SIZE << SHIFT) * BOTH
    else:
        words = words << SHIFT - AT & (SIZE << SHIFT) * BOTH | words << 16 - BITS - AT & 0x8000 * BOTH
    return words


@triton.jit
def _scaled(
    pairs: tl.tensor, codes: tl.tensor, DTYPE: tl.constexpr, BITS: tl.constexpr, KIND: tl.constexpr
) -> tl.tensor:
    """`pairs` times their scale, and times the power of two that corrects their exponent's bias.

    An e4m3 scale can take all but 2^8 of that power along, which spares a multiplication.
    """
    BF16: tl.constexpr = tl.bfloat16 == DTYPE
    MANTISSA: tl.constexpr = 7 if BF16 else 10
    BIAS: tl.constexpr = 127 if BF16 else 15
    if KIND == "e4m3":  # never negative, and never a NaN
        scale = _times(codes * (BOTH << MANTISSA - 3), (2 * BIAS - 7 << MANTISSA) * BOTH, BF16)
        scale = _times(scale, (2 * BIAS - 9 << MANTISSA) * BOTH, BF16)
    else:
        pairs = _times(pairs, (2 * BIAS - (1 if BITS == 4 else 7) << MANTISSA) * BOTH, BF16)
        scale = from_scale(codes if BF16 else tl.minimum(codes, 127 + 15), KIND)
        if BF16:
            scale = (scale.to(tl.uint32, bitcast=True) >> 16) * BOTH
        else:
            scale = scale.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.uint32) * BOTH
    return _times(pairs, scale, BF16)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    """Multiply words that each hold two floats. sm_80 can do that in bf16 only with an addend."""
    ASM: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if BF16 else "fma.rn.f16x2 $0, $1, $2, $3;"
    operands = [a, tl.cast(b, tl.uint32), tl.cast(0x8000 * BOTH, tl.uint32)]
    return tl.inline_asm_elementwise(ASM, "=r,r,r,r", operands, tl.uint32, True, 1)
