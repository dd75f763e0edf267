from pathlib import Path

import pytest
import torch

from moelab.bench import load_results, timing
from moelab.bench.__main__ import main


def test_a_run_times_each_job_with_and_without_recording(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # a GPU would run the full sizes
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    assert main(["--suite", "record", "--rounds", "1", "--out", str(tmp_path / "run.json")]) == 0
    cells = load_results(tmp_path / "run.json", suite="record")["record"]
    assert [(cell["tokens"], cell["fastest_peer"]) for cell in cells] == [
        (n, "unrecorded") for n in (128, 17, 19)
    ]


def test_the_manual_quotes_the_stored_run():
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    for cell in load_results(suite="record")["record"]:
        ours, plain = (cell["contenders"][name]["us"] / 1e3 for name in ("moelab", "unrecorded"))
        assert f"| {ours:.0f} | {plain:.0f} | {plain / ours:.2f} |" in page
