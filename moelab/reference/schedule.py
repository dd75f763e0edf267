"""The order in which the grouped GEMMs visit the (token, expert) pairs."""

import torch
from torch import Tensor


def sort_by_expert(ids: Tensor, num_experts: int, height: int) -> tuple[Tensor, Tensor]:
    """ids [T,K] -> (order, tiles).

    `order` holds the pairs t * K + k that have an expert, stably sorted by it. Each row of `tiles` is
    (expert, start, stop): a run of at most `height` entries of `order` that all belong to that expert.
    """
    flat = ids.flatten().long()
    (pairs,) = ((flat >= 0) & (flat < num_experts)).nonzero(as_tuple=True)
    order = pairs[flat[pairs].argsort(stable=True)]
    tiles, first = [], 0
    for expert, count in enumerate(flat[pairs].bincount(minlength=num_experts).tolist()):
        last = first + count
        tiles += [(expert, start, min(start + height, last)) for start in range(first, last, height)]
        first = last
    return order, torch.tensor(tiles, dtype=torch.int64, device=ids.device).reshape(-1, 3)
