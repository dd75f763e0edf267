"""The report that `moelab.testing` and `moelab.numerics.audit` return, as values, text and HTML."""

import html
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

PASS, FAIL, CRASH, LIMIT, UNSURE, NOT_RUN = "pass", "fail", "crash", "limit", "not enough draws", "not run"
_STYLES = {  # each verdict's words in the tally, and its badge's colour
    CRASH: ("crashed", "#7b1fa2"),
    FAIL: ("failed", "#c62828"),
    PASS: ("passed", "#1a7f37"),
    LIMIT: ("at a limit", "#8a6100"),
    UNSURE: ("without enough draws", "#8a6100"),
    NOT_RUN: ("not run", "#616e7c"),
}
_PLACES = {CRASH: 0, FAIL: 1, NOT_RUN: 3}  # in the table. The rest keep their order, at 2.
_HEADLINES = {FAIL: "FAIL", UNSURE: "no flaw found, but not enough draws for a pass", PASS: "pass"}


@dataclass(frozen=True, eq=False)
class Result:
    """One verdict, with its evidence in `detail`. It is true if it passed."""

    name: str
    verdict: str
    detail: str

    def __bool__(self) -> bool:
        return self.verdict == PASS

    def cells(self) -> dict[str, str]:
        """Its row of the table, by column. The evidence comes last, and may have several lines."""
        raise NotImplementedError


R = TypeVar("R", bound=Result)


@dataclass(frozen=True, repr=False)
class Report(Generic[R]):
    """`report[name]` is one of `results`. A report is true only if its `verdict` is "pass"."""

    kind: str  # such as "Audit"
    subject: str  # the name of the function that was checked
    results: tuple[R, ...]
    notes: tuple[str, ...] = ()
    settings: str = ""

    @property
    def checks(self) -> tuple[R, ...]:
        """An audit's word for `results`."""
        return self.results

    @property
    def verdicts(self) -> dict[str, str]:
        return {result.name: result.verdict for result in self.results}

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(result.name for result in self.results if result.verdict in (FAIL, CRASH))

    @property
    def verdict(self) -> str:
        """The first that applies of "fail", "not enough draws", "pass" and "nothing passed"."""
        if self.failed:
            return FAIL
        return next((key for key in (UNSURE, PASS) if key in self.verdicts.values()), "nothing passed")

    def __bool__(self) -> bool:
        return self.verdict == PASS

    def __getitem__(self, name: str) -> R:
        if name not in self.verdicts:
            raise KeyError(f"name must be one of {', '.join(map(repr, self.verdicts))}, got {name!r}")
        return next(result for result in self.results if result.name == name)

    def __repr__(self) -> str:
        rows, lines = self._rows(), [f"{self.kind} of {self.subject}: {self._summary()}"]
        for row in rows:
            widths = {c: max(len(other[c]) for other in rows) for c in row if c != "evidence"}
            start = "".join(f"  {row[c]:{'>' if c == 'draws' else '<'}{n}}" for c, n in widths.items()) + "  "
            lines.append(start + row["evidence"].replace("\n", "\n" + " " * len(start)))
        return "\n".join([*lines, *self.notes, self.settings])

    def _repr_html_(self) -> str:
        rows = [
            f"<tr>{''.join(_html_cell('td' if index else 'th', *cell) for cell in row.items())}</tr>"
            for index, row in enumerate(self._rows())
        ]
        footer = "<br>".join(map(_escape, (*self.notes, self.settings)))
        return (
            '<div style="max-width:75em">'
            f"<div><b>{self.kind} of {_escape(self.subject)}:</b> {self._summary()}</div>"
            '<table style="margin:6px 0;table-layout:auto;width:100%">'
            f"<thead>{''.join(rows[:1])}</thead><tbody>{''.join(rows[1:])}</tbody></table>"
            f'<div style="font-size:90%">{footer}</div></div>'
        )

    def _rows(self) -> list[dict[str, str]]:
        """The header, then failures first. Those at a limit, or not run, for one reason share a row."""
        groups: dict[object, list[R]] = defaultdict(list)
        for result in sorted(self.results, key=lambda result: _PLACES.get(result.verdict, 2)):
            shared = result.verdict in (LIMIT, NOT_RUN)
            groups[result.cells()["evidence"] if shared else id(result)].append(result)
        rows = []
        for first, *rest in groups.values():
            if rest and first.verdict == NOT_RUN:
                first = replace(first, name=f"{len(rest) + 1} more")
            elif rest:
                detail = f"{first.detail.rstrip('.')}. Likewise: {', '.join(other.name for other in rest)}."
                first = replace(first, name=f"{first.name}, {len(rest)} more", detail=detail)
            rows.append(first.cells())
        return [{column: column for column in rows[0]}, *rows] if rows else []

    def _summary(self) -> str:
        counts = Counter(self.verdicts.values())
        tally = ", ".join(f"{counts[key]} {words}" for key, (words, _) in _STYLES.items() if key in counts)
        return f"{_HEADLINES.get(self.verdict, self.verdict)} ({tally or 'no cases'})"


def one_line(text: str) -> str:
    """Text for one cell. A long message keeps both ends, since a compiler puts its reason last."""
    text = " ".join(text.split())
    text = text if len(text) <= 200 else f"{text[:100]} … {text[-100:]}"
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _html_cell(tag: str, column: str, text: str) -> str:
    align, wrap = "right" if column == "draws" else "left", "pre-line" if column == "evidence" else "nowrap"
    style = f"padding:3px 8px;vertical-align:top;max-width:none;text-align:{align};white-space:{wrap}"
    content = _escape(text)
    if column == "verdict" and tag == "td":  # a badge fixes both of its colours, so either theme is readable
        badge = f"background-color:{_STYLES[text][1]};color:#fff;padding:1px 7px;border-radius:3px"
        content = f'<span style="{badge}">{text}</span>'
    return f'<{tag} style="{style}">{content}</{tag}>'


def _escape(text: str) -> str:
    """Jupyter would typeset whatever lies between two dollar signs of one text node."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
