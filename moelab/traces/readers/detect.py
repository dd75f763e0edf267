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


def files_of(path: Path) -> list[Path]:
    path.stat()  # raises if it is missing
    if path.name == tensorrt_llm.META:
        path = path.parent
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ValueError("it is not a regular file")
    files = sorted(filter(Path.is_file, path.iterdir()), key=_natural)
    for pattern in _PATTERNS:
        found = [file for file in files if re.fullmatch(pattern, file.name)]
        if found := [file for file in found if file.name != tensorrt_llm.META]:
            return found
    raise ValueError(f"the folder has no routing file ({_KINDS})")


def reader_of(path: Path) -> ModuleType | None:
    """None for an empty file, which a rank with no MoE layer may leave."""
    with path.open("rb") as file:
        start = file.read(9)
        file.seek(0)
        if not start:
            return None
        if start.startswith(b"\x93NUMPY"):
            return arrays
        if start[4:] == b"\0\0\0\0{":
            return _safetensors_reader(path)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                is_torch = any(name.endswith("/data.pkl") for name in archive.namelist())
            return sglang_recorder if is_torch else arrays
        if re.match(rb"\x80[\x02-\x05]", start) or path.suffix == ".pkl":
            raise ValueError(
                "it is a pickle, which can run code when opened, so moelab never opens one. "
                "Record again with a newer engine, or convert it yourself if you trust it"
            )
        try:
            first = next(records(file), {})
        except ValueError as error:
            raise ValueError(f"it is truncated, or is not one of: {_KINDS}. As JSON: {error}") from None
    if "top_indices" in first:
        return megatron
    if responses.KEYS & first.keys():
        return responses
    raise ValueError(f"it has neither routed_experts nor top_indices; its keys are {list(first)!r:.200}")


def _safetensors_reader(path: Path) -> ModuleType:
    with safe_open(path, "pt") as file:
        is_counts = HEADER not in (file.metadata() or {}) and all(
            map(tensorrt_llm.KEY.fullmatch, file.keys())
        )
    return tensorrt_llm if is_counts else saved


def _natural(path: Path) -> list[int | str]:
    """Sorts rank2 before rank10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path.name))]
