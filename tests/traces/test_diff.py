import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch

import moelab
from moelab import RoutingTrace


def test_a_case_worked_by_hand():
    logits = torch.tensor([3.0, 2.0, 1.75, 0.0]).repeat(3, 2, 1)
    logits[2, 1, 2] = 1.0
    a = RoutingTrace.from_ids([[[0, 1]] * 2] * 3, 4, layers=[3, 5], logits=logits)
    b = RoutingTrace.from_ids([[[1, 0], [0, 1]], [[0, 2], [2, 0]], [[0, 1], [0, 3]]], 4, layers=[3, 5])
    result = moelab.diff(a, b)
    assert result.first_layer.tolist() == [-1, 3, 5] and result.margins_b is None
    assert result.to_dict() == dict(
        layer=[3, 5],
        share=[1 / 3, 2 / 3],
        overlap=[5 / 6, 4 / 6],
        first_flips=[1, 1],
        median_margin_a=[0.25, 0.625],
    )
    assert {name: column.tolist() for name, column in result.flips().to_dict().items()} == dict(
        token=[1, 1, 2], layer=[3, 5, 5], first=[True, False, True], margin_a=[0.25, 0.25, 1.0]
    )
    assert moelab.diff(b, a).margins_b.tolist() == [0.25, 0.25, 1.0]
    assert "2 of 3 tokens" in repr(result) and "50.00%" in repr(result)
    same = moelab.diff(a, a)
    assert math.isnan(same.to_dict()["median_margin_a"][0]) and repr(same.flips()).startswith("Flips: 0")


@pytest.mark.filterwarnings("ignore:only trace_a has", "ignore:.*only -1 or only zeros")
@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_against_python_sets_with_repeats_gaps_chunks_and_shuffled_layers(monkeypatch, top_k):
    monkeypatch.setattr("moelab.traces.sets.CHUNK", 70)
    ids = torch.randint(-1, 3, (2, 101, 4, top_k), generator=torch.Generator().manual_seed(top_k))
    a = RoutingTrace.from_ids(ids[0], 3, layers=[9, 2, 4, 1])
    b = RoutingTrace.from_ids(ids[1], 3, layers=[4, 7, 9, 2])
    expected = [
        [set(x[i]) - {-1} != set(y[j]) - {-1} for i, j in ((1, 3), (2, 0), (0, 2))]
        for x, y in zip(*ids.tolist(), strict=True)
    ]
    result = moelab.diff(a, b)
    assert result.layers == (2, 4, 9) and result.differs.tolist() == expected
    assert result.first_layer.tolist() == [(2, 4, 9)[row.index(True)] if any(row) else -1 for row in expected]
    for overlap, (i, j) in zip(result.overlap, ((1, 3), (2, 0), (0, 2)), strict=True):
        pairs = [(set(x[i]) - {-1}, set(y[j]) - {-1}) for x, y in zip(*ids.tolist(), strict=True)]
        assert overlap == pytest.approx(fmean(len(x & y) / max(len(x), len(y)) for x, y in pairs if x | y))


def trace(tokens=3, top_k=1, experts=4, **extras):
    return RoutingTrace.from_ids(torch.zeros(tokens, 1, top_k, dtype=torch.int64), experts, **extras)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (trace(), trace(tokens=4), "number of tokens, got 3 and 4.* last token"),
        (trace(), trace(tokens=5), "number of tokens, got 3 and 5$"),
        (trace(), trace(experts=5), "number of experts"),
        (trace(), trace(top_k=2), "top-k"),
        (trace(), trace(layers=[1]), "layer in common"),
        (trace(), RoutingTrace.from_counts([[[1, 1, 1, 0]]]), "trace_b .*counts only"),
        (trace(tokens=0), trace(tokens=0), "at least one token"),
        (trace(token_ids=[1, 2, 3]), trace(token_ids=[-1, 2, 4]), "token 2 has id 3 in one and 4"),
        (replace(trace(), tokens=tuple("abc")), replace(trace(), tokens=tuple("axc")), "token 1 is 'b'"),
        (trace(text_ids=[0, 0, 1]), trace(text_ids=[0, 1, 1]), "starts a text at token 1"),
    ],
)
def test_traces_that_cannot_be_compared(a, b, message):
    with pytest.raises(ValueError, match=message):
        moelab.diff(a, b)


@pytest.mark.filterwarnings("error")
def test_layers_numbered_in_two_ways_are_refused_and_a_subset_is_not():
    ids = torch.arange(4).view(1, 4, 1)
    model = RoutingTrace.from_ids(ids, 4, layers=[1, 2, 3, 4])
    with pytest.raises(ValueError, match=r"only trace_a has layers \[4\], and only trace_b has \[0\]"):
        moelab.diff(model, RoutingTrace.from_ids(ids, 4))
    assert not moelab.diff(model, RoutingTrace.from_ids(ids[:, :2], 4, layers=[1, 2])).differs.any()


@pytest.mark.filterwarnings("error")
def test_flips_that_are_gaps_in_a_dump_warn():
    whole = RoutingTrace.from_ids([[[0, 1]]] * 4, 4)
    dump = RoutingTrace.from_ids([[[-1, -1]], [[0, 0]], [[0, -1]], [[1, 0]]], 4)
    with pytest.warns(UserWarning, match="at 2 of the 3 flips"):
        moelab.diff(whole, dump)
    assert moelab.diff(trace(1), RoutingTrace.from_ids([[[1]]], 4)).differs.all()  # at top-1, 0 is a choice


def test_a_path_is_not_a_trace():
    with pytest.raises(TypeError, match=r"trace_a .* load_trace"):
        moelab.diff("a.npy", trace())


def test_first_flips_name_the_experts_swapped_in_layers_matched_by_number():
    a = RoutingTrace.from_ids([[[0, 1], [0, 1], [0, 1]]] * 2, 4, layers=[2, 4, 6], tokens=["\ud800", "x\n"])
    b = RoutingTrace.from_ids([[[1, 0], [3, 1]], [[0, -1], [2, 3]]], 4, layers=[4, 6])
    table = moelab.diff(a, b).first_flips()
    assert table.to_dict() == dict(
        layer=[4, 6], token=[1, 0], text=["'x↵'", r"'\ud800'"], only_a=[[1], [0]], only_b=[[], [3]]
    )
    assert repr(table).startswith("The first layer that differs is 4, in 1 of 2 tokens")
    assert repr(moelab.diff(a, a).first_flips()).startswith("No layer differs")


def test_a_rare_flip_is_not_printed_as_none():
    ids = torch.zeros(30_000, 1, 1).long()
    a = RoutingTrace.from_ids(ids, 2)
    ids[0] = 1
    assert "under 0.01% of all" in repr(moelab.diff(a, RoutingTrace.from_ids(ids, 2)))
