"""Pictures of what routers decide. Experts run along the x axis."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from moelab.checks import check_int
from moelab.experts.run import check_routing
from moelab.plots.style import INK, axes, expert_colors
from moelab.plots.traces import draw_loads, relative_load
from moelab.routing import Routing


def plot_routing(
    routing: Routing, num_experts: int, *, labels: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """A row for each token (at most 64), with its routing weights written in its experts' cells."""
    chosen, weights = _spread(routing, num_experts, 64)
    labels = [f"token {row}" for row in range(len(chosen))] if labels is None else labels
    if isinstance(labels, str) or len(labels) != len(chosen):
        raise ValueError(f"labels must be a list of {len(chosen)} names, one a token, got {labels!r:.80}")
    ax = axes(ax, (min(10, 2 + 0.8 * num_experts), 1.1 + 0.35 * len(chosen)))
    rows, experts = chosen.numpy().nonzero()
    colors = expert_colors(num_experts)
    ax.barh(rows, 0.94, 0.9, experts - 0.47, color=[colors[expert] for expert in experts.tolist()] or INK)
    if num_experts <= 40:  # beyond that the cells are narrower than a number
        for row, expert in chosen.nonzero().tolist():
            text, size = f"{weights[row, expert]:.2f}", 10.0
            if num_experts > 12:
                text, size = text.removeprefix("0"), 7.5
            note = ax.text(expert, row, text, ha="center", va="center", color=INK, size=size)
            note.set_in_layout(False)
    _label_axes(ax, labels, num_experts)
    ax.set_title("Routing weights")
    return ax


def plot_router_loads(routings: Mapping[str, Routing], num_experts: int, *, ax: Axes | None = None) -> Axes:
    """A row for each named routing: each expert's tokens, as a multiple of an even share."""
    if not isinstance(routings, Mapping) or not routings:
        raise TypeError(f"routings must be a non-empty dict of names to Routings, got {routings!r:.80}")
    counts = torch.stack([count_tokens(routing, num_experts) for routing in routings.values()])
    ax = axes(ax, (10, 1.3 + 0.3 * len(routings)))
    draw_loads(ax, relative_load(counts))
    _label_axes(ax, list(routings), num_experts)
    ax.set_title("Load on each expert")
    return ax


def count_tokens(routing: Routing, num_experts: int) -> Tensor:
    check_routing(routing)
    check_int("num_experts", num_experts)
    ids = routing.ids.cpu().long()
    return torch.bincount(ids[(ids >= 0) & (ids < num_experts)], minlength=num_experts)


def _spread(routing: Routing, num_experts: int, max_tokens: int) -> tuple[Tensor, Tensor]:
    """[T,K] -> [T,E]: whether each expert was chosen, and with what weight."""
    check_routing(routing)
    check_int("num_experts", num_experts)
    check_int("the number of tokens in routing", len(routing.ids), 1, max_tokens)
    matches = routing.ids.cpu().long()[..., None] == torch.arange(num_experts)
    return matches.any(1), routing.weights.detach().cpu().float()[..., None].where(matches, 0).sum(1)


def _label_axes(ax: Axes, rows: Sequence[str], num_experts: int) -> None:
    ax.set(xlabel="expert", xlim=(-0.5, num_experts - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
