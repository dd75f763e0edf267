"""A placement's rows as an engine's file. docs/placement.md specifies each."""

import gzip
import io
import json
import math
import os
import pickle
import reprlib
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml

from moelab.checks import check_choice
from moelab.placement.slots import MAX_SLOTS, check_nodes, check_slots, contiguous_row
from moelab.traces.fields import MAX_LAYERS
from moelab.traces.format import replacing
from moelab.traces.integers import Integer, as_int

ENGINES = ("sglang", "tensorrt-llm", "vllm")
MAX_BYTES = 2 << 20  # 25 times DeepSeek-V3's file; PyYAML takes many seconds over this much
TOO_LARGE = f"it is over a placement file's limit of {MAX_BYTES >> 20} MiB"
MAP, SLOTS, ASSIGNMENTS = "physical_to_logical_map", "num_slots", "initial_global_assignments"
UPDATES = "layer_updates_per_iter"
DAMAGED = (json.JSONDecodeError, yaml.YAMLError, zipfile.BadZipFile, zlib.error)

File = str | os.PathLike[str]
Rows = dict[int, list[int]]  # by the file's layer number


def save(
    path: File, engine: str, rows: Rows, ranks: int, depth: Integer | None, nodes: Integer | None
) -> None:
    check_path(path)
    check_choice("engine", engine, ENGINES)
    if engine == "sglang":
        if not os.fspath(path).endswith(".json"):
            raise ValueError(f"path must end in .json, or SGLang will not open it, got {path}")
        _check_sglang_balance(rows, ranks, nodes)
    experts, slots = max(rows[min(rows)]) + 1, len(rows[min(rows)])  # a row holds every expert
    if engine == "sglang" or depth is not None:
        depth = as_int("num_layers", max(rows) + 1 if depth is None else depth, max(rows) + 1, MAX_LAYERS)
        cyclic = [slot % experts for slot in range(slots)]
        default = contiguous_row(experts, slots, ranks) if engine == "tensorrt-llm" else cyclic
        rows = {layer: rows.get(layer, default) for layer in range(depth)}

    # A list of integers prints as both JSON and YAML spell it. Their loaders fail on a key they do not know.
    file = io.BytesIO()
    if engine == "sglang":
        file.write((f'{{"{MAP}": [\n' + ",\n".join(f"  {row}" for row in rows.values()) + "\n]}\n").encode())
    elif engine == "tensorrt-llm":
        text = f"{ASSIGNMENTS}:\n" + "".join(f"  {layer}: {row}\n" for layer, row in rows.items())
        file.write(f"{text}{UPDATES}: 0\n{SLOTS}: {slots}\n".encode())  # slots last, so a cut file is refused
    else:
        np.savez(file, phys2log=list(rows.values()), layer_ids=list(rows), world_size=ranks)
    if len(file.getvalue()) > MAX_BYTES:
        raise ValueError(f"cannot save {path}: {TOO_LARGE}")
    with replacing(path) as draft:
        draft.write_bytes(file.getvalue())


def _check_sglang_balance(rows: Rows, ranks: int, nodes: Integer | None) -> None:
    """SGLang sends to an expert's first replica on the sender's GPU, else on its node if that has only some,
    else to any. So replicas get equal loads if no rank or node has several without having them all.
    """
    replicas = np.array([np.bincount(row) for row in rows.values()])
    if nodes is None and ranks > 8 and replicas.max() > 2:
        raise ValueError(f"SGLang's balance on {ranks} ranks depends on the machines: plan with nodes=")
    nodes = check_nodes(ranks, nodes)
    for (layer, row), total in zip(rows.items(), replicas, strict=True):
        for kind, parts in (("rank", ranks), ("node", nodes)):
            most = np.max([np.bincount(own, minlength=len(total)) for own in np.reshape(row, (parts, -1))], 0)
            if len(uneven := np.flatnonzero((most > 1) & (most < total))):
                raise ValueError(
                    f"SGLang would not give this score: in layer {layer} one {kind} has several of expert "
                    f"{uneven[0]}'s replicas, and SGLang favours the first. Plan afresh with nodes={nodes}"
                )


def check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")


def _parse(path: Path) -> Any:
    """The file as dicts, lists and numbers."""
    _check_size(path.stat().st_size)
    if not path.is_file():
        raise ValueError("it is not a regular file")
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
            _check_size(len(data))
        if data.startswith(b"PK\x03\x04"):
            return _arrays(io.BytesIO(data))
        text = data.decode(json.detect_encoding(data))
        if SLOTS in text or ASSIGNMENTS in text:
            return yaml.load(text, _Yaml)
        return json.loads(text, object_pairs_hook=_distinct) if text.lstrip().startswith("{") else None
    except UnicodeError:
        raise ValueError("it is neither a .npz or .pt file, nor text in UTF-8 or UTF-16") from None
    except pickle.UnpicklingError:
        raise ValueError("it is damaged, or holds more than tensors and plain data") from None
    except (*DAMAGED, EOFError, MemoryError, OSError, RuntimeError) as error:
        raise ValueError(f"it is truncated or damaged ({' '.join(str(error).split()):.200})") from None


def _arrays(file: io.BytesIO) -> Any:
    """NumPy and torch both write zip files."""
    entries = zipfile.ZipFile(file).infolist()
    _check_size(sum(entry.file_size for entry in entries))
    file.seek(0)
    if all(entry.filename.endswith(".npy") for entry in entries):
        content = dict(np.load(file, allow_pickle=False))
    elif not isinstance(content := torch.load(file, map_location="cpu", weights_only=True), dict):
        return None
    arrays = {key: value for key, value in content.items() if isinstance(value, np.ndarray | torch.Tensor)}
    _check_size(sum(math.prod(max(size, 1) for size in array.shape) for array in arrays.values()))
    return content | {key: array.tolist() for key, array in arrays.items()}


def _distinct(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """JSON's and YAML's parsers would keep the last of two equal keys."""
    content = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it has the key {reprlib.repr(key)} twice")
        content[key] = value
    return content


class _Yaml(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return _distinct(self.construct_pairs(node, deep))


def read(path: File, ranks: int | None, experts: int | None, layers: Sequence[int] | None) -> dict[str, Any]:
    """The arguments for a `Placement`."""
    content = _parse(Path(path).expanduser())
    rows, stated = _rows_and_ranks(content if isinstance(content, dict) else {})
    ranks = ranks or stated
    if stated not in (None, ranks):
        raise ValueError(f"ranks={ranks} was given, but the file has {stated}")
    needed = {"ranks": ranks} if rows else {"ranks": ranks, "num_experts": experts, "layers": layers}
    if missing := [f"{name}=" for name, hint in needed.items() if hint is None]:
        lacks = "does not say how many ranks share its slots" if rows else "gives only the number of slots"
        raise ValueError(f"it {lacks}: pass {', '.join(missing)}")
    assert ranks is not None
    if not rows:
        assert experts is not None and layers is not None
        _, slots = check_slots(experts, ranks, _integer(SLOTS, content[SLOTS]), repeats=True)
        rows = dict.fromkeys(layers, contiguous_row(experts, slots, ranks))
    layers = list(rows) if layers is None else layers
    if "layer_list" in content:
        if len(layers) != len(rows):
            raise ValueError(f"it counts MoE layers alone, so layers must name all {len(rows)} of them")
        rows = dict(zip(sorted(layers), rows.values(), strict=True))
    if absent := [layer for layer in layers if layer not in rows]:
        raise ValueError(f"layers has {absent[0]}, and the file only {reprlib.repr(list(rows))}")
    table = [rows[layer] for layer in layers]
    found = max(map(max, table)) + 1  # a row holds every expert
    if experts not in (None, found):
        raise ValueError(f"num_experts={experts} was given, but the file has {found}")
    return dict(table=table, ranks=ranks, num_experts=found, layers=layers)


def _rows_and_ranks(content: dict[Any, Any]) -> tuple[Rows, int | None]:
    """No rows for TensorRT-LLM's online mode, whose file may leave the table out. JSON's keys are text."""
    if MAP in content:
        _check_keys(content, MAP)
        return _rows(enumerate(_table(content, MAP))), None
    if content.keys() & {SLOTS, ASSIGNMENTS}:
        standard = {key: value for key, value in content.items() if (key, value) != ("mode", "standard")}
        _check_keys(standard, SLOTS, ASSIGNMENTS, UPDATES)
        slots = as_int(SLOTS, _integer(SLOTS, content[SLOTS]), 1, MAX_SLOTS)
        rows = {} if content.get(ASSIGNMENTS) is None else _table(content, ASSIGNMENTS, dict)
        return _rows(((int(k) if str(k).isdecimal() else k, rows[k]) for k in rows), slots), None
    if "phys2log" in content:
        pairs = zip(_table(content, "layer_ids"), _table(content, "phys2log"), strict=True)
        return _rows(pairs), _integer("world_size", content["world_size"])
    if "layer_list" in content:
        entries = _table(content, "layer_list")
        held = [[device["device_expert"] for device in entry["device_list"]] for entry in entries]
        if len({(len(devices), len(own)) for devices in held for own in devices}) != 1:
            raise ValueError("every layer must have the same number of devices, each with as many experts")
        rows = _rows((entry["layer_id"], [*chain(*own)]) for entry, own in zip(entries, held, strict=True))
        if list(rows) != sorted(rows):
            raise ValueError("layer_id must rise through layer_list, which vllm-ascend reads in order")
        return rows, len(held[0])
    if "logical_count" in content:
        raise ValueError("it holds SGLang's loads (logical_count), and no placement")
    found = f"its keys are {[*content]!r:.200}" if content else "it is empty, or starts with other text"
    raise ValueError(f"it has neither SGLang's {MAP} nor {SLOTS}, phys2log or layer_list: {found}")


def _check_keys(content: dict[Any, Any], *known: str) -> None:
    if unknown := [key for key in content if key not in known]:
        raise ValueError(f"it has the key {unknown[0]!r:.80}, and may have only {', '.join(known)}")


def _table(content: dict[Any, Any], key: str, kind: Any = list) -> Any:
    if not isinstance(table := content[key], kind) or not 1 <= len(table) <= MAX_LAYERS:
        raise ValueError(
            f"{key} must be a {kind.__name__} of 1 to {MAX_LAYERS} rows, got {reprlib.repr(table)}"
        )
    return table


def _rows(pairs: Iterable[tuple[Any, Any]], slots: int | None = None) -> Rows:
    rows = _distinct([(_integer("a layer's number", layer), row) for layer, row in pairs])
    for layer, row in rows.items():
        if not isinstance(row, list) or not 1 <= len(row) <= MAX_SLOTS:
            raise ValueError(f"layer {layer} must list 1 to {MAX_SLOTS} experts, got {reprlib.repr(row)}")
        if len(row) != (slots := slots or len(row)):
            raise ValueError(f"layer {layer} must have the file's {slots} slots, got {len(row)}")
        rows[layer] = [_integer(f"an expert of layer {layer}", expert) for expert in row]
    return rows


def _integer(name: str, value: Any) -> int:
    """Its error stays short: through aliases, a small YAML file can hold a vast value."""
    if type(value) not in (int, float) or not 0 <= value < 2**31 or value % 1:
        raise ValueError(f"{name} must be an integer from 0 to 2**31 - 1, got {reprlib.repr(value):.80}")
    return int(value)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(TOO_LARGE)
