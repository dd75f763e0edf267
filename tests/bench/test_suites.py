import functools

import pytest
import torch

from moelab.bench import contenders, models, problems, racing, suites, tables, timing
from moelab.bench.contenders import torch_eager

TINY = problems.SHAPES["tiny"]
RATES = {"bytes_per_s": 1e9, "flops_per_s": 1e10}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)


def make(device, tokens=32):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return problems.make_problem(TINY, tokens, "uniform", *problems.make_matrices(TINY, dtype, device))


def test_both_kinds_of_peer_are_timed_and_set_up_is_not(device):
    set_ups = []

    def maker(*args):
        set_ups.append(args)
        return functools.partial(torch_eager, *args)

    entries = racing.race({"direct": torch_eager, "maker": maker}, make(device), rounds=3)
    assert len(set_ups) == 1 and set_ups[0][3].dtype == torch.int32
    for entry in entries.values():
        assert 0 < entry["error"] < 1e-2
        assert entry["us"] == sorted(entry["rounds_us"])[1] > 0


def spoils_its_input(x, *rest):
    return x.mul_(0)


def one_bad_token(*args):
    out = torch_eager(*args)
    out[-1] *= 0.5
    return out


@pytest.mark.parametrize(
    ("peer", "failure"),
    [
        (spoils_its_input, "wrong"),
        (one_bad_token, "wrong"),
        (lambda *args: torch_eager(*args) * 1.03, "wrong"),
        (lambda *args: torch_eager(*args) * torch.nan, "wrong"),
        (lambda *args: torch_eager(*args)[0], "must have shape"),
        (lambda *args: None, "must be a torch.Tensor"),
        (lambda *args: 1 / 0, "ZeroDivisionError"),
        (lambda *args: lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_peer_is_reported_and_not_timed_and_harms_nobody(device, peer, failure):
    entries = racing.race({"bad": peer, "good": torch_eager}, make(device), rounds=1)
    assert failure in entries["bad"]["failure"] and "us" not in entries["bad"]
    assert "us" in entries["good"]


def test_one_bad_token_is_found_in_a_batch_that_hides_it():
    want = torch.randn(100_000, 8, dtype=torch.float64)
    out = want.clone()
    out[7] = 0
    verdict = racing.judge(out, want, 1e-2)
    assert verdict["error"] < 1e-2 and "wrong" in verdict["failure"]


def test_the_speedup_is_over_the_fastest_peer_that_is_right():
    entries = {"moelab": {"us": 2.0}, "slow": {"us": 8.0}, "fast": {"us": 3.0}, "bad": {"failure": "wrong"}}
    assert racing.speedup(entries, "moelab") == {"fastest_peer": "fast", "speedup": 1.5}
    assert racing.speedup(entries, "bad")["speedup"] is None
    cells = [{"routing": "uniform", "speedup": speedup} for speedup in (0.5, 8.0, None)]
    want = {"cells": 3, "compared": 2, "geomean": pytest.approx(2), "minimum": 0.5}
    assert tables.summarize(cells) == {"uniform": want}


def test_everyone_leads_once_and_follows_each_other_once():
    assert "".join(timing.turns("abcd", 4)) == "abdc" + "bcad" + "cdba" + "dacb"


def test_the_floor_by_hand():
    shape = problems.Shape("test", 10, 4, 5, 2)  # 120 weights an expert
    problem = problems.Problem(torch.zeros(3, 10), None, None, torch.tensor([[0, 1], [0, 1], [0, 4]]), None)
    work = racing.least_work(shape, problem, RATES)
    assert (work["touched_experts"], work["imbalance"]) == (3, 2.5)
    assert (work["bytes"], work["flops"]) == (4 * (3 * 120 + 2 * 30), 2 * 6 * 120)
    assert work["floor_us"] == pytest.approx(1.68)
    assert racing.least_work(shape, problem, RATES | {"flops_per_s": 1e6})["floor_us"] == pytest.approx(1440)


def test_torch_compiles_every_size_afresh_and_each_only_once(monkeypatch):
    """More sizes than dynamo's recompile limit, with a stand-in for inductor that counts."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    matrices = problems.make_matrices(TINY, torch.bfloat16, torch.device("cpu"))
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (2, 3, 4):
            for routing in ("uniform", "skewed"):
                problem = problems.make_problem(TINY, tokens, routing, *matrices)
                assert torch.equal(contenders.torch_compiled(*problem)(), torch_eager(*problem))
    contenders._compile.cache_clear()
    assert len(graphs) == 3


def test_dense_suite(device):
    pytest.importorskip("triton")
    shape = problems.Shape("test", 32, 16, 4, 2)
    (cell,) = suites.dense_suite(racing.Setting(device, torch.float32, 1, RATES), [shape], [3])
    entries = cell["contenders"]
    assert [entry.get("failure") for entry in entries.values()] == [None, None]
    assert cell["speedup"] == entries["dense"]["us"] / entries["grouped"]["us"]


def test_model_suite_leaves_transformers_its_default():
    pytest.importorskip("transformers")
    with torch.no_grad():
        (cell,) = models.model_suite(racing.Setting(torch.device("cpu"), torch.float32, 1, RATES), [5])
    assert "moelab" not in cell["default"]
    assert cell["contenders"]["moelab"]["difference"] < 1e-5
    assert cell["speedup"] > 0
    assert "logits differ" in tables.table_row(cell, "model")


@pytest.mark.gpu
def test_a_peer_that_waits_for_the_host_is_timed_without_a_graph(device):
    def waits(x, *rest):
        x.sum().item()
        return torch_eager(x, *rest)

    problem = make(device)
    entries = racing.race({"waits": waits, "ours": contenders.ours("auto")}, problem, rounds=1)
    assert [entry["graph"] for entry in entries.values()] == [False, True]
    for entry in entries.values():
        assert entry["us"] > 0 and entry["peak_bytes"] >= problem.x.nbytes


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_peer_that_works_only_in_set_up_is_wrong(device):
    def cached(*args):
        out = torch_eager(*args)
        return lambda: out

    assert "wrong" in racing.race({"cached": cached}, make(device), rounds=1)["cached"]["failure"]
