"""Opening a user's routing: moelab's own file, or an engine's."""

import gzip
import os
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from tqdm import tqdm

from moelab.host import on_host
from moelab.traces.fields import as_slot_map, as_tensor, layer_numbers
from moelab.traces.format import check_bytes
from moelab.traces.integers import Integer, as_int
from moelab.traces.readers.detect import files_of, natural, reader_of
from moelab.traces.readers.job import Job
from moelab.traces.trace import RoutingTrace

TraceOrPath = RoutingTrace | str | os.PathLike[str]
_QUIET_BYTES = 32 << 20  # less than this loads without a progress bar
# What the parsers raise on bad bytes, and what a field of the wrong kind raises further on.
_DAMAGE = (SafetensorError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, struct.error, EOFError)
_NONSENSE = (AttributeError, IndexError, OverflowError, RuntimeError, SyntaxError, AssertionError)


@on_host
def load_trace(
    path: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    num_experts: Integer | None = None,
    top_k: Integer | None = None,
    num_layers: Integer | None = None,
    no_expert: Integer | None = None,
    layers: Sequence[int] | None = None,
    physical_to_logical: Any = None,
) -> RoutingTrace:
    """Open a file, a folder or a list of them, up to 8 GiB in all. Nothing in them is ever executed.

    It reads what `RoutingTrace.save` wrote, vLLM and SGLang responses, SGLang's recorder files,
    TensorRT-LLM's statistics, Megatron's router traces, [T,L,K] ids in `.npy` or `.npz`, and tables in CSV,
    Parquet or JSON lines, each plain or gzipped. Saved traces and tables are joined as `concat` joins them.
    A file that cannot be opened raises OSError, and a bad one ValueError; both name it.

    Args:
        num_experts, top_k, num_layers: needed where the file does not say them, and then the error names
            them. Otherwise they must agree with the file.
        no_expert: an id that means "no expert", as -1 does. transformers uses `num_experts`.
        layers: the model's numbers for its MoE layers: those of the file's to keep, or a number for each.
        physical_to_logical: [L,slots], the expert in each slot, for a file that holds slots without the map.
    """
    if isinstance(path, Iterator | set):  # such as Path.glob's, which comes in no order
        path = sorted(path, key=lambda item: natural(Path(item)))
    given = list(path) if isinstance(path, list | tuple) else [path]
    if not given or not all(isinstance(item, str | os.PathLike) for item in given):
        raise TypeError(f"path must be a string, a Path or a list of them, got {path!r:.80}")
    paths = [Path(item).expanduser() for item in given]  # type: ignore[arg-type]
    sizes = {"num_experts": num_experts, "top_k": top_k, "num_layers": num_layers}
    job = Job(
        where=f"{paths[0]}{f' and {len(paths) - 1} more' if paths[1:] else ''}",
        bar=None,
        hints={name: None if size is None else as_int(name, size) for name, size in sizes.items()},
        no_expert=no_expert,
    )
    if layers is not None:
        job.layers = layer_numbers(layers, len(as_tensor("layers", layers, ("L",))))
    if physical_to_logical is not None:
        job.physical_to_logical, found = as_slot_map("physical_to_logical", physical_to_logical)
        job.states("num_experts", found, source="physical_to_logical")
    try:
        with job.scratch:
            trace = _read(job, paths)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot load {job.where}: {error}") from None
    except KeyError as error:
        raise ValueError(f"cannot load {job.where}: it lacks the field {error}") from None
    except (*_DAMAGE, *_NONSENSE, tokenize.TokenError) as error:
        raise ValueError(f"cannot load {job.where}: it is truncated or damaged ({error})") from error
    except OSError as error:
        if error.filename is not None:
            raise
        raise OSError(f"cannot load {job.where}: {error}") from error
    if job.copies:
        job.notes.append(f"ranks that saw the same tokens were counted once: {', '.join(job.copies):.300}")
    for note in dict.fromkeys(job.notes):
        warnings.warn(f"{job.where}: {note}", stacklevel=3)
    return trace


def open_trace(trace_or_path: TraceOrPath, name: str = "trace_or_path") -> RoutingTrace:
    if isinstance(trace_or_path, RoutingTrace):
        return trace_or_path
    if isinstance(trace_or_path, str | os.PathLike):
        return load_trace(trace_or_path)
    raise TypeError(f"{name} must be a RoutingTrace or a path, got {type(trace_or_path).__name__}")


def _read(job: Job, paths: list[Path]) -> RoutingTrace:
    files = list({file.resolve(): file for path in paths for file in files_of(path)}.values())
    size = sum(file.stat().st_size for file in files)
    check_bytes(size)
    with tqdm(
        total=size,
        desc="Loading routing",
        unit="B",
        unit_scale=True,
        leave=False,
        disable=size < _QUIET_BYTES,
    ) as job.bar:
        readers = {file: reader for file, opened in job.each(files) if (reader := reader_of(opened))}
        kinds = {reader: file.name for file, reader in readers.items()}
        if not kinds:
            raise ValueError("it is truncated, or was never written: it is empty")
        if len(kinds) > 1:
            raise ValueError(f"{' and '.join(kinds.values())} are different kinds of file: pass one kind")
        if empty := [file.name for file in files if file not in readers]:
            job.notes.append(f"empty files were left out: {', '.join(empty):.300}")
        return next(iter(kinds)).read(job, list(readers))
