"""A map of one rank's all-to-all workspace, to scale."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from matplotlib.axes import Axes
from matplotlib.patches import Polygon, Rectangle
from torch import Tensor

from moelab.checks import INTEGERS, check_flags, check_tensor
from moelab.layout import Region, WorkspaceLayout
from moelab.parallel.traffic import format_bytes
from moelab.plots.style import INK, MUTED, WIDTH, axes, text_color
from moelab.plots.text import set_title

COLORS = {
    "epoch": "#4b4b78",
    "local_token_counter": "#b4b4d2",
    "send_counters": "#b487b4",
    "recv_counters": "#5a2d96",
    "dispatch_flags": "#5ab45a",
    "combine_flags": "#00693c",
    "topk_target_ranks": "#5ad2d2",
    "topk_send_indices": "#005a69",
    "activations": "#2166ac",
    "scales": "#00b496",
    "expert_ids": "#d1495b",
    "weights": "#693c3c",
    "combine": "#f0a03c",
}
UNUSED = "#f5f5f5"
SIZE = (WIDTH, 4.9)


class Strip(NamedTuple):
    title: str
    span: tuple[int, int]  # its first byte, and the one after its last
    parts: list[Region]
    named: list[Region]  # each region is labelled on one strip: the one that magnifies it most


def strips(parts: list[Region], nbytes: int) -> list[Strip]:
    """From top to bottom: the payloads, the whole, the metadata, and the metadata's counters and flags."""
    payloads = [part for part in parts if len(part.shape) == 3]  # [source, slot, width]
    metadata = [part for part in parts if len(part.shape) < 3]
    counters = [part for part in parts if len(part.shape) < 2]
    start = min((part.offset for part in payloads), default=_end(parts))
    return [
        Strip("this step's payloads", (start, _end(parts)), payloads, payloads),
        Strip("whole workspace", (0, nbytes), parts, []),
        Strip("metadata", (0, start), metadata, [part for part in metadata if part not in counters]),
        Strip("counters and flags", (0, _end(counters)), counters, counters),
    ]


def plot_workspace(
    layout: WorkspaceLayout,
    regions: Mapping[str, Region] | None = None,
    *,
    received: Tensor | None = None,
    magnify: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """One rank's bytes as a strip, with a step's payloads magnified above it and the metadata below.

    Args:
        layout: gives the size of the whole.
        regions: what to draw, from `layout.regions(...)` or `AllToAll.regions`. By default the largest step.
        received: [R], the rank's `recv_counters`. Slots that no token took are then faint, and the metadata
            is not magnified.
        magnify: False draws the one strip alone.
    """
    if not isinstance(layout, WorkspaceLayout):
        raise TypeError(f"layout must be a WorkspaceLayout, got {type(layout).__name__}")
    check_flags(magnify=magnify)
    parts = _in_order(layout.regions() if regions is None else regions, layout.nbytes)
    payloads, whole, metadata, counters = strips(parts, layout.nbytes)
    tokens = min((part.shape[1] for part in payloads.parts), default=0)
    taken = None if received is None else _check_received(received, layout.ranks, tokens)
    alone = not magnify
    bottom, top = -0.55 if alone or taken is not None else -8.2, 0.55 if alone else 4.8
    ax = axes(ax, (SIZE[0], 0.6 + (top - bottom) / 3))

    rows = {0.0: f"{textwrap.fill(whole.title, 11)}\n{format_bytes(layout.nbytes)}"}
    _strip(ax, 0, parts, (0, layout.nbytes), taken)
    for part in parts:
        if part.nbytes > 0.012 * len(part.name) * layout.nbytes and taken is None:
            middle = (part.offset + part.nbytes / 2) / layout.nbytes
            _write(ax, middle, 0, part.name, "center", text_color(_color(part)))
    if (end := _end(parts)) < 0.75 * layout.nbytes:
        _write(ax, (1 + end / layout.nbytes) / 2, 0, "not used in this step", "center", "#616e7c")

    for y, (title, span, shown, named), origin, of in (  # `of` bytes are on the strip at height `origin`
        (2.1, payloads, 0, layout.nbytes),
        (-2.1, metadata, 0, layout.nbytes),
        (-5.6, counters, -2.1, metadata.span[1]),
    ):
        if bottom < y < top and shown and span[1] > span[0]:
            side = 0.5 if y > origin else -0.5
            near = [(span[0] / of, origin + side), (span[1] / of, origin + side)]
            ax.add_patch(Polygon([*near, (1, y - side), (0, y - side)], fc="#e9f1fa", lw=0, zorder=0))
            _strip(ax, y, shown, span, taken)
            rows[y] = f"{textwrap.fill(title, 11)}\n{format_bytes(span[1] - span[0])}"
            _name(ax, y, named, span)

    title = f"{layout.nbytes:,} bytes a rank; tokens a rank: T = {tokens:,} of M = {layout.max_tokens:,}"
    if taken is not None:
        filled = sum(taken) * sum(part.shape[2] * part.dtype.itemsize for part in payloads.parts)
        share = 100 * filled / layout.nbytes
        title += f"\ntaken slots (solid) hold {format_bytes(filled)}, {share:.3g}% of the whole"
    ax.set(xlim=(-0.003, 1.003), ylim=(bottom, top), xticks=[])
    set_title(ax, title)
    ax.set_yticks(list(rows), list(rows.values()), size=9)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return ax


def _strip(ax: Axes, y: float, parts: list[Region], span: tuple[int, int], taken: list[int] | None) -> None:
    def block(offset: int, nbytes: int, color: str, alpha: float = 1, name: str = "") -> None:
        left, width = (offset - span[0]) / (span[1] - span[0]), nbytes / (span[1] - span[0])
        patch = Rectangle((left, y - 0.5), width, 1, fc=color, alpha=alpha, lw=0, snap=False, label=name)
        ax.add_artist(patch).set_in_layout(False)

    block(span[0], span[1] - span[0], UNUSED)
    for part in parts:
        pale = taken is not None and len(part.shape) == 3
        block(part.offset, part.nbytes, _color(part), 0.25 if pale else 1, part.name)
        if pale and taken is not None:
            row = part.shape[2] * part.dtype.itemsize
            for source, count in enumerate(taken):
                block(part.offset + source * part.shape[1] * row, count * row, _color(part))
    ax.add_artist(Rectangle((0, y - 0.5), 1, 1, fill=False, ec=MUTED, lw=0.6))


def _name(ax: Axes, y: float, parts: list[Region], span: tuple[int, int]) -> None:
    """Labels on the strip's outer side, moved apart, each with a line to its region."""
    middles = [(part.offset + part.nbytes / 2 - span[0]) / (span[1] - span[0]) for part in parts]
    texts = [f"{part.name}\n{format_bytes(part.nbytes)}\nat {part.offset:,}" for part in parts]
    letters = [2 + max(map(len, text.splitlines())) for text in texts]
    widths = [count / max(88, sum(letters)) for count in letters]  # about 88 letters fit across
    side, edge = 1 if y > 0 else -1, 0.0
    for index, (part, middle, text) in enumerate(zip(parts, middles, texts, strict=True)):
        left = min(max(middle - widths[index] / 2, edge), 1 - sum(widths[index:]))
        place, edge = left + widths[index] / 2, left + widths[index]
        line = [(middle, y + side * 0.5), (middle, y + side * 0.62), (place, y + side * 1.1)]
        ax.add_artist(Polygon(line, closed=False, fill=False, ec=_color(part), lw=1))
        _write(ax, place, y + side * 1.18, text, "bottom" if side > 0 else "top", INK)


def _write(ax: Axes, x: float, y: float, text: str, va: str, color: str) -> None:
    ax.text(x, y, text, ha="center", va=va, color=color, size=8, parse_math=False, in_layout=False)


def _color(part: Region) -> str:
    return COLORS.get(part.name, MUTED)


def _end(parts: Sequence[Region]) -> int:
    return max((part.offset + part.nbytes for part in parts), default=0)


def _in_order(regions: Mapping[str, Region], nbytes: int) -> list[Region]:
    if not isinstance(regions, Mapping) or not all(isinstance(part, Region) for part in regions.values()):
        raise TypeError(f"regions must be a dict such as layout.regions() returns, got {regions!r:.80}")
    parts = sorted(regions.values(), key=lambda part: part.offset)
    if _end(parts) > nbytes:
        raise ValueError(f"regions must fit the layout's {nbytes:,} bytes, and they end at {_end(parts):,}")
    return parts


def _check_received(received: Tensor, ranks: int, tokens: int) -> list[int]:
    check_tensor("received", received, (ranks,), INTEGERS)
    taken = received.to(torch.int64).tolist()
    if not 0 <= min(taken) <= max(taken) <= tokens:
        raise ValueError(f"received must be between 0 and the step's {tokens} tokens, got {taken}")
    return taken
