"""Pictures of the quantised formats: one row on its grid, and a model's measured runs."""

import math

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from torch import Tensor

from moelab.checks import check_choice, check_number, check_tensor
from moelab.numerics.grids import row_blocks
from moelab.numerics.quantized_examples import EMULATED, QuantizedRuns
from moelab.plots.arguments import check_result
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes
from moelab.quantized import Quantized

MAX_WIDTH = 128
SIZE = (9, 4.2)
MEASURES = {  # the axis's label, and its units in one of the measure's
    "loss_change": ("change in loss (millinats)", 1e3),
    "kl": ("KL from the unquantised model (millinats)", 1e3),
    "flips": ("expert sets that differ (%)", 100),
}
KINDS = {
    ACCENT: "FP8 weights and activations",
    "#5ab45a": "FP4 weights only",
    "#f0a03c": "FP4 activations too",
}


def plot_quantized(
    row: Tensor, packed: Quantized, *, limit: float | None = None, ax: Axes | None = None
) -> Axes:
    """A row's numbers, what `packed` stores for them, and each block's scale and grid.

    Args:
        row: [1,D], with D at most 128.
        packed: [1,D], such as `moelab.quantize(row, format)`.
        limit: the largest magnitude in view. A number beyond it is written at the edge. By default all fit.
    """
    if not isinstance(packed, Quantized):
        raise TypeError(f"packed must be a moelab.Quantized, got {type(packed).__name__}")
    if packed.shape[:-1] != (1,) or packed.shape[-1] > MAX_WIDTH:
        raise ValueError(f"packed must be one row [1,D] with D at most {MAX_WIDTH}, got {list(packed.shape)}")
    check_tensor("row", row, tuple(packed.shape))
    given, stored = row.detach()[0].to("cpu", torch.float32), packed.dequantize()[0].cpu()
    if not given.isfinite().all():
        raise ValueError(f"row must be finite in fp32, got {given[~given.isfinite()][0].item()}")
    if limit is None:
        limit = 1.1 * torch.cat([given, stored]).abs().max().item() or 1
    else:
        check_number("limit", limit, 1e-38, 1e38)

    ax, places, seen = axes(ax, SIZE), torch.arange(len(given)), given.abs() <= limit
    blocks = row_blocks(packed)
    for index, (start, stop, scale, grid) in enumerate(blocks):
        ax.axvspan(start - 0.5, stop - 0.5, color="#e9f1fa" if index % 2 else "#f5f5f5", lw=0, zorder=0)
        lines = ax.hlines(grid[grid.abs() <= limit], start - 0.5, stop - 0.5, MUTED, lw=0.7, zorder=1)
        text = "no block scales" if scale is None else f"scale {_scale_text(scale, packed)}"
        ax.text(
            (start + stop - 1) / 2, 1.01, text, ha="center", va="bottom", transform=ax.get_xaxis_transform()
        )
    lines.set_label("grid: what the block can hold")
    ax.vlines(places[seen], given[seen], stored[seen], WARNING, lw=1.5, label="error")
    ax.plot(places[seen], given[seen], "o", mfc="white", color=INK, ms=6, label="given")
    ax.plot(places[seen], stored[seen], "o", color=ACCENT, ms=3.5, label="stored")
    for place in places[~seen].tolist():
        side, right = math.copysign(1, given[place]), place < len(given) / 2
        ax.plot(place, 0.93 * side * limit, "^" if side > 0 else "v", color=WARNING)
        ax.annotate(
            f"{given[place]:,.7g}, stored as {stored[place]:,.7g}",
            (place, 0.93 * side * limit),
            xytext=(8 if right else -8, 0),
            textcoords="offset points",
            ha="left" if right else "right",
            va="center",
            bbox={"fc": "white", "lw": 0, "pad": 1.5},
        )

    title = f"{packed.format}: {packed.nbytes} bytes"
    if packed.global_scale is not None:
        title += f", global scale {packed.global_scale.item():.4g}"
    if size := given[seen].norm():
        title += f"; the numbers in view are off by {(stored - given)[seen].norm() / size:.1%}"
    ax.set_title(title, pad=20)
    ax.set(xlim=(-0.5, len(given) - 0.5), ylim=(-limit, limit), xlabel="place in the row", ylabel="value")
    ax.set_xticks(range(0, len(given), 8))
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=4, frameon=False)
    return ax


def plot_quantized_runs(result: QuantizedRuns, measure: str = "kl", *, ax: Axes | None = None) -> Axes:
    """Each run's mean "kl", "loss_change" or "flips", with whiskers of two standard errors."""
    check_result("result", result, QuantizedRuns, "example_quantized_runs")
    check_choice("measure", measure, MEASURES)
    label, unit = MEASURES[measure]
    mean, error = (unit * part.numpy() for part in result.mean(measure))
    colors = [list(KINDS)[("fp4" in run) + ("+" in run)] for run in result.runs]
    ax = axes(ax, (8, 3))
    ax.barh(result.runs, mean, xerr=2 * error, color=colors, error_kw={"ecolor": INK, "capsize": 3, "lw": 1})
    ax.axvline(0, color=INK, lw=0.8)
    ax.set(xlabel=f"{label} ± 2 standard errors", ylim=(len(mean) - 0.4, -0.6))
    handles = [Patch(color=color, label=kind) for color, kind in KINDS.items()]
    handles[-1].set_label(f"{handles[-1].get_label()}:\n{EMULATED}")
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def _scale_text(scale: float, packed: Quantized) -> str:
    return f"$2^{{{math.log2(scale):.0f}}}$" if packed.format.startswith("mx") else f"{scale:.4g}"
