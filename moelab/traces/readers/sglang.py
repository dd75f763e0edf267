"""SGLang's responses under `return_routed_experts`: raw ids with no shape. Each choice is one text."""

import io
import zlib
from typing import Any

import numpy as np

from moelab.checks import check_choice
from moelab.traces.integers import as_int
from moelab.traces.readers.arrays import add_raw
from moelab.traces.readers.ids import Ids
from moelab.traces.readers.job import check_expansion, expansion_limit
from moelab.traces.readers.text import Base64

_ZLIB = (b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda")


def add(ids: Ids, response: dict[str, Any], label: str) -> list[bool]:
    """Add a response from `/generate` or from the OpenAI routes, and say which choices had routing."""
    choices = response.get("choices") or [response]
    shared = response.get("sglext") or response.get("meta_info") or {}
    if not shared.get("routed_experts"):
        infos = [choice.get("meta_info") or {} for choice in choices]
    elif len(choices) == 1:
        infos = [shared | (response.get("usage") or {})]
    else:
        infos = [shared]  # usage adds up all the choices
        ids.job.notes.append(
            f"{len(choices) - 1} of {len(choices)} choices are absent: sglext holds only the first "
            "choice's routing. Set return_meta_info in a chat request to get them all"
        )
    for index, info in enumerate(infos):
        if part := info.get("routed_experts"):
            if isinstance(part, list):  # decoded before it was saved
                ids.add(np.array(part))
            else:
                _add_encoded(ids, info)
            ids.end_text(f"{label}/{index}" if len(choices) > 1 else str(shared.get("id") or label))
    return [bool(info.get("routed_experts")) for info in infos]


def _add_encoded(ids: Ids, info: dict[str, Any]) -> None:
    ids.shaped_by_hints = True
    _, depth, top_k = ids.job.need("num_experts", "num_layers", "top_k")
    data, size, dtype = _decode(info)
    rows, rest = divmod(size, depth * top_k * dtype.itemsize)
    counts = {name: info.get(name) for name in ("prompt_tokens", "completion_tokens")}
    known = [as_int(name, count, 0) for name, count in counts.items() if count is not None]
    if rest or (len(known) == 2 and rows > sum(known)):
        raise ValueError(
            f"its {size // dtype.itemsize:,} ids are not one row a token of num_layers={depth} by "
            f"top_k={top_k}. num_layers counts dense layers too; if both are right, it is truncated"
        )
    if rows < sum(known) - 1:
        ids.job.notes.append(
            "it has fewer rows than tokens: unless some were skipped, num_layers or top_k is too large"
        )
    add_raw(ids, data, size, (rows, depth, top_k), dtype)


def _decode(info: dict[str, Any]) -> tuple[Any, int, np.dtype]:
    data, name = Base64(info["routed_experts"]), info.get("routed_experts_dtype")
    if name is not None:
        name = str(name).removeprefix("torch.")
        check_choice("routed_experts_dtype", name, ("uint8", "int8", "uint16", "int16", "int32"))
        return data, data.size, np.dtype(name)
    start = data.peek(4)
    if start[:2] not in _ZLIB or start[2:] == b"\0\0":  # the int32 id 376 starts as zlib does
        return data, data.size, np.dtype("<i4")
    inflater = zlib.decompressobj()
    raw = inflater.decompress(data.read(data.size), expansion_limit(data.size) + 1)
    check_expansion(data.size, len(raw))
    if not inflater.eof:
        raise ValueError("its compressed routed_experts is truncated")
    return io.BytesIO(raw), len(raw), np.dtype("<i2")
