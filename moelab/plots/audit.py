"""What audits measured in the tail."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from moelab.numerics.audit_run import Check
from moelab.plots.arguments import check_named
from moelab.plots.numerics import COLORS
from moelab.plots.style import ACCENT, INK, WARNING, axes
from moelab.plots.text import set_legend, set_title, wrap
from moelab.report import UNSURE, Report

_COLORS = (ACCENT, WARNING, "#e08214", "#1b9e77", "#762a83", INK)
_TOP = 2.5


def plot_audit(reports: Report[Check] | Mapping[str, Report[Check]], *, ax: Axes | None = None) -> Axes:
    """Tail mass over true mass at each gap, with exact intervals, for a report or up to six named ones.

    Where there were not enough draws, only the interval is drawn, dotted. A triangle is above the scale.
    """
    named = {reports.subject: reports} if isinstance(reports, Report) else reports
    check_named("reports", named, "reports", len(_COLORS))
    if not all(isinstance(report, Report) and report.kind == "Audit" for report in named.values()):
        raise TypeError(f"reports must be a result of audit or a dict of them, got {type(reports).__name__}")
    gaps = sorted({check.gap for report in named.values() for check in report.checks if check.gap})
    if not gaps:
        raise ValueError("reports must hold a measurement of the tail, but no tail check got any ids")

    ax = axes(ax)
    legend = []
    spare = (color for color in _COLORS if color not in map(COLORS.get, named))
    for index, (name, report) in enumerate(named.items()):
        color, shift = COLORS.get(name) or next(spare), 0.12 * (index - (len(named) - 1) / 2)
        legend.append(Line2D([], [], color=color, marker="o", label=str(name)))
        for check in report.checks:
            if check.gap and check.interval and check.expected and check.observed is not None:
                x, ratio = gaps.index(check.gap) + shift, check.observed / check.expected
                ax.vlines(x, *check.interval, color, "dotted" if check.verdict == UNSURE else "solid")
                if check.verdict != UNSURE:
                    ax.plot(x, min(ratio, _TOP), "^" if ratio > _TOP else "o", color=color, clip_on=False)
    legend.append(Line2D([], [], color=INK, linestyle="dotted", label=UNSURE))
    legend.append(ax.axhline(1, color=INK, linewidth=0.8, zorder=0, label="exact"))
    ax.set_xticks(range(len(gaps)), [f"{gap:g}" for gap in gaps])
    ax.set(xlim=(-0.5, len(gaps) - 0.5), ylim=(-0.08, _TOP))
    ax.set(xlabel=wrap(ax, "gap below the top logit"), ylabel="tail mass, sampled / true")
    set_title(ax, "Tail mass, with exact 99.995% intervals")
    set_legend(ax, legend, "beside")
    return ax
