"""The cut of a row that keeps more tokens than its head holds, found by one program.

A sample of the row says roughly where the cut lies. A sweep then weighs what is above that range and lists
what is in it, and the list is bisected. The sample decides only how many sweeps this takes, usually one.

A `row` is (logits, V, the list's scratch). A `weighting` is (top, scale, unit): a token weighs
`unit * 2**((logit - top) * scale)` for top-p, and 1 for top-k.
"""

import triton
import triton.language as tl

from moelab.kernels.sampling.bisect import after, bisect, midway, split
from moelab.kernels.sampling.head import SAMPLE, read_sample
from moelab.kernels.sampling.lists import append, fits, new_list, read_tile
from moelab.kernels.sampling.parameters import INF, weigh

WARPS, LOADS, LIST = tl.constexpr(16), tl.constexpr(12), tl.constexpr(8192)
GUESSES = tl.constexpr(6)  # after these the range is halved, which ends in 32 sweeps whatever the row
WHOLE = tl.constexpr(2.0**30)  # a whole mass, as the integer that `bisect` sums
COUNT = tl.constexpr(2 * SAMPLE.value)  # above any count of the sample's points


@triton.jit
def _weights(z: tl.tensor, weighting: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    return weigh(z, weighting[0], weighting[1]) if BY_MASS else tl.full(z.shape, 1.0, tl.float32)


@triton.jit
def whole_weights(z: tl.tensor, lowest: tl.tensor, weighting: tl.tuple, BY_MASS: tl.constexpr) -> tl.tensor:
    return tl.where(z >= lowest, _weights(z, weighting, BY_MASS) * weighting[2] + 0.5, 0.0).to(tl.int32)


@triton.jit
def sweep(
    row: tl.tuple, weighting: tl.tuple, low: tl.tensor, high: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tuple:
    """List the logits in [low, high). Returns the weight at or above each end, and whether the list fits."""
    LANES: tl.constexpr = 32 * WARPS
    logits, V, listed = row
    lane = tl.arange(0, LANES)
    from_low, from_high = tl.zeros((LANES,), tl.float64), tl.zeros((LANES,), tl.float64)
    upcoming, counts = read_tile(logits, V, lane, LANES, LOADS), new_list(listed, WARPS, LIST // WARPS)
    for end in range(LOADS * LANES, V + LOADS * LANES, LOADS * LANES):
        tile = [z.to(tl.float32) for z in upcoming]
        upcoming = read_tile(logits, V, end + lane, LANES, LOADS)
        more_low, more_high = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32)
        for i in tl.static_range(LOADS):
            weights = _weights(tile[i], weighting, BY_MASS)
            more_low = tl.where(tile[i] >= low, more_low + weights, more_low)
            more_high = tl.where(tile[i] >= high, more_high + weights, more_high)
        from_low, from_high = from_low + more_low, from_high + more_high
        counts = append(listed, counts, tile, [(z >= low) & ~(z >= high) for z in tile], LIST // WARPS)
    tl.debug_barrier()
    from_low, from_high = tl.sum(from_low.to(tl.float32)), tl.sum(from_high.to(tl.float32))
    return from_low * weighting[2], from_high * weighting[2], fits(counts, LIST // WARPS)


@triton.jit
def _guess(
    row: tl.tuple,
    weighting: tl.tuple,
    share: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    points: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tuple:
    """Within [low, high), a range of about `points` of the sample, with `share` of its weight above."""
    sample = read_sample(row[0], row[1])
    inside = (sample >= low) & (sample < high)
    weights = tl.where(inside, _weights(sample, weighting, BY_MASS), 0.0)
    weights = (weights * (2.0**17 / tl.maximum(tl.sum(weights), 1e-30)) + 0.5).to(tl.int32)
    both = weights * COUNT + inside.to(tl.int32)  # one sum gives a weight and a count
    from_lower, from_upper, steps = tl.sum(both), 0, 0
    lower, upper, target = low, high, share * (from_lower // COUNT)
    if from_lower > 0:
        lower = tl.min(tl.where(inside, sample, high))
        middle = split(lower, upper, steps)
        while (middle > lower) & ((from_lower - from_upper) % COUNT > points):
            from_middle = tl.sum(tl.where(sample >= middle, both, 0))
            if from_middle // COUNT >= target:
                lower, from_lower = middle, from_middle
            else:
                upper, from_upper = middle, from_middle
            steps += 1
            middle = split(lower, upper, steps)
        # Unless the range is one heavy tie, its points are taken to be evenly spread, to centre a new one.
        between, width = from_lower - from_upper, upper - lower
        if (between % COUNT <= points) & (between >= COUNT) & (width < INF):
            centre = upper - width * (target - from_upper // COUNT) / (between // COUNT)
            reach = 0.5 * width * points / (between % COUNT)
            lower = tl.minimum(tl.maximum(centre - reach, low), high)
            upper = tl.minimum(tl.maximum(centre + reach, after(lower)), high)
    return lower, upper


@triton.jit
def search(
    row: tl.tuple,
    weighting: tl.tuple,
    target: tl.tensor,
    bounds: tl.tuple,
    pole: tl.tensor,
    BY_MASS: tl.constexpr,
) -> tl.tensor:
    """The cut, given a range [low, high) that holds it and the weight at or above each end."""
    low, high, from_low, from_high = bounds
    # Enough of the sample's points to fill half a list. 256 cover its error, and more may overflow the list.
    sweeps, points = 0, tl.minimum(LIST * SAMPLE // 2 // row[1], 256)
    while after(low) < high:
        lower, upper = midway(low, high), high
        if sweeps < GUESSES:
            share = (target - from_high) / tl.maximum(from_low - from_high, 1.0)
            lower, upper = _guess(row, weighting, tl.minimum(share, 1.0), low, high, points, BY_MASS)
        from_lower, from_upper, whole = sweep(row, weighting, lower, upper, BY_MASS)
        if from_upper >= target:
            low, from_low = upper, from_upper
        elif from_lower < target:
            high, from_high = lower, from_lower
        elif not whole:
            low, high, from_low, from_high = lower, upper, from_lower, from_upper
            points = (points + 1) // 2
        else:
            z, wanted = tl.load(row[2] + tl.arange(0, LIST)), tl.ceil(target - from_upper).to(tl.int32)
            weights = whole_weights(z, lower, weighting, BY_MASS)
            between = from_lower - from_upper
            low = bisect(z, weights, wanted, lower, upper, between, weighting, pole - from_upper)
            high = low
        sweeps += 1
    return low
