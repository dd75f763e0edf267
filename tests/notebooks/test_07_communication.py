import numpy as np
import pytest
import torch

from tests.notebooks.running import run


@pytest.fixture(scope="module")
def default():
    return run(7)


def test_three_tokens(default):
    traffic = default["by_hand"]
    assert traffic.rows.tolist() == [[1, 2], [1, 0]] and traffic.pairs.tolist() == [[1, 3], [2, 0]]
    assert traffic.nbytes == 3 * (32 + 16)


def test_bytes(default):
    traffics, (real, chance) = default["compared"].traffics, default["saving"].values()
    assert torch.equal(traffics[0].combine, traffics[0].rows.T * 2 * 1024)
    assert real == pytest.approx(chance, rel=0.04) and real[0] > 1.99 and real[-1] == 8
    assert max(t.nbytes for t in traffics[:2]) < min(t.nbytes for t in traffics[2:])
    assert max(traffics, key=lambda t: t.buffer_bytes).comm == "two_sided"
    assert default.text.count("equals the single-rank layer") == 6


def test_where_the_model_misses(default):
    held_out = [row for row in default["model"].rows if not row.fitted]
    misses = [row for row in held_out if abs(row.error) > 0.1]
    assert round(np.median([abs(row.error) for row in held_out]), 2) == 0.04
    assert {(row.phase, row.ranks) for row in misses} == {("dispatch", 64)}
    assert all(-0.175 < row.error < 0 if row.tokens > 4 else -0.38 < row.error < -0.25 for row in misses)


def test_who_wins(default):
    sweep = default["sweep"]
    assert all(len(step.winners) == 5 and "DEP two_sided" not in step.winners for step in sweep[1])
    assert "TEP allreduce" in sweep[8192][0].winners
    assert sweep[8192][-1].winners == ["DEP one_sided", "DEP two_sided"]
    assert not any(estimate.fitted for step in sweep[8192] for estimate in step.estimates)
    assert "DEP one_sided wins" in default.answer
    ratios = np.divide(*default["skew"].values())[2:]
    assert ratios[0] > 1.15 and (np.diff(ratios) > 0).all()


def test_cells_can_be_run_again(default):
    default.assert_cells_can_be_run_again()


def test_a_dump_of_ids(tmp_path):
    """Every token goes to rank 0 alone, so that link carries the other two ranks' tokens."""
    np.save(tmp_path / "ids.npy", np.array([[[4, 5], [0, 1]]] * 150))
    done = run(7, PATH=tmp_path / "ids.npy", HINTS={"num_experts": 6}, RANKS=3, TOKENS=1000, HIDDEN=4096)
    model = done["model"]
    time = model.dispatch.microseconds(2000 * (8192 + 16)) + model.combine.microseconds(2000 * 8192)
    assert done["compared"].estimates[0].total_us == pytest.approx(time)
    assert f"within 5% of {time:.0f} µs: DEP one_sided, DEP allgather" in done.answer


def test_more_ranks_than_experts_and_one_token_each(tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[[0]], [[1]]] * 100))
    done = run(7, PATH=tmp_path / "ids.npy", HINTS={"num_experts": 2}, RANKS=4, TOKENS=1, DTYPE=torch.float32)
    assert "50 µs: DTP allgather, TTP allreduce." in done.answer and "differs" not in done.text
