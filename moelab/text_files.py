"""The texts that `moelab record` finds in a file."""

from itertools import pairwise
from pathlib import Path
from typing import Any

from moelab.traces.readers.text import records


def read_texts(path: Path, *, lines: bool) -> list[str]:
    """The field "text" of each JSON record; or a plain file, whole or by `lines`. Blank ones are skipped."""
    try:
        if path.suffix.lower() in (".csv", ".tsv", ".json", ".parquet"):
            raise ValueError('save its texts as .jsonl with a field "text", or rename it to .txt')
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            with path.open("rb") as file:
                texts = [record.get("text") for record in records(file)]
            if odd := [number for number, text in enumerate(texts, 1) if not isinstance(text, str)]:
                raise ValueError(f'record {odd[0]} has no field "text" that holds a string')
        else:
            whole = path.read_text(encoding="utf-8-sig")
            if "\0" in whole:
                raise ValueError("it is not UTF-8 text: it has NUL bytes")
            texts = [*whole.split("\n")] if lines else [whole]
        if not (found := [text for text in texts if text and text.strip()]):
            raise ValueError("it has no text")
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return found


def cut_text(text: str, tokenizer: Any, size: int) -> list[str]:
    """Pieces of about `size` tokens, which together are the text. No character is split."""
    spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    if "offset_mapping" not in spans:
        raise ValueError(f"{type(tokenizer).__name__} gives no offsets to cut texts by: use record_texts")
    ends = sorted({0, len(text), *(end for _, end in spans["offset_mapping"][size - 1 : -1 : size])})
    return [text[start:end] for start, end in pairwise(ends)]
