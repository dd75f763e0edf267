"""The inputs that have broken experts' kernels. Those that can kill a process come last."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from moelab.testing.case import (
    BASIC,
    CONVENTION,
    CORE,
    EXTRA,
    GRADIENTS,
    OPTIONAL,
    PLAIN,
    Case,
    Names,
    report,
    select,
)
from moelab.testing.experts import AXES, ExpertsJudge
from moelab.testing.problem import LAYOUTS, Problem
from moelab.testing.report import Report

EDGES = (15, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257)


def check_experts(fn: Any, *, only: Names | None = None, skip: Names = (), **settings: Any) -> Report:
    """Try `fn` on every case, and return a table of what passed and the smallest inputs that did not.

    `fn` is a `moelab.Backend`, a built-in backend's name, or a function of
    (x [T,H], gate_up [E,2I,H], down [E,H,I], ids [T,K], weights [T,K]) that returns [T,H].

    only, skip: names of cases to run, or to leave out, with * as a wildcard.
    device="cpu", dtype=torch.float32, ids_dtype=torch.int64: of the inputs. The routing weights are fp32.
    hidden=128, width=256, num_experts=8, top_k=2, tokens=37: the sizes of all but a few cases.
    max_tokens=1024: leave out larger inputs, for a slow function.
    activation="swiglu", interleaved=False: what `fn` computes, as in `run_experts`.
    bias=False: whether `fn` also takes gate_up_bias [E,2I] and down_bias [E,H].
    large=False: add a case with offsets past 2^31, for a GPU with about 25 GB free.
    tolerance: the relative error allowed in each row. By default it follows `dtype`.
    strict=False: count limits as failures.
    seed=0: for the inputs. torch's own generators are left as they were.
    """
    judge = ExpertsJudge(**settings)
    sizes = f"H={judge.hidden}, I={judge.width}, E={judge.num_experts}, K={judge.top_k}"
    cases = select(_cases(judge, judge.is_backend(fn)), only, skip)
    return report(fn, judge, cases, skip, f"{judge.activation}, {sizes}")


def experts_cases(
    *, only: Names | None = None, skip: Names = (), backend: bool = False, **settings: Any
) -> list[Case]:
    """The cases of `check_experts`, for `pytest.mark.parametrize`. Call each with the function.

    `backend` adds those that only a `moelab.Backend` can take.
    """
    return select(_cases(ExpertsJudge(**settings), backend), only, skip)


def _cases(judge: ExpertsJudge, backend: bool) -> list[Case]:
    y, dy = _Inputs(judge, backward=False), _Inputs(judge, backward=True)

    def case(name: str, level: str, problems: Any, about: str, probe: Any = judge.right, **more: Any) -> Case:
        return Case(name, about, level, probe, problems, judge, **more)

    def back(name: str, *rest: Any) -> Case:
        return case(f"{GRADIENTS}: {name}", *rest)

    promised = CORE if backend else EXTRA  # a Backend that does not promise it declines
    cases = [
        case(PLAIN, BASIC, y.plain, "Random tokens and routing."),
        case("few tokens", CORE, y.few, "One token, and two."),
        case("empty experts", CORE, y.empty, "The first, last and other experts get no token."),
        case("tile edges", CORE, y.edges, "An expert's rows end at, and one past, a power of two."),
        case("unwritten memory", CORE, y.ragged, "All that torch allocates starts as NaN.", judge.written),
        case("inputs unchanged", CORE, y.plain, "No input is written to.", judge.unchanged),
        case("NaN rows", CORE, y.nan_row, "A NaN token stays NaN, and spoils no other."),
        case("NaN in idle experts", CONVENTION, y.nan_expert, "An expert that gets no token is not read."),
        case("same bits", OPTIONAL, y.crowded, "Every call gives the same bits.", judge.repeatable),
        case("batch invariance", promised, y.batch, "A token alone gets the same bits.", judge.invariant),
        case("odd counts", OPTIONAL, y.odd_counts, "E=11 with K=3, K=E, and a single expert."),
        case(GRADIENTS, CORE, dy.plain, "Of x, the routing weights, the matrices and any biases."),
        back("few tokens", CORE, dy.few, "One token, and two."),
        back("empty experts", CORE, dy.empty, "An expert with no token gets exact zeros.", judge.written),
        back("tile edges", CORE, dy.edges, "The rest of a tile is not summed in.", judge.written),
        back("zero weights", CORE, dy.zero_weights, "A routing weight of 0 has a gradient."),
        back("inputs unchanged", CORE, dy.plain, "Nor is the output's gradient written to.", judge.unchanged),
        back("NaN rows", CORE, dy.nan_row, "A NaN gradient reaches only its token's experts."),
        back("same bits", OPTIONAL, dy.crowded, "Every call gives the same bits.", judge.repeatable),
    ]
    risky: list[tuple[str, str, Callable[[_Inputs], Iterable[Problem]], str]] = [
        ("row strides", OPTIONAL, _Inputs.padded, "Each input is a slice of a wider tensor."),
        ("transposed weights", OPTIONAL, _Inputs.transposed, "The matrices are transposed views."),
        ("repeated ids", CONVENTION, _Inputs.repeated, "A token names an expert twice; the weights add."),
        ("no tokens", OPTIONAL, _Inputs.nothing, "T=0."),
        ("any strides", OPTIONAL, _Inputs.strided, "Column-major, stepped, unaligned and broadcast."),
        ("odd widths", OPTIONAL, _Inputs.odd_widths, "H and I are each one larger."),
        ("skipped ids", CONVENTION, _Inputs.skipped, "Ids outside [0,E) add nothing, whatever their weight."),
    ]
    if judge.large:
        about = "These tokens repeated to T=40,000, with K=8 and H=7168."
        cases.append(case("offsets past 2^31", OPTIONAL, y.large, about, judge.tiled, shrinks=False))
    if backend:
        cases.append(case("out buffer", CORE, y.plain, "It fills a strided `out`.", judge.into_buffer))
        risky.insert(0, ("no slots", CORE, _Inputs.no_slots, "K=0."))
        risky.insert(0, ("narrow ids", CORE, _Inputs.narrow, "int32, int8 and uint8 ids; fp16 weights."))
    for name, level, problems, about in risky:
        probe = judge.written if name in ("no slots", "no tokens", "skipped ids") else judge.right
        cases.append(case(name, level, functools.partial(problems, y), about, probe))
        cases.append(back(name, level, functools.partial(problems, dy), about, probe))
    return cases


class _Inputs:
    """Each public method gives one case's problems, smallest first."""

    def __init__(self, judge: ExpertsJudge, backward: bool) -> None:
        self.judge, self.backward = judge, backward
        self.T, self.K, self.E = judge.tokens, judge.top_k, judge.num_experts

    def _choose(self, tokens: int, top_k: int = 0, among: Iterable[int] | None = None) -> Tensor:
        experts = torch.tensor(list(range(self.E) if among is None else among))
        return experts[torch.rand(tokens, len(experts)).argsort(dim=1)[:, : top_k or self.K]]

    def _make(self, ids: Tensor, experts: int = 0, hidden: int = 0, width: int = 0) -> Problem:
        judge, (tokens, top_k) = self.judge, ids.shape
        E, H, I = experts or self.E, hidden or judge.hidden, width or judge.width
        rows = I if judge.activation == "relu2" else 2 * I

        def normal(*shape: int, scale: float = 1) -> Tensor:
            return torch.randn(shape, dtype=torch.float32).mul_(scale).to(judge.dtype)

        # The clamps should bite, but not where rounding across one would gain or lose its whole slope.
        loud = judge.activation == "swiglu_clamped" and not (self.backward and judge.dtype.itemsize == 2)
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

    def _usual(self) -> Problem:
        return self._make(self._choose(self.T))

    def plain(self) -> Iterator[Problem]:
        yield self._usual()

    def few(self) -> Iterator[Problem]:
        return (self._make(self._choose(tokens)) for tokens in (1, 2))

    def empty(self) -> Iterator[Problem]:
        spread = sorted(range(self.E), key=lambda e: (e in (0, self.E - 1), e % 2 == 0))
        yield self._make(self._choose(self.T, among=spread[: min(self.K, self.E - 1)]))

    def edges(self) -> Iterator[Problem]:
        whole = self._make(self._choose(1).repeat(EDGES[-1], 1))
        yield from (whole.keep("T", range(rows)) for rows in EDGES)
        yield self._make(self._choose(700))  # every expert ends somewhere else

    def ragged(self) -> Iterator[Problem]:
        yield from self.plain()
        yield from self.empty()

    def nan_row(self) -> Iterator[Problem]:
        problem = self._make(self._choose(max(self.T, 2)))
        problem["grad" if self.backward else "x"][len(problem["x"]) // 2, 3] = torch.nan
        yield problem

    def nan_expert(self) -> Iterator[Problem]:
        yield from map(self._spoil_idle, self.empty())

    def zero_weights(self) -> Iterator[Problem]:
        problem = self._usual()
        problem["weights"][::2, 0] = 0
        yield problem

    def crowded(self) -> Iterator[Problem]:
        """Two numbers add to the same bits in either order, so K is raised."""
        tokens = min(256, self.judge.max_tokens) if self.judge.device.type == "cuda" else self.T
        yield self._make(self._choose(tokens, max(self.K, 8)))

    def batch(self) -> Iterator[Problem]:
        yield self._make(self._choose(min(256, self.judge.max_tokens)))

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
        yield self._usual().laid_out("padded rows")

    def transposed(self) -> Iterator[Problem]:
        yield self._usual().laid_out("transposed", "gate_up", "down")

    def strided(self) -> Iterator[Problem]:
        return map(self._usual().laid_out, LAYOUTS[1:])

    def repeated(self) -> Iterator[Problem]:
        ids = self._choose(self.T, max(self.K, 2))
        ids[::2, -1] = ids[::2, 0]
        ids[-1] = int(ids[-1, 0])
        yield self._make(ids)

    def nothing(self) -> Iterator[Problem]:
        yield self._make(self._choose(0))

    def no_slots(self) -> Iterator[Problem]:
        yield self._make(self._choose(3)[:, :0])

    def odd_widths(self) -> Iterator[Problem]:
        yield self._make(self._choose(self.T), hidden=self.judge.hidden + 1, width=self.judge.width + 1)

    def skipped(self) -> Iterator[Problem]:
        """-1 and E come first: they point into the margins, where a far id could end the process."""
        for id_ in (-1, self.E):
            problem = self._make(self._choose(1))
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
