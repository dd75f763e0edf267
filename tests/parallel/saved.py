"""What real ranks check of checkpoints. Each public function is a scenario of ranks.py."""

import copy
import io
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import moelab
from moelab.parallel import average_gradients, data_parallel, shard
from tests.parallel.layers import H, make_layer
from tests.parallel.packed import quantized_layer
from tests.parallel.trained import EXAMPLES

ROW = [6, 6, 0, 1, 2, 3, 4, 5]
LAYOUTS = [("DEP", None), ("TEP", ROW), ("DTP", None), ("TTP", None)]


def _folder(*names):
    return Path(sys.argv[1], "-".join(map(str, names)))


def _assert_equal(got, want):
    got, want = (layer.state_dict() for layer in (got, want))
    assert got.keys() == want.keys()
    for name, t in want.items():
        assert torch.equal(got[name].double(), t.double()), name


def layers(rank, size):
    """Sizes that the ranks divide, where only the values can tell the parts apart, and sizes they do not."""
    builders = [
        lambda: make_layer(experts=8, width=12, router="deepseek_v3", shared_width=4),
        lambda: make_layer(router="gpt_oss"),
        lambda: quantized_layer("nvfp4+activations", width=48, experts=7),
    ]
    for number, build in enumerate(builders):
        for mode, row in LAYOUTS:
            row = row and [number or 7, *row[1:]]
            whole, path = build(), _folder("layers", number, mode)
            saved, fresh = (shard(layer, mode=mode, placement=row) for layer in (whole, build()))
            if number:
                dcp.save({"layer": saved}, checkpoint_id=path)
            else:  # which copies the state first
                dcp.async_save({"layer": saved}, checkpoint_id=path).result()
            dcp.load({"layer": fresh}, checkpoint_id=path)
            _assert_equal(fresh.unshard(), whole)


def _start(mode, row):
    model = nn.Sequential(nn.Linear(H, H), shard(make_layer(bias=True), mode=mode, placement=row))
    return data_parallel(model), torch.optim.AdamW(model.parameters(), lr=0.1)


def _step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    average_gradients(model)
    optimizer.step()
    return [p.detach().clone() for p in model.parameters()]


def optimizers(rank, size):
    """A run that resumes takes the step that the first run took, bit for bit."""
    for number, (mode, row) in enumerate(LAYOUTS):
        x = torch.randn(size, 9, H)[rank if mode[0] == "D" else 0]
        first, path = _start(mode, row), _folder("optimizers", mode)
        options = StateDictOptions(flatten_optimizer_state_dict=number % 2 == 1)
        _step(*first, x)
        dcp.save(dict(enumerate(get_state_dict(*first, options=options))), checkpoint_id=path)
        dcp.save({"model": first[0], "optimizer": first[1]}, checkpoint_id=path / "raw")
        torch.save([each.state_dict() for each in first], file := io.BytesIO())
        want = _step(*first, x)

        second = _start(mode, row)
        model, optimizer = get_state_dict(*second, options=options)
        dcp.load({"0": model, "1": optimizer}, checkpoint_id=path)
        set_state_dict(*second, model_state_dict=model, optim_state_dict=optimizer, options=options)
        assert all(map(torch.equal, _step(*second, x), want))

        if mode.endswith("EP"):  # in the others, down_bias gives rank 0's parameters other numbers
            dcp.load({"model": second[0], "optimizer": second[1]}, checkpoint_id=path / "raw")
            assert all(map(torch.equal, _step(*second, x), want))

        third = _start(mode, row)
        for each, state in zip(third, torch.load(io.BytesIO(file.getvalue())), strict=True):
            each.load_state_dict(state)
        assert all(map(torch.equal, _step(*third, x), want))


def other_shards(rank, size):
    """Other ranks, slices or slots are refused, and the layer keeps its weights."""
    alone = [dist.new_group([own]) for own in range(size)][rank]
    row = list(range(8))[::-1]
    kinds = [{}, {"group": alone}, {"mode": "DTP"}, {"placement": row}, {"placement": row[1:] + row[:1]}]
    for number, kind in enumerate(kinds):
        saved = shard(make_layer(experts=8), **kind)
        dcp.save(saved.state_dict(), checkpoint_id=(path := _folder("others", number)))
        for other in kinds[:number] + kinds[number + 1 :]:
            whole = make_layer(experts=8)
            fresh = shard(copy.deepcopy(whole), **other)
            with pytest.raises(CheckpointException, match=r"Missing key.*rank \d of \d|Size mismatch"):
                dcp.load(fresh.state_dict(), checkpoint_id=path)
            with pytest.raises(ValueError, match="this state_dict"):
                fresh.load_state_dict(saved.state_dict())
            _assert_equal(fresh.unshard(), whole)
    states = [None] * size
    dist.all_gather_object(states, saved.state_dict())
    with pytest.raises(ValueError, match=f"part of rank {1 - rank} of 2"):
        saved.load_state_dict(states[1 - rank])


def version_1(rank, size):
    """Each rank's `torch.save` of the state_dicts of one layer, sharded in four ways by that version."""
    files = [Path(__file__).with_name("stored") / f"version_1_rank_{own}.pt" for own in (rank, 1 - rank)]
    mine, theirs = map(torch.load, files)
    kinds = {"DEP": {}, "TTP": {"mode": "TTP"}, "placed": {"placement": [2, 0, 1, 2]}, "packed": {}}
    for name, options in kinds.items():
        whole, fresh = (moelab.MoE(4, 3, 3, 2, router="gpt_oss") for _ in range(2))
        whole.load_state_dict(mine["whole"])
        for layer in (whole, fresh) if name == "packed" else ():
            moelab.quantize_experts(layer, "fp8")
        sharded = shard(fresh, **options)
        with pytest.raises(ValueError, match=f"part of rank {1 - rank} of 2"):
            sharded.load_state_dict(theirs[name])
        sharded.load_state_dict(mine[name])
        _assert_equal(sharded.unshard(), whole)


def page(rank, size):
    """The page's own code, and its way to find the row of a layer that was placed since it was built."""
    exec(EXAMPLES[3], scope := {})
    first, second, x = _start("DEP", None), _start("DEP", None), torch.randn(size, 9, H)[rank]
    _step(*first, x)
    first[0].module[1].place(ROW, optimizer=first[1])
    scope["save"](*first, path := _folder("page"))
    second[0].module[1].place(scope["saved_row"](path, "1"), optimizer=second[1])
    scope["load"](*second, path)
    assert all(map(torch.equal, _step(*second, x), _step(*first, x)))


def unlabelled_optimizer(rank, size):
    """The page's `save`, straight after an optimiser has loaded state as 0.1.0 wrote it."""
    exec(EXAMPLES[3], scope := {})
    (first, second, third), x = (_start("DEP", None) for _ in range(3)), torch.randn(size, 9, H)[rank]
    _step(*first, x)
    second[0].load_state_dict(first[0].state_dict())
    plain = {i: first[1].state[p] for i, p in enumerate(first[0].parameters())}
    second[1].load_state_dict(copy.deepcopy(first[1].state_dict() | {"state": plain}))
    scope["save"](*second, path := _folder("unlabelled"))
    scope["load"](*third, path)
    assert all(map(torch.equal, _step(*third, x), _step(*first, x)))
