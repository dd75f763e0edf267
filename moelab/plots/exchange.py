"""Every rank's workspace after one phase of an all-to-all, read from its bytes.

Ranks are bands, and tokens go from left to right. One unit is one cell, and y grows downwards.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, Rectangle
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from moelab.checks import check_choice
from moelab.parallel.recording import PHASES, ExchangeRecording, check_recording
from moelab.plots.style import ACCENT, INK, MUTED, axes, boxes

STATES = {  # fill, text, meaning
    "new": ("#ffd166", INK, "written in this phase"),
    "earlier": ("#d3e5f7", INK, "written earlier in this step"),
    "stale": ("#dcdee2", "#59626d", "stale, from an earlier step"),
    "zero": ("#ffffff", "#a3adb8", "zero bytes"),
    "outside": ("#ffffff", INK, ""),
}
NONE = "#b3122e"  # the ink of a -1
TITLES = {
    "before": "0. Before the step",
    "take_slots": "1. Dispatch: take slots",
    "send": "2. Dispatch: send",
    "meet": "3. Dispatch: flag and wait",
    "clear_unused": "4. Dispatch: clear unused ids",
    "compute": "5. Compute",
    "meet_again": "6. Combine: flag and wait",
    "pull": "7. Combine: pull",
}
WRITTEN_IN = {
    "topk_target_ranks": "take_slots",
    "topk_send_indices": "take_slots",
    "send_counters": "take_slots",
    "recv_counters": "take_slots",
    "activations": "send",
    "expert_ids": "send",
    "weights": "send",
    "epoch": "meet",
    "dispatch_flags": "meet",
    "combine": "compute",
    "combine_flags": "meet_again",
}
TABLES = ("topk_target_ranks", "topk_send_indices")
COUNTERS = ("send_counters", "recv_counters", "dispatch_flags", "combine_flags", "epoch")
PAYLOADS = ("activations", "expert_ids", "weights", "combine")
LEFT, TOP = -2.1, -4.6  # margins for the ranks' names, and for the title and headings


class Cell(NamedTuple):
    """One number of the picture. A row of H numbers shows as its first."""

    rank: int
    region: str  # or "x", "ids" or "y", which are outside the workspace
    at: tuple[int, ...]
    value: float | None
    state: str


def read_cells(recording: ExchangeRecording, phase: str) -> Iterator[Cell]:
    """What this step has not yet written, by the rank's own counters, is stale unless its row is zero."""
    now = PHASES.index(phase)
    for rank, own in enumerate(recording.tokens):
        for row, token in enumerate(own):
            yield Cell(rank, "x", (row, 0), recording.x[token, 0].item(), "outside")
            for k, expert in enumerate(recording.routing.ids[token].tolist()):
                yield Cell(rank, "ids", (row, k), expert, "outside")
            result = (recording.y[token, 0].item(), "new") if phase == "pull" else (None, "outside")
            yield Cell(rank, "y", (row, 0), *result)
        received = recording.view(phase, rank, "recv_counters").tolist()
        sent = int(recording.view(phase, rank, "local_token_counter"))
        for region, usually in WRITTEN_IN.items():
            values = torch.atleast_1d(recording.view(phase, rank, region))
            wide = region in ("activations", "combine")
            for at in itertools.product(*map(range, (*values.shape[:2], 1) if wide else values.shape)):
                when: str | None = usually
                if region in PAYLOADS and at[1] >= received[at[0]]:
                    when = "clear_unused" if region == "expert_ids" else None
                elif region in TABLES and at[0] >= sent:
                    when = None
                elif region == "epoch" and now >= PHASES.index("meet_again"):
                    when = "meet_again"
                if when is not None and PHASES.index(when) <= now:
                    state = "new" if when == phase else "earlier"
                elif region in TABLES:  # the two make one row: a 0 in either is a real rank or slot
                    used = any(recording.view(phase, rank, table)[at[0]].any() for table in TABLES)
                    state = "stale" if used else "zero"
                else:
                    state = "stale" if values[at[:-1]].any() else "zero"
                yield Cell(rank, region, at, values[at].item(), state)


class Sheet:
    """Where each cell goes."""

    def __init__(self, recording: ExchangeRecording) -> None:
        self.ranks, self.slots, top_k = recording.regions["expert_ids"].shape
        self.rows = recording.regions["topk_target_ranks"].shape[0]
        self.widths: dict[str, float] = {name: top_k for name in ("ids", *TABLES, "expert_ids", "weights")}
        self.widths |= {"x": 1, "activations": 1.4, "combine": 1.4, "y": 1.4}
        gaps = {"x": 0, "ids": 0.2, TABLES[0]: 0.7, TABLES[1]: 0.3, "activations": 3.0}
        gaps |= {"expert_ids": 0.3, "weights": 0.3, "combine": 0.5, "y": 1.4}
        self.left, edge = {}, 0.0
        for name, gap in gaps.items():
            gap += 0.8 if top_k == 1 and name not in ("x", "activations", "y") else 0  # for the headings
            self.left[name] = edge + gap
            edge += gap + self.widths[name]
        self.right = edge + 0.3
        self.band = max(self.ranks * (self.slots + 0.25) - 0.25, self.rows + len(COUNTERS) + 1.3) + 1.1
        self.bottom = self.ranks * self.band + 2.4
        self.inches = (0.288 * (self.right - LEFT), 0.19 * (self.bottom - TOP))

    def end(self, region: str) -> float:
        return self.left[region] + self.widths[region]

    def place(self, rank: int, region: str, at: tuple[int, ...]) -> tuple[float, float, float]:
        """Left, top and width."""
        top = rank * self.band
        if region in COUNTERS:
            left = self.end(TABLES[1]) - self.ranks + at[0]
            return left, top + self.rows + 1.3 + COUNTERS.index(region), 1
        row = at[0] * (self.slots + 0.25) + at[1] if region in PAYLOADS else at[0]
        return self.left[region] + at[-1], top + row, 1.4 if region in ("activations", "combine", "y") else 1


def plot_exchange(
    recording: ExchangeRecording, phase: str = "pull", *, token: int | None = None, ax: Axes | None = None
) -> Axes:
    """Every rank's workspace after a phase of `record_exchange`, with the path of `token` outlined."""
    check_recording(recording)
    check_choice("phase", phase, PHASES)
    if token is not None:
        recording.path(token)
    sheet = Sheet(recording)
    ax = axes(ax, sheet.inches)
    ax.set(xlim=(LEFT, sheet.right), ylim=(sheet.bottom, TOP))
    ax.set_axis_off()
    _frame(ax, sheet, recording)
    following = "" if token is None else f", following token {token}"
    _write(ax, LEFT + 0.2, TOP + 0.8, TITLES[phase] + following, ha="left", size=12, weight="bold")

    cells = list(read_cells(recording, phase))
    x, y, width = np.array([sheet.place(*cell[:3]) for cell in cells]).T
    fills = [STATES[cell.state][0] for cell in cells]
    edges = ["#d5dae0" if fill == "#ffffff" else "#ffffff" for fill in fills]
    boxes(ax, x, x + width, y, y + 1, facecolors=fills, edgecolors=edges, lw=0.8)
    numbers, middles, inks = [], [], []
    for cell, middle in zip(cells, np.column_stack([x + width / 2, y + 0.7]), strict=True):
        if cell.value is not None:
            cleared = cell.value == -1 and isinstance(cell.value, int) and cell.state in ("new", "earlier")
            numbers.append(_glyphs(number_text(cell.value), cleared, cell.state == "stale"))
            middles.append(middle)
            inks.append(NONE if cleared else STATES[cell.state][1])
    written = PathCollection(numbers, offsets=middles, offset_transform=ax.transData, facecolors=inks, lw=0)
    written.set_transform(ax.figure.dpi_scale_trans)
    ax.add_collection(written, autolim=False)
    if token is not None:
        _follow(ax, sheet, recording, phase, int(token))
    return ax


def number_text(value: float) -> str:
    """At most five characters, since stale bytes can hold anything."""
    for form in ("d",) if isinstance(value, int) else (".2f", ".1f", ".0f"):
        if len(text := format(value, form)) <= 5:
            return text
    return "…"


@functools.lru_cache(maxsize=2048)
def _glyphs(text: str, bold: bool, italic: bool) -> Path:
    """Centred, in inches. Hundreds of these draw far faster than as many Text artists."""
    font = FontProperties(style="italic" if italic else "normal", weight="bold" if bold else "normal")
    path = TextPath((0, 0), text, size=8, prop=font, usetex=False)
    across = np.asarray(path.vertices)[np.asarray(path.codes) != Path.CLOSEPOLY, 0]
    return path.transformed(Affine2D().translate(-(across.min() + across.max()) / 2, 0).scale(1 / 72))


def _frame(ax: Axes, sheet: Sheet, recording: ExchangeRecording) -> None:
    """The bands, the headings and the key."""
    first, last = sheet.left[TABLES[0]] - 0.3, sheet.end("combine") + 0.3
    headings = {"x": "x[0]", "ids": "experts", "y": "y[0]", "activations": "activations\n[0]"}
    headings |= {TABLES[0]: "target\nranks", TABLES[1]: "send\nindices", "combine": "combine\n[0]"}
    for name, left in sheet.left.items():
        lines = headings.get(name, name).split("\n")
        for up, line in enumerate(reversed(lines)):
            _write(ax, left + sheet.widths[name] / 2, -0.9 - 0.7 * up, line)
    _write(ax, sheet.left["activations"] - 0.15, -0.9, "source, slot", ha="right")
    for left, right, text in [
        (0, sheet.end("ids"), "input"),
        (first, last, "the rank's workspace"),
        (sheet.left["y"], sheet.end("y"), "output"),
    ]:
        ax.add_artist(Rectangle((left, -2.25), right - left, 0.06, fc=MUTED, lw=0))
        _write(ax, (left + right) / 2, -2.7, text, size=9)

    for rank, (own, experts) in enumerate(zip(recording.tokens, recording.experts, strict=True)):
        top = rank * sheet.band
        corner, size = (LEFT + 0.1, top - 0.35), (sheet.right - LEFT - 0.15, sheet.band - 0.4)
        ax.add_artist(Rectangle(corner, *size, fc="#f7f8fa", ec="#cbd2d9", lw=0.7, zorder=0))
        held = f"expert {experts[0]}"
        if len(experts) > 1:
            held = f"experts {experts[0]} {'and' if len(experts) == 2 else 'to'} {experts[-1]}"
        _write(ax, LEFT + 0.35, top + sheet.band - 2.7, f"rank {rank}", ha="left", size=10, weight="bold")
        _write(ax, LEFT + 0.35, top + sheet.band - 1.6, held, ha="left")
        for row, token in enumerate(own):
            _write(ax, -0.2, top + row + 0.5, f"token {token}", ha="right")
        for name in COUNTERS:
            x, y, _ = sheet.place(rank, name, (0,))
            _write(ax, x - 0.15, y + 0.5, name, ha="right")
        for peer in range(sheet.ranks):
            x, y, _ = sheet.place(rank, COUNTERS[0], (peer,))
            _write(ax, x + 0.5, y - 0.4, f"[{peer}]", color="#69727d", size=8)
            for slot in range(sheet.slots):
                x, y, _ = sheet.place(rank, "activations", (peer, slot, 0))
                _write(ax, x - 0.15, y + 0.5, f"{peer}, {slot}", ha="right", color="#69727d", size=8)

    for index, (fill, _, meaning) in enumerate(STATES.values()):
        x, y = LEFT + 0.2 + 8 * (index // 2), sheet.bottom - 2.4 + 1.2 * (index % 2)
        if meaning:
            ax.add_artist(Rectangle((x, y), 0.7, 0.9, fc=fill, ec="#cbd2d9", lw=0.6))
        else:
            _write(ax, x + 0.35, y + 0.45, "-1", color=NONE, weight="bold")
        _write(ax, x + 0.9, y + 0.45, meaning or "no copy, or no expert", ha="left")


def _follow(ax: Axes, sheet: Sheet, recording: ExchangeRecording, phase: str, token: int) -> None:
    home, copies = recording.path(token)
    row, now = token - recording.tokens[home].start, PHASES.index(phase)

    def outline(rank: int, region: str, at: tuple[int, ...], last: str | None = None) -> float:
        x, y, width = sheet.place(rank, region, at)
        width = width if last is None else sheet.end(last) - x
        ax.add_artist(Rectangle((x, y), width, 1, fill=False, ec=ACCENT, lw=1.8, zorder=4))
        return y + 0.5

    def arrow(start: tuple[float, float], end: tuple[float, float], active: bool) -> None:
        look: dict[str, Any] = {"lw": 1.8} if active else {"lw": 1, "alpha": 0.45}
        ax.add_artist(FancyArrowPatch(start, end, arrowstyle="-|>", mutation_scale=12, color=ACCENT, **look))

    level = outline(home, "x", (row, 0), TABLES[1] if now else "ids")
    for target, slot in copies if now else []:
        there = outline(target, "activations", (home, slot, 0), "combine" if now > 4 else "weights")
        arrow((sheet.end(TABLES[1]) + 0.1, level), (sheet.left["activations"] - 1, there), phase == "send")
        if phase == "take_slots":
            outline(home, "send_counters", (target,))
        if phase in ("take_slots", "clear_unused"):
            outline(target, "recv_counters", (home,))
        if phase == "meet":
            outline(target, "dispatch_flags", (home,))
        if phase == "meet_again":
            outline(home, "combine_flags", (target,))
        if phase == "pull":
            arrow((sheet.end("combine") + 0.1, there), (sheet.left["y"] - 0.05, level), True)
    if phase == "pull":
        outline(home, "y", (row, 0))


def _write(ax: Axes, x: float, y: float, text: str, **look: Any) -> None:
    look = {"ha": "center", "size": 8, "color": INK, **look}
    ax.text(x, y + 0.2, text, in_layout=False, parse_math=False, **look)
