"""`Table`: the base of the small results that print readably and go into pandas in one call."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from moelab.extras import needs_extra

_ROWS = 24  # the most that a repr shows


class Table:
    """A subclass gives `_title` and `to_dict`, and `_summary` if its rows are not what to print.

    As a dataclass it needs `repr=False`.
    """

    def to_dict(self) -> dict[str, Any]:
        """Columns of one length, each a list or a NumPy array."""
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """The columns of `to_dict` as a `pandas.DataFrame`."""
        with needs_extra("notebooks"):
            import pandas
        return pandas.DataFrame(self.to_dict())

    def _title(self) -> str:
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        return self.to_dict()

    def _cells(self) -> list[list[str]]:
        """The header, then the rows, less the middle of a long table."""
        columns = self._summary()
        count = len(next(iter(columns.values())))
        rows = range(count) if count <= _ROWS else [*range(_ROWS // 2), None, *range(count - 4, count)]
        body = [["..." if row is None else _cell(each[row]) for each in columns.values()] for row in rows]
        return [list(columns), *body]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join([self._title(), *("  ".join(map(str.rjust, row, widths)) for row in cells)])

    def _repr_html_(self) -> str:
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for index, row in enumerate(self._cells())
            for tag in ["td" if index else "th"]
        ]
        # The classes keep Jupyter from reading text between two dollar signs as mathematics.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._title())}</p>'
            f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table></div>"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Columns(Table):
    """A table and nothing more."""

    title: str
    columns: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        return dict(self.columns)

    def _title(self) -> str:
        return self.title


def long_form(axes: dict[str, Any], **values: Tensor) -> dict[str, Any]:
    """Columns with a row for each element of `values`. `axes` names each dimension and its positions."""
    grids = np.meshgrid(*(np.asarray(positions) for positions in axes.values()), indexing="ij")
    columns = {name: grid.ravel() for name, grid in zip(axes, grids, strict=True)}
    return columns | {name: value.numpy().flatten() for name, value in values.items()}


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.3f}"
    text = str(value)
    text = text if text.isprintable() else repr(text)[1:-1]
    return text if len(text) <= 48 else text[:45] + "..."
