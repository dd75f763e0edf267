"""The activations, applied to the accumulators before they leave the registers."""

import triton
import triton.language as tl

from moelab.weights import CLAMP_ALPHA, CLAMP_LIMIT

LIMIT, ALPHA = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_ALPHA)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """Good to a few fp32 ulps in two special-function instructions, where a division takes many more."""
    root = tl.math.rsqrt(1 + tl.exp2(-1.4426950408889634 * z))
    return root * root


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An ungated one ignores `up`. Clamps are written with `where`, which keeps a NaN; `minimum` hides it.

    The card's fp32 exponential is approximate, so callers pass fp64 when the result is to be kept in fp32.
    """
    if ACTIVATION == "swiglu":
        h = gate * _sigmoid(gate) * up
    elif ACTIVATION == "geglu":
        h = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif ACTIVATION == "geglu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        h = gate * _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "swiglu_clamped":
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        h = gate * _sigmoid(gate * ALPHA) * (up + 1)
    else:
        h = tl.where(gate < 0, 0.0, gate * gate)
    return h
