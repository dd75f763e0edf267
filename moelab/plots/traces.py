"""Pictures of a `RoutingTrace`. Layers run along the x axis in all of them."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import FuncNorm
from torch import Tensor

from moelab.plots.style import ACCENT, INK, MUTED, WARNING, WIDTH, axes, heat_map, label_y
from moelab.plots.text import inches, number_x, set_title
from moelab.traces import RoutingTrace
from moelab.traces.display import expert_colors, relative_load, top_experts
from moelab.traces.integers import Integer, as_int
from moelab.traces.trace import check_trace, ids_of


def plot_load(trace: RoutingTrace, *, ax: Axes | None = None) -> Axes:
    """Each expert's tokens in each layer, as a multiple of an even share."""
    counts = check_trace(trace).counts()
    ax = axes(ax, (WIDTH, map_height(trace.num_experts, 4)))
    draw_load_map(ax, counts, "layer", trace.layers)
    set_title(ax, "Load on each expert")
    return ax


def plot_path(trace: RoutingTrace, token: Integer, *, ax: Axes | None = None) -> Axes:
    """The experts that token number `token` visited. A dot's area is its share of the layer's weight."""
    one = one_token(trace, token)
    assert one.ids is not None
    ax = axes(ax, (WIDTH, 4))
    ids, (depth, top_k) = one.ids[0].long(), one.ids.shape[1:]
    weights = torch.ones(depth, top_k) if one.weights is None else one.weights[0].abs().nan_to_num()
    chosen = ids >= 0
    fractions = weights * chosen / (weights * chosen).sum(1, keepdim=True).clamp(min=1e-30)
    first = top_experts(one.ids[0], None if one.weights is None else one.weights[0]).float()
    which = "first" if one.weights is None else "heaviest"
    ax.plot(first.where(first >= 0, torch.nan), color=MUTED, linewidth=1, zorder=1)
    colors = expert_colors(trace.num_experts)
    ax.scatter(
        chosen.nonzero()[:, 0].numpy(),
        ids[chosen].numpy(),
        s=3 + fractions[chosen].numpy() * min(30 * top_k, 200) * min(1, 4.5 * inches(ax) / depth),
        c=[colors[expert] for expert in ids[chosen].tolist()],
        edgecolors=INK,
        linewidths=0.4,
        clip_on=False,
    )
    number_x(ax, "layer", trace.layers)
    label_y(ax, "expert", trace.num_experts)
    set_title(ax, f"Path of token {int(token)} (line: its {which} expert)")
    return ax


def plot_margins(trace: RoutingTrace, token: Integer, *, ax: Axes | None = None) -> Axes:
    """`trace.margins()` of one token. A red bar is a layer whose router passed over a higher logit."""
    margins = one_token(trace, token).margins()[0]
    ax = axes(ax, (WIDTH, 2))
    finite = margins.isfinite()
    colors = [WARNING if margin < 0 else ACCENT for margin in margins[finite]]
    ax.bar(finite.nonzero()[:, 0].numpy(), margins[finite].numpy(), color=colors or ACCENT)
    ax.axhline(0, color=INK, linewidth=0.8)
    number_x(ax, "layer", trace.layers)
    ax.set_ylabel(f"margin\n({margin_unit(trace)})")
    set_title(ax, f"Margins of token {int(token)}")
    return ax


def margin_unit(trace: RoutingTrace) -> str:
    return "logits" if trace.score_margins is None else "scores"


def map_height(rows: int, least: float) -> float:
    """Inches that give each of up to 1024 rows a pixel. With fewer, the one hot expert may not be drawn."""
    return max(least, min(rows, 1024) / 100 + 1)


def draw_loads(ax: Axes, loads: Tensor) -> None:
    """A heat map on a fixed scale, so that two pictures can be compared: blue is idle and red is busy.

    The scale is linear up to an even share, and ever more compressed from there to 32 times it.
    """
    reach = 1 - 32**-0.5
    to_color_and_back = (
        lambda load: np.minimum(load, 1) + (1 - np.maximum(load, 1) ** -0.5) / reach,
        lambda color: np.minimum(color, 1) * (1 - reach * np.clip(color - 1, 0, 1.2)) ** -2,
    )
    image = heat_map(ax, loads, FuncNorm(to_color_and_back, 0, 32))
    tall = ax.bbox.height > 1.8 * ax.figure.dpi
    ticks = [0, 0.5, 1, 2, 4, 8, 32] if tall else [0, 1, 4, 32]
    bar = ax.figure.colorbar(image, ax=ax, ticks=ticks, format="%g", extend="max", pad=0.02)
    bar.set_label("tokens / even share" if tall else "tokens /\neven share")


def draw_load_map(ax: Axes, counts: Tensor, column: str, numbers: Sequence[int], row: str = "expert") -> None:
    """`counts` is [columns,rows]. A column is a "layer" or a "step", and `numbers` has each one's."""
    draw_loads(ax, relative_load(counts if len(counts) else torch.zeros(1, counts.shape[1])).T)
    number_x(ax, column, numbers)
    label_y(ax, row, counts.shape[1])


def one_token(trace: RoutingTrace, token: Integer) -> RoutingTrace:
    token = as_int("token", token, 0, len(ids_of(trace)) - 1)
    return trace.select(tokens=[token])
