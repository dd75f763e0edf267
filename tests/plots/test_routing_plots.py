import io
import itertools

import pytest
import torch

from moelab import Routing, RoutingTrace
from moelab.traces.display import expert_colors

plots = pytest.importorskip("moelab.plots")
Figure = pytest.importorskip("matplotlib.figure").Figure
to_hex = pytest.importorskip("matplotlib.colors").to_hex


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


def test_the_load_scale_is_centred_on_even_and_tells_5_from_16(trace, ax):
    image = plots.plot_load(trace, ax=ax).images[0]
    assert image.norm([0, 0.5, 1, 32]).tolist() == pytest.approx([0, 0.25, 0.5, 1])
    greys = [sum(image.to_rgba(load)[:3]) / 3 for load in (1.0, 2.0, 5.0, 16.0)]
    assert all(lighter - darker > 0.15 for lighter, darker in itertools.pairwise(greys))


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


@pytest.mark.parametrize(("experts", "tokens", "top_k"), [(64, 2, 8), (256, 3, 8), (256, 64, 8), (64, 1, 64)])
def test_routing_shows_every_weight_and_its_expert_among_many(ax, experts, tokens, top_k):
    weights, ids = torch.rand(tokens, experts).topk(top_k)
    plots.plot_routing(Routing(ids, weights), experts, ax=ax)
    ticks, drawn = [label.get_text() for label in ax.get_xticklabels()], {}
    (cells,) = ax.collections
    for text, cell, fill in zip(ax.texts, cells.get_paths(), cells.get_facecolor(), strict=True):
        (column, row), (expert, _, weight) = text.get_position(), text.get_text().rpartition(":")
        expert = int(expert or ticks[column])
        drawn[row, expert] = float(weight)
        assert tuple(cell.vertices[:4].mean(0)) == pytest.approx((column, row))
        assert to_hex(fill) == expert_colors(experts)[expert]
    pairs = ((row, slot) for row in range(tokens) for slot in range(top_k))
    assert drawn == pytest.approx({(r, int(ids[r, s])): float(weights[r, s]) for r, s in pairs}, abs=0.0051)
    assert len({text.get_position() for text in ax.texts}) == ids.numel()
    assert ax.get_xlim()[1] < max(32, top_k)


@pytest.mark.parametrize("experts", [4, 100])
def test_ids_that_are_not_drawn_are_counted(ax, experts):
    routing, other = Routing(torch.tensor([[-1, experts]]), torch.ones(1, 2)), Figure().add_subplot()
    note = f"not drawn: 2 ids outside 0 to {experts - 1}"
    assert note in plots.plot_routing(routing, experts, ax=ax).get_xlabel()
    assert note in plots.plot_router_loads({"a": routing}, experts, ax=other).get_xlabel()
    routing = Routing(torch.tensor([[0, experts - 1]]), torch.ones(1, 2))
    assert "not drawn" not in plots.plot_routing(routing, experts, ax=other).get_xlabel()


def test_integer_tensors_are_taken(trace, device):
    def picture(plot, *args):
        figure, png = Figure(dpi=30), io.BytesIO()
        plot(*args, ax=figure.add_subplot())
        figure.savefig(png)
        return png.getvalue()

    routing = Routing(trace.ids[:, 0].long(), trace.weights[:, 0])
    for plot, data, number in [
        (plots.plot_path, trace, 1),
        (plots.plot_margins, trace, 1),
        (plots.plot_routing, routing, 4),
        (plots.plot_router_loads, {"a": routing}, 4),
    ]:
        assert picture(plot, data, torch.tensor(number, device=device)) == picture(plot, data, number)
