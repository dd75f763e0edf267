"""Pictures of a `moelab.diff`."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes
from moelab.plots.traces import _check_trace, _label_axes
from moelab.traces import RoutingTrace
from moelab.traces.diff import RoutingDiff

_EDGES = np.logspace(-4, 1, 26)


def plot_diff(result: RoutingDiff, *, ax: Axes | None = None) -> Axes:
    """The share of tokens that flip in each layer, and the share that have flipped by then."""
    _check_result(result)
    ax = axes(ax, (7, 3.4))
    places = np.arange(len(result.layers))
    so_far = np.cumsum(result.to_dict()["first_flips"]) / len(result.differs)
    ax.plot(places, so_far, ".-", color=INK, label="in this layer or an earlier one")
    ax.bar(places, result.share.numpy(), color=ACCENT, label="in this layer")
    _label_axes(ax, result.layers)
    ax.set(ylabel="share of tokens", ylim=(0, 1.3 * so_far[-1] or 1), title="Tokens whose experts differ")
    ax.set_yticks([tick for tick in ax.get_yticks() if tick <= min(1.001, ax.get_ylim()[1])])
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(loc="upper left", frameon=False, ncols=2)
    return ax


def plot_flip_margins(result: RoutingDiff, trace: RoutingTrace, *, ax: Axes | None = None) -> Axes:
    """A histogram of `trace.margins()`, with the flips in red. `trace` is one of the two compared."""
    _check_result(result)
    _check_trace(trace)
    margins = trace.margins()
    if len(margins) != len(result.differs) or not set(result.layers) <= set(trace.layers):
        raise ValueError(f"trace must be one of the two that result compares, got {trace!r}")
    margins = margins[:, [trace.layers.index(layer) for layer in result.layers]]
    ax = axes(ax, (7, 3.4))
    for part, color, label in ((margins, MUTED, "all choices"), (margins[result.differs], WARNING, "flips")):
        part = part[~part.isnan()].to(torch.float64).clamp(_EDGES[0], _EDGES[-1])
        ax.stairs(np.histogram(part.numpy(), _EDGES)[0], _EDGES, fill=True, color=color, label=label)
    ax.set(xscale="log", xlim=(_EDGES[0], _EDGES[-1]), title="How close each choice was")
    ax.set(xlabel="margin in logits (the end bins hold all beyond them)", ylabel="(token, layer) pairs")
    ax.legend(loc="upper left", frameon=False)
    return ax


def _check_result(result: RoutingDiff) -> None:
    if not isinstance(result, RoutingDiff):
        raise TypeError(f"result must be what moelab.diff returns, got {type(result).__name__}")
