"""Shared memory: its layouts, a consumer's product of what lies there, and its stores through it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from moelab.kernels.experts.blocks import split_columns
from moelab.kernels.experts.hopper import pipeline
from moelab.kernels.launch import Tma

# Triton 3.6 has only the second names, and 3.9 only the first.
gather = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


def swizzled(make: Callable[..., Any], *args: Any) -> Tma:
    """As `Tma(make, *args)`, for Gluon, whose descriptors also name a block's layout in shared memory."""

    def describe(tensor: Tensor) -> TensorDescriptor:
        plain, size = make(tensor, *args), tensor.itemsize
        layout = gl.NVMMASharedLayout(min(plain.block_shape[-1] * size, 128), 8 * size, len(plain.shape))
        return TensorDescriptor(tensor, plain.shape, plain.strides, plain.block_shape, layout)

    return Tma(describe)


def ragged(rows: int, columns: int) -> Tma:
    """For a block of rows in expert order. Past an expert's last, TMA reads zeros and writes nothing."""
    return swizzled(create_ragged_descriptor, [rows, columns])


def aligned(rows: Tensor) -> Tensor:
    """Rows that the producer can gather, 16 bytes at a time. Their width is a multiple of 16."""
    if rows.data_ptr() % 16 or rows.stride(0) % 16 or rows.stride(0) >> 31:
        return rows.clone(memory_format=torch.contiguous_format)
    return rows


def split_sides(rows: Tensor | None, width: int) -> tuple[Tensor | None, ...]:
    """The gate's and the up's columns of pre-activations, with None for what is not there."""
    if rows is None or rows.shape[-1] == width:
        return rows if rows is None else rows.flatten(0, -2), None
    return rows.flatten(0, -2).chunk(2, 1)


class Buffers(NamedTuple):
    """For a tile of 128 x 256. Each stage has an `a` and a `b`, and each consumer has two of `out`."""

    a: Any
    b: Any
    out: Any


@gluon.constexpr_function
def copy_layout(bits: int) -> gl.BlockedLayout:
    """For the producer's gathers: 16 bytes a thread, and eight threads to a cache line."""
    return gl.BlockedLayout([1, 128 // bits], [4, 8], [2, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    """Of a consumer's accumulator, for operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def allocate(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_shape, descriptor.layout)  # noqa: RUF005


@gluon.jit
def allocate_all(
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, b: gl.tensor, out: gl.tensor, B_LOADS: gl.constexpr = 1
) -> Buffers:
    """Four stages and four store buffers: 224 KB, nearly all of an SM's shared memory.

    `a` is shaped as a `ragged` block. A stage of `b` holds B_LOADS of its blocks, side by side.
    """
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, b.dtype.primitive_bitwidth, 4)
    SHAPE: gl.constexpr = [4] + b.block_shape[:-1] + [B_LOADS * b.block_shape[-1]]  # noqa: RUF005
    a = gl.allocate_shared_memory(b.dtype, [4, 1, 1, ROWS, COLUMNS], LAYOUT)
    return Buffers(a, gl.allocate_shared_memory(b.dtype, SHAPE, b.layout), allocate(out, 4))


@gluon.jit
def as_2d(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    buffer = buffers.index(index)
    return buffer.reshape([buffer.numel // buffer.shape[-1], buffer.shape[-1]])


@gluon.jit
def ragged_indices(start: gl.tensor, stop: gl.tensor, column: gl.tensor) -> gl.tuple:
    outer, inner, row = to_ragged_indices(start, stop - start, 0)
    return gl.to_tensor(outer), inner, row, gl.to_tensor(column)


@gluon.jit
def store(
    out: gl.tensor,  # a descriptor, whose block is one buffer
    buffers: Buffers,
    GROUP: gl.constexpr,
    block: gl.tensor,  # a consumer's 64 rows
    indices: gl.tuple,
    FIRST: gl.constexpr = 0,  # the number of buffers filled so far: the two must take turns
    TRANSPOSE: gl.constexpr = False,  # the block's last two indices are those of `out`, swapped
) -> None:
    WIDTH: gl.constexpr = out.block_shape[-1]
    parts = split_columns(block.to(out.dtype), block.shape[1] // WIDTH)
    for i in gl.static_range(len(parts)):
        index = 2 * GROUP + (FIRST + i) % 2
        tma.store_wait(1)
        if TRANSPOSE:
            as_2d(buffers.out, index).store(parts[i].permute(1, 0))
            at = (indices[0], indices[2] + i * WIDTH, indices[1])
        else:
            as_2d(buffers.out, index).store(parts[i])
            at = indices[:-1] + (indices[-1] + i * WIDTH,)  # noqa: RUF005
        hopper.fence_async_shared()
        tma_store(out, at, buffers.out.index(index))


@gluon.jit
def zeros() -> gl.tensor:
    return gl.zeros([64, 256], gl.float32, product_layout(256, 16))


@gluon.jit
def no_pending_store(out: gl.tensor, result: gl.tensor) -> gl.tuple:
    """A dummy for the last 128 columns of `result`. Its indices are out of bounds, so TMA drops it.

    The store buffers take half of a tile. So a consumer keeps the other half *pending* in registers, and
    stores it once the next tile's product is under way.
    """
    block = split_columns(result.to(out.dtype), result.shape[1] // 128)[-1]
    indices = (gl.to_tensor(0),) * (len(out.block_shape) - 1)
    return block, indices + (gl.to_tensor(1 << 30),)  # noqa: RUF005


@gluon.jit
def begin_product(
    pipe: pipeline.Pipe, buffers: Buffers, GROUP: gl.constexpr, turn: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """Start a tile's first step. As in BLAS, FORM has a "t" for an operand that is transposed."""
    return _step(pipe, buffers, GROUP, turn, FORM, zeros(), False)


@gluon.jit
def end_product(
    pipe: pipeline.Pipe,
    buffers: Buffers,
    GROUP: gl.constexpr,
    turn: gl.tensor,
    FORM: gl.constexpr,
    acc: gl.tensor,
    steps: gl.tensor,
) -> gl.tensor:
    """The other steps. A stage is released once the next one's product has been started."""
    for step in range(1, steps):
        acc = _step(pipe, buffers, GROUP, turn + step, FORM, acc, True)
        pipeline.release(pipe.stages, turn + step - 1)
    acc = hopper.warpgroup_mma_wait(0, deps=(acc,))
    pipeline.release(pipe.stages, turn + steps - 1)
    return acc


@gluon.jit
def _step(
    pipe: pipeline.Pipe,
    buffers: Buffers,
    GROUP: gl.constexpr,
    turn: gl.tensor,
    FORM: gl.constexpr,
    acc: gl.tensor,
    ADD: gl.constexpr,
) -> gl.tensor:
    slot = pipeline.wait_full(pipe.stages, turn)
    a, b = as_2d(buffers.a, slot).slice(64 * GROUP, 64, 1 if FORM == "tn" else 0), as_2d(buffers.b, slot)
    a, b = a.permute((1, 0)) if FORM == "tn" else a, b.permute((1, 0)) if FORM == "nt" else b
    return hopper.warpgroup_mma_wait(1, deps=(hopper.warpgroup_mma(a, b, acc, use_acc=ADD, is_async=True),))
