"""The audit's statistics. All are exact but the two that concern chi-square."""

import math
from collections.abc import Callable
from statistics import NormalDist

import torch

LEVEL = 5e-5  # each test's chance of a false alarm
POWER = 0.99  # a check may pass only if it had this chance of catching the flaw that it names


def binomial_tails(hits: int, draws: int, p: float) -> tuple[float, float]:
    """P(X <= hits) and P(X >= hits)."""
    if p in (0, 1):
        return float(p * draws <= hits), float(p * draws >= hits)
    # Sum the tail that leads away from the mean. Its terms vanish within `reach`.
    below, reach = hits <= draws * p, int(10 * math.sqrt(draws * p * (1 - p))) + 40
    end = max(hits - reach, 0) - 1 if below else min(hits + reach, draws) + 1
    k = torch.arange(hits, end, -1 if below else 1, dtype=torch.float64, device="cpu")
    ways = math.lgamma(draws + 1) - (k + 1).lgamma() - (draws - k + 1).lgamma()
    terms = (ways + k * math.log(p) + (draws - k) * math.log1p(-p)).exp()
    near, far = min(float(terms.sum()), 1.0), 1 - float(terms[1:].sum())
    return (near, far) if below else (far, near)


def binomial_test(hits: int, draws: int, p: float) -> float:
    """Two-sided: twice the smaller tail. It is under LEVEL just when `binomial_interval` leaves out p."""
    return min(1.0, 2 * min(binomial_tails(hits, draws, p)))


def cells_test(hits: list[int], draws: list[int], shares: list[float]) -> tuple[float, int]:
    """Bonferroni's p-value for several binomial counts, and the worst one's index. Any few draws will do."""
    p_values = list(map(binomial_test, hits, draws, shares))
    return min(1.0, len(hits) * min(p_values)), p_values.index(min(p_values))


def draws_to_miss(shares: list[float]) -> int:
    """Draws with which `cells_test` is sure to fail if any one cell stays empty."""
    return math.ceil(math.log(LEVEL / 2 / len(shares)) / math.log1p(-min(shares)))


def binomial_interval(hits: int, draws: int) -> tuple[float, float]:
    """Clopper and Pearson's interval for p, at a confidence of 1 - LEVEL."""
    low = _least(lambda p: binomial_tails(hits, draws, p)[1] > LEVEL / 2, 1e-30, 1) if hits else 0.0
    return low, _least(lambda p: binomial_tails(hits, draws, p)[0] < LEVEL / 2, 1e-30, 1)


def draws_to_tell(p: float, other: float) -> int:
    """Draws with which `binomial_test` of p has POWER against `other`.

    The arcsine approximation, with a margin for counts being whole numbers.
    """
    distance = 2 * (math.asin(math.sqrt(p)) - math.asin(math.sqrt(other)))
    z = NormalDist().inv_cdf(1 - LEVEL / 2) + NormalDist().inv_cdf(POWER)
    return math.ceil(1.08 * (z / distance) ** 2) + 20


def distinct_test(distinct: int, draws: int, tokens: int) -> float:
    """The chance that draws from equally likely tokens hit at most this many different ones."""
    seen = torch.arange(draws + 1, dtype=torch.float64, device="cpu")
    chance, repeat = (seen == 0).double(), (seen / tokens).clamp(max=1)
    for _ in range(draws):
        chance = chance * repeat + (chance * (1 - repeat)).roll(1)
    return min(1.0, float(chance[: distinct + 1].sum()))


def chi_square_test(statistic: float, freedom: int, shift: float = 0.0) -> float:
    """P(X >= statistic). `shift` is the noncentrality, at most about 500."""
    j = torch.arange(500 if shift else 1, dtype=torch.float64, device="cpu")
    weights = (torch.xlogy(j, shift / 2) - shift / 2 - (j + 1).lgamma()).exp()
    return float(weights @ torch.special.gammaincc(freedom / 2 + j, torch.full_like(j, statistic / 2)))


def draws_to_fit(freedom: int, error: float) -> int:
    """Draws with which Pearson's test has POWER against this root-mean-square relative error."""
    critical = _least(lambda x: chi_square_test(x, freedom) < LEVEL, 1, 1000)
    return math.ceil(
        _least(lambda shift: chi_square_test(critical, freedom, shift) > POWER, 1, 500) / error**2
    )


def _least(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Where `holds` turns true, by bisection of the logarithm."""
    for _ in range(40):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
