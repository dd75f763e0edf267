"""A latency-and-bandwidth model of a step's time, fitted on published GB200 timings. It measures nothing."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from moelab.checks import check_int
from moelab.parallel.published import MICROSECONDS, TIMINGS, TOKENS, Timing
from moelab.parallel.traffic import Traffic, crossing

POWERS = np.linspace(1, 3, 21)


class Link(NamedTuple):
    """time^power = latency^power + (bytes / bandwidth)^power.

    With a power of 1 the two terms add. With a larger one the longer hides more of the shorter.
    """

    latency_us: float
    gb_per_s: float
    power: float

    def microseconds(self, nbytes: float) -> float:
        transfer = nbytes / (1e3 * self.gb_per_s)
        return (self.latency_us**self.power + transfer**self.power) ** (1 / self.power)

    def __repr__(self) -> str:
        return f"Link({self.latency_us:.1f} µs, {self.gb_per_s:.0f} GB/s, power {self.power:.1f})"


class Comparison(NamedTuple):
    """A published timing beside the model's. `nbytes` leave each rank, and the fit saw it if `fitted`."""

    phase: str
    ranks: int
    tokens: int
    format: str
    nbytes: float
    published_us: float
    model_us: float
    fitted: bool

    @property
    def error(self) -> float:
        """Relative, and negative where the model is too fast."""
        return self.model_us / self.published_us - 1


class Estimate(NamedTuple):
    """`fitted` is False where the model extrapolates: to any strategy but "one_sided", to fewer than 8 ranks,
    or to more tokens or bytes a rank than were timed.
    """

    dispatch_us: float
    combine_us: float
    fitted: bool

    @property
    def total_us(self) -> float:
        return self.dispatch_us + self.combine_us

    def __repr__(self) -> str:
        note = "" if self.fitted else ", extrapolated"
        return f"Estimate({self.dispatch_us:.0f} + {self.combine_us:.0f} µs by a model of GB200{note})"


@dataclasses.dataclass(frozen=True, repr=False)
class TimeModel:
    """A `Link` for each phase, and in `rows` every published timing beside what the model makes of it."""

    dispatch: Link
    combine: Link
    rows: tuple[Comparison, ...]

    def estimate(self, traffic: Traffic) -> Estimate:
        """A phase lasts as long as its busiest link: the most bytes that enter one rank, or leave one.

        Every strategy pays a latency each time its ranks must wait for one another.
        """
        if not isinstance(traffic, Traffic):
            raise TypeError(f"traffic must be a result of count_traffic, got {type(traffic).__name__}")
        there, back = (
            max(int(crossing(matrix).sum(dim).max()) for dim in (0, 1))
            for matrix in (traffic.dispatch, traffic.combine)
        )
        if traffic.ranks == 1:
            return Estimate(0.0, 0.0, False)
        if traffic.comm == "allreduce":
            # A reduce-scatter sums half of the bytes, as a combine does. Only then can an allgather copy the
            # other half, as a dispatch does.
            return Estimate(
                0.0, self.combine.microseconds(back / 2) + self.dispatch.microseconds(back / 2), False
            )
        counting = self.dispatch.latency_us if traffic.comm == "two_sided" else 0  # the counts go first
        fitted = (
            traffic.comm == "one_sided"
            and traffic.ranks >= min(row.ranks for row in self.rows)
            and max(traffic.tokens_per_rank) <= max(TOKENS)
            and max(there, back) <= max(row.nbytes for row in self.rows)
        )
        return Estimate(counting + self.dispatch.microseconds(there), self.combine.microseconds(back), fitted)

    def __repr__(self) -> str:
        lines = [f"TimeModel of GB200 NVL72: dispatch {self.dispatch}, combine {self.combine}"]
        for name, fitted in (("fitted", True), ("held-out", False)):
            errors = [abs(row.error) for row in self.rows if row.fitted == fitted]
            spread = f"median {np.median(errors):.0%}, worst {max(errors):.0%}"
            lines.append(f"  error on {len(errors)} {name} timings: {spread}")
        return "\n".join(lines)


def fit_time_model(*, ranks: Sequence[int] = (8, 32)) -> TimeModel:
    """Fit on NVIDIA's bf16 timings for these numbers of ranks, of 8, 16, 32 and 64.

    The other timings, and always the two of a quantised dispatch, are held out to judge it.
    """
    if not isinstance(ranks, list | tuple):
        raise TypeError(f"ranks must be a list of integers, got {type(ranks).__name__}")
    for count in ranks:
        check_int("each of ranks", count)
    if not ranks or not set(ranks) <= set(MICROSECONDS["dispatch"]):
        raise ValueError(f"ranks must be some of {list(MICROSECONDS['dispatch'])}, got {ranks!r:.80}")
    seen = [t for t in TIMINGS if t.ranks in ranks and t.format == "bf16"]
    links = {phase: fit_link([t for t in seen if t.phase == phase]) for phase in MICROSECONDS}
    rows = tuple(
        Comparison(*t[:4], t.nbytes, t.microseconds, links[t.phase].microseconds(t.nbytes), t in seen)
        for t in TIMINGS
    )
    return TimeModel(links["dispatch"], links["combine"], rows)


def fit_link(timings: Sequence[Timing]) -> Link:
    """For a given power the model is linear. Errors are relative, or only the largest steps would count."""
    megabytes, times = np.array([(t.nbytes / 1e6, t.microseconds) for t in timings]).T

    def solve(power: float) -> Link:
        terms = np.stack([1 / times, megabytes / times], axis=1) ** power
        latency, per_megabyte = np.linalg.lstsq(terms, np.ones_like(times), rcond=None)[0] ** (1 / power)
        return Link(float(latency), float(1e3 / per_megabyte), float(power))

    def misfit(link: Link) -> float:
        return sum((link.microseconds(t.nbytes) / t.microseconds - 1) ** 2 for t in timings)

    return min(map(solve, POWERS), key=misfit)
