"""The experts as one `torch.library` op, which `torch.compile` and autograd can both see."""

from typing import Any

import torch
from torch import Tensor

from moelab.reference import experts as reference
from moelab.routing import Routing
from moelab.weights import ExpertWeights


def experts(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    out: Tensor | None = None,
) -> Tensor:
    """Run `method`: "reference", "grouped" or "dense". The arguments have been checked."""
    tensors = (x, routing.weights, weights.gate_up, weights.down, weights.gate_up_bias, weights.down_bias)
    needs_grad = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    # The dispatcher costs more than a one-token call's kernels, so it is used only where it is needed.
    if torch.compiler.is_compiling() or (needs_grad and method != "reference"):
        y = _forward(*tensors, routing.ids, weights.activation, weights.interleaved, method, batch_invariant)
        return y if out is None else out.copy_(y)
    return _compute(x, routing, weights, method, batch_invariant, out)


def _compute(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    out: Tensor | None,
) -> Tensor:
    if method != "reference":
        from moelab.kernels import experts as kernels

        return kernels.experts(x, routing, weights, method == "dense", batch_invariant, out)
    if batch_invariant and len(x) > 1:  # BLAS picks its order of summation by the number of rows
        rows = zip(x.split(1), routing.ids.split(1), routing.weights.split(1), strict=True)
        y = torch.cat([reference.experts(row, Routing(ids, shares), weights) for row, ids, shares in rows])
    else:
        y = reference.experts(x, routing, weights)
    return y if out is None else out.copy_(y)


@torch.library.custom_op("moelab::experts", mutates_args=())
def _forward(
    x: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    activation: str,
    interleaved: bool,
    method: str,
    batch_invariant: bool,
) -> Tensor:
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
    return _compute(x, Routing(ids, shares), weights, method, batch_invariant, None)


@_forward.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@torch.library.custom_op("moelab::experts_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    inputs: list[Tensor | None],
    wanted: list[int],
    ids: Tensor,
    activation: str,
    interleaved: bool,
) -> list[Tensor]:
    """Gradients of the inputs at the positions `wanted`, by running the reference and differentiating it."""

    def run(*leaves: Tensor) -> Tensor:
        tensors: list[Any] = list(inputs)
        for position, leaf in zip(wanted, leaves, strict=True):
            tensors[position] = leaf
        x, shares, gate_up, down, gate_up_bias, down_bias = tensors
        weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
        return reference.experts(x, Routing(ids, shares), weights)

    pull_back = torch.func.vjp(run, *(inputs[position] for position in wanted))[1]
    return [g.contiguous() for g in pull_back(grad)]


@_gradients.register_fake
def _(grad: Tensor, inputs: list[Any], wanted: list[int], *rest: Any) -> list[Tensor]:
    return [inputs[position].new_empty(inputs[position].shape) for position in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:7])
    ctx.activation, ctx.interleaved = inputs[7:9]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, ids = ctx.saved_tensors
    wanted = [position for position, needed in enumerate(ctx.needs_input_grad) if needed]
    found = iter(_gradients(grad, inputs, wanted, ids, ctx.activation, ctx.interleaved))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


_forward.register_autograd(_backward, setup_context=_save)
