import numpy as np
import pytest
import torch

from moelab import Placement, RoutingTrace

plots = pytest.importorskip("moelab.plots")

# Layer 7 has an empty step. The placements have a row more than the trace, and in another order.
TRACE = RoutingTrace.from_counts(
    [[[1, 1, 1], [6, 2, 0]], [[1, 1, 1], [0, 0, 0]], [[1, 1, 1], [2, 0, 2]]], layers=[4, 7]
)
PLAN = Placement([[0, 1, 0, 2], [0, 1, 2, 2], [1, 2, 1, 0]], ranks=2, num_experts=3, layers=[7, 0, 4])


def test_the_map_is_each_rank_s_load_over_the_mean(ax):
    assert plots.plot_placement(PLAN, TRACE, 7, ax=ax) is ax
    np.testing.assert_equal(
        ax.images[0].get_array().filled(np.nan), [[1.25, np.nan, 0.5], [0.75, np.nan, 1.5]]
    )
    assert [label.get_text() for label in ax.get_yticklabels()] == ["0*, 1", "0*, 2"]
    assert ax.get_title() == "Layer 7: score 1.38"


def test_the_scale_tells_5_times_the_mean_from_16(ax):
    (image,) = plots.plot_placement(PLAN, TRACE, 7, ax=ax).images
    five, sixteen = image.to_rgba(np.array([5.0, 16.0]))
    assert abs(five - sixteen).max() > 0.2 and image.norm(np.array([1.0])) == 0.5


def test_many_ranks_are_numbered(ax):
    trace = RoutingTrace.from_counts([[[1] * 64]])
    plots.plot_placement(Placement.contiguous(trace, ranks=32), trace, 0, colorbar=False, ax=ax)
    assert ax.get_ylabel() == "rank" and ax.figure.axes == [ax]


def test_a_line_is_each_step_s_score_and_its_name_stays_text(ax):
    other = Placement.contiguous(TRACE, ranks=3)
    plots.plot_placement_scores({"_$a^$": other, "ours": PLAN}, TRACE, ax=ax)
    assert ax.lines[1].get_ydata().tolist() == [1.125, 1, 1.25]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        f"_$a^$: {other.score(TRACE):.2f}",
        "ours: 1.15",
        "even load",
    ]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"layers \(4, 7\), got 0"):
        plots.plot_placement(PLAN, TRACE, 0)
    with pytest.raises(TypeError, match=r"placements\['a'\] must be a moelab.Placement"):
        plots.plot_placement_scores({"a": PLAN.table}, TRACE)
    with pytest.raises(TypeError, match="placements must be a dict"):
        plots.plot_placement_scores(PLAN, TRACE)
    with pytest.raises(ValueError, match="1 to 8 placements"):
        plots.plot_placement_scores({}, TRACE)
    with pytest.raises(ValueError, match="some tokens"):
        plots.plot_placement(PLAN, TRACE.steps(slice(0)), 4)


def test_no_plot_or_score_holds_every_step_s_counts(ax):
    """All of them would take 31 MB. The largest tensor is a block's counts, or one layer's loads."""
    trace = RoutingTrace.from_ids(torch.zeros(500, 30, 1, dtype=torch.int64), 256)
    placement = Placement.contiguous(trace, ranks=32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        assert placement.score(trace, step_tokens=1) == 32
        plots.plot_placement(placement, trace, 3, step_tokens=1, ax=ax)
        plots.plot_placement_scores({"a": placement}, trace, step_tokens=1, ax=ax)
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) < 10e6
