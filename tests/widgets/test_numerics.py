import pytest
import torch

from moelab.numerics.exhibits import EXHIBITS

pytest.importorskip("ipywidgets")
numerics = pytest.importorskip("moelab.widgets.numerics")


def test_every_sampler_can_be_chosen():
    offered = [name for precisions in numerics.METHODS.values() for name in precisions.values()]
    assert sorted(offered) == sorted([*EXHIBITS, "moelab"])


def test_each_control_moves_the_lines_and_not_the_scales():
    widget = numerics.explore_tail()

    def state():
        real, flat = widget.image.figure.axes
        scales = [(ax.get_xlim(), ax.get_ylim()) for ax in (real, flat)]
        return flat.lines[1].get_label(), list(flat.lines[1].get_ydata()), widget.key.value, scales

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


def test_fewer_bits_lose_more_mass_and_likelier_tokens():
    widget = numerics.explore_tail()
    for bits, mass, token in [
        ("fp32", "0.00013", " sap"),
        ("fp16", "0.027", " whole"),
        ("bf16", "0.064", " orange"),
    ]:
        widget.precision.value = bits
        assert f"mass lost {mass}, invented 0" in widget.image.figure.get_suptitle()
        assert f"'{token}'" in widget.key.value


def test_it_starts_at_the_readers_row_sampler_and_temperature():
    logits = torch.tensor([0.0, -9])  # at this temperature the gap is 30
    widget = numerics.explore_tail(logits, ["a", "<b>"], sampler="flashinfer_before", temperature=0.3)
    assert widget.image.figure.get_suptitle() == "flashinfer_before on this row: mass lost 0, invented 3e-08"
    assert "&lt;b&gt;" in widget.key.value
    assert "France" in numerics.explore_tail("fact").text.value


@pytest.mark.parametrize("wrong", [{"logits": "facts"}, {"sampler": "bf16"}, {"temperature": 0}], ids=str)
def test_bad_arguments_are_refused_at_once(wrong):
    with pytest.raises(ValueError, match=f"got '?{next(iter(wrong.values()))}"):
        numerics.explore_tail(**wrong)
