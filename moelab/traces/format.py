"""The trace file: safetensors with one JSON header entry. docs/traces.md specifies it."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from moelab.checks import check_int, check_tensor

# A new optional entry keeps the version, because a reader skips what it does not know.
VERSION = 1
MAX_BYTES = 8 << 30
MAX_IDS = MAX_BYTES // 2  # as int16
HEADER = "moelab.trace"
PER_LAYER = ("ids", "weights", "logits", "score_margins")  # [T,L,...]
PER_TOKEN = (*PER_LAYER, "token_ids", "text_ids", "step_ids", "decode")  # [T,...]
TENSORS = (*PER_TOKEN, "step_counts")
STRINGS = ("tokens", "labels")  # JSON held in byte tensors, since a safetensors header ends at 100 MB


def write(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    tensors = {name: fields[name].contiguous() for name in TENSORS if fields[name] is not None}
    if "ids" in tensors and fields["num_experts"] <= 128:
        tensors["ids"] = tensors["ids"].to(torch.int8)
    for name in STRINGS:
        if fields[name] is not None:
            tensors[name] = torch.frombuffer(bytearray(json.dumps(fields[name]), "ascii"), dtype=torch.uint8)
    header = json.dumps(
        {"version": VERSION, "num_experts": fields["num_experts"], "layers": fields["layers"]}
    )
    size = sum(tensor.nbytes for tensor in tensors.values()) + (1 << 16)  # the header is smaller than this
    if size > MAX_BYTES:
        raise ValueError(f"cannot save {path}: {_too_large(size)}; save each `trace.text(i)` by itself")
    with replacing(path) as draft:
        save_file(tensors, draft, {HEADER: header})


def check_target(path: str | os.PathLike[str]) -> Path:
    """Where a file named `path` would be saved."""
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save {path}: it exists and is not a regular file")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A draft to write to. It takes the place of `path` only if the block ends well."""
    target = check_target(path)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.touch()
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot save {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path) -> dict[str, Any]:
    """The fields that a file holds, unchecked. Its tensors may be views of the mapped file."""
    with safe_open(path, "pt") as file:
        fields = _read_header(file.metadata() or {})
        fields |= {name: file.get_tensor(name) for name in {*TENSORS, *STRINGS} & {*file.keys()}}
    for name in STRINGS:
        if name in fields:
            check_tensor(name, fields[name], ("bytes",), (torch.uint8,))
            fields[name] = parse_json(f"its {name} entry", fields[name].numpy().tobytes())
    return fields


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(_too_large(size))


def _read_header(metadata: Mapping[str, str]) -> dict[str, Any]:
    if HEADER not in metadata:
        raise ValueError("it is a safetensors file, but not a moelab trace")
    header = parse_json("its header entry", metadata[HEADER])
    if not isinstance(header, dict):
        raise ValueError(f"its header must be a JSON object, got {header!r:.80}")
    check_int("its format version", header.get("version"))
    if header["version"] > VERSION:
        raise ValueError(
            f"it has format version {header['version']}, and this moelab reads up to {VERSION}; upgrade it"
        )
    return {name: header.get(name) for name in ("num_experts", "layers")}


def whole_as_int(text: str) -> int | float:
    """A JSON `parse_float` that reads 3.0 as 3."""
    return int(number) if (number := float(text)).is_integer() else number


def parse_json(what: str, text: str | bytes) -> Any:
    try:
        return json.loads(text, parse_float=whole_as_int)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None


def _too_large(size: int) -> str:
    return f"it takes {size / 2**30:.1f} GiB, and a trace's limit is {MAX_BYTES / 2**30:g} GiB"
