"""Pictures of the quantised formats: one row on its grid, the error by size, and a model's measured runs."""

import math
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from torch import Tensor

from moelab.checks import check_choice, check_number, check_tensor
from moelab.numerics.grids import row_blocks
from moelab.numerics.quantized_examples import EMULATED, QuantizedRuns
from moelab.plots.arguments import check_result
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, WIDTH, axes
from moelab.plots.text import inches, narrow, set_legend, set_title, wrap
from moelab.quantized import Quantized

MAX_WIDTH = 128
SIZE = (WIDTH, 4)
MAX_SAMPLE, GROUPS = 2**20, 32
STYLES = {"fp8": "C0o-", "fp8_block": "C9s--", "mxfp8": "C4x:", "nvfp4": "C2o-", "mxfp4": "C1s-"}
MEASURES = {  # the title, the axis's unit, and how many of those make one of the measure's
    "loss_change": ("Change in loss", "millinats", 1e3),
    "kl": ("KL from the unquantised model", "millinats", 1e3),
    "flips": ("Expert sets that differ", "%", 100),
}
KINDS = {
    ACCENT: "FP8 weights and activations",
    "#5ab45a": "FP4 weights only",
    "#f0a03c": f"FP4 activations too: {EMULATED}",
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
    room, small = inches(ax) / len(blocks), narrow(ax)
    upright = room < 0.62  # scales written across would collide
    for index, (start, stop, scale, grid) in enumerate(blocks):
        ax.axvspan(start - 0.5, stop - 0.5, color="#e9f1fa" if index % 2 else "#f5f5f5", lw=0, zorder=0)
        lines = ax.hlines(grid[grid.abs() <= limit], start - 0.5, stop - 0.5, MUTED, lw=0.7, zorder=1)
        text = "no block scales" if scale is None else "scale " * (room > 1) + _scale_text(scale, packed)
        above: dict = dict(ha="center", va="bottom", transform=ax.get_xaxis_transform())
        ax.text((start + stop - 1) / 2, 1.01, text, fontsize=8, rotation=90 * upright, **above)
    lines.set_label("block's grid")
    handles = [
        lines,
        ax.vlines(places[seen], given[seen], stored[seen], WARNING, lw=1.5, label="error"),
        *ax.plot(places[seen], given[seen], "o", mfc="white", color=INK, ms=3 if small else 6, label="given"),
        *ax.plot(places[seen], stored[seen], "o", color=ACCENT, ms=1.5 if small else 3.5, label="stored"),
    ]
    for place in places[~seen].tolist():
        side, right = math.copysign(1, given[place]), place < len(given) / 2
        ax.plot(place, 0.93 * side * limit, "^" if side > 0 else "v", color=WARNING)
        ax.annotate(
            f"{given[place]:,.7g}, stored as" + ("\n" if small else " ") + f"{stored[place]:,.7g}",
            (place, 0.93 * side * limit),
            xytext=(8 if right else -8, 0),
            textcoords="offset points",
            ha="left" if right else "right",
            va="top" if side > 0 else "bottom",
            fontsize=8,
            bbox={"fc": "white", "lw": 0, "pad": 1.5},
        )

    title = f"{packed.format}: {packed.nbytes} bytes"
    if packed.global_scale is not None:
        title += f", global scale {packed.global_scale.item():.4g}"
    if size := given[seen].norm():
        title += f", {(stored - given)[seen].norm() / size:.1%} off" + " in view" * (not seen.all())
    set_title(ax, title, pad=40 if upright else 18)
    ax.set(xlim=(-0.5, len(given) - 0.5), ylim=(-limit, limit), xlabel="place in the row", ylabel="value")
    ax.set_xticks(range(0, len(given), 32 if small else 8))
    set_legend(ax, handles)
    return ax


def plot_quantized_errors(weights: Tensor, packed: Sequence[Quantized], *, ax: Axes | None = None) -> Axes:
    """Each of `packed`'s relative error on `weights`, in 32 groups of equal count from small to large.

    Zeros, which every format keeps, are left out. Of over 2**20 weights, a seeded sample is used.
    """
    if not isinstance(packed, Sequence) or not packed or not all(isinstance(p, Quantized) for p in packed):
        raise TypeError(f"packed must be a list of one or more moelab.Quantized, got {packed!r:.80}")
    for own in packed:
        check_tensor("weights", weights, tuple(own.shape))
    count, seeded = weights.numel(), torch.Generator().manual_seed(0)
    sample = torch.randint(count, (MAX_SAMPLE,), generator=seeded) if count > MAX_SAMPLE else slice(None)
    given = weights.detach().flatten()[sample].to("cpu", torch.float64)
    order = given.abs().argsort(stable=True)[int((given == 0).sum()) :]
    if not len(order):
        raise ValueError("weights must have some numbers that are not 0")
    groups = order.tensor_split(min(GROUPS, len(order)))
    sizes = [given[group].abs().mean().item() for group in groups]
    ax, lines = axes(ax, SIZE), []
    for own in packed:
        off = own.dequantize().flatten()[sample].cpu() - given
        errors = [100 * (off[group].norm() / given[group].norm()).item() for group in groups]
        lines += ax.plot(sizes, errors, STYLES[own.format], label=own.format, ms=3, lw=1)
    ax.set_yscale("symlog", linthresh=1, linscale=0.3)  # weights that were packed before have no error
    ax.set(xscale="log", xlabel="magnitude", ylabel="error (%)", ylim=(-0.1, 130))
    ax.set_yticks([0, 1, 3, 10, 30, 100], ["0", "1", "3", "10", "30", "100"])
    set_title(ax, "Rounding error by a weight's size")
    set_legend(ax, lines)
    return ax


def plot_quantized_runs(result: QuantizedRuns, measure: str = "kl", *, ax: Axes | None = None) -> Axes:
    """Each run's mean "kl", "loss_change" or "flips", with whiskers of two standard errors."""
    check_result("result", result, QuantizedRuns, "example_quantized_runs")
    check_choice("measure", measure, MEASURES)
    title, label, unit = MEASURES[measure]
    mean, error = (unit * part.numpy() for part in result.mean(measure))
    colors = [list(KINDS)[("fp4" in run) + ("+" in run)] for run in result.runs]
    ax = axes(ax, (WIDTH, 3.4))
    ax.barh(result.runs, mean, xerr=2 * error, color=colors, error_kw={"ecolor": INK, "capsize": 3, "lw": 1})
    ax.axvline(0, color=INK, lw=0.8)
    ax.tick_params("y", labelsize=8 if narrow(ax) else 10)
    ax.set(xlabel=f"{label} (± 2 SE)", ylim=(len(mean) - 0.4, -0.6))
    set_title(ax, wrap(ax, title, 14))  # shorter lines, since the names narrow the Axes
    set_legend(ax, [Patch(color=color, label=kind) for color, kind in KINDS.items()])
    return ax


def _scale_text(scale: float, packed: Quantized) -> str:
    return f"$2^{{{math.log2(scale):.0f}}}$" if packed.format.startswith("mx") else f"{scale:.4g}"
