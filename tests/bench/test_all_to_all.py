import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import moelab
from moelab.bench import exchanges, load_results, problems, results, tables, timing
from moelab.bench.__main__ import main
from moelab.parallel import AllToAll

SMALL = ["--suite", "all_to_all", "--shapes", "64,1,7,3", "--rounds", "1", "--dtype", "fp32"]
CPU = torch.device("cpu")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "NCCL_SOCKET_IFNAME": "lo"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "REPEAT_MS", 1)
    monkeypatch.setattr(timing, "measure_rates", lambda *_: {"bytes_per_s": 1e9, "flops_per_s": 1e9})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def check_bytes(cell, ranks):
    """Counted from the ids, where the suite reads the workspace's counters."""
    ids = problems.make_ids(problems.parse_shape(cell["shape"]), ranks * cell["tokens"], "uniform")
    owner = {2: [0, 0, 0, 0, 1, 1, 1], 3: [0, 0, 0, 1, 1, 2, 2]}[ranks]
    sent = sum(len({owner[e] for e in row}) for row in ids.tolist())
    assert cell["ranks"] == ranks and cell["rows_sent"] == sent
    assert cell["dispatch_bytes"] == (len(ids) + sent) * (64 * 4 + 3 * 4 + 3 * 4)
    assert cell["combine_bytes"] == (len(ids) + sent) * 64 * 4


def test_a_run_on_virtual_ranks_prints_what_it_saves(capsys, device, monkeypatch, folder):
    assert main([*SMALL, "--ranks", "3", "--tokens", "1", "6"]) == 0
    monkeypatch.setitem(results.STORED, "all_to_all", folder / "moelab-bench.json")
    run = load_results(suite="all_to_all")
    assert capsys.readouterr().out == tables.report(run) + "\nSaved to moelab-bench.json\n"
    assert run["complete"] and [cell["tokens"] for cell in run["all_to_all"]] == [1, 6]
    for cell in run["all_to_all"]:
        check_bytes(cell, 3)
        ours, baseline, staged, fp8 = cell["contenders"].values()
        assert cell["speedup"] == baseline["us"] / ours["us"]
        assert ours["combine_share"] == pytest.approx(cell["combine_bytes"] / ours["combine_us"] / 1e3)
        assert ours["dispatch_share"] == pytest.approx(cell["dispatch_bytes"] / ours["dispatch_us"] / 1e3)
        assert max(ours["error"], baseline["error"], staged["error"]) < 1e-6
        assert "reason" in fp8 or fp8["error"] > 1e-2
        assert len(baseline["forms_us"]) == 4 and ("eager_us" in ours) == (device.type == "cuda")


@pytest.mark.parametrize(("staged", "copies"), [(False, 0), (True, 2)])
def test_only_the_staged_contender_copies_the_experts_output(staged, copies):
    shape, phases = problems.SHAPES["tiny"], []
    tokens = exchanges.make_tokens(shape, 3, 2, range(2), torch.float32, CPU)
    layout = exchanges.make_layout(shape, 3, 2, torch.float32)
    exchange = exchanges.one_sided(tokens, AllToAll(layout, shape.experts, watch=phases.append), staged)
    exchange.compute(exchange.dispatch())
    torch.testing.assert_close(exchange.combine(), tokens.exact_output().float())
    assert phases.count("stage") == copies


@pytest.mark.parametrize("payload", ["activations", "expert_ids", "weights"])
def test_a_dispatch_that_loses_one_payload_of_one_row_is_not_timed(payload, monkeypatch, capsys):
    dispatch = AllToAll.dispatch

    def lossy(self, *args):
        batches = dispatch(self, *args)
        self.view(1, payload)[0, 0].zero_()
        return batches

    monkeypatch.setattr(AllToAll, "dispatch", lossy)
    assert main([*SMALL, "--ranks", "2", "--tokens", "6"]) == 1
    (cell,) = load_results("moelab-bench.json")["all_to_all"]
    assert [name for name, entry in cell["contenders"].items() if "us" in entry] == ["torch"]
    assert cell["speedup"] is None and "moelab: wrong" in capsys.readouterr().out


def test_the_calls_of_a_cycle_alternate_and_keep_their_own_times(device):
    calls, work = [], torch.ones(2**27 if device.type == "cuda" else 2**21, device=device)
    runs = [lambda: calls.append("short"), lambda: (calls.append("long"), work.add_(1))]
    timing.wall_times(runs, device, 3)
    assert calls == ["short", "long"] * 4
    short, long = timing.device_times(runs, device)
    assert calls == ["short", "long"] * (len(calls) // 2) and long > 3 * short


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "0"], "--ranks must be between 1 and 64"),
        (["--ranks", "8"], "E in shape 64,1,7,3, for 8 ranks, must be between 8"),
        (["--shapes", "8,1,64,23"], "K in shape 8,1,64,23 must be between 1 and 22"),
        (["--shapes", "dsv3-tp8", "--ranks", "64", "--tokens", "1000000"], "needs at least"),
        (["--peer", "math:sin"], "times neither"),
        (["--suite", "tail", "--ranks", "2"], "--ranks needs --suite all_to_all"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, capsys):
    check_refusal([*SMALL, *arguments], message, capsys)


def check_refusal(arguments, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    printed, errors = capsys.readouterr()
    assert stop.value.code == 2 and message in errors and not printed


@pytest.fixture
def job_of_one(monkeypatch):
    """What torchrun tells a single process."""
    ranks = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "test"}
    for name, value in (ranks | place | LOOPBACK).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # init_process_group replaces it
    yield
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "run --suite experts with python"),
        (["--suite", "all_to_all", "tail"], "run --suite tail with python"),
        ([*SMALL, "--ranks", "2"], "--ranks must be torchrun's number of processes, 1"),
    ],
)
def test_torchrun_refuses_what_is_not_for_it(arguments, message, capsys, job_of_one):
    check_refusal(arguments, message, capsys)


def test_ranks_that_cannot_share_memory_still_time_the_collectives(job_of_one, monkeypatch, capsys):
    monkeypatch.setattr("moelab.parallel.symmetric.obstacle", lambda *_: "the ranks are far apart")
    assert main([*SMALL, "--tokens", "2"]) == 0
    (cell,) = load_results("moelab-bench.json")["all_to_all"]
    assert [name for name, entry in cell["contenders"].items() if "us" in entry] == ["two_sided", "allgather"]
    assert "moelab cannot run: the ranks are far apart" in capsys.readouterr().out


def test_two_processes_print_and_save_one_run():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", "2", "-m", "moelab.bench", *SMALL, "--tokens", "1", "6"]
    settings = {
        "PYTHONPATH": str(Path(moelab.__file__).parents[1]),
        "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
    }
    done = subprocess.run(
        command, env=os.environ | settings | LOOPBACK, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-4000:]
    run = load_results("moelab-bench.json", suite="all_to_all")
    assert done.stdout.endswith(tables.report(run) + "\nSaved to moelab-bench.json\n")
    assert done.stdout.count("Measured ceilings") == done.stdout.count("Saved to") == 1
    assert run["complete"] and "2 processes on" in done.stdout
    for cell in run["all_to_all"]:
        check_bytes(cell, 2)
        assert list(cell["contenders"]) == ["moelab", "two_sided", "allgather"]
        for entry in cell["contenders"].values():
            assert entry["error"] < 1e-6 and min(entry["dispatch_us"], entry["combine_us"], entry["us"]) > 0


def test_the_page_shows_the_stored_run():
    page = (Path(__file__).parents[2] / "docs/benchmarks.md").read_text(encoding="utf-8")
    cells = results.load_results(suite="all_to_all")["all_to_all"]
    assert [cell["tokens"] for cell in cells] == [1, 128, 2048]
    for cell in cells:
        ours, peer = (cell["contenders"][name]["us"] for name in ("moelab", "torch"))
        assert f"| {ours:.1f} | {peer:.1f} | {cell['speedup']:.2f}x |" in page
