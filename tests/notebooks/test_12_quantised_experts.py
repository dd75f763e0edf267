import json
import re

import pytest
import torch

import moelab
from moelab.bench.results import STORED
from moelab.hf.example import MODEL
from tests.notebooks.running import NOTEBOOKS, run

FP8, FP4 = ("fp8", "fp8_block", "mxfp8"), ("nvfp4", "mxfp4")


@pytest.fixture(scope="module")
def default():
    return run(12)


def rounded(tensor, format):
    return moelab.quantize(tensor, format).dequantize()


def error(found, exact):
    return (torch.dist(found.double(), exact.double()) / exact.double().norm()).item()


def answer(done):
    """{format: [bits, error in %, speed-ups...]}, once the speeds have been checked against the raw times."""
    title, header, *rows = done.answer.splitlines()
    assert f"{done['SHAPE']}, stored run on NVIDIA H100" in title
    table = {name: [float(cell.rstrip("%x")) for cell in cells] for name, *cells in map(str.split, rows)}
    assert list(table) == list(done["FORMATS"])
    cells = json.loads(STORED["quantized"].read_text())["quantized"]
    assert {cell["routing"] for cell in cells} == {"uniform"}
    times = {cell["tokens"]: cell["contenders"] for cell in cells if cell["shape"] == done["SHAPE"]}
    assert re.findall(r"T = (\d+)", header) == ["1", "32", "512", "8192"] == list(map(str, times))
    for format, row in table.items():
        assert row[2:] == [round(own["moelab"]["us"] / own[format]["us"], 2) for own in times.values()]
    return table


def test_the_row_by_hand(default):
    row = default["row"]
    assert "stored   6.0  -4.0   0.5   3.0  -6.0" in default.text
    assert set(rounded(row, "mxfp4")[0, :32].abs().tolist()) <= {0, 0.5, 1, 1.5, 2, 3, 4, 6}
    mx, nv = moelab.quantize(row, "mxfp4"), moelab.quantize(row, "nvfp4")
    assert mx.scales.tolist() == [[127, 126]] and row[0, 32:].abs().max().item() == pytest.approx(2.1)
    assert nv.scales[0].tolist()[0] == 448 and round(nv.global_scale.item(), 6) == 0.002232
    assert error(nv.dequantize(), row) < error(mx.dequantize(), row)


def test_what_an_outlier_does(default):
    off = {format: [float(cell[:-1]) for cell in cells] for format, cells in default["by_format"].items()}
    assert all(off[format][2] <= 3 and 37 < off[format][3] < 38 for format in FP8)
    assert 1.5 * off["nvfp4"][0] < off["nvfp4"][1] < off["mxfp4"][1] and off["fp8"] == off["fp8_block"]
    row, spoilt = default["row"], default["with_outlier"](600_000)
    assert torch.equal(rounded(spoilt, "mxfp8")[:, 32:], rounded(row, "mxfp8")[:, 32:])
    assert error(rounded(spoilt, "fp8")[:, 32:], row[:, 32:]) > 0.5
    assert not rounded(default["with_outlier"](6e6), "nvfp4")[:, 32:].any()


def test_the_default_weights_error_and_speed(default):
    table = answer(default)
    bits, off = ({format: row[i] for format, row in table.items()} for i in range(2))
    assert default["WEIGHTS"].shape == (128, 8 * 128) and bits["nvfp4"] - bits["mxfp4"] == 0.25
    assert all(2.6 < off[format] < 2.7 for format in FP8) and all(9 < off[format] < 13 for format in FP4)
    assert 0.77 < off["nvfp4"] / off["mxfp4"] < 0.83
    for column in (2, 3):
        assert min(table[format][column] for format in FP4) > max(table[format][column] for format in FP8)
    assert [format for format, row in table.items() if row[-1] > 1] == ["fp8", "fp8_block"]

    ax = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    for line in default["plots"].plot_quantized_errors(default["WEIGHTS"], default["packed"], ax=ax).lines:
        by_size = line.get_ydata()
        assert by_size[0] > 99 if line.get_label() in FP4 else 1.5 < min(by_size) < max(by_size) < 4.5


def test_the_whole_model(default):
    runs = default["runs"]
    loss, kl, flips = (
        dict(zip(runs.runs, runs.mean(measure)[0].tolist(), strict=True))
        for measure in ("loss_change", "kl", "flips")
    )
    assert all(loss[format] < 0.005 * runs.loss.mean() and 0.09 < flips[format] < 0.11 for format in FP8)
    assert 4.5 < kl["nvfp4"] / kl["fp8"] < 5 and 1.7 < kl["mxfp4"] / kl["nvfp4"] < 2
    assert 1.9 < kl["nvfp4+fp4"] / kl["nvfp4"] < 2 < kl["mxfp4+fp4"] / kl["mxfp4"] < 2.7
    assert sorted(kl, key=kl.get) == sorted(flips, key=flips.get) and len(runs.loss) == 4096


def test_a_layer_keeps_its_routing_and_needs_good_calibration(default):
    x = default["x"]
    assert torch.equal(default["layer"].router(x).ids, default["original"].router(x).ids)
    good, bad = map(int, re.findall(r"calibrated on .*: off by (\d+)%", default.text))
    assert bad > 10 * good


def test_cells_can_be_run_again_and_show_takes_one_format(default):
    default.assert_cells_can_be_run_again()
    assert default.execute('show(row, ["nvfp4"]); len(plots.style.pyplot.gcf().axes)') == "1\n"


def test_a_reader_s_parameter_of_several_experts():
    weights = torch.randn(3, 5, 50, generator=torch.Generator().manual_seed(0)).half()
    done = run(12, WEIGHTS=torch.nn.Parameter(weights), FORMATS=("fp8",), SHAPE="mixtral")
    scales = weights.float().abs().amax((1, 2), keepdim=True) / 448
    expected = (weights / scales).to(torch.float8_e4m3fn).float() * scales
    bits, off, *_ = answer(done)["fp8"]
    assert bits == round(8 + 32 / 250, 2) and off == pytest.approx(100 * error(expected, weights), abs=0.006)


def test_weights_that_a_format_holds_exactly():
    weights = torch.tensor([[6, -1.5, 0, 0.5]]).repeat(2, 8).double()
    table = answer(run(12, WEIGHTS=weights, FORMATS=["mxfp4", "mxfp8"], SHAPE="olmoe"))
    assert table["mxfp4"][:2] == [4.25, 0] and table["mxfp8"][:2] == [8.25, 0]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        (dict(WEIGHTS=torch.ones(2, 50)), "multiple of 32 for mxfp8"),
        (dict(WEIGHTS=torch.zeros(2, 32)), "numbers that are not 0"),
        (dict(FORMATS=["int4"]), "format must be one of"),
        (dict(SHAPE="mine"), "SHAPE must be one of .*'olmoe'"),
    ],
)
def test_bad_settings_are_named(settings, says):
    with pytest.raises(ValueError, match=says):
        run(12, **{"FORMATS": ["mxfp8"]} | settings)


def test_the_recipe_for_a_transformers_model_runs(tmp_path, monkeypatch, capsys):
    from tests.hf.models import byte_tokenizer, tiny_config, transformers

    model = transformers.AutoModelForCausalLM.from_config(tiny_config("granitemoe", vocab_size=256)).eval()
    monkeypatch.chdir(tmp_path)
    for part in (model, byte_tokenizer()):
        part.save_pretrained(MODEL)  # a folder of the hub's name stands in for the download
    cells = json.loads(next(NOTEBOOKS.glob("12_*.ipynb")).read_text(encoding="utf-8"))["cells"]
    (source,) = re.findall(r"```python\n(.*?)```", "".join("".join(cell["source"]) for cell in cells), re.S)
    exec(source, {"torch": torch, "moelab": moelab})
    assert 0 < float(re.search(r"the KL is (\S+)", capsys.readouterr().out)[1]) < 0.1
