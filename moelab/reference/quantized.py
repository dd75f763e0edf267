"""Quantised experts in plain torch: each product is that of the stored numbers, with nothing else rounded."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.quantized import Quantized
from moelab.quantized.rounding import decode_tokens, encode_tokens
from moelab.reference.experts import activate
from moelab.routing import Routing
from moelab.weights import ExpertWeights, input_format


def experts(x: Tensor, scales: Tensor | None, routing: Routing, weights: ExpertWeights) -> Tensor:
    """[T,H] in `weights.dtype`, from the values and scales that `encode_tokens` gave for `gate_up`.

    The activations are quantised if `down` wants them so, and otherwise rounded to that dtype.
    """
    assert weights.dtype is not None
    wide = torch.promote_types(weights.dtype, torch.float32)

    def project(rows: Tensor, matrices: Tensor | Quantized, bias: Tensor | None, e: int) -> Tensor:
        own = matrices[e]
        y = F.linear(rows, own.dequantize(wide) if isinstance(own, Quantized) else own.to(wide))
        return y if bias is None else y + bias[e]

    x, ids = decode_tokens(x, scales, weights.gate_up, wide), routing.ids.long()
    out = torch.zeros_like(x, memory_format=torch.contiguous_format)
    with torch.autocast(x.device.type, enabled=False):
        for e in ids[(ids >= 0) & (ids < len(weights.down))].unique().tolist():
            (tokens,) = (ids == e).any(dim=1).nonzero(as_tuple=True)
            h = project(x[tokens], weights.gate_up, weights.gate_up_bias, e)
            h = activate(h, weights.activation, weights.interleaved)
            h = h if input_format(weights.down) else h.to(weights.dtype)
            h = decode_tokens(*encode_tokens(h, weights.down), weights.down, wide)
            chosen = torch.where(ids[tokens] == e, routing.weights[tokens].to(wide), 0)
            weight = chosen.sum(dim=1, keepdim=True)
            out.index_add_(0, tokens, weight * project(h, weights.down, weights.down_bias, e))
    return out.to(weights.dtype)
