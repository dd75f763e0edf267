import pytest
import torch

from moelab import Placement, RoutingTrace


def test_a_score_by_hand():
    placement = Placement([[0, 1, 0, 2], [0, 0, 1, 2]], ranks=2, num_experts=3, layers=[4, 6])
    trace = RoutingTrace.from_counts([[[4, 4, 0]], [[0, 0, 0]], [[2, 1, 1]]], layers=[4])
    assert placement.rank_loads(trace).tolist() == [[[6, 2]], [[0, 0]], [[2, 2]]]
    assert placement.score(trace) == (1.5 + 1) / 2  # each step by itself, and the idle one not at all
    assert placement.score(RoutingTrace.from_counts([[[6, 1, 1]]], layers=[6])) == 1.5
    assert placement.replicas().tolist() == [[2, 1, 1]] * 2
    assert repr(placement) == "Placement(2 layers, 3 experts in 4 slots on 2 ranks)"


def test_a_trace_without_steps_is_cut():
    placement, ids = Placement([[0, 1]], ranks=2, num_experts=2), [[[0]], [[0]], [[1]], [[1]]]
    assert [placement.score(RoutingTrace.from_ids(ids, 2), step_tokens=size) for size in (2, 4)] == [2, 1]
    assert placement.score(RoutingTrace.from_ids(ids, 2, step_ids=[0, 9, 0, 9]), step_tokens=2) == 1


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
