import pytest

import moelab
from moelab.bench import load_results, timing
from moelab.bench.__main__ import main

SMALL = ["--shapes", "128,128,2,1", "--tokens", "3", "--routing", "uniform", "--rounds", "1"]


def same(x, gate_up, down, ids, weights):
    return moelab.run_experts(x, moelab.Routing(ids, weights), gate_up, down)


def unquantised(x, gate_up, down, ids, weights):
    return same(x, gate_up.dequantize(x.dtype), down.dequantize(x.dtype), ids, weights)


def fp4(x, gate_up, down, ids, weights):
    assert gate_up.format == down.format == "mxfp4"
    return unquantised(x, gate_up, down, ids, weights)


def fp4_slightly_off(*problem):
    return 1.02 * fp4(*problem)


fp4.format = fp4_slightly_off.format = "mxfp4"
fp4.label, fp4.versions = "theirs", {"their-kernels": "1.2"}


def test_a_peer_names_its_format_and_is_compared_within_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    options = [f"--peer={__name__}:{name}" for name in ("same", "fp4", "fp4_slightly_off")]
    assert main(["--suite", "quantized", *SMALL, *options, "--out", str(tmp_path / "run.json")]) == 0
    run = load_results(tmp_path / "run.json")
    entries, peers = run["quantized"][0]["contenders"], run["quantized"][0]["peers"]
    ratio = entries["theirs"]["us"] / entries["mxfp4"]["us"]
    assert peers.keys() == {"mxfp4", "fp8_block"} and peers["fp8_block"]["fastest_peer"].endswith(":same")
    assert peers["mxfp4"] == {"fastest_peer": "theirs", "speedup": ratio}
    assert entries[f"{__name__}:fp4_slightly_off"]["failure"].startswith("wrong")
    assert f"{ratio:.2f}x (theirs)" in capsys.readouterr().out and run["versions"]["their-kernels"] == "1.2"


def test_a_label_cannot_take_a_contenders_place(monkeypatch, capsys):
    monkeypatch.setattr(fp4, "label", "mxfp4")
    with pytest.raises(SystemExit):
        main(["--suite", "quantized", "--peer", f"{__name__}:fp4"])
    assert "which another contender has" in capsys.readouterr().err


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


def test_show_keeps_to_the_suite(capsys):
    assert main(["--show", "--suite", "quantized"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("median us") == 1 and printed.count(" uniform ") == 16
    with pytest.raises(SystemExit):
        main(["--show", "--suite", "placement"])
    assert "found no run" in capsys.readouterr().err


def test_dense_wins_no_stored_cell():
    cells = load_results(suite="quantized_dense")["quantized_dense"]
    assert min(cell["speedup"] for cell in cells) > 1  # or "auto" should pick dense there
