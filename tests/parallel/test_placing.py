"""Placements on virtual ranks: outputs against the single-rank layer, and the rows that each slot gets."""

import random

import pytest
import torch

import moelab
from moelab import Routing
from moelab.experts.backends import Reference
from moelab.parallel import count_traffic, simulate
from moelab.parallel.placing import transfers
from tests.parallel.layers import PLACEABLE, VARIANTS, H, assert_same, draw_row, make_inputs, make_layer

pytestmark = pytest.mark.usefixtures("poisoned_scratch", "inference")
every_combination = pytest.mark.parametrize(("mode", "comm"), PLACEABLE)


def compare(layer, mode, comm, counts, placement, **options):
    inputs = make_inputs(layer, mode, counts)
    result = simulate(layer, inputs, mode=mode, comm=comm, placement=placement, **options)
    for y, x in zip(result.outputs, inputs, strict=True):
        assert_same(y, layer(x))


class Counting(Reference):
    def __init__(self):
        super().__init__()
        self.calls = []

    def run_moe(self, x, scales, routing, weights, *, out=None):
        slots = torch.arange(len(weights.down), device=x.device)
        self.calls.append((routing.ids.reshape(-1, 1) == slots).sum(dim=0).cpu())
        return super().run_moe(x, scales, routing, weights)


def received(ids, row, mode, comm, device, **options):
    """[chunks,slots]: the pairs that reach each slot, from each rank's [T,K] `ids`."""
    layer = make_layer(backend := Counting(), experts=max(row) + 1, top_k=1, device=device)
    inputs = [torch.ones(len(own), H, device=device) for own in ids]
    routings = [Routing(own.to(device), torch.ones(own.shape, device=device)) for own in ids]
    result = simulate(layer, inputs, mode=mode, comm=comm, placement=row, routings=routings, **options)
    loads = torch.cat(backend.calls).view(-1, len(row))
    for y, x, routing in zip(result.outputs, inputs, routings, strict=True):
        assert_same(y, layer(x, routing))
    return loads


@every_combination
@pytest.mark.parametrize("backend", ["triton", "dense", "fp8"])
def test_every_backend_equals_one_rank(mode, comm, backend, device):
    layer = make_layer(backend, experts=2, top_k=2, bias=True, device=device)
    compare(layer, mode, comm, [2, 1], [1, 0, 1, 1])


@every_combination
def test_every_kind_of_layer_equals_one_rank(mode, comm, device):
    torch.manual_seed(0)
    for options in VARIANTS:
        layer = make_layer(device=device, **options)
        for counts, slots in [([9, 0, 1], 12), ([0, 0], 8), ([3], 7)]:
            compare(layer, mode, comm, counts, draw_row(slots), max_tokens=8)
    compare(make_layer(experts=2, top_k=1, device=device), mode, comm, [2] * 4, [1, 0, 0, 1])  # R > E


@pytest.mark.gpu
@every_combination
def test_the_kernels_on_many_pairs_in_bf16(mode, comm, device):
    layer = make_layer("triton", experts=32, top_k=8, device=device, dtype=torch.bfloat16)
    compare(layer, mode, comm, [3000, 0, 17, 600], draw_row(40, 32))


@every_combination
def test_replicas_share_equally(mode, comm, device):
    """With repeated ids and "no expert". Each rank's own pairs are spread to within one."""
    torch.manual_seed(0)
    for ranks in (1, 2, 3):
        row = draw_row(12, 4)
        ids = [torch.randint(-2, 6, (150, 3)) for _ in range(ranks if mode == "DEP" else 1)]
        loads = received(ids * (ranks // len(ids)), row.tolist(), mode, comm, device, max_tokens=64).sum(0)
        for expert in range(4):
            own, pairs = loads[row == expert], (torch.cat(ids) == expert).sum()
            assert own.sum() == pairs and own.max() - own.min() <= len(ids)


@pytest.mark.parametrize("comm", ["one_sided", "two_sided", "allgather"])
def test_one_token_a_rank_is_shared_too(comm, device):
    loads = received([torch.tensor([[0, 1]])] * 4, [0, 1, 0, 2, 0, 1, 0, 3], "DEP", comm, device)
    assert loads.tolist() == [[1, 2, 1, 0, 1, 2, 1, 0]]


@every_combination
def test_the_rotation_carries_on_across_chunks(mode, comm, device):
    ids = torch.zeros(6, 1, dtype=torch.int64)
    ids = [ids, ids[:0] if mode == "DEP" else ids]
    loads = received(ids, [0, 0, 0, 1], mode, comm, device, max_tokens=1)
    assert torch.equal(loads, torch.eye(4, dtype=torch.int64)[[0, 1, 2] * 2])


def test_odd_pairs_do_not_all_go_to_the_first_rank(device):
    loads = received([torch.tensor([[0, 1, 2, 3]])] * 2, [0, 1, 2, 3] * 2, "TEP", "auto", device)
    assert loads.view(2, 4).sum(dim=1).tolist() == [2, 2]


def test_a_plan_runs_with_the_loads_that_it_was_scored_on():
    ids = moelab.example_trace().ids[:128, :1]
    trace = moelab.RoutingTrace.from_ids(ids, 32)
    plan = moelab.plan_placement(trace, ranks=4, slots=40, method="totals", step_tokens=128)
    loads = received([ids[:, 0]] * 4, plan.table[0].tolist(), "TEP", "auto", "cpu").view(4, 10).sum(dim=1)
    replicated = (plan.replicas()[0, plan.table[0]] > 1).view(4, 10).sum(dim=1)
    assert ((loads - plan.rank_loads(trace, step_tokens=128)[0, 0]).abs() <= replicated).all()
    compare(make_layer(experts=32), "DEP", "auto", [3] * 4, plan)


def test_count_traffic_counts_what_reaches_the_slots():
    torch.manual_seed(0)
    ids, row, counts = torch.randint(-1, 3, (20, 2)), [2, 2, 0, 1, 2, 0, 1, 2], [9, 1, 0, 10]
    trace = moelab.RoutingTrace.from_ids(ids[:, None], 3)
    traffic = count_traffic(trace, ranks=4, hidden=H, placement=row, tokens_per_rank=counts)
    for source, own in enumerate(ids.split(counts)):
        alone = [own if rank == source else own[:0] for rank in range(4)]
        loads = received(alone, row, "DEP", "auto", "cpu")
        assert torch.equal(traffic.pairs[source], loads.view(4, 2).sum(dim=1))


def test_only_what_a_rank_lacks_travels_and_holders_share_the_sending():
    draw = random.Random(0)
    for _ in range(50):
        before, after = (draw_row(4 * draw.randint(2, 5)).view(4, -1).tolist() for _ in range(2))
        moves = transfers(before, after)
        for rank in range(4):
            assert sorted(e for own in moves for e in own[rank]) == sorted({*after[rank]} - {*before[rank]})
            assert {e for experts in moves[rank] for e in experts} <= {*before[rank]}
    moves = transfers([[0], [0], [1], [1]], [[1], [1], [0], [0]])
    assert [sum(map(len, own)) for own in moves] == [1, 1, 1, 1]


ROW = [0, 1, 2, 3, 4, 5, 6, 0]


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (moelab.Placement([ROW] * 2, ranks=2, num_experts=7), r"2 layers.*pass placement.table\[i\]"),
        (moelab.Placement([ROW], ranks=4, num_experts=7), r"for 2 ranks.*on 4 ranks.*ranks=2"),
        (moelab.Placement([[0, 1]], ranks=2, num_experts=2), "and 7 experts"),
        (torch.tensor([ROW] * 2), r"table\[i\], got shape \[2, 8\]"),
        (ROW[:7], "multiple of the 2 ranks"),
        ([0] * 8, "lacks 1"),
        ([*ROW[:7], -1], "from 0 to 6, got -1"),
        ([*ROW[:7], 0.5], "dtype"),
        (ROW * 513, "4096"),
        ([], "placement"),
        ("01234560", "got str"),
    ],
)
def test_a_bad_placement_is_refused(placement, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        simulate(make_layer(), [torch.ones(1, H)] * 2, placement=placement)
    assert str(caught.value).startswith("placement must")


@pytest.mark.parametrize("mode", ["DTP", "TTP"])
def test_slices_of_the_width_have_no_placement(mode):
    with pytest.raises(ValueError, match="every rank has a slice of every expert"):
        simulate(make_layer(), [torch.ones(1, H)] * 2, mode=mode, placement=ROW)


def test_a_batch_invariant_layer_takes_a_new_order_but_no_replicas():
    layer, x = make_layer(experts=4, batch_invariant=True), torch.randn(9, H)
    whole, part = (simulate(layer, [own, x], placement=[3, 0, 2, 1]).outputs[0] for own in (x, x[4:5]))
    assert torch.equal(whole[4:5], part)
    with pytest.raises(ValueError, match="4 slots for a batch_invariant layer, got 6"):
        simulate(layer, [x, x], placement=[3, 0, 2, 1, 0, 1])
