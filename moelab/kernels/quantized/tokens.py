"""Rows of activations: quantised, and laid out for the loop that unpacks its weights."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab._compat import interpreting
from moelab.kernels.device import cdiv, next_power_of_2
from moelab.kernels.launch import Launcher, cached, pdl_wait
from moelab.kernels.quantized.codes import (
    SCALE_KINDS,
    as_bytes,
    encode_blocks,
    from_code,
    from_scale,
    has_fp8,
)
from moelab.kernels.quantized.unpack import in_register_order
from moelab.quantized.formats import FORMATS

ELEMENTS = 4096  # that one program owns


@triton.jit
def _find_tile(T: tl.tensor, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tuple:
    """A program's rows, whether each exists, and its first column."""
    D_BLOCKS: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    row = (tl.program_id(0) // D_BLOCKS).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    return row, row < T, tl.program_id(0) % D_BLOCKS * BLOCK_D


@triton.jit
def _part(
    t: tl.tensor, tile: tl.tuple, D: tl.constexpr, BLOCK_D: tl.constexpr, EACH: tl.constexpr
) -> tl.tuple:
    """A program's pointers into packed rows with an entry for EACH elements, and their mask."""
    row, row_mask, first = tile
    WIDTH: tl.constexpr = (D + EACH - 1) // EACH
    column = tl.multiple_of(first // EACH, BLOCK_D // EACH) + tl.arange(0, BLOCK_D // EACH)[None, :]
    return t + row * WIDTH + column, row_mask & (column < WIDTH)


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
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tile = _find_tile(T, D, BLOCK_M, BLOCK_D)
    row, row_mask, first = tile
    column = first + tl.arange(0, BLOCK_D)[None, :]
    wide = tl.load(x + row * x_stride + column, row_mask & (column < D), 0.0).to(tl.float32)
    codes, own = encode_blocks(
        wide.reshape(BLOCK_M * BLOCK_D // BLOCK, BLOCK), global_scale, BITS, KIND, NATIVE
    )
    if BITS == 4:
        low, high = codes.reshape(BLOCK_M, BLOCK_D // 2, 2).split()
        codes = low | high << 4
    target, mask = _part(values, tile, D, BLOCK_D, 8 // BITS)
    tl.store(target, codes.reshape(target.shape), mask)
    if scales is not None:
        target, mask = _part(scales, tile, D, BLOCK_D, BLOCK)
        tl.store(target, own.reshape(target.shape), mask)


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
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    tile = _find_tile(T, PADDED, BLOCK_M, BLOCK_D)
    row, row_mask, first = tile
    if scales is None:
        column = first + tl.arange(0, BLOCK_D)[None, :]
        wide = tl.load(x + row * x_stride + column, row_mask & (column < D), 0.0)
    else:
        source, mask = _part(x, tile, D, BLOCK_D, 8 // BITS)
        codes = tl.load(source, mask, 0)
        if BITS == 4:
            codes = tl.join(codes & 15, codes >> 4)
        source, mask = _part(scales, tile, D, BLOCK_D, BLOCK)
        own = from_scale(tl.load(source, mask, 0), KIND)
        wide = (from_code(codes, BITS).reshape(BLOCK_M, BLOCK_D // BLOCK, BLOCK) * own[:, :, None]).reshape(
            BLOCK_M, BLOCK_D
        )
    target, mask = _part(out, tile, PADDED, BLOCK_D, 1)
    tl.store(target, in_register_order(wide, BITS), mask)


def encode_rows(x: Tensor, format: str, global_scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`formats.encode` as a kernel, for x [T,D]."""
    form, (tokens, width) = FORMATS[format], x.shape
    x = x if x.stride(1) == 1 else x.contiguous()
    values = x.new_empty(tokens, width * form.bits // 8, dtype=form.dtype)
    scales = x.new_empty(tokens, cdiv(width, form.block), dtype=form.scale_dtype) if form.block else None
    launch, block_m, d_blocks = _bind(_encode, x.device, format, width)
    launch(
        cdiv(tokens, block_m) * d_blocks,
        x,
        global_scale,
        as_bytes(values),
        as_bytes(scales),
        x.stride(0),
        tokens,
    )
    return values, scales


def widen_rows(x: Tensor, scales: Tensor | None, format: str, width: int, block_k: int) -> Tensor:
    """Rows as `unpack.matmul` takes them: floats in its order, padded with zeros to a multiple of `block_k`.

    Quantised rows lose their block scales. bf16 holds an element times its scale exactly.
    """
    tokens = x.shape[0]
    dtype = x.dtype if scales is None else torch.float32 if interpreting() else torch.bfloat16
    out = x.new_empty(tokens, cdiv(width, block_k) * block_k, dtype=dtype)
    launch, block_m, d_blocks = _bind(_widen, x.device, format, width, out.shape[1])
    launch(cdiv(tokens, block_m) * d_blocks, as_bytes(x), as_bytes(scales), out, x.stride(0), tokens)
    return out


@cached
def _bind(
    kernel: object, device: torch.device, format: str, width: int, padded: int = 0
) -> tuple[Launcher, int, int]:
    """The kernel, a program's rows, and the programs across a row."""
    form, block_d = FORMATS[format], min(max(next_power_of_2(padded or width), 128), 256)
    own: dict[str, Any] = {"PADDED": padded} if kernel is _widen else {"NATIVE": has_fp8(device)}
    launcher = Launcher(
        kernel, device, D=width, BITS=form.bits, BLOCK=form.block or block_d,
        KIND=SCALE_KINDS[form.scale_dtype], BLOCK_M=ELEMENTS // block_d, BLOCK_D=block_d, **own,
    )  # fmt: skip
    return launcher, ELEMENTS // block_d, cdiv(padded or width, block_d)
