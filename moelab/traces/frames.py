"""A trace as a pandas table, and back. docs/engines.md specifies the columns."""

import json
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from moelab.traces.columns import bad_cell, find_columns, holds_lists, read_numbers
from moelab.traces.fields import check_ids_shape, number_labels
from moelab.traces.format import MAX_IDS
from moelab.traces.table import plural

if TYPE_CHECKING:
    from moelab.traces.trace import RoutingTrace

MAX_ROWS = 1 << 26
_STRING = r'"([^"\\]|\\.)*"'


def to_frame(trace: "RoutingTrace") -> Any:
    import pandas

    if trace.ids is None or trace.text_ids is None:
        raise ValueError(f"{trace!r} has no tokens: stats.load(trace).to_pandas() is a table of its counts")
    if (rows := trace.ids.numel()) > MAX_ROWS:
        raise ValueError(
            f"{rows:,} rows are over the limit of {MAX_ROWS:,}: take some with trace.select(...)"
        )
    ids = trace.ids.long()
    token, layer, choice = np.indices(ids.shape).reshape(3, -1)
    columns: dict[str, Any] = {"token": token, "layer": np.array(trace.layers)[layer], "choice": choice}
    logits = (
        None if trace.logits is None else trace.logits.gather(2, ids.clamp(min=0)).where(ids >= 0, np.nan)
    )
    values = {"expert": ids, "weight": trace.weights, "logit": logits, "score_margin": trace.score_margins}
    values |= {"token_id": trace.token_ids, "text_id": trace.text_ids, "step": trace.step_ids}
    for name, value in (values | {"decode": trace.decode}).items():
        if value is not None:
            columns[name] = value.numpy().repeat(rows // max(value.numel(), 1))
    # Spreadsheets and read_csv change texts such as "007", "NA" and "=1+1". They leave a JSON string alone.
    for suffix, spell in (("", _encodable), ("_json", json.dumps)):
        for name, texts, at in (("token_text", trace.tokens, "token"), ("label", trace.labels, "text_id")):
            if texts is not None:
                distinct, codes = number_labels(list(map(spell, texts)))
                columns[name + suffix] = pandas.Categorical.from_codes(
                    codes.numpy()[columns[at]], list(distinct)
                )
    return pandas.DataFrame(columns, copy=False)


def from_frame(frame: Any) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `from_ids`, but for `num_experts`, and what to warn of."""
    import pandas

    if not isinstance(frame, pandas.DataFrame):
        raise TypeError(f"frame must be a pandas.DataFrame, got {type(frame).__name__}")
    indexed = [name for name in frame.index.names if name is not None and name not in frame]
    frame = (frame.reset_index(indexed) if indexed else frame).reset_index(drop=True)
    table = {column: frame[name] for column, name in find_columns(frame.columns).items()}
    if frame.empty:
        raise ValueError("the table has no rows")
    if "the token" in table and pandas.to_numeric(table["the token"], errors="coerce").isna().any():
        table.setdefault("token_text", table["the token"])

    words, notes = _words(table)
    text, labels = _texts(table, words.get("label"))
    ids, lengths = read_numbers(table["expert"], lists=True)
    rows, layers = _arrange(table, text, ids)
    check_ids_shape(shape := (*rows.shape[:2], rows.shape[2] * int(lengths.max())))
    if np.prod(shape) > MAX_IDS:
        raise ValueError(f"with shape {list(shape)} it has over the limit of {MAX_IDS:,} ids")

    def spread(values: np.ndarray, fill: int) -> np.ndarray:
        """[T,L,K], with short lists filled up."""
        wide = np.full((len(frame), lengths.max()), fill, values.dtype)
        wide[np.arange(lengths.max()) < lengths[:, None]] = values
        return wide[rows].reshape(shape)

    def one(name: str, values: np.ndarray, axes: int = 1) -> np.ndarray:
        """The value that all rows of a token share, or with two axes, of a token and layer."""
        cells = values[rows].reshape(*rows.shape[:axes], -1)
        if len(odd := np.argwhere((cells != cells[..., :1]) & ~pandas.isna(cells))):
            token = table["token"].iloc[rows[odd[0, 0], 0, 0]]
            raise ValueError(f"the rows of token {token} differ in the column {table[name].name!r}")
        return cells[..., 0]

    fields = {"ids": spread(ids, -1), "layers": layers, "text_ids": text[rows[:, 0, 0]], "labels": labels}
    if "weight" in table:
        weights, sizes = read_numbers(table["weight"], whole=False, lists=True)
        if len(odd := np.flatnonzero(sizes != lengths)):
            raise bad_cell(table["weight"], odd[0], "a weight for each of the row's experts")
        fields["weights"] = spread(weights, 0)
    if "score_margin" in table:
        fields["score_margins"] = one("score_margin", read_numbers(table["score_margin"], whole=False)[0], 2)
    for name, field in (("token_id", "token_ids"), ("step", "step_ids")):
        if name in table:
            fields[field] = one(name, read_numbers(table[name])[0])
    if "decode" in table:
        flags = table["decode"].astype(str).str.strip().str.lower()
        if len(odd := np.flatnonzero(~flags.isin(["true", "false", "1", "0"]))):
            raise bad_cell(table["decode"], odd[0], "true or false")
        fields["decode"] = one("decode", flags.isin(["true", "1"]).to_numpy())
    if "token_text" in words:
        fields["tokens"] = one("token_text", words["token_text"]).tolist()
    return fields, notes


def _words(table: dict[str, Any]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The columns of text, each from its JSON twin where it has one, and what to warn of."""
    words, notes = {}, []
    for name in ("token_text", "label"):
        if (exact := table.get(f"{name}_json")) is not None:
            codes, cells = exact.factorize(use_na_sentinel=False)
            if odd := [code for code, cell in enumerate(cells) if not re.fullmatch(_STRING, str(cell))]:
                raise bad_cell(exact, (codes == odd[0]).argmax(), "JSON strings, in their quotes")
            texts = [json.loads(cell) for cell in cells]
            words[name] = np.array(texts, object)[codes]
            shown = np.array([*map(_encodable, texts)], object)[codes]
            if name in table and (table[name].astype(object).fillna("").to_numpy() != shown).any():
                notes.append(f"{name} differs from {name}_json, which was read. To keep an edit, drop that")
            table[name] = exact  # so that later errors name the column that was read
        elif name in table:
            if len(odd := np.flatnonzero(table[name].isna()).tolist()):
                raise bad_cell(
                    table[name], odd[0], "text (read a CSV with load_trace, which keeps 'NA' and '')"
                )
            words[name] = table[name].astype(str).to_numpy(object)
    return words, notes


def _texts(table: dict[str, Any], labels: np.ndarray | None) -> tuple[np.ndarray, list[str] | None]:
    """Each row's text, and each text's label."""
    import pandas

    if "text_id" not in table:
        if labels is None:
            return np.zeros(len(table["token"]), int), None
        distinct, places = number_labels(labels)
        return places.numpy(), list(distinct)
    column = table["text_id"]
    text, names = column.astype(object).replace("", None).factorize()
    if (text < 0).any():
        raise bad_cell(column, text.argmin(), "a name or a number")
    if (numbers := pandas.to_numeric(names, errors="coerce")).notna().all():
        order = numbers.argsort(kind="stable")
        text, names = order.argsort()[text], names[order]
    if labels is None:
        return text, [str(name) for name in names]
    first = labels[np.unique(text, return_index=True)[1]]
    if len(odd := np.flatnonzero(first[text] != labels)):
        raise bad_cell(table["label"], odd[0], f"one label for each {column.name}")
    return text, first.tolist()


def _arrange(table: dict[str, Any], text: np.ndarray, ids: np.ndarray) -> Any:
    """[T,L,n], the table's n rows for each token and layer; and the layers' numbers."""
    numbers, token = np.unique(read_numbers(table["token"])[0], return_inverse=True)
    keys, within = np.unique(text * len(numbers) + token, return_inverse=True)
    token = within if len(keys) > len(numbers) else token  # numbers that restart go text after text
    layers, layer = np.unique(read_numbers(table["layer"])[0], return_inverse=True)
    cell = token * len(layers) + layer

    met = keys[np.unique(within, return_index=True)[1].argsort()]  # in the order of the rows
    backwards = (np.diff(met) < 0) & (np.diff(met // len(numbers)) == 0)
    if backwards.any() and numbers[-1] - numbers[0] >= len(numbers):
        raise ValueError(
            f"the column {table['token'].name!r} has gaps and is out of order, as vocabulary ids are. "
            "It must hold each token's position: call the ids token_id, or sort the table by position"
        )

    def name(row: Any) -> str:
        of = f" of {table['text_id'].name} {table['text_id'].iloc[row]}" if "text_id" in table else ""
        return f"token {table['token'].iloc[row]}{of}"

    # What two rows of one token and layer must differ in. A list is all of a token's choices.
    if "choice" in table:
        choice = read_numbers(table["choice"])[0]
    elif not holds_lists(table["expert"]):
        choice = np.where(ids < 0, -1 - np.arange(len(ids)), ids)
    else:
        choice = np.zeros_like(cell)
    rows = np.lexsort((choice, cell))
    if len(twice := rows[1:][(np.diff(cell[rows]) == 0) & (np.diff(choice[rows]) == 0)]):
        raise ValueError(
            f"row {twice.min() + 1:,} repeats {name(twice.min())} in layer {layers[layer[twice.min()]]}. "
            "Drop duplicate rows; if token numbers restart, add a column text_id to tell the sequences apart"
        )
    cells, counts = np.unique(cell, return_counts=True)
    if len(cells) < len(keys) * len(layers) or counts.min() < counts.max():
        full = np.append((cells == np.arange(len(cells))) & (counts == counts.max()), False)
        at, depth = divmod(int(full.argmin()), len(layers))
        found = plural(int((cell == full.argmin()).sum()), "row")
        raise ValueError(
            f"{name((token == at).argmax())} has {found} in layer {layers[depth]}, "
            f"where others have {counts.max()}. The table is cut short or filtered, or its token numbers "
            'restart with no column text_id. For "no expert", write a row with -1'
        )
    if "choice" not in table:
        rows = cell.argsort(kind="stable")  # a token's choices keep the table's order
        # A table whose tokens and layers all come round again may hold two sequences, or two choices.
        returns = np.flatnonzero((cell[1:] == cell[0]) & (cell[:-1] != cell[0])) + 1
        if len(returns) and np.array_equal(cell[returns[0] :], cell[: -returns[0]]):
            raise ValueError(
                f"token numbers restart at row {returns[0] + 1:,}. Add a column text_id if another sequence "
                "starts there, or a column choice if these are more experts of the same tokens"
            )
    return rows.reshape(len(keys), len(layers), -1), layers


def _encodable(text: str) -> str:
    """Without lone surrogates, which pandas cannot hold, and NULs, at which its CSV reader ends a cell."""
    return text.encode(errors="replace").decode().replace("\0", "?")
