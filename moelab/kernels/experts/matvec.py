"""The experts for a few tokens: two launches of matrix-vector products, with no sort and no combine.

So few tokens rarely share an expert, and the time is that of reading the weights once. Each program owns
just a few rows of weights, so thousands are in flight. Weights are read with `evict_first`: they are not
needed again, and should not push other data out of L2.
"""

from typing import Any

import triton
import triton.language as tl

from moelab.kernels.device import cdiv, next_power_of_2
from moelab.kernels.experts.activation import activate
from moelab.kernels.experts.projection import Layout
from moelab.kernels.experts.tiles import Tile, Tiling
from moelab.kernels.launch import Launcher, cached, pdl_wait


@triton.jit(do_not_specialize=["pairs", "E"])
def matvec_up(
    x: tl.tensor,  # [T,H]
    ids: tl.tensor,  # [T,K]
    w: tl.tensor,  # [E,2I,H]
    bias: tl.tensor,  # [E,2I] or None
    h: tl.tensor,  # [T,K,I]
    x_stride: tl.tensor,
    pairs: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One pair's activations in a few columns. Pairs vary fastest, so two on one expert meet in L2."""
    pdl_wait(PDL)
    SIDES: tl.constexpr = 1 if ACTIVATION == "relu2" else 2
    pair, pid_n = (tl.program_id(0) % pairs).to(tl.int64), tl.program_id(0) // pairs
    expert = tl.load(ids + pair).to(tl.int64)
    if expert < 0 or expert >= E:
        return
    lane = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    column, side = tl.minimum(lane // SIDES, I - 1), lane % SIDES
    row = (column * 2 + side if INTERLEAVED else side * I + column).to(tl.int64)
    rows = w + expert * expert_stride + row[:, None] * row_stride
    products = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for base in range(0, H, BLOCK_K):
        d = base + tl.arange(0, BLOCK_K)[None, :]
        part = tl.load(rows + d, d < H, 0.0, eviction_policy="evict_first").to(tl.float32)
        products += part * tl.load(x + pair // K * x_stride + d, d < H, 0.0).to(tl.float32)
    gate = tl.sum(products, 1)
    if bias is not None:
        gate += tl.load(bias + expert * (SIDES * I) + row).to(tl.float32)
    if x.dtype.element_ty == tl.float32:
        gate = gate.to(tl.float64)
    up = gate
    if SIDES == 2:
        gate, up = gate.reshape(BLOCK_N // 2, 2).split()
    target = pid_n * (BLOCK_N // SIDES) + tl.arange(0, BLOCK_N // SIDES)
    tl.store(h + pair * I + target, activate(gate, up, ACTIVATION), target < I)


@triton.jit(do_not_specialize=["tokens", "E"])
def matvec_down(
    h: tl.tensor,  # [T,K,I]; rows with no expert were never written
    ids: tl.tensor,  # [T,K]
    topk_weights: tl.tensor,  # [T,K]
    w: tl.tensor,  # [E,H,I]
    bias: tl.tensor,  # [E,H] or None
    out: tl.tensor,  # [T,H]
    out_stride: tl.tensor,
    tokens: tl.tensor,
    expert_stride: tl.tensor,
    row_stride: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token's output in a few columns, summed over all its experts. A lane is a (column, k)."""
    token, pid_n = (tl.program_id(0) % tokens).to(tl.int64), tl.program_id(0) // tokens
    lane, d = tl.arange(0, BLOCK_N * BLOCK_TOPK), tl.arange(0, BLOCK_K)[None, :]
    column, k = tl.minimum(pid_n * BLOCK_N + lane // BLOCK_TOPK, H - 1).to(tl.int64), lane % BLOCK_TOPK
    # `matvec_up` has waited for the routing and the weights, so they can be loaded before it ends.
    expert = tl.load(ids + token * K + k, k < K, 0).to(tl.int64)
    mask = (k < K) & (expert >= 0) & (expert < E)
    weight = tl.load(topk_weights + token * K + k, mask, 0.0).to(tl.float32)
    rows = w + (expert * expert_stride + column * row_stride)[:, None] + d
    inputs = h + (token * K + k)[:, None] * I + d
    part = tl.load(rows, mask[:, None] & (d < I), 0.0, eviction_policy="evict_first")
    pdl_wait(PDL)
    products = tl.zeros([BLOCK_N * BLOCK_TOPK, BLOCK_K], tl.float32)
    for base in range(0, I, BLOCK_K):
        ahead = tl.load(
            rows + base + BLOCK_K,
            mask[:, None] & (base + BLOCK_K + d < I),
            0.0,
            eviction_policy="evict_first",
        )
        a = tl.load(inputs + base, mask[:, None] & (base + d < I), 0.0)
        products += part.to(tl.float32) * a.to(tl.float32)
        part = ahead
    y = tl.sum(products, 1)
    if bias is not None:
        y += tl.load(bias + expert * H + column, mask, 0.0).to(tl.float32)
    target = pid_n * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(
        out + token * out_stride + target, tl.sum((y * weight).reshape(BLOCK_N, BLOCK_TOPK), 1), target < H
    )


@cached
def bind_matvec(
    tiling: Tiling, gate_up: Layout, down: Layout, top_k: int, activation: str, interleaved: bool
) -> tuple[Launcher, int, Launcher, int]:
    """Each kernel, and its number of column blocks. The second must be launched right after the first."""
    E, H, I = down.shape

    def bind(kernel: object, w: Layout, tile: Tile, **constants: Any) -> tuple[Launcher, int]:
        launcher = Launcher(
            kernel, w.device, expert_stride=w.strides[0], row_stride=w.strides[1], E=E, K=top_k, H=H, I=I,
            BLOCK_N=tile.block_n, BLOCK_K=tile.block_k, num_warps=tile.num_warps, **constants,
        )  # fmt: skip
        return launcher, cdiv(w.shape[1], tile.block_n)

    return (
        *bind(matvec_up, gate_up, tiling.up, ACTIVATION=activation, INTERLEAVED=interleaved),
        *bind(matvec_down, down, tiling.down, BLOCK_TOPK=next_power_of_2(top_k)),
    )
