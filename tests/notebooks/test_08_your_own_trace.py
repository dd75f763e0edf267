"""The notebook must run on whatever a user points it at."""

import numpy as np
import pytest
import torch

from moelab import RoutingTrace
from tests.notebooks.running import run


def test_the_default_run():
    done = run(8)
    scores = done["scores"]
    assert [len(done["trace"].text(label).ids) for label in ("prose", "code")] == [2048, 2048]
    assert done["by_steps"] > done["by_totals"] and done["told"] > 10 * done["by_chance"]
    assert scores["planned on steps"] < scores["planned on totals"] < scores["no plan"]
    assert done.answer.endswith("Best: planned on steps.\n")
    done.assert_cells_can_be_run_again()


@pytest.mark.parametrize("ranks", [4, 12, 1])
def test_everything_follows_the_ranks_and_steps_on_a_dump_of_ids(tmp_path, ranks):
    ids = torch.rand(100, 2, 12, generator=torch.Generator().manual_seed(0)).topk(2).indices.numpy()
    np.save(path := tmp_path / "ids.npy", ids)
    settings = dict(RANKS=ranks, STEP_TOKENS=25, LAYER=0, LABELS=[0, 1, 2, 3] * 25)
    done = run(8, PATH=path, HINTS=dict(num_experts=12), **settings)

    owners = ids.reshape(4, 25, 2, 2) // (12 // ranks)
    peaks = (
        np.array([[np.bincount(step[:, at].ravel()).max() for at in (0, 1)] for step in owners]) * ranks / 50
    )
    assert done["by_steps"] == pytest.approx(peaks.mean()) and len(done["by_label"].labels) == 4
    assert f"On {ranks} ranks" in done.answer and f"{peaks[1::2].mean():.2f}  no plan" in done.answer
    assert done["explorer"]._answers.step_tokens == 25 and done["explorer"].layer.value == 0
    assert done["explorer"].ranks.value == (4 if ranks == 4 else 0)


def test_on_an_engine_s_counts_and_ranks_that_do_not_divide_the_experts(tmp_path):
    counts = torch.randint(20, (9, 3, 16), dtype=torch.int32)
    counts[:, 0] = counts[6:] = 0  # a dense layer, and the unused rows of SGLang's ring buffer
    torch.save({"rank": 0, "logical_count": counts}, path := tmp_path / "expert_distribution_recorder_1.pt")
    done = run(8, PATH=path, RANKS=6)
    assert done["balance"].layers == (1, 2) and done.text.count("holds only counts") == 2
    assert "balance is by expert" in done.text and "planned on steps, in 24 slots" in done.answer
    assert [plan.ranks for plan in done["plans"].values()] == [6, 6, 6]


@pytest.mark.parametrize("ids", [[[[0]]], torch.zeros(0, 1, 1).long()], ids=["one token", "none"])
def test_on_a_tiny_trace(ids, tmp_path):
    RoutingTrace.from_ids(ids, 1).save(tmp_path / "tiny")
    assert "need two steps" in run(8, PATH=tmp_path / "tiny").answer
