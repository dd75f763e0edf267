"""Reading a table's columns: what their names mean, and the numbers in their cells."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

# Each column, and the other names that people's hooks give it.
COLUMNS = {
    "token": "token_idx token_index token_pos position pos",
    "layer": "layer_id layer_idx layer_index",
    "expert": "experts expert_id expert_ids expert_idx topk_ids topk_idx topk_indices selected_experts",
    "choice": "",
    "weight": "weights topk_weights routing_weights",
    "text_id": "sequence sequence_id seq seq_id seq_idx request_id req_id prompt_id sample_id",
    **dict.fromkeys(("score_margin", "token_id", "step", "decode"), ""),
    **dict.fromkeys(("label", "token_text", "label_json", "token_text_json"), ""),
}
_MEANINGS = {name: column for column, others in COLUMNS.items() for name in (column, *others.split())}
WANTED = "the columns token, layer, and expert or a column of lists such as topk_ids"
_LIST = r"^\s*(?:\w+\()?[\[(]([^\[\]]*)[\])](?:[^\[\]]*\))?\s*$"  # as Python, NumPy or torch prints one


def meaning(name: Any) -> str | None:
    """Which of `COLUMNS` a table's column is."""
    return _MEANINGS.get(re.sub(r"[ -]", "_", str(name).strip().lower()))


def find_columns(names: Iterable[Any]) -> dict[str, Any]:
    """The table's own name for each of `COLUMNS` that it has."""
    names = list(names)
    found: dict[str, Any] = {}
    several = sum(meaning(name) == "token" for name in names) > 1
    for name in names:
        column = meaning(name)
        if several and str(name).strip().lower() == "token":  # beside a position, it is the token itself
            column = "the token"
        if column in found:
            raise ValueError(f"the columns {found[column]!r} and {name!r} both give the {column}: drop one")
        if column:
            found[column] = name
    if not {"token", "layer", "expert"} <= found.keys():
        raise ValueError(f"a table needs {WANTED}; its columns are {names!r:.300}")
    return found


def holds_lists(column: Any) -> bool:
    cell = column.iloc[0]
    return bool(re.match(_LIST, cell)) if isinstance(cell, str) else not np.isscalar(cell)


def read_numbers(column: Any, *, whole: bool = True, lists: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """A column's numbers, and how many each row has. With `lists`, a cell may hold several."""
    import pandas

    cells, lengths = column, np.ones(len(column), np.int64)
    if lists and holds_lists(column):
        items = [_items(cell) for cell in column]
        lengths = np.array([len(each) for each in items])
        cells = pandas.Series([item for each in items for item in each], dtype=object)
    if cells.dtype.kind not in "iuf":
        cells = cells.astype(str).fillna("").str.strip()
        cells = cells if whole else cells.str.replace(",", ".")  # a decimal comma
    values = pandas.to_numeric(cells, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if whole:
        wrong = ~(np.abs(values) <= 2**53) | (values != values.round())
    else:
        wrong = np.isnan(values) & ~(cells.isna() | cells.isin(["", "nan", "NaN", "None"])).to_numpy()
    if wrong.any():
        kind = f"{'whole ' * whole}numbers{', or lists of them such as [3, 5]' * lists}"
        raise bad_cell(column, np.searchsorted(lengths.cumsum(), wrong.argmax(), "right"), kind)
    return values.astype(np.int64) if whole else values, lengths


def _items(cell: Any) -> list[Any]:
    if isinstance(cell, str) and (match := re.match(_LIST, cell)):
        return re.sub(r"np\.\w+\(|[),]", " ", match[1]).split()
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def bad_cell(column: Any, row: Any, wanted: str) -> ValueError:
    (cell,) = column.iloc[[row]].tolist()
    return ValueError(f"the column {column.name!r} must hold {wanted}, but row {row + 1:,} has {cell!r:.80}")
