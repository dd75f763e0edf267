from pathlib import Path

import pytest
import torch
from scipy import stats

import moelab
from tests.hf.models import byte_tokenizer, tiny_config, transformers
from tests.notebooks.running import run


def check_answer(done, folder, experts):
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder).to(done["model"].device)
    kl = moelab.compare(done["model"], saved, done["held_out"]).kl
    assert saved.config.num_local_experts == experts and f"is saved in {folder}" in done.answer
    assert kl == pytest.approx(min(done["costs"].values()), rel=1e-2, abs=1e-9)


def test_the_defaults_and_what_it_says_of_granite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run(14)
    check_answer(done, "pruned_model", 6)
    assert done["after"] > done["before"]
    done.assert_cells_can_be_run_again()
    study = done["study"]
    load, largest = study.scores.load, study.scores.max_output.flatten().topk(3).values.tolist()
    assert [study.scores.of(each, "max_output") for each in study.super_experts] == largest[:2]
    assert largest[1] > 10 * largest[2]
    assert load[5, 4] < load[5].median() and study.super_experts[5, 4] > 10 * study.perplexity
    table = study.to_pandas().set_index("score")
    assert table.correlation.idxmax() == "fisher"
    by_load = stats.spearmanr([load[each] for each in study.ablations], list(study.ablations.values()))
    assert table.correlation["load"] == pytest.approx(by_load.statistic)
    page = (Path(__file__).parents[2] / "docs/interventions.md").read_text(encoding="utf-8")
    for score, *cells in zip(*study._summary().values(), strict=True):
        assert f"| `{score}` | {' | '.join(cells)} |" in page


def test_other_settings(tmp_path):
    done = run(14, TEXTS=["one text", "and another"], ABLATIONS=2, STEER=-9.0, PRUNE=5, FOLDER=str(tmp_path))
    check_answer(done, tmp_path, 3)
    assert done["after"] == 0 < done["before"] and len(done["ablations"]) == 2


def test_the_readers_own_model(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config("gpt_oss", vocab_size=256, initializer_range=0.2)
    )
    for part in (model.to(torch.float32), byte_tokenizer()):
        part.save_pretrained(tmp_path / "own")
    done = run(14, MODEL=str(tmp_path / "own"), ABLATIONS=100, PRUNE=1, FOLDER=str(tmp_path / "out"))
    check_answer(done, tmp_path / "out", 3)
    assert len(done["ablations"]) == 8
