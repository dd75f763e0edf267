"""vLLM's responses under `--enable-return-routed-experts`. Each choice is one text."""

import re
from typing import Any

import numpy as np

from moelab.traces.readers.arrays import add_npy, add_raw
from moelab.traces.readers.ids import Ids
from moelab.traces.readers.text import Base64

_NEMO = re.compile(r"nrlre1:(u?int(?:8|16|32|64)):(\d+)x(\d+)x(\d+):")


def add(ids: Ids, response: dict[str, Any], label: str) -> list[bool]:
    """Add a response's choices, and say which of them had routing."""
    choices = response.get("choices") or [response]
    prompt = response.get("prompt_routed_experts")  # only some versions keep the prompt's rows apart
    found = []
    for index, choice in enumerate(choices):
        for part in (prompt, choice.get("routed_experts")):
            if part:
                _add_part(ids, part)
        found.append(ids.pending > 0)
        ids.end_text(
            f"{label}/{index}" if len(choices) > 1 else label,
            token_ids=None if prompt else _token_ids(response, choice, ids.pending),
        )
    return found


def _add_part(ids: Ids, part: Any) -> None:
    if isinstance(part, list):
        ids.add(np.array(part))
    elif isinstance(part, str) and (header := _NEMO.match(part)):
        data = Base64(part[header.end() :])
        add_raw(ids, data, data.size, [int(size) for size in header.groups()[1:]], np.dtype(header[1]))
    else:
        data = Base64(part)
        add_npy(ids, data, data.size, either_order=False)


def _token_ids(response: dict[str, Any], choice: dict[str, Any], rows: int) -> list[int] | None:
    """Under `return_token_ids`. The last token has no row, and a request may skip leading rows."""
    prompt = choice.get("prompt_token_ids") or response.get("prompt_token_ids")
    if not prompt or not choice.get("token_ids"):
        return None
    read = [*prompt, *choice["token_ids"]][:-1]
    return read[len(read) - rows :] if rows <= len(read) else None
