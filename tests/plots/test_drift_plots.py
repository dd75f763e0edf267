import pytest

import moelab
from moelab import RoutingTrace

plots = pytest.importorskip("moelab.plots")

LOGITS = [[[1.0, 1.0], [2.0, 0.0]], [[1.0, 0.0], [0.5, 0.0]]]
A = RoutingTrace.from_ids([[[0], [0]], [[0], [0]]], 2, layers=[3, 7], logits=LOGITS)
B = RoutingTrace.from_ids([[[1], [0]], [[0], [1]]], 2, layers=[3, 7])


def test_bars_are_shares_and_the_line_adds_up_first_flips():
    ax = plots.plot_diff(moelab.diff(A, B))
    assert [bar.get_height() for bar in ax.patches] == [0.5, 0.5]
    assert ax.lines[0].get_ydata().tolist() == [0.5, 1.0]
    assert ax.xaxis.get_major_formatter()(1, 0) == "7"
    assert plots.plot_diff(moelab.diff(A, A)).get_ylim() == (0, 1)


def test_the_histogram_counts_every_choice_and_every_flip_even_at_a_tie():
    every, flips = (p.get_data().values for p in plots.plot_flip_margins(moelab.diff(A, B), A).patches)
    assert (every.sum(), flips.sum(), flips[0]) == (4, 2, 1)


def test_negative_margins_are_not_shown_as_near_ties():
    biased = RoutingTrace.from_ids(B.ids, 2, layers=[3, 7], logits=LOGITS)  # one tie, and one margin of -0.5
    result = moelab.diff(biased, A)
    ax = plots.plot_flip_margins(result, biased)
    assert [patch.get_data().values.sum() for patch in ax.patches] == [3, 1]
    assert "1 negative margins, 1 at flips" in ax.get_title()
    assert "negative" in repr(result) and "negative" not in repr(moelab.diff(A, B))
    with pytest.raises(ValueError, match="one of the two"):
        plots.plot_flip_margins(moelab.diff(A, B), biased)


def test_bad_arguments():
    with pytest.raises(TypeError, match="result must be"):
        plots.plot_diff(A)
    with pytest.raises(ValueError, match="logits"):
        plots.plot_flip_margins(moelab.diff(A, B), B)
    with pytest.raises(ValueError, match="one of the two"):
        plots.plot_flip_margins(moelab.diff(A, B), moelab.example_trace())
