"""Rows of activations: quantised, and laid out for the loop that unpacks its weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.checks import interpreting
from moelab.kernels.launch import await_inputs, launch_options
from moelab.kernels.quantized.codes import (
    SCALE_KINDS,
    as_bytes,
    encode_blocks,
    from_code,
    from_scale,
    has_fp8,
)
from moelab.kernels.quantized.unpack import in_register_order
from moelab.quantized import Quantized
from moelab.quantized.formats import FORMATS
from moelab.tiles import cdiv, power_of_2

ELEMENTS = 4096  # that one program owns


@triton.jit
def _share_of_rows(T: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """A program's rows, whether each exists, and its first column."""
    SPANS: tl.constexpr = (D + SPAN - 1) // SPAN
    row = (tl.program_id(0) // SPANS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < T, tl.program_id(0) % SPANS * SPAN


@triton.jit
def _part(t: tl.tensor, place: tl.tuple, D: tl.constexpr, SPAN: tl.constexpr, EACH: tl.constexpr) -> tl.tuple:
    """A program's pointers into packed rows with an entry for EACH elements, and their mask."""
    row, live, first = place
    WIDTH: tl.constexpr = (D + EACH - 1) // EACH
    column = tl.multiple_of(first // EACH, SPAN // EACH) + tl.arange(0, SPAN // EACH)[None, :]
    return t + row * WIDTH + column, live & (column < WIDTH)


@triton.jit(do_not_specialize=["T"])
def _encode(
    x: tl.tensor,  # [T,D]
    global_scale: tl.tensor,
    values: tl.tensor,  # [T, D * BITS / 8]
    scales: tl.tensor,  # [T, D / BLOCK] or None
    x_stride: tl.tensor,
    T: tl.tensor,
    D: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    NATIVE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    place = _share_of_rows(T, D, ROWS, SPAN)
    row, live, first = place
    column = first + tl.arange(0, SPAN)[None, :]
    wide = tl.load(x + row * x_stride + column, live & (column < D), 0.0).to(tl.float32)
    codes, own = encode_blocks(wide.reshape(ROWS * SPAN // BLOCK, BLOCK), global_scale, BITS, KIND, NATIVE)
    if BITS == 4:
        low, high = codes.reshape(ROWS, SPAN // 2, 2).split()
        codes = low | high << 4
    target, inside = _part(values, place, D, SPAN, 8 // BITS)
    tl.store(target, codes.reshape(target.shape), inside)
    if scales is not None:
        target, inside = _part(scales, place, D, SPAN, BLOCK)
        tl.store(target, own.reshape(target.shape), inside)


@triton.jit(do_not_specialize=["T"])
def _widen(
    x: tl.tensor,  # [T,D] floats, or [T, D * BITS / 8] codes
    scales: tl.tensor,  # with codes, [T, D / BLOCK]; otherwise None
    out: tl.tensor,  # [T,PADDED]
    x_stride: tl.tensor,
    T: tl.tensor,
    D: tl.constexpr,
    PADDED: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    place = _share_of_rows(T, PADDED, ROWS, SPAN)
    row, live, first = place
    if scales is None:
        column = first + tl.arange(0, SPAN)[None, :]
        wide = tl.load(x + row * x_stride + column, live & (column < D), 0.0)
    else:
        source, inside = _part(x, place, D, SPAN, 8 // BITS)
        codes = tl.load(source, inside, 0)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4)
        source, inside = _part(scales, place, D, SPAN, BLOCK)
        own = from_scale(tl.load(source, inside, 0), KIND)
        wide = (from_code(codes, BITS).reshape(ROWS, SPAN // BLOCK, BLOCK) * own[:, :, None]).reshape(
            ROWS, SPAN
        )
    target, inside = _part(out, place, PADDED, SPAN, 1)
    tl.store(target, in_register_order(wide, BITS), inside)


def encode_rows(x: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The twin of `formats.encode`, for x [T,D]."""
    form, (tokens, width) = FORMATS[format], x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    values = x.new_empty(tokens, width * form.bits // 8, dtype=form.dtype)
    scales = x.new_empty(tokens, cdiv(width, form.block), dtype=form.scale_dtype) if form.block else None
    rows, span, programs = _grid(tokens, width)
    _encode[programs,](
        x, global_scale, as_bytes(values), as_bytes(scales), x.stride(0), tokens, width, form.bits,
        form.block or span, SCALE_KINDS[form.scale_dtype], has_fp8(x.device), rows, span,
        **launch_options(x.device),
    )  # fmt: skip
    return values, scales


def widen_rows(x: Tensor, scales: Tensor | None, matrices: Quantized, depth: int) -> Tensor:
    """Rows as `unpack.multiply` takes them: floats in its order, padded with zeros to a multiple of `depth`.

    Quantised rows lose their block scales. bf16 holds an element times its scale exactly.
    """
    form, tokens, width = FORMATS[matrices.format], len(x), matrices.shape[2]
    dtype = x.dtype if scales is None else torch.float32 if interpreting() else torch.bfloat16
    out = x.new_empty(tokens, cdiv(width, depth) * depth, dtype=dtype)
    rows, span, programs = _grid(*out.shape)
    _widen[programs,](
        as_bytes(x), as_bytes(scales), out, x.stride(0), tokens, width, out.shape[1], form.bits, form.block,
        SCALE_KINDS[form.scale_dtype], rows, span, **launch_options(x.device),
    )  # fmt: skip
    return out


def _grid(tokens: int, width: int) -> tuple[int, int, int]:
    """A program's rows and columns, and the number of programs."""
    span = min(max(power_of_2(width), 128), 256)
    return ELEMENTS // span, span, cdiv(tokens, ELEMENTS // span) * cdiv(width, span)
