import pytest
import torch

import moelab

explore_formats = pytest.importorskip("moelab.widgets").explore_formats


def test_each_control_changes_the_picture_but_not_its_axes_or_the_caller_s_row():
    row = torch.linspace(-2, 2, 64)[None]
    widget = explore_formats(row)
    assert widget.place.disabled
    for control, value in [(widget.format, "mxfp4"), (widget.outlier, 10), (widget.place, 63)]:
        before = widget.image.value
        control.value = value
        assert widget.image.value != before and widget.image.figure.axes[0].get_ylim() == (-3, 3)
    assert row[0, 63] == 2 and widget.outlier.label == "20" and not widget.place.disabled
    row[0, 63] = 20
    assert torch.equal(widget.packed.dequantize(), moelab.quantize(row, "mxfp4").dequantize())


def test_the_largest_outlier_wipes_out_its_block_in_every_format():
    widget = explore_formats(torch.ones(1, 64, dtype=torch.bfloat16))
    widget.outlier.index = len(widget.outlier.options) - 1
    for format in widget.format.options:
        widget.format.value = format
        assert widget.image.figure.axes[0].get_title().startswith(format)
        assert widget.packed.dequantize()[0, 16:32].count_nonzero() == 1


@pytest.mark.parametrize(
    ("row", "match"),
    [
        ([[1.0] * 32], "row must be a torch.Tensor"),
        (torch.ones(32), r"shape \[1, D\]"),
        (torch.ones(1, 48), "32, 64, 96 or 128"),
        (torch.zeros(1, 32), "largest magnitude"),
        (torch.full((1, 32), torch.nan), "got nan"),
    ],
)
def test_a_bad_row_is_refused(row, match):
    with pytest.raises((TypeError, ValueError), match=match):
        explore_formats(row)
