"""The experts' backward, as a sequence of launches. Nothing is atomic, and the host reads nothing.

The sort is stable, so running it again finds the rows of the kept pre-activations. Each scratch buffer is
dropped as soon as it can be, and whatever no wanted gradient needs is skipped.
"""

from itertools import compress

import torch
from torch import Tensor

from moelab import tiles
from moelab.kernels.combine import combine
from moelab.kernels.experts import packed, shape_of
from moelab.kernels.grouped import grouped_gemm
from moelab.kernels.launch import card_of
from moelab.kernels.outer import outer
from moelab.kernels.permute import permute
from moelab.kernels.projection import Rows
from moelab.kernels.pull_back import pull_back
from moelab.kernels.sort import sort_by_expert
from moelab.kernels.sums import bias_gradient, share_gradient
from moelab.routing import Routing
from moelab.weights import ExpertWeights, empty_gradient


def backward(
    grad: Tensor,
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    kept: Tensor,
    batch_invariant: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """Those that are `wanted` of the gradients of x, the routing weights, the two matrices and their biases.

    `kept` is [T,K,2I] as the forward filled it. If its width is 0, the pre-activations are computed again.
    """
    if routing.ids.numel() == 0:
        inputs = (x, routing.weights, weights.gate_up, weights.down, weights.gate_up_bias, weights.down_bias)
        return [empty_gradient(t).zero_() for t in compress(inputs, wanted) if t is not None]
    plan = tiles.plan_backward(shape_of(routing, weights), card_of(x.device), batch_invariant)
    grad = grad if grad.stride(1) == 1 else grad.contiguous()
    with torch.cuda.device_of(x):
        return launch(plan, grad, *packed(x, routing, weights), kept.flatten(0, 1), wanted)


def launch(
    plan: tiles.BackwardPlan,
    grad: Tensor,
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    kept: Tensor,
    wanted: list[bool],
) -> list[Tensor]:
    for_x, for_shares, for_gate_up, for_down, for_gate_up_bias, for_down_bias = wanted
    ids, top_k, experts = routing.ids, routing.ids.shape[1], len(weights.down)
    found: dict[int, Tensor] = {}
    bounds = ids.new_empty(experts + 1, dtype=torch.int32)
    order, position, row_tiles = sort_by_expert(ids, experts, plan.back.rows, bounds)
    if kept.shape[1] == 0:
        kept = x.new_empty(len(kept), weights.gate_up.shape[1])
        grouped_gemm(Rows(x), order, row_tiles, top_k, weights, plan.up, up=True, kept=kept)

    # A sum over rows gathers them more slowly than it takes to copy them into expert order.
    copied = for_down or for_down_bias
    rows = permute(grad, ids, position, experts) if copied else grad
    inner, weighted, dots, shares = pull_back(
        rows, order, row_tiles, kept, routing.weights, weights, plan.back,
        gather=not copied, inner=for_x or for_gate_up or for_gate_up_bias,
    )  # fmt: skip
    if for_shares:
        found[1] = share_gradient(dots, position, routing, grad, weights.down_bias, experts)
    if for_down:
        found[3] = outer(rows, weighted, bounds, plan.outer, empty_gradient(weights.down))
    if for_down_bias:
        found[5] = bias_gradient(rows, bounds, shares)
    del rows, weighted, dots, kept

    if inner is not None:
        if for_x:  # inner @ gate_up is a down projection by its transpose
            transposed = ExpertWeights(weights.gate_up, weights.gate_up.mT)
            rows = grouped_gemm(Rows(inner), None, row_tiles, top_k, transposed, plan.input, up=False).values
            found[0] = x.new_empty(x.shape)
            combine(rows, position, ids, None, experts, found[0])
            del rows
        if for_gate_up:
            rows = permute(x, ids, position, experts)
            found[2] = outer(inner, rows, bounds, plan.outer, empty_gradient(weights.gate_up))
        if for_gate_up_bias:
            found[4] = bias_gradient(inner, bounds, None)
    return [found[i] for i in compress(range(6), wanted)]
