"""What a router decides."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """Each token's experts and how much each one counts.

    `ids` is [T,K] integer, best first. An id outside [0,E) means "no expert", whatever its weight.
    Ids may repeat in a row; their weights then add. `weights` is [T,K], fp32 (fp64 from fp64 logits).
    """

    ids: Tensor
    weights: Tensor


def expert_capacity(pairs: Tensor, num_experts: int, factor: float) -> Tensor:
    """ceil(factor * pairs / E), and at most `pairs`. In integers, because in floats ceil(1.1 * 50) is 56."""
    millionths = int(min(float(factor), num_experts) * 1e6 + 1e-3)
    # Whole millions of pairs are scaled apart from the rest, so that no product overflows.
    scaled = pairs // 10**6 * millionths + (pairs % 10**6 * millionths + 10**6 - 1) // 10**6
    return (scaled + num_experts - 1) // num_experts


def chunks(cap: int | None, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Each tensor's part of the fewest near-equal chunks of at most `cap` tokens, the larger ones first."""
    if cap is None or len(tensors[0]) <= cap:
        return [tensors]
    return list(zip(*(t.tensor_split(-(-len(t) // cap)) for t in tensors), strict=True))


def in_chunks(
    run: Callable[..., Tensor], x: Tensor, routing: Routing, cap: int | None, *more: Tensor
) -> Tensor:
    """`run(x, routing, *more)` on each of the `chunks`, joined."""
    ys = [
        run(rows, Routing(ids, shares), *rest) for rows, ids, shares, *rest in chunks(cap, x, *routing, *more)
    ]
    return ys[0] if len(ys) == 1 else torch.cat(ys)
