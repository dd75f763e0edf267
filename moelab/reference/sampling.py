"""From logits to a token: the filters, then the inverse CDF. B rows, V tokens in the vocabulary."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

CPU_LOGITS, GPU_LOGITS = 2**18, 2**24  # at a time, which bounds the float64 temporaries


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
) -> Tensor:
    """[B,V] float64 probabilities. A row is NaN if its logits or its parameters are unusable."""
    V = logits.shape[1]
    z = logits.to(torch.promote_types(logits.dtype, torch.float32))
    t, k, p, m = (_column(value, z) for value in (temperature, top_k, top_p, min_p))
    top, first = z.max(-1, keepdim=True)
    weights = ((z.double() - top) / t).exp()  # 1 at the top

    if not isinstance(top_k, Tensor) and 0 < top_k < V:
        weights = weights * (z >= z.topk(top_k).values[:, -1:])
    elif isinstance(top_k, Tensor) and _maybe(k > 0):
        weights = weights * (under(z, torch.ones_like(weights), k) | (k == 0))
    if _maybe(p < 1) if isinstance(top_p, Tensor) else top_p < 1:
        weights = weights * (under(z, weights, p * weights.sum(-1, keepdim=True)) | (p == 1))
    weights = weights * (weights >= m)

    weights = torch.where(t == 0, torch.arange(V, device=z.device) == first, weights)
    usable = (top > torch.finfo(logits.dtype).min) & (top < inf)  # the lowest number is a mask, as -inf is
    usable &= (t >= 0) & (t < inf) & (k >= 0) & (p > 0) & (p <= 1) & (m >= 0) & (m <= 1)
    return weights / torch.where(usable, weights.sum(-1, keepdim=True), nan)


def under(logits: Tensor, weights: Tensor, limit: Tensor) -> Tensor:
    """[B,V]: whether the weight of the tokens strictly above each token is under the row's limit.

    Nothing is sorted. The logits are read as integers, a digit at a time from the highest. A histogram of
    that digit settles every token but those in the one bin where the limit falls.
    """
    (B, V), size = logits.shape, 8 * logits.element_size()
    bits = (logits + 0.0).view(torch.int32 if size == 32 else torch.int64)  # adding 0 turns -0 into 0
    keys = torch.where(bits < 0, ~bits, bits | -(2 ** (size - 1))).long()  # unsigned, in the floats' order
    width = min(V.bit_length(), 11)
    kept, open_ = torch.zeros_like(keys, dtype=torch.bool), torch.ones_like(keys, dtype=torch.bool)
    for shift in reversed(range(0, size, width)):
        bins = 2 ** min(width, size - shift)
        digit = (keys >> shift) & (bins - 1)
        histogram = weights.new_zeros(B, bins + 1).scatter_add_(1, digit, torch.where(open_, weights, 0))
        above = histogram[:, 1:].flip(1).cumsum(1).flip(1)
        edge = (above[:, :-1] >= limit).sum(1, keepdim=True)  # the lowest bin with less than the limit above
        kept, open_ = kept | (open_ & (digit > edge)), open_ & (digit == edge)
        limit = limit - above.gather(1, edge)
    return kept | open_


def inverse_cdf(probs: Tensor, bits: Tensor) -> Tensor:
    """The token whose share of [0, 1) holds the uniform `bits / 2**53`.

    Args:
        probs: [B,V], or [1,V] for every draw. A row with a NaN gives -1.
        bits: [B] int64 in [0, 2**53). A negative entry gives -1.
    """
    probs = probs.double()
    total = probs.sum(-1, keepdim=True)
    # In integers the running sum is exact, so a token's share does not depend on what comes before it.
    ends = (probs * (2.0**61 / total)).nan_to_num(0).long().cumsum(-1)
    uniform = bits.reshape(len(probs), -1).double() / 2**53
    point = torch.minimum((uniform * ends[:, -1:]).long(), ends[:, -1:] - 1)
    ids = torch.searchsorted(ends, point, right=True)
    return torch.where((total > 0) & (uniform >= 0), ids, -1).flatten()


def sample(logits: Tensor, bits: Tensor, **filters: Any) -> tuple[Tensor, Tensor]:
    """The tokens that `bits` choose, and their log-probabilities: -1 and NaN for an unusable row."""
    ids, chances = bits.new_empty(len(bits)), bits.new_empty(len(bits), dtype=torch.float64)
    for rows, probs in in_parts(logits, filters):
        ids[rows] = inverse_cdf(probs, bits[rows])
        chances[rows] = probs.gather(1, ids[rows].clamp(min=0).view(len(probs), -1)).flatten()
    return ids, torch.where(ids >= 0, chances.log(), nan)


def in_parts(logits: Tensor, filters: dict[str, Any]) -> Iterator[tuple[slice, Tensor]]:
    """`sampling_probs`, a few rows at a time. A batch that is one row expanded is worked out once."""
    B, V = logits.shape
    per_row = {name: value.expand(B) for name, value in filters.items() if isinstance(value, Tensor)}
    same = B > 0 and all(tensor.stride(0) == 0 for tensor in (logits, *per_row.values()))
    step = B if same else max(1, (CPU_LOGITS if logits.is_cpu else GPU_LOGITS) // V)
    for start in range(0, B, step):
        part = slice(start, start + step)
        rows = slice(1) if same else part
        yield part, sampling_probs(logits[rows], **filters | {name: v[rows] for name, v in per_row.items()})


def _column(value: float | Tensor, z: Tensor) -> Tensor:
    """A parameter as a float64 column, rounded to z's precision so that 0.9 equals tensor(0.9).

    What is positive stays positive, and what is out of range stays so.
    """
    exact = value.double() if isinstance(value, Tensor) else z.new_full((), value, dtype=torch.float64)
    limits = torch.finfo(z.dtype)
    rounded = exact.clamp(limits.tiny, limits.max).to(z.dtype).double()
    may_round = (exact > 0) & (exact < inf) & ((rounded != 1) | (exact < 1))
    return torch.where(may_round, rounded, exact).view(-1, 1)


def _maybe(on: Tensor) -> bool:
    """Whether a filter may be on in some row. Asking a GPU would make the host wait."""
    return not on.is_cpu or bool(on.any())
