"""Which files a path means, and which reader takes them. A file is known by its content."""

import re
import zipfile
from pathlib import Path
from types import ModuleType
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from moelab.traces.columns import WANTED, meaning
from moelab.traces.format import HEADER
from moelab.traces.readers import arrays, megatron, responses, saved, sglang_recorder, tables, tensorrt_llm
from moelab.traces.readers.job import plain_name
from moelab.traces.readers.text import records

# In a folder, the first of these that matches is read, in either case and with or without .gz.
_PATTERNS = (
    r"rank\d+\.safetensors",
    r"router_trace_rank\d+\.jsonl",
    r"expert_distribution_recorder_.*\.pt",
    r"rank_\d+\.pkl",
    r".+\.(npy|npz|json|jsonl|ndjson|pt|safetensors|csv|tsv|parquet)",
)
# Hidden files, and what engines write beside their routing.
_BESIDE = re.compile(r"\.|meta_info\.json|(cooccurrence|router_state|hidden_states|logits)_rank\d+\.")
_UNREADABLE = re.compile(r"(?i)\.(gz|tgz|bz2|xz|zst|zip|tar|7z|pkl|pickle|xlsx|ods|arrow|h5)$")
_RANK = re.compile(r"(?i)(?:rank_?|recorder_[\d.]+_)(\d+)\.[a-z]")
_KINDS = (
    "a saved trace, vLLM or SGLang responses, an SGLang recorder file, TensorRT-LLM statistics, "
    "a Megatron router trace, .npy or .npz, or a table in CSV, Parquet or JSON lines"
)
_SOME = "To load some of a folder's files, pass a list of their paths"
_UNPACK = "it is an archive, or compressed by something other than gzip: unpack it first"
# Files that are often taken for a dump, by their first bytes.
_MISTAKES = {
    rb"\x80[\x02-\x05]": "it is a pickle, which can run code when opened, so moelab never opens one. "
    "Record again with a newer engine, or convert it yourself if you trust it",
    rb"(?s)\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": _UNPACK,
    rb"\s*data:": 'it is a stream of events: send the request with "stream": false',
    rb"HTTP/": "it begins with HTTP headers: save only the response's body",
    rb"\s*\[?\{'": "it is Python's printout of a dict: save it with json.dump",
    rb"\s*\[\s*\[": "it is a bare list: pass it to RoutingTrace.from_ids or from_counts",
    rb"version https://git-lfs": "it is a Git LFS pointer: fetch the file with git lfs pull",
}


def files_of(path: Path) -> list[Path]:
    path.stat()  # raises if it is missing
    if path.name == tensorrt_llm.META:
        path = path.parent
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ValueError("it is not a regular file")
    entries = sorted((entry for entry in path.iterdir() if not _BESIDE.match(entry.name)), key=natural)
    for pattern in _PATTERNS:
        if found := [entry for entry in entries if entry.is_file() and _is_named(entry, pattern)]:
            break
    else:
        raise ValueError(f"the folder has no routing file ({_KINDS}); folders inside it are not searched")
    if others := [entry.name for entry in sorted({*entries} - {*found}) if _looks_like_data(entry)]:
        raise ValueError(f"it also holds {', '.join(others):.300}, which would be left out. {_SOME}")
    if twins := [file.name for file in found if plain_name(file) != file and plain_name(file).exists()]:
        raise ValueError(f"it holds {twins[0]} both compressed and not. {_SOME}")
    ranks = {int(match[1]) for file in found if (match := _RANK.search(file.name))}
    end = min(max(ranks, default=0), len(ranks) + 8)  # a name may hold any number, however large
    if missing := [rank for rank in range(end) if rank not in ranks]:
        raise ValueError(f"it has no file for rank {', '.join(map(str, missing))}. {_SOME}")
    return found


def _is_named(path: Path, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, plain_name(path).name, re.IGNORECASE))


def _looks_like_data(path: Path) -> bool:
    if path.is_dir():
        return any(_is_named(inner, _PATTERNS[-1]) for inner in path.glob("[!.]*"))
    if not path.is_file():  # a link whose target is gone, for one
        return _is_named(path, _PATTERNS[-1])
    try:
        with path.open("rb") as file:
            return bool(_UNREADABLE.search(path.name)) or reader_of(file) is not None
    except (ValueError, OSError, RecursionError, SafetensorError, zipfile.BadZipFile):
        return False


def reader_of(file: BinaryIO) -> ModuleType | None:
    """None for an empty or blank file, which a rank with no MoE layer may leave."""
    start = file.read(512)
    file.seek(0)
    if start.startswith(b"\x93NUMPY"):
        return arrays
    if start.startswith(tables.PARQUET):
        return tables
    if start[4:9] == b"\0\0\0\0{":
        return _safetensors_reader(file.name)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
        if any(name.endswith("/data.pkl") for name in names):
            return sglang_recorder
        if {"xl/workbook.xml", "content.xml"} & {*names}:
            raise ValueError("it is a spreadsheet's workbook: save it as CSV UTF-8")
        if not any(name.endswith(".npy") for name in names):
            raise ValueError(_UNPACK)
        return arrays
    try:
        first = next(records(file), None)
    except ValueError as error:
        if causes := [cause for pattern, cause in _MISTAKES.items() if re.match(pattern, start)]:
            raise ValueError(causes[0]) from None
        if tables.is_csv(Path(file.name)):
            return tables
        raise ValueError(f"it is truncated or foreign: {error}. moelab reads {_KINDS}") from None
    if first is None:
        return None
    if "top_indices" in first:
        return megatron
    if responses.KEYS & first.keys():
        return responses
    if {"logical_count", "physical_to_logical_map"} & first.keys():
        return sglang_recorder
    if "expert" in map(meaning, first):
        return tables
    raise ValueError(
        f"it has no routed_experts, top_indices or logical_count, and a table needs {WANTED}; its keys are "
        f"{list(first)!r:.200}. {_SOME}"
    )


def _safetensors_reader(path: str) -> ModuleType:
    with safe_open(path, "pt") as file:
        is_counts = HEADER not in (file.metadata() or {}) and all(
            map(tensorrt_llm.KEY.fullmatch, file.keys())
        )
    return tensorrt_llm if is_counts else saved


def natural(path: Path) -> list[int | str]:
    """Sorts rank2 before rank10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
