import functools

import pytest
import torch

from moelab import Placement, RoutingTrace, plan_placement


def test_a_score_by_hand():
    placement = Placement([[0, 1, 0, 2], [0, 0, 1, 2]], ranks=2, num_experts=3, layers=[4, 6])
    trace = RoutingTrace.from_counts([[[4, 4, 0]], [[0, 0, 0]], [[2, 1, 1]]], layers=[4])
    assert placement.rank_loads(trace).tolist() == [[[6, 2]], [[0, 0]], [[2, 2]]]
    assert placement.score(trace) == (1.5 + 1) / 2  # each step by itself, and the idle one not at all
    assert placement.score(RoutingTrace.from_counts([[[6, 1, 1]]], layers=[6])) == 1.5
    assert placement.replicas().tolist() == [[2, 1, 1]] * 2
    assert repr(placement) == "Placement(2 layers, 3 experts in 4 slots on 2 ranks)"


def test_step_tokens_cuts_any_trace_of_tokens():
    placement, ids = Placement([[0, 1]], ranks=2, num_experts=2), [[[0]], [[0]], [[1]], [[1]]]
    assert [placement.score(RoutingTrace.from_ids(ids, 2), step_tokens=size) for size in (2, 4)] == [2, 1]
    stepped = RoutingTrace.from_ids(ids, 2, step_ids=[0, 9, 0, 9])
    assert (placement.score(stepped), placement.score(stepped, step_tokens=2)) == (1, 2)
    counts = RoutingTrace.from_counts([[[1, 1]]])
    for call in (placement.score, placement.rank_loads, functools.partial(plan_placement, ranks=2)):
        with pytest.raises(ValueError, match="step_tokens must be None"):
            call(counts, step_tokens=2)


def test_more_steps_than_can_be_counted_at_once(monkeypatch):
    ids = torch.randint(8, (300, 6, 2), generator=torch.Generator().manual_seed(0))
    trace = RoutingTrace.from_ids(ids, 8, step_ids=torch.arange(300))
    placement = plan_placement(trace, ranks=2, slots=10, method="totals")
    shares = (trace.counts_by_step() / placement.replicas()).gather(2, placement.table.expand(300, -1, -1))
    expected = shares.view(300, 6, 2, 5).sum(dim=3).double()
    monkeypatch.setattr("moelab.traces.trace.MAX_STEP_COUNTS", 300 * 9)  # one layer's
    monkeypatch.setattr("moelab.traces.stats.counting.CHUNK", 1000)
    assert torch.equal(placement.rank_loads(trace), expected)
    assert placement.score(trace) == pytest.approx(expected.amax(dim=2).mean().item())
    assert plan_placement(trace, ranks=2, slots=10, method="totals") == placement
    assert plan_placement(trace, ranks=2).score(trace) < 1.6


def test_the_default_is_tensorrt_llm_s():
    trace = RoutingTrace.from_counts(torch.ones(1, 1, 6, dtype=torch.int64))
    assert Placement.contiguous(trace, ranks=2).table.tolist() == [[0, 1, 2, 3, 4, 5]]
    assert Placement.contiguous(trace, ranks=2, slots=8).table.tolist() == [[0, 1, 2, 3, 3, 4, 5, 0]]
    assert Placement.contiguous(trace, ranks=4).table.tolist() == [[0, 1, 1, 2, 3, 4, 4, 5]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[0, 1, 2, 3]], "from 0 to 2, got 3"),
        ([[0, 1, 2, -1]], "got -1"),
        ([[0, 1, 2, 2], [0, 0, 2, 2]], "layer 1 lacks 1"),
        ([[0, 1, 2]], "multiple of the 2 ranks"),
        ([0, 1, 2, 0], r"shape \[L, slots\]"),
        ([[0.0, 1, 2, 0]], "dtype"),
    ],
)
def test_a_bad_table_is_refused(table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Placement(table, ranks=2, num_experts=3)


def test_another_model_s_trace_is_refused():
    placement = Placement([[0, 1]], ranks=2, num_experts=2)
    with pytest.raises(ValueError, match="placement's 2 experts"):
        placement.score(RoutingTrace.from_counts([[[1, 1, 1]]]))
    with pytest.raises(ValueError, match="other must have"):
        placement.moves_from(Placement([[0, 1]], ranks=1, num_experts=2))
