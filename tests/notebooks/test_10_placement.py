import json

import numpy as np
import pytest
import torch

from moelab import Placement
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return run(10, OUTPUT=tmp_path_factory.mktemp("plan") / "placement")


@pytest.fixture
def dump(tmp_path):
    ids = (torch.rand(256, 2, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(4, 16)).topk(2)[
        1
    ]
    np.save(tmp_path / "ids.npy", ids.numpy())
    return ids, dict(PATH=tmp_path / "ids.npy", HINTS={"num_experts": 12}, OUTPUT=tmp_path / "plan")


def score(table, ranks, ids, step_tokens):
    peaks = []
    for step in ids.split(step_tokens):
        for layer, row in enumerate(table):
            shares = [int((step[:, layer] == expert).sum()) / row.count(expert) for expert in row]
            loads = np.reshape(shares, (ranks, -1)).sum(axis=1)
            peaks.append(loads.max() / loads.mean())
    return np.mean(peaks)


def test_four_experts(default):
    together, apart = default["by_hand"].values()
    assert together.table.tolist() == [[0, 2, 1, 3]]
    assert (together.score(default["tiny"]), apart.score(default["tiny"])) == (1.5, 1)


def test_steps_beat_totals_and_more_ranks_are_harder(default):
    none, totals, ours = np.array([*default["scores"].values()])
    assert len(ours) == 6 and (none > totals).all() and (totals > ours).all()
    assert (ours[2:] > ours[:-2]).all() and ours[-1] < ours[-2]
    counts = default["held_out"].counts_by_step()
    assert (counts.amax(dim=2) > counts.sum(dim=2) / 16).double().mean() > 0.5


def test_traffic_that_changes(default):
    trace, starts = default["trace"], default["starts"]
    assert default["steps"] == 128 and len(starts) == 12
    assert trace.text_ids[64 * 32] == trace.labels.index("code") != trace.text_ids[64 * 32 - 1]
    none, stale, fresh = (plan.score(default["last"]) for plan in default["by_age"].values())
    assert stale - fresh > 0.5 * (none - fresh) > 0
    runs, turn = np.array([*default["runs"].values()]), starts.index(64)
    fixed, remembering, forgetting = runs[:, turn:].mean(axis=1)
    assert fixed > remembering > forgetting and (runs[:, turn] > runs[:, turn - 1] + 0.1).all()
    assert runs[0, -4:].mean() > runs[2, -4:].mean() + 0.2
    assert default.text.count("equals the unsharded layer") == 3


def test_the_file_is_kept(default):
    assert Placement.load(default["path"], ranks=8) == default["placement"]
    assert default["placement"].table.shape == (24, 40) and str(default["path"]) in default.answer
    assert default["placement"].score(default["trace"]) < default["expected"] < 1.3


def test_the_last_cell_saves_what_the_controls_show(dump):
    ids, settings = dump
    done = run(10, RANKS=6, **settings)
    done.assert_cells_can_be_run_again()
    done["chosen"].ranks.value, done["chosen"].spare.value = 4, 2
    answer = done.execute(done.cells[-1])
    table = json.loads(done["path"].read_text())["physical_to_logical_map"]
    assert np.shape(table) == (2, 20) and "--ep-size 4" in answer and "redundant-experts 8" in answer
    assert f"it scores {score(table, 4, ids, 32):.2f}" in answer


def test_another_engine_and_ranks_that_do_not_divide_the_experts(dump):
    ids, settings = dump
    done = run(10, RANKS=5, SPARE_SLOTS=0, STEP_TOKENS=64, ENGINE="vllm", **settings)
    table = np.load(settings["OUTPUT"].with_suffix(".npz"))["phys2log"].tolist()
    assert np.shape(table) == (2, 15) and f"it scores {score(table, 5, ids, 64):.2f}" in done.answer


def test_an_engine_s_counts_with_a_dense_layer_and_unused_rows(tmp_path):
    counts = torch.randint(1, 20, (9, 3, 8), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    counts[:, 0] = counts[6:] = 0
    torch.save({"rank": 0, "logical_count": counts}, path := tmp_path / "expert_distribution_recorder_1.pt")
    done = run(10, PATH=path, RANKS=4, NODES=2, OUTPUT=tmp_path / "plan.json")
    assert (
        Placement.load(tmp_path / "plan.json", ranks=4).table.shape == (3, 12) and "--nnodes 2" in done.answer
    )


def test_too_few_steps(dump):
    with pytest.raises(ValueError, match="takes 4 steps, not 2: lower STEP_TOKENS"):
        run(10, STEP_TOKENS=128, **dump[1])
