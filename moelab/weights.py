"""The record of expert matrices that every backend receives."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.quantized import Quantized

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


def input_format(matrices: Tensor | Quantized) -> str | None:
    return matrices.input_format if isinstance(matrices, Quantized) else None


def empty_gradient(t: Tensor) -> Tensor:
    """Room for the gradient of `t`. Transposed matrices get it transposed, which spares autograd a copy."""
    if t.ndim == 3 and t.stride(1) == 1 and t.stride(2) != 1:
        return t.new_empty(t.mT.shape).mT
    return t.new_empty(t.shape)
