"""Every expert on every token, with the router's weights as per-expert scales.

The work does not depend on the routing, and the weights are read in place. `down` is not one matrix in
this layout, so its kernel's reduction runs over the experts, with one inner product for each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.gemm import project, store_result, store_rows
from moelab.kernels.launch import await_inputs
from moelab.kernels.projection import Rows, projection, room_for
from moelab.routing import Routing
from moelab.tiles import Tile, cdiv, power_of_2
from moelab.weights import ExpertWeights


@triton.jit
def _share_of_grid(T: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A program's tokens, column block and remaining index. Tokens vary fastest, to share weights in L2."""
    job, row_tiles = tl.program_id(0), tl.cdiv(T, ROWS)
    token = job % row_tiles * ROWS + tl.arange(0, ROWS)
    return token.to(tl.int64), job // row_tiles % blocks, job // row_tiles // blocks


@triton.jit(do_not_specialize=["T", "blocks"])
def _up(
    x: tl.tensor,  # [T,H]
    w: tl.tensor,
    layout: tl.tuple,
    h: tl.tensor,  # [E,T,I]
    x_stride: tl.tensor,
    T: tl.tensor,
    blocks: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token, block, expert = _share_of_grid(T, blocks, ROWS)
    tile = project(x, x_stride, token, token < T, w, layout, expert, block, ROWS, SPEC)
    store_result(h, expert.to(tl.int64) * T + token, token < T, block * SPEC.outputs, layout, tile, SPEC)


@triton.jit(do_not_specialize=["T", "K", "E", "blocks", "splits"])
def _down(
    h: tl.tensor,  # [E,T,I]
    ids: tl.tensor,  # [T,K]
    shares: tl.tensor,  # [T,K]
    w: tl.tensor,
    layout: tl.tuple,
    partial: tl.tensor,  # [T,splits,H]
    h_stride: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    blocks: tl.tensor,
    splits: tl.tensor,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    token, block, split = _share_of_grid(T, blocks, ROWS)
    k = tl.arange(0, SLOTS)[None, :]
    exists = (token[:, None] < T) & (k < K)
    chosen = tl.load(ids + token[:, None] * K + k, exists, 0).to(tl.int64)
    chosen = tl.where(exists & (chosen >= 0) & (chosen < E), chosen, -1).to(tl.int32)
    share = tl.load(shares + token[:, None] * K + k, exists, 0.0).to(tl.float32)
    OUTPUTS: tl.constexpr = SPEC.outputs
    total = tl.zeros([ROWS, OUTPUTS], tl.float32)
    for expert in range(split, E, splits):
        expert = tl.cast(expert, tl.int32)
        source = expert.to(tl.int64) * T + token
        y = project(h, h_stride, source, token < T, w, layout, expert, block, ROWS, SPEC)
        scale = tl.sum(tl.where(chosen == expert, share, 0.0), 1)[:, None]
        routed = tl.max((chosen == expert).to(tl.int32), 1)[:, None] > 0
        total += tl.where(routed, scale * y, 0.0)  # a scale of 0 would let another expert's NaN through
    store_rows(partial, token * splits + split, token < T, block * SPEC.outputs, layout.width, total)


def dense_up(a: Rows, weights: ExpertWeights, tile: Tile) -> Rows:
    """[E*T,I]"""
    x, tokens, experts = a.values, len(a.values), len(weights.down)
    h = room_for(experts * tokens, a, weights, True, tile)
    w, layout, blocks, options = projection(a, weights, True, tile, h)
    _up[cdiv(tokens, tile.rows) * blocks * experts,](
        x, w, layout, h.values, x.stride(0), tokens, blocks, **options
    )
    return h


def dense_down(a: Rows, routing: Routing, weights: ExpertWeights, tile: Tile, splits: int) -> Tensor:
    """fp32 [T,splits,H]: each split's sum over its experts. A small batch needs splits to fill the card."""
    (tokens, top_k), (experts, hidden, _) = routing.ids.shape, weights.down.shape
    w, layout, blocks, options = projection(a, weights, False, tile)
    h = a.values
    partial = h.new_empty(tokens, splits, hidden, dtype=torch.float32)
    _down[cdiv(tokens, tile.rows) * blocks * splits,](
        h,
        *routing,
        w,
        layout,
        partial,
        h.stride(0),
        tokens,
        top_k,
        experts,
        blocks,
        splits,
        power_of_2(top_k),
        **options,
    )
    return partial
