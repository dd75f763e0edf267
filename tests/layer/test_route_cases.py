"""`route` on the cases of `moelab.testing`, and those cases' oracle against answers found by hand."""

from math import inf, nan

import pytest
import torch

import moelab
from moelab.testing import check_routing
from moelab.testing.routing_cases import INFINITE, NANS, SATURATED, TIES

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]


def check(backend, device, options, **settings):
    def route(logits, top_k, bias=None):
        invariant = len(logits) in (1, 19)  # the batch of that case, and its tokens alone
        got = moelab.route(
            logits, top_k, selection_bias=bias, backend=backend, batch_invariant=invariant, **options
        )
        assert (got.ids.dtype, got.weights.dtype) == (torch.int64, torch.float32)
        return got

    sizes = {"top_k": 3, "tokens": 19, "max_tokens": 1024 if device.type == "cuda" else 33}
    report = check_routing(route, device=device, strict=True, **options, **sizes | settings)
    assert report, report


@pytest.mark.parametrize("backend", ["reference", "triton"])
class TestCases:
    @pytest.mark.parametrize("score", SCORES)
    @pytest.mark.parametrize("normalize", [False, True])
    @pytest.mark.parametrize("bias", [False, True])
    def test_scores(self, backend, device, score, normalize, bias):
        """Sizes and strides do not meet the score, so `test_groups` and `test_narrow_logits` have them."""
        options = {"score": score, "normalize": normalize, "scale": 2.0}
        skip = ["tile edges", "odd counts", "many *", "small batches", "*strides", "same bits"]
        skip += ["inputs unchanged", "unwritten memory", "held result"]
        check(backend, device, options, selection_bias=bias, num_experts=4, skip=skip)

    @pytest.mark.parametrize("bias", [False, True])
    def test_groups(self, backend, device, bias):
        options = {"score": "sigmoid", "groups": 2, "top_groups": 1}
        check(backend, device, options, selection_bias=bias, num_experts=6)

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
    def test_narrow_logits(self, backend, device, dtype):
        check(backend, device, {"normalize": False}, dtype=dtype, selection_bias=dtype == torch.bfloat16)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("bias", [None, torch.zeros(4)])
def test_the_oracle_by_hand(score, bias):
    def route(rows, top_k=3, **options):
        logits = torch.tensor(rows, dtype=torch.float64)
        return moelab.reference.route(logits, top_k, score=score, selection_bias=bias, **options)

    assert route(TIES, 2).ids.tolist() == [[1, 2], [0, 1], [0, 1], [1, 2]]
    assert route(SATURATED).ids.tolist() == [[3, 1, 2], [1, 3, 0]]
    assert route(NANS[1:4]).ids.tolist() == [[0, 1, 2], [1, 2, 3], [2, 1, 0]]
    assert route(INFINITE[1:3]).ids.tolist() == [[0, 2, 1], [0, 1, 2]]
    assert route(INFINITE[1:3]).weights.tolist() == [[0.5, 0.5, 0], [0, 0, 0]]
    assert route([[-120] * 4], 4).weights.tolist() == [[0.25] * 4]
    for normalize in (False, True):
        weights = route([[nan] * 4, [nan, -inf, 1, nan], [nan, 2, 1, 0]], normalize=normalize).weights
        assert weights.isnan().all()
