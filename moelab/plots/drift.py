"""Pictures of a `moelab.diff`."""

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from moelab.plots.arguments import check_result
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, WIDTH, axes
from moelab.plots.text import inches, number_x, set_legend, set_title, wrap
from moelab.plots.traces import margin_unit
from moelab.traces import RoutingTrace
from moelab.traces.diff import RoutingDiff
from moelab.traces.trace import check_trace

_EDGES = np.logspace(-4, 1, 26)


def plot_diff(result: RoutingDiff, *, ax: Axes | None = None) -> Axes:
    """The share of tokens that flip in each layer, and the share that have flipped by then."""
    check_result("result", result, RoutingDiff, "moelab.diff")
    ax = axes(ax, (WIDTH, 3.4))
    places = np.arange(len(result.layers))
    so_far = np.cumsum(result.to_dict()["first_flips"]) / len(result.differs)
    ax.plot(places, so_far, ".-", color=INK, label="so far")
    ax.bar(places, result.share.numpy(), color=ACCENT, label="in this layer")
    number_x(ax, "layer", result.layers)
    ax.set(ylabel="share of tokens", ylim=(0, 1.4 * so_far[-1] or 1))
    set_title(ax, "Tokens whose experts differ" if so_far[-1] else "No token's experts differ")
    ax.set_yticks([tick for tick in ax.get_yticks() if tick <= min(1.001, ax.get_ylim()[1])])
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    set_legend(ax, loc="upper left")
    return ax


def plot_flip_margins(result: RoutingDiff, trace: RoutingTrace, *, ax: Axes | None = None) -> Axes:
    """A histogram of `trace.margins()`, with the flips in red. `trace` is one of the two compared.

    Logit margins below 0, which a selection bias or groups give, are no near ties: they are left out.
    """
    check_result("result", result, RoutingDiff, "moelab.diff")
    margins = check_trace(trace).margins()
    margins = margins[:, [trace.layers.index(layer) for layer in result.layers if layer in trace.layers]]
    if margins.shape != result.differs.shape or not any(
        known is not None and torch.allclose(margins[result.differs], known, rtol=0, atol=0, equal_nan=True)
        for known in (result.margins_a, result.margins_b)
    ):
        raise ValueError(f"trace must be one of the two that result compares, got {trace!r}")
    ax = axes(ax, (WIDTH, 3.4))
    for part, color, label in ((margins, MUTED, "all"), (margins[result.differs], WARNING, "flips")):
        part = part[part >= 0].to(torch.float64).clamp(_EDGES[0], _EDGES[-1])
        ax.stairs(np.histogram(part.numpy(), _EDGES)[0], _EDGES, fill=True, color=color, label=label)
    ax.set(xscale="log", xlim=(_EDGES[0], _EDGES[-1]), ylim=(0, 1.3 * ax.get_ylim()[1]))
    ax.set_xticks(_EDGES[:: 5 if inches(ax) > 2 else 10])
    set_title(ax, "How close each choice was")
    ax.set_xlabel(wrap(ax, f"margin in {margin_unit(trace)} (the end bins hold all beyond them)"))
    ax.set_ylabel("(token, layer) pairs")
    if negative := int((margins < 0).sum()):
        set_title(
            ax,
            "Margins do not say how close these choices were.\n"
            f"Left out: {negative:,} negative margins, {int((margins[result.differs] < 0).sum()):,} at flips",
        )
    set_legend(ax, loc="upper left")
    return ax
