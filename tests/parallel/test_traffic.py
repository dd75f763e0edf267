"""The counts are checked against what `simulate` really moves."""

import itertools
import random

import pytest
import torch

import moelab
from moelab.parallel import count_traffic, simulate
from moelab.parallel.traffic import format_bytes
from moelab.parallel.virtual import Virtual

HIDDEN = 6


def problem(seed):
    """Uneven experts and tokens, empty ranks, repeated ids and both spellings of "no expert"."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    ranks, top_k = draw.randint(1, 5), draw.randint(1, 4)
    experts = draw.randint(max(ranks, top_k), 11)
    counts = [draw.choice([0, 1, 4, 9]) for _ in range(ranks)]
    counts[draw.randrange(ranks)] += 1
    dtype = draw.choice([torch.bfloat16, torch.float32, torch.float64])
    layer = moelab.MoE(HIDDEN, 8, experts, top_k, backend="reference").to(dtype)
    return layer, torch.randint(-1, experts + 1, (sum(counts), top_k)), counts


def run_and_count(layer, ids, counts, mode, comm):
    dtype, shared = layer.down.dtype, mode[0] == "T"
    parts = [ids] * len(counts) if shared else ids.split(counts)
    inputs = [torch.ones(len(part), HIDDEN, dtype=dtype) for part in parts]
    routings = [moelab.Routing(part, torch.ones(part.shape)) for part in parts]
    run = simulate(layer, inputs, mode=mode, comm=comm, routings=routings)
    trace = moelab.RoutingTrace.from_ids(ids[:, None], layer.num_experts, no_expert=layer.num_experts)
    options = {"mode": mode, "comm": comm, "dtype": dtype, "tokens_per_rank": None if shared else counts}
    traffic = count_traffic(trace, ranks=len(counts), hidden=HIDDEN, **options)
    assert traffic.comm == run.comm
    return run, traffic


@pytest.fixture
def calls(monkeypatch):
    """Each collective's [from, to] bytes, and the bytes that each rank put in and got out."""
    seen = []

    def spy(name, real):
        def collective(self, rows, *sizes):
            results = real(self, rows, *sizes)
            if name == "all_to_all":
                matrix = torch.tensor(sizes[0]) * rows[0].shape[1] * rows[0].itemsize
            else:
                share = self.size if name == "reduce_scatter" else 1
                matrix = torch.tensor([[own.nbytes // share] * self.size for own in rows])
            held = torch.tensor([a.nbytes + b.nbytes for a, b in zip(rows, results, strict=True)])
            seen.append((matrix, held))
            return results

        return collective

    for name in ("all_to_all", "all_gather", "reduce_scatter", "all_reduce"):
        monkeypatch.setattr(Virtual, name, spy(name, getattr(Virtual, name)))
    return seen


@pytest.mark.parametrize("seed", range(12))
def test_one_sided_counts_are_the_workspace_s(seed):
    layer, ids, counts = problem(seed)
    run, traffic = run_and_count(layer, ids, counts, "DEP", "auto")
    exchange = run.all_to_all
    sent = torch.stack([exchange.view(rank, "send_counters") for rank in range(len(counts))]).long()
    row = sum(exchange.view(0, name)[0, 0].nbytes for name in ("activations", "expert_ids", "weights"))
    assert torch.equal(traffic.rows, sent) and torch.equal(traffic.dispatch, sent * row)
    assert torch.equal(traffic.combine, sent.T * exchange.view(0, "combine")[0, 0].nbytes)
    assert traffic.buffer_bytes == exchange.workspaces[0].nbytes
    for (source, own), target in itertools.product(enumerate(ids.split(counts)), range(len(counts))):
        assert traffic.pairs[source, target] == sum(
            e in exchange.experts[target] for e in own.flatten().tolist()
        )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("mode", "comm"), [("DEP", "two_sided"), ("DEP", "allgather"), ("DTP", "auto")])
def test_counts_are_what_the_collectives_are_handed(mode, comm, seed, calls):
    _, traffic = run_and_count(*problem(seed), mode, comm)
    matrices, held = zip(*calls, strict=True)
    assert torch.equal(traffic.dispatch, sum(matrices[:-1])) and torch.equal(traffic.combine, matrices[-1])
    assert traffic.nbytes == sum(matrices).sum() - sum(matrices).trace()
    assert traffic.buffer_bytes == sum(held).max()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mode", ["TEP", "TTP"])
def test_an_allreduce_moves_its_tensor_twice_past_each_other_rank(mode, seed, calls):
    _, traffic = run_and_count(*problem(seed), mode, "auto")
    ((matrix, held),) = calls
    assert traffic.nbytes == 2 * (traffic.ranks - 1) * matrix[0, 0] and not traffic.dispatch.any()
    assert traffic.buffer_bytes == held.max() and traffic.pairs is None


def test_more_ranks_than_experts_serve_only_the_modes_that_cut_experts(calls):
    layer, ids = moelab.MoE(HIDDEN, 8, 2, 1, backend="reference"), torch.tensor([[0], [1], [1]])
    _, traffic = run_and_count(layer, ids, [1, 1, 1, 0], "DTP", "auto")
    assert torch.equal(traffic.dispatch + traffic.combine, sum(matrix for matrix, _ in calls))
    for mode in ("DEP", "TEP"):
        with pytest.raises(ValueError, match=r"at most the trace's 2 experts.*got 4"):
            count_traffic(moelab.RoutingTrace.from_ids(ids[:, None], 2), ranks=4, hidden=HIDDEN, mode=mode)


def test_auto_leaves_one_sided_where_simulate_does():
    layer = moelab.MoE(HIDDEN, 8, 24, 23, backend="reference")
    assert run_and_count(layer, torch.arange(23)[None], [1, 0], "DEP", "auto")[1].comm == "two_sided"


TRACE = moelab.RoutingTrace.from_ids(
    [[[0, 0], [0, 1]], [[0, 0], [1, 2]], [[0, 0], [0, -1]]], 3, layers=[4, 9]
)


def test_a_case_by_hand():
    traffic = count_traffic(TRACE, ranks=2, hidden=64, layer=9, token_bytes=36, fp8_combine=True)
    assert traffic.tokens_per_rank == (2, 1)
    assert traffic.rows.tolist() == [[2, 1], [1, 0]] and traffic.pairs.tolist() == [[3, 1], [1, 0]]
    assert traffic.nbytes == 2 * (36 + 16 + 64)
    assert repr(traffic).startswith("Traffic(DEP one_sided, R=2: 232 B between ranks")
    assert count_traffic(TRACE, ranks=2, hidden=64).rows.tolist() == [[2, 0], [1, 0]]
    assert [format_bytes(n) for n in (0, 999, 999_600, 2 * 10**12)] == ["0 B", "999 B", "1 MB", "2000 GB"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"trace": TRACE.ids}, TypeError, "trace must be"),
        ({"trace": moelab.RoutingTrace.from_counts([[[1, 2]]])}, ValueError, "must hold the ids"),
        ({"ranks": 65, "mode": "DTP"}, ValueError, "ranks must be between 1 and 64"),
        ({"hidden": 0}, ValueError, "hidden"),
        ({"layer": 0}, ValueError, r"layers \(4, 9\), got 0"),
        ({"mode": "TEP", "comm": "one_sided"}, ValueError, "cannot serve"),
        ({"dtype": "bf16"}, TypeError, "dtype"),
        ({"tokens_per_rank": [1, 1]}, ValueError, "add up to the trace's 3 tokens, got 2"),
        ({"tokens_per_rank": [3]}, ValueError, "list of 2"),
        ({"tokens_per_rank": [2, 1], "mode": "TTP"}, ValueError, "must be None"),
        ({"token_bytes": 17}, ValueError, "token_bytes must be between 1 and 16"),
        ({"fp8_combine": True, "comm": "allgather"}, ValueError, "needs comm 'one_sided'"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        count_traffic(**{"trace": TRACE, "ranks": 2, "hidden": 8, **options})
