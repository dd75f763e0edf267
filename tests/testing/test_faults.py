"""Each broken kernel is caught by the case meant for it, and its input is shrunk to what the fault needs."""

import functools

import pytest
import torch

from moelab.testing import check_experts, check_routing
from tests.testing import kernels as k

ONE = "T=1, K=1, E=1, H=16, I=32"
EXPERTS = [
    (k.swaps_gate_and_up, "plain", "fail", f"{ONE}; ids=[[0]]; weights=[[1]]"),
    (k.has_a_bad_path_for_one_token, "few tokens", "fail", ONE),
    (k.has_a_bad_path_for_decoding, "small batches", "fail", "T=3, K=1, E=1"),
    (k.has_a_workspace_of_1000_tokens, "many tokens", "fail", "T=1001, K=1"),
    (k.keeps_ids_in_a_byte, "many experts", "fail", "T=1, K=1, E=264"),
    (k.divides_two_exponentials, "large activations", "fail", ONE),
    (k.clamps_the_gate, "large activations", "fail", ONE),
    (k.returns_its_workspace, "held result", "limit", "T=2, K=1, E=1"),
    (k.numbers_only_the_busy_experts, "empty experts", "fail", "T=1, K=1, E=2, H=16, I=32; ids=[[1]]"),
    (k.runs_one_tile_of_48_rows, "tile edges", "fail", "T=49, K=1, E=1, H=16, I=32; rows per expert [49]"),
    (k.drops_a_full_last_tile, "tile edges", "fail", "T=32, K=1, E=1"),
    (k.adds_to_fresh_memory, "unwritten memory", "fail", ONE),
    (k.works_in_place, "inputs unchanged", "fail", ONE),
    (k.writes_past_its_input, "inputs unchanged", "fail", ONE),
    (k.combines_by_a_matrix_product, "NaN rows", "fail", "T=2, K=1, E=1, H=16, I=32; NaN in x"),
    (k.hides_nan, "NaN rows", "fail", f"{ONE}; NaN in x"),
    (k.masks_by_multiplying, "NaN in idle experts", "limit", "T=1, K=1, E=2, H=16, I=32; NaN in down; ids"),
    (k.adds_in_any_order, "same bits", "fail", "T=1, K=3, E=3"),
    (k.picks_its_precision_by_batch, "batch invariance", "limit", "T=2, K=1, E=1"),
    (k.needs_k_to_be_a_power_of_two, "odd counts", "fail", "T=1, K=3, E=3"),
    (k.ignores_the_ids_stride, "row strides", "fail", "T=2, K=1, E=2"),
    (
        k.ignores_the_strides_of_down,
        "transposed weights",
        "fail",
        f"{ONE}; ids=[[0]]; weights=[[1]]; down: tr",
    ),
    (k.ignores_the_column_stride, "any strides", "fail", "T=2, K=1, E=1"),
    (k.drops_the_last_columns, "odd widths", "fail", "T=1, K=1, E=1, H=17, I=33"),
    (k.counts_a_repeated_id_once, "repeated ids", "limit", "T=1, K=2, E=1, H=16, I=32; ids=[[0, 0]]"),
    (k.needs_a_token, "no tokens", "limit", "T=0, K=1, E=1"),
    (k.reads_expert_minus_one, "skipped ids", "limit", f"{ONE}; ids=[[-1]]; weights=[[0]]"),
    (k.skips_by_a_zero_weight, "skipped ids", "limit", f"{ONE}; ids=[[-1]]; weights=[[nan]]"),
    (k.narrows_ids, "skipped ids", "limit", "T=1, K=1, E=4, H=16, I=32; ids=[[4294967297]]"),
    (k.halves_the_routers_gradient, "gradients", "fail", ONE),
    (k.leaves_idle_gradients_unwritten, "gradients: empty experts", "fail", "T=1, K=1, E=2"),
    (k.sums_one_tile_into_the_gradient, "gradients: tile edges", "fail", "T=33, K=1, E=1"),
    (k.overflows_in_the_slope, "gradients: large activations", "fail", ONE),
    (k.saves_into_its_workspace, "gradients: held result", "limit", "T=2, K=1, E=1"),
    (k.skips_zero_weights, "gradients: zero weights", "fail", f"{ONE}; ids=[[0]]; weights=[[0]]"),
    (k.reuses_the_outputs_gradient, "gradients: inputs unchanged", "fail", ONE),
    (k.combines_by_a_matrix_product, "gradients: NaN rows", "fail", "T=2, K=1, E=1"),
    (k.gives_skipped_slots_a_gradient, "gradients: skipped ids", "limit", f"{ONE}; ids=[[-1]]"),
]

SIGMOID = {"score": "sigmoid"}
BIASED = SIGMOID | {"selection_bias": True}
GROUPED = BIASED | {"groups": 2, "top_groups": 1, "num_experts": 4}


def rounds_the_bias(logits, top_k, bias):
    return k.sigmoid_router(logits, top_k, bias.bfloat16())


masks_groups_with_zero = functools.partial(k.sigmoid_router, keep=1, masked=0.0)
adds_an_epsilon = functools.partial(k.sigmoid_router, epsilon=1e-20)
ROUTERS = [
    (k.forgets_to_renormalise, {}, "plain", "fail", "T=1, K=1, E=2"),
    (k.routes_one_tile_of_32, {}, "tile edges", "fail", "T=33, K=1, E=2"),
    (k.routes_four_rows_at_once, {}, "small batches", "fail", "T=4, K=1, E=2"),
    (k.routes_one_tile_of_32, {}, "many tokens", "fail", "T=33, K=1, E=2"),
    (k.routes_into_its_workspace, {}, "held result", "limit", "T=2, K=1, E=2"),
    (k.sees_256_experts, {}, "many experts", "fail", "T=1, K=2, E=257"),
    (k.zeroes_what_it_took, {}, "dominant logit", "fail", "T=1, K=2, E=2; logits=[[200, "),
    (k.adds_weights_to_fresh_memory, {}, "unwritten memory", "fail", "T=1, K=1, E=1"),
    (k.masks_in_place, {}, "inputs unchanged", "fail", "T=1, K=1, E=1"),
    (k.sorts_by_id, {}, "best first", "limit", "T=1, K=2, E=2"),
    (k.finds_ids_by_value, {}, "ties", "fail", "T=1, K=2, E=2; logits=[[3, 3]]"),
    (k.prefers_the_higher_id, {}, "tie order", "limit", "T=1, K=1, E=2; logits=[[3, 3]]"),
    (k.breaks_ties_by_turns, {}, "same bits", "fail", "T=1, K=1, E=2"),
    (k.forgets_the_maximum, {}, "large logits", "fail", "T=1, K=1, E=1; logits=[[500]]"),
    (k.sigmoid_router, SIGMOID, "saturated scores", "limit", "T=1, K=1, E=2; logits=[[30, 50]]"),
    (k.sigmoid_router, SIGMOID, "underflow", "fail", "T=1, K=1, E=1; logits=[[-120]]"),
    (adds_an_epsilon, SIGMOID, "exact weights", "limit", "T=1, K=1, E=1; logits=[[-120]]"),
    (k.rounds_its_weights, {"dtype": torch.bfloat16}, "fp32 scores", "limit", "T=1, K=2, E=2"),
    (
        rounds_the_bias,
        BIASED,
        "bias precision",
        "fail",
        "T=1, K=1, E=2; logits=[[-3, -3]]; selection_bias=[7, 7.01]",
    ),
    (masks_groups_with_zero, GROUPED, "negative scores", "fail", "T=1, K=1, E=4; logits=[[0, 0, 0, 0]]"),
    (k.softmaxes_the_gradient_twice, {}, "gradients", "fail", "T=1, K=2, E=2"),
    (k.ignores_the_row_stride, {}, "row strides", "fail", "T=2, K=1, E=1"),
    (k.masks_what_it_took, {}, "NaN rows", "fail", "T=1, K=2, E=2; logits=[[nan, nan]]"),
    (k.masks_what_it_took, {}, "infinite rows", "fail", "T=1, K=2, E=2; logits=[[-inf, -inf]]"),
    (k.marks_nan_with_an_id_too_large, {}, "NaN rows", "fail", "T=1, K=1, E=1; logits=[[nan]]"),
    (k.router, {}, "NaN order", "limit", "T=1, K=1, E=2; logits=[[nan, "),
]


def assert_caught(check, fn, name, verdict, smallest, **settings):
    result = check(fn, only=name, **settings)[name]
    assert (result.verdict, result.smallest[: len(smallest)]) == (verdict, smallest)
    assert result.rerun(fn).verdict == verdict
    return result


@pytest.mark.parametrize(("fn", "name", "verdict", "smallest"), EXPERTS)
def test_broken_experts(fn, name, verdict, smallest):
    result = assert_caught(check_experts, fn, name, verdict, smallest, **k.SMALL)
    assert result.rerun("reference" if name == "batch invariance" else k.sound)
    if name != "plain" and fn is not k.adds_to_fresh_memory:  # so an ordinary test would have missed it
        assert check_experts(fn, only="plain", **k.SMALL)


@pytest.mark.parametrize(("fn", "settings", "name", "verdict", "smallest"), ROUTERS)
def test_broken_routers(fn, settings, name, verdict, smallest):
    assert_caught(check_routing, fn, name, verdict, smallest, **settings)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_each_tolerance_fails_one_dropped_pair_in_1400_and_a_tenth_too_much(dtype):
    def drops_one(x, gate_up, down, ids, weights):
        ids[699:, 0] = -1
        return k.sound(x, gate_up, down, ids, weights)

    settings = k.SMALL | {"dtype": dtype, "tokens": 700, "only": "plain"}
    assert check_experts(k.sound, **settings)
    assert check_experts(drops_one, **settings)["plain"].smallest.startswith("T=700, K=1")
    assert check_experts(lambda *inputs: 1.1 * k.sound(*inputs), **settings).failed
    assert check_routing(k.router, dtype=dtype, only="plain", tolerance=1e-5)
    assert check_routing(k.router, dtype=dtype, only="plain", scale=1.1).failed
    for name in (0, 1, 2, 4):

        def loud(*inputs, name=name):
            return k.sound(
                *(k.with_gradient(t, lambda g: 1.1 * g) if i == name else t for i, t in enumerate(inputs))
            )

        assert check_experts(loud, **k.SMALL, dtype=dtype, only="gradients").failed, name


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("seed", [0, 1])
def test_right_kernels_are_not_accused(dtype, seed):
    for fn in (k.sound, "reference"):
        report = check_experts(fn, **k.SMALL, dtype=dtype, seed=seed, max_tokens=65, skip="*many experts")
        assert report, report


def test_offsets_that_wrap_show_in_the_last_rows(monkeypatch):
    """Scaled down: 48 tokens stand for 40,000, and 2^21 for 2^31."""
    monkeypatch.setattr("moelab.testing.experts.LARGE_TOKENS", 48)

    def wraps(x, gate_up, down, ids, weights):
        rows = k.pair_outputs(x, gate_up, down, ids).flatten()
        return (rows[torch.arange(len(rows)) % 2**21].view(*ids.shape, -1) * weights[..., None]).sum(dim=1)

    settings = k.SMALL | {"large": True, "only": "offsets past 2^31"}
    assert check_experts(k.sound, **settings)
    assert check_experts(wraps, **settings).failed == ("offsets past 2^31",)
