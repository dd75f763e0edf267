"""The backward through the down projection and the activation, in one kernel.

A pair with routing weight s adds s * (down @ h + bias) to its token, whose gradient is g. With b = g @ down:

    the gradient of s is h . b + bias . g, so the expert's output is not needed;
    that of the pre-activations is s * b times the activation's derivative;
    that of `down` is the sum of g outer (s * h), where h is computed again from the pre-activations.

A program owns one tile of b. That tile, its pre-activations and three results would not fit in the registers.
So it stores b where s * h will go, and reads it back from L2 a few rows at a time.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.experts.activation import activate, derivatives
from moelab.kernels.experts.blocks import store_rows
from moelab.kernels.experts.grouped import find_tile, matmul
from moelab.kernels.experts.hopper import down_backward as hopper
from moelab.kernels.experts.projection import Projection
from moelab.kernels.launch import Launcher, Tma, cached, has_tma, pdl_wait
from moelab.weights import ExpertWeights


@triton.jit(do_not_specialize=["K", "n_blocks", "group_m"])
def _down_backward(
    grad: tl.tensor,  # [T,H] if GATHER, or else [pairs,H] in expert order. A pointer or a descriptor.
    order: tl.tensor,  # [pairs]
    tiles: tl.tensor,
    w: tl.tensor,
    matrices: tl.tuple,
    saved: tl.tensor,  # [pairs,2I] with the gates first, or [pairs,I]
    topk_weights: tl.tensor,  # [T,K]
    d_pre: tl.tensor,  # [pairs,2I]: the pre-activations' gradient, in the order of gate_up's rows; or None
    weighted_h: tl.tensor,  # [pairs,I]: s * h
    dots: tl.tensor,  # [pairs,n_blocks]: h . b for each block of columns
    sorted_weights: tl.tensor,  # [pairs]: s
    grad_stride: tl.tensor,
    K: tl.tensor,
    n_blocks: tl.tensor,
    group_m: tl.tensor,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    CONFIG: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    if tl.program_id(0) >= tl.load(tiles) * n_blocks:
        return
    BLOCK_N: tl.constexpr = CONFIG.BLOCK_N
    STEP: tl.constexpr = min(BLOCK_M, 32)
    GATED: tl.constexpr = ACTIVATION != "relu2"
    WIDE: tl.constexpr = tl.float64 if CONFIG.fp32 else tl.float32
    expert, start, stop, pid_n = find_tile(tiles, tl.program_id(0), n_blocks, group_m, BLOCK_M)
    N, rows = matrices.N, start + tl.arange(0, BLOCK_M)
    pair = tl.load(order + rows, rows < stop, 0)
    tile_weights = tl.load(topk_weights + pair, rows < stop)
    tile = matmul(
        grad,
        grad_stride,
        pair // K if GATHER else rows,
        rows < stop,
        w,
        matrices,
        expert,
        pid_n,
        CONFIG,
        start,
    )
    store_rows(weighted_h, rows, rows < stop, pid_n * BLOCK_N, N, tile)
    tl.store(sorted_weights + rows, tile_weights, rows < stop)  # the row tile's other programs write the same
    tl.debug_barrier()

    column = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    for base in tl.range(start, stop, STEP, num_stages=4):
        row = (base + tl.arange(0, STEP)).to(tl.int64)[:, None]
        mask, first = (row < stop) & (column < N), row * (2 * N if GATED else N)
        s = tl.load(sorted_weights + row, row < stop, 0.0).to(WIDE)
        b = tl.load(weighted_h + row * N + column, mask, 0.0).to(WIDE)
        gate = tl.load(saved + first + column, mask, 0.0).to(WIDE)
        up = tl.load(saved + first + N + column, mask, 0.0).to(WIDE) if GATED else gate
        h = activate(gate, up, ACTIVATION)
        tl.store(dots + row * n_blocks + pid_n, tl.sum(h * b, 1, keep_dims=True), row < stop)
        if not ALIGNED:  # aligned rows are loaded a step ahead; otherwise a thread may still have to read b
            tl.debug_barrier()
        tl.store(weighted_h + row * N + column, s * h, mask)
        if d_pre is not None:
            d_gate, d_up = derivatives(gate, up, ACTIVATION)
            d_gate, d_up = s * b * d_gate, s * b * d_up
            if INTERLEAVED:
                both = 2 * pid_n * BLOCK_N + tl.arange(0, 2 * BLOCK_N)[None, :]
                tl.store(d_pre + first + both, tl.interleave(d_gate, d_up), (row < stop) & (both < 2 * N))
            else:
                tl.store(d_pre + first + column, d_gate, mask)
                if GATED:
                    tl.store(d_pre + first + N + column, d_up, mask)


def down_backward(
    projection: Projection,
    grad: Tensor,
    order: Tensor,
    tiles: Tensor,
    saved: Tensor,
    topk_weights: Tensor,
    weights: ExpertWeights,
    *,
    gather: bool,
    for_pre_activations: bool,
) -> tuple[Any, Tensor, Tensor, Tensor]:
    """The kernel's four results. `projection` is by the transpose of `down`."""
    pairs = order.shape[0]
    _, w, matrices, weighted_h, _ = projection.operands(grad, weights.down, None, pairs)
    d_pre = saved.new_empty(saved.shape) if for_pre_activations else None
    dots = saved.new_empty(pairs, projection.n_blocks, dtype=torch.float32)
    results = d_pre, weighted_h, dots, dots.new_empty(pairs)
    operands = grad, order, tiles, w, matrices, saved, topk_weights
    if projection.tile.specialized:
        hopper.launch(projection, weights.activation, weights.interleaved, *operands, *results)
        return results
    launch = _bind(projection, gather, weights.activation, weights.interleaved)
    launch(tiles.shape[0] // 4 * projection.n_blocks, *operands, *results, grad.stride(0))
    return results


@cached
def _bind(projection: Projection, gather: bool, activation: str, interleaved: bool) -> Launcher:
    tile, tma = projection.tile, {}
    if not gather and has_tma(projection.w.device, projection.a_row_bytes):
        tma["grad"] = Tma(TensorDescriptor.from_tensor, [tile.block_m, tile.block_k])
    constants: Any = {"GATHER": gather, "ACTIVATION": activation, "INTERLEAVED": interleaved}
    return projection.bind(_down_backward, tma, ALIGNED=projection.N % 16 == 0, **constants)
