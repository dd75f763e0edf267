"""`verify_draft`: speculative decoding's accept-or-resample step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moelab.checks import BACKENDS, INTEGERS, check_choice, check_flags, check_tensor, use_kernel
from moelab.reference import philox, sampling, speculation
from moelab.sampling.parameters import as_tensor, check_seed, check_vocabulary, raise_for

SUM_TOLERANCE = 0.02  # well above bf16's rounding, and well below a filter's forgotten renormalisation


class Verified(NamedTuple):
    ids: Tensor  # [B,N+1] int64: the accepted tokens, one more, then -1
    accepted: Tensor  # [B] int64: how many of the drafted tokens stand


def verify_draft(
    draft_ids: Tensor,
    draft_probs: Tensor | None,
    target_probs: Tensor,
    *,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    check: bool = True,
    backend: str = "auto",
) -> Verified:
    """Keep a prefix of each row's draft and add one token, so that the result follows the target model.

    Args:
        draft_ids: [B,N] integers. Pad a shorter draft with -1; its unused probabilities are ignored.
        draft_probs: [B,N,V], what each drafted token was drawn from, as `sampling_probs` gives it.
            None for a draft that was not random, such as a greedy or an n-gram one.
        target_probs: [B,N+1,V], the target's distribution at each drafted position and at the next.
        seed, offset, backend: as for `sample`, whose draws these are independent of, even at the same offset.
        check: raise for an unusable row. If False, nothing waits for the device, and the row is all -1.

    Returns:
        `ids` [B,N+1]: the accepted tokens, one more, then -1. `accepted` [B]: how many of the draft's stand.
    """
    check_tensor("draft_ids", draft_ids, ("B", "N"), INTEGERS)
    (B, N), device = draft_ids.shape, draft_ids.device
    check_tensor("target_probs", target_probs, (B, N + 1, "V"), device=device)
    check_vocabulary("target_probs", target_probs.shape[2])
    if draft_probs is not None:
        check_tensor("draft_probs", draft_probs, (B, N, target_probs.shape[2]), device=device)
        draft_probs = draft_probs.detach()
    check_flags(check=check)
    check_choice("backend", backend, BACKENDS)
    kernel = use_kernel(backend, target_probs, "sampling")
    seed, offset = (as_tensor(value, device) for value in check_seed(seed, offset, B, device).values())
    run = _verify_op if torch.compiler.is_compiling() else _verify
    return Verified(*run(draft_ids.long(), draft_probs, target_probs.detach(), seed, offset, check, kernel))


def _verify(
    draft_ids: Tensor,
    draft_probs: Tensor | None,
    target_probs: Tensor,
    seed: Tensor,
    offset: Tensor,
    check: bool,
    kernel: bool,
) -> tuple[Tensor, Tensor]:
    (B, N), device = draft_ids.shape, draft_ids.device
    if B == 0:
        return draft_ids.new_empty(0, N + 1), draft_ids.new_empty(0)
    draw: Callable[[Tensor, Tensor], tuple[Tensor, Any]]
    random_bits, draw = philox.random_bits, sampling.sample
    if kernel:
        from moelab.kernels.sampling.draw import sample as draw
        from moelab.kernels.sampling.philox import random_bits

    bits = random_bits(B, seed, offset, device, range(1, N + 2))  # `sample` has stream 0
    accepted, weights = speculation.accept(draft_ids, draft_probs, target_probs, bits[:, 1:])
    token, _ = draw(weights.log(), bits[:, 0])

    faults = _faults(draft_ids, draft_probs, target_probs)
    unusable = torch.cat(list(faults.values()), 1).any(1) | (token < 0)

    def explain(row: int) -> str:
        rule, where = next((rule, where[row]) for rule, where in faults.items() if where[row].any())
        return f"{rule}, and row {row} breaks that at position {int(where.nonzero()[0])}"

    if check:
        raise_for(unusable, explain, {"offset": offset})
    accepted = torch.where(unusable, -1, accepted)
    beyond = torch.arange(N + 1, device=device) - accepted[:, None]
    ids = torch.where(beyond < 0, pad(draft_ids, (0, 1)), torch.where(beyond == 0, token[:, None], -1))
    return ids.contiguous(), accepted


def _faults(draft_ids: Tensor, draft_probs: Tensor | None, target_probs: Tensor) -> dict[str, Tensor]:
    """Each rule for the inputs, and the rows and positions that break it."""
    V = target_probs.shape[2]
    used = pad(draft_ids >= 0, (1, 0), value=True)

    def improper(probs: Tensor) -> Tensor:
        return ~((probs.amin(-1) >= 0) & ((probs.sum(-1, dtype=torch.float32) - 1).abs() <= SUM_TOLERANCE))

    faults = {
        f"draft_ids must be in [0, {V}), or -1": (draft_ids >= V) | (draft_ids < -1),
        "draft_ids must have no token after a -1": used[:, 1:] & ~used[:, :-1],
        "target_probs must be at least 0 and sum to 1": used & improper(target_probs),
    }
    if draft_probs is not None:
        faults["draft_probs must be at least 0 and sum to 1"] = used[:, 1:] & improper(draft_probs)
        chance = draft_probs.gather(-1, draft_ids.clamp(0, V - 1)[..., None])[..., 0]
        faults["draft_probs must be above 0 at the drafted token"] = used[:, 1:] & (chance == 0)
    return faults


_verify_op = torch.library.custom_op("moelab::verify_draft", _verify, mutates_args=())


@_verify_op.register_fake
def _(draft_ids: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    B, N = draft_ids.shape
    return draft_ids.new_empty(B, N + 1), draft_ids.new_empty(B)
