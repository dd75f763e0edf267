import math

import pytest

import moelab
from moelab.parallel import count_traffic, fit_time_model

plots = pytest.importorskip("moelab.plots")

TRACE = moelab.RoutingTrace.from_ids([[[0]], [[3]], [[3]], [[3]]], 4)
MODEL = fit_time_model()


def traffic(ranks=2, **options):
    return count_traffic(TRACE, ranks=ranks, hidden=496, **options)


def test_the_matrix_has_sources_as_rows(ax):
    plots.plot_traffic(traffic(), ax=ax)
    assert ax.images[0].get_array().tolist() == [[1, 1], [0, 2]]
    assert {t.get_position(): t.get_text() for t in ax.texts}[0, 1] == "0.0"
    assert ax.get_ylabel() == "from rank" and ax.figure.axes[1].get_ylabel().startswith("kB")


def test_an_allreduce_shows_its_combine(ax):
    assert plots.plot_traffic(traffic(mode="TEP"), ax=ax).get_title() == "TEP allreduce: combine"


@pytest.mark.parametrize("cost", ["bytes", "memory", "time"])
def test_bars_are_the_costs_and_time_is_called_a_model(ax, cost):
    both = [traffic(), traffic(comm="allgather")]
    plots.plot_traffic_costs(both, cost, ax=ax)
    for bar, t in zip(ax.patches, both, strict=True):
        assert (
            bar.get_width()
            == {"bytes": t.nbytes, "memory": t.buffer_bytes, "time": MODEL.estimate(t).total_us}[cost]
        )
        assert bool(bar.get_hatch()) == (cost == "time")  # no timing is of 2 ranks
    assert ("model" in ax.get_title()) == (cost == "time")


def test_several_numbers_of_ranks_give_lines_that_are_dashed_where_the_model_extrapolates(ax):
    trace = moelab.RoutingTrace.from_ids([[[expert]] for expert in range(16)], 16)
    traffics = [count_traffic(trace, ranks=ranks, hidden=496) for ranks in (16, 8, 4)]
    whole, fitted = plots.plot_traffic_costs(traffics, "time", ax=ax).lines
    points = [[t.ranks, MODEL.estimate(t).total_us] for t in traffics[::-1]]
    assert whole.get_xydata().tolist() == points and fitted.get_xydata().tolist()[1:] == points[1:]
    assert (fitted.get_linestyle(), whole.get_linestyle()) == ("-", "--") and math.isnan(
        fitted.get_ydata()[0]
    )


@pytest.mark.parametrize("errors", [False, True])
def test_held_out_timings_are_hollow(ax, errors):
    _, *dots = plots.plot_time_model(MODEL, errors=errors, ax=ax).lines
    hollow = [y for line in dots if line.get_fillstyle() == "none" for y in line.get_ydata()]
    rows = [row for row in MODEL.rows if row.phase == "dispatch" and not row.fitted]
    assert hollow == [100 * row.error if errors else row.published_us for row in rows]
    assert "model" in ax.get_title()


def test_bad_arguments(ax):
    for call, error, message in [
        (lambda: plots.plot_traffic(TRACE, ax=ax), TypeError, "count_traffic"),
        (lambda: plots.plot_traffic(traffic(), phase="rows", ax=ax), ValueError, "phase"),
        (lambda: plots.plot_traffic_costs(traffic(), ax=ax), TypeError, "list"),
        (lambda: plots.plot_traffic_costs([], ax=ax), ValueError, "at least one"),
        (lambda: plots.plot_traffic_costs([traffic()], "speed", ax=ax), ValueError, "cost"),
        (lambda: plots.plot_time_model(traffic(), ax=ax), TypeError, "fit_time_model"),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_labels_tell_two_settings_of_one_strategy_apart(ax):
    traffics = [traffic(ranks, fp8_combine=fp8) for ranks in (2, 4) for fp8 in (False, True)]
    for labels, error in [(None, ValueError), (["a"], ValueError), ("abcd", TypeError)]:
        with pytest.raises(error, match="labels must"):
            plots.plot_traffic_costs(traffics, labels=labels, ax=ax)
    _, fp8 = plots.plot_traffic_costs(traffics, labels=["bf16", "fp8"] * 2, ax=ax).lines
    assert list(fp8.get_ydata()) == [t.nbytes for t in traffics[1::2]]


def test_labels_stay_text(ax):
    plots.plot_traffic_costs([traffic(), traffic()], labels=["$x$", "<b>"], ax=ax)
    shown = [(label.get_text(), label.get_parse_math()) for label in ax.get_yticklabels()]
    assert shown == [("$x$", False), ("<b>", False)]


def test_a_flat_line_over_many_ranks_has_readable_ticks(ax):
    plots.plot_traffic_costs([traffic(ranks, mode="DTP") for ranks in range(2, 65)], "time", ax=ax)
    low, high = ax.get_ylim()
    assert high > 4 * low and 5 <= len(ax.get_xticks()) <= 13
    assert ax.get_autoscaley_on()
