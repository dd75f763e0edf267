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
from moelab.kernels.sort import sort_by_expert
from moelab.kernels.unsorted import unsorted_gemm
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
) -> Tensor:
    """`kept` [T,K,2I], if given, takes the pairs' pre-activations in expert order, for the backward."""
    if routing.ids.numel() == 0:
        return x.new_zeros(x.shape) if out is None else out.zero_()
    if routing.ids.numel() >= MAX_PAIRS:
        raise ValueError(f"T * K must be under 2^30, got {routing.ids.numel()}: pass a lower max_tokens")
    if out is not None and out.stride(1) != 1:
        return out.copy_(experts(x, routing, weights, dense, batch_invariant, None, kept))
    shape, card = shape_of(routing, weights), card_of(x.device)
    if dense:
        plan = tiles.plan_dense(shape, card, batch_invariant)
    elif kept is not None:
        plan = tiles.plan_sorted(shape, card, batch_invariant)
    else:
        rows_contiguous = weights.gate_up.stride(2) == weights.down.stride(2) == 1
        plan = tiles.plan_grouped(shape, card, batch_invariant, rows_contiguous)
    with torch.cuda.device_of(x):
        return launch(plan, *packed(x, routing, weights), out, None if kept is None else kept.flatten(0, 1))


def launch(
    plan: tiles.Plan,
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    out: Tensor | None,
    kept: Tensor | None = None,
) -> Tensor:
    ids, num_experts = routing.ids, weights.down.shape[0]
    position = None
    if plan.path == "matvec":
        out = x.new_empty(x.shape) if out is None else out
        matvec_down(matvec_up(x, ids, weights, plan.up), routing, weights, plan.down, out)
        return out
    if plan.path == "dense":
        y = dense_down(dense_up(x, weights, plan.up), routing, weights, plan.down, plan.splits).flatten(0, 1)
    elif plan.path == "unsorted":
        position = ids.new_empty(ids.shape, dtype=torch.int32)
        y = unsorted_gemm(unsorted_gemm(x, ids, position, weights, plan.up), ids, None, weights, plan.down)
    else:
        order, position, row_tiles = sort_by_expert(ids, num_experts, plan.up.rows)
        y, gather = (permute(x, ids, position, num_experts), None) if plan.permute else (x, order)
        y = grouped_gemm(y, gather, row_tiles, ids.shape[1], weights, plan.up, up=True, kept=kept)
        y = grouped_gemm(y, None, row_tiles, ids.shape[1], weights, plan.down, up=False)
        del order, gather, row_tiles
    if out is None:  # only now, so that it can reuse the scratch memory
        out = x.new_empty(x.shape)
    combine(y, position, *routing, num_experts, out)
    return out


def shape_of(routing: Routing, weights: ExpertWeights) -> tiles.Shape:
    (tokens, top_k), (num_experts, hidden, width) = routing.ids.shape, weights.down.shape
    return tiles.Shape(tokens, top_k, num_experts, hidden, width, weights.down.itemsize)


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
