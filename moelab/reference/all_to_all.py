"""The one-sided all-to-all in plain torch, phase by phase. The kernels leave the same bytes.

Dispatch pushes: `take_slots`, `send`, `meet`, `clear_unused`. Combine pulls: `stage`, `meet`, `pull`.
"""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.layout import Step, split

FP8 = torch.float8_e4m3fn


def take_slots(step: Step, ids: Tensor) -> None:
    """Each token takes the next slot on every rank that holds one of its experts, and notes where.

    Of several choices on one rank only the first is noted; the others, and "no expert", note (-1, -1).
    """
    for me, experts in zip(step.held, ids.long().split(step.counts), strict=True):
        targets = step.view(me, "topk_target_ranks")[: len(experts)].fill_(-1)
        slots = step.view(me, "topk_send_indices")[: len(experts)].fill_(-1)
        for target, owned in enumerate(split(step.num_experts, len(step.workspaces))):
            there = (experts >= owned.start) & (experts < owned.stop)
            first = there & (there.cumsum(dim=1) == 1)
            count = int(first.sum())
            targets[first] = target
            slots[first] = torch.arange(count, dtype=torch.int32, device=ids.device)
            step.view(me, "send_counters")[target] = count
            step.view(target, "recv_counters")[me] = count
        step.view(me, "local_token_counter").fill_(len(experts))


def send(step: Step, x: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor) -> None:
    """Write each token's payloads, with all K of its ids and weights, to [source, slot] on each target."""
    if step.missing.item():  # a peer that is late may still need the bytes that this would overwrite
        return
    ids = ids.long()
    ids = torch.where((ids >= 0) & (ids < step.num_experts), ids, -1).int()
    payloads = {"activations": x, "scales": scales, "expert_ids": ids, "weights": weights}
    for name, payload in payloads.items():
        if payload is None:
            continue
        inboxes = [step.view(target, name) for target in range(len(step.workspaces))]
        for me, rows in zip(step.held, payload.split(step.counts), strict=True):
            targets = step.view(me, "topk_target_ranks")[: len(rows)]
            for target, inbox in enumerate(inboxes):
                going = rows[(targets == target).any(dim=1)]
                inbox[me, : len(going)] = going


def meet(step: Step, flags: str) -> None:
    """Count the epoch up, store it in every rank's `flags`, and wait until every rank has stored it here."""
    if step.missing.item():
        return
    stamp = step.stamp if flags == "dispatch_flags" else None  # later, a peer's may be the next step's
    for me in step.held:
        epoch = step.view(me, "epoch").add_(1)
        for peer, workspace in enumerate(step.workspaces):
            if stamp is not None:
                step.stamps.view(workspace)[me] = stamp
            step.view(peer, flags)[me] = epoch
    deadline = time.monotonic() + step.timeout
    for me in step.held:
        # A difference, because the epoch wraps round.
        while (late := step.view(me, flags) - step.view(me, "epoch") < 0).any():
            if time.monotonic() > deadline:
                step.missing.bitwise_or_((1 << late.nonzero()).sum())
                return
            time.sleep(1e-4)
        if stamp is not None:
            stamps = step.stamps.view(step.workspaces[me])
            step.missing.bitwise_or_((1 << ((stamps != stamp) & (stamps != 0)).nonzero()).sum())


def wait_if_combine_moved(step: Step) -> None:
    """Larger payloads reach into the last step's combine region, from which a slow peer may still pull."""
    if step.regions["combine"].offset > step.last_combine.item():
        meet(step, "dispatch_flags")
    step.last_combine.fill_(step.regions["combine"].offset)


def clear_unused(step: Step) -> None:
    """Slots that no token took get the id -1. Their other payloads stay stale."""
    for me in step.held:
        step.view(me, "expert_ids")[~_taken(step, me)] = -1


def stage(step: Step, me: int, partial: Tensor, fp8: bool) -> None:
    """Put the taken slots' rows of `partial`, [R*T,H], where their sources will look."""
    taken = _taken(step, me)
    rows, outbox = partial[taken.flatten()], _outbox(step, me, fp8)
    outbox[taken] = rows.clamp(-448, 448).to(FP8) if fp8 else rows


def pull(step: Step, out: Tensor, fp8: bool) -> None:
    """Each token adds its partial results in fp32, as a pairwise tree over k. No weight is applied here."""
    if step.missing.item():
        out.fill_(torch.nan)
        return
    wide = torch.promote_types(out.dtype, torch.float32)
    outboxes = [_outbox(step, target, fp8) for target in range(len(step.workspaces))]
    for me, rows in zip(step.held, out.split(step.counts), strict=True):
        targets = step.view(me, "topk_target_ranks")[: len(rows)]
        terms = rows.new_zeros((*targets.shape, out.shape[1]), dtype=wide)
        for target, outbox in enumerate(outboxes):
            there = targets == target
            terms[there] = outbox[me, : int(there.sum())].to(wide)
        while terms.shape[1] > 1:
            terms = F.pad(terms, (0, 0, 0, terms.shape[1] % 2))
            terms = terms[:, 0::2] + terms[:, 1::2]
        rows.copy_(terms[:, 0])


def _taken(step: Step, me: int) -> Tensor:
    """[R,T]: whether each source filled each slot."""
    counts = step.view(me, "recv_counters")
    return torch.arange(step.regions["combine"].shape[1], device=counts.device) < counts[:, None]


def _outbox(step: Step, rank: int, fp8: bool) -> Tensor:
    """The combine region. An fp8 row starts where the wide one does, so it can be made in place."""
    wide = step.view(rank, "combine")
    return wide.view(FP8)[..., : wide.shape[2]] if fp8 else wide
