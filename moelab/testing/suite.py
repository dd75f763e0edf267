"""Choose cases by name, and run them into a report."""

import fnmatch
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from moelab.checks import check_choice
from moelab.report import CRASH, FAIL, LIMIT, NOT_RUN, Report, one_line
from moelab.testing.case import GRADIENTS, PLAIN, Case, CaseResult
from moelab.testing.judge import PARTLY, Judge

Names = str | Collection[str] | None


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


def run_cases(fn: Any, judge: Judge, cases: list[Case], skip: Names, settings: str) -> Report[CaseResult]:
    judge.check_function(fn)
    results = tuple(_results(fn, cases))
    notes = [f"Left out: {', '.join(_listed(skip))}."] if skip else []
    notes += [f"Left out: inputs of over {judge.max_tokens} tokens."] * (judge.max_tokens < Judge.max_tokens)
    notes += [
        f"This process has lost the GPU. Restart it, and pass skip=[{'*' + result.name!r}] to see the rest."
        for result in results
        if result.verdict == CRASH and judge.why_dead()
    ]
    if any(result.verdict == LIMIT for result in results):
        notes.append(
            "A limit is an input that it refuses, or a convention of moelab's that it does not keep."
        )
    where = f"{str(judge.dtype).removeprefix('torch.')} on {judge.device}"
    settings = f"{settings}; {where}, tolerance {judge.allowed:g}, seed {judge.seed}."
    name = fn if isinstance(fn, str) else getattr(fn, "__name__", type(fn).__name__)
    return Report(f"{judge.subject} check", one_line(str(name)), results, tuple(notes), settings)


def _results(fn: Any, cases: list[Case]) -> Iterator[CaseResult]:
    stuck = backward = None
    twins: dict[str, str] = {}
    for case in cases:
        if reason := stuck or (case.name.startswith(GRADIENTS) and backward) or twins.get(case.name):
            yield CaseResult(case.name, NOT_RUN, reason)
            continue
        yield (result := case.run(fn))
        if result.verdict == CRASH:
            twins[f"{GRADIENTS}: {case.name}"] = "Its forward crashed."
        if case.name == PLAIN and result.verdict in (FAIL, CRASH):
            stuck = "The plain case must pass first. Do the settings below suit the function?"
        if case.name == GRADIENTS and result.verdict == LIMIT and not result.detail.startswith(PARTLY):
            backward = "The other gradient cases need a backward."
