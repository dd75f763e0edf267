"""Streaming a row past a group of warps, each of which lists the few logits that are wanted.

A warp fills its own part of the list, so none waits for another. A tile is a tuple of vectors with one logit
for each thread: as one matrix, Triton would move it through shared memory to store it.
"""

import triton
import triton.language as tl

from moelab.kernels.sampling.parameters import INF, fetch

SLACK = 32  # floats after a list's end, which the deepest tile may overrun


@triton.jit
def read_tile(
    logits: tl.tensor, V: tl.tensor, tokens: tl.tensor, APART: tl.constexpr, LOADS: tl.constexpr
) -> tl.tuple:
    logits, left = logits + tokens, V - tokens
    tile: tl.tuple = ()
    for i in tl.static_range(LOADS):
        tile += (fetch(logits + i * APART, left > i * APART, -INF),)
    return tile


@triton.jit
def new_list(listed: tl.tensor, WARPS: tl.constexpr, CAPACITY: tl.constexpr) -> tl.tensor:
    """Fill a list of CAPACITY entries a warp with -inf. Returns each thread's copy of its warp's count."""
    tl.store(listed + tl.arange(0, WARPS * CAPACITY), -INF)
    tl.debug_barrier()
    return tl.zeros((WARPS, 32), tl.int32)


@triton.jit
def append(
    listed: tl.tensor,
    counts: tl.tensor,
    tile: tl.tuple,
    wanted: tl.tuple,
    CAPACITY: tl.constexpr,
    ids: tl.tensor = None,  # a second list, for the tile's `tokens`
    tokens: tl.tuple = None,
) -> tl.tensor:
    """Returns the new counts. One that is over CAPACITY means that the list overflowed."""
    each = wanted[0].to(tl.int32)
    for i in tl.static_range(1, len(tile)):
        each += wanted[i].to(tl.int32)
    each = tl.reshape(each, counts.shape)
    place = (
        tl.minimum(counts + tl.cumsum(each, 1) - each, CAPACITY)
        + tl.arange(0, counts.shape[0])[:, None] * CAPACITY
    )
    place = tl.reshape(place, tile[0].shape)
    for i in tl.static_range(len(tile)):
        tl.store(listed + place, tile[i], wanted[i])
        if ids is not None:
            tl.store(ids + place, tokens[i], wanted[i])
        place += wanted[i].to(tl.int32)
    return counts + tl.sum(each, 1)[:, None]


@triton.jit
def fits(counts: tl.tensor, CAPACITY: tl.constexpr) -> tl.tensor:
    return tl.max(tl.reshape(counts, (counts.numel,))) <= CAPACITY
