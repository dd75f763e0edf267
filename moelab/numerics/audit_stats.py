"""The audit's statistics. All are exact but those that concern chi-square or count the draws for a test."""

import math

import numpy as np
import scipy  # which loads `stats` and `special` at their first use

LEVEL = 5e-5  # each test's chance of a false alarm
POWER = 0.99  # a check may pass only if it had this chance of catching the flaw that it names


def binomial_test(hits: int, draws: int, p: float) -> float:
    """Two-sided: twice the smaller tail. It is under LEVEL just when `binomial_interval` leaves out p."""
    tails = scipy.stats.binom.cdf(hits, draws, p), scipy.stats.binom.sf(hits - 1, draws, p)
    return min(1.0, 2 * float(min(tails)))


def cells_test(hits: list[int], draws: list[int], probs: list[float]) -> tuple[float, int]:
    """Bonferroni's p-value for several binomial counts, and the worst one's index."""
    p_values = list(map(binomial_test, hits, draws, probs))
    return min(1.0, len(hits) * min(p_values)), p_values.index(min(p_values))


def draws_to_miss(probs: list[float]) -> int:
    """Draws with which `cells_test` is sure to fail if any one cell stays empty."""
    return math.ceil(math.log(LEVEL / 2 / len(probs)) / math.log1p(-min(probs)))


def binomial_interval(hits: int, draws: int) -> tuple[float, float]:
    """Clopper and Pearson's interval for p, at a confidence of 1 - LEVEL."""
    low = scipy.stats.beta.ppf(LEVEL / 2, hits, draws - hits + 1) if hits else 0
    high = scipy.stats.beta.isf(LEVEL / 2, hits + 1, draws - hits) if hits < draws else 1
    return float(low), float(high)


def draws_to_tell(p: float, other: float) -> int:
    """Draws with which `binomial_test` of p has POWER against `other`.

    The arcsine approximation, with a margin for counts being whole numbers.
    """
    distance = 2 * (math.asin(math.sqrt(p)) - math.asin(math.sqrt(other)))
    z = scipy.stats.norm.isf(LEVEL / 2) + scipy.stats.norm.ppf(POWER)
    return math.ceil(1.08 * (z / distance) ** 2) + 20


def distinct_test(distinct: int, draws: int, tokens: int) -> float:
    """The chance that draws from equally likely tokens hit at most this many different ones."""
    seen = np.arange(draws + 1)
    chance, repeat = (seen == 0).astype(float), np.minimum(seen / tokens, 1)
    for _ in range(draws):
        chance = chance * repeat + np.roll(chance * (1 - repeat), 1)
    return min(1.0, float(chance[: distinct + 1].sum()))


def draws_to_fit(freedom: int, error: float) -> int:
    """Draws with which Pearson's test has POWER against this root-mean-square relative error."""
    noncentrality = scipy.special.chndtrinc(scipy.stats.chi2.isf(LEVEL, freedom), freedom, 1 - POWER)
    return math.ceil(noncentrality / error**2)
