import json
import sys
from pathlib import Path

import pytest

from moelab.bench import load_results, logits, results, tables, timing
from moelab.bench.__main__ import main

PEERS = """
from moelab.bench.contenders import torch_eager as right

def greedy(logits, temperature, top_k, top_p, seed):
    return NotImplemented if top_k else lambda: logits.argmax(1)

def wrong(x, *rest):
    return x + 1

def interrupts(x, *rest):
    if len(x) > 1:
        raise KeyboardInterrupt
    return right(x, *rest)
"""
SMALL = ["--shapes", "64,32,4,2", "--tokens", "1", "5", "--rounds", "1", "--dtype", "fp32"]
SAMPLERS = ["--suite", "sampling", "tail", "--tokens", "2", "--vocab", "1024", "--rounds", "1"]
SAMPLERS += ["--rows", "flat", "--filters", "none", "k50", "--gaps", "7", "--draws", "50"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "bench_peers.py").write_text(PEERS)
    yield tmp_path
    sys.modules.pop("bench_peers", None)


def test_a_run_prints_what_it_saves(capsys, device):
    assert (
        main([*SMALL, "--peer", "bench_peers:right", "--peer", "bench_peers:wrong", "--out", "a/b.json"]) == 0
    )
    printed, bar = capsys.readouterr()
    run = load_results("a/b.json")
    assert printed == tables.report(run) + "\nSaved to a/b.json\n"
    assert "/6" in bar and run["complete"]
    assert ("No GPU" in printed) == (device.type == "cpu")
    assert [(cell["tokens"], cell["routing"]) for cell in run["experts"]] == [
        (tokens, routing) for tokens in (1, 5) for routing in ("uniform", "recorded", "skewed")
    ]
    for cell in run["experts"]:
        assert list(cell["contenders"]) == ["moelab", "torch-eager", "bench_peers:right", "bench_peers:wrong"]
        assert cell["fastest_peer"] in ("torch-eager", "bench_peers:right")
    assert printed.count("bench_peers:wrong: wrong") == 6
    assert main(["--show", "a/b.json"]) == 0
    assert capsys.readouterr().out == tables.report(run) + "\n"


def test_a_run_that_is_cut_off_keeps_its_cells():
    with pytest.raises(KeyboardInterrupt):
        main([*SMALL, "--routing", "uniform", "--peer", "bench_peers:interrupts"])
    run = load_results("moelab-bench.json")
    assert len(run["experts"]) == 1 and not run["complete"]
    assert "cut short" in tables.report(run)


def test_the_exit_status_says_when_moelab_is_wrong(monkeypatch):
    monkeypatch.setattr("moelab.bench.contenders.run_experts", lambda x, *rest, backend: x * float("nan"))
    assert main([*SMALL, "--routing", "uniform"]) == 1
    assert load_results("moelab-bench.json")["summary"]["uniform"]["geomean"] is None


def test_a_training_run_prints_what_it_saves_and_has_no_time_for_a_memory_peer(capsys, monkeypatch, folder):
    monkeypatch.setitem(results.STORED, "training", folder / "moelab-bench.json")
    peers = ["--peer", "bench_peers:wrong", "--memory-peer", "bench_peers:right"]
    assert main([*SMALL, "--suite", "training", "--tokens", "40", "--routing", "uniform", *peers]) == 0
    run, printed = load_results(suite="training"), capsys.readouterr().out
    assert printed == tables.report(run) + "\nSaved to moelab-bench.json\n"
    (cell,) = run["training"]
    assert cell["flops"] == 18 * 40 * 2 * 64 * 32 and cell["fastest_peer"] == "torch-eager"
    assert [name for name, entry in cell["contenders"].items() if "us" in entry] == ["moelab", "torch-eager"]
    assert cell["contenders"]["bench_peers:right"]["error"] < 1e-5
    assert "bench_peers:right  not timed" in printed and "bench_peers:wrong: RuntimeError" in printed


def test_a_run_of_the_samplers_prints_what_it_saves(capsys):
    names = ["moelab", "moelab-unseeded", "torch", "torch.multinomial", "bench_peers:greedy"]
    assert main([*SAMPLERS, "--peer", "bench_peers:greedy", "--only", *names]) == 0
    run = load_results("moelab-bench.json", suite="tail")
    assert capsys.readouterr().out == tables.report(run) + "\nSaved to moelab-bench.json\n"
    assert run["complete"] and "flat: geometric mean" in tables.report(run)
    assert [
        [name for name, entry in cell["contenders"].items() if "us" in entry] for cell in run["sampling"]
    ] == [
        [*names[:3], names[4]],
        names[:3],
    ]
    drawn = {name: entry["drawn"] > 0 for name, entry in run["tail"][0]["contenders"].items()}
    assert drawn == {"moelab": True, "torch.multinomial": True, "bench_peers:greedy": False}
    with pytest.raises(ValueError, match="has no experts suite"):
        load_results("moelab-bench.json", suite="experts")
    with pytest.raises(ValueError, match="suite must be one of"):
        load_results(suite="samplers")


@pytest.mark.parametrize("suite", tables.SAMPLER_SUITES)
def test_the_exit_status_says_when_moelab_draws_no_token(suite, monkeypatch):
    monkeypatch.setattr("moelab.bench.samplers.sample", lambda logits, **rest: logits[:, 0].long() * 0 - 1)
    assert main([*SAMPLERS, "--suite", suite, "--only", "moelab"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shapes", "gpt-5"], "H,I,E,K or one of qwen3-30b"),
        (["--shapes", "8,8,4,5"], "K in shape 8,8,4,5 must be between 1 and 4"),
        (["--shapes", "8,0,4,2"], "I in shape"),
        (["--shapes", "100000,100000,1000,2"], "needs at least"),
        (["--tokens", "0"], "--tokens must be between"),
        (["--tokens", "9999999999"], "--tokens must be between"),
        (["--rounds", "0"], "--rounds must be between"),
        (["--peer", "bench_peers"], "module:function"),
        (["--peer", "bench_peers:absent"], "could not be loaded"),
        (["--peer", "bench_peers:__name__"], "must be a function"),
        (
            ["--suite", "experts", "tail", "--peer", "bench_peers:right"],
            "either an expert kernel or a sampler",
        ),
        (["--suite", "training", "tail", "--peer", "bench_peers:right"], "either an expert kernel or"),
        (["--memory-peer", "bench_peers:right"], "--memory-peer needs --suite training"),
        (["--suite", "training", "--memory-peer", "bench_peers"], "--memory-peer must be module:function"),
        (["--suite", "sampling", "--vocab", "1000"], "--vocab must be between 1024 and"),
        (["--suite", "sampling", "--vocab", "1048576", "--tokens", "1048576"], "needs at least"),
        (["--suite", "sampling", "--only", "nobody"], "--only must be one of 'moelab'"),
        (["--suite", "sampling", "tail", "--only", "torch"], "one of the tail suite's moelab"),
        (["--only", "torch"], "--only needs --suite sampling or tail"),
        (["--suite", "tail", "--draws", "0"], "--draws must be between"),
        (["--suite", "tail", "--gaps", "1000"], "--gaps must be between"),
        (["--out", "."], "must name a file"),
        (["--out", "bench_peers.py"], "replaces only an earlier run"),
        (["--show", "absent.json"], "absent.json"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys, folder):
    with pytest.raises(SystemExit) as stop:
        main([*SMALL, *arguments])
    printed, errors = capsys.readouterr()
    assert stop.value.code == 2 and message in errors and not printed
    assert (folder / "bench_peers.py").read_text() == PEERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\xff\x00junk", "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b"[]", "lacks"),
        (json.dumps({"format": "moelab-bench", "version": 2}).encode(), "has version 2"),
        (json.dumps({"format": "moelab-bench", "version": 1}).encode(), "damaged"),
        (b" " * 10_001, "over the limit"),
    ],
    ids=["binary", "deep", "other", "newer", "damaged", "large"],
)
def test_other_files_are_refused(content, message, folder, monkeypatch):
    monkeypatch.setattr(results, "MAX_FILE_BYTES", 10_000)
    (folder / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_results(folder / "file")


def test_a_run_of_format_1_opens_whole():
    path = Path(__file__).parent / "stored/version_1.json"  # a cell of each suite, as 0.1.0 saved it
    assert load_results(path) == json.loads(path.read_bytes()) | {"eager": [], "record": []}


def test_the_stored_run_is_a_whole_h100_run():
    run = load_results()
    assert "H100" in run["device"] and run["complete"]
    assert run["summary"] == tables.summarize(run["experts"])
    for suite in tables.EXPERT_SUITES:
        assert run[suite] and all(cell["speedup"] for cell in run[suite])


def test_each_stored_run_is_found_and_shown(capsys):
    assert load_results() == load_results(suite="dense")
    assert main(["--show"]) == 0
    shown = capsys.readouterr().out
    for suite in tables.SUITES.keys() - {"placement"}:
        assert shown.count(tables.report(load_results(suite=suite))) == 1


def test_the_stored_run_of_the_samplers_is_a_whole_h100_run():
    run = load_results(suite="sampling")
    assert "H100" in run["device"] and run["complete"] and run["versions"]["flashinfer"]
    assert [(cell["rows"], cell["batch"], cell["filter"], cell["vocab"]) for cell in run["sampling"]] == [
        (rows, batch, name, 151_936)
        for rows in ("zipf", "flat")
        for batch in (1, 32, 256)
        for name in logits.FILTERS
    ]
    for cell in run["sampling"]:
        for name in ("moelab", "moelab-unseeded", "torch", "flashinfer"):
            assert cell["contenders"][name]["us"] > 0 and cell["contenders"][name]["graph"]
    assert [(cell["gap"], cell["vocab"], cell["draws"]) for cell in run["tail"]] == [
        (gap, 131_072, 1_024_000) for gap in (14, 16, 18, 20, 30)
    ]
    for cell in run["tail"]:
        assert all("drawn" in entry for entry in cell["contenders"].values())
        ours = cell["contenders"]["moelab"]
        assert abs(ours["drawn"] - cell["expected"]) < 4 * cell["deviation"] + 1 and not ours["invalid"]
