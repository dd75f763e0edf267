import pytest
import torch

from moelab.bench import contenders, problems, timing, training
from moelab.bench.contenders import torch_eager

TINY = problems.SHAPES["tiny"]


@pytest.fixture
def problem(device, monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return problems.make_problem(TINY, 128, "uniform", *problems.make_matrices(TINY, dtype, device))


@pytest.mark.parametrize("leaf", training.LEAVES)
def test_a_right_output_with_one_wrong_gradient_is_not_timed(problem, leaf):
    def peer(*args):
        given = problems.Problem(*args)
        t = getattr(given, leaf)
        return torch_eager(*given._replace(**{leaf: t + 0.05 * (t - t.detach())}))

    entries = training.race({"bad": peer, "good": torch_eager}, problem, rounds=1)
    assert f"the gradient of {leaf} is wrong" in entries["bad"]["failure"] and "us" not in entries["bad"]
    assert entries["good"]["us"] > 0 and entries["good"]["error"] == max(entries["good"]["errors"].values())
    assert entries["good"].get("graph", False) == problem.x.is_cuda
    assert not any(t.requires_grad for t in problem)


@pytest.mark.gpu
def test_the_memory_kept_is_what_the_backward_holds(problem):
    def hoards(*args):
        return torch_eager(*args) * torch.ones(2**19, dtype=problem.x.dtype, device="cuda")[0]

    entrants = {"plain": torch_eager, "hoards": hoards, "ours": contenders.ours("auto")}
    entries = training.race(entrants, problem, rounds=1)
    plain, hoarded, ours = (entry["kept_bytes"] for entry in entries.values())
    assert hoarded - plain == 2**20 and 0 < ours < plain
    gradients = sum(getattr(problem, leaf).nbytes for leaf in training.LEAVES)
    assert all(entry["peak_bytes"] > max(entry["kept_bytes"], gradients) for entry in entries.values())
