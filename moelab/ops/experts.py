"""The experts and their backward as `torch.library` ops, which `torch.compile` and autograd can both see."""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moelab.checks import transforming
from moelab.reference import experts as reference
from moelab.routing import Routing, chunks, in_chunks
from moelab.weights import ExpertWeights, empty_gradient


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
    training = method != "reference" and len(needing_grad(x, routing, weights)) > 0
    if traced or training or max_tokens is not None:
        options = (weights.activation, weights.interleaved, method, batch_invariant, max_tokens)
        keep = training and method == "grouped"
        y = _forward(*_differentiable(x, routing, weights), routing.ids, *options, keep)[0]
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
    kept: Tensor | None = None,
) -> Tensor:
    if method != "reference":
        from moelab.kernels import experts as kernels

        return kernels.experts(x, routing, weights, method == "dense", batch_invariant, out, kept)
    cap = 1 if batch_invariant else None  # BLAS picks its order of summation by the number of rows
    y = in_chunks(lambda rows, part: reference.experts(rows, part, weights), x, routing, cap)
    return y if out is None else out.copy_(y)


def _room(x: Tensor, gate_up: Tensor, ids: Tensor, keep: bool) -> Tensor:
    return x.new_empty(ids.shape[0], ids.shape[1], gate_up.shape[1] if keep else 0)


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
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and room for T * K rows of pre-activations, of width 0 unless `keep`.

    Each chunk fills its part of the room in expert order, and leaves a row unset for each skipped pair.
    """
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
    kept = _room(x, gate_up, ids, keep)

    def run(rows: Tensor, routing: Routing, room: Tensor) -> Tensor:
        return _compute(rows, routing, weights, method, batch_invariant, None, room if keep else None)

    return in_chunks(run, x, Routing(ids, shares), max_tokens, kept), kept


@_forward.register_fake
def _(x: Tensor, shares: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), _room(x, gate_up, shares, rest[-1])


@torch.library.custom_op("moelab::experts_backward", mutates_args=())
def _gradients(
    grad: Tensor,
    x: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    kept: Tensor,
    activation: str,
    interleaved: bool,
    method: str,
    batch_invariant: bool,
    max_tokens: int | None,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those of the six tensors after `grad` that are `wanted`."""
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
    if method == "reference":
        return _by_reference(grad, x, Routing(ids, shares), weights, wanted)
    from moelab.kernels.backward import backward

    totals: list[Tensor] = []
    for rows, *routing, own_grad, room in chunks(max_tokens, x, ids, shares, grad, kept):
        found = backward(own_grad, rows, Routing(*routing), weights, room, batch_invariant, wanted)
        for i, total in enumerate(totals):  # a chunk has its own rows of x and shares, and adds to the rest
            found[i] = torch.cat([total, found[i]]) if i < sum(wanted[:2]) else total.add_(found[i])
        totals = found
    return totals


@_gradients.register_fake
def _(grad: Tensor, *rest: Any) -> list[Tensor]:
    return [empty_gradient(t) for t in compress(rest, rest[-1])]


def _by_reference(
    grad: Tensor, x: Tensor, routing: Routing, weights: ExpertWeights, wanted: list[bool]
) -> list[Tensor]:
    """Run the reference again and differentiate it. Only a compiled call comes here."""
    inputs: Any = _differentiable(x, routing, weights)

    def run(*leaves: Tensor) -> Tensor:
        given = iter(leaves)
        x, shares, gate_up, down, *biases = (
            next(given) if needed else t for t, needed in zip(inputs, wanted, strict=True)
        )
        own = weights._replace(gate_up=gate_up, down=down, gate_up_bias=biases[0], down_bias=biases[1])
        return reference.experts(x, Routing(routing.ids, shares), own)

    leaves = list(compress(inputs, wanted))
    found = torch.func.vjp(run, *leaves)[1](grad)
    return [empty_gradient(t).copy_(g) for t, g in zip(leaves, found, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.options = inputs[7:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or the pre-activations would be given a gradient of zeros


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    found = iter(_gradients(grad, *ctx.saved_tensors, *ctx.options, list(ctx.needs_input_grad[:6])))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _refuse(ctx: Any, grads: list[Tensor]) -> None:
    raise RuntimeError("the experts' kernels have no second derivative: use backend='reference', uncompiled")


_forward.register_autograd(_backward, setup_context=_save)
_gradients.register_autograd(_refuse)
