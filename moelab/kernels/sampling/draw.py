"""Inverse CDF in two levels: weigh every block of a row, then choose a block and a token in it.

Only the first kernel reads all the logits, on every SM. The second reads a row's block weights
and one block. Sums are taken in integers, so they are exact and do not depend on the order of their terms:
a tiny share survives beside a large one, and a row's token does not depend on how the row is aligned.
A long row with filters takes one kernel in place of these two: see `head_draw.py`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import cdiv, next_power_of_2, properties
from moelab.kernels.launch import Launcher, cached, pdl_wait
from moelab.kernels.sampling.blocks import (
    draw_from_sums,
    kept_weights,
    lay_out,
    read_block,
    store_sums,
    top_and_mass,
)
from moelab.kernels.sampling.cut import find_cuts
from moelab.kernels.sampling.head import HEAD, span_of
from moelab.kernels.sampling.head_draw import draw_filtered
from moelab.kernels.sampling.parameters import (
    INF,
    bind_unfused,
    fetch,
    pack,
    read,
    scale_of,
)
from moelab.kernels.sampling.philox import bits_at, seed_arguments

BLOCK = 2048  # the same for every batch, because it decides the rounding
WARPS = 4
WAVE = 5  # programs for each SM. An H100 runs six or seven at once, and a row's share is rounded up.


@triton.jit
def _cut_of(cuts: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.full((), -INF, tl.float32) if cuts is None else fetch(cuts + row * stride)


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
    z, scale = (
        read_block(logits + row * stride, block, V, BLOCK),
        scale_of(read(temperature, row, 1.0, INF)[0]),
    )
    store_sums(sums, row, blocks, block, top_and_mass(z, scale, _cut_of(cuts, cut_stride, row)))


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
    LOWEST: tl.constexpr,
    SPECULATE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program draws one row's token. With SPECULATE, every block has a program, which lays out its
    tokens while it waits to learn whether it is the chosen one. That is quicker on an idle GPU."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += row * stride
    # The kernel that weighs the blocks has waited for everything but `sums`, so this overlaps it.
    if SPECULATE:
        z = read_block(logits, block, V, BLOCK)
    bits = fetch(seed + row * offset) if layout is None else bits_at(seed, offset, layout, row, row * 0)
    t, usable = read(temperature, row, 1.0, INF)
    usable &= bits >= 0
    cut, guess = _cut_of(cuts, cut_stride, row), None
    if SPECULATE:
        scale = scale_of(t)
        peak, mass = top_and_mass(z, scale, cut)
        ends, block_line = lay_out(z, peak, mass, scale, tl.where(t == 0, peak, cut))
        guess = block, peak, mass, ends, block_line
    pdl_wait(PDL)
    draw_from_sums(
        ids, logprobs, row, logits, sums, bits, t, cut, usable, V, blocks, BLOCKS, BLOCK, LOWEST, guess
    )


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
    z, token = read_block(logits + row * stride, block, V, BLOCK), block * BLOCK + tl.arange(0, BLOCK)
    t, _ = read(temperature, row, 1.0, INF)
    drawn, sums = tl.load(ids + row), sums + (row * (blocks + 1) + blocks) * 2
    chances = kept_weights(z, tl.load(sums), scale_of(t), _cut_of(cuts, cut_stride, row)) / tl.load(sums + 1)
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
    if filtered := not (top_k is top_p is min_p is None):
        cuts = find_cuts(logits, temperature, pack(top_k), pack(top_p), pack(min_p))  # type: ignore[assignment]
    weigh, draw, speculate, draw_long, normalize, blocks, sms = _bind(logits.device, logits.dtype, V)
    sums = logits.new_empty(B * (blocks + 1) * 2, dtype=torch.float32)
    shared = logits, logits.stride(0), temperature, *cuts, sums
    ids, logprobs = logits.new_empty(B, dtype=torch.int64), sums.new_empty(B) if with_logprobs else None
    source = seed_arguments(*bits) if isinstance(bits, tuple) else (bits, bits.stride(0), None)
    if filtered and V > HEAD.value:  # noqa: SIM300
        # Most rows need no weighing, so one wave of programs is best. Many rows would fill it unevenly.
        parts = min(cdiv(WAVE * sms * (1 if B <= 2 * sms else 4), B), blocks)  # noqa: SIM300
        counters = None if cuts[1] else sums.new_zeros(B)  # expanded rows share one scratch
        draw_long(B * parts, *shared, *source, ids, logprobs, counters, parts)
    else:
        weigh(B * blocks, *shared)
        if blocks > 1 and B * blocks <= 2 * sms:
            speculate((B, blocks), *shared, *source, ids, logprobs)
        else:
            draw(B, *shared, *source, ids, logprobs)
    if probs is not None:
        normalize(B * blocks, *shared, ids, probs)
    return ids, logprobs


@cached
def _bind(
    device: torch.device, dtype: torch.dtype, V: int
) -> tuple[Launcher, Launcher, Launcher, Launcher, Launcher, int, int]:
    """Five launchers, the blocks in a row, and the GPU's SMs."""
    block = min(BLOCK, max(next_power_of_2(V), 32))
    blocks = cdiv(V, block)
    sizes = {"V": V, "blocks": blocks, "BLOCK": block, "num_warps": cdiv(block * WARPS, BLOCK)}
    own = {"BLOCKS": next_power_of_2(blocks), "LOWEST": torch.finfo(dtype).min}
    return (
        bind_unfused(_weigh_blocks, device, **sizes),
        bind_unfused(_draw, device, **sizes, **own, SPECULATE=False),
        bind_unfused(_draw, device, **sizes, **own, SPECULATE=True),
        bind_unfused(draw_filtered, device, **sizes, **own, SPAN=span_of(V)),
        bind_unfused(_normalize, device, **sizes),
        blocks,
        properties(device).sms,
    )
