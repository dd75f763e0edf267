"""The experts' backward pass on the host. No sum is atomic, and nothing is read back.

The sort is stable, so running it again finds the rows of the saved pre-activations. Each scratch buffer is
freed as early as it can be, and work that no wanted gradient needs is skipped.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelab._compat import interpreting
from moelab.kernels.device import properties
from moelab.kernels.experts import tiles
from moelab.kernels.experts.down_backward import down_backward
from moelab.kernels.experts.forward import (
    combine,
    layout_of,
    packed,
    shape_of,
    sort_by_expert,
)
from moelab.kernels.experts.hopper.weight_grad import weight_grad as hopper_weight_grad
from moelab.kernels.experts.permute import permute
from moelab.kernels.experts.projection import Layout, Projection
from moelab.kernels.experts.reductions import bias_grad, topk_weights_grad
from moelab.kernels.experts.weight_grad import weight_grad
from moelab.kernels.launch import cached
from moelab.routing import Routing
from moelab.weights import ExpertWeights, differentiable, empty_gradient


def backward(
    grad: Tensor,
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    saved: Tensor | None,
    batch_invariant: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients of those `differentiable` tensors that are `wanted`.

    `saved` is as the forward filled it. If it is None, the pre-activations are computed again.
    """
    if not (shape := shape_of(routing, weights, x.itemsize)):
        inputs = zip(differentiable(x, routing, weights), wanted, strict=True)
        return [empty_gradient(t).zero_() for t, needed in inputs if needed]
    for_x, for_topk_weights, for_gate_up, for_down, for_gate_up_bias, for_down_bias = wanted
    x, routing, weights = packed(x, routing, weights)
    grad = grad if grad.stride(1) == 1 else grad.contiguous()
    tiling = tiles.backward_tiling(shape, properties(x.device), batch_invariant)
    ids, E, layouts = routing.ids, shape.experts, (layout_of(weights.gate_up), layout_of(weights.down))
    up, through_down, through_up = _bind(
        tiling, *layouts, shape.top_k, weights.activation, weights.interleaved
    )
    dx = d_topk_weights = d_gate_up = d_down = d_gate_up_bias = d_down_bias = None

    bounds = ids.new_empty(E + 1, dtype=torch.int32)
    order, position, row_tiles = sort_by_expert(ids, E, tiling.through_down.block_m, bounds)
    if saved is None:
        saved = x.new_empty(ids.numel(), weights.gate_up.shape[1])
        up.grouped(x, order, row_tiles, weights.gate_up, weights.gate_up_bias, saved)

    # Hopper's weight gradient gathers its tokens. The plain one needs a sorted copy.
    gathers = tiling.weight_grad.specialized and not interpreting()

    def matrix_grad(tokens: Tensor, copy: Tensor | None, rows: Tensor, out: Tensor) -> None:
        if gathers:
            hopper_weight_grad(tokens, rows, order, row_tiles, bounds, out)
        else:
            copy = permute(tokens, ids, position, E) if copy is None else copy
            weight_grad(copy, rows, bounds, tiling.weight_grad, out)

    copy = permute(grad, ids, position, E) if for_down and not gathers else None
    rows = grad if copy is None or through_down.tile.specialized else copy
    d_pre, weighted_h, dots, sorted_weights = down_backward(
        through_down, rows, order, row_tiles, saved, routing.weights, weights,
        gather=rows is grad, for_pre_activations=for_x or for_gate_up or for_gate_up_bias,
    )  # fmt: skip
    if for_topk_weights:
        d_topk_weights = topk_weights_grad(dots, position, routing, grad, weights.down_bias, E)
    if for_down:
        matrix_grad(grad, copy, weighted_h, d_down := empty_gradient(weights.down))
    if for_down_bias:
        copy = permute(grad, ids, position, E) if copy is None else copy
        d_down_bias = bias_grad(copy, bounds, sorted_weights)
    del rows, copy, weighted_h, dots, saved

    if for_x:
        rows = through_up.grouped(d_pre, None, row_tiles, weights.gate_up, None)
        dx = combine(rows, position, ids, None, E, x.new_empty(x.shape))
        del rows
    if for_gate_up:
        matrix_grad(x, None, d_pre, (d_gate_up := empty_gradient(weights.gate_up)).mT)
    if for_gate_up_bias:
        d_gate_up_bias = bias_grad(d_pre, bounds, None)
    return [g for g in (dx, d_topk_weights, d_gate_up, d_down, d_gate_up_bias, d_down_bias) if g is not None]


@cached
def _bind(
    tiling: tiles.BackwardTiling, gate_up: Layout, down: Layout, top_k: int, *activation: Any
) -> tuple[Projection, Projection, Projection]:
    """The forward's up projection, and the two that carry a gradient back, by the transposed matrices."""
    return (
        Projection(gate_up, tiling.up, top_k, down.dtype, *activation),
        Projection(down.mT, tiling.through_down, top_k, down.dtype),
        Projection(gate_up.mT, tiling.through_up, top_k, down.dtype),
    )
