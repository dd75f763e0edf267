"""Pictures of a `Placement` under a trace's traffic. Steps run along the x axis."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import FuncNorm

from moelab.placement import Placement
from moelab.plots import style
from moelab.plots.arguments import check_named
from moelab.plots.style import ACCENT, MUTED, WARNING, WIDTH, axes
from moelab.plots.text import inches, number_x, set_legend, set_title
from moelab.traces import RoutingTrace
from moelab.traces.display import expert_colors, relative_load
from moelab.traces.integers import Integer
from moelab.traces.trace import check_trace

# Most ranks are within twice the mean, so that range gets most of the colours.
LOADS, SHADES = (0, 1, 2, 4, 16), (0, 0.5, 0.75, 0.85, 1)
COLORBAR: dict = {"ticks": LOADS, "format": "%g", "extend": "max", "label": "rank's load / mean"}


def plot_placement(
    placement: Placement,
    trace: RoutingTrace,
    layer: Integer,
    *,
    step_tokens: Integer | None = None,
    colorbar: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Each rank's load in each step of one layer, over the step's mean, on a fixed scale from 0 to 16.

    With up to 16 ranks of up to 10 slots (fewer in a narrow panel), each row is labelled with its experts,
    and a star marks one that has replicas.
    """
    trace = check_trace(trace).select(layers=[layer])
    (layer,), score = trace.layers, _checked("placement", placement).score(trace, step_tokens=step_tokens)
    loads = relative_load(placement.rank_loads(trace, step_tokens=step_tokens)[:, 0])
    ax = axes(ax, (WIDTH, 3.2))
    scale = (lambda load: np.interp(load, LOADS, SHADES), lambda shade: np.interp(shade, SHADES, LOADS))
    image = style.heat_map(ax, loads.T, FuncNorm(scale, 0, LOADS[-1]))
    if colorbar:
        ax.figure.colorbar(image, ax=ax, pad=0.02, **COLORBAR)
    row = placement.layers.index(layer)
    held, replicas = placement.table[row].view(placement.ranks, -1).tolist(), placement.replicas()[row]
    if len(held) <= 16 and len(held[0]) <= min(10, 2 * inches(ax) - 1):
        names = [", ".join(f"{expert}{'*' * bool(replicas[expert] > 1)}" for expert in own) for own in held]
        ax.set_yticks(range(len(held)), names, fontsize=8)
        ax.set_ylabel("each rank's experts")
    else:
        style.whole_ticks(ax.yaxis, 5)
        ax.set_ylabel("rank")
    number_x(ax, "step", range(len(loads)))
    set_title(ax, f"Layer {layer}: score {score:.2f}")
    return ax


def plot_placement_scores(
    placements: Mapping[str, Placement],
    trace: RoutingTrace,
    *,
    step_tokens: Integer | None = None,
    ax: Axes | None = None,
) -> Axes:
    """For each named placement, each step's busiest rank over the mean, averaged over the trace's layers.

    The legend gives `Placement.score`. The last placement is drawn in blue.
    """
    check_named("placements", placements, "placements", 8)
    peaks = {
        name: _checked(f"placements[{name!r:.40}]", placement)._scores(trace, step_tokens)
        for name, placement in placements.items()
    }
    ax, lines = axes(ax, (WIDTH, 2.8)), []
    colors = [*[MUTED, WARNING, *expert_colors(13)[8:]][: len(peaks) - 1], ACCENT]
    for (name, peak), color in zip(peaks.items(), colors, strict=True):
        label = f"{name!s:.32}: {peak.nanmean():.2f}"
        marker = "." if len(peak) <= 64 else None
        lines += ax.plot(peak.nanmean(dim=1).numpy(), color=color, marker=marker, linewidth=1.2, label=label)
    number_x(ax, "step", range(len(peak)))
    ax.set_ylabel("busiest rank / mean")
    set_title(ax, "Step scores")
    set_legend(ax, [*lines, style.even_line(ax)], "beside")
    return ax


def _checked(name: str, placement: Placement) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"{name} must be a moelab.Placement, got {type(placement).__name__}")
    return placement
