"""What is measured step by step: load, balance, and drops at a capacity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moelab.checks import check_number
from moelab.host import on_host
from moelab.routing import expert_capacity
from moelab.traces.integers import Integer, as_int
from moelab.traces.stats.counting import Steps
from moelab.traces.table import Columns, Table, long_form, plural
from moelab.traces.trace import RoutingTrace

ENGINES = (
    "vllm_balancedness",
    "sglang_balancedness",
    "tensorrt_llm_imbalance_ratio",
    "megatron_imbalance_factor",
)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Table):
    """`counts` is [steps,L,E] int64, or [steps,L,R] if `unit` is "rank"."""

    steps: Tensor
    layers: tuple[int, ...]
    unit: str
    counts: Tensor

    def to_dict(self) -> dict[str, Any]:
        axes = {"step": self.steps, "layer": self.layers, self.unit: range(self.counts.shape[2])}
        return long_form(axes, pairs=self.counts)

    def _title(self) -> str:
        return f"Load on {plural(self.counts.shape[2], self.unit)}, summed over {_steps(self.steps)}"

    def _summary(self) -> dict[str, Any]:
        total = self.counts.sum(0)
        most, busiest = total.max(1)
        return long_form(
            {"layer": self.layers}, pairs=total.sum(1), least=total.amin(1), most=most, busiest=busiest
        )


@on_host
def load(trace: RoutingTrace, *, ranks: Integer | None = None, step_tokens: Integer | None = None) -> Load:
    """The pairs that each expert gets in each step and layer; or each of `ranks` equal runs of experts."""
    steps = Steps(trace, step_tokens)
    unit, units = _units(trace, ranks)
    (loads,) = steps.map(lambda counts: _share_out(counts, units), **{f"{unit}s": units})
    return Load(steps.numbers, trace.layers, unit, loads)


@dataclass(frozen=True, eq=False, repr=False)
class Balance(Table):
    """`max` and `mean` are [steps,L] float64: the load of the busiest expert or rank, and of the average."""

    steps: Tensor
    layers: tuple[int, ...]
    unit: str
    max: Tensor
    mean: Tensor

    @property
    def vllm_balancedness(self) -> float:
        """In each step, the layers' means summed, over their maxima summed; then averaged. 1 is even."""
        return float((self.mean.sum(1) / self.max.sum(1)).nanmean())

    @property
    def sglang_balancedness(self) -> float:
        """mean/max, averaged over steps and layers. 1 is even, and lower is worse."""
        return float((self.mean / self.max).nanmean())

    @property
    def tensorrt_llm_imbalance_ratio(self) -> float:
        """(max - mean)/mean, averaged over steps and layers. 0 is even, and higher is worse."""
        return self.megatron_imbalance_factor - 1

    @property
    def megatron_imbalance_factor(self) -> float:
        """max/mean, averaged over steps and layers. 1 is even, and higher is worse."""
        return float((self.max / self.mean).nanmean())

    def by_layer(self) -> Columns:
        """The four measures of each layer, averaged over steps."""
        columns = long_form({"layer": self.layers}, **self._measures(lambda each: each.nanmean(0)))
        return Columns(f"Balance over {self.unit}s, by layer", columns)

    def by_step(self) -> Columns:
        """The four measures of each step, over all layers. This is what an engine logs."""
        measures = self._measures(lambda each: each.nanmean(1))
        measures["vllm_balancedness"] = self.mean.sum(1) / self.max.sum(1)
        return Columns(f"Balance over {self.unit}s, by step", long_form({"step": self.steps}, **measures))

    def to_dict(self) -> dict[str, Any]:
        axes = {"step": self.steps, "layer": self.layers}
        return long_form(axes, max=self.max, mean=self.mean, **self._measures(lambda each: each))

    def _measures(self, average: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Within one layer, vLLM's is SGLang's."""
        evenness, factor = average(self.mean / self.max), average(self.max / self.mean)
        return dict(zip(ENGINES, (evenness, evenness, factor - 1, factor), strict=True))

    def _title(self) -> str:
        return f"Balance over {self.unit}s, in {_steps(self.steps)} of {plural(len(self.layers), 'layer')}"

    def _summary(self) -> dict[str, Any]:
        return {
            "measure": ENGINES,
            "definition": ["sum of means / sum of maxima", "mean / max", "(max - mean) / mean", "max / mean"],
            "if even": [1, 1, 0, 1],
            "value": [getattr(self, name) for name in ENGINES],
        }


@on_host
def balance(
    trace: RoutingTrace, *, ranks: Integer | None = None, step_tokens: Integer | None = None
) -> Balance:
    """Each engine's measure of balance, over experts, or over `ranks` equal runs of experts.

    The engines log theirs over ranks. A layer without load in a step is NaN, and is left out of averages.
    """
    steps = Steps(trace, step_tokens)
    unit, units = _units(trace, ranks)
    most, pairs = steps.map(lambda counts: _share_out(counts, units).amax(2), lambda counts: counts.sum(2))
    return Balance(steps.numbers, trace.layers, unit, most.double(), pairs.double() / units)


@dataclass(frozen=True, eq=False, repr=False)
class Drops(Table):
    """`pairs`, `capacity` (of one expert) and `dropped` are [steps,L] int64."""

    steps: Tensor
    layers: tuple[int, ...]
    capacity_factor: float
    pairs: Tensor
    capacity: Tensor
    dropped: Tensor

    @property
    def share(self) -> float:
        """The dropped share of all pairs."""
        return float(self.dropped.sum().double() / self.pairs.sum())

    def to_dict(self) -> dict[str, Any]:
        axes = {"step": self.steps, "layer": self.layers}
        return long_form(axes, pairs=self.pairs, capacity=self.capacity, dropped=self.dropped)

    def _title(self) -> str:
        return f"Capacity factor {self.capacity_factor:g} drops {self.share:.1%} in {_steps(self.steps)}"

    def _summary(self) -> dict[str, Any]:
        pairs, dropped = self.pairs.sum(0), self.dropped.sum(0)
        return long_form({"layer": self.layers}, pairs=pairs, dropped=dropped, share=dropped / pairs)


@on_host
def drops(trace: RoutingTrace, capacity_factor: float = 1.0, *, step_tokens: Integer | None = None) -> Drops:
    """The pairs lost if, in each step, an expert takes at most ceil(even share * `capacity_factor`)."""
    check_number("capacity_factor", capacity_factor)
    steps, factor = Steps(trace, step_tokens), float(capacity_factor)

    def capacity(counts: Tensor) -> Tensor:
        return expert_capacity(counts.sum(2), trace.num_experts, factor)

    def dropped(counts: Tensor) -> Tensor:
        return (counts - capacity(counts)[..., None]).clamp_(min=0).sum(2)

    return Drops(
        steps.numbers, trace.layers, factor, *steps.map(lambda counts: counts.sum(2), capacity, dropped)
    )


def _units(trace: RoutingTrace, ranks: Integer | None) -> tuple[str, int]:
    if ranks is None:
        return "expert", trace.num_experts
    if trace.num_experts % (number := as_int("ranks", ranks)):
        raise ValueError(
            f"ranks must divide the {trace.num_experts} experts, got {number}; for any other layout, use "
            "Placement.rank_loads"
        )
    return "rank", number


def _share_out(counts: Tensor, units: int) -> Tensor:
    return counts if counts.shape[2] == units else counts.unflatten(2, (units, -1)).sum(3)


def _steps(numbers: Tensor) -> str:
    return plural(len(numbers), "step")
