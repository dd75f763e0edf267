"""The record of expert matrices that every backend receives."""

from typing import NamedTuple

from torch import Tensor

ACTIVATIONS = ("swiglu", "geglu", "geglu_tanh", "swiglu_clamped", "relu2")
CLAMP_LIMIT, CLAMP_ALPHA = 7.0, 1.702  # gpt-oss's constants, which define "swiglu_clamped"


class ExpertWeights(NamedTuple):
    """One rank's experts. Any strides will do, so a transposed checkpoint is passed as a view."""

    gate_up: Tensor  # [E,2I,H], or [E,I,H] when ungated
    down: Tensor  # [E,H,I]
    activation: str = "swiglu"
    gate_up_bias: Tensor | None = None  # [E,2I], or [E,I] when ungated
    down_bias: Tensor | None = None  # [E,H]
    interleaved: bool = False  # gate and up rows alternate; otherwise the gate rows come first

    @property
    def gated(self) -> bool:
        return self.activation != "relu2"


def empty_gradient(t: Tensor) -> Tensor:
    """Room for the gradient of `t`. Transposed matrices get it transposed, which spares autograd a copy."""
    if t.ndim == 3 and t.stride(1) == 1 and t.stride(2) != 1:
        return t.new_empty(t.mT.shape).mT
    return t.new_empty(t.shape)
