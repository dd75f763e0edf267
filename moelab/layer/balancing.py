"""Keeping the experts evenly loaded in training: two losses, a bias update and a capacity.

Each function takes one layer, keeps no state and never waits for the device. Logits are [T,E] or
[..., E], and a routing [T,K] or [..., K]. `mask` is bool or integer, [T] or [...], and 0 at padding, as
transformers' `attention_mask` is. Pairs are counted in integers, so every run gives the same bits.
"""

from collections.abc import Sequence
from math import inf, prod

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import INTEGERS, check_choice, check_int, check_number, check_tensor
from moelab.layer.route import SCORES
from moelab.reference.routers import probabilities
from moelab.routing import Routing, expert_capacity

__all__ = ["drop_over_capacity", "switch_loss", "update_bias", "z_loss"]

PRIORITIES = ("position", "choice", "weight")


def switch_loss(
    logits: Tensor,
    routing: Routing,
    *,
    mask: Tensor | None = None,
    score: str = "softmax",
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """E * sum over experts of (share of the pairs * mean probability): 1.0 when even, for any K.

    Args:
        logits: one layer's. The gradient flows through these alone.
        routing: what the router chose, before any dropping. Pairs with no expert are left out.
        mask: 0 at padding.
        score: the router's. A token's scores are divided by their sum to give its probabilities.
        group: balance the joint batch of this process group's ranks, all of which must call. The mean
            of their results is that batch's loss. None balances this rank's batch alone.

    Returns:
        A scalar in fp32 (fp64 for fp64 logits), which is 0 if no token is real.
    """
    leading = _check_logits(logits)
    _check_routing(routing, logits.device, leading)
    check_choice("score", score, SCORES)
    _check_group(group)
    experts = logits.shape[-1]
    real = _real(mask, leading if len(leading) > 1 else routing.ids.shape[:-1], logits.device)
    counts = torch.cat([_count(routing, real, experts), real.sum()[None]])
    ranks = 1
    if group is not None:
        dist.all_reduce(counts, group=group)
        ranks = group.size()
    load, tokens = counts[:-1], counts[-1]
    mass = probabilities(_rows(logits).where(real, -inf), score).sum(dim=0)
    share = load.to(mass.dtype) / load.sum().clamp(min=1)
    return experts * ranks * (share * mass).sum() / tokens.clamp(min=1)


def z_loss(logits: Tensor, *, mask: Tensor | None = None) -> Tensor:
    """The mean over real tokens of logsumexp(logits) squared, which keeps one layer's logits small.

    A scalar in fp32 (fp64 for fp64 logits). A token whose logits are all -inf adds 0.
    """
    real = _real(mask, _check_logits(logits), logits.device)
    z = _rows(logits).to(torch.promote_types(logits.dtype, torch.float32))
    live = real & ~z.isneginf().all(dim=1, keepdim=True)
    size = z.where(live, 0).logsumexp(dim=1, keepdim=True).where(live, 0)
    return size.square().sum() / real.sum().clamp(min=1)


def update_bias(
    selection_bias: Tensor,
    routing: Routing | Sequence[Routing],
    *,
    rate: float = 1e-3,
    mask: Tensor | Sequence[Tensor | None] | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> None:
    """DeepSeek's rule, in place: raise by `rate` the bias of experts below the mean load, lower those above.

    Call it once a step, after the last backward: a checkpointed forward that runs again must route as it did.

    Args:
        selection_bias: [E] fp32 or fp64, such as `layer.router.selection_bias`.
        routing: one layer's, before any dropping, or a list with one for each micro-batch of the step.
        rate: the size of the step.
        mask: 0 at padding. With a list of routings, a list as long.
        group: add up the loads of this process group's ranks, all of which must call, so that their biases
            stay equal. None uses this rank's alone; `torch.distributed.group.WORLD` is every rank. A
            sharded layer refuses to run once its ranks' biases differ.
    """
    if selection_bias is None:
        raise TypeError(
            "selection_bias must be a tensor, got None: build the Router with selection_bias=True"
        )
    # In bf16, adding 0.001 to a bias of 0.5 changes nothing.
    check_tensor("selection_bias", selection_bias, ("E",), (torch.float32, torch.float64))
    check_number("rate", rate)
    _check_group(group)
    experts, device = selection_bias.shape[0], selection_bias.device
    load = torch.zeros(experts, dtype=torch.int64, device=device)
    for part, its_mask in _micro_batches(routing, mask):
        _check_routing(part, device)
        load = load + _count(part, _real(its_mask, part.ids.shape[:-1], device), experts)
    if group is not None:
        dist.all_reduce(load, group=group)
    with torch.no_grad():
        selection_bias.add_((load.sum() - experts * load).sign().to(selection_bias.dtype) * float(rate))


def drop_over_capacity(
    routing: Routing,
    num_experts: int,
    *,
    capacity_factor: float = 1.0,
    mask: Tensor | None = None,
    priority: str = "position",
) -> Routing:
    """Let each expert keep at most ceil(capacity_factor * real tokens * K / E) pairs.

    Args:
        routing: one layer's.
        num_experts: E.
        capacity_factor: the capacity, as a multiple of an even load. Six decimals of it count.
        mask: 0 at padding, which is dropped and takes no place.
        priority: who stays. "position": earlier tokens, as in Switch. "choice": every first choice before
            any second one, as in GShard. "weight": larger weights, as in Megatron-LM. Ties go to the earlier
            token. Under the last two, a token's fate depends on the tokens after it.

    Returns:
        A routing of the same shape, with int64 ids. Dropped pairs have id -1 and weight 0. The others keep
        their weights, which are not renormalised, and their gradients.
    """
    _check_routing(routing)
    check_int("num_experts", num_experts)
    check_number("capacity_factor", capacity_factor)
    check_choice("priority", priority, PRIORITIES)
    shape, device = routing.ids.shape, routing.ids.device
    real = _real(mask, shape[:-1], device)
    ids = _experts(routing, real, num_experts)

    order = torch.arange(ids.shape[0], device=device)
    if priority == "choice":
        order = order.view(-1, shape[-1]).T.flatten()
    elif priority == "weight":  # CUDA's sort reads sign bits: 0 - w has no -0, and NaN is replaced
        order = (0 - routing.weights.detach().flatten()).nan_to_num(nan=-inf).argsort(stable=True)
    queues, by_expert = ids[order].sort(stable=True)
    ahead = torch.arange(ids.shape[0], device=device) - torch.searchsorted(queues, queues)

    capacity = expert_capacity(real.sum() * shape[-1], num_experts, capacity_factor)
    fits = (ahead < capacity) & (queues < num_experts)
    kept = fits[order[by_expert].argsort()].view(shape)  # Inductor on a CPU can read a scatter too early
    return Routing(ids.view(shape).where(kept, -1), routing.weights.where(kept, 0))


def _rows(logits: Tensor) -> Tensor:
    """[T,E], packed: a GPU's order of summation follows the strides."""
    return logits.reshape(-1, logits.shape[-1]).contiguous()


def _experts(routing: Routing, real: Tensor, experts: int) -> Tensor:
    """[T*K] int64: each pair's expert, or E for padding and for "no expert"."""
    ids = routing.ids.reshape(-1, routing.ids.shape[-1]).long()
    return ids.where(real & (ids >= 0) & (ids < experts), experts).flatten()


def _count(routing: Routing, real: Tensor, experts: int) -> Tensor:
    """[E] int64. `bincount` would wait for the device."""
    ids = _experts(routing, real, experts)
    return ids.new_zeros(experts + 1).scatter_add(0, ids, torch.ones_like(ids))[:experts]


def _real(mask: Tensor | None, leading: Sequence[int], device: torch.device) -> Tensor:
    """[T,1] bool: which tokens are not padding."""
    if mask is None:
        return torch.ones(prod(leading), 1, dtype=torch.bool, device=device)
    if isinstance(mask, Tensor) and mask.is_floating_point():
        raise TypeError(
            f"mask must be bool or integer, got {mask.dtype}: pass mask != 0, or mask == 0 if it is an "
            "additive attention mask"
        )
    check_tensor("mask", mask, getattr(mask, "shape", ()), (torch.bool, *INTEGERS), device)
    if not _same_tokens(mask.shape, leading):
        raise ValueError(
            f"mask must have one entry for each of {list(leading)} tokens, got {list(mask.shape)}"
        )
    return mask.reshape(-1, 1).bool()


def _same_tokens(a: Sequence[int], b: Sequence[int]) -> bool:
    """[B,S] goes with [B,S] and with [B*S], but not with [S,B]."""
    return prod(a) == prod(b) if 1 in (len(a), len(b)) else tuple(a) == tuple(b)


def _micro_batches(routing: object, mask: object) -> list[tuple]:
    if isinstance(routing, Routing) or not isinstance(routing, (list, tuple)):
        return [(routing, mask)]
    masks = [None] * len(routing) if mask is None else mask
    if not isinstance(masks, (list, tuple)):
        raise TypeError(f"mask must be a list, as routing is, got {type(mask).__name__}")
    if len(masks) != len(routing):
        raise ValueError(f"mask must have an entry for each of the {len(routing)} routings, got {len(masks)}")
    return list(zip(routing, masks, strict=True))


def _check_logits(logits: Tensor) -> Sequence[int]:
    """Returns the tokens' shape."""
    if isinstance(logits, (list, tuple)) and not isinstance(logits, Routing):
        raise TypeError(
            f"logits must be one layer's tensor, got a {type(logits).__name__} of {len(logits)}: call this "
            "for each layer and average, since pooled layers hide each other's imbalance"
        )
    check_tensor("logits", logits, (*_leading(logits), "E"))
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have at least one expert, got shape {list(logits.shape)}")
    return logits.shape[:-1]


def _check_routing(
    routing: Routing, device: torch.device | None = None, leading: Sequence[int] | None = None
) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing must be a moelab.Routing(ids, weights), got {type(routing).__name__}")
    ids, weights = routing
    check_tensor("routing.ids", ids, (*_leading(ids), "K"), INTEGERS, device)
    check_tensor("routing.weights", weights, tuple(ids.shape), device=ids.device)
    if ids.shape[-1] == 0:
        raise ValueError(f"routing must have K of at least 1, got shape {list(ids.shape)}")
    if leading is not None and not _same_tokens(ids.shape[:-1], leading):
        raise ValueError(f"routing must have a row for each of {list(leading)} tokens, got {list(ids.shape)}")


def _leading(value: object) -> tuple[int | str, ...]:
    return tuple(value.shape[:-1]) if isinstance(value, Tensor) and value.ndim > 1 else ("T",)


def _check_group(group: object) -> None:
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed.ProcessGroup or None, got {type(group).__name__}")
