"""What the two checks share: their settings, a guarded call, and the comparison with float64."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from moelab._compat import compiler_loaded, view_base
from moelab.checks import check_dtype, check_fits, check_flags, check_int
from moelab.report import one_line
from moelab.testing.problem import Move, Problem

# Relative error in norm, of each token's row and each expert's gradient.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
Outputs = dict[str, Tensor]
# How torch says that some code was not written for autograd. Any other exception in a backward is a fault.
UNTRACKED = re.compile(
    "no autograd formula|derivative for .* is not implemented|don't support automatic differentiation"
    "|on Tensor that requires grad|export tensors that require gradient|Inference tensors cannot be saved"
)
PARTLY = "The other gradients are right, but none reaches"


class Fault(Exception):
    """A wrong answer. The message is for the report."""

    def __init__(self, message: str, got: Tensor | None = None, expected: Tensor | None = None) -> None:
        super().__init__(message)
        self.got: Any = got
        self.expected = expected


class Raised(Fault):
    """No answer: an exception, or a result of the wrong form."""


class Declined(Fault):
    """The function says, or shows, that it does not do this."""


class Crashed(Fault):
    """The GPU is lost to this process, or the child that made the call has died."""


@dataclass(frozen=True, kw_only=True)
class Judge:
    """A probe is a method that takes a function and a `Problem`, and raises a `Fault` if it finds one."""

    device: Any = "cpu"
    dtype: torch.dtype = torch.float32
    tokens: int = 37
    max_tokens: int = 1024
    num_experts: int = 8
    top_k: int = 2
    tolerance: float | None = None
    strict: bool = False
    seed: int = 0
    isolate: bool = False

    subject: ClassVar[str]

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        """From a user's keywords. Unless it is given, `tokens` gives way to `max_tokens`."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in settings if name not in known]:
            raise TypeError(f"{unknown[0]!r} is no setting. They are only, skip, {', '.join(known)}")
        check_int("max_tokens", most := settings.get("max_tokens", cls.max_tokens), 17)
        return cls(**{"tokens": min(cls.tokens, most)} | settings)

    def __post_init__(self) -> None:
        kind, _, index = str(self.device).partition(":")
        gpus = torch.cuda.device_count()
        if kind != "cpu" and (kind != "cuda" or (index or "0") not in map(str, range(gpus))):
            raise ValueError(
                f"device must be 'cpu' or one of this machine's {gpus} CUDA GPUs, got {self.device!r}"
            )
        object.__setattr__(self, "device", torch.device(self.device))
        check_dtype(self.dtype)
        check_int("tokens", self.tokens)
        if self.tokens > self.max_tokens:
            raise ValueError(
                f"tokens={self.tokens} is over max_tokens={self.max_tokens}: lower the one or raise the other"
            )
        check_int("num_experts", self.num_experts, 2)
        check_int("top_k", self.top_k, 1, self.num_experts)
        check_int("seed", self.seed, 0, 2**32 - 1)
        check_flags(strict=self.strict, isolate=self.isolate)
        if not isinstance(self.tolerance, float | None) or not 0 < self.allowed < 1:
            raise ValueError(f"tolerance must be a float between 0 and 1, got {self.tolerance!r}")

    @property
    def allowed(self) -> float:
        return TOLERANCES[self.dtype] if self.tolerance is None else self.tolerance

    def check_memory(self, columns: int) -> None:
        """One case really has `max_tokens` tokens, so refuse a number that was meant as "no limit"."""
        check_fits(f"the case at max_tokens={self.max_tokens}", 32 * self.max_tokens * columns, self.device)

    def check_function(self, fn: Any) -> None:
        raise NotImplementedError

    def evaluate(self, fn: Any, inputs: dict[str, Any], meanwhile: Callable[[], object] = tuple) -> Outputs:
        """The function's results by name, with its gradients if `inputs` has "grad".

        `meanwhile` runs once the function has returned, before its results are read.
        """
        raise NotImplementedError

    def verify(self, problem: Problem, got: Outputs) -> None:
        raise NotImplementedError

    def moves(self) -> list[Move]:
        """Ways to shrink a problem, besides dropping tokens and packing tensors."""
        raise NotImplementedError

    def is_backend(self, fn: Any) -> bool:
        """Whether `fn` has signed up to moelab's conventions."""
        return False

    def call(self, fn: Any, inputs: dict[str, Any], meanwhile: Callable[[], object] = tuple) -> Outputs:
        with self.guarded(), _always_compiled(), torch.set_grad_enabled("grad" in inputs):
            got = self.evaluate(fn, inputs, meanwhile)
            return {name: t.detach().to("cpu", copy=True) for name, t in got.items()}

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with np.errstate(all="ignore"):  # Triton's interpreter would remark on each planned overflow
                yield
        except Fault:
            raise
        except Exception as error:
            declined = isinstance(error, NotImplementedError | torch.OutOfMemoryError)
            kind = Declined if declined or UNTRACKED.search(str(error)) else Raised
            raise kind(f"Raised {type(error).__name__}: {one_line(str(error))}") from error
        finally:
            if reason := self.why_dead():
                raise Crashed(f"It killed the CUDA context: {reason}")

    def why_dead(self) -> str | None:
        """After an illegal access or a failed assertion, every CUDA call in the process raises."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            return one_line(str(error).partition("\n")[0])
        return None

    def right(self, fn: Any, problem: Problem) -> None:
        self.verify(problem, self.call(fn, problem.place(self.device)))

    def written(self, fn: Any, problem: Problem) -> None:
        inputs = problem.place(self.device)
        with _poisoned():
            got = self.call(fn, inputs)
        with _hinting("Fresh and nearby memory hold NaN here.", lambda wrong: not wrong.isfinite().all()):
            self.verify(problem, got)

    def unchanged(self, fn: Any, problem: Problem) -> None:
        inputs = problem.place(self.device)
        memory: Any = {name: view_base(t) for name, t in inputs.items() if isinstance(t, Tensor)}
        before = {name: t.clone() for name, t in memory.items()}
        self.call(fn, inputs)
        for name, t in memory.items():
            if not same_bits(t.detach(), before[name]):
                raise Fault(
                    f"It wrote to {name}, or just outside it.", inputs[name].detach().cpu(), problem[name]
                )

    def held(self, fn: Any, problem: Problem) -> None:
        """The second call has the same shapes, and the tokens in reverse."""
        other = problem.keep("T", reversed(range(problem.sizes["T"]))).place(self.device)
        got = self.call(fn, problem.place(self.device), lambda: self.call(fn, other))
        with _hinting("A second call came before it was read. Do they share a buffer?"):
            self.verify(problem, got)

    def repeatable(self, fn: Any, problem: Problem) -> None:
        first = self.call(fn, problem.place(self.device))
        for _ in range(49 if self.device.type == "cuda" else 2):
            for name, t in self.call(fn, problem.place(self.device)).items():
                if not same_bits(t, first[name]):
                    raise Fault(f"Two calls gave different bits for the {name}.", t, first[name])

    def invariant(self, fn: Any, problem: Problem) -> None:
        whole, tokens = self.call(fn, problem.place(self.device)), problem.sizes["T"]
        self.verify(problem, whole)
        for token in sorted({0, tokens // 2, tokens - 1}):
            for name, t in self.call(fn, problem.keep("T", [token]).place(self.device)).items():
                if not same_bits(t[0], whole[name][token]):
                    raise Fault(
                        f"Token {token} alone gets other bits for its {name}.", t[0], whole[name][token]
                    )

    def compare(self, name: str, got: Tensor, want: Tensor, each: str, floor: Any = 0.0) -> None:
        """Check the relative error of each slice along the leading axes, which `each` names: "token, slot".

        The error is relative to the slice's own norm, or to `floor` if that is larger. So zeros must be
        exact, and a small token's error is not hidden by large tokens. A NaN must not vanish.
        """
        axes = len(each.split(", "))
        ours, right = (t.double()[..., None].flatten(axes) for t in (got, want))
        error, size = (ours - right).norm(dim=-1), right.norm(dim=-1).clamp(min=floor)
        spoiled = right.isnan().any(dim=-1)
        wrong = torch.where(spoiled, ours.isfinite().all(dim=-1), ~(error <= self.allowed * size))
        if not wrong.any():
            return
        at = tuple(wrong.nonzero()[0].tolist())
        if spoiled[at]:
            how = "is finite, though a NaN went into it"
        elif not ours[at].isfinite().all():
            how = "is not finite"
        elif ours[at].numel() == 1:
            digits = max(6, 3 - int(math.log10(self.allowed)))
            how = f"is {ours[at].item():.{digits}g}, not {right[at].item():.{digits}g}"
        elif size[at] == 0:
            how = "should be zero"
        else:
            how = f"has a relative error of {error[at] / size[at]:.3g}, where {self.allowed:g} is allowed"
            if self.device.type == "cuda" and self.dtype == torch.float32 and error[at] < 4e-3 * size[at]:
                how += ". TF32, tl.dot's default, may be the cause: if so, input_precision='ieee' mends it"
        place = ", ".join(f"{word} {index}" for word, index in zip(each.split(", "), at, strict=True))
        raise Fault(f"The {name} for {place} {how}.", got, want)


def differentiate(y: Tensor, leaves: dict[str, Tensor], grad: Tensor) -> Outputs:
    """The gradients that exist: a kernel for frozen experts has none for the matrices."""
    if not y.requires_grad:
        raise Declined("No backward: autograd does not track the result.")
    found = torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype), allow_unused=True)
    if all(g is None for g in found):
        raise Declined(f"No gradient reaches {', '.join(leaves)}.")
    return {f"gradient of {name}": g for name, g in zip(leaves, found, strict=True) if g is not None}


def same_bits(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def form(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(form, value[:4]))})"
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


@contextlib.contextmanager
def _hinting(hint: str, fits: Callable[[Tensor], bool] = lambda wrong: True) -> Iterator[None]:
    """Add `hint` to the message of a wrong answer, if it `fits` the tensor that was wrong."""
    try:
        yield
    except Fault as fault:
        if isinstance(fault, Declined) or not fits(fault.got):
            raise
        raise Fault(f"{fault} {hint}", fault.got, fault.expected) from None


def _always_compiled() -> Any:
    """After eight compilations, `torch.compile` would run a function eagerly for the remaining cases."""
    if not compiler_loaded():  # nothing is compiled, and importing it would import Triton
        return contextlib.nullcontext()
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=10**6, accumulated_recompile_limit=10**6)


@contextlib.contextmanager
def _poisoned() -> Iterator[None]:
    """In deterministic mode, torch fills all that it allocates with NaN or the largest integer."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[dD]eterministic")
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
