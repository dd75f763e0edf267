"""What a sampler's arithmetic does to a distribution, computed on the CPU without drawing."""

import dataclasses
import math

import torch
from torch import Tensor

from moelab.checks import check_choice, check_int, check_number, check_tensor
from moelab.host import on_host
from moelab.numerics import counting
from moelab.numerics.arguments import Gaps, as_gaps
from moelab.numerics.exhibits import EXHIBITS, FAST_MATH, Race, RunningSum, exhibit
from moelab.sampling.parameters import MAX_VOCABULARY

OURS = "moelab"
MAX_GAPS, MAX_GAP, MAX_ROWS = 1024, 100, 256


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ReplyCost:
    """Expected numbers of tokens in a reply, by gap: entry n of `exact` and `sampled` is [n, n+1) nats.

    The gap is the distance below the row's top logit, after the temperature. `lost` sums, token by token,
    the draws that an exact sampler makes and this one does not. As many go to other tokens instead.
    """

    name: str
    tokens: int
    temperature: float
    exact: Tensor
    sampled: Tensor
    lost: float

    def beyond(self, gap: int) -> tuple[float, float]:
        """The tokens at least `gap` below the top: from this sampler, and from an exact one."""
        check_int("gap", gap, 0, MAX_GAP)
        return float(self.sampled[gap:].sum()), float(self.exact[gap:].sum())

    def __repr__(self) -> str:
        return f"ReplyCost({self.name!r}: {self.lost:.3g} of {self.tokens:,} tokens go astray)"


@on_host
def sampled_probs(name: str, logits: Tensor) -> Tensor:
    """The probability that sampler `name` really gives each token of one row. [V] float64, on the CPU.

    Args:
        name: One of `EXHIBITS`, or "moelab" for `moelab.sample`.
        logits: [V], with at most 2**20 tokens. -inf masks a token.
    """
    check_choice("name", name, (*EXHIBITS, OURS))
    check_tensor("logits", logits, ("V",))
    _check_rows(name, logits[None])
    return _runs(name, logits.detach().cpu(), torch.ones(len(logits), dtype=torch.int64))


@on_host
def tail_ratio(
    name: str,
    gaps: Gaps,
    *,
    vocab: int = 131_072,
    top: int | None = None,
    log_error: float = 0.0,
) -> Tensor:
    """Sampled over true probability of the tail, at each gap. [G] float64; an exact sampler gives 1.

    The row has `vocab` fp32 logits: 0 at id `top`, and -gap for the tail, which is all the others.

    Args:
        name: One of `EXHIBITS`, or "moelab" for `moelab.sample`.
        gaps: Up to 1,024 numbers from 0 to 100.
        top: By default 777, as in the benchmark, or the last id of a smaller vocabulary.
        log_error: A model of a GPU's fast logarithm, for FlashInfer's exhibits and the exponential race:
            ln u comes out higher by this much, under 2**-24 in size. 0 is IEEE arithmetic, and
            0.85 * 2**-24 an H100.
    """
    check_choice("name", name, (*EXHIBITS, OURS))
    check_int("vocab", vocab, 2, MAX_VOCABULARY)
    top = min(777, vocab - 1) if top is None else top
    check_int("top", top, 0, vocab - 1)
    check_number("log_error", log_error, -0.999 * 2**-24, 0.999 * 2**-24)
    if log_error and name not in FAST_MATH:
        raise ValueError(f"log_error must be 0 except for {', '.join(FAST_MATH)}, got {log_error} for {name}")
    counts = torch.tensor([top, 1, vocab - 1 - top])
    tail = torch.tensor([True, False, True])[counts > 0]
    ratios = []
    for gap in torch.tensor(as_gaps(gaps, MAX_GAPS, 0, MAX_GAP), dtype=torch.float32):
        probs = _runs(name, torch.where(tail, -gap, 0), counts[counts > 0], float(log_error))
        mass = (vocab - 1) * math.exp(-gap)
        ratios.append(float(probs[tail].sum()) * (1 + mass) / mass)
    return torch.tensor(ratios, dtype=torch.float64)


def reply_cost(name: str, logits: Tensor, *, temperature: float = 1.0, tokens: int = 1000) -> ReplyCost:
    """What sampler `name` does to a reply of `tokens` steps, shared evenly among the rows of `logits`.

    Args:
        name: One of `EXHIBITS`, or "moelab" for `moelab.sample`.
        logits: [B,V], 1 to 256 rows. They are divided by `temperature` in fp32, or in fp64 if they are fp64.
    """
    check_choice("name", name, (*EXHIBITS, OURS))
    check_tensor("logits", logits, ("B", "V"))
    check_int("tokens", tokens, 1, 2**53)
    check_number("temperature", temperature, 1e-3, 1e3)
    if not 1 <= len(logits) <= MAX_ROWS:
        raise ValueError(f"logits must have 1 to {MAX_ROWS} rows, got {len(logits)}")
    _check_rows(OURS, logits)
    rows = logits.detach().cpu().to(torch.promote_types(logits.dtype, torch.float32)) / float(temperature)
    _check_rows(name, rows)

    exact = torch.zeros(MAX_GAP + 1, dtype=torch.float64, device="cpu")
    sampled, lost = torch.zeros_like(exact), 0.0
    for row in rows:
        true, drawn = row.double().softmax(0), sampled_probs(name, row)
        gap = (row.max() - row.double()).clamp(max=MAX_GAP).long()
        exact.index_add_(0, gap, true)
        sampled.index_add_(0, gap, drawn)
        lost += float((true - drawn).clamp(min=0).sum())
    steps = int(tokens) / len(rows)
    return ReplyCost(name, int(tokens), float(temperature), exact * steps, sampled * steps, lost * steps)


def _runs(name: str, logits: Tensor, counts: Tensor, log_error: float = 0.0) -> Tensor:
    if name == OURS:
        return counting.ours(logits, counts)
    sampler = exhibit(name)
    if isinstance(sampler, RunningSum):
        return counting.running_sum(sampler, logits, counts)
    return counting.race(sampler.with_log_error(log_error) if log_error else sampler, logits, counts)


def _check_rows(name: str, logits: Tensor) -> None:
    if not 1 <= logits.shape[1] <= MAX_VOCABULARY:
        raise ValueError(f"logits must have 1 to {MAX_VOCABULARY:,} tokens a row, got {logits.shape[1]:,}")
    sampler = None if name == OURS else exhibit(name)
    dtype = sampler.dtype if isinstance(sampler, Race) and not sampler.divides else logits.dtype
    for row, top in enumerate(logits.detach().amax(1).cpu()):
        if not top.to(dtype).isfinite():
            raise ValueError(
                f"logits must have no NaN and a top logit that is finite in {dtype}, "
                f"got {float(top)} in row {row}"
            )
