"""Pictures of a sampler's noise, and of what its arithmetic does to the tail."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from torch import Tensor

from moelab.bench.tables import Results
from moelab.numerics.exhibits import Race, exhibit
from moelab.numerics.predict import ReplyCost
from moelab.plots.arguments import check_named
from moelab.plots.style import ACCENT, INK, MUTED, WARNING, axes
from moelab.plots.text import set_legend, set_title, wrap

# A sampler keeps its colour in every figure.
COLORS = {
    "gumbel_fp32": "#e08214",
    "gumbel_fp16": "#8c510a",
    "gumbel_bf16": INK,
    "gumbel_fp64": "#7f7f00",
    "flashinfer_before": WARNING,
    "flashinfer_after": "#762a83",
    "exponential_race": "#1b9e77",
    "gumbel_log1p": "#00a5c4",
    "cdf_fp32": "#4d9221",
    "cdf_fp16": "#c51b7d",
    "moelab": ACCENT,
}
# The contender in the benchmark's `tail` suite whose arithmetic each sampler has.
CONTENDERS = {
    "gumbel_fp32": "textbook-gumbel",
    "flashinfer_after": "flashinfer-gumbel",
    "exponential_race": "torch.multinomial",
    "gumbel_log1p": "vllm",
    "moelab": "moelab",
}
MAX_LINES = 16
LEAST_TOKENS = 1e-9


def plot_noise(names: Sequence[str], *, ax: Axes | None = None) -> Axes:
    """The noise that each of these Gumbel-max exhibits makes of its luckiest random words, and the ideal."""
    if isinstance(names, str) or not isinstance(names, Sequence):
        raise TypeError(f"names must be a list of exhibits' names, got {names!r:.80}")
    luck = 2 ** -torch.arange(2, 33.01, 1 / 16, dtype=torch.float64)  # 1 - u, in real numbers
    lines = {}
    for name in names:
        if not isinstance(sampler := exhibit(name), Race):
            raise ValueError(f"names must be exhibits that give each token a noise, got {name!r}")
        places = (luck * 2**sampler.bits).long()
        noise = sampler.noise(places if sampler.step > 0 else 2**sampler.bits - 1 - places).double()
        lines[name] = -noise.log() if sampler.divides else noise
    ax, floor = axes(ax), -6
    handles = ax.plot(1 / luck, -(-(-luck).log1p()).log(), ":", color=INK, zorder=3, label="exact")
    for name, noise in lines.items():
        handles += ax.plot(1 / luck, noise.clamp(min=floor), color=COLORS[name], linewidth=1.8, label=name)
    ax.set(xscale="log", xlabel="luck, 1 / (1 - u)", ylabel="noise", ylim=(floor - 1, 48))
    ax.set_xticks([1e3, 1e6, 1e9], ["1e3", "1e6", "1e9"])
    ax.set_yticks([floor, 0, 10, 20, 30, 40], ["-inf", "0", "10", "20", "30", "40"])
    ax.minorticks_off()
    set_title(ax, "The noise from the luckiest words")
    set_legend(ax, handles, "beside")
    return ax


def plot_tail_ratios(
    gaps: Sequence[float] | Tensor,
    ratios: Mapping[str, Sequence[float] | Tensor],
    *,
    measured: Results | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A line for each name in `ratios`, which holds what `moelab.numerics.tail_ratio` gave at `gaps`.

    The scale is linear up to 1, where the tail is lost, and logarithmic above, where it is invented.
    `measured` is a benchmark run with the `tail` suite. It adds the counts of the real samplers that the
    names stand for, with two standard errors, at the gaps where at least ten tail tokens were expected.
    """
    x = _series("gaps", gaps)
    check_named("ratios", ratios, "series", MAX_LINES)
    lines = {name: _series(f"ratios[{name!r:.40}]", values, len(x)) for name, values in ratios.items()}
    if measured is not None and not (isinstance(measured, Mapping) and measured.get("tail")):
        raise ValueError(f"measured must be a benchmark run with the tail suite, got {measured!r:.60}")
    ax = axes(ax)
    handles: list[Any] = [ax.axhline(1, color=INK, linewidth=0.8, linestyle=":", label="exact", zorder=3)]
    for name, values in lines.items():
        handles += ax.plot(x, values, color=COLORS.get(name), linewidth=1.8, label=name)
    if measured is not None:
        for name in lines:
            _draw_counts(ax, name, measured)
        handles.append(Line2D([], [], color=INK, marker="o", linestyle="", label="measured"))

    highest = max((value for values in lines.values() for value in values if value < math.inf), default=0)
    if highest > 2:
        scale_ratios(ax, min(max(highest * 1.5, 10), 1e6))
    else:
        ax.set_ylim(-0.04, max(1.3, highest * 1.05, ax.dataLim.y1 * 1.03))
    title = "Below 1 the tail is lost, and above 1 invented"
    if measured is not None:
        title = f"Predicted, and measured on {measured['device']}"
    ax.set(xlabel=wrap(ax, "gap below the top logit"), ylabel="tail mass, sampled / true")
    set_title(ax, title)
    set_legend(ax, handles, "beside")
    return ax


def plot_reply_cost(costs: Sequence[ReplyCost], *, ax: Axes | None = None) -> Axes:
    """The tokens that a reply holds at each gap below the top logit: bars if exact, and a line a sampler.

    `costs` come from `moelab.numerics.reply_cost`, all on the same logits, temperature and length.
    """
    if not isinstance(costs, Sequence) or not all(isinstance(cost, ReplyCost) for cost in costs):
        raise TypeError(f"costs must be a list of what reply_cost returns, got {costs!r:.80}")
    if not 1 <= len(costs) <= MAX_LINES:
        raise ValueError(f"costs must have 1 to {MAX_LINES} entries, got {len(costs)}")
    first = costs[0]
    if not all(torch.equal(cost.exact, first.exact) for cost in costs):
        raise ValueError("costs must share their logits, temperature and tokens, got different ones")
    ax = axes(ax)
    edges = range(len(first.exact) + 1)
    ax.stairs(first.exact.tolist(), edges, fill=True, color=MUTED, alpha=0.45, label="exact")
    for cost in costs:
        ax.stairs(cost.sampled.tolist(), edges, color=COLORS[cost.name], linewidth=1.8, label=cost.name)
    seen = torch.stack([first.exact, *(cost.sampled for cost in costs)]).amax(0) > LEAST_TOKENS
    ax.set(ylim=(LEAST_TOKENS, 2 * first.tokens), yscale="log", xlim=(0, int(seen.nonzero().max()) + 2))
    powers = range(round(math.log10(LEAST_TOKENS)), int(math.log10(first.tokens)) + 1, 3)
    ax.set_yticks([10.0**n for n in powers], [f"{10**n:,}" if 0 <= n <= 6 else f"1e{n}" for n in powers])
    ax.minorticks_off()  # these and typeset powers make a widget slow
    ax.set(xlabel=wrap(ax, "gap below the top logit"), ylabel="expected tokens")
    title = f"A reply of {first.tokens:,} tokens at temperature {first.temperature:g}"
    set_title(ax, title)
    set_legend(ax, loc="beside")
    return ax


def scale_ratios(ax: Axes, top: float) -> None:
    ax.set_yscale("symlog", linthresh=1, linscale=max(1, math.log10(top) / 1.5))
    ticks = [0, 0.5, 1, *(10**power for power in range(1, int(math.log10(top)) + 1))]
    ax.set_yticks(ticks, [f"{tick:,}" for tick in ticks])
    ax.set_ylim(-0.04, top)


def _draw_counts(ax: Axes, name: str, run: Results) -> None:
    points = []
    for cell in run["tail"]:
        entry = cell["contenders"].get(CONTENDERS.get(name), {})
        if "drawn" in entry and cell["expected"] >= 10:
            error = 2 * math.sqrt(entry["drawn"] * (1 - entry["drawn"] / cell["draws"]))
            points.append((cell["gap"], entry["drawn"] / cell["expected"], error / cell["expected"]))
    if points:
        x, y, errors = zip(*points, strict=True)
        ax.errorbar(x, y, errors, fmt="o", color=COLORS[name], mec="white", zorder=4)


def _series(name: str, values: Any, length: int | None = None) -> list[float]:
    try:
        series = torch.as_tensor(values, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be a sequence of numbers, got {values!r:.80}") from error
    if series.ndim != 1 or length not in (None, len(series)):
        raise ValueError(f"{name} must have shape [{length or 'G'}], got {list(series.shape)}")
    return series.tolist()
