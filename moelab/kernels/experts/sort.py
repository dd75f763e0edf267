"""A stable counting sort of the (token, expert) pairs by expert, which also lists the GEMMs' row tiles.

A pair is named by its flat index t * K + k. With ids [[2, 0], [2, 1]] and tiles one row high:

    order     [1, 3, 0, 2]        the pairs by expert; those with no expert are left out
    position  [[2, 0], [3, 1]]    each pair's place in `order`
    tiles     [4, 0, (0,0,0,1), (1,1,1,2), (2,2,2,4), (2,2,2,4)]
              their number and a counter for persistent GEMMs; then for each tile its expert,
              that expert's first tile, and that expert's range in `order`
    bounds    [0, 1, 2, 4]        where each expert's range starts, and where the last one ends

Each program owns a span of the pairs. One launch counts each span's experts; the next adds up the counts
before its own span, and so knows where each of its pairs goes. Nothing is atomic and the host reads nothing.
"""

import torch
import triton
import triton.language as tl

from moelab.kernels.device import cdiv, next_power_of_2
from moelab.kernels.launch import Launcher, cached, pdl_wait

MAX_SPANS = 128  # every program reads every span's counts, so their number is capped
MAX_BINS = 512  # experts counted at a time


@triton.jit
def _bins(
    ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor, first: tl.tensor, E: tl.tensor, BINS: tl.constexpr
) -> tl.tuple:
    """Each pair's expert counted from `first`, and whether it is among the BINS experts from there."""
    expert = tl.load(ids + pair, pair < pairs, other=0).to(tl.int64)
    mask = (pair < pairs) & (expert >= first) & (expert < tl.minimum(first + BINS, E))
    return tl.where(mask, expert - first, 0).to(tl.int32), mask


@triton.jit(do_not_specialize=["pairs", "span", "E"])
def count_experts(
    ids: tl.tensor,  # [pairs]
    counts: tl.tensor,  # [groups,spans,BINS]: the experts come in groups of BINS
    pairs: tl.tensor,
    span: tl.tensor,
    E: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    me, first = tl.program_id(0), tl.program_id(1) * BINS
    count = tl.zeros([BINS], tl.int32)
    for base in range(me * span, (me + 1) * span, CHUNK):
        slot, mask = _bins(ids, base + tl.arange(0, CHUNK), pairs, first, E, BINS)
        count += tl.histogram(slot, BINS, mask=mask)
    tl.store(counts + (tl.program_id(1) * tl.num_programs(0) + me) * BINS + tl.arange(0, BINS), count)


@triton.jit
def _add_up(counts: tl.tensor, BINS: tl.constexpr) -> tl.tuple:
    """A group's counts [spans,BINS], summed over all spans, and over those before this program's."""
    SPANS: tl.constexpr = min(2048 // BINS, 32)
    total, before = tl.zeros([SPANS, BINS], tl.int32), tl.zeros([SPANS, BINS], tl.int32)
    for base in tl.range(0, tl.num_programs(0), SPANS, loop_unroll_factor=4):
        span = base + tl.arange(0, SPANS)[:, None]
        count = tl.load(counts + span * BINS + tl.arange(0, BINS)[None, :], span < tl.num_programs(0), 0)
        total += count
        before += tl.where(span < tl.program_id(0), count, 0)
    return tl.sum(total, 0), tl.sum(before, 0)


@triton.jit
def _earlier(ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """For each pair of a chunk, how many before it have its id."""
    lane, expert = tl.arange(0, pair.shape[0]), tl.load(ids + pair, pair < pairs, other=0)
    return tl.sum(((expert[:, None] == expert[None, :]) & (lane[:, None] < lane[None, :])).to(tl.int32), 0)


@triton.jit(do_not_specialize=["pairs", "span", "E", "block_m"])
def place_pairs(
    ids: tl.tensor,  # [pairs]
    counts: tl.tensor,  # as in `count_experts`, or None when one chunk holds every pair
    order: tl.tensor,  # [pairs]
    position: tl.tensor,  # [pairs]
    tiles: tl.tensor,  # [2 + 4 * tiles]
    bounds: tl.tensor,  # [E+1] or None
    pairs: tl.tensor,
    span: tl.tensor,
    E: tl.tensor,
    block_m: tl.tensor,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    me, lane = tl.program_id(0), tl.arange(0, CHUNK)
    rows_so_far, tiles_so_far = 0, 0
    for first in range(0, E, BINS):
        seen = tl.zeros([BINS], tl.int32)  # each expert's pairs before the current chunk
        if counts is None:
            slot, mask = _bins(ids, lane, pairs, first, E, BINS)
            total = tl.histogram(slot, BINS, mask=mask)
        else:
            total, seen = _add_up(counts + tl.multiple_of(first, BINS) * tl.num_programs(0), BINS)
        tile_count = tl.cdiv(total, block_m)
        row_stop = rows_so_far + tl.cumsum(total)
        first_tile = tiles_so_far + tl.cumsum(tile_count) - tile_count
        if bounds is not None and me == 0:
            own = first + tl.arange(0, BINS)
            tl.store(bounds + own, row_stop - total, own < E)
        for base in range(me * span, (me + 1) * span, CHUNK):
            slot, mask = _bins(ids, base + lane, pairs, first, E, BINS)
            rank = _earlier(ids, base + lane, pairs) + tl.gather(seen, slot, 0)
            begin, lead = tl.gather(row_stop - total, slot, 0), tl.gather(first_tile, slot, 0)
            row = begin + rank
            tl.store(order + row, base + lane, mask)
            tl.store(position + base + lane, row, mask)
            # The pair in a tile's first row describes that tile.
            leads = mask & (rank % block_m == 0)
            entry = tiles + 2 + 4 * (lead + rank // block_m)
            tl.store(entry, first + slot, leads)
            tl.store(entry + 1, lead, leads)
            tl.store(entry + 2, begin, leads)
            tl.store(entry + 3, tl.gather(row_stop, slot, 0), leads)
            if counts is not None:
                seen += tl.histogram(slot, BINS, mask=mask)
        rows_so_far += tl.sum(total)
        tiles_so_far += tl.sum(tile_count)
    if me == 0:
        tl.store(tiles, tiles_so_far)
        tl.store(tiles + 1, 0)
        if bounds is not None:
            tl.store(bounds + E, rows_so_far)


@cached
def bind_sort(
    device: torch.device, experts: int, block_m: int, chunk: int
) -> tuple[Launcher, Launcher, int, int]:
    """The two kernels; the number of groups in which the experts are counted, and their size."""
    bins = min(max(next_power_of_2(experts), 32), MAX_BINS)
    count = Launcher(count_experts, device, E=experts, BINS=bins, CHUNK=chunk)
    place = Launcher(place_pairs, device, E=experts, block_m=block_m, BINS=bins, CHUNK=chunk)
    return count, place, cdiv(experts, bins), bins
