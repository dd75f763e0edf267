"""Pictures of the results of `moelab.stats`."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from moelab.plots import style
from moelab.plots.arguments import check_result
from moelab.plots.style import ACCENT, INK, WARNING, WIDTH, axes, label_y, whole_ticks
from moelab.plots.text import name_rows, number_x, set_title
from moelab.plots.traces import draw_load_map, map_height
from moelab.traces.integers import Integer
from moelab.traces.stats.neighbours import Repetition
from moelab.traces.stats.steps import Balance, Drops, Load
from moelab.traces.stats.tokens import Coactivation, Specialization
from moelab.traces.stats.totals import DeadExperts, Entropy
from moelab.traces.trace import layer_index

_LABELS = 20  # rows of a specialisation map


def plot_stats(result: Any, layer: Integer | None = None, *, ax: Axes | None = None) -> Axes:
    """Any result of `moelab.stats`.

    Balance and drops are drawn by layer, or by step in one `layer`. Load, co-activation and specialisation
    are maps of one `layer`, by default the middle one. The others are drawn by layer.
    """
    if type(result) not in _DRAW:
        raise TypeError(f"result must come from a function of moelab.stats, got {type(result).__name__}")
    index = None if layer is None else layer_index(result.layers, layer)
    if index is None and isinstance(result, Load | Coactivation | Specialization):
        index = len(result.layers) // 2
    if isinstance(result, Coactivation):
        height = map_height(result.counts.shape[2], 4.6)
        ax = axes(ax, (min(WIDTH, height + 1.4), height))
    else:
        ax = axes(ax, (WIDTH, map_height(result.counts.shape[2], 3.2) if isinstance(result, Load) else 3.2))
    _DRAW[type(result)](ax, result, index)
    return ax


def plot_repetition(result: Repetition, *, ax: Axes | None = None) -> Axes:
    """The share of its experts that a token keeps from the one before, beside what chance would give."""
    check_result("result", result, Repetition, "moelab.stats.repetition")
    return plot_stats(result, ax=ax)


def _load(ax: Axes, load: Load, index: int) -> None:
    draw_load_map(ax, load.counts[:, index], "step", load.steps.tolist(), load.unit)
    set_title(ax, f"Load on each {load.unit} in layer {load.layers[index]}")


def _balance(ax: Axes, balance: Balance, index: int | None) -> None:
    factor = balance.max / balance.mean
    if index is None:
        if len(factor):
            low, high = torch.stack([each.nanquantile(each.new_tensor([0.1, 0.9])) for each in factor.T]).T
            ax.vlines(range(len(low)), low, high, color=ACCENT, alpha=0.35, linewidth=4)
        ax.plot(factor.nanmean(0), "o", color=ACCENT, markersize=4)
        number_x(ax, "layer", balance.layers)
        set_title(ax, "Balance: the mean, and the middle 80% of steps")
    else:
        _by_step(ax, balance.steps, factor[:, index])
        set_title(ax, f"Balance in layer {balance.layers[index]}")
    style.even_line(ax)
    ax.set_ylabel(f"busiest {balance.unit} / mean")


def _drops(ax: Axes, drops: Drops, index: int | None) -> None:
    if index is None:
        _bars(ax, drops.layers, drops.dropped.sum(0) / drops.pairs.sum(0))
    else:
        _by_step(ax, drops.steps, drops.dropped[:, index] / drops.pairs[:, index])
    where = "" if index is None else f" in layer {drops.layers[index]}"
    set_title(ax, f"Drops{where} at capacity factor {drops.capacity_factor:g}")
    ax.set(ylabel="pairs dropped", ylim=(0, max(0.01, ax.get_ylim()[1])))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _entropy(ax: Axes, entropy: Entropy, index: int | None) -> None:
    _bars(ax, entropy.layers, entropy.effective_experts, index)
    style.even_line(ax, entropy.num_experts)
    set_title(ax, "Load entropy (dashes: even)")
    ax.set(ylabel="effective experts", ylim=(0, entropy.num_experts * 1.05))


def _repetition(ax: Axes, result: Repetition, index: int | None) -> None:
    _bars(ax, result.layers, result.share, index)
    ax.plot(result.chance, "_--", color=INK, linewidth=1)
    set_title(ax, "Experts kept from the token before (dashes: chance)")
    ax.set(ylabel="share of a token's experts", ylim=(0, max(0.01, ax.get_ylim()[1])))
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def _dead(ax: Axes, dead: DeadExperts, index: int | None) -> None:
    _bars(ax, dead.layers, dead.dead.sum(1), index)
    got = f"at most {dead.threshold:g} of an even share" if dead.threshold else "no tokens"
    set_title(ax, f"Experts with {got}")
    ax.set(ylabel="experts", ylim=(0, max(1, int(dead.dead.sum(1).max())) * 1.1))
    whole_ticks(ax.yaxis)
    if not dead.dead.any():
        ax.text(0.5, 0.5, "none", transform=ax.transAxes, ha="center", color=INK)


def _coactivation(ax: Axes, result: Coactivation, index: int) -> None:
    rows = slice(index, index + 1)
    values = Coactivation(result.layers[rows], result.tokens[rows], result.counts[rows]).correlation[0]
    most = float(values.fill_diagonal_(torch.nan).nan_to_num().abs().max())
    limit = next((limit for limit in (0.1, 0.2, 0.5) if most <= 1.5 * limit), 1)
    _expert_map(ax, values, limit, "correlation")
    set_title(ax, f"Experts that fire together in layer {result.layers[index]}")
    label_y(ax, "expert", len(values))


def _specialization(ax: Axes, result: Specialization, index: int) -> None:
    one = Specialization(result.layers[index : index + 1], result.labels, result.counts[index : index + 1])
    shown = one.counts[0].sum(1).argsort(descending=True, stable=True)[:_LABELS].sort().values
    values = one.lift[0, shown].log2().clamp(min=-9)
    values = values if len(values) else torch.full((1, values.shape[1]), torch.nan)
    bar = _expert_map(ax, values, 2, "lift (1: no preference)")
    bar.set_ticklabels(["1/4", "1/2", "1", "2", "4"])
    name_rows(ax, [result.labels[row] for row in shown.tolist()])
    some = f"\n(the {_LABELS} commonest of {len(result.labels):,})" if len(result.labels) > _LABELS else ""
    set_title(ax, f"Experts by label in layer {result.layers[index]}{some}")


def _expert_map(ax: Axes, values: Tensor, limit: float, label: str) -> Any:
    """Returns its colour bar, which runs from -`limit` to `limit`."""
    image = style.heat_map(ax, values, Normalize(-limit, limit))
    ticks = [-limit, -limit / 2, 0, limit / 2, limit]
    bar = ax.figure.colorbar(image, ax=ax, ticks=ticks, extend="both", pad=0.02, label=label)
    number_x(ax, "expert", range(values.shape[1]))
    return bar


def _bars(ax: Axes, layers: Sequence[int], heights: Tensor, marked: int | None = None) -> None:
    colors = [WARNING if index == marked else ACCENT for index in range(len(layers))]
    ax.bar(range(len(layers)), heights.nan_to_num(0).numpy(), color=colors)
    number_x(ax, "layer", layers)


def _by_step(ax: Axes, steps: Tensor, values: Tensor) -> None:
    ax.plot(values, color=ACCENT, linewidth=1, marker="o", markersize=3 if len(steps) <= 100 else 1)
    number_x(ax, "step", steps.tolist())


_DRAW: dict[type, Any] = {
    Load: _load,
    Balance: _balance,
    Drops: _drops,
    Entropy: _entropy,
    DeadExperts: _dead,
    Repetition: _repetition,
    Coactivation: _coactivation,
    Specialization: _specialization,
}
