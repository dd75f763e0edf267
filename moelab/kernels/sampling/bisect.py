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
    weights: tl.tensor,
    target: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    slack: tl.tuple,
    total: tl.tensor = None,
) -> tl.tensor:
    """A cut in [low, high), at or above which the int32 weights reach `target`; `low` if there is none.

    It is the highest, or one that overshoots by less than the slack there, `unit * 2**((cut - top) * scale)`.
    With a token's own weight as the slack, the two keep the same tokens. Give the weights' `total` if they
    are spread about evenly: the first steps then interpolate, which needs far fewer.
    """
    top, scale, unit = slack
    steps = 0
    middle = split(low, high, steps)
    if total is not None:
        at_low, at_high, even = total - target, -target.to(tl.float32), total > 0
    while middle > low:
        if total is not None and even:
            aim = low + (high - low) * (at_low - 0.5 * unit * tl.exp2((low - top) * scale)) / (
                at_low - at_high
            )
            middle = tl.where((low < aim) & (aim < high), aim, middle)
        excess = tl.sum(tl.where(values >= middle, weights, 0)) - target
        low = tl.where(excess >= 0, middle, low)
        high = tl.where(excess + 1 > unit * tl.exp2((middle - top) * scale), high, middle)
        if total is not None:
            even &= (steps < 6) & (excess != at_low) & (excess != at_high)  # no change is a sign of ties
            at_low, at_high = tl.where(excess >= 0, excess, at_low), tl.where(excess >= 0, at_high, excess)
        steps += 1
        middle = split(low, high, steps)
    return low
