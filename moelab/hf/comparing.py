"""`compare`: how far a second model, or a change to this one, moves the predictions and the routing."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.hf.batches import Batch, read_batches
from moelab.hf.blocks import find_blocks
from moelab.hf.hooks import Hooks
from moelab.hf.intervening import Intervention
from moelab.hf.recording import record
from moelab.hf.replaying import Player, Replay
from moelab.host import on_host
from moelab.traces import RoutingTrace, diff
from moelab.traces.fields import chunks
from moelab.traces.table import Table

_VALUES = 1 << 22  # logits widened at a time


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Table):
    """Each tensor is [N] on the CPU, for the positions that predict a real token, text after text.

    Attributes:
        kl_by_token: KL(model || other) of the next token's distribution, in nats.
        loss_a, loss_b: each one's cross-entropy on the token that does follow.
        top_changed_by_token: bool, whether another token is the likeliest.
        logit_rms: the root mean square of the difference in logits, less its mean, which softmax ignores.
        flips_by_token: the share of layers in which the token's set of experts differs.
        flips: that share over all real tokens. Both are None if the two models' experts do not correspond.
    """

    kl_by_token: Tensor
    loss_a: Tensor
    loss_b: Tensor
    top_changed_by_token: Tensor
    logit_rms: Tensor
    flips_by_token: Tensor | None = None
    flips: float | None = None

    @property
    def kl(self) -> float:
        return float(self.kl_by_token.double().mean())

    @property
    def perplexity_a(self) -> float:
        return float(self.loss_a.double().mean().exp())

    @property
    def perplexity_b(self) -> float:
        return float(self.loss_b.double().mean().exp())

    @property
    def top_changed(self) -> float:
        return float(self.top_changed_by_token.double().mean())

    def to_dict(self) -> dict[str, Any]:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return {name.removesuffix("_by_token"): value.numpy().copy() for name, value in tensors.items()}

    def _title(self) -> str:
        flips = "" if self.flips is None else f", and {self.flips:.1%} of the expert sets differ"
        return (
            f"Over {len(self.loss_a):,} predictions the KL is {self.kl:.3g} nats, and perplexity goes from "
            f"{self.perplexity_a:,.2f} to {self.perplexity_b:,.2f}. The likeliest token changes in "
            f"{self.top_changed:.1%}{flips}."
        )

    def _summary(self) -> dict[str, Any]:
        return {}


def compare(model: nn.Module, other: nn.Module | Intervention | Replay, batches: Any) -> Comparison:
    """Run two language models on the same batches, in eval mode, a batch at a time.

    Args:
        other: a second model, or an `intervene(...)` or `replay(...)` that you have not entered.
        batches: token ids [B,S], a dict of keyword arguments, or an iterable of either. Padding never counts.
    """
    second = other.model if isinstance(other, Intervention | Replay) else other
    if not isinstance(model, nn.Module) or not isinstance(second, nn.Module):
        kinds = f"{type(model).__name__} and {type(other).__name__}"
        raise TypeError(
            f"compare takes a model, and a model, an intervene(...) or a replay(...), got {kinds}"
        )
    player = Player(other.model, other.trace) if isinstance(other, Replay) else None
    change = other if isinstance(other, Intervention) else nullcontext()
    parts, flips = [], list[Any]()
    with Hooks() as hooks, torch.no_grad():
        hooks.evaluate(model)
        hooks.evaluate(second)
        for batch in read_batches(batches, "Comparing"):
            a, trace_a = _run(model, batch)
            with player.playing() if player else change:
                b, trace_b = _run(second, batch)
            parts.append(_distances(a, b, batch))
            flips.append(_flips(trace_a, trace_b, batch))
            del a, b
    if player:
        player.warn()
    columns: list[Any] = [torch.cat(column) for column in zip(*parts, strict=True)]
    result = Comparison(*columns)
    if any(each is None for each in flips):
        return result
    real, predicting = (torch.cat(column) for column in zip(*flips, strict=True))
    return replace(result, flips_by_token=predicting, flips=float(real.double().mean()))


def _run(model: nn.Module, batch: Batch) -> tuple[Tensor, RoutingTrace | None]:
    """The logits, and the routing in the ids that the experts had before any `prune`."""
    if not (blocks := find_blocks(model)):
        return batch.logits(model), None
    with record(model, logits=False) as recording:
        logits = batch.logits(model)
    trace = recording.trace
    assert trace.ids is not None
    old = torch.tensor([[*block.original_ids, -1] for block in blocks], dtype=torch.int16, device="cpu")
    ids = old[torch.arange(len(blocks), device="cpu")[:, None], trace.ids.long()]
    return logits, replace(trace, ids=ids, num_experts=max(block.original_count for block in blocks))


def _distances(a: Tensor, b: Tensor, batch: Batch) -> list[Tensor]:
    if a.shape != b.shape:
        raise ValueError(
            f"the models must have one vocabulary, got {a.shape[-1]:,} and {b.shape[-1]:,} logits"
        )
    places, targets, parts = (
        batch.predicts.nonzero().to(a.device),
        batch.targets[batch.predicts].to(a.device),
        [],
    )
    for some in list(chunks((len(places), a.shape[-1]), _VALUES)) or [slice(0)]:
        p, q = (z[tuple(places[some].to(z.device).T)].to(a.device).double().log_softmax(1) for z in (a, b))
        gap = (p - q).masked_fill(p.isneginf(), 0)
        losses = (F.nll_loss(each, targets[some], reduction="none").float() for each in (p, q))
        kl, rms = (p.exp() * gap).sum(1), (gap - gap.mean(1, keepdim=True)).square().mean(1).sqrt()
        parts.append([kl.float(), *losses, p.argmax(1) != q.argmax(1), rms.float()])
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]


@on_host
def _flips(a: RoutingTrace | None, b: RoutingTrace | None, batch: Batch) -> Any:
    """Each token's share of layers that flip: for the real tokens, and for those that predict."""
    if a is None or b is None or (a.layers, a.num_experts) != (b.layers, b.num_experts):
        return None
    assert a.ids is not None and b.ids is not None
    real, top_k = batch.real.flatten().cpu(), max(a.ids.shape[2], b.ids.shape[2])
    if not real.any():
        return torch.empty(0), torch.empty(0)
    a, b = (
        replace(t, ids=F.pad(ids, (0, top_k - ids.shape[2]), value=-1)) for t, ids in ((a, a.ids), (b, b.ids))
    )
    shares = diff(a, b).differs.float().mean(1)
    shares = shares[real] if len(shares) == len(real) else shares  # a plain module's trace has the padding
    return shares, shares[batch.predicts.flatten().cpu()[real]]
