import math

import numpy as np
import pytest
import torch

from moelab.numerics.exhibits import EXHIBITS, Race, exhibit

RACES = [name for name in EXHIBITS if isinstance(exhibit(name), Race)]
LAST = 2**32 - 1


@pytest.mark.parametrize("name", EXHIBITS)
def test_likely_tokens_get_their_share(name, device):
    probs = torch.tensor([0.5, 0.25, 0, 0.15, 0.1], device=device)
    ids = exhibit(name)(probs.log().expand(40_000, -1))
    assert ids.dtype == torch.int64 and ids.device == probs.device
    counts = ids.bincount(minlength=5)
    assert counts[2] == 0
    torch.testing.assert_close(counts / 40_000, probs, atol=0.012, rtol=0)


@pytest.mark.parametrize("name", EXHIBITS)
def test_rows_are_separate_and_the_seed_governs(name, device):
    sampler = exhibit(name)
    peaks = torch.full((2, 9), -math.inf, device=device)
    peaks[:, 0], peaks[0, 4], peaks[1, 7] = -60, 3, 3
    assert sampler(peaks.T.contiguous().T.requires_grad_()).tolist() == [4, 7]
    assert sampler(peaks[:0]).shape == sampler(peaks[:1].expand(0, -1)).shape == (0,)
    flat, draws = torch.zeros(50, 100, dtype=torch.bfloat16, device=device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(sampler(flat).tolist())
    assert draws[0] == draws[1] != draws[2]


@pytest.mark.parametrize(
    ("name", "highest"),
    [
        ("gumbel_fp32", 24 * math.log(2)),
        ("gumbel_fp16", 7.625),  # 11 ln 2, rounded
        ("gumbel_bf16", 5.53125),  # 8 ln 2, rounded
        ("gumbel_fp64", 52 * math.log(2)),
        ("flashinfer_before", math.log(1e20)),
        ("flashinfer_after", 23 * math.log(2) + math.log(math.log(2))),
        ("exponential_race", 2**-24),
        ("gumbel_log1p", 33 * math.log(2)),
    ],
)
def test_the_luckiest_word_gives_the_known_limit(name, highest):
    sampler = exhibit(name)
    assert sampler.noise(sampler.word(torch.tensor(0))).item() == pytest.approx(highest, rel=1e-6)


@pytest.mark.parametrize("name", RACES)
def test_scores_never_rise_along_the_order_of_luck(name):
    """The predictions count words by bisection, which needs this."""
    sampler = exhibit(name)
    near = torch.cat([torch.arange(5000), (2 ** (torch.rand(20_000).double() * sampler.bits)).long() - 1])
    ranks = torch.cat([near, 2**sampler.bits - 1 - near]).sort().values
    scores = sampler.score(torch.ones((), dtype=sampler.dtype), sampler.noise(sampler.word(ranks)))
    assert (scores[1:] <= scores[:-1]).all()


def test_128_words_give_a_uniform_of_1_which_torch_turns_into_0():
    words = LAST - torch.arange(1000)
    assert (exhibit("flashinfer_before").noise(words) > 46).tolist() == [True] * 128 + [False] * 872
    assert (exhibit("gumbel_fp32").noise(words) == -math.inf).tolist() == [True] * 128 + [False] * 872


def test_the_noise_is_that_of_the_formulas_in_numpy_float32():
    words = torch.cat([torch.randint(2**32, (5000,)), LAST - 128 - torch.arange(5000), torch.arange(5000)])
    f = np.float32
    u = words.numpy().astype(f) * f(2**-32) + f(2**-33)
    for name, wanted in {
        "gumbel_fp32": -np.log(-np.log(u)),
        "flashinfer_before": -np.log(f(2)) * np.log2(-np.log2(u + f(1e-20)) + f(1e-20)),
        "flashinfer_after": -np.log(f(2)) * np.log2(-np.log2(u * (1 - np.finfo(f).eps))),
        "exponential_race": -np.log(u),
        "gumbel_log1p": -np.log(-np.log1p(-u)),
    }.items():
        spread = 0 if name == "exponential_race" else 1e-6
        some = (
            slice(10_000, None) if name == "gumbel_log1p" else slice(None)
        )  # its u is rounded once, not twice
        np.testing.assert_allclose(exhibit(name).noise(words)[some], wanted[some], 1e-6, spread, err_msg=name)


@pytest.mark.parametrize("name", ["cdf_fp32", "cdf_fp16"])
def test_a_running_sum_is_rounded_after_every_addition(name, device):
    sampler, logits = exhibit(name), torch.randn(1, 300) * 5
    total, wanted = torch.zeros((), dtype=sampler.dtype), []
    for prob in logits[0].double().softmax(0).float().to(sampler.dtype):
        total = total + prob
        wanted.append(total.item())
    assert sampler.sums(logits.to(device))[0].tolist() == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("name", RACES)
def test_a_gpu_makes_the_same_noise_as_a_cpu(name):
    sampler = exhibit(name)
    words = torch.cat([torch.randint(2**sampler.bits, (2**16,)), sampler.word(torch.arange(2**12))])
    slack = 1e-14 if name == "gumbel_fp64" else 0  # float64 has nothing finer to be rounded from
    torch.testing.assert_close(
        sampler.noise(words.cuda()).cpu(), sampler.noise(words), atol=slack, rtol=slack
    )


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"name must be one of .*'gumbel'"):
        exhibit("gumbel")
    for name in ("gumbel_fp32", "cdf_fp32"):
        with pytest.raises(ValueError, match=r"shape \[B, V\]"):
            exhibit(name)(torch.zeros(3))
        with pytest.raises(ValueError, match="at least one token"):
            exhibit(name)(torch.zeros(3, 0))
        with pytest.raises(TypeError, match="dtype"):
            exhibit(name)(torch.zeros(3, 2, dtype=torch.int64))
