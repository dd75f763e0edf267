"""The inputs that have broken experts' kernels."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from moelab.testing.experts import AXES, ExpertsJudge
from moelab.testing.problem import LAYOUTS, Problem

EDGES = (15, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257)
BIASES = ("gate_up_bias", "down_bias")


class Inputs:
    """Each public method gives one case's problems, smallest first."""

    def __init__(self, judge: ExpertsJudge, backward: bool) -> None:
        self.judge, self.backward = judge, backward
        self.T, self.K, self.E = judge.tokens, judge.top_k, judge.num_experts
        # 16-bit gradient cases stay inside the clamps: rounding across one would change its whole slope.
        self.gentle = judge.activation == "swiglu_clamped" and backward and judge.dtype.itemsize == 2

    def _choose(self, tokens: int, top_k: int = 0, among: Iterable[int] | None = None) -> Tensor:
        experts = torch.tensor(list(range(self.E) if among is None else among))
        return experts[torch.rand(tokens, len(experts)).argsort(dim=1)[:, : top_k or self.K]]

    def _make(self, ids: Tensor, experts: int = 0, hidden: int = 0, width: int = 0) -> Problem:
        judge, (tokens, top_k) = self.judge, ids.shape
        E, H, I = experts or self.E, hidden or judge.hidden, width or judge.width
        rows = I if judge.activation == "relu2" else 2 * I

        def normal(*shape: int, scale: float = 1) -> Tensor:
            return torch.randn(shape, dtype=torch.float32).mul_(scale).to(judge.dtype)

        loud = judge.activation == "swiglu_clamped" and not self.gentle
        values = {
            "x": normal(tokens, H, scale=6 if loud else 1),
            "gate_up": normal(E, rows, H, scale=H**-0.5),
            "down": normal(E, H, I, scale=I**-0.5),
            "ids": ids.to(judge.ids_dtype),
            "weights": (0.5 + torch.rand(tokens, top_k, dtype=torch.float32)) / max(top_k, 1),
        }
        if judge.bias:
            values |= {"gate_up_bias": normal(E, rows), "down_bias": normal(E, H)}
        return Problem(values | ({"grad": normal(tokens, H)} if self.backward else {}), AXES)

    def _random(self, tokens: int) -> Problem:
        return self._make(self._choose(tokens))

    def plain(self) -> Iterator[Problem]:
        yield self._random(self.T)

    def few(self) -> Iterator[Problem]:
        return map(self._random, (1, 2))

    def several(self) -> Iterator[Problem]:
        yield self._random(max(self.T, 2))

    def small(self) -> Iterator[Problem]:
        whole = self._random(8)
        return (whole.keep("T", range(tokens)) for tokens in (3, 4, 7, 8))

    def many_tokens(self) -> Iterator[Problem]:
        yield self._random(self.judge.max_tokens)

    def many_experts(self) -> Iterator[Problem]:
        """At no more than the default widths, since so many of a real model's matrices would not fit."""
        widths = min(self.judge.hidden, ExpertsJudge.hidden), min(self.judge.width, ExpertsJudge.width)
        # In a torch loop's backward, each expert makes a gradient as large as all the matrices.
        slow = self.backward and self.judge.device.type == "cpu"
        for experts, top_k in [(32, 8)] if slow else [(32, 8), (264, 10)]:
            ids = self._choose(self.T, top_k, range(experts))
            ids[0] = torch.arange(experts - top_k, experts)
            yield self._make(ids, experts, *widths)

    def loud(self) -> Iterator[Problem]:
        """One channel of each token drives its gates to 120: exp overflows fp32, and 120^2 fits fp16.

        Only one, because large terms that cancel would make correct kernels differ from the oracle.
        """
        problem = self._random(self.T)
        if not self.gentle:
            channel = torch.arange(self.T) % self.judge.hidden
            reach = problem["gate_up"][problem["ids"].long(), :, channel[:, None]].abs().amax(dim=(1, 2))
            problem["x"][torch.arange(self.T), channel] = 120 / reach
        yield problem.but(grad=problem["grad"] / 256) if self.backward else problem

    def quiet_and_loud(self) -> Iterator[Problem]:
        yield from self.plain()
        yield from self.loud()

    def biased(self) -> Iterator[Problem]:
        """Both biases, each alone, and neither."""
        both = self._random(self.T)
        for absent in ((), BIASES[:1], BIASES[1:], BIASES):
            yield Problem({name: t for name, t in both.values.items() if name not in absent}, AXES)

    def quantizable(self) -> Iterator[Problem]:
        """Widths that fill a block, matrices whose scales all differ, and tokens that FP8 holds exactly."""
        hidden, width = (-(-size // 32) * 32 for size in (self.judge.hidden, self.judge.width))
        problem = self._make(self._choose(self.T), hidden=hidden, width=width)
        for matrices in (problem["gate_up"], problem["down"]):
            for axis, size in enumerate(matrices.shape):
                matrices.movedim(axis, -1).mul_(torch.linspace(0.5, 1.5, size))
        problem["x"].mul_(2).round_().clamp_(-7, 7).div_(2)[:, ::128] = 3.5  # 448 / 2^7
        yield problem

    def empty(self) -> Iterator[Problem]:
        spread = sorted(range(self.E), key=lambda e: (e in (0, self.E - 1), e % 2 == 0))
        yield self._make(self._choose(self.T, among=spread[: min(self.K, self.E - 1)]))

    def edges(self) -> Iterator[Problem]:
        whole = self._make(self._choose(1).repeat(EDGES[-1], 1))
        yield from (whole.keep("T", range(rows)) for rows in EDGES)
        yield self._random(700)  # every expert ends somewhere else

    def ragged(self) -> Iterator[Problem]:
        yield from self.plain()
        yield from self.empty()

    def nan_row(self) -> Iterator[Problem]:
        (problem,) = self.several()
        problem["grad" if self.backward else "x"][len(problem["x"]) // 2, 3] = torch.nan
        yield problem

    def nan_expert(self) -> Iterator[Problem]:
        yield from map(self._spoil_idle, self.empty())

    def zero_weights(self) -> Iterator[Problem]:
        problem = self._random(self.T)
        problem["weights"][::2, 0] = 0
        yield problem

    def crowded(self) -> Iterator[Problem]:
        """Two numbers add to the same bits in either order, so K is raised."""
        tokens = min(256, self.judge.max_tokens) if self.judge.device.type == "cuda" else self.T
        yield self._make(self._choose(tokens, max(self.K, 8)))

    def batch(self) -> Iterator[Problem]:
        yield self._random(min(256, self.judge.max_tokens))

    def odd_counts(self) -> Iterator[Problem]:
        for experts, top_k in ((1, 1), (3, 3), (11, 3)):
            yield self._make(self._choose(self.T, top_k, range(experts)), experts)

    def narrow(self) -> Iterator[Problem]:
        problem = self._make(self._choose(self.T, among=range(min(self.E, 127))))
        for dtype in (torch.int32, torch.int8, torch.uint8):
            yield problem.but(ids=problem["ids"].to(dtype))
        if not self.backward:  # their gradient would be no better than fp16
            yield problem.but(weights=problem["weights"].half())

    def padded(self) -> Iterator[Problem]:
        yield self._random(self.T).laid_out("padded rows")

    def transposed(self) -> Iterator[Problem]:
        yield self._random(self.T).laid_out("transposed", "gate_up", "down")

    def strided(self) -> Iterator[Problem]:
        return map(self._random(self.T).laid_out, LAYOUTS[1:])

    def repeated(self) -> Iterator[Problem]:
        ids = self._choose(self.T, max(self.K, 2))
        ids[::2, -1] = ids[::2, 0]
        ids[-1] = int(ids[-1, 0])
        yield self._make(ids)

    def nothing(self) -> Iterator[Problem]:
        yield self._random(0)

    def no_slots(self) -> Iterator[Problem]:
        yield self._make(self._choose(3)[:, :0])

    def odd_widths(self) -> Iterator[Problem]:
        yield self._make(self._choose(self.T), hidden=self.judge.hidden + 1, width=self.judge.width + 1)

    def skipped(self) -> Iterator[Problem]:
        """-1 and E come first: they point into the margins, where a far id could end the process."""
        for id_ in (-1, self.E):
            problem = self._random(1)
            problem["ids"][0, -1], problem["weights"][0, -1] = id_, 0
            yield problem
        far = 2**32 + 1 if self.judge.ids_dtype == torch.int64 else 2**16 + self.E
        problem = self._make(self._choose(self.T, among=range(1, max(self.E, self.K + 1))))
        ids, weights = problem["ids"].view(-1), problem["weights"].view(-1)
        for start, (id_, weight) in enumerate([(-1, torch.nan), (far, 1), (self.E, torch.inf), (-7, 1)]):
            ids[2 * start + 1 :: 8], weights[2 * start + 1 :: 8] = id_, weight
        for padding in (slice(2, None, 3), slice(None)):  # tokens that have no expert may hold anything
            problem = problem.but(**{name: t.clone() for name, t in problem.values.items()})
            problem["ids"][padding], problem["x"][padding] = -1, torch.nan
            problem.values.get("grad", problem["x"])[padding] = torch.nan
            yield self._spoil_idle(problem)

    def large(self) -> Iterator[Problem]:
        experts = max(self.E, 8)
        yield self._make(self._choose(16, 8, range(experts)), experts, hidden=7168)

    def _spoil_idle(self, problem: Problem) -> Problem:
        idle = ~torch.isin(torch.arange(self.E), problem["ids"])
        for name, t in problem.values.items():
            if AXES[name][0] == "E":
                t[idle] = torch.nan
        return problem
