"""Pictures of what routers decide. Experts run along the x axis."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from torch import Tensor

from moelab.checks import check_int
from moelab.experts.arguments import check_routing
from moelab.plots.style import WIDTH, axes, boxes, text_color
from moelab.plots.text import inches, name_rows, number_x, set_title, wrap
from moelab.plots.traces import draw_loads
from moelab.routing import Routing
from moelab.traces.display import expert_colors, relative_load
from moelab.traces.integers import Integer, as_int
from moelab.traces.table import plural

MAX_GRID = 40  # experts that each get a column
_MAX_CHOSEN = 32  # fewer, as each of these columns needs a label of three digits


def plot_routing(
    routing: Routing, num_experts: Integer, *, labels: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """A row for each token (at most 64), with its routing weights written in its experts' cells.

    With over 40 experts, only those that some row chose get a column. If over 32 were chosen, each row lists
    its own as "expert: weight". Ids that mean "no expert" are not drawn, and the axis label counts them.
    In a panel too small for numbers, a cell's height shows its weight.
    """
    num_experts = as_int("num_experts", num_experts)
    chosen, weights = _spread(routing, num_experts, 64)
    labels = [f"token {row}" for row in range(len(chosen))] if labels is None else labels
    if isinstance(labels, str) or len(labels) != len(chosen):
        raise ValueError(f"labels must be a list of {len(chosen)} names, one a token, got {labels!r:.80}")
    shown = chosen.any(0) | (num_experts <= MAX_GRID)
    listed = num_experts > MAX_GRID and int(shown.sum()) > _MAX_CHOSEN
    places = (chosen if listed else shown.expand_as(chosen)).cumsum(1) - 1  # [T,E]: each cell's column
    columns = max(1, int(places.max()) + 1)
    width = WIDTH if num_experts > MAX_GRID else min(WIDTH, 2 + 0.8 * columns)
    ax = axes(ax, (width, 1.2 + (0.7 if listed and columns > 16 else 0.35) * len(chosen)))

    colors, cells, room = expert_colors(num_experts), chosen.nonzero().tolist(), inches(ax) / columns
    turned, tall = room < 0.28, ax.bbox.height / len(chosen) > 0.25 * ax.figure.dpi
    written = room > 0.075 and (tall or not turned)
    look: dict[str, Any] = dict(size=10 if room > (0.8 if listed else 0.4) else 8, rotation=90 * turned)
    for row, expert in cells if written else ():
        text = f"{weights[row, expert]:.2f}"
        if listed:
            text = f"{expert}: {text}" if turned or room > 0.6 else f"{expert}:\n{text}"
        column, color = int(places[row, expert]), text_color(colors[expert])
        ax.text(column, row, text, ha="center", va="center", color=color, in_layout=False, **look)
    x, y = places[chosen].numpy(), chosen.nonzero()[:, 0].numpy()
    half = 0.45 if written else 0.45 * (weights[chosen].abs() / weights.nan_to_num().abs().max()).numpy()
    fills = [colors[expert] for _, expert in cells]
    boxes(ax, x - 0.47, x + 0.47, y - half, y + half, facecolors=fills, linewidths=0, in_layout=False)

    _label_axes(ax, labels, columns)
    meaning = "expert"
    if listed:
        ax.set_xticks([])
        meaning = "each row's own experts, as expert: weight"
    elif num_experts > MAX_GRID:
        names = [str(expert) for expert in shown.nonzero()[:, 0].tolist()]
        every = math.ceil(0.13 / room)
        ax.set_xticks(range(len(names))[::every], names[::every], size=9, rotation=90 * turned)
        meaning = f"expert (only the {len(names)} of {num_experts:,} that were chosen)"
    ax.set_xlabel(wrap(ax, meaning + _left_out([routing], num_experts)))
    set_title(ax, "Routing weights")
    return ax


def plot_router_loads(
    routings: Mapping[str, Routing], num_experts: Integer, *, ax: Axes | None = None
) -> Axes:
    """A row for each named routing: each expert's tokens, as a multiple of an even share."""
    if not isinstance(routings, Mapping) or not routings:
        raise TypeError(f"routings must be a non-empty dict of names to Routings, got {routings!r:.80}")
    num_experts = as_int("num_experts", num_experts)
    counts = torch.stack([count_tokens(routing, num_experts) for routing in routings.values()])
    ax = axes(ax, (WIDTH, 1.6 + 0.3 * len(routings)))
    draw_loads(ax, relative_load(counts))
    _label_axes(ax, list(routings), num_experts)
    ax.set_xlabel(wrap(ax, "expert" + _left_out(routings.values(), num_experts)))
    set_title(ax, "Load on each expert")
    return ax


def count_tokens(routing: Routing, num_experts: int) -> Tensor:
    check_routing(routing)
    ids = routing.ids.cpu().long()
    return torch.bincount(ids[(ids >= 0) & (ids < num_experts)], minlength=num_experts)


def _spread(routing: Routing, num_experts: int, max_tokens: int) -> tuple[Tensor, Tensor]:
    """[T,K] -> [T,E]: whether each expert was chosen, and with what weight."""
    check_routing(routing)
    check_int("the number of tokens in routing", len(routing.ids), 1, max_tokens)
    matches = routing.ids.cpu().long()[..., None] == torch.arange(num_experts)
    return matches.any(1), routing.weights.detach().cpu().float()[..., None].where(matches, 0).sum(1)


def _left_out(routings: Iterable[Routing], num_experts: int) -> str:
    """A line for the axis label, since too small a `num_experts` would otherwise pass unnoticed."""
    count = sum(routing.ids.numel() - int(count_tokens(routing, num_experts).sum()) for routing in routings)
    return f"\nnot drawn: {plural(count, 'id')} outside 0 to {num_experts - 1}" if count else ""


def _label_axes(ax: Axes, rows: Sequence[str], columns: int) -> None:
    number_x(ax, "expert", range(columns))
    name_rows(ax, rows)
    ax.set_ylim(len(rows) - 0.5, -0.5)
