"""Text that fits its panel, in a font that has its characters."""

import functools
import textwrap
from collections.abc import Sequence

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

from moelab.plots.style import label_x
from moelab.traces.display import printable


def inches(ax: Axes) -> float:
    """Its width, before a layout engine adjusts it."""
    return ax.bbox.width / ax.figure.dpi


def wrap(ax: Axes, text: str, size: float = 10) -> str:
    """`text`, broken into lines that fit the panel at `size` points."""
    width = max(14, int(inches(ax) * 130 / size))
    return "\n".join(textwrap.fill(line, width) for line in text.splitlines())


def set_title(ax: Axes, text: str) -> None:
    size = 12 if inches(ax) > 4 else 10
    ax.set_title(wrap(ax, text, size), size=size)


def number_x(ax: Axes, name: str, numbers: Sequence[int]) -> None:
    """`label_x`, with no more ticks than there is room for."""
    digits = len(str(numbers[-1])) if len(numbers) else 1
    label_x(ax, name, numbers, max(1, min(8, int(inches(ax) * 7 / (digits + 1.5)))))


def name_rows(ax: Axes, names: Sequence[object]) -> None:
    """A user's names on the y axis. A character that no installed font has is spelt out, as \\u8def."""
    families, labels = list(rcParams["font.family"]), []
    own = [get_font(findfont(FontProperties(family=[family]))) for family in families]
    for name in map(str, names):
        if name != name.strip() or not name:
            name = f"'{name}'"
        parts = list(printable(name[:40]) + printable(name[40:][-40:]))
        for at, character in enumerate(parts):
            if not any(font.get_char_index(ord(character)) for font in own):
                if (family := _family_with(character)) is None:
                    parts[at] = ascii(character)[1:-1]
                elif family not in families:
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
