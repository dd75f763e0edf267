"""Routing in plain torch: [T,E] logits in, each token's K experts and their weights out."""

from math import inf

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.routing import Routing


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> Routing:
    """Choose by score + bias within the best groups; weigh by the score alone. See `moelab.route`."""
    z = _widen(logits.detach())
    ids = _rank(z)  # every score rises with the logit, and the logit does not saturate
    if selection_bias is not None or groups > 1:
        value = _scores(_tame(z), score).masked_fill(z.isnan(), torch.nan)
        if selection_bias is not None:
            value = value + selection_bias.to(z.dtype)
            ids = _rerank(ids, value)
        if groups > 1:
            kept = _in_best_groups(value, z, groups, top_groups or groups)
            ids = _rerank(ids, kept.float())
    ids = ids[:, :top_k].contiguous()
    weights = weigh(logits, ids, score, normalize, scale)
    return Routing(ids, weights if selection_bias is None else _spread_nan(selection_bias, weights))


def selection_scores(
    logits: Tensor, score: str, selection_bias: Tensor | None, groups: int, top_groups: int | None
) -> Tensor:
    """[T,E]: what `route` takes the top-k of. It is -inf outside the best groups."""
    z = _widen(logits)
    value = _scores(_tame(z), score) + (0 if selection_bias is None else selection_bias.to(z.dtype))
    return value.where(_in_best_groups(value, z, groups, top_groups or groups), -inf) if groups > 1 else value


def weigh(logits: Tensor, ids: Tensor, score: str, normalize: bool, scale: float) -> Tensor:
    """The weights of the chosen experts. Dividing scores by their sum is a softmax of their logarithms."""
    z = _tame(_widen(logits))
    weights = _softmax(_log_scores(_pick(z, ids), score)) if normalize else _pick(_scores(z, score), ids)
    return _spread_nan(logits, scale * weights)


def probabilities(logits: Tensor, score: str) -> Tensor:
    """[T,E]: every expert's score divided by their sum."""
    return _spread_nan(logits, _softmax(_log_scores(_tame(_widen(logits)), score)))


def sparse_mixer(logits: Tensor, top_k: int, *, epsilon: float = 0.01) -> Routing:
    """Phi-3.5-MoE at inference: K times, pick the best expert left, and softmax over it and its near ties."""
    ids = _rank(_widen(logits.detach()))[:, :top_k].contiguous()
    z = _tame(_widen(logits))
    weights = []
    for chosen in ids.split(1, dim=1):
        best = _pick(z, chosen)
        far = (best - z) / torch.maximum(z.abs(), best) > 2 * epsilon
        weights.append(_pick(_softmax(z.masked_fill(far, -inf)), chosen))
        z = z.masked_fill(chosen == torch.arange(z.shape[1], device=z.device), -inf)
    return Routing(ids, _spread_nan(logits, torch.cat(weights, dim=1)))


def round_robin(logits: Tensor, top_k: int) -> Routing:
    """Deal the experts out in turn with weight 1, whatever the logits say: a perfectly even load."""
    tokens, experts = logits.shape
    ids = torch.arange(tokens * top_k, device=logits.device).view(tokens, top_k) % experts
    return Routing(ids, torch.ones_like(ids, dtype=torch.promote_types(logits.dtype, torch.float32)))


def _spread_nan(logits: Tensor, weights: Tensor) -> Tensor:
    """A token with a NaN logit gets only NaN weights, so that a diverged router shows in the output."""
    return weights.masked_fill(logits.isnan().any(dim=-1, keepdim=True), torch.nan)


def _pick(values: Tensor, ids: Tensor) -> Tensor:
    """values[t, ids[t, k]]. A gather's gradient is a scatter, which Inductor on a CPU can read too early."""
    if not torch.compiler.is_compiling():
        return values.gather(1, ids)
    chosen = ids[..., None] == torch.arange(values.shape[1], device=ids.device)
    return values[:, None].where(chosen, 0).sum(dim=2)


def _scores(z: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return _softmax(z)
    return z.sigmoid() if score == "sigmoid" else _log_scores(z, score).exp()


def _log_scores(z: Tensor, score: str) -> Tensor:
    """log(score), up to a constant per token. It stays finite where the score underflows to 0."""
    if score == "softmax":
        return z
    if score == "sigmoid":
        return F.logsigmoid(z)
    softplus = F.softplus(z.clamp(min=-40), threshold=40)  # below -40 it is exp(z), even in float64
    return torch.where(z < -40, z, softplus.log()) / 2


def _softmax(z: Tensor) -> Tensor:
    """Softmax, but a row that is all -inf gives zeros."""
    empty = z.isneginf().all(dim=1, keepdim=True)
    return z.masked_fill(empty, 0).softmax(dim=1).masked_fill(empty, 0)


def _in_best_groups(value: Tensor, z: Tensor, groups: int, top_groups: int) -> Tensor:
    """[T,E] bool. A group is worth the sum of its two best values; its largest logit settles a tie."""
    worth = _tame(value).unflatten(1, (groups, -1)).topk(2).values.sum(dim=2)
    largest = _tame(z).unflatten(1, (groups, -1)).amax(dim=2)
    best = _rerank(_rank(largest), worth)[:, :top_groups]
    kept = torch.zeros_like(worth, dtype=torch.bool).scatter(1, best, True)
    return kept.repeat_interleave(z.shape[1] // groups, dim=1)


def _rank(value: Tensor) -> Tensor:
    """Each row's columns from best to worst. Ties keep their order, and NaN comes after -inf."""
    # torch sorts NaN last when ascending. On CUDA it reads sign bits, so those of NaN and 0 are cleared.
    return (0 - value).masked_fill(value.isnan(), torch.nan).argsort(dim=1, stable=True)


def _rerank(ids: Tensor, value: Tensor) -> Tensor:
    """Rank by `value`, with the order in `ids` settling ties."""
    return ids.gather(1, _rank(value.gather(1, ids)))


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _tame(z: Tensor) -> Tensor:
    """In arithmetic, NaN counts as -inf, and +inf as the largest finite number."""
    return z.nan_to_num(nan=-inf, neginf=-inf)
