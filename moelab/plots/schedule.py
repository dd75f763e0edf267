"""The expert kernels' schedule: the sort, and the tiles."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from moelab.bench.tiles import TileCost
from moelab.checks import check_choice, check_int
from moelab.plots.style import ACCENT, INK, MUTED, WIDTH, axes, boxes, text_color
from moelab.plots.text import inches, narrow, set_legend, set_title
from moelab.traces.display import expert_colors
from moelab.traces.integers import Integer, as_int
from moelab.traces.table import plural

MAX_TILES, MAX_EXPERTS = 100_000, 65_536
MAX_DRAWN_PAIRS = 4096
PADDING: dict[str, Any] = {"facecolor": "white", "edgecolor": MUTED, "hatch": "////", "linewidth": 0}


def plot_schedule(
    schedule: Any, *, view: str = "tiles", num_experts: Integer | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the result of `moelab.tile_schedule`.

    Args:
        view: "tiles" stacks each expert's tiles and hatches their padding, for up to 100,000 tiles.
            "sort" joins each (token, expert) pair to its place in expert order, for up to 4,096 pairs.
        num_experts: E, so that idle experts after the last busy one are shown too.
    """
    if getattr(schedule, "_fields", None) != ("order", "expert", "start", "stop", "height"):
        raise TypeError(f"schedule must come from moelab.tile_schedule, got {type(schedule).__name__}")
    check_choice("view", view, ("tiles", "sort"))
    check_int("the number of tiles in schedule", len(schedule.expert), 0, MAX_TILES)
    if view == "sort":
        check_int(
            'the number of pairs in schedule, for view="sort",', len(schedule.order), 0, MAX_DRAWN_PAIRS
        )
    order, expert, start, stop, height = (field.long().cpu().numpy() for field in schedule)
    least = int(expert.max(initial=0)) + 1
    num_experts = least if num_experts is None else as_int("num_experts", num_experts, least, MAX_EXPERTS)
    colors = to_rgba_array(expert_colors(num_experts))
    if view == "sort":
        return _draw_sort(axes(ax, (WIDTH, 2.4)), order, expert.repeat(stop - start), colors)
    return _draw_tiles(axes(ax, (WIDTH, 3.2)), expert, stop - start, height, colors)


def draw_cost(ax: Axes, cost: TileCost) -> None:
    """The model's two times as bars. The longer one is the cost."""
    again: dict[str, Any] = PADDING | {"edgecolor": ACCENT, "hatch": "...."}
    ax.barh([1, 0], [cost.read_us, cost.useful_us], 0.7, color=ACCENT, label="needed")
    ax.barh(1, cost.reread_us, 0.7, cost.read_us, label="reread, or cached", **again)
    ax.barh(0, cost.padding_us, 0.7, cost.useful_us, label="padding", **PADDING)
    ax.set_yticks([1, 0], ["reading", "arithmetic"])
    ax.set_xlabel("microseconds")
    set_legend(ax, loc="beside")
    set_title(ax, repr(cost), loc="left")


def _draw_tiles(
    ax: Axes, expert: np.ndarray, rows: np.ndarray, height: np.ndarray, colors: np.ndarray
) -> Axes:
    below = height.cumsum() - height
    base = below - below[np.searchsorted(expert, expert)]  # the rows of the same expert's earlier tiles
    left, right = expert - 0.42, expert + 0.42
    boxes(ax, left, right, base, base + rows, facecolor=colors[expert], gid="rows")
    boxes(ax, left, right, base + rows, base + height, gid="padding", **PADDING)
    line = 0.7 if len(colors) <= 64 else 0.2
    boxes(ax, left, right, base, base + height, facecolor="none", edgecolor=INK, lw=line)
    # On a dark colour, the outlines would not show where one tile ends and the next begins.
    joins = (base > 0) & np.array([text_color(color) == "#ffffff" for color in colors])[expert]
    ax.hlines(base[joins], left[joins], right[joins], color="white", lw=1.5 * line, gid="joins")
    top = (1.7 if narrow(ax) else 1.15) * (base + height).max(initial=1)
    ax.set(xlim=(-0.7, len(colors) - 0.3), ylim=(0, top))
    ax.set(xlabel="expert", ylabel="rows (pairs)")
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 8, 10]))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 1.6, 3.2, 6.4, 10]))
    wasted = (height - rows).sum() / max(height.sum(), 1)
    tiles = plural(len(rows), "tile")
    set_title(ax, f"{plural(rows.sum(), 'pair')} in {tiles}: {wasted:.0%} padding")
    key = [Patch(facecolor="none", edgecolor=INK, label="one tile"), Patch(label="padding", **PADDING)]
    set_legend(ax, key, "upper right", ncols=1 if narrow(ax) else 2, borderaxespad=0)
    return ax


def _draw_sort(ax: Axes, order: np.ndarray, expert: np.ndarray, colors: np.ndarray) -> Axes:
    each = inches(ax) / (order.max(initial=0) + 1)
    place, few = np.arange(len(order)), each > 0.28
    for x, y, name in ((order, 1.0, "unsorted"), (place, 0.0, "sorted")):
        style = {"facecolor": colors[expert], "edgecolor": "white", "lw": 2 if few else 0}
        boxes(ax, x - 0.5, x + 0.5, y - 0.16, y + 0.16, gid=name, **style)
        for at, pair, e in zip(x, order, expert, strict=True) if few else ():
            label = f"pair {pair}\nexpert {e}" if each > 0.62 else f"{pair}\ne{e}"
            ax.text(float(at), y, label, ha="center", va="center", color=text_color(colors[e]), fontsize=9)
    paths = [np.array([(source, 0.84), (target, 0.16)]) for source, target in zip(order, place, strict=True)]
    ax.add_collection(LineCollection(paths, colors=colors[expert], linewidths=2 if few else 0.7))
    ax.set(xlim=(-0.5, order.max(initial=0) + 0.5), ylim=(-0.2, 1.2), xticks=[])
    ax.set_yticks([1, 0], ["token\norder", "expert\norder"])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    set_title(ax, f"Sorting {plural(len(order), 'pair')}; the colour is the expert")
    return ax
