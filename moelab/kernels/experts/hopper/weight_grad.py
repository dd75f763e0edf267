"""The gradient of the experts' matrices, as in `../weight_grad.py`: out[e] = x[tokens of e].T @ rows[of e].

The producer gathers the tokens, so no sorted copy of them is made. They are always the tile's narrow side,
which is half as much to gather, and the consumers transpose the result if `out` needs that.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.device import cdiv, properties
from moelab.kernels.experts.blocks import split_columns
from moelab.kernels.experts.hopper import buffers, pipeline
from moelab.kernels.launch import Launcher, cached, pdl_wait

MAX_GROUP = 32  # of the row tiles that run side by side


class Args(NamedTuple):
    x: Any
    x_stride: Any
    rows: Any
    order: Any
    bounds: Any
    out: Any
    buffers: Any
    K: Any
    M: Any
    N_BLOCKS: Any
    GROUP_M: Any
    TRANSPOSE: Any


@gluon.jit(do_not_specialize=["jobs"])
def hopper_weight_grad(
    x: gl.tensor,  # [T,M]
    rows: gl.tensor,  # [pairs,N] in expert order: a ragged descriptor
    order: gl.tensor,  # [pairs]
    tiles: gl.tensor,  # the sort's table, for its counter
    bounds: gl.tensor,  # [E+1]
    out: gl.tensor,  # a descriptor of [E,M,N], or with TRANSPOSE of [E,N,M]
    x_stride: gl.tensor,
    jobs: gl.tensor,
    K: gl.constexpr,
    M: gl.constexpr,
    N_BLOCKS: gl.constexpr,
    GROUP_M: gl.constexpr,
    TRANSPOSE: gl.constexpr,
    REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    shared = buffers.allocate_all(64, 128, rows, out)
    pdl_wait(PDL)
    pipeline.run(
        _find, _load, _consume, 4, REGISTERS, jobs, tiles + 1,
        Args(x, x_stride, rows, order, bounds, out, shared, K, M, N_BLOCKS, GROUP_M, TRANSPOSE),
    )  # fmt: skip


@gluon.jit
def _find(job: gl.tensor, args: Args) -> gl.tuple:
    """The expert, its range of rows, and the job's number among the expert's."""
    EACH: gl.constexpr = (args.M + 127) // 128 * args.N_BLOCKS
    expert = job // EACH
    return expert, gl.load(args.bounds + expert), gl.load(args.bounds + expert + 1), job % EACH


@gluon.jit
def _place(tile: gl.tuple, args: Args) -> gl.tuple:
    """A tile's first row and column, and its steps. An expert with no rows takes one step of zeros.

    GROUP_M row tiles run side by side, so their operand stays in L2 while the other streams by.
    """
    _, start, stop, job = tile
    m = job // (args.GROUP_M * args.N_BLOCKS) * args.GROUP_M + job % args.GROUP_M
    return m * 128, job // args.GROUP_M % args.N_BLOCKS * 256, gl.maximum(gl.cdiv(stop - start, 64), 1)


@gluon.jit
def _load(pipe: pipeline.Pipe, args: Args, tile: gl.tuple, turn: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = buffers.copy_layout(16)
    m, n, steps = _place(tile, args)
    start, stop, lane = tile[1], tile[2], gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    column = m + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    pairs = gl.load(args.order + start + lane, start + lane < stop, 0)
    for step in range(steps):
        first, tokens = start + 64 * step, pairs.to(gl.uint32) // args.K  # unsigned numbers are quicker
        source = args.x + column + tokens.to(gl.uint64) * args.x_stride.to(gl.uint32)
        mask = (lane < stop - first) & ((column < args.M) | (args.M % 128 == 0))
        pairs = gl.load(args.order + first + 64 + lane, lane < stop - first - 64, 0)  # the next step's
        slot, full = pipeline.begin_stage(pipe, turn + step, 128 * 256)
        buffers.tma_load(args.rows, buffers.ragged_indices(first, stop, n), full, args.buffers.b.index(slot))
        buffers.gather(buffers.as_2d(args.buffers.a, slot), source, mask)
        pipeline.end_stage(pipe, full, step, steps)
    return turn + steps


@gluon.jit
def _consume(pipe: pipeline.Pipe, args: Args, GROUP: gl.constexpr) -> None:
    tile, taken = pipeline.next_tile(pipe, 0)
    turn, pending = 0, buffers.no_pending_store(args.out, buffers.zeros())
    while tile[0] >= 0:
        m, n, steps = _place(tile, args)
        acc = buffers.begin_product(pipe, args.buffers, GROUP, turn, "tn")
        buffers.store(args.out, args.buffers, GROUP, pending[0], pending[1], 0, args.TRANSPOSE)
        acc = buffers.end_product(pipe, args.buffers, GROUP, turn, "tn", acc, steps)
        left, right = split_columns(acc.to(args.out.dtype), 2)
        buffers.store(args.out, args.buffers, GROUP, left, (tile[0], m + 64 * GROUP, n), 0, args.TRANSPOSE)
        pending = right, (tile[0], m + 64 * GROUP, n + 128)
        tile, taken = pipeline.next_tile(pipe, taken)
        turn += steps
    buffers.store(args.out, args.buffers, GROUP, pending[0], pending[1], 0, args.TRANSPOSE)
    tma.store_wait(0)


def weight_grad(x: Tensor, rows: Tensor, order: Tensor, tiles: Tensor, bounds: Tensor, out: Tensor) -> None:
    """Fill `out` [E,M,N], which is contiguous or the transpose of that."""
    x, transpose = buffers.aligned(x), not out.is_contiguous()
    launch = _bind(out.device, len(order) // len(x), transpose, *out.shape)
    launch(
        properties(out.device).sms, x, rows, order, tiles, bounds, out.mT if transpose else out, x.stride(0)
    )


@cached
def _bind(device: torch.device, top_k: int, transpose: bool, E: int, M: int, N: int) -> Launcher:
    m_blocks, n_blocks = cdiv(M, 128), cdiv(N, 256)
    tma = {
        "rows": buffers.ragged(64, 256),
        "out": buffers.swizzled(TensorDescriptor.from_tensor, [1, 64, 64]),
    }
    return Launcher(
        hopper_weight_grad, device, True, tma, jobs=E * m_blocks * n_blocks, K=top_k, M=M, N_BLOCKS=n_blocks,
        GROUP_M=max(size for size in range(1, MAX_GROUP + 1) if m_blocks % size == 0), TRANSPOSE=transpose,
        **pipeline.options(216, 72),
    )  # fmt: skip
