import io

import pytest
import torch

from moelab import Routing, RoutingTrace

plots = pytest.importorskip("moelab.plots")
Figure = pytest.importorskip("matplotlib.figure").Figure


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.add_subplot()
    figure.savefig(io.BytesIO())  # some faults show only when a figure is drawn


@pytest.fixture
def trace():
    ids = [[[0, 1], [3, -1]], [[0, 2], [1, 3]]]
    weights = [[[0.25, 0.75], [1.0, 9.0]], [[0.5, 0.5], [0.5, 0.5]]]
    logits = torch.tensor([4.0, 3.0, 1.0, 0.0]).expand(2, 2, 4)
    return RoutingTrace.from_ids(ids, 4, layers=[5, 9], weights=weights, logits=logits)


def test_load_is_relative_and_layers_keep_their_numbers(trace, ax):
    assert plots.plot_load(trace, ax=ax) is ax
    assert ax.images[0].get_array().T.tolist() == [[2, 1, 1, 0], pytest.approx([0, 4 / 3, 0, 8 / 3])]
    assert [label.get_text() for label in ax.get_xticklabels() if label.get_text()] == ["5", "9"]


def test_path_skips_empty_slots_and_follows_the_heaviest(trace, ax):
    plots.plot_path(trace, 0, ax=ax)
    assert ax.collections[0].get_offsets().tolist() == [[0, 0], [0, 1], [1, 3]]
    assert ax.lines[0].get_ydata().tolist() == [1, 3]


def test_margins(trace, ax):
    plots.plot_margins(trace, 0, ax=ax)
    assert [bar.get_height() for bar in ax.patches] == [2, -4]
    assert ax.patches[0].get_facecolor() != ax.patches[1].get_facecolor()


def test_routing_adds_repeats_and_takes_labels_as_text(ax, device):
    ids = torch.tensor([[2, 2], [1, 7]], device=device)
    routing = Routing(ids, torch.tensor([[0.25, 0.5], [0.1, torch.nan]], device=device))
    plots.plot_routing(routing, 4, labels=[r"$\nonsense$", "b"], ax=ax)
    assert [(*text.get_position(), text.get_text()) for text in ax.texts] == [(2, 0, "0.75"), (1, 1, "0.10")]


def test_router_loads(ax):
    ones = torch.ones(2, 1)
    routings = {
        "even": Routing(torch.tensor([[0], [1]]), ones),
        "$^$": Routing(torch.tensor([[1], [-1]]), ones),
    }
    assert plots.plot_router_loads(routings, 2, ax=ax).images[0].get_array().tolist() == [[1, 1], [0, 2]]


def test_bad_arguments(trace):
    with pytest.raises(ValueError, match="token must be between 0 and 1, got 2"):
        plots.plot_path(trace, 2)
    with pytest.raises(ValueError, match="counts only"):
        plots.plot_path(RoutingTrace.from_counts([[[1]]]), 0)
    with pytest.raises(ValueError, match="logits"):
        plots.plot_margins(RoutingTrace.from_ids([[[0]]], 2), 0)
    with pytest.raises(TypeError, match="trace must be"):
        plots.plot_load(trace.counts())
    with pytest.raises(ValueError, match="between 1 and 64, got 65"):
        plots.plot_routing(Routing(torch.zeros(65, 1).long(), torch.ones(65, 1)), 2)


def test_expert_colours_are_stable_distinct_and_carry_dark_text():
    from matplotlib.colors import to_rgba_array

    from moelab.plots.style import INK, expert_colors

    colors = expert_colors(256)
    assert colors[:8] == expert_colors(8) and len(set(colors[:128])) == 128
    rgb = torch.tensor(to_rgba_array([INK, *colors])[:, :3])
    light = ((rgb + 0.055) / 1.055) ** 2.4 @ torch.tensor([0.2126, 0.7152, 0.0722]).double() + 0.05
    assert (light[1:] / light[0]).min() > 4  # WCAG's contrast ratio
