"""The backend contract, the built-in backends, and the choice among them."""

import warnings

import torch
from torch import Tensor

from moelab import checks
from moelab.ops.experts import experts
from moelab.ops.quantized import quantize_tokens, quantized_experts
from moelab.routing import Routing
from moelab.weights import ExpertWeights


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


class Reference(Backend):
    """A loop over the experts in plain torch."""

    method = "reference"

    def __init__(self, batch_invariant: bool = False) -> None:
        self.batch_invariant = batch_invariant

    def quantize_input(self, x: Tensor, weights: ExpertWeights) -> tuple[Tensor, Tensor | None]:
        if not weights.quantized:
            return x, None
        return quantize_tokens(x, weights.gate_up, kernel=self.method != "reference")

    def run_moe(
        self,
        x: Tensor,
        scales: Tensor | None,
        routing: Routing,
        weights: ExpertWeights,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if weights.quantized:
            return quantized_experts(x, scales, routing, weights, self.method, self.batch_invariant, out)
        return experts(x, routing, weights, self.method, self.batch_invariant, out)


class Grouped(Reference):
    """Triton GEMMs over the tokens sorted by expert."""

    method = "grouped"

    def can_implement(self, x: Tensor, weights: ExpertWeights) -> str | None:
        if reason := checks.why_not_triton(x.device):
            return reason
        if checks.transforming():
            return "the kernels have no forward-mode derivative or torch.func rule; use backend='reference'"
        if x.dtype == torch.float64:
            return "the kernels take fp32, fp16 and bf16, and x is float64"
        return checks.why_not_interpreted(x.dtype)

    def supports_moe_output_in_alltoall_workspace(self) -> bool:
        return True


class Dense(Grouped):
    """Triton GEMMs of every expert on every token, with no sort."""

    method = "dense"


BACKENDS = {"reference": Reference, "triton": Grouped, "dense": Dense}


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
    if backend == "auto":
        if x.is_cuda:
            grouped = Grouped(batch_invariant)
            reason = grouped.can_implement(x, weights)
            if reason is None:
                return grouped
            if not torch.compiler.is_compiling():
                warnings.warn(f"moelab is using its slow reference backend: {reason}", stacklevel=3)
        return Reference(batch_invariant)
    chosen = BACKENDS[backend](batch_invariant) if isinstance(backend, str) else backend
    reason = chosen.can_implement(x, weights)
    if reason is None and batch_invariant and not chosen.batch_invariant:
        reason = (
            "batch_invariant=True was asked for, and its `batch_invariant` attribute does not promise that"
        )
    if reason is not None:
        name = backend if isinstance(backend, str) else type(backend).__name__
        raise ValueError(f"backend {name!r} cannot run this call: {reason}")
    return chosen
