"""Which files a path means, and which reader takes them. A file is known by its content."""

import re
import zipfile
from pathlib import Path
from types import ModuleType

from safetensors import safe_open

from moelab.traces.format import HEADER
from moelab.traces.readers import arrays, megatron, responses, saved, sglang_recorder, tensorrt_llm
from moelab.traces.readers.text import records

# In a folder, the first of these that matches. Engines keep other files beside their own.
_PATTERNS = (
    r"rank\d+\.safetensors",
    r"router_trace_rank\d+\.jsonl",
    r"expert_distribution_recorder_.*\.pt",
    r"rank_\d+\.pkl",
    r"[^.].*\.(npy|npz|json|jsonl|pt|safetensors)",
)
_KINDS = (
    "a saved trace, vLLM or SGLang responses, an SGLang recorder file, TensorRT-LLM statistics, "
    "a Megatron router trace, .npy or .npz"
)
_UNPACK = "it is compressed or an archive: unpack it first"
# Files that are often taken for a dump, by their first bytes.
_MISTAKES = {
    rb"\x80[\x02-\x05]": "it is a pickle, which can run code when opened, so moelab never opens one. "
    "Record again with a newer engine, or convert it yourself if you trust it",
    rb"(?s)\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": _UNPACK,
    rb"\xff\xfe|\xfe\xff": "it is UTF-16, as PowerShell's > writes: save it as UTF-8",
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
    files = sorted(filter(Path.is_file, path.iterdir()), key=natural)
    for pattern in _PATTERNS:
        found = [file for file in files if re.fullmatch(pattern, file.name)]
        if found := [file for file in found if file.name != tensorrt_llm.META]:
            return found
    raise ValueError(f"the folder has no routing file ({_KINDS}); folders inside it are not searched")


def reader_of(path: Path) -> ModuleType | None:
    """None for an empty or blank file, which a rank with no MoE layer may leave."""
    with path.open("rb") as file:
        start = file.read(512)
        file.seek(0)
        if start.startswith(b"\x93NUMPY"):
            return arrays
        if start[4:9] == b"\0\0\0\0{":
            return _safetensors_reader(path)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                names = archive.namelist()
            if any(name.endswith("/data.pkl") for name in names):
                return sglang_recorder
            if not any(name.endswith(".npy") for name in names):
                raise ValueError(_UNPACK)
            return arrays
        try:
            first = next(records(file), None)
        except ValueError as error:
            causes = (cause for pattern, cause in _MISTAKES.items() if re.match(pattern, start))
            raise ValueError(
                next(causes, f"it is truncated or foreign: {error}. moelab reads {_KINDS}")
            ) from None
    if first is None:
        return None
    if "top_indices" in first:
        return megatron
    if responses.KEYS & first.keys():
        return responses
    if {"logical_count", "physical_to_logical_map"} & first.keys():
        return sglang_recorder
    raise ValueError(
        f"it has no routed_experts, top_indices or logical_count; its keys are {list(first)!r:.200}"
    )


def _safetensors_reader(path: Path) -> ModuleType:
    with safe_open(path, "pt") as file:
        is_counts = HEADER not in (file.metadata() or {}) and all(
            map(tensorrt_llm.KEY.fullmatch, file.keys())
        )
    return tensorrt_llm if is_counts else saved


def natural(path: Path) -> list[int | str]:
    """Sorts rank2 before rank10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path)))]
