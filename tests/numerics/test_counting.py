"""The counting is checked on samplers with so few words that every outcome can be listed or drawn."""

import math

import pytest
import torch

from moelab.numerics import counting
from moelab.numerics.exhibits import Race


def toy(dtype, bits):
    """Word 0 gives a noise of -inf."""
    return Race(
        "toy", dtype, lambda w: w / 2**bits, lambda u: -(-u.log()).log().to(dtype), 2**bits - 1, -1, bits
    )


def listed(sampler, logits):
    words = torch.cartesian_prod(*[torch.arange(2**sampler.bits)] * len(logits))
    ids = (logits.to(sampler.dtype) + sampler.noise(words)).argmax(1)
    return ids.bincount(minlength=len(logits)).double() / len(words)


@pytest.mark.parametrize("stride", [1, 3, 9])
def test_count_finds_every_answer_from_none_to_all(stride):
    answers = torch.tensor([0, 1, 2, 77, 2**32 - 1, 2**32])
    assert counting.count(lambda n: n < answers[:, None], 6, 32, stride).tolist() == answers.tolist()


@pytest.mark.parametrize("stride", [1, 7])
@pytest.mark.parametrize("error", [0, 100, -100, 2**13, -(2**13), 2**13 + 1, -(2**13) - 1, 2**31, -(2**31)])
def test_a_guess_saves_calls_and_never_changes_the_answer(error, stride):
    answers, calls = torch.tensor([0, 1, 77, 2**20, 2**31, 2**32 - 1, 2**32]), []

    def holds(tries):
        assert tries.min() >= 0 and tries.max() < 2**32
        calls.append(tries)
        return tries < answers[:, None]

    shares = ((answers + error).double() / 2**32).clamp(0, 1)
    assert counting.count_near(holds, shares, 32, stride).tolist() == answers.tolist()
    assert (len(calls) < 32 / stride) == (abs(error) <= 100)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "logits",
    [[0, 0, 0, 0], [-math.inf, 1, -30, 0.5], [200, 201, 200, 199], [2000, 2000, 1999, 2002]],
    ids=["all tied", "masked first", "coarse sums", "sums coarser than the noise"],
)
def test_a_16_bit_race_is_exact_with_ties(dtype, logits):
    sampler, logits = toy(dtype, 4), torch.tensor(logits).float()
    wanted = listed(sampler, logits)
    torch.testing.assert_close(
        counting.race(sampler, logits, torch.ones(4).long()), wanted, atol=1e-12, rtol=0
    )
    values, counts = logits.unique_consecutive(return_counts=True)
    by_run = torch.stack([part.sum() for part in wanted.split(counts.tolist())])
    torch.testing.assert_close(counting.race(sampler, values, counts), by_run, atol=1e-12, rtol=0)


@pytest.mark.parametrize("logits", [[0, -1.3, -4.1], [-math.inf, 2, -20], [-3, -math.inf, 0.4]])
def test_a_32_bit_race_matches_every_outcome(logits):
    sampler, logits = toy(torch.float32, 6), torch.tensor(logits)
    found = counting.race(sampler, logits, torch.ones(3).long())
    torch.testing.assert_close(found, listed(sampler, logits), atol=1e-12, rtol=2e-3)


def test_pooled_logits_match_draws_where_the_noise_is_coarse():
    sampler, draws = toy(torch.float32, 8), 40_000
    logits = torch.cat([torch.zeros(1), torch.linspace(-4, -10, 199)])
    drawn = sampler(logits.expand(draws, -1)).bincount(minlength=200).view(10, 20).sum(1)
    found, ideal = (
        probs.view(10, 20).sum(1) * draws
        for probs in (counting.race(sampler, logits, torch.ones(200).long()), logits.softmax(0))
    )
    assert ((drawn - found).abs() < 4 * found.sqrt() + 1).all()
    assert ((drawn - ideal).abs() > 10 * ideal.sqrt()).any()
