"""Inverse CDF in two levels: weigh every block of a row, then choose a block and a token in it.

Only the first kernel reads all the logits, on every SM. The second reads a row's block weights
and one block. Sums are taken in integers, so they are exact and do not depend on the order of their terms:
a tiny share survives beside a large one, and a row's token does not depend on how the row is aligned.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import cdiv, next_power_of_2, properties
from moelab.kernels.launch import Launcher, cached, pdl_wait
from moelab.kernels.sampling.cut import find_cuts
from moelab.kernels.sampling.parameters import (
    HUGE,
    INF,
    LOG2_E,
    bind_unfused,
    fetch,
    pack,
    read,
    scale_of,
    weigh,
)
from moelab.kernels.sampling.philox import bits_at, seed_arguments

BLOCK = 2048  # the same for every batch, because it decides the rounding
WARPS = 4


@triton.jit
def _block(logits: tl.tensor, block: tl.tensor, V: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    token = block * BLOCK + tl.arange(0, BLOCK)
    return fetch(logits + token, token < V, -INF).to(tl.float32)


@triton.jit
def _cut_of(cuts: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.full((), -INF, tl.float32) if cuts is None else fetch(cuts + row * stride)


@triton.jit
def _weights(z: tl.tensor, top: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return tl.where(z < cut, 0.0, weigh(z, top, scale))


@triton.jit
def _top_and_mass(z: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tuple:
    top = tl.maximum(tl.max(tl.where(z == z, z, INF)), -HUGE)  # +inf marks a block that cannot be used
    # A sum of two floats has no order. Two rounds of them leave a quarter as many to convert.
    weights = tl.sum(tl.reshape(_weights(z, top, scale, cut), (z.numel // 2, 2)), 1)
    weights = tl.sum(tl.reshape(weights, (z.numel // 4, 2)), 1)
    return top, tl.sum((weights * 2.0**48).to(tl.int64)).to(tl.float32) * 2.0**-48


@triton.jit(do_not_specialize=["cut_stride", "blocks"])
def _weigh_blocks(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tuple,
    cuts: tl.tensor,
    cut_stride: tl.tensor,
    sums: tl.tensor,  # [B, blocks + 1, 2]: a block's top logit, and its mass in units of that token's
    V: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program weighs one block. The last go first, since an earlier kernel may have left them in L2."""
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    row, block = (number // blocks).to(tl.int64), number % blocks
    pdl_wait(PDL)
    z = _block(logits + row * stride, block, V, BLOCK)
    top, mass = _top_and_mass(
        z, scale_of(read(temperature, row, 1.0, INF)[0]), _cut_of(cuts, cut_stride, row)
    )
    tl.store(sums + (row * (blocks + 1) + block) * 2, top)
    tl.store(sums + (row * (blocks + 1) + block) * 2 + 1, mass)


@triton.jit
def _lengths(weights: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Each weight's share of a line of about 2**61 points."""
    return (weights * (2.0**61 / total)).to(tl.int64)


@triton.jit
def _point(uniform: tl.tensor, line: tl.tensor) -> tl.tensor:
    return tl.minimum((uniform * line.to(tl.float64)).to(tl.int64), line - 1)


@triton.jit
def _lay_out(z: tl.tensor, peak: tl.tensor, mass: tl.tensor, scale: tl.tensor, cut: tl.tensor) -> tl.tuple:
    """Where each of a block's tokens ends on the block's line, and the line's length."""
    lengths = _lengths(_weights(z, peak, scale, cut), mass)
    return tl.cumsum(lengths), tl.sum(lengths)


@triton.jit(do_not_specialize=["cut_stride", "blocks", "seed", "offset"])
def _draw(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tuple,
    cuts: tl.tensor,
    cut_stride: tl.tensor,
    sums: tl.tensor,  # the last pair of a row receives the row's own top logit and mass
    seed: tl.tensor,  # or, with no layout, the bits themselves
    offset: tl.tensor,  # and their stride
    layout: tl.tuple,
    ids: tl.tensor,
    logprobs: tl.tensor,
    V: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    LOWEST: tl.constexpr,  # of the logits' dtype: a mask, as -inf is
    SPECULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program draws one row's token. With SPECULATE, every block has a program, which lays out its
    tokens while it waits to learn whether it is the chosen one. That is quicker on an idle GPU."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits, sums = logits + row * stride, sums + row * (blocks + 1) * 2
    # `_weigh_blocks` has waited for everything but `sums`, so this overlaps it.
    if SPECULATE:
        z = _block(logits, block, V, BLOCK)
    bits = fetch(seed + row * offset) if layout is None else bits_at(seed, offset, layout, row, row * 0)
    t, usable = read(temperature, row, 1.0, INF)
    scale, cut = scale_of(t), _cut_of(cuts, cut_stride, row)
    usable = usable & (bits >= 0) & (cut == cut)
    uniform = tl.where(t == 0, 0, bits).to(tl.float64) * 2.0**-53  # greedy is the first token at the top
    if SPECULATE:
        peak, mass = _top_and_mass(z, scale, cut)
        ends, block_line = _lay_out(z, peak, mass, scale, tl.where(t == 0, peak, cut))
    pdl_wait(PDL)

    each = tl.arange(0, BLOCKS)
    tops = tl.load(sums + each * 2, each < blocks, other=-INF)
    masses = tl.load(sums + each * 2 + 1, each < blocks, other=0.0)
    top = tl.max(tops)
    cut = tl.where(t == 0, top, cut)
    masses *= _weights(tops, top, scale, cut)
    total = tl.sum(masses)
    usable = usable & (top > LOWEST) & (top < INF) & (total > 0)
    lengths = _lengths(masses, total)
    point = _point(uniform, tl.sum(lengths))
    if not SPECULATE:
        block = tl.where(usable, tl.sum((tl.cumsum(lengths) <= point).to(tl.int32)), 0)
        z = _block(logits, block, V, BLOCK)
        peak, mass = tl.load(sums + block * 2), tl.load(sums + block * 2 + 1)
    point -= tl.sum(tl.where(each < block, lengths, 0))
    length = _lengths(mass * _weights(peak, top, scale, cut), total)

    if tl.where(usable, (point >= 0) & (point < length), block == 0):
        if not SPECULATE:
            ends, block_line = _lay_out(z, peak, mass, scale, cut)
        # How far the point lies into the block's share is the uniform for the second level.
        point = _point(point.to(tl.float64) / length.to(tl.float64), block_line)
        token = block * BLOCK + tl.sum((ends <= point).to(tl.int32))
        tl.store(ids + row, tl.where(usable, token, -1))
        if logprobs is not None:
            gap = tl.load(logits + token, usable, other=float("nan")).to(tl.float32) - top
            tl.store(logprobs + row, gap * scale / LOG2_E - tl.where(t == 0, 0.0, tl.log(total)))
        tl.store(sums + blocks * 2, top)
        tl.store(sums + blocks * 2 + 1, total)


@triton.jit(do_not_specialize=["cut_stride", "blocks"])
def _normalize(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tuple,
    cuts: tl.tensor,
    cut_stride: tl.tensor,
    sums: tl.tensor,
    ids: tl.tensor,  # any draw: it tells an unusable row, and a greedy row's token
    probs: tl.tensor,
    V: tl.tensor,
    blocks: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program writes one block's probabilities."""
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    pdl_wait(PDL)
    z, token = _block(logits + row * stride, block, V, BLOCK), block * BLOCK + tl.arange(0, BLOCK)
    t, _ = read(temperature, row, 1.0, INF)
    drawn, sums = tl.load(ids + row), sums + (row * (blocks + 1) + blocks) * 2
    chances = _weights(z, tl.load(sums), scale_of(t), _cut_of(cuts, cut_stride, row)) / tl.load(sums + 1)
    chances = tl.where(t == 0, (token == drawn).to(tl.float32), chances)
    tl.store(probs + row * V + token, tl.where(drawn < 0, float("nan"), chances), token < V)


def sample(
    logits: Tensor,
    bits: Tensor | tuple[Any, Any],
    with_logprobs: bool = False,
    probs: Tensor | None = None,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
) -> tuple[Tensor, Tensor | None]:
    """Ids and, if asked, log-probabilities. It fills `probs` [B,V] if that is given.

    A (seed, offset) in place of the bits saves a launch.
    """
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    (B, V), temperature, cuts = logits.shape, pack(temperature), (None, None)
    if not (top_k is top_p is min_p is None):
        cuts = find_cuts(logits, temperature, pack(top_k), pack(top_p), pack(min_p))  # type: ignore[assignment]
    weigh_blocks, draw, speculate, normalize, blocks, few_rows = _bind(logits.device, logits.dtype, V)
    sums = logits.new_empty(B * (blocks + 1) * 2, dtype=torch.float32)
    shared = logits, logits.stride(0), temperature, *cuts, sums
    weigh_blocks(B * blocks, *shared)
    ids, logprobs = logits.new_empty(B, dtype=torch.int64), sums.new_empty(B) if with_logprobs else None
    source = seed_arguments(*bits) if isinstance(bits, tuple) else (bits, bits.stride(0), None)
    if B <= few_rows:  # noqa: SIM300
        speculate((B, blocks), *shared, *source, ids, logprobs)
    else:
        draw(B, *shared, *source, ids, logprobs)
    if probs is not None:
        normalize(B * blocks, *shared, ids, probs)
    return ids, logprobs


@cached
def _bind(
    device: torch.device, dtype: torch.dtype, V: int
) -> tuple[Launcher, Launcher, Launcher, Launcher, int, int]:
    """Four launchers, the blocks in a row, and the largest batch for which the draw speculates."""
    block = min(BLOCK, max(next_power_of_2(V), 32))
    blocks = cdiv(V, block)
    sizes = {"V": V, "blocks": blocks, "BLOCK": block, "num_warps": cdiv(block * WARPS, BLOCK)}
    own = {"BLOCKS": next_power_of_2(blocks), "LOWEST": torch.finfo(dtype).min}
    return (
        bind_unfused(_weigh_blocks, device, **sizes),
        bind_unfused(_draw, device, **sizes, **own, SPECULATE=False),
        bind_unfused(_draw, device, **sizes, **own, SPECULATE=True),
        bind_unfused(_normalize, device, **sizes),
        blocks,
        2 * properties(device).sms // blocks if blocks > 1 else 0,
    )
