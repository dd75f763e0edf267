"""A row on each quantised format's grid, with controls."""

import ipywidgets
import torch
from matplotlib.figure import Figure
from torch import Tensor

from moelab.checks import check_tensor
from moelab.plots.quantized import MAX_WIDTH, SIZE, plot_quantized
from moelab.quantized import quantize
from moelab.quantized.formats import FORMATS
from moelab.widgets.controls import Panel, slider, steps

# Multiples of the row's largest magnitude. The last ones exhaust e4m3's range.
OUTLIERS = (2, 3, 5, 10, 15, 30, 100, 1_000, 10_000, 30_000, 100_000, 1_000_000)


def explore_formats(row: Tensor) -> ipywidgets.Widget:
    """`plot_quantized` with controls for the format, and for an outlier that replaces one of the numbers.

    `row` is [1,D], with D one of 32, 64, 96 and 128. The controls are its `format`, `outlier` and `place`
    attributes, and `packed` is the `Quantized` shown.
    """
    check_tensor("row", row, (1, "D"))
    if row.shape[1] not in range(32, MAX_WIDTH + 1, 32):
        raise ValueError(f"row must have 32, 64, 96 or 128 numbers, to suit every format, got {row.shape[1]}")
    if not 1e-30 <= (largest := row.abs().max().item()) <= 1e30:
        raise ValueError(f"row must have a largest magnitude between 1e-30 and 1e30, got {largest}")
    return FormatExplorer(row.detach().to("cpu", torch.float32, copy=True), largest)


class FormatExplorer(Panel):
    def __init__(self, row: Tensor, largest: float) -> None:
        self._row, self._largest = row, largest
        self.format = ipywidgets.Dropdown(options=list(FORMATS), description="format")
        sizes = [("none", 0), *((f"{times * largest:,.7g}", times) for times in OUTLIERS)]
        self.outlier = steps("outlier", sizes, 0)
        self.place = slider("at place", 0, row.shape[1] - 1, 20)
        super().__init__([[self.format, self.outlier, self.place]], SIZE)

    def _draw(self, figure: Figure) -> None:
        row = self._row.clone()
        self.place.disabled = not self.outlier.value
        if self.outlier.value:
            row[0, self.place.value] = self.outlier.value * self._largest
        self.packed = quantize(row, self.format.value)
        ax = figure.add_axes((0.12, 0.22, 0.86, 0.62))
        plot_quantized(row, self.packed, limit=1.5 * self._largest, ax=ax)
