"""The experts' forward pass on the host: look up the bound kernels, allocate and launch."""

from typing import Any

import torch
from torch import Tensor

from moelab.kernels.device import properties
from moelab.kernels.experts import tiles
from moelab.kernels.experts.combine import bind_combine
from moelab.kernels.experts.matvec import bind_matvec
from moelab.kernels.experts.projection import Layout, Projection
from moelab.kernels.experts.sort import MAX_SPANS, bind_sort
from moelab.kernels.launch import cached
from moelab.routing import Routing
from moelab.weights import ExpertWeights

MAX_PAIRS = 1 << 30  # the sort's indices are 32-bit, and TMA's row clipping takes one bit more
bind_projection = cached(Projection)


def forward(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    dense: bool,
    batch_invariant: bool,
    out: Tensor | None = None,
    saved: Tensor | None = None,
) -> Tensor:
    """[T,H] -> [T,H], in `out` if it is given. `saved` [T*K,2I] receives the pre-activations, sorted."""
    if not (shape := shape_of(routing, weights, x.itemsize)):
        return (x.new_empty(x.shape) if out is None else out).zero_()
    x, routing, weights = packed(x, routing, weights)
    gate_up, down, device = layout_of(weights.gate_up), layout_of(weights.down), properties(x.device)
    if dense:
        tiling = tiles.dense_tiling(shape, device, batch_invariant)
    elif saved is not None:
        tiling = tiles.sorted_tiling(shape, device, batch_invariant)
    else:
        tiling = tiles.inference_tiling(
            shape, device, batch_invariant, gate_up.strides[2] == down.strides[2] == 1
        )

    T, K, activation = shape.tokens, shape.top_k, (weights.activation, weights.interleaved)
    if tiling.path != "matvec":
        first = bind_projection(gate_up, tiling.up, K, x.dtype, *activation)
        second = bind_projection(down, tiling.down, K, x.dtype)
        return run_projections(tiling, first, second, x, routing, weights, out, saved)
    launch_up, up_blocks, launch_down, down_blocks = bind_matvec(tiling, gate_up, down, K, *activation)
    h = x.new_empty(T * K, shape.width)
    launch_up(T * K * up_blocks, x, routing.ids, weights.gate_up, weights.gate_up_bias, h, x.stride(0), T * K)
    out = x.new_empty(T, shape.hidden) if out is None else out
    launch_down(T * down_blocks, h, *routing, weights.down, weights.down_bias, out, out.stride(0), T)
    return out


def run_projections(
    tiling: tiles.Tiling,
    up: Projection,
    down: Projection,
    x: Any,
    routing: Routing,
    weights: ExpertWeights,
    out: Tensor | None,
    saved: Tensor | None = None,
) -> Tensor:
    """The paths that are two GEMMs and a combine. Quantised matrices take them too."""
    ids, position = routing.ids, None
    first, second = (weights.gate_up, weights.gate_up_bias), (weights.down, weights.down_bias)
    if tiling.path == "dense":
        h = up.dense_up(x, ids.shape[0], *first)
        y = down.dense_down(h, routing, tiling.splits, *second)
    elif tiling.path == "unsorted":
        position = ids.new_empty(ids.shape, dtype=torch.int32)
        h = up.unsorted(x, ids, position, *first)
        y = down.unsorted(h, ids, None, *second)
    else:
        order, position, row_tiles = sort_by_expert(ids, up.E, tiling.up.block_m)
        h = up.grouped(x, order, row_tiles, *first, saved)
        y = down.grouped(h, None, row_tiles, *second)
    del h  # before the result is allocated, which can then reuse its memory
    out = y.new_empty(ids.shape[0], down.N, dtype=down.dtype) if out is None else out
    return combine(y, position, *routing, up.E, out)


def sort_by_expert(
    ids: Tensor, num_experts: int, block_m: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`order`, `position` and `tiles`, as in sort.py: sized for the worst case, with the rest unset."""
    pairs = ids.numel()
    chunk = 64 if pairs <= 16384 else 128  # each pair is compared with all of its chunk: small is quicker
    span = chunk * (1 + (pairs - 1) // (chunk * MAX_SPANS))
    spans, most_tiles = 1 + (pairs - 1) // span, min(pairs, (pairs + num_experts * (block_m - 1)) // block_m)
    count, place, groups, bins = bind_sort(ids.device, num_experts, block_m, chunk)
    order = ids.new_empty(pairs, dtype=torch.int32)
    position, row_tiles, counts = order.new_empty(pairs), order.new_empty(2 + 4 * most_tiles), None
    if spans > 1:
        counts = order.new_empty(groups, spans, bins)
        count((spans, groups), ids, counts, pairs, span)
    place(spans, ids, counts, order, position, row_tiles, bounds, pairs, span)
    return order, position, row_tiles


def combine(
    y: Tensor, position: Tensor | None, ids: Tensor, topk_weights: Tensor | None, experts: int, out: Tensor
) -> Tensor:
    tokens, hidden = out.shape
    launch, blocks = bind_combine(y.device, experts, hidden, y.shape[0] // tokens)
    launch(tokens * blocks, y, position, ids, topk_weights, out, out.stride(0))
    return out


def shape_of(routing: Routing, weights: ExpertWeights, itemsize: int) -> tiles.Shape | None:
    """None if there are no pairs."""
    if (pairs := routing.ids.numel()) >= MAX_PAIRS:
        raise ValueError(f"T * K must be under 2^30, got {pairs}: pass a lower max_tokens")
    (T, K), (E, H, I) = routing.ids.shape, weights.down.shape
    return tiles.Shape(T, K, E, H, I, itemsize) if pairs else None


def layout_of(w: Tensor) -> Layout:
    return Layout(w.shape, w.stride(), w.dtype, w.device, w.data_ptr() % 16)


def packed(x: Tensor, routing: Routing, weights: ExpertWeights) -> tuple[Tensor, Routing, ExpertWeights]:
    """The kernels follow x's row stride and any strides of the matrices. The rest is made contiguous."""
    if not (routing.ids.is_contiguous() and routing.weights.is_contiguous()):
        routing = Routing(routing.ids.contiguous(), routing.weights.contiguous())
    if weights.gate_up_bias is not None:
        weights = weights._replace(gate_up_bias=weights.gate_up_bias.contiguous())
    if weights.down_bias is not None:
        weights = weights._replace(down_bias=weights.down_bias.contiguous())
    return x if x.stride(1) == 1 else x.contiguous(), routing, weights
