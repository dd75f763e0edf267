import contextlib
from unittest import mock

import pytest
import torch

from moelab.bench import racing, samplers, sampling, tables, timing
from moelab.bench.logits import FILTERS, ROWS, Filter, make_logits
from moelab.bench.samplers import torch_race

SEEDS = [3, 5, 7]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(sampling, "TURN_MS", 0.1)


def run_suite(device, entrants, rows=("zipf",), filters=("k50",), rounds=3):
    setting = racing.Setting(device, torch.float32, rounds, {"bytes_per_s": 1e9})
    return list(sampling.sampling_suite(setting, rows, [4], filters, entrants, 1024, rounds))


def test_torch_passes_the_check_in_every_kind_of_cell(device):
    cells = run_suite(device, {"torch": torch_race}, ROWS, FILTERS, rounds=1)
    assert [cell["contenders"]["torch"].get("failure") for cell in cells] == [None] * 25
    assert [cell["floor_us"] for cell in cells] == pytest.approx([16.384] * 20 + [8.192] * 5)


def test_each_round_has_its_own_seed_and_no_one_seed_decides(monkeypatch):
    """The clock reads the id drawn, so each contender chooses its time at each seed."""
    monkeypatch.setattr(timing, "device_time", lambda run, *rest: float(run()[0]))

    def taking(*times):
        seen = {}

        def sampler(logits, temperature, top_k, top_p, seed):
            return torch.full((len(logits),), times[seen.setdefault(seed, len(seen))])

        return sampler

    entrants = {
        "moelab": taking(10, 10, 10),
        "moelab-unseeded": taking(1, 1, 1),
        "lucky": taking(2, 50, 60),
        "unlucky": taking(900, 30, 20),
    }
    (cell,) = run_suite(torch.device("cpu"), entrants, filters=["none"])
    assert len(set(cell["seeds"])) == 3 and cell["contenders"]["lucky"]["rounds_us"] == [2, 50, 60]
    assert (cell["fastest_peer"], cell["speedup"]) == ("unlucky", 3.0)


def wrong_at_one_seed(logits, temperature, top_k, top_p, seed):
    return logits.argmin(1) if seed == SEEDS[-1] else logits.argmax(1)


@pytest.mark.parametrize(
    ("peer", "failure"),
    [
        (lambda logits, t, k, p, seed: torch_race(logits, t, 0, p, seed), "wrong"),
        (lambda logits, t, k, p, seed: torch_race(logits, t, k, 1.0, seed), "wrong"),
        (wrong_at_one_seed, "wrong: 64 of 192"),
        (lambda logits, *rest: logits.zero_().argmax(1), "wrong"),
        (lambda logits, *rest: logits.argmax(1) + 1024, "wrong"),
        (lambda logits, *rest: logits.argmax(1, keepdim=True), "must have shape"),
        (lambda logits, *rest: logits.amax(1), "must have dtype"),
        (lambda *args: None, "must be a torch.Tensor"),
        (lambda *args: lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_sampler_is_reported_and_not_timed_and_harms_nobody(peer, failure, device):
    logits = make_logits("zipf", 64, 1024, device)
    entries = sampling.race({"bad": peer, "good": torch_race}, logits, Filter(5, 0.7), SEEDS)
    assert failure in entries["bad"]["failure"] and "us" not in entries["bad"]
    assert entries["good"]["us"] > 0


def test_a_filter_that_is_not_offered_is_no_failure(device):
    (cell,) = run_suite(device, {"plain": samplers.flashinfer_gumbel})
    assert cell["contenders"] == {"plain": {"offered": False}} and cell["speedup"] is None
    assert tables.table_row(cell, "sampling").split()[-2:] == ["-", "-"]


def test_captured_ids_are_poisoned(monkeypatch):
    monkeypatch.setattr(torch, "cuda", mock.Mock(graph=lambda *args, pool: contextlib.nullcontext()))
    assert timing.capture(lambda: torch.zeros(2, dtype=torch.int32))().tolist() == [-1, -1]
    assert timing.capture(lambda: torch.zeros(2))().isnan().all()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graphs_are_used_where_they_can_be_and_must_do_the_work(device):
    def cached(*args):
        ids = torch_race(*args)
        return lambda: ids

    def waits(logits, *rest):
        logits.sum().item()
        return torch_race(logits, *rest)

    entrants = {"moelab": samplers.ours, "unseeded": samplers.ours_unseeded, "waits": waits, "cached": cached}
    entries = sampling.race(entrants, make_logits("zipf", 4, 4096, device), Filter(50), SEEDS)
    assert [entry["graph"] for entry in entries.values()] == [True, True, False, True]
    assert ["us" in entry for entry in entries.values()] == [True, True, True, False]


def test_the_tail_of_an_exact_sampler_is_as_expected_and_a_cut_one_is_not(device):
    def cut(logits, temperature, top_k, top_p, seed):
        return torch_race(logits, temperature, top_k, 0.8, seed)

    entrants = samplers.counted(torch.device("cpu")) | {"cut": cut}
    (cell,) = sampling.tail_suite(device, entrants, 1024, [8], 1500)
    chance = 1 - torch.tensor([0.0] + [-8.0] * 1023, dtype=torch.float64).softmax(0)[0].item()
    assert cell["expected"] == pytest.approx(1500 * chance)
    assert cell["deviation"] == pytest.approx((1500 * chance * (1 - chance)) ** 0.5)
    near = [abs(e["drawn"] - cell["expected"]) < 4.5 * cell["deviation"] for e in cell["contenders"].values()]
    assert near == [True, True, True, False]


def test_the_tail_counts_every_draw_once_with_a_new_seed_in_each_call(monkeypatch):
    monkeypatch.setattr(sampling, "CPU_LOGITS_A_CALL", 4 * 1024)
    seeds = []

    def fixed(logits, temperature, top_k, top_p, seed):
        seeds.append(seed)
        return lambda: torch.tensor([0, -1, int(logits[0].argmax()), 1024])[: len(logits)]

    entrants = {"raises": lambda *args: 1 / 0, "declines": lambda *args: NotImplemented, "fixed": fixed}
    cells = list(sampling.tail_suite(torch.device("cpu"), entrants, 1024, [5, 6], 9))
    assert len(set(seeds)) == len(seeds) == 6
    for cell in cells:
        assert cell["contenders"] == {
            "raises": {"failure": "ZeroDivisionError: division by zero"},
            "declines": {"offered": False},
            "fixed": {"drawn": 3, "ratio": 3 / cell["expected"], "invalid": 4},
        }
        assert "fixed: 4 ids were outside" in tables.table_row(cell, "tail")
