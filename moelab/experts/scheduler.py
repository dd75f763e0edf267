"""The one forward path: given a routing, drive a backend chunk by chunk."""

import torch
from torch import Tensor

from moelab.checks import check_tensor
from moelab.experts.backends import Backend
from moelab.routing import Routing
from moelab.weights import ExpertWeights


def forward(
    x: Tensor, routing: Routing, weights: ExpertWeights, backend: Backend, max_tokens: int | None
) -> Tensor:
    """[T,H] -> [T,H], in the fewest near-equal chunks of at most `max_tokens`, the larger ones first."""
    if max_tokens is None or len(x) <= max_tokens:
        return _run_chunk(x, routing, weights, backend)
    count = -(-len(x) // max_tokens)
    chunks = zip(*(t.tensor_split(count) for t in (x, routing.ids, routing.weights)), strict=True)
    return torch.cat(
        [_run_chunk(rows, Routing(ids, shares), weights, backend) for rows, ids, shares in chunks]
    )


def _run_chunk(x: Tensor, routing: Routing, weights: ExpertWeights, backend: Backend) -> Tensor:
    values, scales = backend.quantize_input(x, weights)
    y = backend.run_moe(values, scales, routing, weights)
    check_tensor("the result of the backend's run_moe", y, tuple(x.shape), device=x.device)
    return y.to(x.dtype)
