import pytest
import torch

from moelab.bench import eager, load_results, results, tables, timing
from moelab.bench.__main__ import main


def least_likely(logits, temperature, top_k, top_p, seed):
    return logits.argmin(dim=1)


def test_a_run_takes_both_kinds_of_peer_and_prints_what_it_saves(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU would run the full sizes
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    monkeypatch.setitem(results.STORED, "eager", out := tmp_path / "run.json")
    kernel, sampler = "moelab.bench.contenders:torch_eager", f"{__name__}:least_likely"
    assert main(["--suite", "eager", "--peer", kernel, "--sampler-peer", sampler, "--out", str(out)]) == 0
    run = load_results(suite="eager")
    assert capsys.readouterr().out == f"{tables.report(run)}\nSaved to {out}\n"
    assert run["complete"] and len(run["eager"]) == eager.CELLS
    variants = ["moelab-unseeded", "moelab-checked", "moelab-unseeded-checked"]
    peers = [["torch-eager", kernel]] * 4 + [["torch", sampler], ["torch"]]
    peers += [["torch-eager"]] * 2 + [["transformers"]] * 3
    for cell, names in zip(run["eager"], peers, strict=True):
        timed = {name: entry for name, entry in cell["contenders"].items() if "us" in entry}
        assert timed.keys() == {"moelab", *names, *variants * (cell["call"] == "sample")}
        assert all(len(e["rounds_us"]) == 3 and e["us"] == min(e["rounds_us"]) for e in timed.values())
        assert cell["speedup"] == min(timed[name]["us"] for name in names) / timed["moelab"]["us"]
    assert "wrong" in run["eager"][5]["contenders"][sampler]["failure"]  # top-p forbids that token
    assert all(cell["contenders"]["moelab"]["difference"] < 1e-5 for cell in run["eager"][8:])


def test_the_clock_leaves_out_the_warm_ups_and_divides_by_the_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(calls))  # a second a call
    assert timing.mean_wall_time(lambda: calls.append(None), torch.device("cpu"), 40, 5) == 1e6
    assert len(calls) == 45
