"""A long row's *head*: a list of every logit above a floor, a thousand or two, in one pass on the whole GPU.

The floor comes from a small sample of the row. It decides how long the list is, and never what is drawn.
"""

import triton
import triton.language as tl

from moelab.kernels.device import cdiv
from moelab.kernels.launch import pdl_wait, prefetch_l2
from moelab.kernels.sampling.bisect import after, bisect
from moelab.kernels.sampling.lists import SLACK, append, fits, new_list, read_tile
from moelab.kernels.sampling.parameters import HUGE, INF, read, scale_of, weigh

HEAD = tl.constexpr(4096)  # the list's capacity
SAMPLE, RUN = tl.constexpr(4096), tl.constexpr(8)  # a run of logits shares one memory sector
PARTS, WARPS = tl.constexpr(16), tl.constexpr(4)  # programs to a row, and warps to a program
EARLY_ROWS = tl.constexpr(8)  # so many rows are fetched into L2 while the floors are found
# A row's scratch, in floats, starts with its floor, which its cut replaces.
TOP_AT = tl.constexpr(1)  # its top logit
KEPT_AT = tl.constexpr(2)  # the mass that it keeps, if the head has all of that, or else 0
FINISHED_AT = tl.constexpr(3)  # how many programs of `head_draw.py` have weighed their blocks
PARTS_AT = tl.constexpr(32)  # [3,PARTS]: each part's top logit, its mass, and whether its list fits
LIST_AT = tl.constexpr(96)  # the head, and later the lists of `search.py`, which are twice as long
IDS_AT = tl.constexpr(LIST_AT.value + HEAD.value + SLACK)
SPANS_AT = tl.constexpr(IDS_AT.value + HEAD.value + SLACK)  # the int64 sums of `head_draw.py`


def span_of(V: int) -> int:
    """The tokens in a span, which is also the most spans in a row."""
    return 1 << ((V - 1).bit_length() + 1) // 2


def loads_of(V: int) -> int:
    """The logits that a thread reads at a time: up to 20, in even rounds."""
    each = cdiv(V, 32 * WARPS.value * PARTS.value)
    return cdiv(each, cdiv(each, 20))


@triton.jit
def read_sample(logits: tl.tensor, V: tl.tensor) -> tl.tensor:
    at = tl.arange(0, SAMPLE)
    return tl.load(logits + (at // RUN) * V // (SAMPLE // RUN) + at % RUN).to(tl.float32)


@triton.jit(do_not_specialize=["stride", "V"], do_not_specialize_on_alignment=["logits"])
def find_floors(
    logits: tl.tensor,
    stride: tl.tensor,
    top_k: tl.tuple,
    scratch: tl.tensor,
    V: tl.tensor,
    SCRATCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    pdl_wait(PDL)
    sample, k = read_sample(logits + row * stride, V), read(top_k, row, 0.0, INF)[0]
    tl.store(scratch + row * SCRATCH + SPANS_AT + tl.arange(0, SCRATCH - SPANS_AT), 0.0)
    # The length aimed at leaves several standard errors both to k and to the list's capacity.
    length = tl.where((k > 0) & (k < V), tl.minimum(k + 800, 1800), 1300).to(tl.int32)
    rank = length * SAMPLE // V
    low, high = tl.min(sample), after(tl.minimum(tl.max(sample), HUGE))
    ones = tl.full((SAMPLE,), 1, tl.int32)
    tl.store(
        scratch + row * SCRATCH, bisect(sample, ones, rank, low, high, SAMPLE, (0.0, 0.0, rank / 8 + 1), -1.0)
    )


@triton.jit(do_not_specialize=["stride", "V"], do_not_specialize_on_alignment=["logits"])
def list_heads(
    logits: tl.tensor,
    stride: tl.tensor,
    temperature: tl.tuple,
    scratch: tl.tensor,
    V: tl.tensor,
    SCRATCH: tl.constexpr,
    LOADS: tl.constexpr,
    BY_MASS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's programs interleave, because a vocabulary's likely tokens often have neighbouring ids.

    Each thread sums the same tokens in the same order, so the rounding is a function of the row alone.
    """
    LANES: tl.constexpr = 32 * WARPS
    CAPACITY: tl.constexpr = HEAD // (PARTS * WARPS)
    row, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    logits, tokens = logits + row * stride, part * LANES + tl.arange(0, LANES)
    scratch += row * SCRATCH
    listed = scratch + LIST_AT + part * (HEAD // PARTS)
    ids = (listed + (IDS_AT - LIST_AT)).to(tl.pointer_type(tl.int32))
    # `find_floors` has waited for everything but the floor, so this overlaps it.
    upcoming, counts = read_tile(logits, V, tokens, PARTS * LANES, LOADS), new_list(listed, WARPS, CAPACITY)
    scale = scale_of(read(temperature, row, 1.0, INF)[0])
    if PDL and row < EARLY_ROWS:
        for first in range(LOADS * PARTS * LANES, V, 16 * PARTS * LANES):
            prefetch_l2(logits + tl.minimum(first + 16 * tokens, V - 1))
    pdl_wait(PDL)
    floor = tl.load(scratch)
    tops, masses = tl.full((LANES,), -HUGE, tl.float32), tl.zeros((LANES,), tl.float64)
    for end in range(LOADS * PARTS * LANES, V + LOADS * PARTS * LANES, LOADS * PARTS * LANES):
        tile, before = [z.to(tl.float32) for z in upcoming], tops
        upcoming = read_tile(logits, V, end + tokens, PARTS * LANES, LOADS)
        for i in tl.static_range(LOADS):
            tops = tl.maximum(tops, tile[i], propagate_nan=tl.PropagateNan.ALL)
        if BY_MASS:
            more = weigh(tile[0], tops, scale)
            for i in tl.static_range(1, LOADS):
                more += weigh(tile[i], tops, scale)
            masses = masses * weigh(before, tops, scale) + more  # fp32 would lose a tail beside a peak
        tile_tokens: tl.tuple = ()
        for i in tl.static_range(LOADS):
            tile_tokens += (tokens + end + (i - LOADS) * PARTS * LANES,)
        counts = append(listed, counts, tile, [z > floor for z in tile], CAPACITY, ids, tile_tokens)
    top = tl.max(tl.where(tops == tops, tops, INF))  # +inf marks a row that cannot be used
    parts = scratch + PARTS_AT + part
    tl.store(parts, top)
    tl.store(parts + PARTS, tl.sum(masses.to(tl.float32) * weigh(tops, top, scale)) if BY_MASS else 1.0)
    tl.store(parts + 2 * PARTS, fits(counts, CAPACITY).to(tl.float32))


@triton.jit
def read_head(scratch: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The head and its ids, the value from which it holds every logit, and the row's top logit and mass."""
    floor, parts, part = tl.load(scratch), scratch + PARTS_AT, tl.arange(0, PARTS)
    each = tl.max_contiguous(tl.arange(0, HEAD), 1)  # the layout of the atomics, which saves a conversion
    head, ids = tl.load(scratch + LIST_AT + each), tl.load(scratch + IDS_AT + each).to(tl.int32, bitcast=True)
    tops, masses, whole = (
        tl.load(parts + part),
        tl.load(parts + PARTS + part),
        tl.load(parts + 2 * PARTS + part),
    )
    top = tl.max(tops)
    return (
        head,
        ids,
        after(tl.where(tl.min(whole) > 0, floor, top)),
        top,
        tl.sum(masses * weigh(tops, top, scale)),
    )
