"""Plain ids [T,L,K] or [L,T,K] in `.npy` and `.npz` files. Each file is one text."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from moelab.traces.fields import MAX_EXPERTS, USUAL_LAYERS, check_token_axis, chunks, layer_numbers
from moelab.traces.format import check_bytes
from moelab.traces.integers import as_int
from moelab.traces.readers.ids import Ids, checked
from moelab.traces.readers.job import Job, check_expansion, plain_name, size_of
from moelab.traces.trace import RoutingTrace

_ID_NAMES = ("ids", "routed_experts", "topk_ids")
_EXTRAS = ("num_experts", "layers", "step_ids", "token_ids")


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    ids, numbers = Ids(job), set()
    stems_differ = len({plain_name(path).stem for path in paths}) == len(paths)
    for path, file in job.each(paths):
        extras: dict[str, Any] = {}
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip:
            with open_zip(file) as archive:
                extras = _add_npz(ids, archive)
        else:
            add_npy(ids, file, size_of(file))
        numbers.add(layer_numbers(extras.pop("layers", None), ids.shape[0]))
        if len(numbers) > 1:
            raise ValueError("its layers differ from those of the files before it")
        ids.end_text(plain_name(path).stem if stems_differ else str(path), **extras)
    return ids.finish(numbers.pop())


def open_zip(file: Any) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file)
    size = sum(entry.file_size for entry in archive.infolist())
    check_bytes(size)
    check_expansion(size_of(file), size)
    return archive


def add_npy(ids: Ids, file: Any, size: int, *, either_order: bool = True) -> None:
    """Add the ids in a `.npy` stream of `size` bytes."""
    shape, fortran, dtype = _header(file)
    if len(shape) == 2:
        raise ValueError(
            f"ids must have shape [T, L, K], got {list(shape)}. For one layer save ids[:, None]; "
            "loads [L, E] go to RoutingTrace.from_counts(loads[None])"
        )
    depth, named = ids.job.hints["num_layers"], len(ids.job.layers or ()) or None
    if decides := either_order and len(shape) == 3 and not ids.shape and named != shape[1]:  # for all files
        # A second axis shorter than num_layers may be the MoE layers alone.
        ids.layers_first = shape[0] in (depth, named) and (depth or USUAL_LAYERS) < shape[1]
        if depth is None and not ids.layers_first:
            check_token_axis(shape, "say which with num_layers=")
    ids.expect((*shape[1::-1], *shape[2:]) if ids.layers_first else shape)
    if fortran or ids.layers_first:  # its rows are not contiguous, so it is read whole
        _check_length(shape, dtype, size - file.tell())
        array = np.ndarray(shape, dtype, file.read(size - file.tell()), order="F" if fortran else "C")
        if decides and shape[1] <= USUAL_LAYERS and not (checked(ids.job, array) > 0).any((0, 2)).all():
            ids.layers_first, ids.shape = False, ()  # the second axis has a dense layer
        ids.add(array.swapaxes(0, 1) if ids.layers_first else array)
    else:
        add_raw(ids, file, size - file.tell(), shape, dtype)


def add_raw(ids: Ids, file: Any, size: int, shape: Sequence[int], dtype: np.dtype) -> None:
    """Add the ids in the next `size` bytes, a block at a time."""
    ids.expect(shape)
    _check_length(shape, dtype, size)
    for rows in chunks(shape):
        block = (rows.stop - rows.start, *shape[1:])
        ids.add(np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype).reshape(block))


def _add_npz(ids: Ids, archive: zipfile.ZipFile) -> dict[str, Any]:
    entries = {entry.filename[:-4]: entry for entry in archive.infolist() if entry.filename.endswith(".npy")}
    names = [name for name in _ID_NAMES if name in entries][:1] or sorted(entries.keys() - _EXTRAS)
    if len(names) != 1:
        raise ValueError(f"it must hold one array, or one named {' or '.join(_ID_NAMES)}, got {names[:20]}")
    extras = {}
    for name in entries.keys() & _EXTRAS:
        with archive.open(entries[name]) as file:
            shape, _, dtype = _header(file)
            _check_length(shape, dtype, entries[name].file_size - file.tell())
            extras[name] = np.frombuffer(file.read(), dtype).reshape(shape)
    if "num_experts" in extras:
        ids.job.states("num_experts", as_int("its num_experts", extras.pop("num_experts"), 1, MAX_EXPERTS))
    for name in ("prompt_routed_experts", names[0]) if names[0] == "routed_experts" else names:
        if name in entries:
            with archive.open(entries[name]) as file:
                add_npy(ids, file, entries[name].file_size, either_order="layers" not in extras)
    return extras


def _header(file: Any) -> tuple[tuple[int, ...], bool, np.dtype]:
    major, _ = npy.read_magic(file)
    shape, fortran, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects, which can run code when opened; save an integer array")
    if dtype.kind not in "iu":
        raise ValueError(f"its array must hold integers, got {dtype}")
    return shape, fortran, dtype


def _check_length(shape: Sequence[int], dtype: np.dtype, size: int) -> None:
    needed = math.prod(shape) * dtype.itemsize
    if size != needed:
        problem = "it is truncated" if size < needed else "it has data after its array"
        raise ValueError(f"{problem}: shape {list(shape)} of {dtype} takes {needed:,} bytes, not {size:,}")
