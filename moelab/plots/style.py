"""What every figure shares: its Axes and ticks, heat maps and boxes, and each expert's colour."""

import base64
import html
import io
from typing import Any

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from torch import Tensor

INK, MUTED, ACCENT, WARNING = "#1f2933", "#9aa5b1", "#2166ac", "#d1495b"


WIDTH = 7  # inches: a page's text, and still legible when a 720 px window shrinks it

# In a dark theme a figure's lightness is inverted, and its hues are kept.
DARK_STYLE = """<style>
:is([data-jp-theme-light="false"], .vscode-dark) .moelab-figure { filter: invert(0.933) hue-rotate(180deg) }
</style>"""


class NotebookFigure(Figure):
    """A figure that follows a notebook's dark theme. Saved, it is an ordinary one."""

    def _repr_mimebundle_(self, **_options: Any) -> dict[str, Any]:
        self.savefig(png := io.BytesIO(), format="png", dpi="figure")
        source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        title = html.escape("; ".join(filter(None, (ax.get_title() for ax in self.axes))))
        image = f'<img class="moelab-figure" src="{source}" alt="{title}">'
        return {"image/png": png.getvalue(), "text/html": DARK_STYLE + image}


def panels(columns: int = 2, rows: int = 1, *, height: float = 3, **options: Any) -> list[Axes]:
    """The Axes of one new figure, row by row, for the plots' `ax=`. `options` go to `Figure.subplots`."""
    figure = pyplot.figure(figsize=(WIDTH, height * rows), layout="constrained", FigureClass=NotebookFigure)
    return list(figure.subplots(rows, columns, squeeze=False, **options).flat)


def axes(ax: Axes | None, figsize: tuple[float, float] = (WIDTH, 3.5)) -> Axes:
    """`ax`, or else the Axes of a new pyplot figure, which a notebook shows when its cell ends."""
    if ax is None:
        ax = pyplot.figure(figsize=figsize, layout="constrained", FigureClass=NotebookFigure).subplots()
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be a matplotlib Axes or None, got {type(ax).__name__}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def whole_ticks(axis: Axis, most: int = 8) -> None:
    axis.set_major_locator(MaxNLocator(most, integer=True, min_n_ticks=1, steps=[1, 2, 4, 5, 10]))


def label_y(ax: Axes, name: str, count: int) -> None:
    """A y axis with one place for each of `count` experts or ranks, from the bottom up."""
    ax.set(ylabel=name, ylim=(-0.5, count - 0.5))
    whole_ticks(ax.yaxis)


def even_line(ax: Axes, height: float = 1) -> Line2D:
    return ax.axhline(height, color=INK, linewidth=0.8, linestyle="--", label="even load")


def heat_map(ax: Axes, values: Tensor, scale: Normalize) -> AxesImage:
    """Blue is low, red is high, and grey has no value."""
    colors = colormaps["RdBu_r"].with_extremes(bad="#d9dde2")
    return ax.imshow(values.numpy(), colors, scale, aspect="auto", interpolation="nearest")


def boxes(ax: Axes, left: Any, right: Any, bottom: Any, top: Any, **style: Any) -> None:
    """Rectangles from arrays of edges. As one collection, they draw far faster than as bars or patches."""
    corners = np.stack(np.broadcast_arrays(left, bottom, right, bottom, right, top, left, top), axis=1)
    ax.add_collection(PolyCollection(list(corners.reshape(-1, 4, 2)), **style), autolim=False)


def text_color(background: Any) -> str:
    """Black or white, whichever has the more contrast with a matplotlib colour."""
    red, green, blue = (channel**2.2 for channel in to_rgb(background))
    return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.18 else "#ffffff"
