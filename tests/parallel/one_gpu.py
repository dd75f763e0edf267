"""Real ranks that share one GPU: `torchrun --nproc-per-node 2 -m tests.parallel.one_gpu STEPS`."""

import copy
import os
import random
import sys

import pytest
import torch
import torch.distributed as dist

import moelab
from tests.parallel.exchanges import assert_right, draw, make, round_trip
from tests.parallel.layers import VALID, make_layer
from tests.parallel.trained import WAYS, compare_gradients

os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
dist.init_process_group("gloo")
rank, ranks, steps = dist.get_rank(), dist.get_world_size(), int(sys.argv[1])
sizes = {"ranks": ranks, "tokens": 200, "hidden": 1024, "top_k": 4, "experts": 7, "dtype": torch.bfloat16}
exchange = make("cuda", "triton", **sizes, group=dist.group.WORLD, check=False)
torch.cuda.synchronize()
dist.barrier()

# Nothing here waits for the device, so only the flags keep the ranks in step. Rank 1 is slow to pull.
pick, results = random.Random(0), []
plan = [[pick.choice([0, 1, 3, pick.randint(0, 200)]) for _ in range(ranks)] for _ in range(steps)]
inputs = [draw(exchange, counts[rank], step * ranks + rank) for step, counts in enumerate(plan)]
if rank == 1:
    exchange.watch = lambda phase: phase == "meet" and pick.random() < 0.2 and torch.cuda._sleep(10_000_000)
for step, (counts, (x, routing)) in enumerate(zip(plan, inputs, strict=True)):
    results.append(round_trip(exchange, x, routing, counts, in_place=step % 2 == 0))
exchange.synchronize()
for y, (x, routing) in zip(results, inputs, strict=True):
    assert_right(y, exchange, x, routing)

torch.manual_seed(0)
layer = moelab.MoE(256, 128, 7, 3, shared_width=64, device="cuda", dtype=torch.float16).requires_grad_(False)
sharded = moelab.parallel.shard(layer, max_tokens=64)
assert sharded.comm == "one_sided", sharded.reason
torch.manual_seed(rank)
graphs = []
for count in (2, 60):  # graphs of two sizes, replayed in any order
    x, graph = torch.randn(count, 256, device="cuda").half(), torch.cuda.CUDAGraph()
    sharded(x)
    with torch.cuda.graph(graph):
        y = sharded(x, tokens_per_rank=[count] * ranks)
    graphs.append((graph, x, y))
for which in (0, 1, 1, 0, 0, 1):
    graph, x, y = graphs[which]
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, layer(x), rtol=2e-3, atol=5e-4)
x = torch.randn(150 * rank, 256, device="cuda").half()
for comm in ("one_sided", "two_sided", "allgather"):
    y = moelab.parallel.shard(layer, comm=comm, max_tokens=64)(x)
    torch.testing.assert_close(y, layer(x), rtol=2e-3, atol=5e-4)

# A graph captured under one placement runs under the next. Each spare slot adds a replica of a random expert.
pick = random.Random(1)  # rank 1 has drawn more from the first
rows = [pick.sample([*range(7), *pick.choices(range(7), k=5)], 12) for _ in range(4)]
sharded = moelab.parallel.shard(layer, max_tokens=64, placement=rows[0])
x, graph = torch.randn(100, 256, device="cuda").half(), torch.cuda.CUDAGraph()
sharded(x)
with torch.cuda.graph(graph):
    y = sharded(x, tokens_per_rank=[100] * ranks)
for row in rows:
    sharded.place(row)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, layer(x), rtol=2e-3, atol=5e-4)
with pytest.warns(UserWarning, match="capture this layer's CUDA graphs again"):
    sharded.place(rows[0] + rows[1][:6])
torch.testing.assert_close(sharded(x), layer(x), rtol=2e-3, atol=5e-4)

# Training, whose backward pass runs on another thread. Two layers share a workspace, and one runs twice.
torch.manual_seed(0)
counts = [150, 0, 70][:ranks]
layers = [make_layer("auto", shared_width=8, bias=True, device="cuda") for _ in range(2)]
for mode, comm in VALID:
    placement = rows[0] if mode.endswith("EP") else None
    for way in WAYS:
        compare_gradients([*layers, layers[0]], mode, comm, counts, way, max_tokens=64, placement=placement)
    with torch.autocast("cuda", torch.bfloat16):
        compare_gradients(layers[:1], mode, comm, counts, tolerance=0.03, max_tokens=64)
for mode in ("DEP", "DTP"):
    sharded = moelab.parallel.shard(copy.deepcopy(layers[0]), mode=mode, max_tokens=64)
    whole, wrapped = copy.deepcopy(sharded.unshard()), moelab.parallel.data_parallel(sharded)
    torch.testing.assert_close(whole.state_dict(), layers[0].state_dict(), rtol=0, atol=0)
    x = torch.randn(ranks, 20, whole.hidden, device="cuda")
    wrapped(x[rank]).square().mean().backward()
    whole(x).square().mean().backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in whole.parameters()])
    torch.testing.assert_close(moelab.parallel.average_gradients(wrapped), norm, rtol=1e-5, atol=0)
print(f"rank {rank} has one rank's gradients", flush=True)

exchange.timeout, exchange.check, exchange.watch = 0.5, True, None
if rank == 0:
    with pytest.raises(RuntimeError, match="no flag came from rank 1"):
        exchange.dispatch(*draw(exchange, 1), [1] * ranks)
dist.barrier()
print(f"rank {rank} is right after {steps} steps", flush=True)
dist.destroy_process_group()
