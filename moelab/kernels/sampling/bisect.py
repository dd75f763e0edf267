"""A weighted quantile of values held in registers, by bisection."""

import triton
import triton.language as tl


@triton.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """The int32 that orders as the fp32 does, and counts every float on the way."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _float(rank: tl.tensor) -> tl.tensor:
    return tl.where(rank < 0, -rank | -0x80000000, rank).to(tl.float32, bitcast=True)


@triton.jit
def after(value: tl.tensor) -> tl.tensor:
    """The next float up."""
    return _float(_rank(value) + 1)


@triton.jit
def midway(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The float with as many floats to either side. 32 such halvings end at `low`, whatever the range."""
    low, high = _rank(low), _rank(high)
    return _float((low & high) + ((low ^ high) >> 1))


@triton.jit
def split(low: tl.tensor, high: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """A float inside (low, high), or else `low`. The mean suits ordinary logits, so it is tried first."""
    middle = tl.maximum(0.5 * low + 0.5 * high, high - 16)
    if (steps >= 16) | ~((low < middle) & (middle < high)):
        middle = midway(low, high)
    return middle


@triton.jit
def bisect(
    values: tl.tensor,
    weights: tl.tensor,  # int32
    target: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    total: tl.tensor,  # of the weights
    slack: tl.tuple,
    pole: tl.tensor,
) -> tl.tensor:
    """A cut in [low, high), at or above which the weights reach `target`; `low` if there is none.

    It is the highest, or one that overshoots by less than the slack there, `unit * 2**((cut - top) * scale)`.
    With a token's own weight as the slack, the two keep the same tokens.

    The first steps interpolate log |weight - pole|, which is about linear in the cut, and so halve the number
    of steps. `pole` is the weight's asymptote: -1 for counts, and just over the row's for mass.
    """
    top, scale, unit = slack
    at_low, at_high, steps, stalls = tl.cast(total, tl.int32), 0, 0, 0
    middle, leeway = split(low, high, steps), unit * tl.exp2((low - top) * scale)
    streak = 0  # the steps in a row that have raised `low`, or minus those that have lowered `high`
    while middle > low:
        if (steps < 6) & (stalls < 2):  # steps that change no weight are a sign of ties
            # A float's rank is close to its logarithm, and much quicker.
            first, last = _rank(tl.abs(at_low - pole)), _rank(tl.abs(at_high - pole))
            goal = _rank(tl.abs(target + 0.5 * (leeway - 1) - pole))
            # The Illinois rule: an end that stays counts half as much at each step.
            below = (first - goal) >> tl.maximum(-streak - 1, 0)
            above = (goal - last) >> tl.maximum(streak - 1, 0)
            aim = low + (high - low) * below / (below + above)
            middle = tl.where((low < aim) & (aim < high), aim, middle)
        weight = tl.sum(tl.where(values >= middle, weights, 0))
        leeway = unit * tl.exp2((middle - top) * scale)
        stalls += ((weight == at_low) | (weight == at_high)).to(tl.int32)
        if weight >= target:
            low, at_low = middle, weight
        if (weight < target) | (weight - target + 1 <= leeway):
            high, at_high = middle, weight
        streak = tl.where(weight >= target, tl.maximum(streak, 0) + 1, tl.minimum(streak, 0) - 1)
        steps += 1
        middle = split(low, high, steps)
    return low
