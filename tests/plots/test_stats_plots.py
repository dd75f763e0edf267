import numpy as np
import pytest
import torch

from moelab import RoutingTrace, stats

plots = pytest.importorskip("moelab.plots")
Figure = pytest.importorskip("matplotlib.figure").Figure
pyplot = pytest.importorskip("matplotlib.pyplot")


def draw(result, layer=None):
    return plots.plot_stats(result, layer, ax=Figure().add_subplot())


def test_each_picture_holds_its_result():
    trace = RoutingTrace.from_ids(torch.randint(5, (100, 3, 2)), 6, layers=[4, 5, 7])
    balance, drops = stats.balance(trace), stats.drops(trace)
    np.testing.assert_allclose(draw(balance, 7).lines[0].get_ydata(), (balance.max / balance.mean)[:, 2])
    by_layer = balance.by_layer().to_dict()["megatron_imbalance_factor"]
    np.testing.assert_allclose(draw(balance).lines[0].get_ydata(), by_layer)
    for result, heights in [
        (drops, drops.dropped.sum(0) / 200),
        (stats.entropy(trace), stats.entropy(trace).effective_experts),
        (stats.dead_experts(trace), [1, 1, 1]),
    ]:
        np.testing.assert_allclose([bar.get_height() for bar in draw(result).patches], heights)
    load, pairs = stats.load(trace), stats.coactivation(trace)
    labels = stats.specialization(trace, torch.arange(100) % 2)
    for result, value in [
        (load, load.counts[1, 0, 0] / (64 / 6)),
        (pairs, pairs.correlation[0, 0, 1]),
        (labels, labels.lift[0, 0, 1].log2()),
    ]:
        assert draw(result, 4).images[0].get_array()[0, 1] == pytest.approx(float(value))


def test_labels_stay_text_and_a_cut_is_named(ax):
    labels = [r"$\bad$", " a", *range(30)]
    plots.plot_stats(stats.specialization(RoutingTrace.from_ids([[[0]]] * 32, 2), labels), ax=ax)
    assert [text.get_text() for text in ax.get_yticklabels()[:3]] == [r"$\bad$", "' a'", "0"]
    assert "20 commonest of 32" in ax.get_title()


def test_a_trace_without_tokens_draws():
    trace = RoutingTrace.from_ids(torch.zeros(0, 1, 1).long(), 2)
    assert all(draw(getattr(stats, name)(trace)).get_title() for name in stats.__all__)


def test_bad_arguments():
    trace = RoutingTrace.from_counts([[[1]]])
    with pytest.raises(TypeError, match="result must come from"):
        draw(trace)
    with pytest.raises(ValueError, match="layer must be one of"):
        draw(stats.load(trace), 1)


@pytest.mark.filterwarnings("error")
def test_long_labels_and_those_outside_the_font_can_be_told_apart():
    labels = ["路", "由", "да", *(f"chatcmpl-{'0' * 32}/{choice}" for choice in range(2))]
    ax = draw(stats.specialization(RoutingTrace.from_ids([[[0]]] * 5, 2), labels))
    ax.figure.draw_without_rendering()
    names = [text.get_text() for text in ax.get_yticklabels()]
    assert names[:2] in (["路", "由"], [r"\u8def", r"\u7531"])  # with a CJK font installed, and without
    assert names[2:] == ["да", "chatcmpl-00…000000/0", "chatcmpl-00…000000/1"]


def test_each_of_many_experts_gets_a_pixel():
    trace = RoutingTrace.from_ids([[[0, 1]]], 512)
    maps = [plots.plot_stats(stats.load(trace)), plots.plot_stats(stats.coactivation(trace))]
    for ax in (plots.plot_load(trace), *maps):
        ax.figure.draw_without_rendering()
        pyplot.close(ax.figure)
        assert ax.bbox.height >= 512


def test_repetition_is_drawn_beside_chance():
    trace = RoutingTrace.from_ids(torch.randint(5, (100, 3, 2)), 6, layers=[4, 5, 7])
    result = stats.repetition(trace)
    ax = plots.plot_repetition(result, ax=Figure().add_subplot())
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], result.share)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), result.chance)
    with pytest.raises(TypeError, match=r"stats\.repetition"):
        plots.plot_repetition(trace)
