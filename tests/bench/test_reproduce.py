"""benchmarks/reproduce.py's processes, on stand-ins for the peers."""

import re
import sys

import pytest

from benchmarks import reproduce
from moelab.bench import load_results, tables
from moelab.bench.__main__ import make_parser

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="as the peers are")

PEERS = """
import os, sys, time
from benchmarks.peers import tuning
from moelab.bench import timing
from moelab.bench.contenders import torch_eager

timing.capture = lambda run: run  # a CPU has no graphs

def tuned(*problem):
    make = lambda choice: lambda: torch_eager(*problem)
    return make(tuning.best("tuned", tuning.sizes(problem[3], problem[2]), make, ["a", "b"]))

def dies(*problem):
    os._exit(3)

calls = []

def hangs(*problem):
    calls.append(len(problem[0]))
    if calls.count(5) > 2:  # past its compiling, in the second cell
        os.utime(sys.stdout.fileno(), (0, 0))  # its log has stood still since 1970
        time.sleep(600)
    return torch_eager(*problem)
"""


def test_workers_tune_again_alone_and_a_lost_one_loses_only_its_own_cells(tmp_path, monkeypatch, capsys):
    (tmp_path / "stand_ins.py").write_text(PEERS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # two stall each other on a busy machine
    options = ["--suite", "experts", "--tokens", "1", "5", "--rounds", "1", "--routing", "uniform", "skewed"]
    jobs = [
        reproduce.Job("experts", name, [*options, "--shapes", shape, "--peer", f"stand_ins:{name}"])
        for name, shape in {"dies": "8,8,4,2", "hangs": "16,8,4,2", "tuned": "tiny"}.items()
    ]
    assert reproduce.run_jobs(jobs, tmp_path) == 1
    printed, run = capsys.readouterr().out, load_results(tmp_path / "cpu.json")
    assert "dies: FAILED: it ended with status 3" in printed and "hangs: FAILED: it hung" in printed
    assert " s] tuned: done" in printed and printed.endswith("FAILED: dies, hangs\n"), printed
    assert [cell["shape"] for cell in run["experts"]] == ["16,8,4,2"] * 2 + ["tiny"] * 4
    assert not run["complete"] and run["summary"] == tables.summarize(run["experts"])
    assert not list(reproduce.failures(run))
    # Once while compiling and once alone, and not again for the second routing.
    choices = re.findall(r"tuned \(5, 4, 16, 128, 64\): [ab], of", (tmp_path / "jobs/tuned.log").read_text())
    assert len(choices) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [("old", "no run in it"), ("old/h100.json", "a folder"), ("new --tokens 0", "--tokens must")],
)
def test_bad_arguments_are_refused_before_anything_is_written(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/h100.json").write_text("a run")
    with pytest.raises(SystemExit, match="2"):
        reproduce.main(words.split())
    assert message in capsys.readouterr().err
    assert {path.name for path in tmp_path.rglob("*")} == {"old", "h100.json"}


def test_every_job_for_a_gpu_is_a_benchmarks_command_line():
    args = reproduce.make_parser().parse_args(["out", "--without", "liger", "--rounds", "2"])
    jobs = {job.name: make_parser().parse_args(job.options) for job in reproduce.plan(args, gpu=True)}
    suites = {suite for job in jobs.values() for suite in job.suite}
    assert suites == tables.SUITES.keys() - {"record", "all_to_all", "placement"}
    assert all(job.rounds == 2 for name, job in jobs.items() if name != "tail")
    assert jobs["training-dsv3-tp8"].peer == ["benchmarks.peers.sonic:experts"]
    for job in jobs.values():
        for spec in job.peer + job.sampler_peer:
            module, name = spec.split(":")
            assert f"def {name}(" in (reproduce.ROOT / f"{module.replace('.', '/')}.py").read_text()
