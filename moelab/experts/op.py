"""The experts for autograd and for `torch.compile`: one forward and one backward, registered twice.

The `torch.library` ops can be traced, but cost the host more than the autograd function of an eager call.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moelab._compat import needs_op
from moelab.reference.experts import experts as reference
from moelab.routing import Routing, chunks
from moelab.weights import ExpertWeights, differentiable, empty_gradient, needing_grad


def experts(
    x: Tensor,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    max_tokens: int | None = None,
) -> Tensor:
    """Run `method`: "reference", "grouped" or "dense". The arguments have been checked."""
    save = method == "grouped" and len(needing_grad(x, routing, weights)) > 0
    options = (weights.activation, weights.interleaved, method, batch_invariant, max_tokens, save)
    tensors: Any = *differentiable(x, routing, weights), routing.ids
    return _forward_op(*tensors, *options)[0] if needs_op(*tensors) else _Eager.apply(*tensors, *options)


def run_reference(x: Tensor, routing: Routing, weights: ExpertWeights, batch_invariant: bool) -> Tensor:
    if not batch_invariant:
        return reference(x, routing, weights)
    # BLAS picks its order of summation by the number of rows.
    return torch.cat([reference(row, Routing(*rest), weights) for row, *rest in chunks(1, x, *routing)])


def _forward(
    x: Tensor,
    topk_weights: Tensor,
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
    save: bool,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activations [T,K,2I], whose width is 0 unless `save`.

    Each chunk writes its pre-activations to its slice, sorted by expert. Skipped pairs leave rows unset.
    """
    weights = ExpertWeights(gate_up, down, activation, gate_up_bias, down_bias, interleaved)
    saved, ys = x.new_empty(*ids.shape, gate_up.shape[1] if save else 0), []
    for rows, *routing, own in chunks(max_tokens, x, ids, topk_weights, saved if save else None):
        if method == "reference":
            ys.append(run_reference(rows, Routing(*routing), weights, batch_invariant))
        else:
            from moelab.kernels.experts.forward import forward

            ys.append(
                forward(rows, Routing(*routing), weights, method == "dense", batch_invariant, None, own)
            )
    return ys[0] if len(ys) == 1 else torch.cat(ys), saved


def gradients(
    grad: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    saved: Tensor,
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
        return _by_reference(grad, x, Routing(ids, topk_weights), weights, wanted)
    from moelab.kernels.experts.backward import backward

    totals: list[Tensor] = []
    for own_grad, rows, *routing, own in chunks(max_tokens, grad, x, ids, topk_weights, saved):
        own = own.flatten(0, 1) if own.shape[2] else None
        found = backward(own_grad, rows, Routing(*routing), weights, own, batch_invariant, wanted)
        for i, total in enumerate(totals):  # the first two have a row for each token; the others add up
            found[i] = torch.cat([total, found[i]]) if i < sum(wanted[:2]) else total.add_(found[i])
        totals = found
    return totals


def _by_reference(
    grad: Tensor, x: Tensor, routing: Routing, weights: ExpertWeights, wanted: list[bool]
) -> list[Tensor]:
    """Run the reference again and differentiate it. Only compiled calls and quantised experts come here."""
    inputs = differentiable(x, routing, weights)

    def run(*leaves: Tensor) -> Tensor:
        given = iter(leaves)
        x, topk_weights, gate_up, down, *biases = (
            next(given) if needed else t for t, needed in zip(inputs, wanted, strict=True)
        )
        own = weights._replace(gate_up=gate_up, down=down, gate_up_bias=biases[0], down_bias=biases[1])
        return reference(x, Routing(routing.ids, topk_weights), own)

    leaves = list(compress(inputs, wanted))
    found = torch.func.vjp(run, *leaves)[1](grad)
    return [empty_gradient(t).copy_(g) for t, g in zip(leaves, found, strict=True)]


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    tensors = grad, *ctx.saved_tensors
    run: Any = _gradients_op if needs_op(*tensors) or torch.is_grad_enabled() else gradients
    found = iter(run(*tensors, *ctx.options, list(ctx.needs_input_grad[:6])))
    return tuple([next(found) if needed else None for needed in ctx.needs_input_grad])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.options = inputs[7:-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or the pre-activations would be given a gradient of zeros


def _refuse(ctx: Any, grads: list[Tensor]) -> None:
    raise RuntimeError("the experts' kernels have no second derivative: use backend='reference', uncompiled")


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _setup_context(ctx, inputs, output := _forward(*inputs))
        return output[0]

    backward = staticmethod(_backward)


_forward_op = torch.library.custom_op("moelab::experts", _forward, mutates_args=())
_forward_op.register_autograd(_backward, setup_context=_setup_context)
_gradients_op = torch.library.custom_op("moelab::experts_backward", gradients, mutates_args=())
_gradients_op.register_autograd(_refuse)


@_forward_op.register_fake
def _(x: Tensor, topk_weights: Tensor, gate_up: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(*topk_weights.shape, gate_up.shape[1] if rest[-1] else 0)


@_gradients_op.register_fake
def _(grad: Tensor, *rest: Any) -> list[Tensor]:
    return [empty_gradient(t) for t in compress(rest, rest[-1])]
