"""A case tries its inputs, smallest first, and shrinks the first that goes wrong."""

import fnmatch
import re
import unittest
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from moelab.checks import check_choice, why_not_interpreted
from moelab.testing.judge import PARTLY, Crashed, Declined, Fault, Judge, Raised, one_line
from moelab.testing.problem import Problem, shrink
from moelab.testing.report import CRASH, FAIL, LIMIT, NOT_RUN, PASS, Report, Result

# What a function may do without failing. A `Backend` has promised the conventions, but not the extras.
BASIC = "basic"  # nothing
CORE = "core"  # decline
OPTIONAL = "optional"  # decline or raise
CONVENTION = "convention"  # decline, raise or answer otherwise
EXTRA = "extra"  # likewise

PLAIN, GRADIENTS = "plain", "gradients"
Names = str | Collection[str] | None


@dataclass(frozen=True, repr=False)
class Case:
    """Call it with a function in a test, or `run` it for a `Result`."""

    name: str
    about: str
    level: str
    probe: Callable[[Any, Problem], None]
    problems: Callable[[], Iterable[Problem]]
    judge: Judge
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

    def run(self, fn: Any) -> Result:
        self.judge.check_function(fn)
        if self.backend not in (None, is_backend := self.judge.is_backend(fn)):
            made, got = ("a function", "a Backend") if is_backend else ("a Backend", "a function")
            raise TypeError(
                f"the case {self.name!r} is for {made}, and got {got}: "
                f"use experts_cases(backend={is_backend}), which has the cases for that"
            )
        if self.judge.why_dead():
            return Result(self.name, NOT_RUN, "The CUDA context is dead.")
        with torch.inference_mode(False), torch.autocast(self.judge.device.type, enabled=False):
            declined = []  # to decline one input does not excuse a wrong answer to the next
            for problem in self._problems():
                if isinstance(fault := self._try(fn, problem), Declined):
                    declined.append(self._explain(fn, problem, fault))
                elif fault:
                    return self._explain(fn, problem, fault)
        return declined[0] if declined else Result(self.name, PASS, self.about)

    def _problems(self) -> list[Problem]:
        """Each case has its own random stream, so that leaving one out changes no other."""
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(self.name.encode(), self.judge.seed))
            return [problem for problem in self.problems() if problem.sizes["T"] <= self.judge.max_tokens]

    def _try(self, fn: Any, problem: Problem) -> Fault | None:
        try:
            self.probe(fn, problem)
        except Fault as fault:
            return fault
        return None

    def _verdict(self, fn: Any, fault: Fault) -> str:
        if isinstance(fault, Crashed):
            return CRASH
        if self.judge.strict or self.level == BASIC:
            return FAIL
        if isinstance(fault, Declined) or self.level == EXTRA:
            return LIMIT
        excused = self.level == CONVENTION or (self.level == OPTIONAL and isinstance(fault, Raised))
        return LIMIT if excused and not self.judge.is_backend(fn) else FAIL

    def _explain(self, fn: Any, problem: Problem, fault: Fault) -> Result:
        verdict, after = self._verdict(fn, fault), ""

        def fails(smaller: Problem) -> bool:
            nonlocal problem, fault
            found = self._try(fn, smaller)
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
            after = f" If this is a Triton kernel: {why}." * bool(why) + f" {self.advice}".rstrip()
            if self.name == GRADIENTS and isinstance(fault, Raised):
                after += " If it is not meant to have a backward, pass skip='gradients*'."

        def place() -> dict[str, Any]:
            return problem.place(torch.device("cpu") if self.judge.why_dead() else self.judge.device)

        alone = replace(self, problems=lambda: [problem], shrinks=False)
        smallest = "" if isinstance(fault, Declined) else str(problem)
        evidence = (smallest, fault.got, fault.expected, fault.__cause__, alone.run, place)
        before = "Does not promise this. " * (verdict == LIMIT and type(fault) is Fault)
        stop = "." * bool(after and not str(fault).endswith((".", "?", "!")))
        return Result(self.name, verdict, f"{before}{fault}{stop}{after}", *evidence)


def _kind(fault: Fault) -> object:
    """A smaller input must go wrong in the same way, and not merely be refused for its size."""
    return type(fault), re.sub(r"[-\d]+", "", str(fault)) if isinstance(fault, Raised) else None


def select(cases: list[Case], only: Names, skip: Names) -> list[Case]:
    """Names may have wildcards, as in "gradients*"."""
    known = [case.name for case in cases]

    def named(option: str, names: Names) -> set[str]:
        found = set()
        for name in _listed(names):
            if not (matches := fnmatch.filter(known, str(name))):
                check_choice(f"each name in {option}", name, known)
            found.update(matches)
        return found

    wanted = named("only", "*" if only is None else only) - named("skip", skip)
    return [case for case in cases if case.name in wanted]


def _listed(names: Names) -> list[Any]:
    if names is None:
        return []
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]


def report(fn: Any, judge: Judge, cases: list[Case], skip: Names, settings: str) -> Report:
    judge.check_function(fn)
    results = tuple(_results(fn, cases))
    notes = [f"Left out: {', '.join(_listed(skip))}."] if skip else []
    notes += [f"Left out: inputs of over {judge.max_tokens} tokens."] * (judge.max_tokens < Judge.max_tokens)
    notes += [
        f"This process has lost the GPU. Restart it, and pass skip=[{'*' + result.name!r}] to see the rest."
        for result in results
        if result.verdict == CRASH
    ]
    if any(result.verdict == LIMIT for result in results):
        notes.append(
            "A limit is an input that it refuses, or a convention of moelab's that it does not keep."
        )
    where = f"{str(judge.dtype).removeprefix('torch.')} on {judge.device}"
    notes.append(f"{settings}; {where}, tolerance {judge.allowed:g}, seed {judge.seed}.")
    name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
    return Report(f"{judge.subject} check of {one_line(str(name))}", results, tuple(notes))


def _results(fn: Any, cases: list[Case]) -> Iterator[Result]:
    stuck = backward = None
    for case in cases:
        if reason := stuck or (case.name.startswith(GRADIENTS) and backward):
            yield Result(case.name, NOT_RUN, reason)
            continue
        yield (result := case.run(fn))
        if case.name == PLAIN and result.verdict == FAIL:
            stuck = "The plain case must pass first. Do the settings below suit the function?"
        if case.name == GRADIENTS and result.verdict == LIMIT and not result.detail.startswith(PARTLY):
            backward = "The other gradient cases need a backward."
