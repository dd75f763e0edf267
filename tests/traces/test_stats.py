import importlib
import itertools
import math
import re
from collections import Counter
from fractions import Fraction
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

import moelab
from moelab import RoutingTrace
from moelab.traces.stats import (
    balance,
    coactivation,
    counting,
    dead_experts,
    drops,
    entropy,
    load,
    repetition,
    specialization,
    tokens,
)

E = 6
ON_COUNTS = [load, balance, drops, entropy, dead_experts]
ALL = [*ON_COUNTS, coactivation, specialization, repetition]


@pytest.fixture(params=[20, 100, 1 << 19], ids=["under a step", "some steps", "one chunk"])
def trace(request, monkeypatch):
    """With "no expert", repeats, steps out of order, an empty step, an idle layer and an unused expert."""
    monkeypatch.setattr("moelab.traces.counting.CHUNK", request.param)
    monkeypatch.setattr("moelab.traces.sets.CHUNK", request.param)
    monkeypatch.setattr(counting, "CHUNK", request.param)
    monkeypatch.setattr(tokens, "CHUNK", request.param)
    ids, steps = torch.randint(-1, E - 1, (90, 3, 4)), torch.randint(7, (90,)) * 10
    ids[steps == 20] = -1
    ids[steps == 40, 1] = -1
    texts = dict(text_ids=torch.randint(3, (90,)), labels=["a", "b", "a"])
    return RoutingTrace.from_ids(ids, E, layers=[3, 5, 4], step_ids=steps, **texts)


def count(trace, groups, names):
    counts = np.zeros((len(names), len(trace.layers), trace.num_experts), dtype=np.int64)
    for group, route in zip(groups, trace.ids.tolist(), strict=True):
        for layer, experts in enumerate(route):
            for expert in experts:
                counts[names.index(group), layer, expert] += expert >= 0
    return counts


def by_step(trace):
    return count(trace, trace.step_ids.tolist(), list(range(0, 70, 10)))


@pytest.mark.parametrize("ranks", [None, 1, 3])
def test_load_and_balance_match_loops(trace, ranks):
    loads = by_step(trace).reshape(7, 3, ranks or E, -1).sum(3)
    result = load(trace, ranks=ranks)
    assert result.counts.tolist() == loads.tolist() and result.steps.tolist() == list(range(0, 70, 10))
    busy = [row for step in loads for row in step if row.any()]
    vllm = [sum(map(fmean, step)) / sum(map(max, step)) if step.any() else math.nan for step in loads]
    result = balance(trace, ranks=ranks)
    assert result.vllm_balancedness == pytest.approx(np.nanmean(vllm))
    assert result.sglang_balancedness == pytest.approx(fmean(fmean(r) / max(r) for r in busy))
    assert result.tensorrt_llm_imbalance_ratio == pytest.approx(fmean(max(r) / fmean(r) - 1 for r in busy))
    assert result.megatron_imbalance_factor == pytest.approx(fmean(max(r) / fmean(r) for r in busy))
    np.testing.assert_allclose(result.by_step().to_dict()["vllm_balancedness"], vllm)
    layers = [fmean(max(r) / fmean(r) for r in loads[:, layer] if r.any()) for layer in range(3)]
    np.testing.assert_allclose(result.by_layer().to_dict()["megatron_imbalance_factor"], layers)


def test_the_module_imports_by_its_public_name():
    assert importlib.import_module("moelab.stats").balance is moelab.stats.balance is balance


def test_balance_by_hand():
    result = balance(RoutingTrace.from_counts([[[4, 0], [2, 2]], [[0, 0], [0, 0]]]))
    assert result.vllm_balancedness == pytest.approx(4 / 6) and result.sglang_balancedness == 0.75
    assert (result.tensorrt_llm_imbalance_ratio, result.megatron_imbalance_factor) == (0.5, 1.5)
    assert result.to_dict()["tensorrt_llm_imbalance_ratio"][:2].tolist() == [1, 0]


def test_steps_are_cut_and_scored_as_for_a_placement():
    trace = moelab.example_trace()
    assert torch.equal(load(trace, step_tokens=50).counts, trace.counts_by_step(step_tokens=50))
    score = moelab.Placement.contiguous(trace, ranks=8).score(trace)
    assert balance(trace, ranks=8).megatron_imbalance_factor == pytest.approx(score)


def test_an_explicit_step_tokens_recuts_a_trace_that_has_steps(trace):
    expected = count(trace, [min(token // 40, 1) for token in range(90)], [0, 1])
    result = load(trace, step_tokens=40)
    assert result.counts.tolist() == expected.tolist() and result.steps.tolist() == [0, 1]
    assert trace.counts_by_step(step_tokens=40).tolist() == expected.tolist()
    assert trace.steps(slice(1, None), step_tokens=40).counts_by_step().tolist() == expected[1:].tolist()
    assert balance(trace, step_tokens=40).max.tolist() == expected.max(2).tolist()
    assert drops(trace, step_tokens=40).pairs.tolist() == expected.sum(2).tolist()


@pytest.mark.parametrize(
    "function",
    [load, balance, drops, RoutingTrace.counts_by_step, lambda trace, **cut: trace.steps(slice(1), **cut)],
)
def test_counts_cannot_be_recut(function):
    with pytest.raises(ValueError, match=r"step_tokens must be None .*counts only"):
        function(RoutingTrace.from_counts([[[1, 2]]]), step_tokens=8)


@pytest.mark.parametrize("factor", ["1.1", "0.7", "1.15", "1", "2.000001"])
def test_drops_and_training_share_one_exact_capacity(factor):
    ids = (torch.rand(200, 8) + torch.arange(8) / 8).topk(2).indices
    result = drops(RoutingTrace.from_ids(ids[:, None], 8), float(factor), step_tokens=200)
    routing = moelab.Routing(ids, torch.ones(200, 2))
    kept = moelab.balancing.drop_over_capacity(routing, 8, capacity_factor=float(factor))
    assert result.capacity.item() == math.ceil(50 * Fraction(factor))
    assert result.dropped.item() == (kept.ids < 0).sum()
    pairs = [1, 399, 10**6, 10**15 + 7]
    result = drops(RoutingTrace.from_counts([[[n, 0, 0]] for n in pairs]), float(factor))
    assert result.capacity[:, 0].tolist() == [math.ceil(n * Fraction(factor) / 3) for n in pairs]


@pytest.mark.parametrize("factor", [0, 0.5, 1, 1.25, 1e300])
def test_drops_match_a_queue(trace, factor):
    expected = np.zeros((7, 3), dtype=np.int64)
    for step, layer in np.ndindex(7, 3):
        queue = [e for e in trace.ids[trace.step_ids == step * 10, layer].flatten().tolist() if e >= 0]
        taken = Counter()
        for expert in queue:
            taken[expert] += 1
            expected[step, layer] += taken[expert] > math.ceil(len(queue) / E * factor)
    result = drops(trace, factor)
    assert result.dropped.tolist() == expected.tolist()
    assert result.share == pytest.approx(expected.sum() / int((trace.ids >= 0).sum()))


def test_entropy_and_dead_experts(trace):
    expected = pytest.importorskip("scipy.stats").entropy(by_step(trace).sum(0), base=2, axis=1)
    np.testing.assert_allclose(entropy(trace).bits, expected)
    np.testing.assert_allclose(entropy(trace).effective_experts, 2**expected)
    dead = dead_experts(trace).to_dict()
    assert (dead["layer"].tolist(), dead["expert"].tolist()) == ([3, 5, 4], [E - 1] * 3)
    rare = dead_experts(RoutingTrace.from_counts([[[0, 1, 2, 37]]]), threshold=0.1)
    assert rare.dead.tolist() == [[True, True, False, False]]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_coactivation_matches_sets_and_numpy(trace):
    result = coactivation(trace)
    for index, layer in enumerate(trace.layers):
        sets = [set(row) - {-1} for row in trace.ids[:, index].tolist() if max(row) >= 0]
        pairs = Counter(pair for chosen in sets for pair in itertools.product(chosen, chosen))
        assert result.counts[index].tolist() == [[pairs[a, b] for b in range(E)] for a in range(E)]
        assert result.conditional[index, 1, 2] == pairs[1, 2] / pairs[1, 1]
        expected = np.corrcoef([[expert in chosen for chosen in sets] for expert in range(E)])
        np.testing.assert_allclose(result.correlation[index], expected, atol=1e-12)
        assert torch.equal(coactivation(trace, layer).counts[0], result.counts[index])
        shown = {name: column[index] for name, column in result._summary().items()}
        assert expected[shown["expert"], shown["other"]] == pytest.approx(
            np.nanmax(expected[np.triu_indices(E, 1)])
        )


@pytest.mark.parametrize("kind", [None, list, np.array, torch.tensor])
def test_specialization_matches_scipy(trace, kind):
    scipy = pytest.importorskip("scipy.stats")
    labels = [n * n % 5 - 1 for n in range(90)] if kind else [trace.labels[n] for n in trace.text_ids]
    result = specialization(trace, kind and kind(labels))
    assert sorted(result.labels) == sorted(set(labels))
    for layer, table in enumerate(count(trace, labels, result.labels).transpose(1, 0, 2)):
        assert result.counts[layer].tolist() == table.tolist()
        apart = scipy.contingency.expected_freq(table[:, :-1])
        np.testing.assert_allclose(result.lift[layer, :, :-1], table[:, :-1] / apart)
        assert result.bits[layer] == pytest.approx(scipy.entropy(table[:, :-1].ravel(), apart.ravel(), 2))


@pytest.mark.parametrize("function", ON_COUNTS)
def test_counts_are_enough(trace, function):
    counts = RoutingTrace.from_counts(by_step(trace), layers=trace.layers)
    ours, theirs = function(counts).to_dict(), function(trace).to_dict()
    for name in ours.keys() - {"step"}:
        np.testing.assert_array_equal(ours[name], theirs[name])


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize("ids", [torch.zeros(0, 2, 1).long(), [[[-1]]], [[[0]]], [[[0, 1]], [[1, 2]]]])
def test_every_result_prints_and_goes_into_pandas(function, ids):
    result = function(RoutingTrace.from_ids(ids, 3))
    frame, columns = result.to_pandas(), result.to_dict()
    assert list(frame) == list(columns) and {len(frame)} == set(map(len, columns.values()))
    assert result._title() in repr(result) and "<table" in result._repr_html_()


def test_a_row_says_where_its_value_is_from():
    trace = RoutingTrace.from_ids([[[0], [2]], [[1], [2]]], 3, layers=[7, 9], step_ids=[8, 5])
    for result, name, values in [
        (load(trace), "step", [5, 8]),
        (specialization(trace, ["x", 0]), "label", ["x", 0]),
    ]:
        columns = result.to_dict()
        rows = zip(*(columns[key].tolist() for key in (name, "layer", "expert", "pairs")), strict=True)
        first, second = values[::-1] if name == "step" else values
        expected = {(first, 7, 0), (first, 9, 2), (second, 7, 1), (second, 9, 2)}
        assert {row[:3] for row in rows if row[3]} == expected


def test_the_page_s_example_runs_and_names_every_function():
    page, scope = (Path(__file__).parents[2] / "docs" / "traces.md").read_text(encoding="utf-8"), {}
    page = page.partition("\n## Statistics\n")[2]
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], scope)
    assert all(
        f"  # {value:.2f}\n" in page for value in (scope["balance"].sglang_balancedness, scope["dropped"])
    )
    assert all(f"`{name}(" in page for name in moelab.stats.__all__)


def test_specialization_by_token_of_a_large_model_works_by_layer():
    ids = torch.randint(128, (12_000, 48, 1))
    trace = RoutingTrace.from_ids(ids, 128, layers=range(1, 49), tokens=[str(i) for i in range(12_000)])
    with pytest.raises(ValueError, match="layer="):
        specialization(trace, trace.tokens)
    result = specialization(trace, trace.tokens, layer=48)
    assert result.layers == (48,) and torch.equal(result.counts[0].argmax(1), ids[:, 47, 0])


def test_repetition_matches_python_sets_within_interleaved_texts(trace):
    result = repetition(trace)
    for index in range(3):
        texts = [[set(ids) - {-1} for ids in trace.text(i).ids[:, index].tolist()] for i in range(3)]
        pairs = [(a, b) for text in texts for a, b in itertools.pairwise(text) if a and b]
        experts = sum(len(b) for _, b in pairs)
        every_pairing = sum(len(a & b) for a, _ in pairs for _, b in pairs) / len(pairs)
        assert result.tokens[index] == len(pairs)
        assert result.share[index] == pytest.approx(sum(len(a & b) for a, b in pairs) / experts, rel=1e-12)
        assert result.chance[index] == pytest.approx(every_pairing / experts)
        assert result.same[index] == pytest.approx(fmean(a == b for a, b in pairs))


def test_repetition_of_random_routes_is_chance_and_one_token_has_none():
    result = repetition(RoutingTrace.from_ids(torch.rand(5000, 1, 8).topk(2).indices, 8))
    assert result.share.item() == pytest.approx(2 / 8, abs=0.02) == result.chance.item()
    assert repetition(RoutingTrace.from_ids([[[0]]] * 2, 2, text_ids=[0, 1])).share.isnan().all()


def test_bad_arguments():
    trace, counts = RoutingTrace.from_ids([[[0]]] * 2, 4, layers=[3]), RoutingTrace.from_counts([[[1]]])
    wide = RoutingTrace.from_ids(torch.zeros(3000, 1, 1).long(), 30_000)
    for call, error, says in [
        *[(lambda f=f: f("a.npy"), TypeError, "trace must be a RoutingTrace") for f in ALL],
        (lambda: coactivation(counts), ValueError, "only counts"),
        (lambda: specialization(counts), ValueError, "only counts"),
        (lambda: repetition(counts), ValueError, "only counts"),
        (lambda: coactivation(trace, 0), ValueError, r"layers \(3,\), got 0"),
        (lambda: balance(trace, ranks=3), ValueError, "divide the 4 experts"),
        (lambda: load(trace, ranks=0), ValueError, "ranks must be"),
        (lambda: balance(trace, step_tokens=0), ValueError, "step_tokens must be"),
        (lambda: drops(trace, math.nan), ValueError, "capacity_factor must be finite"),
        (lambda: drops(trace, "1"), TypeError, "capacity_factor must be a number"),
        (lambda: dead_experts(trace, threshold=-1), ValueError, "threshold must be"),
        (lambda: specialization(trace, "ab"), TypeError, "labels must be a list"),
        (lambda: specialization(trace, ["a"]), ValueError, "each of 2 tokens, got 1"),
        (lambda: specialization(trace, np.ones(2)), TypeError, "got a float"),
        (lambda: coactivation(wide), ValueError, "over the limit"),
        (lambda: specialization(wide, range(3000)), ValueError, "over the limit"),
        (lambda: load(wide, step_tokens=1), ValueError, "over the limit"),
    ]:
        with pytest.raises(error, match=says):
            call()
