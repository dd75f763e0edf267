"""A matplotlib figure as a widget that redraws without flicker."""

import io
from collections.abc import Callable

import ipywidgets
import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

DPI = 120


class FigureImage(ipywidgets.Image):
    """An image of whatever `draw(figure)` puts on a blank figure. It is empty until the first `redraw`.

    One PNG replaces the last in place, and pyplot never holds the figure, so nothing blinks or leaks.
    There is no layout engine: `draw` gives each Axes a fixed place, so that only the data moves.

    Axes and their ticks take as long to make as to paint. With `keep_axes`, `draw` gets the figure as it
    left it, and replaces the data itself.
    """

    def __init__(
        self, draw: Callable[[Figure], object], figsize: tuple[float, float], *, keep_axes: bool = False
    ) -> None:
        layout = ipywidgets.Layout(width="100%", max_width=f"{figsize[0] * 100:.0f}px", object_fit="contain")
        super().__init__(format="png", layout=layout)
        self.add_class("moelab-figure")
        self._draw, self._keep_axes, self.figure = draw, keep_axes, Figure(figsize=figsize, dpi=DPI)
        self.figure.set_layout_engine("none")
        FigureCanvasAgg(self.figure)  # one that lasts, since it keeps the size of every text it has measured

    def redraw(self) -> None:
        if not self._keep_axes:
            for ax in self.figure.axes:
                self.figure.delaxes(ax)
        with matplotlib.rc_context({"axes.titley": 1}):  # to search for a title's place is slow
            self._draw(self.figure)
        png = io.BytesIO()
        self.figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 1})
        self.value = png.getvalue()


def wipe(*axes: Axes) -> None:
    """Remove what was plotted. Unlike `Axes.clear`, it keeps the ticks."""
    for ax in axes:
        for artist in (*ax.lines, *ax.patches, *ax.collections, *ax.images, *ax.texts):
            artist.remove()
