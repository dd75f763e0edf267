"""A trace's traffic between ranks, with controls."""

import ipywidgets
import torch
from matplotlib.figure import Figure

from moelab.layout import MAX_RANKS, MAX_TOP_K
from moelab.parallel.cost import fit_time_model
from moelab.parallel.modes import MODES
from moelab.parallel.traffic import count_traffic
from moelab.plots.communication import plot_traffic, plot_traffic_costs
from moelab.traces import RoutingTrace
from moelab.traces.files import TraceOrPath, open_trace
from moelab.widgets.controls import Panel, layer_slider, slider


def explore_traffic(
    trace_or_path: TraceOrPath, *, hidden: int, dtype: torch.dtype = torch.bfloat16
) -> ipywidgets.Widget:
    """One strategy's byte matrix beside the cost of each, with the whole trace as one step.

    `hidden` is the model's H. The controls are its `ranks`, `layer`, `strategy` and `cost` attributes.
    """
    return TrafficExplorer(open_trace(trace_or_path), hidden, dtype)


class TrafficExplorer(Panel):
    def __init__(self, trace: RoutingTrace, hidden: int, dtype: torch.dtype) -> None:
        count_traffic(trace, ranks=1, hidden=hidden, dtype=dtype, mode="TTP")  # it checks the arguments
        assert trace.ids is not None
        self._trace, self._hidden, self._dtype, self._model = trace, hidden, dtype, fit_time_model()
        self._strategies = [
            (mode, comm)
            for mode in MODES
            for comm in MODES[mode].strategies
            if comm != "one_sided" or trace.ids.shape[2] <= MAX_TOP_K
        ]
        most = min(trace.num_experts, MAX_RANKS)
        self.ranks = slider("ranks", min(2, most), most, min(8, most))
        self.layer = layer_slider(trace)
        self.strategy = ipywidgets.Dropdown(options=map(" ".join, self._strategies), description="matrix of")
        costs = [("bytes between ranks", "bytes"), ("buffer memory", "memory"), ("time (a model)", "time")]
        self.cost = ipywidgets.Dropdown(options=costs, description="compare")
        super().__init__([[self.ranks, self.layer], [self.strategy, self.cost]], (9.5, 3.8))

    def _draw(self, figure: Figure) -> None:
        setting = {"ranks": self.ranks.value, "layer": self.layer.value, "dtype": self._dtype}
        traffics = [
            count_traffic(self._trace, hidden=self._hidden, mode=mode, comm=comm, **setting)
            for mode, comm in self._strategies
        ]
        plot_traffic(traffics[self.strategy.index], ax=figure.add_axes((0.02, 0.14, 0.42, 0.77)))
        bars = figure.add_axes((0.63, 0.14, 0.35, 0.77))
        plot_traffic_costs(traffics, self.cost.value, model=self._model, ax=bars)
        bars.get_yticklabels()[self.strategy.index].set_fontweight("bold")
