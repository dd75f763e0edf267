"""Training runs side by side, with a slider over the steps."""

import functools
from collections.abc import Mapping

import ipywidgets
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from moelab.plots.style import INK, WIDTH, axes, boxes, even_line, whole_ticks
from moelab.plots.text import set_legend, set_title
from moelab.plots.training import Losses, draw_curves, draw_peaks, layer_counts, loss_curves, peaks_by_layer
from moelab.traces import RoutingTrace
from moelab.traces.display import expert_colors, relative_load
from moelab.widgets.controls import Panel, layer_slider, slider

MAX_EXPERTS = 512


def explore_training(runs: Mapping[str, RoutingTrace], *, losses: Losses | None = None) -> ipywidgets.Widget:
    """Each run's expert loads in one step and layer, above that layer's curves. See `plots.plot_training`.

    The runs must have the same layers, and at most 512 experts. The controls are its `step` and `layer`
    attributes, and `loads` holds each run's [steps,E] in that layer, where 1 is an even share.
    """
    return TrainingExplorer(runs, losses)


class TrainingExplorer(Panel):
    def __init__(self, runs: Mapping[str, RoutingTrace], losses: Losses | None) -> None:
        self._peaks, self._losses = peaks_by_layer(runs), loss_curves(losses, runs)
        self._runs, first = dict(runs), next(iter(runs.values()))
        for name, run in runs.items():
            if run.layers != first.layers:
                raise ValueError(
                    f"runs[{name!r:.40}] must have the first run's layers {first.layers}, got {run.layers}"
                )
            if run.num_experts > MAX_EXPERTS:
                raise ValueError(f"runs[{name!r:.40}] must have at most {MAX_EXPERTS} experts, got {run!r}")
        self._loads = functools.lru_cache(1)(self._layer_loads)
        last = max(map(len, self._peaks.values())) - 1
        self.step, self.layer = slider("step", 0, last, last), layer_slider(first)
        self.step.layout.width = "min(100%, 600px)"
        super().__init__([[self.step, self.layer] if len(first.layers) > 1 else [self.step]], (WIDTH, 5.2))

    def _layer_loads(self, layer: int) -> dict[str, Tensor]:
        return {name: relative_load(layer_counts(run, layer)) for name, run in self._runs.items()}

    def _update(self) -> None:
        self.loads = self._loads(self.layer.value)

    def _draw(self, figure: Figure) -> None:
        peaks = {name: peak[:, self.layer.index] for name, peak in self._peaks.items()}
        top = 1.05 * max(2.0, *(float(peak.nan_to_num().max()) for peak in peaks.values()))
        grid = figure.add_gridspec(1, len(peaks), left=0.1, right=0.98, bottom=0.66, top=0.92, wspace=0.12)
        for index, (name, loads) in enumerate(self.loads.items()):
            ax = axes(figure.add_subplot(grid[index]))
            _draw_bars(ax, loads, self.step.value, top)
            set_title(ax, _shorten(str(name)))
            if index:
                ax.set_yticks([])
        figure.axes[0].set_ylabel("tokens / even share")

        columns = 2 if self._losses else 1
        grid = figure.add_gridspec(1, columns, left=0.1, right=0.98, bottom=0.23, top=0.51, wspace=0.28)
        curves = [axes(figure.add_subplot(grid[column])) for column in range(columns)]
        lines = draw_peaks(curves[0], peaks)
        if self._losses:
            curves[1].sharex(curves[0])
            draw_curves(curves[1], self._losses, list(peaks), "Loss", "loss")
        for ax in curves:
            ax.axvline(self.step.value, color=INK, linewidth=0.8)
        # A figure's own legend would outlast the Axes, which are replaced on each redraw.
        place: dict = dict(loc="upper center", bbox_to_anchor=(0.5, 0.15), bbox_transform=figure.transFigure)
        for line in lines:
            line.set_label(_shorten(str(line.get_label())))
        set_legend(curves[-1], lines, ncols=3, **place)


def _shorten(name: str, size: int = 18) -> str:
    """Keeps both ends, since runs' names often differ only in the last characters."""
    return name if len(name) <= size else f"{name[: size // 2 - 1]}…{name[-size // 2 :]}"


def _draw_bars(ax: Axes, loads: Tensor, step: int, top: float) -> None:
    experts = loads.shape[1]
    if step >= len(loads) or loads[step].isnan().any():
        note = "run ended" if step >= len(loads) else "no tokens"
        ax.text(0.5, 0.7, note, ha="center", fontsize=9, transform=ax.transAxes)
    else:
        x, half = np.arange(experts), 0.4 if experts <= 32 else 0.5
        boxes(ax, x - half, x + half, 0, loads[step].numpy(), color=expert_colors(experts), linewidth=0.5)
    even_line(ax)
    ax.set(xlabel="expert", xlim=(-0.6, experts - 0.4), ylim=(0, top))
    whole_ticks(ax.xaxis, 8 if experts <= 8 else 2)
