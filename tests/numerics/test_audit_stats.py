import math

import numpy as np
import pytest
from scipy import special, stats

from moelab.numerics import audit_stats as ours
from moelab.numerics.audit_stats import LEVEL, POWER

# None, all, one draw, near the mean, deep in each tail, and a rare event in a billion draws.
COUNTS = [(0, 50, 0.1), (50, 50, 0.9), (1, 1, 0.3), (480, 1000, 0.5), (3, 3000, 0.04), (700, 3000, 0.04)]
COUNTS += [(90, 10**9, 1e-7), (1, 3000, 2e-13), (0, 10**7, 1e-5), (499_000, 10**6, 0.5)]


@pytest.mark.parametrize(
    ("hits", "draws", "p"), [(0, 50, 0.1), (9, 12, 0.3), (0, 0, 0.5), (0, 9, 0), (2, 9, 0), (8, 9, 1)]
)
def test_the_binomial_test_doubles_the_smaller_tail(hits, draws, p):
    terms = [math.comb(draws, k) * p**k * (1 - p) ** (draws - k) for k in range(draws + 1)]
    wanted = min(1, 2 * sum(terms[: hits + 1]), 2 * sum(terms[hits:]))
    assert ours.binomial_test(hits, draws, p) == pytest.approx(wanted, rel=1e-9, abs=0)


@pytest.mark.parametrize(("hits", "draws", "p"), COUNTS)
def test_the_interval_ends_where_the_test_starts_to_fail(hits, draws, p):
    low, high = ours.binomial_interval(hits, draws)
    assert (low == 0, high == 1) == (hits == 0, hits == draws)
    for end in {low, high} - {0, 1}:
        assert ours.binomial_test(hits, draws, end) == pytest.approx(LEVEL, rel=1e-4)
    assert (ours.binomial_test(hits, draws, p) < LEVEL) == (not low <= p <= high)


def test_the_draws_asked_for_have_the_power_claimed_and_little_more():
    def power(draws, p, other):
        low, high = stats.binom.ppf(LEVEL / 2, draws, p), stats.binom.isf(LEVEL / 2, draws, p)
        return stats.binom.cdf(low - 1, draws, other) + stats.binom.sf(high, draws, other)

    for p in [*np.geomspace(1e-9, 0.999, 60), 1 - 1e-6]:
        draws = ours.draws_to_tell(p, p / 2)
        for more in (1, 1.01, 1.07, 1.5):
            assert power(int(draws * more), p, p / 2) >= POWER
            assert 2 * p > 1 or power(int(draws * more), p, 2 * p) >= POWER
        assert p > 0.5 or power(int(draws * 0.7), p, p / 2) < POWER
    assert power(ours.draws_to_tell(0.5, 0.4), 0.5, 0.4) >= POWER


@pytest.mark.parametrize("freedom", [2, 14, 78])
def test_the_draws_for_a_fit_have_the_power_claimed(freedom):
    shift = ours.draws_to_fit(freedom, 0.01) * 0.01**2
    assert stats.ncx2.sf(stats.chi2.isf(LEVEL, freedom), freedom, shift) == pytest.approx(POWER, abs=1e-4)


@pytest.mark.parametrize(("draws", "tokens"), [(0, 5), (6, 4), (40, 1023), (60, 7)])
def test_distinct_tokens_follow_the_occupancy_distribution(draws, tokens):
    total = 0
    for distinct in range(min(draws, tokens) + 1):
        total += math.perm(tokens, distinct) * int(special.stirling2(draws, distinct, exact=True))
        wanted = total / tokens**draws
        assert ours.distinct_test(distinct, draws, tokens) == pytest.approx(wanted, rel=1e-9, abs=0)
