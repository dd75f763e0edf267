"""Pictures of what moves between ranks, and of the model that turns it into time."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import LogLocator, NullFormatter

from moelab.checks import check_choice, check_flags
from moelab.parallel.cost import TimeModel, fit_time_model
from moelab.parallel.traffic import Traffic, byte_unit, format_bytes
from moelab.plots.arguments import check_result
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes, text_color, whole_ticks
from moelab.plots.text import inches, set_legend, set_title, wrap
from moelab.traces.fields import strings

PHASES = ("dispatch", "combine")
COLORS = {"one_sided": ACCENT, "two_sided": "#5ab4d6", "allgather": WARNING, "allreduce": "#d2963c"}
RANK_COLORS = {8: ACCENT, 16: "#3d9a50", 32: "#d2963c", 64: WARNING}
COSTS = {
    "bytes": ("Bytes between ranks", "all ranks, there and back"),
    "memory": ("Buffer memory", "on the rank that needs most"),
    "time": ("Time: a model of GB200, not measured", "modelled µs, there and back"),
}


def plot_traffic(traffic: Traffic, *, phase: str | None = None, ax: Axes | None = None) -> Axes:
    """The bytes from each rank to each rank. The outlined diagonal never leaves its rank.

    `phase` is "dispatch" or "combine". By default it is the dispatch, unless the strategy has none.
    """
    check_result("traffic", traffic, Traffic, "count_traffic")
    phase = PHASES[traffic.comm == "allreduce"] if phase is None else phase
    check_choice("phase", phase, PHASES)
    ax = axes(ax, (5.2, 4.2))
    matrix = getattr(traffic, phase).numpy()
    size, unit = byte_unit(matrix.max())
    top = max(matrix.max(), 1) / size
    image = ax.imshow(matrix / size, cmap="Blues", vmin=0, vmax=top, interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, pad=0.03).set_label(f"{unit} (outlined: stays put)")
    for rank in range(traffic.ranks):
        ax.add_patch(Rectangle((rank - 0.5, rank - 0.5), 1, 1, fill=False, edgecolor=WARNING, linewidth=1))
    if traffic.ranks <= min(8, inches(ax) / 0.28):
        for (source, target), value in np.ndenumerate(matrix / size):
            color = text_color(image.cmap(value / top))
            text = f"{value:.{0 if top >= 100 or size == 1 else 1}f}"
            ax.text(target, source, text, ha="center", va="center", size=8, color=color, in_layout=False)
    for axis in (ax.xaxis, ax.yaxis):
        whole_ticks(axis, 8 if inches(ax) > 2.2 else 3)
    ax.set(xlabel="to rank", ylabel="from rank")
    set_title(ax, f"{traffic.name}: {phase}")
    return ax


def plot_traffic_costs(
    traffics: Sequence[Traffic],
    cost: str = "bytes",
    *,
    model: TimeModel | None = None,
    labels: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Strategies side by side: a bar each, or a line each if `traffics` have several numbers of ranks.

    `cost` is "bytes", "memory" or "time". Time comes from `model`, by default `fit_time_model()`, and is
    hatched or dashed where the model extrapolates. `labels` names each of `traffics`,
    by default after its mode and strategy. Those with the same name share a line.
    """
    if not isinstance(traffics, list | tuple) or not all(isinstance(t, Traffic) for t in traffics):
        raise TypeError(f"traffics must be a list of results of count_traffic, got {traffics!r:.80}")
    if not traffics:
        raise ValueError("traffics must hold at least one result of count_traffic, got none")
    check_choice("cost", cost, COSTS)
    names = _names(traffics, labels)
    values: list[float] = [t.nbytes if cost == "bytes" else t.buffer_bytes for t in traffics]
    guessed = [False] * len(traffics)
    if cost == "time":
        model = fit_time_model() if model is None else model
        check_result("model", model, TimeModel, "fit_time_model")
        estimates = [model.estimate(t) for t in traffics]
        values, guessed = [e.total_us for e in estimates], [not e.fitted for e in estimates]
    show = (lambda value: f"{value:,.0f}") if cost == "time" else format_bytes
    title, label = COSTS[cost]
    counts = sorted({t.ranks for t in traffics})
    ax = axes(ax)
    if len(counts) == 1:
        bars = ax.barh(
            range(len(values)), values, color=[COLORS[t.comm] for t in traffics], edgecolor="white"
        )
        for bar, guess in zip(bars, guessed, strict=True):
            bar.set_hatch("//" if guess else "")
        ax.bar_label(bars, [show(value) for value in values], padding=3)
        shown = [f"{name:.40}" for name in names]
        ax.set_yticks(range(len(values)), shown, parse_math=False, size=10 if inches(ax) > 2 else 8)
        room = max(inches(ax) - 0.7, 0.8)  # the names take the rest
        ax.set(xlim=(0, (1.15 + 0.7 / room) * max(*values, 1)), ylim=(len(values) - 0.5, -0.5), xticks=[])
        set_title(ax, wrap(ax, title, 14))  # shorter lines, since the names narrow the Axes
        ax.set_xlabel(wrap(ax, label) + "\nhatched: extrapolated" * any(guessed))
        return ax
    lines = []
    for number, name in enumerate(dict.fromkeys(names)):
        own = sorted((i for i, other in enumerate(names) if other == name), key=lambda i: traffics[i].ranks)
        x, y = [traffics[i].ranks for i in own], np.array([values[i] or np.nan for i in own])
        dashed, color = np.array([guessed[i] for i in own]), COLORS[traffics[own[0]].comm]
        lines += ax.plot(
            x, y, "--" if dashed.any() else "-", color=color, marker="os^vDx"[number % 6], fillstyle="none",
            label=name, markersize=9 if number == 0 else 6,  # still seen under an equal line
        )  # fmt: skip
        if dashed.any() and not dashed.all():
            ax.plot(x, np.where(dashed, np.nan, y), color=color)
    if any(guessed):
        lines.append(Line2D([], [], linestyle="--", color=MUTED, label="extrapolated"))
    ax.set(xscale="log", yscale="log", xlabel="ranks", ylabel=label)
    set_title(ax, title)
    ticks = counts[:1]
    apart = (counts[-1] / counts[0]) ** (1 / min(12, 3 * inches(ax)))  # the least ratio between two labels
    for count in counts:
        if count / ticks[-1] >= apart:
            ticks.append(count)
    ax.set_xticks(ticks, map(str, ticks))
    low, high = ax.get_ylim()
    if high < 5 * low:  # or a difference of 1% fills the picture, between ticks that all read the same
        ax.update_datalim([(counts[0], (low * high * factor) ** 0.5) for factor in (1 / 5, 5)])
        ax.autoscale_view()  # fixed limits would cut off a neighbour that shares the axis
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter(lambda value, _: show(value))
    ax.minorticks_off()
    set_legend(ax, lines, "beside")
    return ax


def plot_time_model(
    model: TimeModel, phase: str = "dispatch", *, errors: bool = False, ax: Axes | None = None
) -> Axes:
    """The model's curve among the published timings, or with `errors` how far it is from each."""
    check_choice("phase", phase, PHASES)
    check_flags(errors=errors)
    check_result("model", model, TimeModel, "fit_time_model")
    rows = [row for row in model.rows if row.phase == phase]
    ax = axes(ax)
    sizes = np.geomspace(min(row.nbytes for row in rows), max(row.nbytes for row in rows), 100)
    curve = [0 if errors else getattr(model, phase).microseconds(size) for size in sizes]
    lines = ax.plot(sizes, curve, color=INK, linewidth=1, label="no error" if errors else "model")
    for ranks, plain in dict.fromkeys((row.ranks, row.format == "bf16") for row in rows):
        own = [row for row in rows if (row.ranks, row.format == "bf16") == (ranks, plain)]
        name = f"{ranks} ranks" if plain else "quantised"
        lines += ax.plot(
            [row.nbytes for row in own], [100 * row.error if errors else row.published_us for row in own],
            "o" if plain else "D", color=RANK_COLORS[ranks], markersize=5,
            fillstyle="full" if own[0].fitted else "none",
            label=f"{name}, {'fitted' if own[0].fitted else 'held out'}",
        )  # fmt: skip
    ax.set(xscale="log", xlabel="bytes that leave a rank")
    ax.xaxis.set_major_formatter(lambda value, _: format_bytes(value))
    ax.xaxis.set_major_locator(LogLocator(numticks=max(3, int(1.6 * inches(ax)))))
    if errors:
        limit = 110 * max(abs(row.error) for row in model.rows)
        ax.set(ylabel="error, % (below 0: too fast)", ylim=(-limit, limit))
        set_title(ax, f"{phase.capitalize()}: the model's error")
    else:
        ax.set(yscale="log", ylabel="µs")
        set_title(ax, f"{phase.capitalize()}: model and NVIDIA's GB200 timings")
        ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_formatter(NullFormatter())
    set_legend(ax, lines, "beside")
    return ax


def _names(traffics: Sequence[Traffic], labels: Sequence[str] | None) -> Sequence[str]:
    names = [t.name for t in traffics] if labels is None else strings("labels", labels)
    if len(names) != len(traffics):
        raise ValueError(f"labels must name each of the {len(traffics)} traffics, got {len(names)}")
    (name, ranks), times = Counter(zip(names, (t.ranks for t in traffics), strict=True)).most_common(1)[0]
    if times > 1:
        raise ValueError(f"labels must tell traffics apart, got {times} named {name!r:.80} on {ranks} ranks")
    return names
