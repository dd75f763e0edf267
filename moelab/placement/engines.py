"""A placement as the file that SGLang or TensorRT-LLM loads. docs/placement_files.md specifies both."""

import json
import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from moelab.checks import check_choice, check_int
from moelab.placement.placement import MAX_SLOTS, Placement, check_slots, contiguous_row
from moelab.traces.fields import MAX_LAYERS
from moelab.traces.format import replacing
from moelab.traces.integers import Integer, as_int

ENGINES = ("sglang", "tensorrt-llm")
MAX_BYTES = 2 << 20  # 25 times DeepSeek-V3's file; PyYAML takes many seconds over this much
MAP, SLOTS, ASSIGNMENTS = "physical_to_logical_map", "num_slots", "initial_global_assignments"

Rows = dict[int, list[int]]  # by the model's layer number


def save(placement: Placement, path: str | os.PathLike[str], engine: str, num_layers: Integer | None) -> None:
    _check_path(path)
    check_choice("engine", engine, ENGINES)
    if engine == "sglang" and not os.fspath(path).endswith(".json"):
        raise ValueError(f"path must end in .json, or SGLang will not open it, got {path}")
    rows = dict(zip(placement.layers, placement.table.tolist(), strict=True))
    slots = placement.table.shape[1]
    if engine == "sglang" or num_layers is not None:
        fewest = max(rows) + 1
        num_layers = as_int("num_layers", fewest if num_layers is None else num_layers, fewest, MAX_LAYERS)
        default = _default_row(engine, placement.num_experts, slots, placement.ranks)
        rows = {layer: rows.get(layer, default) for layer in range(num_layers)}

    # A list of integers prints as both JSON and YAML spell it. Each loader fails on a key it does not know.
    if engine == "sglang":
        text = f'{{"{MAP}": [\n' + ",\n".join(f"  {row}" for row in rows.values()) + "\n]}\n"
    else:
        text = f"{ASSIGNMENTS}:\n" + "".join(f"  {layer}: {row}\n" for layer, row in rows.items())
        text += f"layer_updates_per_iter: 0\n{SLOTS}: {slots}\n"  # last, so that a cut file is refused
    if len(text) > MAX_BYTES:
        raise ValueError(f"cannot save {path}: {_too_large()}")
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def load(
    path: str | os.PathLike[str],
    ranks: Integer | None,
    num_experts: Integer | None,
    layers: Sequence[int] | None,
) -> Placement:
    _check_path(path)
    ranks = None if ranks is None else as_int("ranks", ranks, 1, MAX_SLOTS)
    experts = None if num_experts is None else as_int("num_experts", num_experts, 1, MAX_SLOTS)
    if not isinstance(layers, list | tuple | range | None):
        raise TypeError(f"layers must be a list of layer numbers, such as trace.layers, got {layers!r:.80}")
    if layers is not None:
        check_int("the number of layers", len(layers), 1, MAX_LAYERS)
        layers = [as_int("each of layers", layer, 0) for layer in layers]
    try:
        return _build(_parse(Path(path).expanduser()), ranks, experts, layers)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _default_row(engine: str, experts: int, slots: int, ranks: int) -> list[int]:
    """What the engine does with a layer when it has no file."""
    if engine == "sglang":
        return [slot % experts for slot in range(slots)]
    return contiguous_row(experts, slots, ranks)


def _parse(path: Path) -> dict[Any, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(_too_large())
    if not path.is_file():
        raise ValueError("it is not a regular file")
    content = None
    try:
        text = path.read_text("utf-8-sig")
        if MAP in text and text.lstrip().startswith("{"):
            content = json.loads(text)
        elif SLOTS in text or ASSIGNMENTS in text:
            content = yaml.safe_load(text)
    except UnicodeError:
        raise ValueError("it is neither SGLang's JSON nor TensorRT-LLM's YAML in UTF-8") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"it is truncated or damaged ({' '.join(str(error).split()):.200})") from None
    if isinstance(content, dict) and content.keys() & {MAP, SLOTS, ASSIGNMENTS}:
        return content
    if "logical_count" in text:
        raise ValueError("it holds SGLang's loads (logical_count), and no placement")
    raise ValueError(f"it is neither SGLang's JSON, with {MAP}, nor TensorRT-LLM's YAML, with {SLOTS}")


def _build(
    content: dict[Any, Any], ranks: int | None, experts: int | None, layers: Sequence[int] | None
) -> Placement:
    rows = _rows(content)
    needed = {"ranks": ranks} if rows else {"ranks": ranks, "num_experts": experts, "layers": layers}
    if missing := [f"{name}=" for name, hint in needed.items() if hint is None]:
        lacks = "does not say how many ranks share its slots" if rows else "gives only the number of slots"
        raise ValueError(f"it {lacks}: pass {', '.join(missing)}")
    assert ranks is not None
    if not rows:
        assert experts is not None and layers is not None
        check_slots(experts, ranks, content[SLOTS], repeats=True)
        rows = dict.fromkeys(layers, _default_row("tensorrt-llm", experts, content[SLOTS], ranks))
    layers = list(rows) if layers is None else layers
    if absent := [layer for layer in layers if layer not in rows]:
        raise ValueError(f"layers has {absent[0]}, and the file only {reprlib.repr(list(rows))}")
    table = [rows[layer] for layer in layers]
    found = max(map(max, table)) + 1  # a row holds every expert
    if experts not in (None, found):
        raise ValueError(f"num_experts={experts} was given, but the file has {found}")
    return Placement(table, ranks=ranks, num_experts=found, layers=layers)


def _rows(content: dict[Any, Any]) -> Rows:
    """Empty for TensorRT-LLM's online mode, whose file may leave the table out."""
    key, kind = (MAP, list) if MAP in content else (ASSIGNMENTS, dict)
    table, slots = content.get(key), None
    if key == ASSIGNMENTS:
        slots = as_int(SLOTS, _integer(SLOTS, content.get(SLOTS)), 1, MAX_SLOTS)
        if table is None:
            return {}
    if not isinstance(table, kind) or not 1 <= len(table) <= MAX_LAYERS:
        raise ValueError(
            f"{key} must be a {kind.__name__} of 1 to {MAX_LAYERS} rows, got {reprlib.repr(table)}"
        )
    rows = table if isinstance(table, dict) else dict(enumerate(table))
    for layer, row in rows.items():
        _integer("a layer's number", layer)
        if not isinstance(row, list) or not 1 <= len(row) <= MAX_SLOTS:
            raise ValueError(f"layer {layer} must list 1 to {MAX_SLOTS} experts, got {reprlib.repr(row)}")
        if len(row) != (slots := slots or len(row)):
            raise ValueError(f"layer {layer} must have the file's {slots} slots, got {len(row)}")
        for expert in row:
            _integer(f"an expert of layer {layer}", expert)
    return rows


def _integer(name: str, value: Any) -> int:
    """Its error stays short: through aliases, a small YAML file can hold a vast value."""
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be an integer from 0 to 2**31 - 1, got {reprlib.repr(value):.80}")
    return value


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")


def _too_large() -> str:
    return f"it is over a placement file's limit of {MAX_BYTES >> 20} MiB"
