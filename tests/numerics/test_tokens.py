import math

import pytest
import torch

from moelab.numerics import exhibit, token_errors


def test_lost_tokens_are_those_that_real_draws_miss():
    logits = torch.tensor([-5.0, 0, -30, -1, -6.5, -math.inf, -0.5, -0.25] + [-1.0] * 8)
    errors = token_errors("gumbel_bf16", logits)
    torch.manual_seed(0)
    shares = exhibit("gumbel_bf16")(logits.expand(200_000, -1)).bincount(minlength=16) / 200_000
    true = logits.double().softmax(0)
    missed = (shares < true / 2).nonzero()[:, 0]
    assert sorted(errors.lost.tolist()) == missed.tolist() and errors.lost[-2:].tolist() == [4, 2]
    assert errors.never.tolist() == [2] and not len(errors.invented)
    assert errors.lost_mass == pytest.approx(float((true - shares)[missed].sum()), rel=0.2)


def test_the_spike_invents_the_same_mass_for_each_and_the_least_likely_leads():
    logits = torch.tensor([-15.0, 0, -20, -17.5], dtype=torch.bfloat16, requires_grad=True)
    errors = token_errors("flashinfer_before", logits, ["a", "b", "<c>\n"], temperature=0.5)
    assert errors.invented_mass == pytest.approx(3 * 2**-25, rel=1e-3) and errors.lost_mass == 0
    assert errors.to_pandas()["token"].tolist() == [r"'<c>\n'", "id 3", "'a'"]
    assert repr(errors).startswith(
        "flashinfer_before loses nothing, and invents a mass of 8.9e-08 on 3 tokens."
    )


def test_an_exact_sampler_has_an_empty_table():
    assert repr(token_errors("moelab", torch.arange(20.0))) == "moelab loses nothing, and invents nothing."


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"name": "bf16"}, "name must be one of"),
        ({"logits": torch.zeros(2, 3)}, r"shape \[V\]"),
        ({"logits": torch.tensor([0, math.nan])}, "no NaN"),
        ({"tokens": list("abcd")}, "at most 3 texts"),
        ({"temperature": 0}, "temperature"),
    ],
)
def test_bad_arguments(wrong, words):
    with pytest.raises(ValueError, match=words):
        token_errors(**{"name": "moelab", "logits": torch.zeros(3)} | wrong)
