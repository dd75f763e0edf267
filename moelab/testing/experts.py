"""How an experts function is called, and what its answer must be."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moelab.checks import INTEGERS, check_choice, check_flags, check_int
from moelab.experts import Backend, run_experts
from moelab.experts.backends import BACKENDS, describe_untracked
from moelab.quantized import quantize
from moelab.reference import sum_experts
from moelab.report import one_line
from moelab.routing import Routing
from moelab.testing.judge import (
    PARTLY,
    TOLERANCES,
    Declined,
    Fault,
    Judge,
    Outputs,
    Raised,
    differentiate,
    form,
)
from moelab.testing.problem import Move, Problem, without
from moelab.weights import ACTIVATIONS, ExpertWeights

AXES = {  # in the order of a function's arguments. G counts the rows of gate_up.
    "x": "TH",
    "gate_up": "EGH",
    "down": "EHI",
    "ids": "TK",
    "weights": "TK",
    "gate_up_bias": "EG",
    "down_bias": "EH",
    "grad": "TH",
}
LARGE_TOKENS = 40_000


@dataclass(frozen=True, kw_only=True)
class ExpertsJudge(Judge):
    hidden: int = 128
    width: int = 256
    activation: str = "swiglu"
    bias: bool = False
    interleaved: bool = False
    ids_dtype: torch.dtype = torch.int64
    large: bool = False

    subject = "Experts"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("hidden", self.hidden, 16)  # a shorter row's norm is too much a matter of luck
        check_int("width", self.width, 16)
        self.check_memory(self.hidden)
        check_choice("activation", self.activation, ACTIVATIONS)
        check_flags(bias=self.bias, interleaved=self.interleaved, large=self.large)
        if self.interleaved and self.activation == "relu2":
            raise ValueError("interleaved=True needs a gated activation, got 'relu2'")
        if self.ids_dtype not in INTEGERS[:2]:
            raise TypeError(f"ids_dtype must be torch.int64 or torch.int32, got {self.ids_dtype!r}")

    def check_function(self, fn: Any) -> None:
        if isinstance(fn, str):
            check_choice("fn", fn, BACKENDS)
        elif isinstance(fn, type) or not (callable(fn) or isinstance(fn, Backend)):
            raise TypeError(
                "fn must be a function of (x, gate_up, down, ids, weights), an instance of moelab.Backend "
                f"or a backend's name, got {one_line(repr(fn))}"
            )

    def is_backend(self, fn: Any) -> bool:
        return isinstance(fn, str | Backend)

    def evaluate(self, fn: Any, inputs: dict[str, Any], meanwhile: Callable[[], object] = tuple) -> Outputs:
        given = {name: t for name, t in inputs.items() if name != "grad"}
        leaves = {name: t.requires_grad_() for name, t in given.items() if name != "ids" and "grad" in inputs}
        if self.is_backend(fn):
            weights = self._backend_weights(inputs)
            backend = _backend(fn, inputs["x"], weights)
            options = {name: value for name, value in weights._asdict().items() if name != "dtype"}
            result: Any = run_experts(inputs["x"], _routing(inputs), **options, backend=backend)
        else:
            backend, result = None, fn(*given.values())
            result = result() if callable(result) else result  # as the benchmarks' peers may
        meanwhile()
        y, x = result[0] if isinstance(result, tuple | list) and result else result, inputs["x"]
        if not (isinstance(y, Tensor) and y.is_floating_point() and y.shape == x.shape):
            raise Raised(f"Returned {form(result)}, where floats of shape {list(x.shape)} are expected.")
        try:
            return {"output": y} | (differentiate(y, leaves, inputs["grad"]) if leaves else {})
        except RuntimeError as error:
            if backend is not None and str(error) == describe_untracked(backend):
                raise Declined("No backward: autograd does not track the result.") from error
            raise

    def verify(self, problem: Problem, got: Outputs) -> None:
        exact = {
            name: t.detach().to(self.device, torch.long if name == "ids" else torch.float64)
            for name, t in problem.values.items()
        }
        with torch.set_grad_enabled("grad" in exact):
            want = self.evaluate(lambda *_: self._reference(exact, exact["weights"]), exact)
        for name in filter(got.__contains__, want):
            right, axes = want[name].detach().cpu(), AXES.get(name.removeprefix("gradient of "), "TH")
            if axes == "TK":  # a dot product, which may cancel: judge it by the size of a typical one
                judge = self
                if self.dtype == torch.float64:  # the routing weights, and so their gradient, are still fp32
                    judge = replace(self, tolerance=max(self.allowed, TOLERANCES[torch.float32]))
                judge.compare(name, got[name], right, "token, slot", self._typical(exact) * (right != 0))
            else:
                self.compare(name, got[name], right, "token" if axes[0] == "T" else "expert")
        if missing := [name.removeprefix("gradient of ") for name in want if name not in got]:
            raise Declined(f"{PARTLY} {', '.join(missing)}.")

    def invariant(self, fn: Any, problem: Problem) -> None:
        if isinstance(fn, Backend) and not fn.batch_invariant:
            raise Declined("Its batch_invariant attribute does not promise this.")
        super().invariant(BACKENDS[fn](batch_invariant=True) if isinstance(fn, str) else fn, problem)

    def into_buffer(self, fn: Any, problem: Problem) -> None:
        inputs, (tokens, hidden) = problem.place(self.device), problem["x"].shape
        buffer = inputs["x"].new_full((tokens + 2, 3 * hidden), torch.nan)
        out, weights = buffer[1:-1, hidden:-hidden], self._backend_weights(inputs)
        with self.guarded(), torch.no_grad():
            backend = _backend(fn, inputs["x"], weights)
            if not backend.supports_moe_output_in_alltoall_workspace():
                raise Declined("It does not ask for an `out` buffer.")
            y = backend.run_moe(
                *backend.quantize_input(inputs["x"], weights), _routing(inputs), weights, out=out
            )
        if y is not out:
            raise Fault("It must fill `out`, and return `out` itself.", buffer.cpu())
        self.verify(problem, {"output": out.cpu()})
        if (~buffer.isnan()).sum() != out.numel():
            raise Fault("It wrote beside `out`.", buffer.cpu())

    def tiled(self, fn: Any, problem: Problem) -> None:
        """The problem's tokens over and over. The last copy has the largest offsets, in any order."""
        tokens = problem.sizes["T"]
        with self.guarded(), torch.no_grad():
            inputs = {
                name: t.repeat(-(-LARGE_TOKENS // tokens), 1) if AXES[name][0] == "T" else t
                for name, t in problem.place(self.device).items()
            }
            last = self.evaluate(fn, inputs)["output"][-tokens:].cpu()
        self.verify(problem, {"output": last})

    def moves(self) -> list[Move]:
        """H and I stay, because a kernel may need them aligned or be compiled for each."""
        return [_one_experts_tokens, functools.partial(without, "K", 1), _used_experts, _plainer]

    def _backend_weights(self, inputs: dict[str, Any]) -> ExpertWeights:
        return self._oracle_weights(inputs)

    def _oracle_weights(self, inputs: dict[str, Any]) -> ExpertWeights:
        biases = inputs.get("gate_up_bias"), inputs.get("down_bias")
        return ExpertWeights(inputs["gate_up"], inputs["down"], self.activation, *biases, self.interleaved)

    def _reference(self, inputs: dict[str, Any], weights: Tensor) -> Tensor:
        return sum_experts(inputs["x"], Routing(inputs["ids"], weights), self._oracle_weights(inputs))

    @torch.no_grad()
    def _typical(self, exact: dict[str, Tensor]) -> Tensor:
        """[T,1]: twice the usual size of one routing weight's gradient, since single numbers scatter more."""
        even = torch.ones_like(exact["weights"]) / max(exact["ids"].shape[1], 1) ** 0.5
        y = self._reference(exact, even)
        return 2 * (y * exact["grad"]).norm(dim=1, keepdim=True).nan_to_num(0, 0).cpu()


@dataclass(frozen=True, kw_only=True)
class QuantizedJudge(ExpertsJudge):
    """A backend gets the matrices packed, and the oracle the numbers that are then stored."""

    format: str

    def _backend_weights(self, inputs: dict[str, Any]) -> ExpertWeights:
        gate_up, down = (quantize(inputs[name], self.format) for name in ("gate_up", "down"))
        return super()._oracle_weights(inputs)._replace(gate_up=gate_up, down=down, dtype=self.dtype)

    def _oracle_weights(self, inputs: dict[str, Any]) -> ExpertWeights:
        packed = self._backend_weights(inputs)
        gate_up, down = (matrices.dequantize(torch.float64) for matrices in (packed.gate_up, packed.down))
        return packed._replace(gate_up=gate_up, down=down, dtype=None)


def _backend(fn: str | Backend, x: Tensor, weights: ExpertWeights) -> Backend:
    backend = BACKENDS[fn]() if isinstance(fn, str) else fn
    if isinstance(reason := backend.can_implement(x, weights), str):
        raise Declined(f"Declined: {one_line(reason)}")
    if reason is not None:
        raise Raised(
            f"can_implement must return None if it can, or else a str, got {one_line(repr(reason))}."
        )
    return backend


def _routing(inputs: dict[str, Any]) -> Routing:
    return Routing(inputs["ids"], inputs["weights"])


def _one_experts_tokens(problem: Problem) -> Iterator[Problem]:
    """A tile's edge depends on one expert's rows, wherever they lie in the batch."""
    ids = problem["ids"]
    for expert in ids.unique()[:8]:
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        if len(tokens) < ids.numel() and len(tokens) <= len(ids):
            pairs = {name: problem[name][tokens, slots, None] for name in ("ids", "weights")}
            yield problem.keep("T", tokens.tolist()).but(**pairs)


def _used_experts(problem: Problem) -> Iterator[Problem]:
    """Keep the experts in use and at most one more, in a few steps, since each E may be a compilation."""
    ids, experts = problem["ids"].long(), problem.sizes["E"]
    used = {e for e in ids.unique().tolist() if 0 <= e < experts}
    idle = sorted(set(range(experts)) - used)
    for kept in dict.fromkeys(tuple(sorted({*used, *more})) for more in ([], idle[:1], idle[-1:])):
        if 0 < len(kept) < experts:
            renamed = torch.where(ids == experts, len(kept), ids)
            for new, old in enumerate(kept):
                renamed[ids == old] = new
            yield problem.keep("E", kept).but(ids=renamed.to(problem["ids"].dtype))


def _plainer(problem: Problem) -> Iterator[Problem]:
    """Weights of 1, and no NaN that plays no part."""
    weights = problem["weights"]
    if (odd := weights.isfinite() & (weights != 0) & (weights != 1)).any():
        yield problem.but(weights=weights.masked_fill(odd, 1))
    for name, t in problem.values.items():
        if t.isnan().any():
            yield problem.but(**{name: t.nan_to_num(0.1)})
