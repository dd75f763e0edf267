from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from moelab import RoutingTrace, load_trace
from moelab.traces.format import PER_LAYER, PER_TOKEN
from tests.traces.test_files import assert_same


def full(**changes):
    fields = dict(
        layers=[3, 7, 8],
        weights=torch.rand(5, 3, 2),
        logits=torch.randn(5, 3, 4),
        score_margins=torch.rand(5, 3),
        tokens=list("abcde"),
        token_ids=[5, 6, 7, 8, 9],
        text_ids=[0, 0, 1, 1, 1],
        step_ids=[4, 6, 4, 4, 6],
        decode=[False, True, False, False, True],
    )
    return RoutingTrace.from_ids(torch.rand(5, 3, 4).topk(2).indices, 4, **fields | changes)


MASK = [True, False, False, True, True]


@pytest.mark.parametrize("layers", [None, [7], [7, 8], [8, 3], torch.tensor([3, 8])])
@pytest.mark.parametrize(
    "tokens",
    [slice(1, 4), slice(None, None, -2), slice(9, 9), [], [4, -5, 4], range(2), MASK, pd.Series(MASK)],
)
def test_select_indexes_every_field_as_numpy_does(tokens, layers, tmp_path):
    trace = full()
    part, rows = trace.select(tokens=tokens, layers=layers), np.arange(5)[tokens]
    assert part.layers == (trace.layers if layers is None else tuple(map(int, layers))) and part.top_k == 2
    for name in PER_TOKEN:
        wanted = getattr(trace, name).numpy()[rows]
        wanted = wanted[:, [trace.layers.index(n) for n in part.layers]] if name in PER_LAYER else wanted
        assert np.array_equal(getattr(part, name), wanted)
    assert part.tokens == tuple("abcde"[row] for row in rows) and part.labels == trace.labels
    part.save(tmp_path / "part")
    assert_same(part, load_trace(tmp_path / "part"))


def test_concat_keeps_texts_and_steps_apart(tmp_path):
    parts = [full(), full(), full(labels=["code", "prose"])]
    joined = RoutingTrace.concat(iter(parts))
    assert joined.labels == ("text 0", "text 1", "text 2", "text 3", "code", "prose")
    assert joined.text_ids.tolist() == [0, 0, 1, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 5, 5]
    assert torch.equal(joined.counts_by_step(), torch.cat([part.counts_by_step() for part in parts]))
    for index, part in enumerate(parts):
        piece = joined.select(tokens=slice(5 * index, 5 * index + 5))
        assert_same(part, replace(piece, text_ids=part.text_ids, step_ids=part.step_ids, labels=part.labels))
        part.save(tmp_path / f"{index}.safetensors")
    assert_same(joined, load_trace(tmp_path))
    assert_same(joined, load_trace([tmp_path / f"{index}.safetensors" for index in range(3)]))
    assert_same(parts[0], RoutingTrace.concat(parts[:1]))


def test_a_field_that_only_some_have_is_named(tmp_path):
    parts = [full(), full(logits=None, tokens=None)]
    with pytest.warns(UserWarning, match="no logits, tokens, which only some") as caught:
        joined = RoutingTrace.concat(parts)
    assert joined.logits is None and len(joined.weights) == 10 and caught[0].filename == __file__
    for index, part in enumerate(parts):
        part.save(tmp_path / f"{index}.safetensors")
    with pytest.warns(UserWarning, match="no logits, tokens") as caught:
        assert_same(joined, load_trace(tmp_path))
    assert caught[0].filename == __file__


def test_counts_are_joined_by_step_and_selected_by_layer():
    counts = torch.randint(9, (3, 2, 4))
    joined = RoutingTrace.concat([RoutingTrace.from_counts(counts[:1]), RoutingTrace.from_counts(counts[1:])])
    assert joined.top_k is None and torch.equal(joined.select(layers=[1]).step_counts, counts[:, 1:])


def test_bad_arguments():
    trace, counts = full(), RoutingTrace.from_counts(torch.ones(1, 3, 4), layers=[3, 7, 8])
    for call, error, says in [
        (lambda: trace.select(tokens=[5]), ValueError, "5 tokens, got 5"),
        (lambda: trace.select(tokens=[True]), ValueError, r"mask, must have shape \[5\]"),
        (lambda: trace.select(tokens=[0.5]), TypeError, "dtype"),
        (lambda: trace.select(tokens=2), TypeError, "a mask, a slice or a list"),
        (lambda: trace.select(layers=[0]), ValueError, r"layers \(3, 7, 8\), got 0"),
        (lambda: trace.select(layers=[3, 3]), ValueError, "distinct"),
        (lambda: trace.select(layers=[]), ValueError, "number of layers"),
        (lambda: trace.select(layers=3), TypeError, "a list"),
        (lambda: counts.select(tokens=[0]), ValueError, "no tokens"),
        (lambda: RoutingTrace.concat([]), ValueError, "at least one"),
        (lambda: RoutingTrace.concat(trace), TypeError, "a list of traces"),
        (lambda: RoutingTrace.concat([trace, "b"]), TypeError, "must be a RoutingTrace"),
        (lambda: RoutingTrace.concat([trace, counts]), ValueError, "number 2 has only counts"),
        (lambda: RoutingTrace.concat([trace, full(layers=[0, 1, 2])]), ValueError, "same layers"),
        (lambda: RoutingTrace.concat([trace, replace(trace, num_experts=5)]), ValueError, "same num_experts"),
    ]:
        with pytest.raises(error, match=says):
            call()
