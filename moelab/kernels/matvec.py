"""The experts for a few tokens: two launches of matrix-vector products, with no sort and no combine.

So few tokens rarely share an expert, and the time is that of reading the weights once. Each program owns
just a few rows of weights, so thousands are in flight. Weights are read with `evict_first`: they are not
needed again, and should not push other data out of L2.
"""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.activation import activate
from moelab.kernels.launch import await_inputs, launch_options
from moelab.routing import Routing
from moelab.tiles import Tile, cdiv, power_of_2
from moelab.weights import ExpertWeights


@triton.jit(do_not_specialize=["pairs", "E"])
def _up(
    x: tl.tensor,  # [T,H]
    ids: tl.tensor,  # [T,K]
    w: tl.tensor,  # [E,2I,H]
    bias: tl.tensor,  # [E,2I] or None
    h: tl.tensor,  # [T,K,I]
    x_stride: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    pairs: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One pair's activations in a few columns. Pairs vary fastest, so two on one expert meet in L2."""
    await_inputs(CHAINED)
    SIDES: tl.constexpr = 1 if ACTIVATION == "relu2" else 2
    pair, block = (tl.program_id(0) % pairs).to(tl.int64), tl.program_id(0) // pairs
    expert = tl.load(ids + pair).to(tl.int64)
    if expert < 0 or expert >= E:
        return
    lane = block * COLUMNS + tl.arange(0, COLUMNS)
    column, side = tl.minimum(lane // SIDES, I - 1), lane % SIDES
    row = (column * 2 + side if INTERLEAVED else side * I + column).to(tl.int64)
    rows = w + expert * expert_stride + row[:, None] * row_stride
    products = tl.zeros([COLUMNS, DEPTH], tl.float32)
    for base in range(0, H, DEPTH):
        d = base + tl.arange(0, DEPTH)[None, :]
        part = tl.load(rows + d, d < H, 0.0, eviction_policy="evict_first").to(tl.float32)
        products += part * tl.load(x + pair // K * x_stride + d, d < H, 0.0).to(tl.float32)
    gate = tl.sum(products, 1)
    if bias is not None:
        gate += tl.load(bias + expert * (SIDES * I) + row).to(tl.float32)
    if x.dtype.element_ty == tl.float32:
        gate = gate.to(tl.float64)
    up = gate
    if SIDES == 2:
        gate, up = gate.reshape(COLUMNS // 2, 2).split()
    target = block * (COLUMNS // SIDES) + tl.arange(0, COLUMNS // SIDES)
    tl.store(h + pair * I + target, activate(gate, up, ACTIVATION), target < I)


@triton.jit(do_not_specialize=["tokens", "E"])
def _down(
    h: tl.tensor,  # [T,K,I]; rows with no expert were never written
    ids: tl.tensor,  # [T,K]
    shares: tl.tensor,  # [T,K]
    w: tl.tensor,  # [E,H,I]
    bias: tl.tensor,  # [E,H] or None
    out: tl.tensor,  # [T,H]
    out_stride: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    tokens: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One token's output in a few columns, summed over all its experts. A lane is a (column, k)."""
    token, block = (tl.program_id(0) % tokens).to(tl.int64), tl.program_id(0) // tokens
    lane, d = tl.arange(0, COLUMNS * SLOTS), tl.arange(0, DEPTH)[None, :]
    column, k = tl.minimum(block * COLUMNS + lane // SLOTS, H - 1).to(tl.int64), lane % SLOTS
    # `_up` has already awaited the routing and the weights, so their first loads overlap its last programs.
    expert = tl.load(ids + token * K + k, k < K, 0).to(tl.int64)
    live = (k < K) & (expert >= 0) & (expert < E)
    share = tl.load(shares + token * K + k, live, 0.0).to(tl.float32)
    rows = w + (expert * expert_stride + column * row_stride)[:, None] + d
    inputs = h + (token * K + k)[:, None] * I + d
    part = tl.load(rows, live[:, None] & (d < I), 0.0, eviction_policy="evict_first")
    await_inputs(CHAINED)
    products = tl.zeros([COLUMNS * SLOTS, DEPTH], tl.float32)
    for base in range(0, I, DEPTH):
        ahead = tl.load(
            rows + base + DEPTH, live[:, None] & (base + DEPTH + d < I), 0.0, eviction_policy="evict_first"
        )
        a = tl.load(inputs + base, live[:, None] & (base + d < I), 0.0)
        products += part.to(tl.float32) * a.to(tl.float32)
        part = ahead
    y = tl.sum(products, 1)
    if bias is not None:
        y += tl.load(bias + expert * H + column, live, 0.0).to(tl.float32)
    target = block * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + token * out_stride + target, tl.sum((y * share).reshape(COLUMNS, SLOTS), 1), target < H)


def matvec_up(x: Tensor, ids: Tensor, weights: ExpertWeights, tile: Tile) -> Tensor:
    (tokens, top_k), (experts, hidden, width), w = ids.shape, weights.down.shape, weights.gate_up
    h = x.new_empty(tokens, top_k, width)
    _up[tokens * top_k * cdiv(w.shape[1], tile.columns),](
        x, ids, w, weights.gate_up_bias, h, x.stride(0), *w.stride()[:2], tokens * top_k, experts,
        top_k, hidden, width, weights.activation, weights.interleaved, tile.columns, tile.depth,
        num_warps=tile.warps, **launch_options(x.device),
    )  # fmt: skip
    return h


def matvec_down(h: Tensor, routing: Routing, weights: ExpertWeights, tile: Tile, out: Tensor) -> None:
    """Must directly follow `matvec_up`."""
    (tokens, top_k, _), (experts, hidden, width), w = h.shape, weights.down.shape, weights.down
    _down[tokens * cdiv(hidden, tile.columns),](
        h, *routing, w, weights.down_bias, out, out.stride(0), *w.stride()[:2], tokens, experts,
        top_k, hidden, width, power_of_2(top_k), tile.columns, tile.depth,
        num_warps=tile.warps, **launch_options(h.device),
    )  # fmt: skip
