"""What `audit` returns, as values, text and HTML."""

import html
from dataclasses import dataclass

PASS, FAIL, UNSURE, SKIPPED = "pass", "fail", "not enough draws", "not run"
_COLUMNS = ("check", "verdict", "draws", "evidence")
# Each badge fixes both of its colours and all else inherits, so either theme is readable.
_BADGES = {PASS: "#1a7f37", FAIL: "#c62828", UNSURE: "#8a6100", SKIPPED: "#616e7c"}


@dataclass(frozen=True)
class Check:
    """One verdict, with its evidence in `detail`.

    `needs` is the budget from which the check can pass. A check that counts rare tokens has `observed` and
    `expected`. A tail check also has its `gap`, and an exact 99.995% `interval` for their true ratio.
    """

    name: str
    verdict: str
    detail: str
    draws: int = 0
    needs: float = 0
    p_value: float | None = None
    observed: int | None = None
    expected: float | None = None
    gap: float | None = None
    interval: tuple[float, float] | None = None


@dataclass(frozen=True, repr=False)
class AuditReport:
    """`report[name]` is one of `checks`. A report is true only if its `verdict` is "pass"."""

    sampler: str
    settings: str
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()

    @property
    def verdicts(self) -> dict[str, str]:
        return {check.name: check.verdict for check in self.checks}

    @property
    def failed(self) -> tuple[str, ...]:
        return tuple(check.name for check in self.checks if check.verdict == FAIL)

    @property
    def verdict(self) -> str:
        """The worst among the checks that ran."""
        return next((verdict for verdict in (FAIL, UNSURE) if verdict in self.verdicts.values()), PASS)

    def __bool__(self) -> bool:
        return self.verdict == PASS

    def __getitem__(self, name: str) -> Check:
        if name not in self.verdicts:
            raise KeyError(f"name must be one of {', '.join(map(repr, self.verdicts))}, got {name!r}")
        return next(check for check in self.checks if check.name == name)

    def __repr__(self) -> str:
        width = max(map(len, self.verdicts))
        cells = [(c.name, c.verdict, f"{c.draws:,}", c.detail) for c in self.checks]
        rows = [f"  {a:{width}}  {b:16}  {c:>11}  {d}" for a, b, c, d in [_COLUMNS, *cells]]
        return "\n".join([f"Audit of {self.sampler}: {self._summary()}", *rows, *self._footer()])

    def _repr_html_(self) -> str:
        def line(tag: str, *cells: str) -> str:
            styles = (
                "left;white-space:nowrap",
                "left;white-space:nowrap",
                "right;white-space:nowrap",
                "left",
            )
            parts = (
                f'<{tag} style="padding:4px 8px;vertical-align:top;max-width:none;text-align:{style}">'
                f"{cell}</{tag}>"
                for cell, style in zip(cells, styles, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        def badge(verdict: str) -> str:
            style = f"background-color:{_BADGES[verdict]};color:#fff;padding:1px 7px;border-radius:3px"
            return f'<span style="{style}">{verdict}</span>'

        rows = (
            line("td", _escape(c.name), badge(c.verdict), f"{c.draws:,}", _escape(c.detail))
            for c in self.checks
        )
        return (
            '<div style="max-width:75em">'
            f"<div><b>Audit of {_escape(self.sampler)}:</b> {_escape(self._summary())}</div>"
            '<table style="margin:6px 0;table-layout:auto;width:100%">'
            f"<thead>{line('th', *_COLUMNS)}</thead>"
            f"<tbody>{''.join(rows)}</tbody></table>"
            f'<div style="font-size:90%">{"<br>".join(map(_escape, self._footer()))}</div></div>'
        )

    def _summary(self) -> str:
        verdicts = list(self.verdicts.values())
        words = {FAIL: "failed", PASS: "passed", UNSURE: "without enough draws", SKIPPED: "not run"}
        tally = ", ".join(f"{verdicts.count(key)} {word}" for key, word in words.items() if key in verdicts)
        headline = {PASS: "pass", FAIL: "FAIL", UNSURE: "no flaw found, but not enough draws for a pass"}
        return f"{headline[self.verdict]} ({tally})"

    def _footer(self) -> list[str]:
        return [
            *self.notes,
            f"{self.settings}. False alarms: under 1 audit in 1000. Intervals: exact, at 99.995%.",
        ]


def _escape(text: str) -> str:
    """Jupyter would typeset whatever lies between two dollar signs of one text node."""
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
