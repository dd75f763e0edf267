"""What only a GPU can show: real peers' memory, graphs, and offsets past 2^31."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moelab import Routing
from moelab.parallel import AllToAll, WorkspaceLayout
from tests.parallel.exchanges import assert_right, draw, make, round_trip
from tests.parallel.layers import VALID, make_layer
from tests.parallel.test_gradients import compare

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("ranks", "steps"), [(2, 400), (3, 150)])
def test_real_processes_share_one_poisoned_workspace(ranks, steps):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", "tests.parallel.one_gpu", str(steps)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-5000:]
    assert done.stdout.count(f"is right after {steps} steps") == ranks
    assert done.stdout.count("has one rank's gradients") == ranks


@pytest.mark.parametrize(("mode", "comm"), VALID)
@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_the_kernels_gradients_on_many_tiles_in_bf16(mode, comm, backend, device):
    layer = make_layer(backend, 19, 200, shared_width=8, bias=True, device=device, dtype=torch.bfloat16)
    compare(layer, mode, comm, [300, 0, 1, 129], tolerance=0.03, max_tokens=256)


def test_a_graph_replays_with_new_routing(device):
    exchange, counts = make(device, "triton", ranks=4, tokens=90, hidden=512, experts=16), [90, 0, 3, 40]
    x, routing = draw(exchange, sum(counts))
    round_trip(exchange, x, routing, counts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = round_trip(exchange, x, routing, counts)
    for seed in range(1, 20):
        routing.ids.copy_(draw(exchange, sum(counts), seed)[1].ids)
        graph.replay()
        assert_right(y, exchange, x, routing)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_hot_rank_with_more_than_2_to_the_31_elements(device, in_place):
    layout = WorkspaceLayout(ranks=2, max_tokens=150_000, hidden=8192, top_k=1, dtype=torch.bfloat16)
    exchange = AllToAll(layout, 2, device=device)
    x = torch.randn(300_000, 8192, dtype=torch.bfloat16, device=device)
    ids = torch.ones(300_000, 1, dtype=torch.int32, device=device)
    cold, hot = exchange.dispatch(x, Routing(ids, ids.float()), [150_000] * 2)
    assert torch.equal(hot.x, x)
    assert torch.equal(exchange.combine([cold.out, hot.out.copy_(hot.x) if in_place else hot.x]), x)
    del exchange, x, cold, hot
    torch.cuda.empty_cache()
