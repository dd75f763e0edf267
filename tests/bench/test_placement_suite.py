import pytest
import torch

import moelab
from moelab.bench import load_results, placement, tables, timing
from moelab.bench.__main__ import main


def test_synthetic_traffic_is_seeded_and_its_experts_fire_together():
    counts = placement.synthetic_trace(200, 2, 32).counts_by_step()
    assert torch.equal(counts, placement.synthetic_trace(200, 2, 32).counts_by_step())
    assert counts.shape == (200, 2, 32) and (counts.sum(dim=2) == placement.PAIRS).all()
    assert counts[:, 0].T.corrcoef().triu(1).max() > 0.6  # chance gives about 0.2


def test_a_run_scores_held_out_steps_and_prints_what_it_saves(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    for name, size in {"LAYERS": 1, "EXPERTS": 16, "RANKS": 4, "SLOTS": 20, "STEPS": 30}.items():
        monkeypatch.setattr(placement, name, size)
    granite = moelab.example_trace("long")
    granite = moelab.RoutingTrace.from_ids(
        granite.ids[:, :1], 32, text_ids=granite.text_ids, labels=granite.labels
    )
    monkeypatch.setattr(placement, "example_trace", lambda name: granite)
    monkeypatch.setattr(placement, "REAL", placement.REAL[-1:])
    assert main(["--suite", "placement", "--out", str(tmp_path / "run.json")]) == 0
    run = load_results(tmp_path / "run.json", suite="placement")
    assert run["complete"] and capsys.readouterr().out.startswith(tables.report(run))
    real, synthetic = run["placement"]
    assert (real["traffic"], synthetic["traffic"], synthetic["steps"]) == ("prose>code", "synthetic", 30)
    fit, held_out = (
        granite.text("prose").steps(slice(0, None, 2)),
        granite.text("code").steps(slice(1, None, 2)),
    )
    totals, ours = (
        moelab.plan_placement(fit, ranks=16, slots=48, method=method).score(held_out)
        for method in ("totals", "steps")
    )
    assert [real["contenders"][name]["score"] for name in ("totals", "moelab")] == [totals, ours]
    assert real["excess_cut"] == pytest.approx((totals - ours) / (totals - 1))


@pytest.mark.parametrize("option", [["--tokens", "4"], ["--ranks", "4"], ["--peer", "math:sin"]])
def test_options_that_it_would_ignore_are_refused(option, capsys):
    with pytest.raises(SystemExit):
        main(["--suite", "placement", *option])
    assert option[0] in capsys.readouterr().err.splitlines()[-1]
