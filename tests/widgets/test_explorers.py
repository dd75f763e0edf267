import inspect
from html.parser import HTMLParser

import pytest
import torch

import moelab
from moelab import RoutingTrace

widgets = pytest.importorskip("moelab.widgets")


@pytest.fixture(autouse=True)
def draw_without_pixels(request, monkeypatch):
    """Rasterising is most of a redraw, so only the tests that ask for `pixels` pay for it."""
    if "pixels" not in request.fixturenames:
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


@pytest.fixture
def pixels():
    return lambda widget: bytes(widget.image.value)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.tokens, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if "title" in dict(attrs):
            self.tokens.append(dict(attrs))

    def handle_data(self, data):
        self.text += data


def test_text_stays_text():
    nasty = '<img src=x onerror="f()">&amp;'
    trace = RoutingTrace.from_ids(
        [[[0]], [[1]]], 2, tokens=[nasty, "\u202e\0\ud800"], labels=[nasty], logits=torch.zeros(2, 1, 2)
    )
    routers, text = widgets.explore_routers(trace), widgets.color_text(trace, 0).data
    routers.token.value = 0
    for html in (routers.table.value, text):
        assert "img" not in Page(html).tags and nasty in Page(html).text
    assert r"\u202e\x00\ud800" in text


def test_routers_on_the_example(pixels):
    trace = moelab.example_trace()
    state = torch.get_rng_state()
    widget = widgets.explore_routers(trace)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(widget.routings["mixtral"].ids, trace.ids[:, widget.layer.index].long())
    assert all((row // 4).unique().numel() <= 4 for row in widget.routings["deepseek_v3"].ids)
    before, picture = widget.routings, pixels(widget)
    widget.bias.value = 0.3
    moved = [
        name for name, routing in widget.routings.items() if not torch.equal(routing.ids, before[name].ids)
    ]
    assert moved == ["minimax_m2", "deepseek_v3", "deepseek_v4"] and pixels(widget) != picture


@pytest.mark.parametrize("experts", [1, 7, 12])
def test_no_setting_of_the_routers_is_invalid(experts):
    logits = torch.randn(3, 1, experts)
    widget = widgets.explore_routers(RoutingTrace.from_ids(logits.topk(1).indices, experts, logits=logits))
    for groups in widget.groups.options:
        widget.groups.value = groups
        for top_k in (experts, 1):
            widget.top_k.value = top_k
            widget.top_groups.value = 0  # clamped to the fewest that hold top_k
            assert widget.top_groups.value == (groups if top_k == experts else 1)
            assert widget.routings["deepseek_v3"].ids.shape == (3, top_k)


def test_bad_arguments():
    trace = RoutingTrace.from_ids([[[0]]], 2, layers=[3])
    with pytest.raises(TypeError, match="trace_or_path must be"):
        moelab.explore(trace.ids)
    with pytest.raises(ValueError, match="logits"):
        widgets.explore_routers(trace)
    with pytest.raises(ValueError, match=r"layers \(3,\), got 0"):
        widgets.color_text(trace, 0)


@pytest.mark.parametrize(("experts", "top_k"), [(32, 8), (256, 8), (8, 2), (12, 2), (6, 4)])
def test_the_routers_open_as_their_presets_and_show_weights(experts, top_k):
    logits = torch.randn(50, 1, experts)
    widget = widgets.explore_routers(
        RoutingTrace.from_ids(logits.topk(top_k).indices, experts, logits=logits)
    )
    for name, routing in widget.routings.items():
        expected = moelab.Router(1, experts, top_k, preset=name).select(logits[:, 0])
        assert torch.equal(routing.ids, expected.ids) and torch.equal(routing.weights, expected.weights)
    assert len(widget.image.figure.axes[-1].texts) == 7 * top_k


def test_integer_tensors_are_taken():
    trace = moelab.example_trace()
    numbers = dict(layer=5, expert=8, start=3)
    html = widgets.color_text(trace, **{name: torch.tensor(n) for name, n in numbers.items()}).data
    assert html == widgets.color_text(trace, **numbers).data
    assert "color:#ffffff" in html  # expert 8 is dark
    for widget, names in [
        (moelab.explore(trace), ["text", "layer", "expert", "token"]),
        (widgets.explore_routers(trace), ["layer", "expert", "token"]),
        (widgets.explore_tiles(trace), ["layer", "tokens"]),
    ]:
        for control in (getattr(widget, name) for name in names):
            control.value = torch.tensor(2)
            assert type(control.value) is int and control.value == 2


@pytest.mark.parametrize("name", [name for name in widgets.__all__ if name.startswith("explore")])
def test_a_saved_notebook_says_to_run_the_cell(name):
    explore, trace = getattr(widgets, name), RoutingTrace.from_ids([[[0]]], 2, logits=[[[1.0, 0.0]]])
    wants_trace = any(argument.startswith("trace") for argument in inspect.signature(explore).parameters)
    if name == "explore_exchange":
        widget = explore(moelab.parallel.record_exchange(moelab.MoE(4, 4, 2, 1), [torch.ones(1, 4)] * 2))
    elif name == "explore_placement":
        widget = explore(RoutingTrace.from_counts([[[1, 2]]] * 2))
    elif name == "explore_training":
        widget = explore({"run": trace})
    elif name == "explore_traffic":
        widget = explore(trace, hidden=8)
    elif name == "explore_formats":
        widget = explore(torch.ones(1, 32))
    else:
        widget = explore(trace) if wants_trace else explore()
    assert widget._repr_mimebundle_()["text/plain"].startswith("Run the notebook in JupyterLab")
