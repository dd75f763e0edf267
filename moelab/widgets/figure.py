"""A matplotlib figure as a widget that redraws without flicker."""

import io
from collections.abc import Callable

import ipywidgets
from matplotlib.figure import Figure

DPI = 120


class FigureImage(ipywidgets.Image):
    """An image of whatever `draw(figure)` puts on a blank figure. It is empty until the first `redraw`.

    One PNG replaces the last in place, and pyplot never holds the figure, so nothing blinks or leaks.
    `figure` is the last one drawn.
    """

    def __init__(self, draw: Callable[[Figure], object], figsize: tuple[float, float] = (9, 3.5)) -> None:
        layout = ipywidgets.Layout(width="100%", max_width=f"{figsize[0] * 100:.0f}px", object_fit="contain")
        super().__init__(format="png", layout=layout)
        self._draw, self._figsize = draw, figsize

    def redraw(self) -> None:
        self.figure = Figure(figsize=self._figsize, dpi=DPI, layout="constrained")
        self._draw(self.figure)
        png = io.BytesIO()
        self.figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
        self.value = png.getvalue()
