"""The logits that have broken routers."""

import functools
from collections.abc import Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from moelab._compat import interpreting
from moelab.report import Report
from moelab.testing.case import BASIC, CONVENTION, CORE, EXTRA, GRADIENTS, OPTIONAL, PLAIN, Case, CaseResult
from moelab.testing.problem import LAYOUTS, Problem
from moelab.testing.routing import AXES, RoutingJudge
from moelab.testing.suite import Names, run_cases, select

TIES = [[1, 3, 3, 3], [0, 0, 0, 0], [-0.0, 0.0, -0.0, 0.0], [-1, 0.0, -0.0, 0.0]]
NANS = [[0, 1, 2, 3], [nan] * 4, [nan, 2, 1, 0], [-nan, -inf, 1, nan], [3, 1, 0, 2]]
INFINITE = [[0, 1, 2, 3], [inf, -inf, inf, -inf], [-inf] * 4, [3, 1, 0, 2]]
SATURATED = [[30, 50, 40, 500], [-400, 0, -500, -300]]
LEVELS = [[z + 0.5, z - 0.5, z + 1.5, z - 2] for z in (-600, -120, -88, -40, -17, -5, 0, 17, 40, 90)]


def check_routing(fn: Any, *, only: Names = None, skip: Names = None, **settings: Any) -> Report[CaseResult]:
    """Try `fn` on every case, and return a table of what passed and the smallest inputs that did not.

    `fn` takes (logits [T,E], top_k), and returns a tuple with ids and weights, each [T,K], in either order.

    score="softmax", normalize=True, groups=1, top_groups=None, scale=1.0: what `fn` computes, as in `route`.
    selection_bias=False: whether `fn` takes an fp32 bias [E] as its third argument.
    only, skip, device, dtype, num_experts, top_k, tokens, max_tokens, tolerance, strict, isolate and seed are
    as in `check_experts`.
    """
    judge = RoutingJudge.of({"isolate": interpreting()} | settings)
    recipe = f"{judge.score}, normalize={judge.normalize}, E={judge.num_experts}, K={judge.top_k}"
    return run_cases(fn, judge, select(_cases(judge), only, skip), skip, recipe)


def routing_cases(*, only: Names = None, skip: Names = None, **settings: Any) -> list[Case]:
    """The cases of `check_routing`, for `pytest.mark.parametrize`. Call each with the function."""
    return select(_cases(RoutingJudge.of(settings)), only, skip)


def _cases(judge: RoutingJudge) -> list[Case]:
    z = _Inputs(judge)
    case = functools.partial(Case, judge)

    def rows(*patterns: Any) -> Any:
        return lambda: [z.patterned(*patterns)]

    expects = (
        f"It is given (logits, top_k{', selection_bias' * judge.selection_bias}) and judged by "
        f"score={judge.score!r}, normalize={judge.normalize} and scale={judge.scale:g}."
    )
    cases = [
        case(PLAIN, BASIC, z.plain, "Random logits.", advice=expects),
        case("small batches", CORE, z.small, "3, 4, 7 and 8 tokens."),
        case("tile edges", CORE, z.edges, "One token, and one past each power of two."),
        case("many tokens", CORE, lambda: [z.random(judge.max_tokens)], "T=max_tokens."),
        case("unwritten memory", CORE, z.plain, "All that torch allocates starts as NaN.", judge.written),
        case("inputs unchanged", CORE, z.plain, "No input is written to.", judge.unchanged),
        case("held result", CONVENTION, z.several, "A later call leaves it alone.", judge.held),
        case("best first", CONVENTION, z.plain, "Each token's ids run from best to worst.", judge.ordered),
        case("ties", CORE, rows(*TIES), "Equal logits give distinct experts, all among the best."),
        case("tie order", CONVENTION, rows(*TIES), "A tie goes to the lower id.", judge.exact),
        case(
            "same bits", CORE, z.crowded, "Every call gives the same bits, ties included.", judge.repeatable
        ),
        case("batch invariance", EXTRA, z.plain, "A token alone gets the same bits.", judge.invariant),
        case("large logits", CORE, rows(*SATURATED), "Logits of 500 do not overflow."),
        case("dominant logit", CORE, z.dominant, "The ids stay distinct when all scores but one are 0."),
        case(
            "saturated scores",
            CONVENTION,
            rows(*SATURATED),
            "Scores that round alike rank by logit.",
            judge.ranked,
        ),
        case("underflow", CORE, rows([-120] * 4), "Scores that are all 0 do not give 0/0.", judge.finite),
        case("exact weights", CONVENTION, rows([-120] * 4, *LEVELS), "No epsilon or underflow bends them."),
        case("masked experts", CORE, z.masked, "Experts at -inf lose to all others."),
    ]
    if judge.dtype.itemsize == 2:
        cases.append(
            case("fp32 scores", CONVENTION, z.plain, "Narrow logits are scored in fp32.", judge.precise)
        )
    if judge.selection_bias:
        cases.append(case("bias precision", CORE, z.fine_bias, "A bias of 7.01 beats one of 7.00."))
        cases.append(case("negative scores", CORE, z.low_bias, "Biased scores below 0 beat what is masked."))
    if judge.groups == 1:
        cases.append(case("odd counts", OPTIONAL, z.odd_counts, "E=11 with K=3, K=E, and a single expert."))
    return [
        *cases,
        case(GRADIENTS, CORE, z.backward, "Of the weights, with respect to the logits."),
        case(f"{GRADIENTS}: NaN rows", CONVENTION, z.hard_backward, "They stay finite.", judge.finite),
        case("many experts", OPTIONAL, z.many_experts, "E=256 with K=8, and E=384 with K=10."),
        case("row strides", OPTIONAL, z.padded, "The logits are a slice of a wider tensor."),
        case("NaN rows", OPTIONAL, rows(*NANS), "Ids stay valid, and other rows right.", judge.contained),
        case("infinite rows", OPTIONAL, rows(*INFINITE), "Likewise for +inf, and all -inf.", judge.contained),
        case(
            "NaN order",
            CONVENTION,
            rows(*NANS, *INFINITE),
            "A NaN ranks last, and spoils its token.",
            judge.ranked,
        ),
        case("no tokens", OPTIONAL, lambda: [z.random(0)], "T=0."),
        case("any strides", OPTIONAL, z.strided, "Column-major, stepped, unaligned and broadcast."),
    ]


class _Inputs:
    def __init__(self, judge: RoutingJudge) -> None:
        self.judge, self.T, self.K, self.E = judge, judge.tokens, judge.top_k, judge.num_experts
        self.open = self.E // judge.groups * (judge.top_groups or judge.groups)  # experts in the kept groups

    def _make(self, logits: Tensor, bias: Tensor, top_k: int = 0) -> Problem:
        values = {"logits": logits.to(self.judge.dtype), "top_k": top_k or self.K}
        return Problem(values | ({"selection_bias": bias.float()} if self.judge.selection_bias else {}), AXES)

    def random(self, tokens: int, experts: int = 0, top_k: int = 0) -> Problem:
        experts = experts or self.E
        return self._make(2 * torch.randn(tokens, experts), 0.2 * torch.randn(experts), top_k)

    def patterned(self, *patterns: list[float]) -> Problem:
        """Each pattern repeats along a row. Groups that should be dropped, the first ones, lie far below."""
        logits = torch.tensor(patterns, dtype=torch.float32)[:, torch.arange(self.open) % 4]
        low = logits.nan_to_num(inf, inf, -inf).amin(dim=1, keepdim=True) - 16
        low = low.where(low < inf, nan).expand(-1, self.E - self.open)
        return self._make(torch.cat([low, logits], dim=1), torch.zeros(self.E))

    def plain(self) -> Iterator[Problem]:
        yield self.random(self.T)

    def several(self) -> Iterator[Problem]:
        yield self.random(max(self.T, 2))

    def small(self) -> Iterator[Problem]:
        return map(self.random, (3, 4, 7, 8))

    def many_experts(self) -> Iterator[Problem]:
        groups = self.judge.groups
        for experts, top_k in ((256, 8), (384, 10)):
            size = max(-(-experts // groups), 2)
            yield self.random(self.T, size * groups, min(top_k, size * (self.judge.top_groups or groups)))

    def dominant(self) -> Iterator[Problem]:
        """A search among zeros ends at the first id or at the last, so each of those is the large one."""
        logits = torch.randn(4, self.E)
        logits[:2, 0] = logits[2:, -1] = torch.tensor([200, 1000])
        yield self._make(logits, torch.zeros(self.E))

    def edges(self) -> Iterator[Problem]:
        return map(self.random, (1, 2, 16, 17, 33, 65, 129, 257, 1024))

    def crowded(self) -> Iterator[Problem]:
        problem = self.random(self.T)
        yield problem.but(logits=problem["logits"].round())

    def masked(self) -> Iterator[Problem]:
        problem = self.patterned([-3, -1, -2, -4], [2, 0, 1, 3])
        spare = min(self.open - self.K, self.E // self.judge.groups - 2 if self.judge.groups > 1 else self.E)
        problem["logits"][:, self.E - spare :] = -inf
        yield problem

    def fine_bias(self) -> Iterator[Problem]:
        for first in (0, self.E - self.K):  # one of which no tie order would choose
            bias = torch.full((self.E,), 7.0)
            bias[first : first + self.K] = 7.01
            yield self._make(torch.full((1, self.E), -3.0), bias)

    def low_bias(self) -> Iterator[Problem]:
        yield self._make(torch.zeros(1, self.E), torch.linspace(-1.1, -1.5, self.E))

    def odd_counts(self) -> Iterator[Problem]:
        return (self.random(self.T, *sizes) for sizes in ((1, 1), (11, 3), (11, 11)))

    def backward(self) -> Iterator[Problem]:
        yield self.random(self.T).but(grad=torch.randn(self.T, self.E).to(self.judge.dtype))

    def hard_backward(self) -> Iterator[Problem]:
        problem = self.patterned([nan, 1, 0, -inf], [-inf] * 4, [-200, -201, -300, 200])
        yield problem.but(grad=torch.randn_like(problem["logits"]))

    def padded(self) -> Iterator[Problem]:
        yield self.random(self.T).laid_out("padded rows")

    def strided(self) -> Iterator[Problem]:
        return map(self.random(self.T).laid_out, LAYOUTS[1:])
