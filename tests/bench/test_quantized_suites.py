import pytest

import moelab
from moelab.bench import load_results, timing
from moelab.bench.__main__ import main

SMALL = ["--shapes", "128,128,2,1", "--tokens", "3", "--routing", "uniform", "--rounds", "1"]


def same(x, gate_up, down, ids, weights):
    return moelab.run_experts(x, moelab.Routing(ids, weights), gate_up, down)


def unquantised(x, gate_up, down, ids, weights):
    return same(x, gate_up.dequantize(x.dtype), down.dequantize(x.dtype), ids, weights)


def test_formats_and_peers_are_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    peers = [f"{__name__}:{name}" for name in ("same", "unquantised")]
    options = ["--formats", "nvfp4", "fp8_block", "--peer", peers[0], "--peer", peers[1]]
    assert main(["--suite", "quantized", *SMALL, *options, "--out", str(tmp_path / "run.json")]) == 0
    entries = load_results(tmp_path / "run.json", suite="quantized")["quantized"][0]["contenders"]
    for name in ("nvfp4", "fp8_block", peers[0]):
        assert entries[name]["speedup"] == entries["moelab"]["us"] / entries[name]["us"]
    assert entries[peers[1]]["failure"].startswith("wrong") and "us" not in entries[peers[1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--formats", "fp8"], "--formats needs --suite quantized"),
        (["--suite", "quantized", "--shapes", "64,24,2,1"], "multiple of 16"),
        (["--suite", "quantized", "--formats", "fp8", "--peer", "math:sin"], "must include"),
        (["--suite", "quantized", "experts", "--peer", "math:sin"], "takes packed matrices"),
    ],
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit):
        main(options)
    assert message in capsys.readouterr().err
