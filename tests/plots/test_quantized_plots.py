import pytest
import torch

import moelab
from moelab.numerics import example_quantized_runs
from moelab.quantized.formats import FORMATS

plots = pytest.importorskip("moelab.plots")


def points(ax, label):
    (line,) = (line for line in ax.lines if line.get_label() == label)
    return torch.tensor(line.get_xydata())


def grids(ax):
    """{(start, stop): heights} of the horizontal lines."""
    found = {}
    for collection in ax.collections:
        for (left, y), (right, _) in collection.get_segments():
            if right > left:
                found.setdefault((round(left + 0.5), round(right + 0.5)), []).append(y)
    return found


@pytest.mark.parametrize("format", FORMATS)
def test_each_stored_number_is_on_its_block_s_nearest_line(format, ax):
    row = torch.randn(1, 96) * torch.logspace(0, -2, 96)  # each block needs another scale
    packed = moelab.quantize(row, format)
    plots.plot_quantized(row, packed, ax=ax)
    given, stored = points(ax, "given")[:, 1], points(ax, "stored")[:, 1]
    assert torch.equal(given.float(), row[0]) and torch.equal(stored.float(), packed.dequantize()[0])
    assert len(grids(ax)) == {"nvfp4": 6, "mxfp4": 3, "mxfp8": 3}.get(format, 1)
    for (start, stop), heights in grids(ax).items():
        heights = torch.tensor(heights)
        nearest = heights[(given[start:stop, None] - heights).abs().argmin(1)]
        torch.testing.assert_close(stored[start:stop], nearest, rtol=1e-6, atol=0)


def test_the_picture_reads_the_scales_that_it_is_given(ax):
    """These are not the ones that `quantize` would choose."""
    values, scales = torch.full((1, 16), 0x22, dtype=torch.uint8), torch.tensor([[129]], dtype=torch.uint8)
    plots.plot_quantized(torch.full((1, 32), 5.0), moelab.Quantized("mxfp4", values, scales), limit=9, ax=ax)
    assert grids(ax) == {(0, 32): [-8, -6, -4, -2, 0, 2, 4, 6, 8]}
    assert [text.get_text() for text in ax.texts] == ["scale $2^{2}$"]
    assert ax.get_title() == "mxfp4: 17 bytes, 20.0% off"


def test_a_number_beyond_the_limit_is_written_out(ax):
    row = torch.ones(1, 32)
    row[0, 30] = -45
    plots.plot_quantized(row, moelab.quantize(row, "mxfp4"), limit=2, ax=ax)
    assert ax.texts[-1].get_text() == "-45, stored as -48" and 30 not in points(ax, "given")[:, 0]
    assert ax.get_title().endswith("100.0% off in view")


@pytest.mark.parametrize("format", FORMATS)
def test_a_row_of_zeros_can_be_drawn(format, ax):
    row = torch.zeros(1, 32)
    assert plots.plot_quantized(row, moelab.quantize(row, format), ax=ax).get_ylim() == (-1, 1)


@pytest.mark.parametrize(("measure", "unit"), [("kl", 1e3), ("loss_change", 1e3), ("flips", 100)])
def test_bars_are_the_means_and_whiskers_two_standard_errors(measure, unit, ax):
    runs = example_quantized_runs()
    plots.plot_quantized_runs(runs, measure, ax=ax)
    mean, error = runs.mean(measure)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx((unit * mean).tolist())
    whiskers = [right - left for (left, _), (right, _) in ax.collections[0].get_segments()]
    assert whiskers == pytest.approx((4 * unit * error).tolist())
    (emulated,) = (key for key in ax.get_legend().legend_handles if "emulated" in key.get_label())
    marked = [bar.get_facecolor() == emulated.get_facecolor() for bar in ax.patches]
    assert marked == [run.endswith("+fp4") for run in runs.runs]


def test_bad_arguments_are_named():
    row = torch.ones(1, 32)
    packed = moelab.quantize(row, "fp8")
    for error, match, call in [
        (TypeError, "packed must be a moelab.Quantized", lambda: plots.plot_quantized(row, "fp8")),
        (ValueError, r"row must have shape \[1, 32\]", lambda: plots.plot_quantized(row[0], packed)),
        (ValueError, "row must be finite", lambda: plots.plot_quantized(row / 0, packed)),
        (ValueError, "one row", lambda: plots.plot_quantized(row, moelab.quantize(row.T, "fp8"))),
        (ValueError, "limit", lambda: plots.plot_quantized(row, packed, limit=0)),
        (TypeError, "result", lambda: plots.plot_quantized_runs(packed)),
        (ValueError, "measure", lambda: plots.plot_quantized_runs(example_quantized_runs(), "speed")),
    ]:
        with pytest.raises(error, match=match):
            call()


def test_errors_by_size_leave_out_zeros(ax):
    weights = torch.tensor([[6, -5.5, 0.1] + [0.0] * 29])
    assert plots.plot_quantized_errors(weights, [moelab.quantize(weights, "mxfp4")], ax=ax) is ax
    expected = torch.tensor([[0.1, 100], [5.5, 100 / 11], [6, 0]])
    torch.testing.assert_close(points(ax, "mxfp4").float(), expected)


def test_a_sample_of_many_weights_pairs_each_with_its_own_code(ax, monkeypatch):
    monkeypatch.setattr("moelab.plots.quantized.MAX_SAMPLE", 100)
    packed = moelab.quantize(torch.randn(3, 8, 32), "mxfp4")
    plots.plot_quantized_errors(packed.dequantize(), [packed], ax=ax)
    assert points(ax, "mxfp4")[:, 1].tolist() == [0] * 32
    with pytest.raises(TypeError, match="packed must be a list"):
        plots.plot_quantized_errors(packed.dequantize(), packed)
    with pytest.raises(ValueError, match=r"weights must have shape \[3, 8, 32\]"):
        plots.plot_quantized_errors(torch.ones(8, 32), [packed])
