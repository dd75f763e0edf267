"""The rows that an audit hands to a sampler, and how the tokens drawn from each are judged.

A sampler's cost is the logits that it reads, so each row is shaped for evidence per logit. Fit grows with the
number of draws, so its rows are short. A rare token is as rare in a row of any width, so rows for the tail
are one likely token and nothing else but rare ones. Faults that only a wide row shows are gross where they
strike, so the wide row puts its mass there and needs few draws.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from moelab.numerics import audit_stats as stats

SHORT, MEDIUM, WIDE = 8, 1024, 50_257  # WIDE is GPT-2's vocabulary, which no block size divides
WIDEST = 131_101  # odd too, and its last ids need more than 17 bits
STRAY = 2**-25  # how often 32 random bits round to an fp32 uniform of exactly 1
_CELLS, _LEAST_EXPECTED = 40, 100  # a row's most cells in a fit, and a cell's fewest expected draws
_SPREAD = 300  # tail draws examined for repeats

# Keywords of a Check: `detail`, `p_value` and what else applies.
Evidence = dict[str, Any]


@dataclass(frozen=True)
class Probe:
    """Draws take turns among `rows` [R,V]. `judge` gets counts [R,V], and catches `flaw` given `draws`."""

    name: str
    rows: Tensor
    draws: int
    flaw: str
    judge: Callable[[Tensor], Evidence]

    @property
    def cost(self) -> int:
        return self.draws * self.rows.shape[1]


def make_probes(vocab: int | None, gaps: Sequence[float], dtype: torch.dtype) -> list[Probe]:
    few = torch.full((vocab or SHORT,), -30.0, dtype=torch.float64)
    few[:SHORT] = torch.linspace(0, -2.4, SHORT)
    zipf = -torch.arange(1, (vocab or MEDIUM) + 1, dtype=torch.float64).log()
    return [
        fit("fit, few tokens", few.to(dtype), 0.005),
        fit("fit, many tokens", zipf.to(dtype), 0.05),
        wide_fit(vocab or WIDEST, dtype),
        *(tail(gap, vocab or _tail_width(gap), dtype) for gap in gaps),
        far_tail(vocab or WIDE, dtype),
        masked(vocab or WIDE, dtype),
        overflow(vocab or SHORT, dtype),  # last, as it may trip an assertion that ends CUDA's context
    ]


def fit(name: str, descending: Tensor, error: float) -> Probe:
    """Pearson's test on one distribution, sorted and shuffled. Neighbours by rank share a cell."""
    width = len(descending)
    ranks = torch.stack([torch.arange(width), torch.from_numpy(np.random.RandomState(0).permutation(width))])
    mass = descending.double().softmax(0).cumsum(0)

    def judge(counts: Tensor) -> Evidence:
        draws = counts.sum(1, keepdim=True)
        ends = _cell_ends(mass, max(1 / _CELLS, _LEAST_EXPECTED / max(int(draws.min()), 1)))
        if len(ends) < 2:
            return {"detail": "Too few to compare."}
        running = counts.gather(1, ranks.argsort(1)).cumsum(1)
        observed = running[:, ends].diff(prepend=torch.zeros_like(draws))
        expected = draws * mass[ends].diff(prepend=mass.new_zeros(1))
        terms, freedom = (observed - expected) ** 2 / expected, 2 * (len(ends) - 1)
        p_value = float(scipy.stats.chi2.sf(float(terms.sum()), freedom))
        detail = f"Chi-square {terms.sum():,.0f} on {freedom} degrees of freedom."
        if p_value < stats.LEVEL:
            row, cell = divmod(int(terms.argmax()), len(ends))
            first, last = ends[cell - 1] + 2 if cell else 1, ends[cell] + 1
            which = f"the token ranked {first}" if first == last else f"tokens ranked {first:,} to {last:,}"
            detail += (
                f" Worst: {which}, at {observed[row, cell] / expected[row, cell]:.3f} times the true rate."
            )
        return {"detail": detail, "p_value": p_value}

    draws = stats.draws_to_fit(2 * (len(_cell_ends(mass, 1 / _CELLS)) - 1), error)
    return Probe(name, descending[ranks], draws, f"probabilities off by {error * 100:g}%", judge)


def _cell_ends(mass: Tensor, least: float) -> list[int]:
    """Each cell's last rank, given the running `mass`, such that every cell holds at least `least`."""
    ends, used = [], 0.0
    while (end := int(torch.searchsorted(mass, used + least))) < len(mass) and 1 - mass[end] >= least:
        ends.append(end)
        used = float(mass[end])
    return [*ends, len(mass) - 1]


def wide_fit(width: int, dtype: torch.dtype) -> Probe:
    """Five cells of about equal mass: the first token, the last, and those between in three groups by rank.

    The ends show blocks that are dropped, shifted or weighed alike, and ids that wrap. The logits between
    them all differ, if the dtype allows, so a cap on candidates cuts some even if it keeps every tie.
    """
    between = torch.linspace(0, -1, width - 2, dtype=torch.float64)
    mass = between.exp().cumsum(0)
    groups = (3 * (mass - between.exp() / 2) / mass[-1]).long()
    end = (mass[-1:] / 3).log()
    row = torch.cat([end, between, end + 0.02]).to(dtype)
    cells = torch.cat([torch.tensor([3]), groups, torch.tensor([4])])
    probs = cells.bincount(row.double().softmax(0)).tolist()
    order = torch.arange(width).repeat(2, 1)  # sorted between the ends, and shuffled
    order[1, 1:-1] = 1 + torch.from_numpy(np.random.RandomState(0).permutation(width - 2))
    ranks = [2, *(2 + groups.bincount().cumsum(0)).tolist()]
    names = [f"Tokens ranked {a + 1:,} to {b:,}" for a, b in itertools.pairwise(ranks)]
    names += ["The first token", f"The last token, id {width - 1:,}"]

    def judge(counts: Tensor) -> Evidence:
        hits = cells[order].flatten().bincount(counts.flatten().double()).long().tolist()
        draws = sum(hits)
        p_value, worst = stats.cells_test(hits, [draws] * len(hits), probs)
        detail = f"No part of {width:,} tokens is out of line."
        if p_value < stats.LEVEL:
            detail = f"{names[worst]}: {hits[worst]:,} drawn, {_number(draws * probs[worst])} expected."
        return {"detail": detail, "p_value": p_value}

    flaw = "a lost end, or a cap at half of the tokens"
    return Probe("fit, wide row", row[order], stats.draws_to_miss(probs), flaw, judge)


def _tail_width(gap: float) -> int:
    """Wide, while the top token keeps most of the mass.

    Past fp32's resolution rows are shorter, so that a sampler which reaches few tokens soon repeats one.
    """
    return MEDIUM if gap >= 16 else min(max(int(math.exp(gap) / 4), SHORT), WIDE)


def _peaked(gap: float, width: int, dtype: torch.dtype) -> tuple[Tensor, float]:
    """Rows of one 0 among logits of -gap, and their mass. An early 0 is the hard case for a running sum."""
    rows = torch.full((2, width), -gap, dtype=dtype)
    rows[0, 0] = rows[1, width // 4] = 0
    odds = (width - 1) * math.exp(rows[0, 1])
    return rows, odds / (1 + odds)


def tail(gap: float, width: int, dtype: torch.dtype) -> Probe:
    """Whether the tail gets its mass, and whether that is spread over its tokens."""
    rows, p = _peaked(gap, width, dtype)

    def judge(counts: Tensor) -> Evidence:
        by_token = counts[rows < 0].view(2, -1).sum(0).numpy()
        hits, draws = int(by_token.sum()), int(counts.sum())
        low, high = (bound / p for bound in stats.binomial_interval(hits, draws))
        detail = (
            f"{hits:,} drawn, {_number(draws * p)} expected: "
            f"{_number(low)} to {_number(high)} times the true mass."
        )
        p_value = stats.binomial_test(hits, draws, p)
        some = np.random.RandomState(0).binomial(by_token, _SPREAD / max(hits, _SPREAD))
        distinct, examined = int(np.count_nonzero(some)), int(some.sum())
        p_spread = 2 * stats.distinct_test(distinct, examined, width - 1)  # a test at half of LEVEL
        if p_spread < stats.LEVEL:
            detail += f" Uneven: {examined} of them fell on only {distinct} of {width - 1:,} equal tokens."
        found = {"observed": hits, "expected": draws * p, "gap": gap, "interval": (low, high)}
        return {"detail": detail, "p_value": min(p_value, p_spread), **found}

    return Probe(f"tail at gap {gap:g}", rows, stats.draws_to_tell(p, p / 2), "half or twice the mass", judge)


def far_tail(width: int, dtype: torch.dtype) -> Probe:
    """Tokens 40 below the top: out of reach of honest noise, but not of a spike."""
    rows, p = _peaked(40, width, dtype)
    return _strays("far tail", rows, rows < 0, p, "40 below the top logit")


def masked(width: int, dtype: torch.dtype) -> Probe:
    """Whether masked tokens are drawn, and whether the three others, far apart, are drawn in proportion.

    Both ends of a row are masked, since that is where a search that finds nothing stops.
    """
    rows = torch.full((2, width), -math.inf, dtype=dtype)
    rows[0, [1, width // 2, width - 2]] = torch.tensor([0.3, -0.4, 1.1], dtype=dtype)
    rows[1, [2, width // 2 + 1, width - 2]] = torch.tensor([-21.0, -20.2, -22.7], dtype=dtype)
    probe, finite = _strays("masked tokens", rows, rows.isinf(), 0.0, "at -inf"), rows.isfinite()
    (kinds, ids), probs = finite.nonzero().T, rows.double().softmax(1)[finite].tolist()

    def judge(counts: Tensor) -> Evidence:
        found = probe.judge(counts)  # never a false alarm, so the split may have all of LEVEL
        hits, draws = counts[finite].tolist(), counts.sum(1)[kinds].tolist()
        p_value, worst = stats.cells_test(hits, draws, probs)
        if p_value < stats.LEVEL:
            due = _number(draws[worst] * probs[worst])
            found["detail"] += (
                f" Unmasked token {ids[worst]:,} of {width:,}: {hits[worst]:,} drawn, {due} expected."
            )
        return {**found, "p_value": min(found["p_value"], p_value)}

    return replace(probe, judge=judge)


def _strays(name: str, rows: Tensor, stray: Tensor, p: float, which: str) -> Probe:
    def judge(counts: Tensor) -> Evidence:
        hits, draws = int(counts[stray].sum()), int(counts.sum())
        detail = f"Tokens {which}: {hits:,} drawn, {_number(draws * p)} expected."
        p_value = float(scipy.stats.binom.sf(hits - 1, draws, p))
        return {"detail": detail, "p_value": p_value, "observed": hits, "expected": draws * p}

    per_draw = -math.expm1(-STRAY * int(stray[0].sum()))
    draws = math.ceil(math.log1p(-stats.POWER) / math.log1p(-per_draw))
    return Probe(name, rows, draws, f"one such token in {1 / STRAY / 1e6:.0f} million being drawn", judge)


def overflow(width: int, dtype: torch.dtype) -> Probe:
    """Finite logits whose exponential overflows or vanishes. Two rows have two best tokens, one has one."""
    largest = torch.finfo(dtype).max
    rows = torch.tensor([[0], [-2000], [-largest]], dtype=dtype).repeat(1, width)
    rows[0, [1, 5]], rows[1, [1, 5]], rows[2, 3] = 1000, -1000, largest
    impossible = rows < rows.amax(1, keepdim=True)

    def judge(counts: Tensor) -> Evidence:
        wrong = (counts * impossible).sum(1).tolist()
        if any(wrong):
            tops = ", ".join(f"{top:.4g}" for top, n in zip(rows.amax(1).tolist(), wrong, strict=True) if n)
            return {
                "detail": f"{sum(wrong):,} impossible tokens, where the top logit is {tops}.",
                "p_value": 0.0,
            }
        first, second = counts[:2, [1, 5]].sum(0).tolist()
        detail = f"No impossible token. Ties at 1000 and -1000 split {first:,} to {second:,}."
        return {"detail": detail, "p_value": stats.binomial_test(first, first + second, 0.5)}

    draws = 3 * math.ceil(stats.draws_to_tell(0.5, 0.4) / 2)
    return Probe("overflow rows", rows, draws, "a split of 60 to 40", judge)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
