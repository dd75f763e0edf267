"""A table that someone's own hooks logged, or that `to_pandas` made: CSV, Parquet or JSON lines."""

import csv
import json
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from moelab.traces.columns import find_columns, meaning
from moelab.traces.frames import from_frame
from moelab.traces.readers.job import Job, plain_name
from moelab.traces.readers.text import records
from moelab.traces.trace import RoutingTrace

PARQUET = b"PAR1"
_SPREADSHEET_ROWS = 1 << 20
_TEXTS = ("token_text", "label", "the token", "text_id")


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    if job.physical_to_logical is not None:
        raise ValueError("physical_to_logical is for an engine's files; a table must hold experts, not slots")
    traces = []
    for path, file in job.each(paths):
        fields, notes = from_frame(_frame(file))
        job.notes += notes
        fields["labels"] = fields["labels"] or [plain_name(path).stem]
        trace = RoutingTrace.from_ids(
            num_experts=job.need("num_experts")[0], no_expert=job.no_expert, **fields
        )
        job.states("top_k", fields["ids"].shape[2])
        keep, layers = job.choose_layers(trace.layers, [True] * len(trace.layers))
        traces.append(replace(trace.select(layers=[trace.layers[i] for i in keep]), layers=tuple(layers)))
    return job.join(traces)


def is_csv(path: Path) -> bool:
    """By its header, or else by its name, so that the error lists its columns."""
    return {"layer", "expert"} <= {*map(meaning, _header(path)[2])} or path.suffix.lower() in (".csv", ".tsv")


def _header(path: Path) -> tuple[int, str, list[str], str]:
    """A CSV file's lines above its header, its separator, its columns and its encoding."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(start := file.read(1 << 16))
    lines = start.decode(encoding, "replace").splitlines()[:20] or [""]
    guesses = [
        (at, mark, next(csv.reader([line], delimiter=mark)))
        for at, line in enumerate(lines)
        for mark in ",;\t|"
    ]
    best = max(guesses, key=lambda guess: (len({*map(meaning, guess[2])} - {None}), -guess[0], len(guess[2])))
    return *best, encoding


def _frame(file: BinaryIO) -> Any:
    import pandas

    start = file.read(64)
    file.seek(0)
    if start.startswith(PARQUET):
        return pandas.read_parquet(file)
    if re.match(r"[\s\[]*\{", start.decode(json.detect_encoding(start), "replace")):
        return pandas.DataFrame(records(file))
    above, separator, names, encoding = _header(Path(file.name))
    columns = find_columns(names)
    # A spreadsheet may save `to_pandas` output in any code page. Its texts survive in the ASCII JSON twins.
    exact = "label_json" in columns and ("token_text_json" in columns or "token_text" not in columns)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pandas.errors.DtypeWarning)
        warnings.simplefilter("error", pandas.errors.ParserWarning)
        try:
            frame = pandas.read_csv(
                file,
                sep=separator,
                skiprows=above,
                index_col=False,
                keep_default_na=False,
                dtype={columns[name]: str for name in _TEXTS if name in columns},
                encoding=encoding,
                encoding_errors="replace" if exact else "strict",
            )
        except pandas.errors.ParserWarning:
            raise ValueError("its rows have more cells than its header has names") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"it is not UTF-8: save it as CSV UTF-8 ({error})") from None
    if above + 1 + len(frame) == _SPREADSHEET_ROWS:
        raise ValueError(
            f"it has exactly {_SPREADSHEET_ROWS:,} lines, where a spreadsheet cuts a table short"
        )
    return frame[~frame.eq("").all(axis=1)]
