"""What real ranks check of placements. The scenarios in ranks.py call these, on their own groups."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moelab
from moelab.layout import split
from moelab.parallel import shard
from moelab.parallel.processes import Processes
from tests.parallel.layers import H, assert_same, draw_row, make_inputs, make_layer

PARTS = ("gate_up", "down", "gate_up_bias", "down_bias")


def assert_holds(sharded, layer, row):
    own = torch.as_tensor(row).tensor_split(dist.get_world_size())[dist.get_rank()]
    assert sharded.placement.tolist() == torch.as_tensor(row).tolist()
    assert all(torch.equal(getattr(sharded, name), getattr(layer, name)[own]) for name in PARTS)


def walk(rank, size, mode, comm):
    """From no placement, with uneven ranks, through rows that keep, gain and lose slots."""
    layer = make_layer(bias=True, dtype=torch.bfloat16 if comm == "allgather" else torch.float32)
    whole = copy.deepcopy(layer)
    sharded = shard(whole, mode=mode, comm=comm, max_tokens=4)
    for name in PARTS:  # as good as freed
        getattr(whole, name).data.fill_(torch.nan)
    rows = [draw_row(slots) for slots in (8, 8, 12, 12, 8)]
    rows += [rows[-1], rows[-1].view(size, -1).flip(1).flatten()]  # nothing travels for these two
    held, slots = set(split(7, size)[rank]), None
    for step, row in enumerate(rows):
        addresses = [getattr(sharded, name).data_ptr() for name in PARTS]
        spy = mock.patch.object(Processes, "all_to_all", autospec=True, side_effect=Processes.all_to_all)
        with spy as calls, torch.inference_mode(step % 2 == 0):
            sharded.place(row.tolist() if step % 2 else row)
        assert_holds(sharded, layer, row)
        own = set(row.view(size, -1)[rank].tolist())
        arrived = sum(sum(call.args[3][0]) for call in calls.call_args_list)
        assert arrived == len(PARTS) * len(own - held) and (step < 5 or not calls.called)
        assert len(row) != slots or addresses == [getattr(sharded, name).data_ptr() for name in PARTS]
        assert sharded.down.requires_grad and not sharded.down.is_inference()
        held, slots = own, len(row)
        inputs = make_inputs(layer, mode, [5, 0, 1, 4][:size])
        assert_same(sharded(inputs[rank]), layer(inputs[rank]))


def module(rank):
    layer, x = make_layer(router="gpt_oss"), torch.randn(2, 5, H)[rank]
    first, second = [6, 6, 0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0, 6, 0]
    with torch.inference_mode():
        sharded = shard(layer, placement=moelab.Placement([first], ranks=2, num_experts=7))
    assert_holds(sharded, layer, first)
    sharded.place(second)
    assert_holds(sharded, layer, second)

    sharded = shard(layer, placement=first)
    assert "8 slots" in repr(sharded) and shard(layer).placement is None
    with moelab.record(sharded) as recording:
        y = sharded(x)
    assert_same(y, layer(x))
    assert torch.equal(recording.trace.ids[:, 0].long(), layer.router(x).ids.long())
    assert torch.equal(torch.compile(sharded, backend="aot_eager")(x), y)
    twin = copy.deepcopy(sharded)
    twin.place(second)
    assert torch.equal(sharded(x), y)
    with pytest.raises(ValueError, match="must agree"):
        (twin if rank else sharded)(x)

    torch.save(torch.nn.Sequential(sharded).state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert state["0._extra_state"].tolist() == [2, 7, 2, *map(int, first)]  # the stored format
    assert list(state["0.down"]) == [f"rank {rank} of 2 in EP, placement #151f1f14"]
    fresh = make_layer(router="gpt_oss")
    for placement in (None, second):
        other = torch.nn.Sequential(shard(fresh, placement=placement))
        before = copy.deepcopy(other.state_dict())
        with pytest.raises(ValueError, match=r"has placement \[6, 6.*place\(state_dict\['0._extra_state'\]"):
            other.load_state_dict(state)
        torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)
        other[0].place(state["0._extra_state"][3:])
        other.load_state_dict(state)
        assert torch.equal(other(x), y)
    for unplaced in (shard(layer).state_dict(), {"down": torch.zeros_like(sharded.down)}):
        with pytest.raises(ValueError, match="state_dict has no placement"):
            sharded.load_state_dict(unplaced, strict=False)
    sharded.load_state_dict({"router.weight": layer.router.weight}, strict=False)  # which no placement moves
    assert_holds(sharded, layer, first)

    empty = shard(make_layer(router="gpt_oss", device="meta"), placement=first)
    with pytest.raises(ValueError, match="meta device"):
        empty.place(second)
    empty.to_empty(device="cpu").load_state_dict(sharded.state_dict())
    assert torch.equal(empty(x), y)


def mistakes(rank, size, refused):
    torch.manual_seed(0)  # one rank has built a layer more than the others
    layer, x, odd, row = make_layer(bias=True), torch.randn(3, H), rank == 1, draw_row(8).tolist()
    refused("rank 1 has no placement", shard, layer, placement=None if odd else row)
    refused("lacks 1" if odd else "rank 1 failed.*lacks 1", shard, layer, placement=[0] * 8 if odd else row)
    refused("needs mode DEP or TEP", shard(layer, mode="TTP").place, row)
    sharded, second = (shard(each, placement=row) for each in (layer, make_layer(bias=True)))
    other = row[::-1]
    refused("must agree", sharded.place, row[1:] + row[:1] if odd else other)
    refused("must agree", (second if odd else sharded).place, other)
    refused("must agree", *((sharded, x) if odd else (sharded.place, other)))
    refused("placement must be" if odd else "rank 1 failed", sharded.place, None if odd else other)
    refused("from 0 to 6, got 7", sharded.place, range(8))
    long = torch.arange(4096) % 7  # too long for a roll call, and different only at the end
    refused("must agree", sharded.place, torch.cat([long[:-1], torch.tensor([int(odd)])]))
    assert_holds(sharded, layer, row)
    assert_same(sharded(x), layer(x))
