import math

import numpy as np
import pytest
import torch

import moelab
from moelab import RoutingTrace

IDS = [[[0, 1], [2, 3]], [[0, -1], [-1, 3]], [[1, 1], [2, 0]]]


def test_counts_by_hand():
    trace = RoutingTrace.from_ids(IDS, 4, layers=[1, 3])
    assert trace.counts().tolist() == [[2, 3, 0, 0], [1, 0, 2, 2]]
    assert trace.counts().dtype == torch.int64
    assert trace.layers == (1, 3)
    assert trace.ids[1].tolist() == [[0, -1], [-1, 3]]
    assert repr(trace) == "RoutingTrace(3 tokens in 1 text, 2 layers, top-2 of 4 experts)"


@pytest.mark.parametrize(
    ("tokens", "experts", "dtype"),
    [
        (0, 4, torch.int64),
        (1, 1, torch.int8),
        (50, 256, torch.uint8),
        (9, 300, torch.uint16),
        (50_000, 129, torch.int32),
    ],
)
def test_counts_match_numpy_in_any_dtype_and_across_chunks(tokens, experts, dtype, device):
    ids = torch.randint(experts, (tokens, 5, 8))
    trace = RoutingTrace.from_ids(ids.to(dtype).to(device), experts)
    expected = [np.bincount(ids[:, layer].flatten(), minlength=experts).tolist() for layer in range(5)]
    assert trace.counts().tolist() == expected
    assert trace.ids.nbytes == 2 * ids.numel()


def test_takes_awkward_arrays_and_copies_them():
    array = np.array(IDS, dtype=">i4")[::-1]
    array.flags.writeable = False
    assert RoutingTrace.from_ids(array, 4).ids[0].tolist() == IDS[2]
    ids, weights = torch.tensor(IDS, dtype=torch.int16), torch.ones(3, 2, 2, requires_grad=True)
    trace = RoutingTrace.from_ids(ids, 4, weights=weights, layers=range(2, 4))
    assert ids.tolist() == IDS
    ids.zero_(), weights.detach().zero_()
    assert trace.ids[0, 1].tolist() == [2, 3] and trace.weights.all() and not trace.weights.requires_grad


def test_counts_only():
    steps = torch.randint(100, (5, 2, 4), dtype=torch.uint8)
    trace = RoutingTrace.from_counts(steps)
    assert torch.equal(trace.counts(), steps.long().sum(0))
    assert repr(trace) == "RoutingTrace(counts only: 5 steps, 2 layers, 4 experts)"
    for needs_tokens in (trace.margins, lambda: trace.text(0)):
        with pytest.raises(ValueError, match="counts only"):
            needs_tokens()
    with pytest.raises(ValueError, match="counts must be at least 0, got -1"):
        RoutingTrace.from_counts([[[1, -1]]])


def test_margins_follow_the_route_taken():
    logits = torch.tensor([4.0, 3.0, 1.0, 0.5]).expand(4, 1, 4)
    ids = [[[0, 1]], [[0, 3]], [[0, -1]], [[-1, -1]]]
    margins = RoutingTrace.from_ids(ids, 4, logits=logits).margins()[:, 0]
    assert margins[:3].tolist() == [2.0, -2.5, 1.0]
    assert math.isnan(margins[3])
    assert RoutingTrace.from_ids([[[0, 1]]], 2, logits=[[[1.0, 2.0]]]).margins().isnan().all()


def test_texts_by_index_and_by_label():
    trace = RoutingTrace.from_ids(IDS, 4, tokens=["a", "b", "c"], text_ids=[2, 1, 0], labels=["x", "y", "x"])
    assert trace.text(1).tokens == ("b",)
    both = trace.text("x")
    assert (both.tokens, both.labels, both.text_ids.tolist()) == (("a", "c"), ("x", "x"), [1, 0])
    assert torch.equal(both.counts() + trace.text("y").counts(), trace.counts())
    assert trace.with_labels(["p", "q", "r"]).text("r").tokens == ("a",)
    with pytest.raises(ValueError, match="one of the labels"):
        trace.text("z")
    with pytest.raises(ValueError, match="each of 3 texts, got 1"):
        trace.with_labels(["p"])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"num_experts": 3}, ValueError, "got 3; is num_experts=3 right.*no_expert=3"),
        ({"no_expert": 3}, ValueError, "no_expert must not be one of the ids 0 to 3"),
        ({"no_expert": True}, TypeError, "no_expert must be an integer"),
        ({"num_experts": 10**9}, ValueError, "num_experts must be between 1 and 32767"),
        ({"ids": [[[-2]]]}, ValueError, "got -2"),
        ({"ids": [[[65536]]]}, ValueError, "got 65536"),  # 0 in int16
        ({"ids": [[0, 1]]}, ValueError, r"ids must have shape \[T, L, K\]"),
        ({"ids": [[[0.5]]]}, TypeError, "ids must have dtype"),
        ({"ids": [[[0], [0, 1]]]}, TypeError, "ids must be a rectangular"),
        ({"ids": torch.zeros(1, 2000, 1).long(), "layers": range(2000)}, ValueError, "between 1 and 1024"),
        ({"layers": [1, 1]}, ValueError, "layers must be distinct"),
        ({"layers": [1]}, ValueError, "layers must have shape"),
        ({"logits": torch.zeros(3, 2, 5)}, ValueError, "logits must have shape"),
        ({"tokens": "abc"}, TypeError, "tokens must be a list of strings"),
        ({"tokens": ["a"]}, ValueError, "each of 3 tokens, got 1"),
        ({"text_ids": [0, 0, 10**12]}, ValueError, "text_ids must be"),
        ({"text_ids": [0, 1, 1], "labels": ["a"]}, ValueError, "number of labels"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        RoutingTrace.from_ids(**{"ids": IDS, "num_experts": 4, **change})


@pytest.mark.parametrize("make", [torch.tensor, lambda n: torch.tensor([n]), np.int16, np.array])
def test_integer_scalars_of_any_kind(make):
    trace = RoutingTrace.from_ids(IDS, make(4), layers=[1, 3], text_ids=[0, 1, 1])
    assert type(trace.num_experts) is int and trace.num_experts == 4
    assert trace.text(make(1)).labels == ("text 1",)
    with pytest.raises(ValueError, match="which must be between 0 and 1, got 2"):
        trace.text(make(2))


@pytest.mark.parametrize(
    "which", [torch.tensor(0.0), torch.tensor(False), torch.tensor([0, 0]), torch.ones(0)]
)
def test_other_tensors_are_not_integers(which):
    with pytest.raises(TypeError, match=r"which must be (an|one) integer"):
        RoutingTrace.from_ids(IDS, 4).text(which)


def test_counts_that_numpy_summed_from_unsigned_ones():
    counts = np.full((2, 1, 3), 200, np.uint8).sum(axis=0, keepdims=True)  # uint64
    assert RoutingTrace.from_counts(counts).counts().tolist() == [[400, 400, 400]]


@pytest.mark.parametrize("mark", [4, 999, -100])
def test_another_id_means_no_expert_only_if_named(mark):
    ids = [[[3, mark], [-1, 0]]]
    assert RoutingTrace.from_ids(ids, 4, no_expert=mark).ids.tolist() == [[[3, -1], [-1, 0]]]
    with pytest.raises(ValueError, match=f"no_expert={mark}"):
        RoutingTrace.from_ids(ids, 4)


def test_over_128_layers_may_be_tokens():
    ids = torch.zeros(24, 500, 8).long()
    with pytest.raises(ValueError, match=r"24 tokens in 500 layers.* 500 tokens in 24 layers"):
        RoutingTrace.from_ids(ids, 4)
    assert len(RoutingTrace.from_ids(ids, 4, layers=range(500)).layers) == 500


def test_counts_may_be_floats_if_they_are_whole():
    assert RoutingTrace.from_counts(torch.tensor([[[3.0, 0.0]]])).counts().tolist() == [[3, 0]]
    for count in (2.5, math.nan, math.inf, 1e30):
        with pytest.raises(ValueError, match="counts must be whole numbers"):
            RoutingTrace.from_counts([[[1, count]]])


def test_in_a_recording_id_e_is_no_expert():
    layer, routing = moelab.MoE(8, 8, 4, 2), moelab.Routing(torch.tensor([[3, 4]]), torch.ones(1, 2))
    with moelab.record(layer) as recording:
        layer(torch.ones(1, 8), routing=routing)
    assert recording.trace.ids.tolist() == [[[3, -1]]]


def test_decode_and_score_margins_are_saved_and_follow_their_tokens(tmp_path):
    margins, decode = [[0.5], [0.25], [0.125]], [False, False, True]
    made = RoutingTrace.from_ids([[[0]]] * 3, 2, score_margins=margins, decode=decode, text_ids=[0, 1, 1])
    made.save(tmp_path / "trace")
    part = moelab.load_trace(tmp_path / "trace").text(1)
    assert part.decode.tolist() == decode[1:] and part.margins().tolist() == margins[1:]
    other = RoutingTrace.from_ids([[[0]], [[1]]], 2)
    assert moelab.diff(part, other).margins_a.tolist() == [0.125]


@pytest.mark.parametrize(("tokens", "message"), [(None, "Only a trace of generate"), ([0, 1, 1], "0 and 1")])
def test_a_selection_that_is_probably_a_slip_is_refused(tokens, message):
    with pytest.raises(ValueError, match=message):
        RoutingTrace.from_ids([[[0]], [[1]], [[2]]], 4).select(tokens=tokens)


def test_vocabulary_ids_are_not_taken_for_positions():
    frame = RoutingTrace.from_ids([[[0]], [[1]], [[2]]], 4).to_pandas()
    with pytest.raises(ValueError, match="as vocabulary ids are"):
        RoutingTrace.from_pandas(frame.assign(token=[900, 15, 4000]), 4)
    assert RoutingTrace.from_pandas(frame.assign(token=[15, 900, 4000]), 4).ids.flatten().tolist() == [
        0,
        1,
        2,
    ]
