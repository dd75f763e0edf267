"""The record of expert matrices that every backend receives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.quantized import Quantized
from moelab.routing import Routing

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "swiglu_clamped", "relu2")
CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702  # gpt-oss's constants, which define "swiglu_clamped"


class ExpertWeights(NamedTuple):
    """One rank's experts. Any strides will do, so a transposed checkpoint is passed as a view."""

    gate_up: Any  # a Tensor or a Quantized: [E,2I,H], or [E,I,H] when ungated
    down: Any  # likewise: [E,H,I]
    activation: str = "swiglu"
    gate_up_bias: Tensor | None = None  # [E,2I], or [E,I] when ungated
    down_bias: Tensor | None = None  # [E,H]
    interleaved: bool = False  # gate and up rows alternate; otherwise the gate rows come first
    dtype: torch.dtype | None = None  # with a Quantized: x's before it was quantised, and so the result's

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def quantized(self) -> bool:
        return isinstance(self.gate_up, Quantized) or isinstance(self.down, Quantized)

    @property
    def storage(self) -> str:
        """How the matrices are stored, in words. All ranks must agree on it."""
        kinds = (
            f"{w.format} for {w.input_format}" if isinstance(w, Quantized) else str(w.dtype) for w in self[:2]
        )
        return f"{' and '.join(dict.fromkeys(kinds))} on {self.down.device.type}"


def input_format(matrices: Tensor | Quantized) -> str | None:
    return matrices.input_format if isinstance(matrices, Quantized) else None


def differentiable(x: Tensor, routing: Routing, weights: ExpertWeights) -> tuple[Any, ...]:
    """The experts' inputs that can have a gradient, in the order that the backward pass uses."""
    return x, routing.weights, weights.gate_up, weights.down, weights.gate_up_bias, weights.down_bias


def needing_grad(x: Tensor, routing: Routing, weights: ExpertWeights) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [t for t in differentiable(x, routing, weights) if t is not None and t.requires_grad]


def empty_gradient(t: Tensor) -> Tensor:
    """A buffer for the gradient of `t`. It is transposed if `t` is, which spares autograd a copy."""
    if t.ndim == 3 and t.stride(1) == 1 and t.stride(2) != 1:
        return t.new_empty(t.mT.shape).mT
    return t.new_empty(t.shape)
