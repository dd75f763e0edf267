"""The draw for a long row with filters. If its head has every kept token, its logits need no second pass.

As in the reference, each token gets an integer length on a line of 2**61 points. The head is in no order, so
`cut.py` adds its lengths up by *span*, a run of neighbouring ids. The draw chooses a span, and reads it.
"""

import triton
import triton.language as tl

from moelab.kernels.launch import pdl_wait
from moelab.kernels.sampling.blocks import (
    draw_from_sums,
    kept_weights,
    read_block,
    store_sums,
    store_token,
    to_lengths,
    to_point,
    top_and_mass,
)
from moelab.kernels.sampling.head import FINISHED_AT, KEPT_AT, SPANS_AT, TOP_AT
from moelab.kernels.sampling.parameters import INF, fetch, read, scale_of
from moelab.kernels.sampling.philox import bits_at


@triton.jit
def add_up_spans(scratch: tl.tensor, weights: tl.tensor, ids: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """Returns the weights' total. The lengths are integers, so the order of the atomics does not show."""
    total, spans = tl.sum(weights), (scratch + SPANS_AT).to(tl.pointer_type(tl.int64))
    tl.atomic_add(spans + ids // SPAN, to_lengths(weights, total), weights > 0, sem="relaxed")
    return total


@triton.jit(do_not_specialize=["cut_stride", "seed", "offset", "parts", "blocks"])
def draw_filtered(
    logits: tl.tensor,  # the parameters are those of `draw._draw`
    stride: tl.tensor,
    temperature: tl.tuple,
    cuts: tl.tensor,  # the rows' scratch, as in head.py
    cut_stride: tl.tensor,
    sums: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    layout: tl.tuple,
    ids: tl.tensor,
    logprobs: tl.tensor,
    counters: tl.tensor,  # [B] zeros, or None to count at each row's FINISHED_AT
    parts: tl.tensor,  # the programs for each row
    V: tl.tensor,
    blocks: tl.tensor,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    LOWEST: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """If the head has every kept token, the row's first program draws.

    If not, all its programs weigh its blocks, and the last to finish draws as `draw.py` does.
    The last rows and blocks go first, since the search for the cut may have left them in L2.
    """
    number = tl.num_programs(0) - 1 - tl.program_id(0)
    row, part = (number // parts).to(tl.int64), number % parts
    logits, scratch = logits + row * stride, cuts + row * cut_stride
    # The kernel that finds the cuts has waited for everything else, so this overlaps it.
    bits = fetch(seed + row * offset) if layout is None else bits_at(seed, offset, layout, row, row * 0)
    t, usable = read(temperature, row, 1.0, INF)
    usable &= bits >= 0
    pdl_wait(PDL)
    cut, top, kept, scale = fetch(scratch), fetch(scratch + TOP_AT), fetch(scratch + KEPT_AT), scale_of(t)
    lengths = fetch((scratch + SPANS_AT).to(tl.pointer_type(tl.int64)) + tl.arange(0, SPAN))
    if kept == 0:
        upcoming = read_block(logits, blocks - 1 - part, V, BLOCK)
        for from_end in range(part, blocks, parts):
            block, current = blocks - 1 - from_end, upcoming
            following = tl.where(block >= parts, block - parts, blocks)  # past the row's end, nothing is read
            upcoming = read_block(logits, following, V, BLOCK)
            store_sums(sums, row, blocks, block, top_and_mass(current, scale, cut))
        tl.debug_barrier()  # the sums are stored before the atomic publishes them
        counter = scratch + FINISHED_AT if counters is None else counters + row
        if tl.atomic_add(counter, 1.0, sem="acq_rel") == parts - 1:
            draw_from_sums(
                ids, logprobs, row, logits, sums, bits, t, cut, usable, V, blocks, BLOCKS, BLOCK, LOWEST
            )
    elif part == 0:
        point = to_point(tl.maximum(bits, 0).to(tl.float64) * 2.0**-53, tl.sum(lengths))
        before = tl.cumsum(lengths) <= point
        span = tl.sum(before.to(tl.int32))
        z = read_block(logits, span, V, SPAN)
        point -= tl.sum(tl.where(before, lengths, 0))
        ends = tl.cumsum(to_lengths(kept_weights(z, top, scale, cut), kept))
        token = span * SPAN + tl.sum((ends <= point).to(tl.int32))
        store_token(ids, logprobs, row, tl.where(usable & (top > LOWEST), token, -1), logits, t, top, kept)
        store_sums(sums, row, blocks, blocks, (top, kept))
