"""The cut of a row that keeps more tokens than its head holds, found by one program.

A sample of the row says roughly where the cut lies. A sweep then weighs what is above that range and lists
what is in it, and the list is bisected. The sample decides only how many sweeps this takes, usually one.

A `row` is (logits, V, the list's scratch). A `gauge` is (top, scale, unit): a token weighs
`unit * 2**((logit - top) * scale)` for top-p, and 1 for top-k.
"""

import triton
import triton.language as tl

from moelab.kernels.sampling.bisect import after, bisect, midway
from moelab.kernels.sampling.head import SAMPLE, read_sample
from moelab.kernels.sampling.lists import append, fits, new_list, read_tile
from moelab.kernels.sampling.parameters import TINY, weigh

WARPS, DEPTH, LIST = tl.constexpr(32), tl.constexpr(8), tl.constexpr(8192)
GUESSES = tl.constexpr(4)  # after these the range is halved, which ends in 32 sweeps whatever the row
WHOLE = tl.constexpr(2.0**30)  # a whole mass, as the integer that `bisect` sums


@triton.jit
def _weights(z: tl.tensor, gauge: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    return weigh(z, gauge[0], gauge[1]) if BY_MASS else tl.full(z.shape, 1.0, tl.float32)


@triton.jit
def whole_weights(z: tl.tensor, lowest: tl.tensor, gauge: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.where(z >= lowest, _weights(z, gauge, BY_MASS) * gauge[2] + 0.5, 0.0).to(tl.int32)


@triton.jit
def sweep(row: tl.tuple, gauge: tl.tuple, low: tl.tensor, high: tl.tensor, BY_MASS: tl.constexpr) -> tl.tuple:
    """List the logits strictly between two. Returns the weight at or above each, and whether the list fits."""
    LANES: tl.constexpr = 32 * WARPS
    logits, V, listed = row
    lane = tl.arange(0, LANES)
    from_low, from_high = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
    ahead, counts = read_tile(logits, V, lane, LANES, DEPTH), new_list(listed, WARPS, LIST // WARPS)
    for end in range(DEPTH * LANES, V + DEPTH * LANES, DEPTH * LANES):
        tile = [z.to(tl.float32) for z in ahead]
        ahead = read_tile(logits, V, end + lane, LANES, DEPTH)
        for i in tl.static_range(DEPTH):
            weights = _weights(tile[i], gauge, BY_MASS)
            from_low = tl.where(tile[i] >= low, from_low + weights, from_low)
            from_high = tl.where(tile[i] >= high, from_high + weights, from_high)
        counts = append(listed, counts, tile, [(z > low) & (z < high) for z in tile], LIST // WARPS)
    tl.debug_barrier()
    return tl.sum(from_low) * gauge[2], tl.sum(from_high) * gauge[2], fits(counts, LIST // WARPS)


@triton.jit
def _guess(
    row: tl.tuple, gauge: tl.tuple, share: tl.tensor, low: tl.tensor, high: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tuple:
    """A range around the point above which the sample has `share` of its weight in [low, high)."""
    sample = read_sample(row[0], row[1])
    inside = (sample >= low) & (sample < high)
    weights = tl.where(inside, _weights(sample, gauge, BY_MASS), 0.0)
    weights = (weights / tl.maximum(tl.sum(weights), TINY) * WHOLE).to(tl.int32)
    centre = bisect(sample, weights, (share * WHOLE).to(tl.int32), low, high, (0.0, 0.0, WHOLE / SAMPLE * 2))
    ties = tl.sum((sample == centre).to(tl.int32))
    reach = tl.maximum(LIST * SAMPLE * 3 // 10 // row[1], 4)  # in points of the sample, to each side
    lower, upper = centre, after(centre)
    if ties <= reach:
        ones, slack = inside.to(tl.int32), (0.0, 0.0, reach / 4 + 1)
        above = tl.sum(tl.where(sample > centre, ones, 0))
        lower = bisect(sample, ones, above + ties + reach, low, upper, slack)
        if above > reach:
            upper = bisect(sample, ones, above - reach, upper, high, slack)
        else:
            upper = high
    return lower, upper


@triton.jit
def search(
    row: tl.tuple, gauge: tl.tuple, target: tl.tensor, bounds: tl.tuple, BY_MASS: tl.constexpr
) -> tl.tensor:
    """The cut, given a range [low, high) that holds it and the weight at or above each end."""
    low, high, from_low, from_high = bounds
    sweeps = 0
    while after(low) < high:
        lower, upper = midway(low, high), high
        if sweeps < GUESSES:
            share = (target - from_high) / tl.maximum(from_low - from_high, 1.0)
            lower, upper = _guess(row, gauge, tl.minimum(share, 1.0), low, high, BY_MASS)
        from_lower, from_upper, whole = sweep(row, gauge, lower, upper, BY_MASS)
        if from_upper >= target:
            low, from_low = upper, from_upper
        elif from_lower < target:
            high, from_high = lower, from_lower
        elif not whole:
            low, high, from_low, from_high = lower, upper, from_lower, from_upper
        else:
            z, wanted = tl.load(row[2] + tl.arange(0, LIST)), tl.ceil(target - from_upper).to(tl.int32)
            low = bisect(z, whole_weights(z, lower, gauge, BY_MASS), wanted, lower, upper, gauge)
            high = low
        sweeps += 1
    return low
