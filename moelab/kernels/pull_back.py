"""The backward through the activation, which also gives the routing weights' gradient.

A pair adds share * (down @ h + bias) to its token, whose gradient is g. With b = g @ down:

    the share's gradient is h . b + bias . g, so the expert's output is not needed;
    the pre-activations' is share * b times the activation's slope;
    `down`'s is the sum of g outer (share * h), so share * h is written over b.

A program owns one pair, and computes h again from the kept pre-activations.
"""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.activation import activate, slopes
from moelab.kernels.launch import await_inputs, launch_options
from moelab.routing import Routing
from moelab.tiles import power_of_2
from moelab.weights import ExpertWeights

BLOCK = 1024


@triton.jit(do_not_specialize=["K", "E"])
def _pull_back(
    back: tl.tensor,  # [pairs,I] in expert order: b
    kept: tl.tensor,  # [pairs,2I] in expert order with the gates first, or [pairs,I]
    ids: tl.tensor,  # [pairs]
    shares: tl.tensor,  # [pairs]
    position: tl.tensor,  # [pairs]
    grad: tl.tensor,  # [T,H]
    bias: tl.tensor,  # [E,H] or None
    kept_gradient: tl.tensor,  # as `kept`, but in the order of gate_up's rows; or None
    share_gradient: tl.tensor,  # [pairs]
    grad_stride: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    N: tl.tensor,  # I
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERWRITE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    WIDE: tl.constexpr = tl.float64 if kept.dtype.element_ty == tl.float32 else tl.float32
    pair = tl.program_id(0).to(tl.int64)
    expert, terms = tl.load(ids + pair).to(tl.int64), tl.zeros([BLOCK], WIDE)
    if expert >= 0 and expert < E:
        row, share = tl.load(position + pair).to(tl.int64), tl.load(shares + pair).to(WIDE)
        first = row * (2 * N if GATED else N)
        for base in range(0, N, BLOCK):
            column = base + tl.arange(0, BLOCK)
            inside = column < N
            b = tl.load(back + row * N + column, inside, 0.0).to(WIDE)
            gate = tl.load(kept + first + column, inside, 0.0).to(WIDE)
            up = tl.load(kept + first + N + column, inside, 0.0).to(WIDE) if GATED else gate
            h = activate(gate, up, ACTIVATION)
            terms += h * b
            if OVERWRITE:
                tl.debug_barrier()  # in a narrow row, several threads read each b
                tl.store(back + row * N + column, share * h, inside)
            if kept_gradient is not None:
                by_gate, by_up = slopes(gate, up, ACTIVATION)
                by_gate, by_up = share * b * by_gate, share * b * by_up
                if INTERLEAVED:
                    both = 2 * base + tl.arange(0, 2 * BLOCK)
                    tl.store(kept_gradient + first + both, tl.interleave(by_gate, by_up), both < 2 * N)
                else:
                    tl.store(kept_gradient + first + column, by_gate, inside)
                    if GATED:
                        tl.store(kept_gradient + first + N + column, by_up, inside)
        if bias is not None:
            for base in range(0, H, BLOCK):
                column = base + tl.arange(0, BLOCK)
                g = tl.load(grad + pair // K * grad_stride + column, column < H, 0.0).to(WIDE)
                terms += g * tl.load(bias + expert * H + column, column < H, 0.0).to(WIDE)
    tl.store(share_gradient + pair, tl.sum(terms))


def pull_back(
    back: Tensor,
    kept: Tensor,
    routing: Routing,
    position: Tensor,
    grad: Tensor,
    weights: ExpertWeights,
    *,
    further: bool,
    overwrite: bool,
) -> tuple[Tensor, Tensor | None]:
    """The shares' gradient and, if `further`, the pre-activations'. `overwrite` puts share * h in `back`."""
    (experts, hidden, width), ids = weights.down.shape, routing.ids
    share_gradient = routing.weights.new_empty(ids.shape)
    kept_gradient = kept.new_empty(kept.shape) if further else None
    block = min(max(power_of_2(width), 256), BLOCK)
    _pull_back[ids.numel(),](
        back, kept, *routing, position, grad, weights.down_bias, kept_gradient, share_gradient,
        grad.stride(0), ids.shape[1], experts, hidden, width, weights.activation, weights.gated,
        weights.interleaved, overwrite, block, num_warps=block // 256, **launch_options(back.device),
    )  # fmt: skip
    return share_gradient, kept_gradient
