"""A score of importance against what ablating an expert really does."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.ticker import NullFormatter

from moelab.hf.measuring import Importance
from moelab.plots.style import ACCENT, axes
from moelab.plots.text import set_title


def plot_ablations(
    scores: Importance,
    ablations: Mapping[tuple[int, int], float],
    by: str = "fisher",
    *,
    ax: Axes | None = None,
) -> Axes:
    """A dot for each (layer, expert) in `ablations`: its score, and the KL that ablating it causes."""
    from scipy import stats

    x, y = [scores.of(expert, by) for expert in ablations], list(ablations.values())
    ax = axes(ax, (4, 3.5))
    ax.scatter(x, y, s=14, color=ACCENT, alpha=0.7, linewidths=0)
    for axis, values, set_scale in ((ax.xaxis, x, ax.set_xscale), (ax.yaxis, y, ax.set_yscale)):
        least = min((value for value in values if value > 0), default=1)
        set_scale("log") if min(values, default=0) > 0 else set_scale("symlog", linthresh=least)
        axis.get_major_locator().set_params(numticks=4)  # type: ignore[call-arg]
        axis.set_minor_formatter(NullFormatter())
    varied = len(set(x)) > 1 and len(set(y)) > 1
    ax.set(xlabel=by, ylabel="KL when ablated (nats)")
    set_title(
        ax, f"{by}\nrank correlation {f'{stats.spearmanr(x, y).statistic:.2f}' if varied else 'undefined'}"
    )
    return ax
