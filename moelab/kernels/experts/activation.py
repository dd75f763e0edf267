"""The activations and their derivatives, applied to the accumulators before they leave the registers."""

import triton
import triton.language as tl

from moelab.kernels.experts.blocks import split_columns
from moelab.weights import CLAMP_ALPHA, CLAMP_LIMIT

LIMIT, ALPHA = tl.constexpr(CLAMP_LIMIT), tl.constexpr(CLAMP_ALPHA)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """Good to a few fp32 ulps in two special-function instructions, where a division takes many more."""
    root = tl.math.rsqrt(1 + tl.exp2(-1.4426950408889634 * z))
    return root * root


@triton.jit
def _clamp(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    """Written with `where`, which keeps a NaN; `minimum` hides it."""
    gate = tl.where(gate > LIMIT, LIMIT, gate)
    return gate, tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """An ungated one ignores `up`.

    The GPU's fp32 exponential is approximate, so callers pass fp64 when the result is to be kept in fp32.
    """
    if ACTIVATION == "swiglu":
        h = gate * _sigmoid(gate) * up
    elif ACTIVATION == "geglu":
        h = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif ACTIVATION == "geglu_tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z)
        h = gate * _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "swiglu_clamped":
        gate, up = _clamp(gate, up)
        h = gate * _sigmoid(gate * ALPHA) * (up + 1)
    else:
        h = tl.where(gate < 0, 0.0, gate * gate)
    return h


@triton.jit
def split_gate(acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    """An accumulator's gate columns and its up columns. Without a gate, both are all of it."""
    if CONFIG.gate == "first":
        gate, up = split_columns(acc, 2)
    elif CONFIG.gate == "interleaved":
        gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    else:
        gate, up = acc, acc
    return gate, up


@triton.jit
def apply_activation(gate: tl.tensor, up: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    """A GEMM's epilogue. One that has no activation gets `gate` back."""
    ACTIVATION: tl.constexpr = CONFIG.activation
    if ACTIVATION != "":
        if CONFIG.fp32:
            gate, up = gate.to(tl.float64), up.to(tl.float64)
        gate = activate(gate, up, ACTIVATION)
    return gate


@triton.jit
def activated(acc: tl.tensor, CONFIG: tl.constexpr) -> tl.tensor:
    gate, up = split_gate(acc, CONFIG)
    return apply_activation(gate, up, CONFIG)


@triton.jit
def derivatives(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The derivatives of `activate` by `gate` and by `up`. A clamp passes its limit, as torch's does."""
    if ACTIVATION == "swiglu":
        s = _sigmoid(gate)
        by_gate, by_up = (s + gate * s * (1 - s)) * up, gate * s
    elif ACTIVATION == "geglu":
        s = 0.5 * (1 + tl.erf(gate * 0.7071067811865476))
        by_gate, by_up = (s + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)) * up, gate * s
    elif ACTIVATION == "geglu_tanh":
        s = _sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        inner = 1.5957691216057308 * (1 + 3 * 0.044715 * gate * gate)
        by_gate, by_up = (s + gate * s * (1 - s) * inner) * up, gate * s
    elif ACTIVATION == "swiglu_clamped":
        g, u = _clamp(gate, up)
        s = _sigmoid(g * ALPHA)
        by_gate = tl.where(gate > LIMIT, 0.0, (s + ALPHA * g * s * (1 - s)) * (u + 1))
        by_up = tl.where(tl.abs(up) > LIMIT, 0.0, g * s)
    else:
        by_gate, by_up = tl.where(gate < 0, 0.0, 2 * gate), up  # relu2 has no up, so the second is unused
    return by_gate, by_up
