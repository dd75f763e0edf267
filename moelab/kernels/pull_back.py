"""The backward through the down projection and the activation, in one kernel.

A pair adds share * (down @ h + bias) to its token, whose gradient is g. With b = g @ down:

    the share's gradient is h . b + bias . g, so the expert's output is not needed;
    the pre-activations' is share * b times the activation's slope;
    `down`'s is the sum of g outer (share * h), where h is computed again from the kept pre-activations.

A program owns one tile of b. It parks the tile where share * h will go, and reads it back from L2 a few rows
at a time: the whole tile, its pre-activations and three results would not fit in the registers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.activation import activate, slopes
from moelab.kernels.gemm import store_rows
from moelab.kernels.grouped import locate, multiply_rows
from moelab.kernels.launch import await_inputs
from moelab.kernels.projection import Rows, describable, projection
from moelab.tiles import Tile
from moelab.weights import ExpertWeights


class PulledBack(NamedTuple):
    """Rows in expert order, unset past the last expert's."""

    inner: Tensor | None  # [pairs,2I]: the pre-activations' gradient, in the order of gate_up's rows
    weighted: Tensor  # [pairs,I]: share * h
    dots: Tensor  # [pairs,blocks]: h . b for each block of columns
    shares: Tensor  # [pairs]


@triton.jit(do_not_specialize=["K", "blocks", "group"])
def _pull_back(
    grad: tl.tensor,  # [T,H] to be gathered, or [pairs,H] in expert order, as pointer or descriptor
    order: tl.tensor,  # [pairs]
    tiles: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    kept: tl.tensor,  # [pairs,2I] with the gates first, or [pairs,I]
    shares: tl.tensor,  # [T,K]
    out: tl.tuple,
    grad_stride: tl.tensor,
    K: tl.tensor,
    blocks: tl.tensor,
    group: tl.tensor,
    GATHER: tl.constexpr,
    ALIGNED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    if tl.program_id(0) >= tl.load(tiles) * blocks:
        return
    COLUMNS: tl.constexpr = SPEC.columns
    SLAB: tl.constexpr = min(ROWS, 32)
    WIDE: tl.constexpr = tl.float32 if SPEC.precision == "" else tl.float64
    place = locate(tiles, tl.program_id(0), blocks, group, ROWS)
    _, start, stop, block = place
    N, rows = layout.width, start + tl.arange(0, ROWS)
    own_shares = tl.load(shares + tl.load(order + rows, rows < stop, 0), rows < stop)
    if GATHER:
        tile = multiply_rows(grad, order, grad_stride, K, w, layout, place, ROWS, SPEC)
    else:
        tile = multiply_rows(grad, None, grad_stride, K, w, layout, place, ROWS, SPEC)
    store_rows(out.weighted, rows, rows < stop, block * COLUMNS, N, tile)
    tl.store(out.shares + rows, own_shares, rows < stop)  # the row tile's other programs write the same
    tl.debug_barrier()

    column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    for base in tl.range(start, stop, SLAB, num_stages=4):
        row = (base + tl.arange(0, SLAB)).to(tl.int64)[:, None]
        inside, first = (row < stop) & (column < N), row * (2 * N if GATED else N)
        share = tl.load(out.shares + row, row < stop, 0.0).to(WIDE)
        b = tl.load(out.weighted + row * N + column, inside, 0.0).to(WIDE)
        gate = tl.load(kept + first + column, inside, 0.0).to(WIDE)
        up = tl.load(kept + first + N + column, inside, 0.0).to(WIDE) if GATED else gate
        h = activate(gate, up, ACTIVATION)
        tl.store(out.dots + row * blocks + block, tl.sum(h * b, 1, keep_dims=True), row < stop)
        if not ALIGNED:  # aligned rows are fetched a step ahead; others' b may still be awaited by a thread
            tl.debug_barrier()
        tl.store(out.weighted + row * N + column, share * h, inside)
        if out.inner is not None:
            by_gate, by_up = slopes(gate, up, ACTIVATION)
            by_gate, by_up = share * b * by_gate, share * b * by_up
            if INTERLEAVED:
                both = 2 * block * COLUMNS + tl.arange(0, 2 * COLUMNS)[None, :]
                tl.store(
                    out.inner + first + both, tl.interleave(by_gate, by_up), (row < stop) & (both < 2 * N)
                )
            else:
                tl.store(out.inner + first + column, by_gate, inside)
                if GATED:
                    tl.store(out.inner + first + N + column, by_up, inside)


def pull_back(
    grad: Tensor,
    order: Tensor,
    tiles: Tensor,
    kept: Tensor,
    shares: Tensor,
    weights: ExpertWeights,
    tile: Tile,
    *,
    gather: bool,
    inner: bool,
) -> PulledBack:
    """`grad` is [T,H] if `gather`, and otherwise one row a pair, sorted. `inner` asks for that result."""
    w, layout, blocks, options = projection(
        Rows(grad), ExpertWeights(weights.down, weights.down.mT), False, tile
    )
    pairs = len(order)
    out = PulledBack(
        kept.new_empty(kept.shape) if inner else None,
        kept.new_empty(pairs, layout.width),
        kept.new_empty(pairs, blocks, dtype=torch.float32),
        kept.new_empty(pairs, dtype=torch.float32),
    )
    described = not gather and describable(grad)
    source = TensorDescriptor.from_tensor(grad, [tile.rows, tile.depth]) if described else grad
    _pull_back[len(tiles) // 4 * blocks,](
        source, order, tiles, w, layout, kept, shares, out, grad.stride(0), shares.shape[1], blocks,
        tile.group, gather, layout.width % 16 == 0, weights.activation, weights.gated, weights.interleaved,
        **options,
    )  # fmt: skip
    return out
