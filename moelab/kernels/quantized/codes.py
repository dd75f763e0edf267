"""Elements and block scales, to their codes and back, in registers. The bits are those of the torch codec.

Integer arithmetic does it on any GPU and in the interpreter. NATIVE uses the FP8 instructions of sm_89.
"""

import torch
import triton
import triton.language as tl

from moelab._compat import interpreting
from moelab.kernels.device import properties
from moelab.quantized.formats import E4M3, LEAST_AMAX

SCALE_KINDS = {E4M3: "e4m3", torch.uint8: "e8m0", torch.float32: "fp32", None: ""}
FLOOR = tl.constexpr(LEAST_AMAX)


def has_fp8(device: torch.device) -> bool:
    return properties(device).capability >= 89 and not interpreting()


def as_bytes(t: torch.Tensor | None) -> torch.Tensor | None:
    return t.view(torch.uint8) if t is not None and t.dtype == E4M3 else t


@triton.jit
def to_code(x: tl.tensor, BITS: tl.constexpr, NATIVE: tl.constexpr) -> tl.tensor:
    """fp32 -> e2m1 or e4m3, in a byte. It rounds to nearest-even and saturates; e2m1 has 0 for a NaN."""
    if BITS == 8 and NATIVE:
        code = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        MANTISSA: tl.constexpr = 1 if BITS == 4 else 3
        BIAS: tl.constexpr = 1 if BITS == 4 else 7
        DROPPED: tl.constexpr = 23 - MANTISSA
        size = tl.minimum(tl.abs(x), 6.0 if BITS == 4 else 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + ((1 << DROPPED - 1) - 1) + (bits >> DROPPED & 1) >> DROPPED) - (
            127 - BIAS << MANTISSA
        )
        # Added to this power of two, a subnormal is rounded to its own grid, and is then the lowest bits.
        subnormal = (size + 2.0 ** (DROPPED + 1 - BIAS)).to(tl.int32, bitcast=True) & 15
        code = tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal)
        code |= tl.where(x.to(tl.int32, bitcast=True) < 0, 1 << BITS - 1, 0)
        code = tl.where(x == x, code, 0 if BITS == 4 else 127).to(tl.uint8)
    return code


@triton.jit
def from_code(code: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """e2m1 or e4m3 -> fp32. With its fields in fp16's places, only the exponent's bias needs correcting."""
    code = code.to(tl.int32)
    size = code & (1 << BITS - 1) - 1
    half = size << (9 if BITS == 4 else 7) | code >> BITS - 1 << 15
    x = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * (16384.0 if BITS == 4 else 256.0)
    return x if BITS == 4 else tl.where(size == 127, float("nan"), x)


@triton.jit
def from_scale(code: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "e4m3":
        scale = from_code(code, 8)
    else:  # 2^-127 is an fp32 subnormal, and 255 is a NaN: both have the top bit of the mantissa
        code = code.to(tl.int32)
        scale = (code << 23 | tl.where((code == 0) | (code == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def encode_blocks(
    x: tl.tensor,  # fp32 [blocks,size]
    global_scale: tl.tensor,  # a pointer, or None
    BITS: tl.constexpr,
    KIND: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tuple:
    """One code a byte, and each block's scale as it is stored. With no KIND of scale, that is junk."""
    LARGEST: tl.constexpr = 6.0 if BITS == 4 else 448.0
    # As integers, magnitudes keep their order and a NaN is the largest. A float maximum would drop it.
    amax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scales = amax
    if KIND == "":
        scale = tl.load(global_scale)
        x = _divide(tl.clamp(x, -512 * scale, 512 * scale, tl.PropagateNan.ALL), scale, NATIVE)
    elif KIND == "fp32":
        scales = tl.div_rn(tl.where(amax < FLOOR, FLOOR, amax), LARGEST)
        x = _divide(x, scales[:, None], NATIVE)
    elif KIND == "e4m3":
        scale = tl.load(global_scale)
        scales = to_code(tl.div_rn(tl.div_rn(amax, LARGEST), scale), 8, NATIVE)
        wide = from_code(scales, 8)
        x *= tl.where(wide > 0, tl.div_rn(tl.div_rn(1.0, scale), wide), 0.0)[:, None]
    else:
        least = tl.div_rn(amax, LARGEST).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        code = tl.where(least > 1 << 22, tl.minimum(least, 255 << 23) + 0x7FFFFF >> 23, 0)
        x *= from_scale(254 - code & 255, "e8m0")[:, None]
        scales = code.to(tl.uint8)
    return to_code(x, BITS, NATIVE), scales


@triton.jit
def _divide(x: tl.tensor, by: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """A rounded quotient from one reciprocal a block. The interpreter's multiply-add is not fused."""
    if NATIVE:
        reciprocal = tl.div_rn(1.0, by)
        guess = x * reciprocal
        quotient = tl.fma(tl.fma(guess, by, x * -1.0), reciprocal * -1.0, guess)
    else:
        quotient = tl.div_rn(x, by)
    return quotient
