"""What every figure shares: the Axes it is drawn on, and each expert's colour."""

import colorsys

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import to_hex

INK, MUTED, ACCENT, WARNING = "#1f2933", "#9aa5b1", "#2166ac", "#d1495b"


def axes(ax: Axes | None, figsize: tuple[float, float] = (8, 3.5)) -> Axes:
    """`ax`, or else the Axes of a new pyplot figure, which a notebook shows when its cell ends."""
    if ax is None:
        ax = pyplot.subplots(figsize=figsize, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be a matplotlib Axes or None, got {type(ax).__name__}")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def expert_colors(num_experts: int) -> list[str]:
    """One "#rrggbb" for each expert, light enough to carry dark text. It depends on the id alone."""
    golden = (5**0.5 - 1) / 2  # stepping round the hue circle by this keeps nearby ids far apart
    shades = ((0.73, 0.80), (0.84, 0.85), (0.69, 0.42))  # lightness and saturation
    return [to_hex(colorsys.hls_to_rgb((0.58 + e * golden) % 1, *shades[e % 3])) for e in range(num_experts)]
