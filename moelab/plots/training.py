"""Pictures of training runs, each a `RoutingTrace` with one step an update. Steps run along the x axis."""

import math
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import Tensor

from moelab.plots.arguments import check_named
from moelab.plots.style import ACCENT, WARNING, WIDTH, axes, even_line, whole_ticks
from moelab.plots.text import inches, set_legend, set_title
from moelab.plots.traces import draw_load_map, map_height
from moelab.traces import RoutingTrace, stats
from moelab.traces.display import expert_colors
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import check_trace

COLORS = [WARNING, ACCENT, *(expert_colors(38)[index] for index in (37, 15, 8, 26))]
MAX_POINTS = 500  # of one curve; a longer one is drawn as means of consecutive points

Losses = Mapping[str, Iterable[float] | Mapping[int, float]]
Curves = dict[str, tuple[Tensor, Tensor]]  # each run's steps and values


def plot_training(
    runs: Mapping[str, RoutingTrace], *, losses: Losses | None = None, ax: Axes | None = None
) -> Axes:
    """For each of up to 6 named runs, each step's busiest expert over the mean, averaged over the layers.

    `losses` maps a run's name to its loss in each step, or to a dict of step: loss. They are drawn in the
    lower half of `ax`'s place, on the figure's last Axes.
    """
    peaks = {name: peak.nanmean(dim=1) for name, peak in peaks_by_layer(runs).items()}
    curves = loss_curves(losses, peaks)
    ax = lowest = axes(ax, (WIDTH, 5 if curves else 3.2))
    lines = draw_peaks(ax, peaks)
    if curves:
        if (place := ax.get_subplotspec()) is None:
            raise ValueError("ax must be a subplot, which can be split for losses, got a free Axes")
        halves = place.subgridspec(2, 1)
        ax.set_subplotspec(halves[0])
        ax.set_xlabel("")
        lowest = axes(ax.figure.add_subplot(halves[1], sharex=ax))
        draw_curves(lowest, curves, list(runs), "Loss", "loss")
    set_legend(lowest, lines)
    return ax


def plot_load_by_step(trace: RoutingTrace, layer: Integer, *, ax: Axes | None = None) -> Axes:
    """Each expert's tokens in each step of one layer, as a multiple of an even share."""
    counts = layer_counts(_check_run("trace", trace), layer)
    ax = axes(ax, (WIDTH, map_height(trace.num_experts, 2.4)))
    draw_load_map(ax, counts, "step", range(len(counts)))
    set_title(ax, f"Load in layer {int(layer)}")
    return ax


def layer_counts(trace: RoutingTrace, layer: Integer) -> Tensor:
    """[steps,E]."""
    return stats.load(trace.select(layers=[layer])).counts[:, 0]


def peaks_by_layer(runs: Mapping[str, RoutingTrace]) -> dict[str, Tensor]:
    """Each run's [steps,L]: the busiest expert's load over the mean."""
    check_named("runs", runs, "traces", len(COLORS))
    balances = {name: stats.balance(_check_run(f"runs[{name!r:.40}]", run)) for name, run in runs.items()}
    return {name: balance.max / balance.mean for name, balance in balances.items()}


def loss_curves(losses: Losses | None, runs: Mapping[str, Any]) -> Curves:
    if losses is None:
        return {}
    if not isinstance(losses, Mapping):
        raise TypeError(f"losses must be a dict with the runs' names, or None, got {type(losses).__name__}")
    curves = {}
    for name, values in losses.items():
        if name not in runs:
            raise ValueError(f"losses must be named as the runs {reprlib.repr(list(runs))}, got {name!r:.40}")
        where = f"losses[{name!r:.40}]"
        try:
            with torch.no_grad():
                pairs = values.items() if isinstance(values, Mapping) else enumerate(values)
                points = [(step, float(loss)) for step, loss in pairs]
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"{where} must be a number for each step, or a dict by step, got {reprlib.repr(values)}"
            ) from None
        points = sorted((as_int(f"a step of {where}", step, 0), loss) for step, loss in points)
        table = torch.tensor(points, dtype=torch.float64).view(-1, 2)
        curves[name] = table[:, 0], table[:, 1]
    return curves


def draw_peaks(ax: Axes, peaks: Mapping[str, Tensor]) -> list[Line2D]:
    """Returns the lines for a legend."""
    curves = {name: (torch.arange(len(peak)).double(), peak) for name, peak in peaks.items()}
    return [*draw_curves(ax, curves, list(peaks), "Imbalance", "busiest / mean"), even_line(ax)]


def draw_curves(ax: Axes, curves: Curves, names: list[str], title: str, ylabel: str) -> list[Line2D]:
    """A curve's colour is that of its place in `names`."""
    lines = []
    for name, (steps, values) in curves.items():
        marker, color = "." if len(steps) <= 64 else None, COLORS[names.index(name)]
        lines += ax.plot(
            _thin(steps), _thin(values), color=color, marker=marker, linewidth=1.2, label=str(name)
        )
    ax.set(xlabel="step", ylabel=ylabel)
    set_title(ax, title)
    whole_ticks(ax.xaxis, 6 if inches(ax) > 2.4 else 2)
    return lines


def _thin(values: Tensor) -> Any:
    size = max(1, -(-len(values) // MAX_POINTS))
    return F.pad(values, (0, -len(values) % size), value=math.nan).view(-1, size).nanmean(dim=1).numpy()


def _check_run(name: str, trace: RoutingTrace) -> RoutingTrace:
    if not check_trace(trace, name).counts().any():
        raise ValueError(f"{name} must have some tokens that went to an expert, got {trace!r}")
    return trace
