"""`importance`: how much each expert matters, by four scores from one forward and one backward pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.checks import check_choice, check_int
from moelab.experts import run_experts
from moelab.hf.batches import Batch, read_batches
from moelab.hf.blocks import Block, experts_inputs, require_blocks
from moelab.hf.hooks import Hooks, is_hooked
from moelab.hf.taps import rerunning
from moelab.host import on_host
from moelab.layer import MoE
from moelab.routing import Routing, chunks
from moelab.traces.integers import as_int
from moelab.traces.table import Table, long_form
from moelab.traces.trace import layer_index

SCORES = ("load", "reap", "max_output", "fisher")
_VALUES = 1 << 26  # of the experts' outputs, at a time
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]  # tokens, ids and weights in; the weighted sum out


@on_host
@dataclass(frozen=True, eq=False, repr=False)
class Importance(Table):
    """Each score is [L,E], on the CPU, and 0 for an expert that no token visited.

    Attributes:
        layers: the model's own numbers.
        load: the tokens that visited the expert.
        reap: the mean over them of the routing weight times the L2 norm of the expert's output.
        max_output: the largest absolute entry of its unweighted output.
        fisher: the sum over its tokens of (dloss/ds)^2, over the number of predicted tokens. s scales one
            pair's routing weight, and the loss is the summed next-token cross-entropy.
        groups: the number of the router's groups of experts.
    """

    layers: tuple[int, ...]
    load: Tensor
    reap: Tensor
    max_output: Tensor
    fisher: Tensor
    groups: int = 1

    def of(self, expert: tuple[int, int], by: str = "fisher") -> float:
        """The score of one (layer, expert)."""
        check_choice("by", by, SCORES)
        column = as_int("expert", expert[1], 0, self.load.shape[1] - 1)
        return float(getattr(self, by)[layer_index(self.layers, expert[0]), column])

    def lowest(self, n: int, by: str = "fisher") -> list[tuple[int, int]]:
        """Each layer's `n` lowest experts, as (layer, expert), and equally many from each of its groups."""
        check_choice("by", by, SCORES)
        check_int("n", n, 0, self.load.shape[1])
        if n % self.groups:
            raise ValueError(f"n must be a multiple of the router's {self.groups} groups, got {n}")
        scores = getattr(self, by).unflatten(1, (self.groups, -1))
        ids = scores.argsort(stable=True)[..., : n // self.groups]
        ids = (ids + scores.shape[2] * torch.arange(self.groups)[:, None]).flatten(1)
        return [
            (layer, expert) for layer, row in zip(self.layers, ids.tolist(), strict=True) for expert in row
        ]

    def to_dict(self) -> dict[str, Any]:
        axes = {"layer": self.layers, "expert": range(self.load.shape[1])}
        return long_form(axes, **{name: getattr(self, name) for name in SCORES})

    def _title(self) -> str:
        return "Importance: the experts with the highest fisher score"

    def _summary(self) -> dict[str, Any]:
        best = self.fisher.flatten().argsort(descending=True, stable=True)[:10].numpy()
        columns = {name: column[best] for name, column in self.to_dict().items()}
        return columns | {name: [f"{value:.3g}" for value in columns[name]] for name in SCORES[1:]}


def importance(model: nn.Module, batches: Any) -> Importance:
    """Score every expert of a language model, in eval mode. Its parameters' gradients are left alone.

    Args:
        batches: token ids [B,S], a dict of keyword arguments, or an iterable of either. Padding never counts.
    """
    blocks = require_blocks(model, "score")
    if len({block.num_experts for block in blocks}) > 1 or any(block.weighs_input for block in blocks):
        raise ValueError(
            "importance needs layers with one number of experts, whose weights scale their outputs"
        )
    if any(is_hooked(block.experts) and not isinstance(block.module, MoE) for block in blocks):
        raise ValueError("importance runs the experts twice, so call it outside any record or replay block")
    meters, predicted = [_Meter(block) for block in blocks], 0
    with Hooks() as hooks, torch.inference_mode(False), torch.compiler.set_stance("force_eager"):
        hooks.evaluate(model)
        for parameter in model.parameters():
            hooks.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for meter in meters:
            meter.attach(hooks)
        for batch in read_batches(batches, "Scoring experts"):
            _measure(model, batch, meters)
            predicted += int(batch.predicts.sum())
    load, reap, largest, fisher = torch.stack([meter.totals[:, :-1].cpu() for meter in meters], dim=1)
    if not all(total.isfinite().all() for total in (reap, fisher)):
        raise ValueError("the model's outputs or gradients are not finite: try it in bf16 or fp32")
    scores = (reap / load.clamp(min=1)).float(), largest.float(), (fisher / predicted).float()
    return Importance(tuple(block.layer for block in blocks), load.long(), *scores, blocks[0].groups[0])


@torch.enable_grad()
def _measure(model: nn.Module, batch: Batch, meters: list["_Meter"]) -> None:
    for meter in meters:
        meter.real, meter.runs = batch.real.flatten(), []
    logits = batch.logits(model)
    targets = batch.targets.to(logits.device)
    loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")
    del logits
    runs = [(meter, *run) for meter in meters for run in meter.runs]
    for (meter, ids, _), gradient in zip(runs, torch.autograd.grad(loss, [s for *_, s in runs]), strict=True):
        meter.add("fisher", ids, gradient.double().square())


class _Meter:
    """One layer's totals, a row for each of SCORES. A last column takes the pairs that do not count."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.totals = torch.zeros(4, block.num_experts + 1, dtype=torch.float64, device="cpu")
        self.real = torch.empty(0, device="cpu")  # [N] bool, for the batch in progress
        self.runs: list[tuple[Tensor, Tensor]] = []  # its pairs' ids, and their factors s

    def attach(self, hooks: Hooks) -> None:
        layer = self.block.module
        if isinstance(layer, MoE):
            hooks.wrap(layer, "route_tokens", self._route)
        else:
            hooks.wrap(self.block.experts, "forward", self._experts)

    def add(self, score: str, ids: Tensor, values: Tensor) -> None:
        self.totals = self.totals.to(ids.device)
        how = "amax" if score == "max_output" else "sum"
        self.totals[SCORES.index(score)].scatter_reduce_(0, ids.flatten(), values.flatten().double(), how)

    def _experts(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x, ids, weights = experts_inputs(original, args, kwargs)
        return original(x, ids, self._watch(original, x, ids, weights))

    def _route(self, original: Callable[..., Any], x: Tensor, given: Routing | None) -> Any:
        x, (ids, weights) = original(x, given)
        return x, Routing(ids, self._watch(functools.partial(_run_layer, self.block.module), x, ids, weights))

    def _watch(self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns the weights times s."""
        s = torch.ones_like(weights, dtype=torch.float32, requires_grad=True)
        if not rerunning():
            if len(ids) != len(self.real):
                raise ValueError(
                    f"layer {self.block.layer} routed {len(ids)} tokens for {len(self.real)} ids"
                )
            count = self.block.num_experts
            # A weight of exactly 0 is no visit: LongCat marks its zero experts so.
            visits = self.real.to(ids.device)[:, None] & (ids >= 0) & (ids < count) & (weights != 0)
            self.runs.append((ids.long().where(visits, count), s))
            self._measure_outputs(experts, x.detach(), ids, weights.detach(), self.runs[-1][0])
        return (weights * s).to(weights.dtype)

    @torch.no_grad()
    def _measure_outputs(
        self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor, counted: Tensor
    ) -> None:
        """Each pair runs again as a token of its own with weight 1, which gives its expert's bare output."""
        top_k = ids.shape[1]
        for x_, ids_, weights_, at in chunks(
            max(1, _VALUES // (top_k * x.shape[1])), x, ids, weights, counted
        ):
            ones = torch.ones_like(weights_).reshape(-1, 1)
            y = experts(x_.repeat_interleave(top_k, dim=0), ids_.reshape(-1, 1), ones)
            self.add("load", at, ones)
            self.add(
                "reap",
                at,
                weights_.flatten() * y.norm(dim=1, dtype=torch.promote_types(y.dtype, torch.float32)),
            )
            self.add("max_output", at, y.abs().amax(1))


def _run_layer(layer: MoE, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    names = ("activation", "gate_up_bias", "down_bias", "backend", "interleaved", "max_tokens")
    options = {name: getattr(layer, name) for name in names}
    return run_experts(x, Routing(ids, weights), layer.gate_up, layer.down, **options)
