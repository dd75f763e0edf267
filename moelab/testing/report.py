"""What the checks return, as values, text and HTML."""

import html
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

PASS, FAIL, LIMIT, CRASH, NOT_RUN = "pass", "fail", "limit", "crash", "not run"
# Each badge fixes both of its colours and all else inherits, so either theme is readable.
_BADGES = {CRASH: "#7b1fa2", FAIL: "#c62828", PASS: "#1a7f37", LIMIT: "#8a6100", NOT_RUN: "#616e7c"}
_WORDS = {CRASH: "crashed", FAIL: "failed", PASS: "passed", LIMIT: "at a limit", NOT_RUN: "not run"}


@dataclass(frozen=True, repr=False, eq=False)
class Result:
    """One case's verdict. If it went wrong, the fields after `detail` are of the smallest input that did.

    `fn(*result.inputs.values())` repeats the call, `grad` is what was sent back through it, `error` is what
    it raised, and `rerun(fn)` judges a mended function on that input alone.
    """

    name: str
    verdict: str
    detail: str
    smallest: str = ""
    got: Tensor | None = None
    expected: Tensor | None = None
    error: BaseException | None = None
    rerun: Callable[[Any], "Result"] | None = None
    _place: Callable[[], dict[str, Any]] = dict

    @property
    def inputs(self) -> dict[str, Any]:
        """Fresh copies with their strides, on the check's device, or on the CPU if that has died."""
        return {name: value for name, value in self._place().items() if name != "grad"}

    @property
    def grad(self) -> Tensor | None:
        return self._place().get("grad")

    def __bool__(self) -> bool:
        return self.verdict == PASS

    def __repr__(self) -> str:
        return f"{self.name}: {self.verdict}. {self.detail}" + f"\n  Input: {self.smallest}" * bool(
            self.smallest
        )


@dataclass(frozen=True, repr=False)
class Report:
    """`report[name]` is one of `results`. A report is true if some case passed and none failed or crashed."""

    title: str
    results: tuple[Result, ...]
    notes: tuple[str, ...]

    @property
    def verdicts(self) -> dict[str, str]:
        return {result.name: result.verdict for result in self.results}

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(result.name for result in self.results if result.verdict in (FAIL, CRASH))

    def __bool__(self) -> bool:
        return any(self.results) and not self.failed

    def __getitem__(self, name: str) -> Result:
        if name not in self.verdicts:
            raise KeyError(f"name must be one of {', '.join(map(repr, self.verdicts))}, got {name!r}")
        return next(result for result in self.results if result.name == name)

    def __repr__(self) -> str:
        lines, width = (
            [f"{self.title}: {self._summary()}"],
            max((len(r.name) for r in self._rows()), default=0),
        )
        for result in self._rows():
            lines.append(f"  {result.name:{width}}  {result.verdict:7}  {result.detail}")
            lines += [f"{'':{width + 13}}Input: {result.smallest}"] * bool(result.smallest)
        return "\n".join([*lines, *self.notes])

    def _repr_html_(self) -> str:
        def line(tag: str, *cells: str) -> str:
            style = "padding:3px 8px;vertical-align:top;max-width:none;text-align:left;white-space:"
            wraps = zip(cells, ("nowrap", "nowrap", "normal"), strict=True)
            return (
                "<tr>" + "".join(f'<{tag} style="{style}{w}">{cell}</{tag}>' for cell, w in wraps) + "</tr>"
            )

        def row(result: Result) -> str:
            style = f"background-color:{_BADGES[result.verdict]};color:#fff;padding:1px 7px;border-radius:3px"
            smallest = f'<div style="font-family:monospace">Input: {_escape(result.smallest)}</div>'
            evidence = _escape(result.detail) + smallest * bool(result.smallest)
            return line(
                "td", _escape(result.name), f'<span style="{style}">{result.verdict}</span>', evidence
            )

        return (
            f'<div style="max-width:75em"><div><b>{_escape(self.title)}:</b> {self._summary()}</div>'
            '<table style="margin:6px 0;table-layout:auto;width:100%">'
            f"<thead>{line('th', 'case', 'verdict', 'evidence')}</thead>"
            f"<tbody>{''.join(map(row, self._rows()))}</tbody></table>"
            f'<div style="font-size:90%">{"<br>".join(map(_escape, self.notes))}</div></div>'
        )

    def _rows(self) -> list[Result]:
        """The cases that did not run for one reason share a row, as do neighbours declined for one."""
        idle = Counter(result.detail for result in self.results if result.verdict == NOT_RUN)
        shown = (result for result in self.results if result.verdict != NOT_RUN or idle[result.detail] == 1)
        rows = []
        for _, group in itertools.groupby(shown, lambda r: r.detail if _declined(r) else id(r)):
            first, *rest = group
            detail = f"{first.detail.rstrip('.')}. Likewise: {', '.join(r.name for r in rest)}."
            rows.append(Result(f"{first.name}, {len(rest)} more", LIMIT, detail) if rest else first)
        return rows + [Result(f"{n} more", NOT_RUN, reason) for reason, n in idle.items() if n > 1]

    def _summary(self) -> str:
        verdicts = list(self.verdicts.values())
        tally = ", ".join(f"{verdicts.count(key)} {word}" for key, word in _WORDS.items() if key in verdicts)
        headline = "FAIL" if self.failed else "pass" if self else "nothing passed"
        return f"{headline} ({tally or 'no cases'})"


def _declined(result: Result) -> bool:
    return result.verdict == LIMIT and not result.smallest


def _escape(text: str) -> str:
    """Jupyter would typeset whatever lies between two dollar signs of one text node."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
