"""The experts as one `torch.library` op, which `torch.compile` and autograd can both see."""

from typing import Any

import torch
from torch import Tensor

from moelab.checks import transforming
from moelab.reference import experts as reference
from moelab.routing import Routing, in_chunks
from moelab.weights import ExpertWeights


def experts(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    out: Tensor | None = None,
    max_tokens: int | None = None,
) -> Tensor:
    """Run `method`: "reference", "grouped" or "dense". The arguments have been checked."""
    # The dispatcher costs more than a one-token call's kernels, so it is used only where it is needed.
    traced = x.is_meta or (torch.compiler.is_compiling() and not transforming())
    if traced or max_tokens is not None or (method != "reference" and needing_grad(x, routing, weights)):
        options = (weights.activation, weights.interleaved, method, batch_invariant, max_tokens)
        y = _forward(*_differentiable(x, routing, weights), routing.ids, *options)
        return y if out is None else out.copy_(y)
    return _compute(x, routing, weights, method, batch_invariant, out)


def _differentiable(x: Tensor, routing: Routing, weights: ExpertWeights) -> tuple[Tensor | None, ...]:
    return x, routing.weights, weights.gate_up, weights.down, weights.gate_up_bias, weights.down_bias


def needing_grad(x: Tensor, routing: Routing, weights: ExpertWeights) -> list[Tensor]:
    if not torch.is_grad_enabled():
        return []
    return [t for t in _differentiable(x, routing, weights) if t is not None and t.requires_grad]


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
    cap = 1 if batch_invariant else None  # BLAS picks its order of summation by the number of rows
    y = in_chunks(lambda rows, part: reference.experts(rows, part, weights), x, routing, cap)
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
    max_tokens: int | None,
) -> Tensor:
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)

    def run(rows: Tensor, routing: Routing) -> Tensor:
        return _compute(rows, routing, weights, method, batch_invariant, None)

    return in_chunks(run, x, Routing(ids, shares), max_tokens)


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
