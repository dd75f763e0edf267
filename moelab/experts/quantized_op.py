"""Quantised experts, and the quantising of their tokens, as untracked `torch.library` ops."""

from typing import Any

import torch
from torch import Tensor

from moelab._compat import needs_op
from moelab.quantized import Quantized
from moelab.quantized.formats import FORMATS, encode
from moelab.quantized.matrices import assemble
from moelab.reference import quantized as reference
from moelab.routing import Routing, chunks
from moelab.weights import ExpertWeights, input_format


@torch.no_grad()
def quantize_tokens(x: Tensor, matrices: Tensor | Quantized, kernel: bool) -> tuple[Tensor, Tensor | None]:
    """The values and scales that `matrices` multiply. The kernel gives the bits of the torch codec."""
    if (format := input_format(matrices)) is None:
        return x, None
    assert isinstance(matrices, Quantized)
    if needs_op(x):
        values, scales = _encode_op(x, matrices.input_scale, format, kernel)
        return values, scales if FORMATS[format].block else None
    return _encode(x, matrices.input_scale, format, kernel)


@torch.no_grad()
def experts(
    x: Tensor,
    scales: Tensor | None,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    out: Tensor | None,
) -> Tensor:
    """Run `method`, "reference", "grouped" or "dense", on what `quantize_tokens` gave."""
    if not needs_op(x, scales, *routing):
        return _compute(x, scales, routing, weights, method, batch_invariant, out)
    y = _experts_op(
        x, scales, *routing, *_flatten(weights.gate_up), *_flatten(weights.down), weights.gate_up_bias,
        weights.down_bias, weights.activation, weights.interleaved, method, batch_invariant, weights.dtype,
    )  # fmt: skip
    return y if out is None else out.copy_(y)


def _encode(
    x: Tensor, global_scale: Tensor | None, format: str, kernel: bool
) -> tuple[Tensor, Tensor | None]:
    if not kernel:
        return encode(x.contiguous(), FORMATS[format], global_scale)
    from moelab.kernels.quantized.tokens import encode_rows

    return encode_rows(x, format, global_scale)


def _compute(
    x: Tensor,
    scales: Tensor | None,
    routing: Routing,
    weights: ExpertWeights,
    method: str,
    batch_invariant: bool,
    out: Tensor | None,
) -> Tensor:
    if method != "reference":
        from moelab.kernels.quantized.forward import forward

        return forward(x, scales, routing, weights, method == "dense", batch_invariant, out)
    parts = chunks(1 if batch_invariant else None, x, scales, *routing)  # as in `op.run_reference`
    ys = [reference.experts(rows, own, Routing(*rest), weights) for rows, own, *rest in parts]
    return torch.cat(ys, out=out)


def _flatten(w: Tensor | Quantized) -> tuple[list[Tensor | None], str, bool]:
    if isinstance(w, Quantized):
        return w.tensors, w.format, w.fp4_activations
    return [w], "", False


def _unflatten(tensors: list[Any], format: str, fp4_activations: bool) -> Tensor | Quantized:
    return assemble(format, fp4_activations, *tensors) if format else tensors[0]


@torch.library.custom_op("moelab::quantize_tokens", mutates_args=())
def _encode_op(x: Tensor, global_scale: Tensor | None, format: str, kernel: bool) -> tuple[Tensor, Tensor]:
    values, scales = _encode(x, global_scale, format, kernel)
    return values, x.new_empty(0) if scales is None else scales


@_encode_op.register_fake
def _(x: Tensor, global_scale: Tensor | None, format: str, kernel: bool) -> tuple[Tensor, Tensor]:
    form, (tokens, width) = FORMATS[format], x.shape
    values = x.new_empty(tokens, width * form.bits // 8, dtype=form.dtype)
    if not form.block:
        return values, x.new_empty(0)
    return values, x.new_empty(tokens, (width + form.block - 1) // form.block, dtype=form.scale_dtype)


@torch.library.custom_op("moelab::quantized_experts", mutates_args=())
def _experts_op(
    x: Tensor,
    scales: Tensor | None,
    ids: Tensor,
    topk_weights: Tensor,
    gate_up: list[Tensor | None],
    gate_up_format: str,
    gate_up_fp4: bool,
    down: list[Tensor | None],
    down_format: str,
    down_fp4: bool,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    interleaved: bool,
    method: str,
    batch_invariant: bool,
    dtype: torch.dtype,
) -> Tensor:
    first, second = _unflatten(gate_up, gate_up_format, gate_up_fp4), _unflatten(down, down_format, down_fp4)
    weights = ExpertWeights(first, second, activation, gate_up_bias, down_bias, interleaved, dtype)
    return _compute(x, scales, Routing(ids, topk_weights), weights, method, batch_invariant, None)


@_experts_op.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], rest[6][0].shape[1], dtype=rest[-1])  # `down` has H rows
