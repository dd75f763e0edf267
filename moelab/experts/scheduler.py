"""The one forward path: given a routing, drive a backend chunk by chunk."""

from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_tensor, transforming
from moelab.experts.backends import Backend, Reference
from moelab.ops.experts import experts, needing_grad
from moelab.routing import Routing, in_chunks
from moelab.weights import ExpertWeights


def forward(
    x: Tensor, routing: Routing, weights: ExpertWeights, backend: Backend, max_tokens: int | None
) -> Tensor:
    """[T,H] -> [T,H], in chunks of at most `max_tokens`."""
    if max_tokens and isinstance(backend, Reference) and torch.compiler.is_compiling() and not transforming():
        # A traced loop needs a graph for each number of chunks, so built-in backends loop inside their op.
        return experts(x, routing, weights, backend.method, backend.batch_invariant, max_tokens=max_tokens)
    return in_chunks(lambda rows, part: _run_chunk(rows, part, weights, backend), x, routing, max_tokens)


def _run_chunk(x: Tensor, routing: Routing, weights: ExpertWeights, backend: Backend) -> Tensor:
    values, scales = backend.quantize_input(x, weights)
    y = backend.run_moe(values, scales, routing, weights)
    check_tensor("the result of the backend's run_moe", y, tuple(x.shape), device=x.device)
    if not y.requires_grad and (cut_off := needing_grad(x, routing, weights)) and routing.ids.numel():
        y = _RefuseBackward.apply(type(backend).__name__, y, *cut_off)
    return y.to(x.dtype)


class _RefuseBackward(torch.autograd.Function):
    """A backend that autograd cannot see into would otherwise leave gradients missing, and say nothing."""

    @staticmethod
    def forward(ctx: Any, name: str, y: Tensor, *inputs: Tensor) -> Tensor:
        ctx.backend = name
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            f"backend {ctx.backend!r} has no gradients: its run_moe returned a tensor that autograd does not "
            "track. Give it a backward, train with another backend, or run it under torch.no_grad()"
        )
