"""`Placement`: the expert in each slot of each layer, and how evenly that spreads a trace's load."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.checks import INTEGERS
from moelab.traces import RoutingTrace
from moelab.traces.fields import as_tensor, layer_numbers
from moelab.traces.integers import Integer, as_int
from moelab.traces.stats.counting import Steps
from moelab.traces.table import plural
from moelab.traces.trace import check_trace

MAX_SLOTS = 4096
File = str | os.PathLike[str]


class Placement:
    """Consecutive slots share a rank, and an expert in several slots is shared equally among them.

    Args:
        table: [L,slots] integer, as a tensor, an array or lists. Each row holds every expert at least once.
        layers: the model's own number for each row; by default 0 to L-1.
    """

    nodes: int | None = None  # the machines that it was planned for, if that is known

    def __init__(
        self, table: Any, *, ranks: Integer, num_experts: Integer, layers: Sequence[int] | None = None
    ) -> None:
        self.num_experts = as_int("num_experts", num_experts, 1, MAX_SLOTS)
        self.table = as_tensor("table", table, ("L", "slots"), INTEGERS).to("cpu", torch.int64, copy=True)
        self.layers = layer_numbers(layers, len(self.table))
        self.ranks, _ = check_slots(self.num_experts, ranks, self.table.shape[1], repeats=True)
        low, high = map(int, self.table.aminmax())
        if low < 0 or high >= self.num_experts:
            raise ValueError(
                f"table must hold experts from 0 to {self.num_experts - 1}, got {low if low < 0 else high}"
            )
        if len(absent := (self.replicas() == 0).nonzero()):
            row, expert = absent[0].tolist()
            raise ValueError(f"table must hold every expert, and layer {self.layers[row]} lacks {expert}")

    @classmethod
    def contiguous(cls, trace: RoutingTrace, *, ranks: Integer, slots: Integer | None = None) -> "Placement":
        """What TensorRT-LLM does without a plan: rank r starts at expert r*E//R, and counts on from there."""
        experts = check_trace(trace).num_experts
        ranks, slots = check_slots(experts, ranks, slots)
        table = [contiguous_row(experts, slots, ranks)] * len(trace.layers)
        return cls(table, ranks=ranks, num_experts=experts, layers=trace.layers)

    def replicas(self) -> Tensor:
        """[L,E] int64: each expert's number of slots."""
        zeros = self.table.new_zeros(len(self.table), self.num_experts)
        return zeros.scatter_add_(1, self.table, torch.ones_like(self.table))

    def rank_loads(self, trace: RoutingTrace, *, step_tokens: Integer | None = None) -> Tensor:
        """[steps,L,R] float64: the (token, expert) pairs that each rank gets, in the trace's layers."""
        rows = self._rows_for(trace)
        return Steps(trace, step_tokens).map(lambda counts: self._loads(rows, counts), ranks=self.ranks)[0]

    def score(self, trace: RoutingTrace, *, step_tokens: Integer | None = None) -> float:
        """The busiest rank's load over the mean, averaged over steps and layers. 1 is perfect.

        Give it traffic that the placement was not fitted to. Steps without tokens are left out.
        """
        return float(self._scores(trace, step_tokens).nanmean())

    def moves_from(self, other: "Placement") -> Tensor:
        """[L] int64: the slots that must load another expert, to get here from `other`.

        `other` may have more layers, such as the dense ones of SGLang's file.
        """
        if not isinstance(other, Placement):
            raise TypeError(f"other must be a Placement, got {type(other).__name__}")
        alike = (other.table.shape[1], other.ranks) == (self.table.shape[1], self.ranks)
        if not alike or not set(self.layers) <= set(other.layers):
            raise ValueError(f"other must have the layers, slots and ranks of {self!r}, got {other!r}")
        return (self.table != other.table[[other.layers.index(layer) for layer in self.layers]]).sum(dim=1)

    def save(
        self, path: File, engine: str, *, num_layers: Integer | None = None, nodes: Integer | None = None
    ) -> None:
        """Write the file that "sglang", "tensorrt-llm" or "vllm" loads. A failed save leaves an earlier one.

        Layers below `num_layers` that the placement lacks get the engine's default. SGLang wants a row for
        every hidden layer, dense ones too, so there it defaults to the last MoE layer's number plus one.
        A table is refused if SGLang would not give its `score` on `nodes` machines, by default the plan's.
        """
        from moelab.placement import engines  # it imports this module

        engines.save(self, path, engine, num_layers, self.nodes if nodes is None else nodes)

    @staticmethod
    def load(
        path: File,
        *,
        ranks: Integer | None = None,
        num_experts: Integer | None = None,
        layers: Sequence[int] | None = None,
    ) -> "Placement":
        """Read a file of SGLang, TensorRT-LLM, vLLM or vllm-ascend. The first two need `ranks`.

        `layers` picks rows, such as `trace.layers` to leave SGLang's dense ones out. vllm-ascend counts MoE
        layers alone, so there it names the rows. A file that cannot be opened raises OSError, and a bad one
        or one over 2 MiB ValueError; both name it.
        """
        from moelab.placement import engines

        return engines.load(path, ranks, num_experts, layers)

    def _scores(self, trace: RoutingTrace, step_tokens: Integer | None) -> Tensor:
        """[steps,L]: the busiest rank over the mean, or NaN where there are no tokens."""
        rows = self._rows_for(trace)

        def score(counts: Tensor) -> Tensor:
            loads = self._loads(rows, counts)
            return loads.amax(dim=2) / loads.mean(dim=2)

        (scores,) = Steps(trace, step_tokens).map(score)
        if scores.isnan().all():
            raise ValueError(f"trace must have some tokens that went to an expert, got {trace!r}")
        return scores

    def _loads(self, rows: list[int], counts: Tensor) -> Tensor:
        """The rank loads [n,L,R] of `counts` [n,L,E], under these rows of the table."""
        table = self.table[rows].expand(len(counts), -1, -1)
        shares = (counts.double() / self.replicas()[rows]).gather(2, table)
        return shares.unflatten(2, (self.ranks, -1)).sum(dim=3)

    def _rows_for(self, trace: RoutingTrace) -> list[int]:
        if check_trace(trace).num_experts != self.num_experts:
            raise ValueError(f"trace must have the placement's {self.num_experts} experts, got {trace!r}")
        if unknown := sorted(set(trace.layers) - set(self.layers)):
            raise ValueError(f"trace has layer {unknown[0]}, and the placement only {self.layers}")
        return [self.layers.index(layer) for layer in trace.layers]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Placement)
            and (self.ranks, self.layers) == (other.ranks, other.layers)
            and torch.equal(self.table, other.table)
        )

    def __repr__(self) -> str:
        layers, slots = self.table.shape
        held = f"{self.num_experts} experts in {slots} slots"
        return f"Placement({plural(layers, 'layer')}, {held} on {plural(self.ranks, 'rank')})"


def contiguous_row(experts: int, slots: int, ranks: int) -> list[int]:
    return [(r * experts // ranks + slot) % experts for r in range(ranks) for slot in range(slots // ranks)]


def check_nodes(ranks: int, nodes: Integer | None) -> int:
    if ranks % (nodes := 1 if nodes is None else as_int("nodes", nodes)):
        raise ValueError(f"nodes must divide the {ranks} ranks, got {nodes}")
    return nodes


def check_slots(
    experts: int, ranks: Integer, slots: Integer | None, repeats: bool = False
) -> tuple[int, int]:
    """By default, the fewest slots that hold every expert and give the ranks equal numbers."""
    ranks = as_int("ranks", ranks, 1, MAX_SLOTS)
    fewest = -(-experts // ranks) * ranks
    slots = as_int("slots", fewest if slots is None else slots, 1, MAX_SLOTS)
    if slots < experts or slots % ranks:
        raise ValueError(
            f"slots must be a multiple of the {ranks} ranks and hold all {experts} experts, as {fewest} "
            f"would, got {slots}"
            + ": count all the slots, not the spare ones or one rank's"
            * (slots < experts)
        )
    if not repeats and slots > ranks * experts:
        raise ValueError(f"slots must be at most {ranks * experts}, every expert on every rank, got {slots}")
    return ranks, slots
