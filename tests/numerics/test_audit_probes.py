"""Each probe's judge, on counts that numpy draws at once, so that any number of draws is cheap."""

import math

import numpy as np
import pytest
import torch
from scipy.stats import kstest

import moelab
from moelab.numerics import sampled_probs
from moelab.numerics.audit_probes import STRAY, make_probes, masked, tail, wide_fit
from moelab.numerics.audit_stats import LEVEL

PROBES = {probe.name: probe for probe in make_probes(None, (10, 14, 18, 20), torch.float32)}


def p_values(probe, probs, audits, draws=None):
    rng, each = np.random.default_rng(0), (draws or probe.draws) // len(probs)
    probs = (probs / probs.sum(1, keepdim=True)).numpy()
    return np.array(
        [probe.judge(torch.tensor(rng.multinomial(each, probs)))["p_value"] for _ in range(audits)]
    )


def exact(probe):
    return probe.rows.double().softmax(1)


@pytest.mark.parametrize("name", ["fit, few tokens", "fit, many tokens"])
@pytest.mark.parametrize("draws", [None, 2000])
def test_a_fits_p_values_are_uniform_for_an_exact_sampler(name, draws):
    values = p_values(PROBES[name], exact(PROBES[name]), 300, draws)
    assert kstest(values, "uniform").pvalue > 0.001


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_truth_is_that_of_the_rounded_logits(dtype):
    for probe in make_probes(16, (2.3, 11.3), dtype):
        assert probe.rows.dtype == dtype and probe.rows.shape[1] == 16
        counts = (exact(probe) * 1e8).round().long()
        assert probe.judge(counts)["p_value"] > 0.01, probe.name


@pytest.mark.parametrize(("name", "error"), [("fit, few tokens", 0.005), ("fit, many tokens", 0.05)])
def test_a_fit_catches_the_error_that_it_names(name, error):
    probe = PROBES[name]
    probs = exact(probe)
    head = probs >= probs.sort(descending=True).values[:, 1:2]  # the two likeliest, each with its own cell
    mass = probs[0, :2].sum()
    wrong = probs * (1 + error * torch.where(head, 1 - mass, -mass) / (mass * (1 - mass)).sqrt())
    assert (p_values(probe, wrong, 200) < LEVEL).mean() >= 0.97
    assert (p_values(probe, wrong, 200, probe.draws // 4) < LEVEL).mean() < 0.5


@pytest.mark.parametrize("name", ["far tail", "masked tokens"])
def test_one_stray_fails_and_there_are_draws_enough_to_meet_one(name):
    probe = PROBES[name]
    counts = (exact(probe) * probe.draws / 2).long()
    assert probe.judge(counts)["p_value"] == 1
    counts[1, -1] += 1
    assert probe.judge(counts)["p_value"] < LEVEL
    assert 0.009 < (1 - STRAY) ** (probe.draws * int((exact(probe)[0] < 1e-15).sum())) <= 0.01


def without(probs, ids):
    return probs.index_fill(1, torch.arange(probs.shape[1])[ids], 0)


def wrapped(probs, bits):
    return torch.zeros_like(probs).index_add(1, torch.arange(probs.shape[1]) % 2**bits, probs)


def by_blocks(probs):
    """Each block of 128 is normalised alone, so all get the same mass."""
    block = torch.arange(probs.shape[1]) // 128
    return (probs / torch.zeros_like(probs).index_add(1, block, probs)[:, block]).nan_to_num(0)


# What a faulty sampler makes of the true probabilities.
FAULTS = {
    "last block dropped": lambda p: without(p, slice(p.shape[1] // 128 * 128, None)),
    "first block dropped": lambda p: without(p, slice(128)),
    "blocks weighed alike": by_blocks,
    "ids one too high": lambda p: p.roll(1, 1),
    "ids one too low": lambda p: p.roll(-1, 1),
    "ids a block too high": lambda p: p.roll(128, 1),
    "last token dropped": lambda p: without(p, slice(-1, None)),
    "16-bit ids": lambda p: wrapped(p, 16),
    "17-bit ids": lambda p: wrapped(p, 17),
    "top-k 1000": lambda p: moelab.sampling_probs(p.log(), top_k=1000),
    "top-k 65536": lambda p: moelab.sampling_probs(p.log(), top_k=2**16),
    "min-p 3e-5": lambda p: moelab.sampling_probs(p.log(), min_p=3e-5),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_wide_row_shows_faults_of_position_and_hidden_caps(fault):
    probe = PROBES["fit, wide row"]
    assert p_values(probe, FAULTS[fault](exact(probe)), 2, probe.draws + 1).max() < LEVEL


@pytest.mark.parametrize("fault", list(FAULTS)[:6])
def test_the_mask_check_shows_a_wrong_split_among_its_unmasked_tokens(fault):
    probe = PROBES["masked tokens"]
    assert p_values(probe, FAULTS[fault](exact(probe)), 2).max() < LEVEL


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [8, 129, 2001])
def test_the_wide_fit_keeps_its_word_at_any_width(width, dtype):
    probe = wide_fit(width, dtype)
    for probs in (
        without(exact(probe), slice(1)),
        moelab.sampling_probs(probe.rows.double(), top_k=width // 2),
    ):
        assert p_values(probe, probs, 3, probe.draws + 1).max() < LEVEL


@pytest.mark.parametrize(
    "probe", [wide_fit(99, torch.float32), masked(99, torch.float32)], ids=lambda p: p.name
)
def test_a_test_of_several_cells_raises_no_more_alarms_than_it_says(probe):
    values = p_values(probe, exact(probe), 300, 60)
    assert 0 < (values < 0.1).mean() < 0.1 + 3 * math.sqrt(0.09 / 300)


def test_a_tail_with_the_right_mass_on_too_few_tokens_fails():
    """Inverse CDF with an exact sum but a 24-bit uniform."""
    probe = PROBES["tail at gap 20"]
    coarse = (exact(probe).cumsum(1) * 2**24).round().diff(prepend=torch.zeros(2, 1))
    found = probe.judge((coarse * 4).long())
    assert found["interval"][0] < 1 < found["interval"][1]
    assert found["p_value"] < LEVEL and "Uneven" in found["detail"]
    assert p_values(probe, exact(probe), 10).min() > LEVEL


@pytest.mark.parametrize(
    ("name", "gap", "logits"),
    [
        ("gumbel_fp32", 18, 2.4e9),
        ("flashinfer_after", 18, 2.4e9),
        ("exponential_race", 18, 2.4e9),
        ("cdf_fp32", 18, 2.4e9),
        ("gumbel_log1p", 25, 1.2e12),
    ],
)
def test_the_manuals_budgets_catch_the_subtle_exhibits(name, gap, logits):
    probe = tail(gap, 1024, torch.float32)
    probs = torch.stack([sampled_probs(name, row) for row in probe.rows])
    assert p_values(probe, probs, 5, int(logits) // 1024).max() < LEVEL
