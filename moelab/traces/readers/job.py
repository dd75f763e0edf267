"""What the readers share during one `load_trace`: the hints, the limits, the progress bar, the warnings."""

import gzip
import hashlib
import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO

from torch import Tensor

from moelab.traces.fields import MAX_EXPERTS
from moelab.traces.format import check_bytes
from moelab.traces.integers import Integer, as_int
from moelab.traces.joining import join
from moelab.traces.trace import RoutingTrace

_HINTS = {
    "num_experts": "the routed experts in a layer",
    "top_k": "num_experts_per_tok in the model's config",
    "num_layers": "num_hidden_layers in the model's config, dense layers included",
}
NOT_CAPTURED = "routing was not captured"


@dataclass
class Job:
    where: str  # what an error names
    bar: Any
    hints: dict[str, int | None]
    no_expert: Integer | None = None
    layers: tuple[int, ...] | None = None
    physical_to_logical: Tensor | None = None
    notes: list[str] = field(default_factory=list)
    _ranks: dict[bytes, str] = field(default_factory=dict)
    copies: list[str] = field(default_factory=list)
    scratch: ExitStack = field(default_factory=ExitStack)
    _plain: dict[Path, Path] = field(default_factory=dict)

    def each(self, paths: Iterable[Path]) -> Iterator[tuple[Path, BinaryIO]]:
        """Each file, decompressed and opened. Reading it moves the bar, and an error meanwhile names it."""
        whole = self.where
        for path in paths:
            self.where = str(path)
            if path not in self._plain:
                self._plain[path] = self._gunzip(path)
            with io.BufferedReader(_Counted(self._plain[path], self.bar)) as file:
                yield path, file
        self.where = whole

    def _gunzip(self, path: Path) -> Path:
        """A gzip file's content in a temporary file, which safetensors can map. Any other file as it is."""
        with path.open("rb") as file:
            if file.read(2) != b"\x1f\x8b":
                return path
        plain = Path(self.scratch.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), "plain")
        with gzip.open(path) as source, plain.open("wb") as target:
            while size := target.write(source.read(1 << 20)):
                self.bar.total += size
                check_bytes(self.bar.total)
                check_expansion(path.stat().st_size, target.tell())
        return plain

    def need(self, *names: str) -> list[int]:
        missing = [f"{name}= ({_HINTS[name]})" for name in names if self.hints[name] is None]
        if missing:
            raise ValueError(f"it does not state its whole shape: pass {' and '.join(missing)} to load_trace")
        return [as_int(name, self.hints[name], 1, MAX_EXPERTS) for name in names]

    def states(self, name: str, *values: int, source: str = "the file", advice: str = "") -> None:
        """`source` gives this size. A hint must be one of `values`."""
        if self.hints[name] not in (None, *values):
            raise ValueError(f"{name}={self.hints[name]} was given, but {source} has {values[0]}{advice}")
        self.hints[name] = values[0]

    def is_copy(self, name: str, parts: Iterable[Any]) -> bool:
        """Whether a rank's whole recording equals an earlier one's. Tensor-parallel ranks write such copies.

        Single steps are not compared, because ranks with different tokens may agree on one by chance.
        """
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        if digest.digest() in self._ranks:
            self.copies.append(f"{name} repeats {self._ranks[digest.digest()]}")
            return True
        self._ranks[digest.digest()] = name
        return False

    def choose_layers(self, numbers: Sequence[int], used: Sequence[bool]) -> tuple[list[int], list[int]]:
        """The positions to keep on the file's layer axis, and the model's number for each."""
        if self.layers is None:
            keep = [index for index in range(len(numbers)) if used[index]]
        elif set(self.layers) <= set(numbers):
            keep = [index for index, number in enumerate(numbers) if number in self.layers]
        elif len(self.layers) == len(numbers):
            keep, numbers = list(range(len(numbers))), self.layers
        else:
            raise ValueError(
                f"layers must be some of the file's {len(numbers)} layers ({numbers[0]} to {numbers[-1]}), "
                f"or a number for each of them, got {self.layers}"
            )
        depth = self.hints["num_layers"]
        if self.layers is None or len(keep) < len(numbers) or (depth or 0) <= max(numbers):
            advice = (
                "; if it leaves out dense layers, as under vLLM's compact_layers, or holds one pipeline "
                "stage, give its layers the model's numbers with layers="
            )
            self.states("num_layers", len(numbers), len(keep), max(numbers) + 1, advice=advice)
        return keep, [numbers[index] for index in keep]

    def join(self, traces: list[RoutingTrace]) -> RoutingTrace:
        """`RoutingTrace.concat` of a trace for each file."""
        if len(traces) == 1:
            return traces[0]
        fields, note = join(traces)
        self.notes += [note] if note else []
        return RoutingTrace(**fields)

    def slot_table(self, keep: list[int], depth: int) -> Tensor:
        """[kept layers, slots]: the expert in each slot."""
        table = self.physical_to_logical
        assert table is not None
        if len(table) not in (depth, len(keep)):
            raise ValueError(
                f"physical_to_logical must have a row for each of {len(keep)} MoE layers, got {len(table)}"
            )
        return table[keep] if len(table) == depth else table


def plain_name(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def size_of(file: BinaryIO) -> int:
    return Path(file.name).stat().st_size


def expansion_limit(stored: int) -> int:
    """The bytes that `stored` bytes may expand to. Real ids, even as int64, compress far less than this."""
    return max(200 * stored, 1 << 20)


def check_expansion(stored: int, expanded: int) -> None:
    if expanded > expansion_limit(stored):
        raise ValueError(
            f"{stored:,} bytes of it expand to over {expansion_limit(stored):,}, the limit for their size: "
            f"it is a compression bomb, or all zeros because {NOT_CAPTURED}"
        )


class _Counted(io.FileIO):
    def __init__(self, path: Path, bar: Any) -> None:
        super().__init__(path)
        self.bar = bar

    def readinto(self, buffer: Any) -> int:
        size = super().readinto(buffer)
        self.bar.update(min(size, self.bar.total - self.bar.n))  # a zip's index is read twice
        return size
