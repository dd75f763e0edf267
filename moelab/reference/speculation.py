"""Speculative decoding's accept-or-resample rule (Leviathan et al., 2023; Chen et al., 2023)."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def accept(
    draft_ids: Tensor, draft_probs: Tensor | None, target_probs: Tensor, bits: Tensor
) -> tuple[Tensor, Tensor]:
    """How many of the N drafted tokens stand, [B], and the weights to draw the next token from, [B,V].

    A token x stands with probability min(1, target(x) / draft(x)). After the first that falls, the next is
    drawn from what the target has beyond the draft. If the draft ends first, it is drawn from the target.
    """
    (B, N), V = draft_ids.shape, target_probs.shape[-1]
    drafted, at = draft_ids >= 0, draft_ids.clamp(0, V - 1)[..., None]

    def chance(probs: Tensor) -> Tensor:
        return probs.gather(-1, at)[..., 0].double() / probs.sum(-1, dtype=_wide(probs))

    draft_chance = 1.0 if draft_probs is None else chance(draft_probs)
    stands = drafted & (bits.double() / 2**53 * draft_chance < chance(target_probs[:, :N]))
    accepted = stands.cumprod(1).sum(1)

    rows, last = torch.arange(B, device=bits.device), accepted.clamp(max=N - 1)
    target = _normalize(target_probs[rows, accepted])
    if N == 0:
        return accepted, target
    if draft_probs is None:
        draft = torch.zeros_like(target).scatter_(1, at[rows, last], 1.0)
    else:
        draft = _normalize(draft_probs[rows, last])
    excess = (target - draft).clamp(min=0)
    fell = pad(drafted, (0, 1))[rows, accepted] & (excess.amax(-1) > 0)  # rounding may leave no excess
    return accepted, torch.where(fell[:, None], excess, target)


def _wide(probs: Tensor) -> torch.dtype:
    return torch.promote_types(probs.dtype, torch.float32)


def _normalize(probs: Tensor) -> Tensor:
    return probs.to(_wide(probs)) / probs.sum(-1, keepdim=True, dtype=_wide(probs))
