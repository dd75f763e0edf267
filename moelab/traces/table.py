"""`Table`: the base of the small results that print readably and go into pandas in one call."""

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

_PRINT = {"index": False, "max_rows": 24, "float_format": " {:.3f}".format}


class Table:
    """A subclass gives `_title` and `to_dict`, and `_summary` if its rows are not what to print.

    As a dataclass it needs `repr=False`.
    """

    def to_dict(self) -> dict[str, Any]:
        """Columns of one length, each a list or a NumPy array."""
        raise NotImplementedError

    def to_pandas(self) -> Any:
        """The columns of `to_dict` as a `pandas.DataFrame`."""
        return _frame(self.to_dict())

    def _title(self) -> str:
        raise NotImplementedError

    def _summary(self) -> dict[str, Any]:
        return self.to_dict()

    def __repr__(self) -> str:
        frame = _frame(self._summary())
        if frame.empty:
            return self._title()
        # pandas leaves only one space between columns, and names and texts hold spaces of their own.
        padded = {name: " {}".format for name in frame.select_dtypes(exclude="number")}
        rows = frame.to_string(header=[f" {name}" for name in frame], formatters=padded, **_PRINT)
        return f"{self._title()}\n{rows}"

    def _repr_html_(self) -> str:
        """The classes keep a user's dollar signs from being read as maths."""
        frame = _frame(self._summary())
        rows = "" if frame.columns.empty else frame.to_html(border=0, **_PRINT)
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(self._title())}</p>'
            f'<div style="white-space:nowrap">{rows}</div></div>'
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


def _frame(columns: dict[str, Any]) -> Any:
    import pandas  # here, so that `import moelab` does not load it

    return pandas.DataFrame(columns)
