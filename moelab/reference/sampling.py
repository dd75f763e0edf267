"""From logits to a token: the filters, then the inverse CDF. B rows, V tokens in the vocabulary."""

from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

ELEMENTS_AT_ONCE = 2**21  # bounds the float64 temporaries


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

    if isinstance(top_k, Tensor):
        weights = weights * ((z >= cut(z, torch.ones_like(weights), k)) | (k == 0))
    elif 0 < top_k < V:
        weights = weights * (z >= z.topk(top_k).values[:, -1:])
    if isinstance(top_p, Tensor) or top_p < 1:
        weights = weights * ((z >= cut(z, weights, p * weights.sum(-1, keepdim=True))) | (p == 1))
    weights = weights * (weights >= m)

    weights = torch.where(t == 0, torch.arange(V, device=z.device) == first, weights)
    usable = top.isfinite() & (t >= 0) & (t < inf) & (k >= 0) & (p > 0) & (p <= 1) & (m >= 0) & (m <= 1)
    return weights / torch.where(usable, weights.sum(-1, keepdim=True), nan)


def cut(logits: Tensor, weights: Tensor, target: Tensor) -> Tensor:
    """Each row's highest value at or above which the weights reach `target`, or -inf. [B,1].

    So a token is at or above the cut just when the weight strictly above it is under the target.
    Nothing is sorted: the answer is built bit by bit, in an integer that orders as the floats do.
    """
    integer = torch.int64 if logits.dtype == torch.float64 else torch.int32
    limits = torch.iinfo(integer)

    def value(key: Tensor) -> Tensor:
        return torch.where(key < 0, -key | limits.min, key).view(logits.dtype)

    def reaches(key: Tensor) -> Tensor:
        return (weights * (logits >= value(key))).sum(-1, keepdim=True) >= target

    key = logits.new_zeros(len(logits), 1, dtype=integer)
    key = torch.where(reaches(key), key, limits.min)
    for bit in reversed(range(limits.bits - 1)):
        key = torch.where(reaches(key + (1 << bit)), key + (1 << bit), key)
    return torch.where(key == limits.min, -inf, value(key))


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
    step = B if same else max(1, ELEMENTS_AT_ONCE // V)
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
    return torch.where((exact > 0) & (exact < inf) & ((rounded != 1) | (exact < 1)), rounded, exact).view(
        -1, 1
    )
