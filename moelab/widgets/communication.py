"""A trace's traffic between ranks, with controls."""

import ipywidgets
import torch
from matplotlib.figure import Figure

from moelab.layout import MAX_RANKS
from moelab.parallel.comparison import compare_strategies
from moelab.parallel.cost import fit_time_model
from moelab.plots.communication import plot_traffic, plot_traffic_costs
from moelab.plots.style import WIDTH
from moelab.traces import RoutingTrace
from moelab.traces.files import TraceOrPath, open_trace
from moelab.widgets.controls import Panel, layer_slider, slider, steps


def explore_traffic(
    trace_or_path: TraceOrPath,
    *,
    hidden: int,
    dtype: torch.dtype = torch.bfloat16,
    ranks: int | None = None,
    tokens: int | None = None,
    layer: int | None = None,
) -> ipywidgets.Widget:
    """The winner of `compare_strategies`, each strategy's cost, and the byte matrix of one.

    `hidden` is the model's H. The controls are its `ranks`, `tokens` and `layer` attributes, which start at
    those arguments, and `strategy` and `cost`. `compared` is the result shown.
    """
    return TrafficExplorer(open_trace(trace_or_path), hidden, dtype, ranks, tokens, layer)


class TrafficExplorer(Panel):
    def __init__(
        self,
        trace: RoutingTrace,
        hidden: int,
        dtype: torch.dtype,
        ranks: int | None,
        tokens: int | None,
        layer: int | None,
    ) -> None:
        self._trace, self._hidden, self._dtype, self._model = trace, hidden, dtype, fit_time_model()
        most = min(trace.num_experts, MAX_RANKS)
        ranks = min(8, most) if ranks is None else ranks
        compare_strategies(trace, ranks=ranks, hidden=hidden, tokens=tokens, layer=layer)  # it checks them
        self.ranks = slider("ranks", min(2, most, ranks), max(most, ranks), ranks)
        counts = sorted({*(2**power for power in range(15)), tokens or 1})
        self.tokens = steps(
            "tokens a rank", [("whole trace", 0), *((str(n), n) for n in counts)], tokens or 0
        )
        self.tokens.style.description_width = "initial"
        self.layer = layer_slider(trace)
        if layer is not None:
            self.layer.value = layer
        self.strategy = ipywidgets.Dropdown(description="matrix of")
        costs = [("time (a model)", "time"), ("bytes between ranks", "bytes"), ("buffer memory", "memory")]
        self.cost = ipywidgets.Dropdown(options=costs, description="compare")
        self.caption = ipywidgets.HTML()
        controls = [self.ranks, self.tokens, self.layer, self.cost, self.strategy]
        for control in controls:
            control.layout.width = "250px"  # two abreast in a 720 px window
        super().__init__([controls], (WIDTH, 6.2), above=[self.caption])

    def _update(self) -> None:
        self.compared = compare_strategies(
            self._trace, ranks=self.ranks.value, hidden=self._hidden, tokens=self.tokens.value or None,
            layer=self.layer.value, dtype=self._dtype, model=self._model,
        )  # fmt: skip
        names, chosen = tuple(traffic.name for traffic in self.compared.traffics), self.strategy.value
        if names != self.strategy.options:
            self.strategy.options = names
            self.strategy.value = chosen if chosen in names else names[0]
        # Of fixed height, so that the picture stays still.
        self.caption.value = f'<div style="line-height:1.5;min-height:4.5em">{self.compared.verdict}</div>'

    def _draw(self, figure: Figure) -> None:
        traffics = self.compared.traffics
        plot_traffic(traffics[self.strategy.index], ax=figure.add_axes((0.2, 0.08, 0.58, 0.43)))
        bars = figure.add_axes((0.22, 0.66, 0.75, 0.28))
        plot_traffic_costs(traffics, self.cost.value, model=self._model, ax=bars)
        bars.get_yticklabels()[self.strategy.index].set_fontweight("bold")
