"""How a routing function is called, and what its answer must be."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moelab.checks import FLOATS, INTEGERS, check_flags
from moelab.layer.route import check_options
from moelab.reference.routers import route, weigh
from moelab.report import one_line
from moelab.testing.judge import TOLERANCES, Fault, Judge, Outputs, Raised, differentiate, form
from moelab.testing.problem import Move, Problem, show, without

AXES = {"logits": "TE", "selection_bias": "E", "grad": "TE"}  # a weight's gradient goes by its expert


@dataclass(frozen=True, kw_only=True)
class RoutingJudge(Judge):
    score: str = "softmax"
    normalize: bool = True
    selection_bias: bool = False
    groups: int = 1
    top_groups: int | None = None
    scale: float = 1.0

    subject = "Routing"

    def __post_init__(self) -> None:
        super().__post_init__()
        options = (self.score, self.normalize, self.groups, self.top_groups, self.scale)
        check_options(self.num_experts, self.top_k, *options)
        check_flags(selection_bias=self.selection_bias)
        self.check_memory(self.num_experts)

    def check_function(self, fn: Any) -> None:
        if isinstance(fn, type) or not callable(fn):
            raise TypeError(f"fn must be a function of (logits, top_k), got {one_line(repr(fn))}")

    def evaluate(self, fn: Any, inputs: dict[str, Any], meanwhile: Callable[[], object] = tuple) -> Outputs:
        logits = inputs["logits"].requires_grad_("grad" in inputs)
        result = fn(*(value for name, value in inputs.items() if name != "grad"))
        meanwhile()
        shape = (len(logits), inputs["top_k"])
        integers, floats = _entries(result, shape, INTEGERS), _entries(result, shape, FLOATS)
        if len(floats) > 1 and shape == logits.shape:  # at K = E, logits and scores look like weights
            floats = [at for at in self._weight_entries(fn) if at in floats]
        if not integers or not floats:
            raise Raised(
                f"Returned {form(result)}, where ids and weights of shape {list(shape)} are expected."
            )
        if len(floats) > 1:
            raise Raised(
                f"Entries {floats} of its result could each be the weights. Return only the one meant."
            )
        ids, weights = result[integers[0]].long(), result[floats[0]]
        got = {"ids": ids, "weights": weights}
        if "grad" in inputs:
            grad = inputs["grad"].gather(1, ids.clamp(0, logits.shape[1] - 1))
            got |= differentiate(weights, {"logits": logits}, grad)
        return got

    def _weight_entries(self, fn: Any) -> list[int]:
        """Where the result has floats [T,K] when K < E."""
        logits = torch.zeros(self.tokens, self.num_experts, dtype=self.dtype, device=self.device)
        top_k = min(self.top_k, self.num_experts - 1)
        bias = [logits[0].float()] if self.selection_bias else []
        return _entries(fn(logits, top_k, *bias), (self.tokens, top_k), FLOATS)

    def verify(self, problem: Problem, got: Outputs) -> None:
        """Any order will do, and so will any choice that is best to within rounding."""
        ids, want = got["ids"], self._choose(problem)
        self._distinct(problem, ids)
        others = self._choose(problem, self._favour(problem, ids)).sort().values != ids.sort().values
        _refuse(others.any(dim=1), "got experts {}, not {}", ids, want)
        self._weights(problem, got)

    def _weights(self, problem: Problem, got: Outputs) -> None:
        ids, logits = got["ids"], self._wide(problem)
        with torch.enable_grad():
            weights = weigh(logits.requires_grad_(), ids, self.score, self.normalize, self.scale)
        least = torch.finfo(self.dtype).tiny / self.allowed  # below which a weight may be flushed to zero
        self.compare("weight", got["weights"], weights.detach(), "token, slot", least)
        if "grad" in problem.values:
            grad = problem["grad"].double().gather(1, ids)
            (right,) = torch.autograd.grad(weights, logits, grad)
            terms = (weights.detach() * grad).norm(dim=1).clamp(min=least)
            self.compare("gradient of logits", got["gradient of logits"], right, "token", terms)

    def contained(self, fn: Any, problem: Problem) -> None:
        """A row with NaN or +inf may get any weights, but its ids will be used as addresses."""
        got = self.call(fn, problem.place(self.device))
        self._distinct(problem, got["ids"])
        bad = ~problem["logits"].amax(dim=1, keepdim=True).isfinite()
        ids = self._choose(problem)
        weights = weigh(self._wide(problem), ids, self.score, self.normalize, self.scale)
        self.verify(
            problem, {"ids": ids.where(bad, got["ids"]), "weights": weights.where(bad, got["weights"])}
        )

    def finite(self, fn: Any, problem: Problem) -> None:
        got = self.call(fn, problem.place(self.device))
        self._distinct(problem, got["ids"])
        got["weights"][problem["logits"].isnan().any(dim=1)] = 0  # these should be NaN
        for name, t in got.items():
            _refuse(~t.isfinite().all(dim=1), f"got {name} {{}}", t)

    def ordered(self, fn: Any, problem: Problem) -> None:
        ids = self.call(fn, problem.place(self.device))["ids"]
        self._distinct(problem, ids)
        value, slack = (t.gather(1, ids) for t in self._values(problem))
        rises = (value.diff(dim=1) > slack[:, 1:]).any(dim=1)
        _refuse(rises, "got experts {}, where best first is {}", ids, self._choose(problem))

    def exact(self, fn: Any, problem: Problem) -> None:
        got, want = self.call(fn, problem.place(self.device)), self._choose(problem)
        _refuse((got["ids"] != want).any(dim=1), "got experts {}, where moelab gives {}", got["ids"], want)
        self.verify(problem, got)

    def ranked(self, fn: Any, problem: Problem) -> None:
        """As `exact`, but equal logits may change places."""
        got, want = self.call(fn, problem.place(self.device)), self._choose(problem)
        self._distinct(problem, got["ids"])
        ours, right = (problem["logits"].gather(1, ids) for ids in (got["ids"], want))
        differ = ~torch.isclose(ours, right, rtol=0, atol=0, equal_nan=True)
        _refuse(differ.any(dim=1), "got experts {}, where moelab gives {}", got["ids"], want)
        self._weights(problem, got)

    def precise(self, fn: Any, problem: Problem) -> None:
        replace(self, tolerance=min(self.allowed, TOLERANCES[torch.float32])).right(fn, problem)

    def moves(self) -> list[Move]:
        experts = [functools.partial(_fewer_experts, run) for run in (256, 64, 16, 4, 2, 1)]
        return [_lower_top_k, *(experts if self.groups == 1 else []), _rounder]

    def _wide(self, problem: Problem) -> Tensor:
        """The logits in float64, with +inf as the largest number of the dtype that scores them."""
        largest = torch.finfo(torch.promote_types(self.dtype, torch.float32)).max
        return problem["logits"].double().clamp(max=largest)

    def _choose(self, problem: Problem, favoured: Tensor | None = None) -> Tensor:
        bias = problem.values.get("selection_bias")
        if favoured is not None:
            bias = favoured if bias is None else favoured + bias
        options: dict[str, Any] = dict(score=self.score, groups=self.groups, top_groups=self.top_groups)
        return route(problem["logits"].double(), problem["top_k"], selection_bias=bias, **options).ids

    def _favour(self, problem: Problem, ids: Tensor) -> Tensor:
        """[T,E]: the rounding error most favourable to `ids`, as a bias.

        It raises the chosen experts, and lowers each unused group that has an expert above one of them.
        """
        value, slack = self._values(problem)
        chosen = torch.zeros_like(value, dtype=torch.bool).scatter(1, ids, True)
        rival = value > value.gather(1, ids).amin(dim=1, keepdim=True)
        used, rivals = (t.unflatten(1, (self.groups, -1)).any(dim=2) for t in (chosen, rival))
        dropped = (rivals & ~used).repeat_interleave(value.shape[1] // self.groups, dim=1)
        return slack * chosen - slack * dropped

    def _values(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """[T,E] each: what the experts are ranked by, and how far rounding may move it."""
        logits = self._wide(problem)
        every = torch.arange(logits.shape[1], device="cpu").expand(logits.shape)
        scores = weigh(logits, every, self.score, False, 1.0)
        value = scores + problem.values.get("selection_bias", 0)
        rounding = self.allowed / 2 * scores + 2**-22 * value.abs().nan_to_num(0, 0)
        return value, rounding + torch.finfo(self.dtype).tiny

    def _distinct(self, problem: Problem, ids: Tensor) -> None:
        experts = problem.sizes["E"]
        _refuse(((ids < 0) | (ids >= experts)).any(dim=1), f"got ids {{}}, outside [0,{experts})", ids)
        _refuse((ids.sort().values.diff(dim=1) == 0).any(dim=1), "got an expert twice: {}", ids)


def _entries(result: object, shape: tuple[int, int], dtypes: tuple[torch.dtype, ...]) -> list[int]:
    parts = enumerate(result if isinstance(result, tuple | list) else ())
    return [at for at, t in parts if isinstance(t, Tensor) and t.shape == shape and t.dtype in dtypes]


def _refuse(wrong: Tensor, message: str, *tensors: Tensor) -> None:
    if wrong.any():
        token = int(wrong.nonzero()[0])
        raise Fault(
            f"Token {token} {message.format(*(one_line(show(t[token])) for t in tensors))}.", *tensors
        )


def _lower_top_k(problem: Problem) -> Iterator[Problem]:
    return (problem.but(top_k=k) for k in (1, 2, 3, 4) if k < problem["top_k"])


def _fewer_experts(run: int, problem: Problem) -> Iterator[Problem]:
    return (smaller for smaller in without("E", run, problem) if smaller.sizes["E"] >= problem["top_k"])


def _rounder(problem: Problem) -> Iterator[Problem]:
    for name in ("logits", "selection_bias"):
        if name in problem.values and problem[name].nan_to_num().frac().any():
            yield problem.but(**{name: problem[name].round() + 0})
