"""What real ranks run for test_shard.py: `python -m tests.parallel.ranks FOLDER RANKS SCENARIO...`.

Each scenario is a function here, or `module.function`, with its arguments after colons, and has a gloo group
of its own. Ranks are forked, so that torch is imported once. Each leaves its output and its exit status in
FOLDER.
"""

import atexit
import copy
import gc
import os
import signal
import sys
import tempfile
import time
from operator import attrgetter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moelab
from moelab.checks import why_not_triton
from moelab.experts.backends import Reference
from moelab.parallel import shard
from tests.parallel import packed, placed, saved, trained, wrapped  # noqa: F401
from tests.parallel.layers import PLACEABLE, VALID, VARIANTS, H, assert_same, make_inputs, make_layer

LIFETIME = 150  # seconds, after which a rank is killed
SHORT = 4  # the timeout, where a scenario has to sit it out


def compare(sharded, layer, counts, rank, tell=False):
    inputs = make_inputs(layer, sharded.mode, counts)
    options = {"tokens_per_rank": [len(x) for x in inputs]} if tell else {}
    assert_same(sharded(inputs[rank], **options), layer(inputs[rank]))


@torch.no_grad()
def matrix(rank, size):
    kernels = ["triton", "dense"][: 4 // size] * (not why_not_triton(torch.device("cpu")))  # they are slow
    for mode, comm in VALID:
        layers = [make_layer(**options) for options in VARIANTS]
        layers += [make_layer("fp8"), make_layer(dtype=torch.bfloat16), make_layer(dtype=torch.float64)]
        for layer in layers:
            sharded = shard(layer, mode=mode, comm=comm, max_tokens=4)
            assert (sharded.mode, sharded.comm) == (mode, comm)
            for counts in ([9, 0, 1, 4], [0, 0, 0, 0]):
                compare(sharded, layer, counts[:size], rank)
        for backend in kernels if size == 2 or comm == "one_sided" else ():  # the interpreter is slow
            layer = make_layer(backend, experts=size, top_k=2, bias=True)
            compare(shard(layer, mode=mode, comm=comm, max_tokens=4), layer, [1, 2, 0, 1][:size], rank)
        layer, x = make_layer(), torch.randn(3, H)
        routing = layer.router(x)
        routing.weights[1] = torch.nan
        y = shard(layer, mode=mode, comm=comm)(x, routing)
        assert y[1].isnan().all()
        assert_same(y[::2], layer(x[::2]))
    for mode, comm in PLACEABLE:
        placed.walk(rank, size, mode, comm)
    dist.destroy_process_group()
    with pytest.raises(RuntimeError, match="has been destroyed"):
        sharded(torch.ones(1, H, dtype=sharded.down.dtype))


def quantized(rank, size):
    packed.walk(rank, size)


def steps(rank, size):
    """Two layers on one workspace, with sizes that change and ranks that drift apart."""
    layers = [make_layer(), make_layer()]
    shards = [shard(layer, comm="one_sided", max_tokens=8) for layer in layers]
    for step in range(40):
        with torch.inference_mode(step % 3 == 0):
            time.sleep(0.005 * (step % size == rank))
            compare(shards[step % 2], layers[step % 2], torch.randint(12, (size,)).tolist(), rank, step % 8)
    assert shards[0].all_to_all is shards[1].all_to_all is not None
    for mode, comm in VALID[1:]:
        sharded = shard(layers[0], mode=mode, comm=comm)
        with mock.patch.object(type(sharded.peers), "roll_call", side_effect=AssertionError):
            compare(sharded, layers[0], range(size), rank, tell=True)


def subgroups(rank, size):
    """Ranks 0 and 2 run one layer while 1 and 3 run another. Then each runs alone."""
    pairs = [dist.new_group([first, first + 2]) for first in range(2)]
    alone = [dist.new_group([own]) for own in range(size)][rank]
    layer = [make_layer(), make_layer(experts=4)][rank % 2]
    with pytest.raises(TypeError, match="that this process belongs to"):
        shard(layer, pairs[1 - rank % 2])
    for mode, comm in VALID:
        compare(shard(layer, pairs[rank % 2], mode=mode, comm=comm), layer, [2, 5], rank // 2)
        compare(shard(layer, alone, mode=mode, comm=comm), layer, [3], 0)


def module(rank, size):
    layer, x = make_layer(router="gpt_oss", shared_width=8), torch.randn(size, 5, H)[rank]
    for mode, comm in VALID[:4]:
        sharded = shard(layer, mode=mode, comm=comm)
        with moelab.record(sharded) as recording:
            y = sharded(x)
        counts = layer.router(x).ids.flatten().bincount(minlength=7)
        assert torch.equal(recording.trace.counts()[0], counts)
        assert torch.equal(copy.deepcopy(sharded)(x), y)
        assert torch.equal(torch.compile(sharded, backend="aot_eager")(x), y)
        other = shard(make_layer(router="gpt_oss", shared_width=8), mode=mode, comm=comm)
        other.load_state_dict(sharded.state_dict())
        assert torch.equal(other(x), y)
    sharded = shard(layer)
    assert (
        sharded.comm == "two_sided" and "on CPUs" in sharded.reason and f"rank {rank} of 2" in repr(sharded)
    )
    assert sharded.state_dict().keys() == {*layer.state_dict(), "_extra_state"}
    assert sharded.state_dict()["_extra_state"].tolist() == [2, 7, 2]  # the stored format
    for extra, message in (([1, 1 - rank, 2], f"part of rank {1 - rank} of 2"), ([3], "version 3.*upgrade")):
        theirs = {**sharded.state_dict(), "down": sharded.down * 0, "_extra_state": torch.tensor(extra)}
        with pytest.raises(ValueError, match=message):
            sharded.load_state_dict(theirs)
    with pytest.raises(TypeError, match="check must be True or False"):  # None must not turn the checks off
        shard(layer, check=None)
    assert torch.equal(sharded.down, layer.down.split(4)[rank])
    assert sharded.down.untyped_storage().nbytes() == sharded.down.nbytes  # the whole layer can be freed
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compiler.reset()
        torch.compile(sharded, backend="eager", fullgraph=True)(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(sharded(x), layer(x))
    assert_same(shard(layer, fp8_combine=True)(x), layer(x), 0.06)
    placed.module(rank)


def mistakes(rank, size):
    """Every rank raises, and the group goes on working."""
    layer, other, x, odd = make_layer(), make_layer(), torch.randn(3, H), rank == 1

    def refused(message, call, *args, **options):
        began = time.monotonic()
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call(*args, **options)
        assert time.monotonic() - began < 20

    with mock.patch.object(tempfile, "tempdir", "/no/such/folder" if odd else None):
        refused("cannot map each other's memory.*No such file", shard, layer, comm="one_sided")
    refused("mode must be one of" if odd else "rank 1 failed", shard, layer, mode="EP" if odd else "DEP")
    refused("rank 1 has .*'DTP'", shard, layer, mode="DTP" if odd else "DEP")
    refused("rank 1 has .*max_tokens=2", shard, layer, max_tokens=1 + odd)
    refused("rank 1 has weights .*one seed", shard, other if odd else layer)
    refused("rank 1 has .*olmoe", shard, make_layer(router="olmoe") if odd else layer)
    refused("cannot serve mode TEP", shard, layer, mode="TEP", comm="two_sided")
    refused("a whole moelab.MoE", shard, shard(layer))
    for mode, comm in VALID[1:]:
        sharded, second = (shard(each, mode=mode, comm=comm) for each in (layer, other))
        refused("x must have shape" if odd else "rank 1 failed.*x must have shape", sharded, x[:, odd:])
        refused("rank 1 has .*K 2", sharded, x, moelab.route(x[:, :7], 3 - odd))
        refused("must agree", second if odd else sharded, x)
        refused("tokens_per_rank must be a list", sharded, x, tokens_per_rank=[3])
        if mode[0] == "T":
            refused("needs the same on all", sharded, x + odd)
            refused("needs the same on all", sharded, x[odd:])
            ids, weights = layer.router(x)
            refused("needs the same on all", sharded, x, moelab.Routing(ids, weights + odd))
            refused("must be all equal", sharded, x, tokens_per_rank=range(size))
        assert_same(sharded(x), layer(x))
    placed.mistakes(rank, size, refused)


def training(rank, size):
    for mode, comm in VALID:
        trained.gradients(rank, size, mode, comm)
    trained.recipes(rank, size)
    trained.round_trips(size)
    if size == 2:
        trained.beside_ddp(rank)
        trained.mistakes(rank)


def fault(rank, size, kind, when, comm):
    """Rank 1 dies, stalls or raises, "between" two calls or "inside" one, after its dispatch."""
    folder, armed = Path(sys.argv[1]), []

    def wait_for_the_others():
        while len(list(folder.glob(f"told-{when}-{comm}-*"))) < size - 1:
            time.sleep(0.1)

    def strike():
        if kind == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if kind == "raises":
            raise MemoryError("no room")
        wait_for_the_others()

    class Faulty(Reference):
        def run_moe(self, *args):
            if armed:
                strike()
            return super().run_moe(*args)

    # Only a closed connection can end a wait early, and a one-sided wait watches none.
    timeout = SHORT if kind == "stalls" or (comm, when) == ("one_sided", "inside") else 100
    mode, layer = "TEP" if comm == "allreduce" else "DEP", make_layer(Faulty())
    dist.barrier()
    sharded, x = shard(layer, mode=mode, comm=comm, max_tokens=8, timeout=timeout), torch.randn(6, H)
    want = layer(x)
    assert_same(sharded(x), want)
    dist.barrier()
    if rank == 1:
        armed.append(True) if when == "inside" else strike()
        try:
            assert_same(sharded(x), want)  # the others' part of this call may be waiting for it
        except (RuntimeError, MemoryError) as error:
            assert ("no room" if kind == "raises" else "no answer from") in str(error)
        with pytest.raises(RuntimeError, match=r"out of step|no answer from"):
            sharded(x)
    else:
        began = time.monotonic()
        try:
            with pytest.raises(RuntimeError, match=r"from rank 1(,| within)"):
                sharded(x)
        finally:
            (folder / f"told-{when}-{comm}-{rank}").touch()
        assert time.monotonic() - began < 20
        with pytest.raises(RuntimeError, match=r"out of step.*rank 1"):
            sharded(2 * x, tokens_per_rank=[6] * size)
    wait_for_the_others()  # so that none learns of the fault from another's exit
    if kind == "raises":
        hold_the_gil_until_exit() if rank == 0 else time.sleep(0.5)


def hold_the_gil_until_exit():
    """Another rank's exit ends a collective that was given up. If gloo then needs the GIL, Python aborts."""

    class Late:
        def __del__(self, sleep=time.sleep):
            sleep(0.2)  # lets go of it once the shutdown has begun

    sys.modules["late"] = Late()
    atexit._run_exitfuncs()  # now, since they let go of it too
    sys.setswitchinterval(LIFETIME)
    until = time.monotonic() + 1
    while time.monotonic() < until:
        pass


def unchecked(rank, size):
    """Rank 1 skips a call."""
    sharded, x = shard(make_layer(), comm="one_sided", timeout=SHORT, check=False), torch.randn(2, H)
    assert sharded(x).isfinite().all()
    if rank == 0:
        assert sharded(x, tokens_per_rank=[2, 2]).isnan().all()
        with pytest.raises(RuntimeError, match="from rank 1 within"):
            sharded.all_to_all.synchronize()


def absent(rank, size):
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"rank 1 did not join within 0\.5 s"):
            shard(make_layer(), timeout=0.5)
    dist.barrier()


def main(folder, size, *scenarios):
    torch.set_num_threads(1)
    if {"matrix", "module", "training", "trained.averaging"} & set(scenarios):
        __import__("torch._dynamo")  # once, for all ranks
    gc.freeze()  # or each rank would copy the heap as it collects
    children = {}
    for scenario in scenarios:
        for rank in range(int(size)):
            if (pid := os.fork()) == 0:
                signal.alarm(LIFETIME)
                os.dup2(os.open(f"{folder}/{scenario}.{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
                store = f"file://{folder}/{scenario}.store"
                dist.init_process_group("gloo", store, rank=rank, world_size=int(size))
                torch.manual_seed(0)
                name, *args = scenario.split(":")
                attrgetter(name)(sys.modules[__name__])(rank, int(size), *args)
                if rank > 0:
                    os._exit(0)
                return  # to the interpreter's own exit, which is slow, and must neither hang nor crash
            children[pid] = f"{scenario}.{rank}"
    for pid, name in children.items():
        Path(folder, f"{name}.status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


if __name__ == "__main__":
    main(*sys.argv[1:])
