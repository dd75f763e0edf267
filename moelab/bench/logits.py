"""What samplers are timed on: seeded rows of logits, the filters, and which tokens those allow."""

from typing import NamedTuple

import torch
from torch import Tensor

TEMPERATURE = 0.8
ROWS = ("zipf", "flat", "peaked", "clustered", "zipf-bf16")


class Filter(NamedTuple):
    top_k: int = 0
    top_p: float = 1.0


FILTERS = {
    "none": Filter(),
    "k50": Filter(top_k=50),
    "p0.9": Filter(top_p=0.9),
    "k50-p0.9": Filter(50, 0.9),
    "k1000": Filter(top_k=1000),
}


def make_logits(rows: str, batch: int, vocab: int, device: torch.device) -> Tensor:
    """[B,V], of one of the kinds in `ROWS`."""
    generator = torch.Generator(device).manual_seed(batch)
    noise = torch.randn(batch, vocab, device=device, generator=generator)
    if rows == "flat":
        return 0.1 * noise
    if rows == "clustered":
        place = torch.arange(1, vocab + 1, device=device).log()
        keys = place + 1.5 * torch.randn(batch, vocab, device=device, generator=generator)
        ranks = keys.argsort(dim=1).argsort(dim=1) + 1
    else:
        ranks = torch.rand(batch, vocab, device=device, generator=generator).argsort(dim=1) + 1
    logits = -1.1 * ranks.log() + 0.3 * noise
    if rows == "peaked":
        logits += 5.0 * (ranks == 1)
    return logits.bfloat16() if rows == "zipf-bf16" else logits


def lowest_allowed(logits: Tensor, top_k: int, top_p: float) -> Tensor:
    """[B] float64: the least logit that a row's token may have, allowing for rounding in the logits' dtype.

    A peer that divides bf16 logits by the temperature can tie a kept token with the next one down.
    """
    eps = max(torch.finfo(logits.dtype).eps, 1e-5)
    ranked = logits.sort(dim=1, descending=True).values.double()

    def just_below(value: Tensor) -> Tensor:
        return value - eps * (1 + value.abs())

    lowest = just_below(ranked[:, top_k - 1]) if 0 < top_k < ranked.shape[1] else ranked[:, -1]
    if top_p < 1:
        probs = (ranked / TEMPERATURE).masked_fill(ranked < lowest[:, None], -torch.inf).softmax(dim=1)
        kept = (probs.cumsum(dim=1) - probs < top_p + max(2 * eps, 1e-3)).sum(dim=1, keepdim=True)
        lowest = lowest.maximum(just_below(ranked.gather(1, kept - 1)[:, 0]))
    return lowest


def count_forbidden(ids: Tensor, logits: Tensor, lowest: Tensor) -> int:
    """How many of `ids` [B] are no token at all, or one below its row's `lowest`."""
    inside = ids.long().clamp(0, logits.shape[1] - 1)
    return int(((inside != ids) | (logits.gather(1, inside[:, None])[:, 0].double() < lowest)).sum())
