import pytest
import torch

import moelab
from moelab import RoutingTrace, stats

pytest.importorskip("moelab.widgets")


@pytest.fixture(autouse=True)
def draw_without_pixels(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


def show(explorer, view, **controls):
    for name, value in dict(view=view, **controls).items():
        getattr(explorer, name).value = value
    return explorer.caption.value


def test_views_show_the_statistics_of_the_chosen_text_and_layer():
    trace = moelab.example_trace()
    explorer, code = moelab.explore(trace), trace.text("code")
    caption = show(explorer, "balance", text="code", layer=5, ranks=4)
    layers = stats.balance(code, ranks=4).by_layer().to_dict()
    assert f"imbalance ratio {layers['tensorrt_llm_imbalance_ratio'][5]:.3f}" in caption
    assert (explorer.ranks.layout.display, explorer.token.layout.display) == (None, "none")
    dropped = int(stats.drops(code, 1.5).dropped[:, 5].sum())
    assert f"step, {dropped:,} of" in show(explorer, "drops", capacity=1.5)
    assert f"has {stats.entropy(code).bits[5]:.2f} bits" in show(explorer, "entropy")
    closest = stats.coactivation(code, 5).correlation[0].fill_diagonal_(0).nan_to_num().max()
    assert f"correlation of {closest:.2f}" in show(explorer, "co-activation")
    assert f"tells {stats.specialization(trace).bits[5]:.3f} bits" in show(explorer, "specialisation")
    assert "(code)" in show(explorer, "tokens") and explorer.token.max == len(code.ids) - 1


@pytest.mark.parametrize("texts", [3, 300])
def test_a_shared_label_is_counted_whole(texts):
    labels = ["a", "b", "a"] * (texts // 3)
    trace = RoutingTrace.from_ids(
        torch.randint(9, (300, 1, 1)), 9, text_ids=torch.arange(300) % texts, labels=labels
    )
    explorer = moelab.explore(trace)
    for which in ("a", 1):
        assert torch.equal(explorer._totals(which).counts(), trace.text(which).counts())


@pytest.mark.parametrize(
    ("trace", "says"),
    [
        (
            RoutingTrace.from_counts([[[3, 1]], [[0, 0]]]),
            ["own 2", "0.81 bits", "only counts", "only counts"],
        ),
        (RoutingTrace.from_ids([[[-1]]], 2), ["no tokens", "no tokens", "no pair", "two labels"]),
        (
            RoutingTrace.from_ids(torch.zeros(0, 1, 1).long(), 1),
            ["no tokens"] * 2 + ["no pair", "two labels"],
        ),
    ],
)
def test_a_view_says_what_the_trace_lacks(trace, says):
    explorer = moelab.explore(trace)
    for view, expected in zip(explorer.view.options[1:], [*says, says[0]], strict=True):
        assert expected in show(explorer, view)


def test_a_label_stays_text_and_a_sample_is_named():
    number = torch.arange(3000)
    trace = RoutingTrace.from_ids(
        number[:, None, None] % 2, 2, text_ids=number % 2, labels=["<img>", "<img >"], step_ids=number
    )
    explorer = moelab.explore(trace)
    assert "&lt;img" in show(explorer, "specialisation") and "<img" not in explorer.caption.value
    assert "sample:</b> one step in 3" in show(explorer, "balance")
