"""`Placement`: the expert in each slot of each layer, and how evenly that spreads a trace's load."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_int
from moelab.host import on_host
from moelab.placement import engines
from moelab.placement.engines import File
from moelab.placement.slots import MAX_SLOTS, check_slots, contiguous_row
from moelab.traces import RoutingTrace
from moelab.traces.fields import MAX_LAYERS, as_tensor, layer_numbers
from moelab.traces.integers import Integer, as_int
from moelab.traces.stats.counting import Steps
from moelab.traces.table import plural
from moelab.traces.trace import check_trace


@on_host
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
        self.table = as_tensor("table", table, ("L", "slots")).to("cpu", torch.int64, copy=True)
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
        rows = dict(zip(self.layers, self.table.tolist(), strict=True))
        engines.save(path, engine, rows, self.ranks, num_layers, self.nodes if nodes is None else nodes)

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
        engines.check_path(path)
        ranks = None if ranks is None else as_int("ranks", ranks, 1, MAX_SLOTS)
        experts = None if num_experts is None else as_int("num_experts", num_experts, 1, MAX_SLOTS)
        if not isinstance(layers, list | tuple | range | None):
            raise TypeError(f"layers must be a list of numbers, such as trace.layers, got {layers!r:.80}")
        if layers is not None:
            check_int("the number of layers", len(layers), 1, MAX_LAYERS)
            layers = [as_int("each of layers", layer, 0) for layer in layers]
        try:
            return Placement(**engines.read(path, ranks, experts, layers))
        except KeyError as error:
            raise ValueError(f"cannot load {path}: it lacks the key {error}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot load {path}: {error}") from None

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
