"""The expert kernels in pictures: their schedule, and their measured speed."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator

from moelab.bench.results import FORMAT
from moelab.bench.tables import OURS, Cell, Results
from moelab.checks import check_choice, check_int
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes, expert_colors, text_color
from moelab.traces.integers import Integer, as_int

__all__ = ["plot_dense_vs_grouped", "plot_roofline", "plot_schedule", "plot_speedups"]

MAX_TILES, MAX_EXPERTS = 100_000, 65_536
MAX_LABELLED_PAIRS, MAX_DRAWN_PAIRS = 32, 4096
PADDING: dict[str, Any] = {"facecolor": "white", "edgecolor": MUTED, "hatch": "////", "linewidth": 0}
ROUTING_MARKS = {"uniform": ("o", ACCENT), "recorded": ("s", "#e08214"), "skewed": ("^", "#1b7837")}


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
        return _draw_sort(axes(ax, (9, 2.4)), order, expert.repeat(stop - start), colors)
    return _draw_tiles(axes(ax, (9, 3.5)), expert, stop - start, height, colors)


def _draw_tiles(
    ax: Axes, expert: np.ndarray, rows: np.ndarray, height: np.ndarray, colors: np.ndarray
) -> Axes:
    below = height.cumsum() - height
    base = below - below[np.searchsorted(expert, expert)]  # the rows of the same expert's earlier tiles
    left, right = expert - 0.42, expert + 0.42
    ax.add_collection(_boxes(left, right, base, base + rows, facecolor=colors[expert], gid="rows"))
    ax.add_collection(_boxes(left, right, base + rows, base + height, gid="padding", **PADDING))
    line = 0.7 if len(colors) <= 64 else 0.2
    ax.add_collection(_boxes(left, right, base, base + height, facecolor="none", edgecolor=INK, lw=line))
    # On a dark colour, the outlines would not show where one tile ends and the next begins.
    joins = (base > 0) & np.array([text_color(color) == "#ffffff" for color in colors])[expert]
    ax.hlines(base[joins], left[joins], right[joins], color="white", lw=1.5 * line, gid="joins")
    ax.set(xlim=(-0.7, len(colors) - 0.3), ylim=(0, 1.15 * (base + height).max(initial=1)))
    ax.set(xlabel="expert", ylabel="rows: (token, expert) pairs")
    ax.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 4, 8, 10]))
    ax.yaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 1.6, 3.2, 6.4, 10]))
    wasted = (height - rows).sum() / max(height.sum(), 1)
    ax.set_title(
        f"{rows.sum():,} pairs in {len(rows):,} tiles: {wasted:.0%} of the computed rows are padding"
    )
    key = [Patch(facecolor="none", edgecolor=INK, label="one tile"), Patch(label="padding", **PADDING)]
    ax.legend(handles=key, loc="upper right", ncols=2, frameon=False, borderaxespad=0)
    return ax


def _draw_sort(ax: Axes, order: np.ndarray, expert: np.ndarray, colors: np.ndarray) -> Axes:
    place, few = np.arange(len(order)), order.max(initial=0) < MAX_LABELLED_PAIRS
    for x, y, name in ((order, 1.0, "unsorted"), (place, 0.0, "sorted")):
        ends = np.full(len(x), y - 0.16), np.full(len(x), y + 0.16)
        style = {"facecolor": colors[expert], "edgecolor": "white", "lw": 2 if few else 0}
        ax.add_collection(_boxes(x - 0.5, x + 0.5, *ends, gid=name, **style))
        for at, pair, e in zip(x, order, expert, strict=True) if few else ():
            label = f"pair {pair}\nexpert {e}" if order.max() < 12 else f"{pair}\ne{e}"
            ax.text(float(at), y, label, ha="center", va="center", color=text_color(colors[e]), fontsize=9)
    paths = [np.array([(source, 0.84), (target, 0.16)]) for source, target in zip(order, place, strict=True)]
    ax.add_collection(LineCollection(paths, colors=colors[expert], linewidths=2 if few else 0.7))
    ax.set(xlim=(-0.5, order.max(initial=0) + 0.5), ylim=(-0.2, 1.2), xticks=[])
    ax.set_yticks([1, 0], ["in token order", "in expert order"])
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.set_title(f"Sorting {len(order):,} (token, expert) pairs; the colour is the expert")
    return ax


def _boxes(left: Any, right: Any, bottom: Any, top: Any, **style: Any) -> PolyCollection:
    corners = np.array([(left, bottom), (right, bottom), (right, top), (left, top)])
    return PolyCollection(list(corners.transpose(2, 0, 1)), **style)


def plot_roofline(results: Results, *, routing: str | None = None, ax: Axes | None = None) -> Axes:
    """Useful operations a second against operations per byte, under the ceilings measured in that run.

    `results` comes from `moelab.bench.load_results`. `routing` defaults to the run's first.
    """
    cells = _select(_cells(results, "experts"), "routing", routing)
    ax = axes(ax, (8, 4.5))
    bandwidth, peak = results["rates"]["bytes_per_s"] / 1e12, results["rates"]["flops_per_s"] / 1e12
    intensity = [cell["flops"] / cell["bytes"] for cell in cells]
    ridge = peak / bandwidth
    roof = np.array([min(*intensity, ridge) / 1.6, ridge, max(*intensity, ridge) * 1.6])
    label = f"ceiling: copy {bandwidth:.3g} TB/s, GEMM {peak:.3g} TFLOP/s"
    ax.loglog(roof, np.minimum(bandwidth * roof, peak), color=INK, lw=1.2, label=label)
    labelled: list[float] = []
    for index, shape in enumerate(_distinct(cells, "shape")):
        mine = sorted(_select(cells, "shape", shape), key=lambda cell: cell["tokens"])
        x, flops = [c["flops"] / c["bytes"] for c in mine], np.array([c["flops"] for c in mine])
        color = f"C{index}"
        ax.plot(x, flops / _times(mine, OURS) / 1e6, "o", color=color, ms=5, label=shape)
        rival = np.array([_times([c], c["fastest_peer"])[0] for c in mine])
        ax.plot(x, flops / rival / 1e6, "x", color=color, ms=5)
        for at, cell in zip(x, mine, strict=True):
            if all(abs(np.log(at / other)) > 0.3 for other in labelled):
                labelled.append(at)
                spot, text = (at, min(bandwidth * at, peak)), str(cell["tokens"])
                ax.annotate(text, spot, (0, 8), textcoords="offset points", ha="center", color=color, size=9)
    keys = [("o", "moelab"), ("x", "fastest peer")]
    marks = [Line2D([], [], color=INK, marker=marker, ms=5, ls="", label=name) for marker, name in keys]
    _legend(ax, [*ax.get_legend_handles_labels()[0], *marks], loc="lower right")
    ax.margins(0.06, 0.1)
    ax.set(xlabel="operations per byte that must move", ylabel="useful TFLOP/s")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_major_formatter("{x:g}")
    return _title(ax, f"Roofline, {cells[0]['routing']} routing; the numbers are tokens", results)


def plot_speedups(results: Results, *, ax: Axes | None = None) -> Axes:
    """moelab's speed-up over the fastest correct peer in each cell of a run, one marker for each routing."""
    cells = _cells(results, "experts")
    ax = axes(ax, (9, 4.5))
    places: dict[tuple[str, int], float] = {}
    for index, shape in enumerate(_distinct(cells, "shape")):
        tokens, first = sorted(_distinct(_select(cells, "shape", shape), "tokens")), len(places) + index / 2
        places |= {(shape, count): first + step for step, count in enumerate(tokens)}
        if index % 2:
            ax.axvspan(first - 0.75, first + len(tokens) - 0.25, color=MUTED, alpha=0.12, lw=0)
        middle = first + (len(tokens) - 1) / 2
        ax.text(
            middle, 0.98, shape, transform=ax.get_xaxis_transform(), ha="center", va="top", parse_math=False
        )
    routings = _distinct(cells, "routing")
    for index, routing in enumerate(routings):
        mine, mean = _select(cells, "routing", routing), results["summary"][routing]["geomean"]
        x = [places[c["shape"], c["tokens"]] + 0.2 * (index - (len(routings) - 1) / 2) for c in mine]
        y = np.array([c["speedup"] for c in mine], dtype=float)
        marker, color = ROUTING_MARKS.get(routing, ("o", INK))
        ax.vlines(x, 1, y, color=color, lw=0.8)
        ax.plot(x, y, marker, color=color, ms=5, label=f"{routing}: {mean:.2f}x" if mean else routing)
    ax.axhline(1, color=INK, lw=1)
    ax.margins(0.02, 0.15)
    ax.set_xticks(list(places.values()), [str(count) for _, count in places], fontsize=9)
    ax.set(xlabel="tokens", ylabel="peer's time / moelab's")
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14), "ncols": 3}
    _legend(ax, ax.get_legend_handles_labels()[0], title="routing: geometric mean", **below)
    peers = [name for name in cells[0]["contenders"] if name != OURS]
    return _title(ax, f"Speed-up over {'the fastest of ' * (len(peers) > 1)}{', '.join(peers)}", results)


def plot_dense_vs_grouped(
    results: Results, *, shape: str | None = None, format: str | None = None, ax: Axes | None = None
) -> Axes:
    """Both backends' measured times as the batch grows, each above a model of its floor.

    Dense must read all E experts and do E/K times the arithmetic. `shape` defaults to the run's first.
    With a `format`, the times are those of the "quantized_dense" suite.
    """
    cells = _cells(results, "dense" if format is None else "quantized_dense")
    cells = cells if format is None else _select(cells, "format", format)
    cells = sorted(_select(cells, "shape", shape), key=lambda cell: cell["tokens"])
    ax = axes(ax, (8, 4))
    tokens = [cell["tokens"] for cell in cells]
    floors = {
        "dense": [_dense_floor(cell, results["rates"]) for cell in cells],
        "grouped": [cell["floor_us"] for cell in cells],
    }
    for name, color in (("dense", WARNING), ("grouped", ACCENT)):
        ax.loglog(tokens, _times(cells, name), "o-", color=color, ms=4, label=f"{name}, measured")
        ax.loglog(tokens, floors[name], "--", color=color, lw=1, label=f"{name}, floor (a model)")
    ax.set_xticks(tokens, map(str, tokens))
    ax.set_xticks([], minor=True)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.tick_params(which="minor", labelleft=False)
    ax.set(xlabel="tokens", ylabel="microseconds a call")
    _legend(ax, ax.get_legend_handles_labels()[0], loc="lower right")
    first = cells[0]
    subject = f"{first['shape']}: {first['top_k']} of {first['experts']} experts a token"
    return _title(ax, subject if format is None else f"{subject}, {format} weights", results)


def _dense_floor(cell: Cell, rates: dict[str, float]) -> float:
    expert, touched = 3 * cell["hidden"] * cell["width"], cell["touched_experts"]
    itemsize = cell["bytes"] / (touched * expert + 2 * cell["tokens"] * cell["hidden"])
    moved = cell["bytes"] + (cell["experts"] - touched) * expert * itemsize
    flops = cell["flops"] * cell["experts"] / cell["top_k"]
    return 1e6 * max(moved / rates["bytes_per_s"], flops / rates["flops_per_s"])


def _cells(results: Results, suite: str) -> list[Cell]:
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise TypeError(f"results must come from moelab.bench.load_results, got {type(results).__name__}")
    if not results[suite]:
        raise ValueError(
            f"results has no {suite} suite; `python -m moelab.bench --suite {suite}` measures it"
        )
    return results[suite]


def _distinct(cells: Iterable[Cell], key: str) -> list[Any]:
    return list(dict.fromkeys(cell[key] for cell in cells))


def _select(cells: list[Cell], key: str, value: str | None) -> list[Cell]:
    value = cells[0][key] if value is None else value
    check_choice(key, value, _distinct(cells, key))
    return [cell for cell in cells if cell[key] == value]


def _times(cells: Iterable[Cell], name: str | None) -> np.ndarray:
    """NaN, which draws nothing, where the contender failed."""
    return np.array([cell["contenders"].get(name, {}).get("us", np.nan) for cell in cells])


def _legend(ax: Axes, handles: list[Any], **options: Any) -> None:
    for text in ax.legend(handles=handles, frameon=False, fontsize=9, **options).get_texts():
        text.set_parse_math(False)


def _title(ax: Axes, subject: str, results: Results) -> Axes:
    source = f"stored results: {results['device']}, {results['dtype']}, {results['date']}"
    ax.set_title(f"{subject}\n{source}", fontsize=11, parse_math=False)
    return ax
