"""The backward pass of quantised experts: that of their dequantised matrices, a few experts at a time.

It ignores the rounding of activations, so it needs only the forward's inputs, and serves every backend.
"""

from itertools import compress
from typing import Any

import torch
from torch import Tensor

from moelab.experts import op
from moelab.quantized import Quantized
from moelab.quantized.matrices import assemble
from moelab.routing import Routing
from moelab.weights import ExpertWeights

UNPACKED_BYTES = 1 << 29  # the most at a time, unless one expert takes more


def track(
    y: Tensor, x: Tensor, routing: Routing, weights: ExpertWeights, method: str, batch_invariant: bool
) -> Tensor:
    """`y`, the experts' untracked result for `x`, with the backward pass of `method`."""
    (gate_up, *up_scales), up_format = _flatten(weights.gate_up)
    (down, *down_scales), down_format = _flatten(weights.down)
    return _track_op(
        y, x, routing.weights, gate_up, down, weights.gate_up_bias, weights.down_bias, routing.ids,
        *up_scales, *down_scales, up_format, down_format, weights.activation, weights.interleaved, method,
        batch_invariant,
    )  # fmt: skip


def _flatten(w: Tensor | Quantized) -> tuple[list[Any], str]:
    return (w.tensors[:3], w.format) if isinstance(w, Quantized) else ([w, None, None], "")


def _unflatten(format: str, values: Tensor, *scales: Tensor | None) -> Tensor | Quantized:
    return assemble(format, False, values, *scales, None) if format else values


def _gradients(
    grad: Tensor,
    x: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    ids: Tensor,
    gate_up_scales: Tensor | None,
    gate_up_global_scale: Tensor | None,
    down_scales: Tensor | None,
    down_global_scale: Tensor | None,
    gate_up_format: str,
    down_format: str,
    activation: str,
    interleaved: bool,
    method: str,
    batch_invariant: bool,
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients of those of the six tensors after `grad` that are `wanted`."""
    inputs: Any = list(compress((x, topk_weights, gate_up, down, gate_up_bias, down_bias), wanted))
    first = _unflatten(gate_up_format, gate_up, gate_up_scales, gate_up_global_scale)
    second = _unflatten(down_format, down, down_scales, down_global_scale)
    totals = [t.new_zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32)) for t in inputs]
    step = max(UNPACKED_BYTES // ((first.shape[1:].numel() + second.shape[1:].numel()) * x.itemsize), 1)
    unsaved = x.new_empty(*ids.shape, 0)  # so the pre-activations are computed again
    for start in range(0, len(down), step):
        own, local = slice(start, start + step), ids.long() - start
        parts: Any = (None if t is None else t[own] for t in (first, second, gate_up_bias, down_bias))
        parts = (t.dequantize(x.dtype) if isinstance(t, Quantized) else t for t in parts)
        rest: Any = local, unsaved, activation, interleaved, method, batch_invariant, None, wanted
        found = op.gradients(grad, x, topk_weights, *parts, *rest)  # which skips all other experts' pairs
        for i, (total, part) in enumerate(zip(totals, found, strict=True)):
            (total if i < sum(wanted[:2]) else total[own]).add_(part)  # the first two have a row a token
    return [total.to(t.dtype) for total, t in zip(totals, inputs, strict=True)]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:12])
    ctx.options = inputs[12:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_gradients_op(grad, *ctx.saved_tensors, *ctx.options, list(ctx.needs_input_grad[1:7])))
    return tuple([next(found) if needed else None for needed in ctx.needs_input_grad])


def _refuse(ctx: Any, grads: list[Tensor]) -> None:
    raise RuntimeError("quantised experts have no second derivative: use dequantize()'s result")


def _copy(y: Tensor, *rest: Any) -> Tensor:
    return y.clone()


_track_op = torch.library.custom_op(
    "moelab::track_quantized_experts",
    _copy,
    mutates_args=(),
    schema="(Tensor y, Tensor x, Tensor topk_weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor ids, Tensor? gate_up_scales, Tensor? gate_up_global_scale, "
    "Tensor? down_scales, Tensor? down_global_scale, str gate_up_format, str down_format, str activation, "
    "bool interleaved, str method, bool batch_invariant) -> Tensor",
)
_track_op.register_fake(_copy)
_track_op.register_autograd(_backward, setup_context=_setup_context)
_gradients_op = torch.library.custom_op("moelab::quantized_experts_backward", _gradients, mutates_args=())
_gradients_op.register_autograd(_refuse)


@_gradients_op.register_fake
def _(grad: Tensor, *rest: Any) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in compress(rest, rest[-1])]
