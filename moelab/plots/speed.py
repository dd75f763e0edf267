"""Measured speed, from a run of `moelab.bench`: the experts' and the samplers'."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from moelab.bench.results import FORMAT
from moelab.bench.tables import OURS, UNSEEDED, Cell, Results
from moelab.bench.tiles import TileCost
from moelab.checks import check_choice
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, WIDTH, axes
from moelab.plots.text import inches, narrow, set_legend, set_title

ROUTING_MARKS = {"uniform": ("o", ACCENT), "recorded": ("s", "#e08214"), "skewed": ("^", "#1b7837")}
PEER_MARKS = (("s", "#e08214"), ("^", "#1b7837"), ("v", WARNING), ("D", "#762a83"), ("P", INK), ("X", MUTED))


def plot_roofline(
    results: Results, *, routing: str | None = None, cost: TileCost | None = None, ax: Axes | None = None
) -> Axes:
    """Useful operations a second against operations per byte, under the ceilings measured in that run.

    `results` comes from `moelab.bench.load_results`. `routing` defaults to the run's first.
    A `cost` from `moelab.bench.tile_cost` is drawn too, from its worst case to its best.
    """
    cells = _select(_cells(results, "experts"), "routing", routing)
    ax = axes(ax, (WIDTH, 4.2))
    bandwidth, peak = results["rates"]["bytes_per_s"] / 1e12, results["rates"]["flops_per_s"] / 1e12
    intensity = [cell["flops"] / cell["bytes"] for cell in cells]
    if cost is not None and cost.flops:
        per_byte = cost.flops / 1e6 / bandwidth / np.array([cost.read_us + cost.reread_us, cost.read_us])
        speed = cost.flops / 1e6 / np.array([cost.worst_us, cost.best_us])
        ax.plot(per_byte, speed, "D-", color=INK, lw=4, alpha=0.6, zorder=3, label="your batch (a model)")
        intensity += list(per_byte)
    ridge = peak / bandwidth
    roof = np.array([min(*intensity, ridge) / 1.6, ridge, max(*intensity, ridge) * 1.6])
    label = "roof" if narrow(ax) else f"roof: copy {bandwidth:.3g} TB/s, GEMM {peak:.3g} TFLOP/s"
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
            if not narrow(ax) and all(abs(np.log(at / other)) > 0.35 for other in labelled):
                labelled.append(at)
                spot, text = (at, min(bandwidth * at, peak)), str(cell["tokens"])
                ax.annotate(text, spot, (0, 8), textcoords="offset points", ha="center", color=color, size=9)
    keys = [("o", "moelab"), ("x", "fastest peer")]
    marks = [Line2D([], [], color=INK, marker=marker, ms=5, ls="", label=name) for marker, name in keys]
    ax.margins(0.06, 0.1)
    ax.set(xlabel="operations a byte", ylabel="useful TFLOP/s")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_major_formatter("{x:g}")
    set_legend(ax, [*ax.get_legend_handles_labels()[0], *marks], "below" if narrow(ax) else "lower right")
    set_title(
        ax, _with_source(ax, f"Roofline, {cells[0]['routing']} routing", results, "; the numbers are tokens")
    )
    return ax


def plot_speedups(results: Results, *, ax: Axes | None = None) -> Axes:
    """moelab's speed-up over the fastest correct peer in each cell of a run, one marker for each routing."""
    cells = _cells(results, "experts")
    ax = axes(ax, (WIDTH, 4.4))
    places: dict[tuple[str, int], float] = {}
    groups: dict[float, str] = {}
    for index, shape in enumerate(_distinct(cells, "shape")):
        tokens, first = sorted(_distinct(_select(cells, "shape", shape), "tokens")), len(places) + index / 2
        places |= {(shape, count): first + step for step, count in enumerate(tokens)}
        if index % 2:
            ax.axvspan(first - 0.75, first + len(tokens) - 0.25, color=MUTED, alpha=0.12, lw=0)
        middle = first + (len(tokens) - 1) / 2
        groups[middle] = shape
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
    _count_ticks(ax, list(places.values()), [count for _, count in places])
    ax.set(xlabel="tokens", ylabel="peer's time / moelab's")
    _name_groups(ax, groups)
    set_legend(ax, title="routing: geometric mean")
    peers = list(dict.fromkeys(_short(name) for name in cells[0]["contenders"] if name != OURS))
    set_title(
        ax,
        _with_source(
            ax, "Speed-up", results, f" over {'the fastest of ' * (len(peers) > 1)}{', '.join(peers)}"
        ),
    )
    return ax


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
    ax = axes(ax, (WIDTH, 3.6))
    tokens = [cell["tokens"] for cell in cells]
    floors = {
        "dense": [_dense_floor(cell, results["rates"]) for cell in cells],
        "grouped": [cell["floor_us"] for cell in cells],
    }
    for name, color in (("dense", WARNING), ("grouped", ACCENT)):
        ax.loglog(tokens, _times(cells, name), "o-", color=color, ms=4, label=f"{name}, measured")
        ax.loglog(tokens, floors[name], "--", color=color, lw=1, label=f"{name}, floor (a model)")
    _count_ticks(ax, tokens, tokens)
    ax.set_xticks([], minor=True)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3) if narrow(ax) else (1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.tick_params(which="minor", labelleft=False)
    ax.set(xlabel="tokens", ylabel="µs a call")
    set_legend(ax, loc="below" if narrow(ax) else "lower right")
    first = cells[0]
    subject = f"{first['shape']}: {first['top_k']} of {first['experts']} experts a token"
    subject += "" if format is None else f", {format} weights"
    set_title(ax, _with_source(ax, subject, results, dtype=format is None))
    return ax


def plot_sampling_times(
    results: Results, *, rows: str | None = None, filter: str | None = None, ax: Axes | None = None
) -> Axes:
    """Each sampler's time by filter and batch size, with moelab's speed-up over the fastest peer on top.

    Args:
        results: From `moelab.bench.load_results(suite="sampling")`, or a run of your own.
        rows: The kind of logits, such as "flat". Defaults to the run's first.
        filter: Draw only this one, such as "none". Defaults to all.
    """
    cells = _select(_cells(results, "sampling"), "rows", rows)
    cells = cells if filter is None else _select(cells, "filter", filter)
    filters = _distinct(cells, "filter")
    cells = sorted(cells, key=lambda cell: (filters.index(cell["filter"]), cell["batch"]))
    ax = axes(ax, (WIDTH, 4.8))
    group = np.array([filters.index(cell["filter"]) for cell in cells])
    x = np.arange(len(cells)) + group / 2
    peers = [name for name in cells[0]["contenders"] if name not in (OURS, UNSEEDED)]
    marks = {OURS: ("o", ACCENT)} | {name: PEER_MARKS[i % len(PEER_MARKS)] for i, name in enumerate(peers)}
    for index, (name, (marker, color)) in enumerate(marks.items()):
        if np.isfinite(times := _times(cells, name)).any():
            aside = 0.5 * (index - (len(marks) - 1) / 2) / len(marks)  # so that equal times both show
            ax.plot(x + aside, times, marker, color=color, ms=6, label=_short(name, marks))
    floors = [cell["floor_us"] for cell in cells]
    ax.hlines(
        floors,
        x - 0.35,
        x + 0.35,
        color=MUTED,
        lw=1.5,
        label="floor (a model)" if narrow(ax) else "floor: one read (a model)",
    )

    top: dict[str, Any] = dict(transform=ax.get_xaxis_transform(), ha="center", va="top", color=ACCENT)
    each, groups = inches(ax) / len(cells), {}
    for index in range(len(filters)):
        places = x[group == index]
        groups[places.mean()] = _filter_name(cells[int(group.searchsorted(index))])
        if index % 2:
            ax.axvspan(places[0] - 0.75, places[-1] + 0.75, color=MUTED, alpha=0.12, lw=0)
    for at, cell in zip(x, cells, strict=True):
        if cell["speedup"] is not None and each > 0.15:
            ax.text(at, 0.87, f"{cell['speedup']:.2f}x", size=8, rotation=90 * (each < 0.4), **top)

    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set(xlim=(-0.75, x[-1] + 0.75), ylim=(low, high * (high / low) ** 0.3))
    ax.set(xlabel="batch size", ylabel="µs a call")
    _count_ticks(ax, list(x), [cell["batch"] for cell in cells])
    _name_groups(ax, groups)
    ax.yaxis.set_major_locator(LogLocator(subs=(1,) if narrow(ax) else (1, 3)))
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.tick_params(which="minor", labelleft=False)
    set_legend(ax)
    subject = f"{cells[0]['rows']} rows of {cells[0]['vocab']:,}" + " logits" * (not narrow(ax))
    more = "; speed-up over the fastest peer" if each > 0.15 else ""
    set_title(ax, _with_source(ax, subject, results, more, dtype=False))
    return ax


def _short(name: str, others: Iterable[str] = ()) -> str:
    """A peer with no label is "package.module:function". Show its module, and the function if need be."""
    module, colon, function = name.partition(":")
    if not colon:
        return name
    shared = any(other != name and other.startswith(f"{module}:") for other in others)
    return module.rpartition(".")[2] + f" {function}" * shared


def _filter_name(cell: Cell) -> str:
    parts = [f"top-k {cell['top_k']}"] * (cell["top_k"] > 0)
    parts += [f"top-p {cell['top_p']}"] * (cell["top_p"] < 1)
    return ", ".join(parts) or "temperature only"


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


def _name_groups(ax: Axes, names: dict[float, str]) -> None:
    """Above each group of points, or in a narrow panel in place of the ticks."""
    letters = max(11, int(13 * inches(ax) / len(names)))
    names = {x: textwrap.fill(name, letters, break_on_hyphens=False) for x, name in names.items()}
    if narrow(ax) and len(names) > 1:
        ax.set_xticks(list(names), names.values(), size=7, rotation=90, parse_math=False)
        ax.set_xlabel(f"rising {ax.get_xlabel()}")
        return
    for x, name in names.items():
        ax.text(
            x, 0.98, name, transform=ax.get_xaxis_transform(), ha="center", va="top", size=9, parse_math=False
        )


def _count_ticks(ax: Axes, places: list[float], counts: list[int]) -> None:
    """Where the labels would touch they are turned, and then thinned."""
    each = inches(ax) / len(places)
    step = math.ceil(0.16 / max(each, 0.01))
    ax.set_xticks(places[::step], map(str, counts[::step]), size=9, rotation=90 * (each < 0.3))


def _with_source(ax: Axes, subject: str, results: Results, more: str = "", dtype: bool = True) -> str:
    """A narrow panel leaves out `more`, and names only the card."""
    if narrow(ax):
        return f"{subject}\n{results['device'].removeprefix('NVIDIA ')}"
    source = ", ".join(results[key] for key in ("device", "dtype", "date") if dtype or key != "dtype")
    return f"{subject}{more}\nstored results: {source}"
