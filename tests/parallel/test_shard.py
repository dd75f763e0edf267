"""Real processes on gloo and the CPU. What they run, and assert, is in ranks.py."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from moelab.parallel import shard
from tests.parallel.layers import VALID, make_layer
from tests.parallel.ranks import LIFETIME, compare
from tests.parallel.trained import EXAMPLES, compare_gradients

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
STRATEGIES = ("one_sided", "two_sided", "allgather", "allreduce")


def python(*args):
    env = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]]),
    }
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=LIFETIME + 60)
    assert done.returncode == 0, done.stderr
    return done.stdout


def run(folder, size, scenarios, killed=None):
    python("-m", "tests.parallel.ranks", folder, size, *scenarios)
    check(folder, size, scenarios, killed)


def check(folder, size, scenarios, killed=None):
    failures = [
        f"{scenario}, rank {rank}, status {status}:\n{(folder / f'{scenario}.{rank}.log').read_text()}"
        for scenario in scenarios
        for rank in range(size)
        if (status := int((folder / f"{scenario}.{rank}.status").read_text()))
        != (-signal.SIGKILL if rank == killed else 0)
    ]
    assert not failures, "\n".join(failures)


def test_one_rank_on_the_device_s_own_backend(device, monkeypatch):
    """All of NCCL that one GPU can run."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        for backend in ("auto", "fp8"):
            layer = make_layer(backend, device=device)
            for mode, comm in [*VALID[1:], ("DEP", "auto")]:
                sharded = shard(layer, mode=mode, comm=comm, max_tokens=4)
                compare(sharded, layer, [7], 0)
                compare(sharded, layer, [0], 0)
        for mode, comm in [*VALID[1:], ("DEP", "auto")]:
            compare_gradients([make_layer(device=device)], mode, comm, [7])
    finally:
        dist.destroy_process_group()


def test_two_ranks(tmp_path):
    faults = [f"fault:raises:inside:{comm}" for comm in STRATEGIES]
    run(
        tmp_path,
        2,
        ["matrix", "steps", "module", "training", "quantized", "mistakes", "absent", "unchecked", *faults],
    )


def test_four_ranks(tmp_path):
    run(tmp_path, 4, ["matrix", "steps", "subgroups", "training", "trained.averaging", "mistakes"])


SCENARIOS = [
    *(f"trained.{name}" for name in ("averaging", "drift", "drift_under_ddp", "left_behind")),
    *(f"saved.{name}" for name in ("layers", "optimizers", "other_shards", "version_1", "page")),
    *("saved.unlabelled_optimizer", "wrapped.page", "wrapped.hooked_router"),
    *(f"wrapped.{name}" for name in ("in_place", "fully_sharded", "older_fsdp", "sharded_layer")),
]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One launch for all the scenarios."""
    python("-m", "tests.parallel.ranks", folder := tmp_path_factory.mktemp("ranks"), 2, *SCENARIOS)
    return folder


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_sharded_training(finished, scenario):
    check(finished, 2, [scenario])


@pytest.mark.parametrize(("size", "kind"), [(4, "dies"), (3, "stalls")])
def test_every_survivor_names_the_lost_rank(size, kind, tmp_path):
    faults = [f"fault:{kind}:inside:{comm}" for comm in STRATEGIES]
    faults += [f"fault:{kind}:between:one_sided"]  # the roll call finds these, before any strategy runs
    run(tmp_path, size, faults, killed=1 if kind == "dies" else None)


def test_the_page_s_simulation_runs():
    scope = {}
    exec(EXAMPLES[0], scope)
    assert scope["result"].comm == "one_sided"


def test_the_page_s_placement_runs():
    scope = {}
    exec(EXAMPLES[2], scope)
    assert scope["result"].all_to_all.num_experts == 40


def test_the_page_s_script_runs_under_torchrun(tmp_path):
    (script := tmp_path / "sharded.py").write_text(EXAMPLES[1])
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    printed = python("-m", "torch.distributed.run", *local, "--nproc-per-node=2", script)
    assert "rank 0: 4 experts, two_sided" in printed and "rank 1: 4 experts, two_sided" in printed
