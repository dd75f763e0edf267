"""The backend contract, the built-in backends, and the choice among them."""

from typing import Any

import torch
from torch import Tensor

from moelab import checks
from moelab._compat import needs_op, transforming
from moelab.experts import dequantized_op, op, quantized_op
from moelab.routing import Routing
from moelab.weights import ExpertWeights, needing_grad


class Backend:
    """Computes one rank's experts and nothing else. A subclass need only write `run_moe`.

    `weights` is a `moelab.reference.ExpertWeights`. Its fields gate_up, down, activation, gate_up_bias,
    down_bias and interleaved mean what `run_experts`' arguments of those names do. Ids are local to it.
    Either matrix may be a `Quantized`; the field dtype then has the dtype of the result.
    """

    batch_invariant: bool = False
    """Set it to promise that a token's bits do not depend on its batch."""

    def can_implement(self, x: Tensor, weights: ExpertWeights) -> str | None:
        """None, or the reason why this backend cannot do the job."""
        return None

    def quantize_input(self, x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor | None]:
        """The values and the scales that `run_moe` will get."""
        return x, None

    def run_moe(
        self,
        x: Tensor,
        scales: Tensor | None,
        routing: Routing,
        weights: ExpertWeights,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """[T,H] -> [T,H]: the weighted sum over each token's experts, skipping ids outside [0,E)."""
        raise NotImplementedError(f"{type(self).__name__} must define run_moe")

    def supports_moe_output_in_alltoall_workspace(self) -> bool:
        """Whether `run_moe` may be given `out`, a [T,H] buffer to fill and return."""
        return False


class BuiltIn(Backend):
    """What the three built-in backends share. They differ in the `method` that they run."""

    method: str

    def __init__(self, batch_invariant: bool = False) -> None:
        self.batch_invariant = batch_invariant

    def quantize_input(self, x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor | None]:
        if weights.dtype is None:  # not quantised
            return x, None
        return quantized_op.quantize_tokens(x, weights.gate_up, kernel=self.method != "reference")

    def run_moe(
        self,
        x: Tensor,
        scales: Tensor | None,
        routing: Routing,
        weights: ExpertWeights,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if out is not None and out.stride(1) != 1:
            return out.copy_(self.run_moe(x, scales, routing, weights))
        method, invariant = self.method, self.batch_invariant
        if weights.dtype is not None:  # quantised
            return quantized_op.experts(x, scales, routing, weights, method, invariant, out)
        if method == "reference" and (transforming() or not (x.is_meta or torch.compiler.is_compiling())):
            y = op.run_reference(x, routing, weights, invariant)
        elif (
            method == "reference"
            or needs_op(x, *routing, weights.gate_up, weights.down, weights.gate_up_bias, weights.down_bias)
            or (torch.is_grad_enabled() and needing_grad(x, routing, weights))
        ):
            y = op.experts(x, routing, weights, method, invariant)
        else:
            from moelab.kernels.experts.forward import forward

            return forward(x, routing, weights, method == "dense", invariant, out)
        return y if out is None else out.copy_(y)


class Reference(BuiltIn):
    """A loop over the experts in plain torch."""

    method = "reference"


class Grouped(BuiltIn):
    """Triton GEMMs over the tokens sorted by expert."""

    method = "grouped"

    def can_implement(self, x: Tensor, weights: ExpertWeights) -> str | None:
        return checks.why_not_kernel(x, _obstacle(x))

    def supports_moe_output_in_alltoall_workspace(self) -> bool:
        return True


class Dense(Grouped):
    """Triton GEMMs of every expert on every token, with no sort."""

    method = "dense"


BACKENDS = {"reference": Reference, "triton": Grouped, "dense": Dense}


def _obstacle(x: Tensor) -> str | None:
    return checks.why_not_transformed() or checks.why_not_interpreted(x.dtype)


def check_backend(backend: object) -> None:
    if not isinstance(backend, str | Backend):
        raise TypeError(f"backend must be a name or an instance of moelab.Backend, got {backend!r}")
    if isinstance(backend, str):
        checks.check_choice("backend", backend, ("auto", *BACKENDS))


def choose_backend(
    backend: str | Backend, x: Tensor, weights: ExpertWeights, batch_invariant: bool
) -> Backend:
    """The backend that will run. One that was asked for and cannot do the job raises."""
    check_backend(backend)
    if isinstance(backend, str):
        if not checks.use_kernel(backend, x, "running the experts", _obstacle(x)):
            return Reference(batch_invariant)
        return (Dense if backend == "dense" else Grouped)(batch_invariant)
    reason = backend.can_implement(x, weights)
    if reason is None and batch_invariant and not backend.batch_invariant:
        reason = (
            "batch_invariant=True was asked for, and its `batch_invariant` attribute does not promise that"
        )
    if reason is not None:
        raise ValueError(f"backend {type(backend).__name__!r} cannot run this call: {reason}")
    return backend


def with_backward(backend: Backend, y: Tensor, x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    """`y`, which autograd does not track, with quantised experts' backward pass, or else one that raises."""
    if not (inputs := needing_grad(x, routing, weights)):
        return y
    if weights.quantized:
        method = backend.method if isinstance(backend, BuiltIn) else "reference"
        return dequantized_op.track(y, x, routing, weights, method, backend.batch_invariant)
    return RefuseBackward.apply(describe_untracked(backend), y, *inputs) if routing.ids.numel() else y


def describe_untracked(backend: Backend) -> str:
    return (
        f"backend {type(backend).__name__!r} has no gradients: its run_moe returned a tensor that autograd "
        "does not track. Give it a backward, train with another backend, or run it under torch.no_grad()"
    )


class RefuseBackward(torch.autograd.Function):
    """Work that autograd cannot see into would otherwise leave gradients missing, and say nothing."""

    @staticmethod
    def forward(ctx: Any, reason: str, y: Tensor, *inputs: Tensor) -> Tensor:
        ctx.reason = reason
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(ctx.reason)
