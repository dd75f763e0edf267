"""The samplers' measured speed."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from moelab.bench.tables import OURS, UNSEEDED, Cell, Results
from moelab.plots.kernels import _cells, _distinct, _legend, _select, _times
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes

__all__ = ["plot_sampling_times"]

PEER_MARKS = (("s", "#e08214"), ("^", "#1b7837"), ("v", WARNING), ("D", "#762a83"), ("P", INK), ("X", MUTED))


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
    ax = axes(ax, (9, 5) if len(filters) > 1 else (7, 4.5))
    group = np.array([filters.index(cell["filter"]) for cell in cells])
    x = np.arange(len(cells)) + group / 2
    peers = [name for name in cells[0]["contenders"] if name not in (OURS, UNSEEDED)]
    marks = {OURS: ("o", ACCENT)} | {name: PEER_MARKS[i % len(PEER_MARKS)] for i, name in enumerate(peers)}
    for index, (name, (marker, color)) in enumerate(marks.items()):
        if np.isfinite(times := _times(cells, name)).any():
            aside = 0.5 * (index - (len(marks) - 1) / 2) / len(marks)  # so that equal times both show
            ax.plot(x + aside, times, marker, color=color, ms=6, label=name)
    floors = [cell["floor_us"] for cell in cells]
    ax.hlines(floors, x - 0.35, x + 0.35, color=MUTED, lw=1.5, label="floor: one read (a model)")

    top: dict[str, Any] = {
        "transform": ax.get_xaxis_transform(),
        "ha": "center",
        "va": "top",
        "parse_math": False,
    }
    for index in range(len(filters)):
        places = x[group == index]
        ax.text(places.mean(), 0.98, _filter_name(cells[int(group.searchsorted(index))]), **top)
        if index % 2:
            ax.axvspan(places[0] - 0.75, places[-1] + 0.75, color=MUTED, alpha=0.12, lw=0)
    for at, cell in zip(x, cells, strict=True):
        if cell["speedup"] is not None:
            ax.text(at, 0.91, f"{cell['speedup']:.2f}x", color=ACCENT, fontsize=9, **top)

    ax.set_yscale("log")
    low, high = ax.get_ylim()
    ax.set(xlim=(-0.75, x[-1] + 0.75), ylim=(low, high * (high / low) ** 0.18))
    ax.set(xlabel="batch size", ylabel="microseconds a call")
    ax.set_xticks(x, [str(cell["batch"]) for cell in cells])
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.tick_params(which="minor", labelleft=False)
    below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.14), "ncols": 3}
    _legend(ax, ax.get_legend_handles_labels()[0], **below)
    subject = (
        f"{cells[0]['rows']} rows of {cells[0]['vocab']:,} logits; speed-up over the fastest peer in blue"
    )
    source = f"stored results: {results['device']}, {results['date']}"
    ax.set_title(f"{subject}\n{source}", fontsize=11, parse_math=False)
    return ax


def _filter_name(cell: Cell) -> str:
    parts = [f"top-k {cell['top_k']}"] * (cell["top_k"] > 0) + [f"top-p {cell['top_p']}"] * (
        cell["top_p"] < 1
    )
    return ", ".join(parts) or "temperature only"
