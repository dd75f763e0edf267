"""A case tries its inputs, smallest first, and shrinks the first that goes wrong."""

import contextlib
import functools
import importlib
import re
import unittest
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moelab.checks import why_not_interpreted
from moelab.report import CRASH, FAIL, LIMIT, NOT_RUN, PASS, Result
from moelab.testing.child import Probe, can_fork, in_child
from moelab.testing.judge import Crashed, Declined, Fault, Judge, Raised
from moelab.testing.problem import Problem, shrink

# A case's level says what gives a limit instead of a failure.
BASIC = "basic"  # it must be right
CORE = "core"  # it may decline
OPTIONAL = "optional"  # it may decline, and a function that is not a Backend may raise
CONVENTION = "convention"  # it may decline, and a function that is not a Backend may raise or differ
EXTRA = "extra"  # it may decline, raise or differ

PLAIN, GRADIENTS = "plain", "gradients"


@dataclass(frozen=True, repr=False, eq=False)
class CaseResult(Result):
    """One case's verdict. If it went wrong, the fields after `detail` are of the smallest input that did.

    `fn(*result.inputs.values())` repeats the call, `grad` is what was sent back through it, `error` is what
    it raised, and `rerun(fn)` judges a mended function on that input alone.
    """

    smallest: str = ""
    got: Tensor | None = None
    expected: Tensor | None = None
    error: BaseException | None = None
    rerun: Callable[[Any], "CaseResult"] | None = None
    _place: Callable[[], dict[str, Any]] = dict

    @property
    def inputs(self) -> dict[str, Any]:
        """Fresh copies with their strides, on the check's device, or on the CPU if that has died."""
        return {name: value for name, value in self._place().items() if name != "grad"}

    @property
    def grad(self) -> Tensor | None:
        return self._place().get("grad")

    def cells(self) -> dict[str, str]:
        evidence = f"{self.detail}\nInput: {self.smallest}" if self.smallest else self.detail
        return {"case": self.name, "verdict": self.verdict, "evidence": evidence}

    def __repr__(self) -> str:
        return "{case}: {verdict}. {evidence}".format_map(self.cells()).replace("\n", "\n  ")


@dataclass(frozen=True, repr=False)
class Case:
    """Call it with a function in a test, or `run` it for its result."""

    judge: Judge
    name: str
    level: str
    problems: Callable[[], Iterable[Problem]]
    about: str
    probe: Callable[[Any, Problem], None] | None = None  # a method of `judge`, by default `right`
    shrinks: bool = True
    advice: str = ""  # follows a failure
    backend: bool | None = None  # whether it must be given a Backend or a function, if either

    @property
    def __name__(self) -> str:  # pytest's id
        return self.name.replace(":", "").replace(" ", "-")

    def __repr__(self) -> str:
        return f"<case {self.name!r}: {self.about}>"

    def __call__(self, fn: Any) -> None:
        """Raise AssertionError on a failure. A limit raises `unittest.SkipTest`, which pytest knows."""
        __tracebackhide__ = True
        result = self.run(fn)
        if result.verdict in (FAIL, CRASH):
            raise AssertionError(repr(result)) from result.error
        if result.verdict != PASS:
            raise unittest.SkipTest(repr(result))

    def run(self, fn: Any) -> CaseResult:
        self.judge.check_function(fn)
        if self.backend not in (None, is_backend := self.judge.is_backend(fn)):
            made, got = ("a function", "a Backend") if is_backend else ("a Backend", "a function")
            raise TypeError(
                f"the case {self.name!r} is for {made}, and got {got}: "
                f"use experts_cases(backend={is_backend}), which has the cases for that"
            )
        if self.judge.why_dead():
            return CaseResult(self.name, NOT_RUN, "The CUDA context is dead.")
        with (
            torch.inference_mode(False),
            torch.autocast(self.judge.device.type, enabled=False),
            self._prober(fn) as probe,
        ):
            declined = []  # to decline one input does not excuse a wrong answer to the next
            for problem in self._problems():
                if isinstance(fault := _try(probe, problem), Declined):
                    declined.append(self._explain(fn, probe, problem, fault))
                elif fault:
                    return self._explain(fn, probe, problem, fault)
        return declined[0] if declined else CaseResult(self.name, PASS, self.about)

    def _problems(self) -> list[Problem]:
        """Each case has its own random stream, so that leaving one out changes no other."""
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self.name.encode(), self.judge.seed))
            return [problem for problem in self.problems() if problem.sizes["T"] <= self.judge.max_tokens]

    def _prober(self, fn: Any) -> contextlib.AbstractContextManager[Probe]:
        """Each case has a child of its own, so that memory spoiled in one is not blamed on the next."""
        probe = functools.partial(self.probe or self.judge.right, fn)
        forks = self.judge.isolate and can_fork(self.judge.device, self.name.startswith(GRADIENTS))
        if forks and self.name.startswith(f"{GRADIENTS}:"):  # or each child's backward takes a second over it
            importlib.import_module("torch.fx.experimental.symbolic_shapes")
        return in_child(probe) if forks else contextlib.nullcontext(probe)

    def _verdict(self, fn: Any, fault: Fault) -> str:
        if isinstance(fault, Crashed):
            return CRASH
        if self.judge.strict or self.level == BASIC:
            return FAIL
        if isinstance(fault, Declined) or self.level == EXTRA:
            return LIMIT
        excused = self.level == CONVENTION or (self.level == OPTIONAL and isinstance(fault, Raised))
        return LIMIT if excused and not self.judge.is_backend(fn) else FAIL

    def _explain(self, fn: Any, probe: Probe, problem: Problem, fault: Fault) -> CaseResult:
        verdict, after = self._verdict(fn, fault), ""

        def fails(smaller: Problem) -> bool:
            nonlocal problem, fault
            found = _try(probe, smaller)
            if isinstance(found, Crashed):
                raise found
            if found is None or _kind(found) != _kind(fault):
                return False
            problem, fault = smaller, found
            return True

        if self.shrinks and type(fault) in (Fault, Raised):
            try:
                shrink(problem, self.judge.moves(), fails)
            except Crashed as crash:
                verdict, after = CRASH, f" Then it got a smaller input. {crash}"

        if verdict == FAIL and not isinstance(fault, Declined):
            why = type(fault) is Fault and why_not_interpreted(self.judge.dtype)
            after = (f" If this is a Triton kernel: {why}." if why else "") + f" {self.advice}".rstrip()
            if self.name == GRADIENTS and isinstance(fault, Raised):
                after += " If it is not meant to have a backward, pass skip='gradients*'."

        def place() -> dict[str, Any]:
            return problem.place(torch.device("cpu") if self.judge.why_dead() else self.judge.device)

        alone = replace(self, problems=lambda: [problem], shrinks=False)
        smallest = "" if isinstance(fault, Declined) else str(problem)
        evidence = (smallest, fault.got, fault.expected, fault.__cause__, alone.run, place)
        before = "Does not promise this. " if verdict == LIMIT and type(fault) is Fault else ""
        stop = "." if after and not str(fault).endswith((".", "?", "!")) else ""
        return CaseResult(self.name, verdict, f"{before}{fault}{stop}{after}", *evidence)


def _try(probe: Probe, problem: Problem) -> Fault | None:
    try:
        probe(problem)
    except Fault as fault:
        return fault
    return None


def _kind(fault: Fault) -> object:
    """A smaller input must go wrong in the same way, and not merely be refused for its size."""
    return type(fault), re.sub(r"[-\d]+", "", str(fault)) if isinstance(fault, Raised) else None
