import pytest

from moelab.numerics.exhibits import EXHIBITS

pytest.importorskip("ipywidgets")
numerics = pytest.importorskip("moelab.widgets.numerics")


def test_every_sampler_can_be_chosen():
    offered = [name for precisions in numerics.METHODS.values() for name in precisions.values()]
    assert sorted(offered) == sorted([*EXHIBITS, "moelab"])


def test_each_control_moves_the_lines_and_not_the_scales():
    widget = numerics.explore_tail()

    def state():
        left, right = widget.image.figure.axes
        scales = [(ax.get_xlim(), ax.get_ylim()) for ax in (left, right)]
        return left.lines[1].get_label(), list(left.lines[1].get_ydata()), right.get_title("left"), scales

    for control, value, name in [
        (widget.precision, "fp16", "gumbel_fp16"),
        (widget.method, "inverse CDF, running sum", "cdf_fp16"),  # it keeps the precision where it can
        (widget.vocabulary, 16, "cdf_fp16"),
        (widget.temperature, 0.5, "cdf_fp16"),
        (widget.method, "moelab.sample", "moelab"),
    ]:
        before = state()
        control.value = value
        label, curve, cost, scales = state()
        assert label == name and curve != before[1] and scales == before[3]
        assert (cost == before[2]) == (control is widget.vocabulary)
    assert widget.precision.disabled


def test_the_titles_give_plain_counts():
    widget = numerics.explore_tail()
    widget.method.value = "FlashInfer, before its fix"
    widget.vocabulary.value = 32_000  # 31,999 / 2**25 draw the spike, and 31,999 / e**20 are due
    assert widget.image.figure.axes[0].get_title("left").endswith("953 in a million, 66 if exact")
    widget.method.index, widget.temperature.value, widget.precision.value = 0, 1.5, "bf16"
    assert widget.image.figure.axes[1].get_title("left").endswith("\n324 go astray")
