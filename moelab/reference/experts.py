"""The experts in plain torch: y = sum over k of weight[k] * down[e_k] @ act(gate_up[e_k] @ x)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.routing import Routing
from moelab.weights import CLAMP_ALPHA, CLAMP_LIMIT, ExpertWeights


def activate(h: Tensor, activation: str, interleaved: bool = False) -> Tensor:
    """[..., 2I] -> [..., I]; "relu2" has no gate and keeps the width."""
    if activation == "relu2":
        return F.relu(h).square()
    gate, up = (h[..., 0::2], h[..., 1::2]) if interleaved else h.chunk(2, dim=-1)
    if activation == "swiglu":
        return F.silu(gate) * up
    if activation == "swiglu_clamped":
        gate, up = gate.clamp(max=CLAMP_LIMIT), up.clamp(-CLAMP_LIMIT, CLAMP_LIMIT)
        return gate * torch.sigmoid(CLAMP_ALPHA * gate) * (up + 1)
    return F.gelu(gate, approximate="tanh" if activation == "geglu_tanh" else "none") * up


def experts(x: Tensor, routing: Routing, weights: ExpertWeights) -> Tensor:
    """[T,H] -> [T,H], one expert at a time.

    Products round to x's dtype; the activation and the sum over experts are in fp32 or wider.
    """
    wide = torch.promote_types(x.dtype, torch.float32)
    out = torch.zeros(x.shape, dtype=wide, device=x.device)
    ids = routing.ids.long()
    none = [None] * len(weights.down)
    up_bias = none if weights.gate_up_bias is None else weights.gate_up_bias
    down_bias = none if weights.down_bias is None else weights.down_bias
    for e, (gate_up, down) in enumerate(zip(weights.gate_up, weights.down, strict=True)):
        chosen = ids == e
        (tokens,) = chosen.any(dim=1).nonzero(as_tuple=True)
        if len(tokens) == 0 and e > 0:  # expert 0 always runs, so that an empty batch has gradients too
            continue
        h = F.linear(x[tokens], gate_up, up_bias[e])
        h = activate(h.to(wide), weights.activation, weights.interleaved).to(x.dtype)
        y = F.linear(h, down, down_bias[e])
        weight = torch.where(chosen[tokens], routing.weights[tokens].to(wide), 0).sum(dim=1, keepdim=True)
        out.index_add_(0, tokens, weight * y)  # no token repeats here, so the order of the sum is fixed
    return out.to(x.dtype)
