import math

import numpy as np
import pytest
import torch

from moelab import RoutingTrace

plots = pytest.importorskip("moelab.plots")

RUN = RoutingTrace.from_counts([[[3, 1], [2, 2]], [[0, 0], [4, 0]], [[0, 0], [0, 0]]], layers=[4, 7])


def test_balance_is_averaged_over_the_layers_that_have_tokens(ax):
    by_ids = RoutingTrace.from_ids([[[0]], [[0]], [[1]], [[2]]], 4, step_ids=[5, 5, 9, 9])
    assert plots.plot_training({"_$\\bad$": RUN, "ids": by_ids}, ax=ax) is ax
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [1.25, 2, math.nan])
    assert ax.lines[1].get_xydata().tolist() == [[0, 4], [1, 2]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_$\\bad$", "ids", "even load"]
    assert ax.figure.axes == [ax]


def test_losses_go_below_in_their_run_s_colour(ax):
    losses = {"c": {2: 0.5, 0: 1.5}, "b": [torch.tensor(3.0, requires_grad=True), 2]}
    plots.plot_training(dict.fromkeys("abc", RUN), losses=losses, ax=ax)
    below = ax.figure.axes[-1]
    assert [line.get_xydata().tolist() for line in below.lines] == [[[0, 1.5], [2, 0.5]], [[0, 3], [1, 2]]]
    assert [line.get_color() for line in below.lines] == [ax.lines[2].get_color(), ax.lines[1].get_color()]
    assert below.get_position().y1 < ax.get_position().y0


def test_a_long_run_is_drawn_as_means(ax):
    plots.plot_training({"long": RoutingTrace.from_counts([[[1, 1]], [[2, 0]]] * 499 + [[[2, 0]]])}, ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[step + 0.5, 1.5] for step in range(0, 998, 2)] + [[998, 2]]


def test_load_by_step(ax):
    assert plots.plot_load_by_step(RUN, 7, ax=ax) is ax
    np.testing.assert_allclose(ax.images[0].get_array().data, [[1, 2, math.nan], [1, 0, math.nan]])
    with pytest.raises(ValueError, match=r"layers \(4, 7\), got 0"):
        plots.plot_load_by_step(RUN, 0, ax=ax)


@pytest.mark.parametrize(
    ("runs", "losses", "error", "says"),
    [
        (RUN, None, TypeError, "runs must be a dict"),
        ({}, None, ValueError, "1 to 6 traces, got 0"),
        (dict.fromkeys("abcdefg", RUN), None, ValueError, "1 to 6 traces, got 7"),
        ({"a": RUN.step_counts}, None, TypeError, r"runs\['a'\] must be a RoutingTrace"),
        ({"a": RUN.steps(slice(2, 3))}, None, ValueError, r"runs\['a'\] must have some tokens"),
        ({"a": RUN}, [1.0], TypeError, "losses must be a dict"),
        ({"a": RUN}, {"b": [1.0]}, ValueError, r"named as the runs \['a'\], got 'b'"),
        ({"a": RUN}, {"a": 1.0}, TypeError, r"losses\['a'\] must be a number for each step"),
        ({"a": RUN}, {"a": torch.ones(3, 2)}, TypeError, r"losses\['a'\] must be a number for each step"),
        ({"a": RUN}, {"a": {-1: 1.0}}, ValueError, r"a step of losses\['a'\] must be at least 0"),
    ],
)
def test_bad_arguments(runs, losses, error, says):
    with pytest.raises(error, match=says):
        plots.plot_training(runs, losses=losses)


def test_a_free_axes_has_no_room_for_losses():
    free = pytest.importorskip("matplotlib.figure").Figure().add_axes((0, 0, 1, 1))
    with pytest.raises(ValueError, match="ax must be a subplot"):
        plots.plot_training({"a": RUN}, losses={"a": [1.0]}, ax=free)
