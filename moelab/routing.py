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


def in_chunks(
    run: Callable[[Tensor, Routing], Tensor], x: Tensor, routing: Routing, cap: int | None
) -> Tensor:
    """`run` on the fewest near-equal chunks of at most `cap` tokens, the larger ones first."""
    if cap is None or len(x) <= cap:
        return run(x, routing)
    count = -(-len(x) // cap)
    chunks = zip(*(t.tensor_split(count) for t in (x, routing.ids, routing.weights)), strict=True)
    return torch.cat([run(rows, Routing(ids, shares)) for rows, ids, shares in chunks])
