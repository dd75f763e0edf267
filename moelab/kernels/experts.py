"""The two Triton backends, as sequences of launches. Neither reads anything back to the host."""

import torch
from torch import Tensor

from moelab import tiles
from moelab.kernels.combine import combine
from moelab.kernels.dense import dense_down, dense_up
from moelab.kernels.grouped import grouped_gemm
from moelab.kernels.launch import card_of
from moelab.kernels.matvec import matvec_down, matvec_up
from moelab.kernels.permute import permute
from moelab.kernels.projection import Rows
from moelab.kernels.quantized.codes import has_fp8
from moelab.kernels.quantized.tokens import encode_rows, widen_rows
from moelab.kernels.sort import sort_by_expert
from moelab.kernels.unsorted import unsorted_gemm
from moelab.quantized import Quantized
from moelab.quantized.tiles import loop_of, plan_quantized
from moelab.routing import Routing
from moelab.weights import ExpertWeights

MAX_PAIRS = 1 << 30  # the sort's indices are 32-bit, and TMA's row clipping takes one bit more


def experts(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    dense: bool,
    batch_invariant: bool,
    out: Tensor | None,
    kept: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`kept` [T,K,2I], if given, takes the pairs' pre-activations in expert order, for the backward.

    If `gate_up` wants quantised tokens, x holds their values, and `scales` their block scales.
    """
    if routing.ids.numel() == 0:
        return (_room(x, weights) if out is None else out).zero_()
    if routing.ids.numel() >= MAX_PAIRS:
        raise ValueError(f"T * K must be under 2^30, got {routing.ids.numel()}: pass a lower max_tokens")
    if out is not None and out.stride(1) != 1:
        return out.copy_(experts(x, routing, weights, dense, batch_invariant, None, kept, scales))
    shape, card = shape_of(routing, weights), card_of(x.device)
    if weights.dtype is not None:
        loops = loop_of(weights.gate_up), loop_of(weights.down)
        plan = plan_quantized(shape, loops, card, batch_invariant, dense)
    elif dense:
        plan = tiles.plan_dense(shape, card, batch_invariant)
    elif kept is not None:
        plan = tiles.plan_sorted(shape, card, batch_invariant)
    else:
        rows_contiguous = weights.gate_up.stride(2) == weights.down.stride(2) == 1
        plan = tiles.plan_grouped(shape, card, batch_invariant, rows_contiguous)
    with torch.cuda.device_of(x):
        return launch(
            plan, *packed(x, routing, weights), out, None if kept is None else kept.flatten(0, 1), scales
        )


def launch(
    plan: tiles.Plan,
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    out: Tensor | None,
    kept: Tensor | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    ids, num_experts = routing.ids, weights.down.shape[0]
    position = None
    if plan.path == "matvec":
        out = x.new_empty(x.shape) if out is None else out
        matvec_down(matvec_up(x, ids, weights, plan.up), routing, weights, plan.down, out)
        return out
    rows = _ready(Rows(x, scales), weights.gate_up, plan.up)
    if plan.path == "dense":
        rows = _ready(dense_up(rows, weights, plan.up), weights.down, plan.down)
        y = dense_down(rows, routing, weights, plan.down, plan.splits).flatten(0, 1)
    elif plan.path == "unsorted":
        position = ids.new_empty(ids.shape, dtype=torch.int32)
        rows = _ready(unsorted_gemm(rows, ids, position, weights, plan.up), weights.down, plan.down)
        y = unsorted_gemm(rows, ids, None, weights, plan.down).values
    else:
        order, position, row_tiles = sort_by_expert(ids, num_experts, plan.up.rows)
        rows, gather = (Rows(permute(x, ids, position, num_experts)), None) if plan.permute else (rows, order)
        rows = grouped_gemm(rows, gather, row_tiles, ids.shape[1], weights, plan.up, up=True, kept=kept)
        rows = _ready(rows, weights.down, plan.down)
        y = grouped_gemm(rows, None, row_tiles, ids.shape[1], weights, plan.down, up=False).values
        del order, gather, row_tiles
    del rows
    if out is None:  # only now, so that it can reuse the scratch memory
        out = _room(x, weights)
    combine(y, position, *routing, num_experts, out)
    return out


def _ready(rows: Rows, matrices: Tensor | Quantized, tile: tiles.Tile) -> Rows:
    """`rows` as the loop for `matrices` takes them. They may have been quantised already."""
    if rows.ready or not isinstance(matrices, Quantized):
        return rows
    values, scales, _ = rows
    if values.itemsize > 1 and matrices.input_format is not None:
        values, scales = encode_rows(values, matrices.input_format, matrices.input_scale)
    elif values.itemsize == 1:
        values, scales = values.contiguous(), scales if scales is None else scales.contiguous()
    if loop_of(matrices) == "unpack":
        return Rows(widen_rows(values, scales, matrices, tile.depth))
    return Rows(values if has_fp8(values.device) else values.view(torch.uint8), scales)


def _room(x: Tensor, weights: ExpertWeights) -> Tensor:
    return x.new_empty(len(x), weights.down.shape[1], dtype=weights.dtype)


def shape_of(routing: Routing, weights: ExpertWeights) -> tiles.Shape:
    (tokens, top_k), (num_experts, hidden, width) = routing.ids.shape, weights.down.shape
    return tiles.Shape(
        tokens, top_k, num_experts, hidden, width, (weights.dtype or weights.down.dtype).itemsize
    )


def packed(x: Tensor, routing: Routing, weights: ExpertWeights) -> tuple[Tensor, Routing, ExpertWeights]:
    """The kernels follow x's row stride and any strides of the matrices. The rest is small: pack it."""
    up_bias, down_bias = (
        b if b is None else b.contiguous() for b in (weights.gate_up_bias, weights.down_bias)
    )
    return (
        x if x.stride(1) == 1 else x.contiguous(),
        Routing(routing.ids.contiguous(), routing.weights.contiguous()),
        weights._replace(gate_up_bias=up_bias, down_bias=down_bias),
    )
