"""Text that fits its panel, in a font that has its characters."""

import functools
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from moelab.plots.style import whole_ticks
from moelab.traces.display import printable


def inches(ax: Axes) -> float:
    """Its width, before a layout engine adjusts it."""
    return float(ax.bbox.width / ax.figure.dpi)


def narrow(ax: Axes) -> bool:
    """Whether it has half of a page's width, or less."""
    return inches(ax) < 3.5


def wrap(ax: Axes, text: str, size: float = 10) -> str:
    """`text`, broken into lines that fit the panel at `size` points."""
    width = max(12, int(inches(ax) * 130 / size))
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def set_title(ax: Axes, text: str, **options: Any) -> None:
    size = 9 if inches(ax) < 2 else 10 if narrow(ax) else 11
    ax.set_title(wrap(ax, text, size), size=size, parse_math=False, **options)


def set_legend(ax: Axes, handles: Sequence[Any] = (), loc: str = "below", **options: Any) -> None:
    """A legend of `handles`, or of all that has a label. Call it once the x axis has its ticks and label.

    `loc` is "below", "beside" (below, in a narrow panel) or one of matplotlib's places inside.
    """
    handles = handles or ax.get_legend_handles_labels()[0]
    labels = [textwrap.fill(f"{handle.get_label():.60}", 24 if inches(ax) < 2 else 40) for handle in handles]
    size = 8 if inches(ax) < 2 else 9
    look: dict[str, Any] = dict(loc=loc, fontsize=size, title_fontsize=size, frameon=False)
    look |= dict(columnspacing=1, labelspacing=0.3, handlelength=1.4, handletextpad=0.4)
    if loc == "beside" and not narrow(ax):
        look |= dict(loc="upper left", bbox_to_anchor=(1, 1))
    elif loc in ("below", "beside"):
        x_axis = ax.xaxis.get_tightbbox() or ax.bbox
        drop = 72 * (ax.bbox.y0 - x_axis.y0) / ax.figure.dpi  # in points
        column = 0.35 + 0.065 * max(len(line) for label in labels for line in label.split("\n"))
        look |= dict(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=drop / size)
        look |= dict(ncols=max(1, int(1.1 * inches(ax) / column)))
    # Labels are set afterwards, since matplotlib would hide one that starts with an underscore.
    legend = ax.legend(handles, [""] * len(handles), **look | options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def number_x(ax: Axes, name: str, numbers: Sequence[int]) -> None:
    """An x axis with one place for each of `numbers`, such as a model's layers, which may have gaps."""
    digits = len(str(numbers[-1])) if len(numbers) else 1
    ax.set(xlabel=name, xlim=(-0.5, max(1, len(numbers)) - 0.5))
    whole_ticks(ax.xaxis, max(1, min(8, int(inches(ax) * 7 / (digits + 1.5)))))
    ax.xaxis.set_major_formatter(lambda x, _: str(numbers[int(x)]) if 0 <= x < len(numbers) else "")


def drawable(text: str) -> list[str]:
    """Each character, or its escape if the figure's fonts lack it."""
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in rcParams["font.family"]]
    return [c if any(font.get_char_index(ord(c)) for font in fonts) else ascii(c)[1:-1] for c in text]


def name_rows(ax: Axes, names: Sequence[object]) -> None:
    """A user's names on the y axis. A character that no installed font has is spelt out, as \\u8def."""
    families, labels = list(rcParams["font.family"]), []
    for name in map(str, names):
        if name != name.strip() or not name:
            name = f"'{name}'"
        text = printable(name[:40]) + printable(name[40:][-40:])
        parts = drawable(text)
        for at, character in enumerate(text):
            if parts[at] != character and (family := _family_with(character)):
                parts[at] = character
                if family not in families:
                    families.append(family)
        # The end of a long name is kept, since requests' ids differ there.
        labels.append("".join(parts if len(parts) <= 20 else [*parts[:11], "…", *parts[-8:]]))
    ax.set_yticks(range(len(labels)), labels, parse_math=False, family=families)


@functools.lru_cache(4096)
def _family_with(character: str) -> str | None:
    for font in sorted(fontManager.ttflist, key=lambda font: (font.weight != 400, font.name)):
        if character.isprintable() and font.style == "normal" and "Last Resort" not in font.name:  # all boxes
            path = findfont(FontProperties(family=[font.name], weight=font.weight))
            if get_font(path).get_char_index(ord(character)):
                return font.name
    return None
