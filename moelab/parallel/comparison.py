"""Every strategy's traffic and modelled time for one step, and which of them is fastest."""

import dataclasses
from typing import Any

import torch

from moelab.host import on_host
from moelab.layout import MAX_RANKS, MAX_TOP_K
from moelab.parallel.cost import Estimate, TimeModel, fit_time_model
from moelab.parallel.modes import MODES
from moelab.parallel.traffic import Traffic, count_traffic, format_bytes
from moelab.traces import RoutingTrace
from moelab.traces.integers import Integer, as_int
from moelab.traces.table import Table, plural
from moelab.traces.trace import ids_of, layer_index

MAX_TOKENS = 2**16  # a rank
TIE = 0.05  # just above the model's median error on held-out timings


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Strategies(Table):
    """What `compare_strategies` returns: the `step` that was counted, and a result for each strategy."""

    step: RoutingTrace
    traffics: list[Traffic]
    estimates: list[Estimate]

    @property
    def winners(self) -> list[str]:
        """The fastest strategy's name, or the names of all that are within 5% of it."""
        least = min(estimate.total_us for estimate in self.estimates)
        pairs = zip(self.traffics, self.estimates, strict=True)
        return [traffic.name for traffic, estimate in pairs if estimate.total_us <= (1 + TIE) * least]

    @property
    def verdict(self) -> str:
        """Who wins, by how much, and whether the model extrapolates."""
        by_name = dict(zip((traffic.name for traffic in self.traffics), self.estimates, strict=True))
        ranking = sorted(by_name, key=lambda name: by_name[name].total_us)
        winners, least = self.winners, by_name[ranking[0]].total_us
        text = f"{ranking[0]} wins, at {least:,.0f} µs."
        if len(winners) > 1:
            text = f"A tie, within {TIE:.0%} of {least:,.0f} µs: {', '.join(winners)}."
        if rest := ranking[len(winners) :]:
            text += f" Next is {rest[0]}, at {by_name[rest[0]].total_us:,.0f} µs."
        covered = [name for name, estimate in by_name.items() if estimate.fitted]
        return f"{text} The model extrapolates for all{''.join(f' but {name}' for name in covered)}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "strategy": [traffic.name for traffic in self.traffics],
            "nbytes": [traffic.nbytes for traffic in self.traffics],
            "buffer_bytes": [traffic.buffer_bytes for traffic in self.traffics],
            "total_us": [estimate.total_us for estimate in self.estimates],
            "fitted": [estimate.fitted for estimate in self.estimates],
        }

    def _summary(self) -> dict[str, Any]:
        columns = self.to_dict()
        return {
            "strategy": columns["strategy"],
            "between ranks": [*map(format_bytes, columns["nbytes"])],
            "buffers a rank": [*map(format_bytes, columns["buffer_bytes"])],
            "total µs": [*map(round, columns["total_us"])],
            "extrapolated": ["no" if fitted else "yes" for fitted in columns["fitted"]],
        }

    def _title(self) -> str:
        size = f"{plural(len(ids_of(self.step)), 'token')} on {plural(self.traffics[0].ranks, 'rank')}"
        return f"Layer {self.step.layers[0]}, {size}, by a model of GB200.\n{self.verdict}"


@on_host
def compare_strategies(
    trace: RoutingTrace,
    *,
    ranks: Integer,
    hidden: Integer,
    tokens: Integer | None = None,
    layer: Integer | None = None,
    dtype: torch.dtype = torch.bfloat16,
    model: TimeModel | None = None,
) -> Strategies:
    """`count_traffic` and a modelled time for each mode and strategy that can run one step of a layer.

    The step is the trace's first `ranks * tokens` tokens, repeated if there are too few, or else all of it.
    `model` is by default `fit_time_model()`. Attention and the experts' own work are not counted.
    """
    ids, ranks = ids_of(trace), as_int("ranks", ranks, 1, MAX_RANKS)
    place = 0 if layer is None else layer_index(trace.layers, layer)
    ids = ids[:, place : place + 1]
    if not isinstance(model, TimeModel | None):
        raise TypeError(f"model must be a result of fit_time_model, got {type(model).__name__}")
    if tokens is not None:
        ids = ids[torch.arange(ranks * as_int("tokens", tokens, 1, MAX_TOKENS)) % len(ids)]
    step = RoutingTrace.from_ids(ids, trace.num_experts, layers=[trace.layers[place]])
    traffics = [
        count_traffic(step, ranks=ranks, hidden=hidden, dtype=dtype, mode=name, comm=comm)
        for name, mode in MODES.items()
        if not mode.own_experts or ranks <= trace.num_experts
        for comm in mode.strategies
        if comm != "one_sided" or ids.shape[2] <= MAX_TOP_K
    ]
    return Strategies(step, traffics, [*map((model or fit_time_model()).estimate, traffics)])
