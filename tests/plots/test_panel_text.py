"""The routing plots' text, in a narrow panel and in any script."""

import itertools

import pytest

import moelab
from moelab import stats

plots = pytest.importorskip("moelab.plots")
Figure = pytest.importorskip("matplotlib.figure").Figure

TRACE = moelab.example_trace()
DIFF = moelab.diff(TRACE, moelab.example_trace("bf16"))
ROUTING = moelab.route(TRACE.logits[:3, 0], 8)
CALLS = {
    "load": (plots.plot_load, TRACE),
    "path": (plots.plot_path, TRACE, 100),
    "margins": (plots.plot_margins, TRACE, 100),
    "diff": (plots.plot_diff, DIFF),
    "flip margins": (plots.plot_flip_margins, DIFF, TRACE),
    "routing": (plots.plot_routing, ROUTING, 32),
    "router loads": (plots.plot_router_loads, {"mine": ROUTING}, 32),
} | {f"stats.{name}": (plots.plot_stats, getattr(stats, name)(TRACE)) for name in stats.__all__}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", CALLS)
def test_nothing_collides_in_three_panels_across_a_page(name):
    figure, (plot, *arguments) = Figure((6.75, 2.6), layout="constrained"), CALLS[name]
    panels = [plot(*arguments, ax=ax) for ax in figure.subplots(1, 3)]
    figure.draw_without_rendering()
    low, high = panels[0].get_xlim()
    ticks = [tick for tick in panels[0].get_xticklabels() if low <= tick.get_position()[0] <= high]
    texts = [text for ax in panels for text in (ax.title, ax.xaxis.label, *ax.texts)]
    boxes = [text.get_window_extent() for text in texts + ticks if text.get_text()]
    assert panels[0].get_title() and not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(box.x0 >= 0 and box.x1 <= figure.bbox.width for box in boxes)


@pytest.mark.filterwarnings("error")
def test_a_label_takes_any_installed_font_and_is_never_a_box(ax):
    # DejaVu Sans lacks the first, which matplotlib's STIX has. No font has the last two.
    plots.plot_routing(ROUTING, 32, labels=["の", "a\ud800", "\U000e0fff"], ax=ax)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_yticklabels()] == ["の", r"a\ud800", r"\U000e0fff"]
