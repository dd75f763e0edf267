"""Where a recording's tokens wait: first on their device, and then on the host."""

import contextlib
import math
import mmap

import numpy as np
import torch
from torch import Tensor

from moelab.traces.fields import chunks

PIECE_BYTES = 32 << 20  # of one column, in one copy to the host; and of all, before the first
PIECE_PASSES = 256


class Store:
    """Columns with a row for each token. A column that any pass lacks is dropped."""

    def __init__(self) -> None:
        self._staged: list[dict[str, Tensor]] = []  # passes, with a row for each position, padding included
        self._bytes = 0
        self._columns: dict[str, np.ndarray] = {}  # each doubles when it is full
        self._rows = 0
        self._unsorted: dict[str, Tensor] = {}  # the order that each column has yet to take

    def add(self, columns: dict[str, Tensor]) -> None:
        """One pass. `keep` marks the rows that are tokens."""
        self._staged.append(columns)
        self._bytes += sum(column.nbytes for column in columns.values())
        if self._bytes > PIECE_BYTES or len(self._staged) >= PIECE_PASSES:
            self._flush()

    def join(self) -> dict[str, Tensor]:
        """Each column on the host, text after text."""
        self._flush()
        texts = self._column("text_ids")
        if (texts[1:] < texts[:-1]).any():
            self._unsorted = dict.fromkeys(self._columns, texts.argsort(stable=True))
            self._sort()
        return {name: self._column(name) for name in self._columns}

    def _column(self, name: str) -> Tensor:
        return torch.from_numpy(self._columns[name][: self._rows])

    def _sort(self) -> None:
        """A column at a time, to save memory. After an interrupt, the next flush finishes the work."""
        for name, order in list(self._unsorted.items()):
            column = _allocate(self._rows, self._columns[name])
            torch.index_select(self._column(name), 0, order, out=torch.from_numpy(column))
            self._columns[name] = column
            del self._unsorted[name]

    def _flush(self) -> None:
        """The only wait for the device."""
        self._sort()
        if not self._staged:
            return
        rows = self._gather("keep").cpu().nonzero()[:, 0]
        start, end = self._rows, self._rows + len(rows)
        names = set(self._columns or self._staged[0]).intersection(*self._staged) - {"keep"}
        for name in names:
            values = self._gather(name)
            dtype = torch.float32 if values.is_floating_point() else values.dtype
            if name not in self._columns:
                self._columns[name] = _allocate(end, values[:0].to("cpu", dtype).numpy())
            elif end > len(self._columns[name]):
                grown = _allocate(2 * end, self._columns[name])
                torch.from_numpy(grown[:start]).copy_(self._column(name))
                self._columns[name] = grown
            target = torch.from_numpy(self._columns[name][start:end])
            for some in chunks(target.shape, PIECE_BYTES // 4):
                piece = values.index_select(0, rows[some].to(values.device)).to(dtype)
                if piece.is_cuda:  # a copy from pinned memory touches the fresh pages on every thread
                    piece = torch.empty_like(piece, device="cpu", pin_memory=True).copy_(piece)
                target[some] = piece
        self._columns = {name: self._columns[name] for name in names}
        self._rows, self._staged, self._bytes = end, [], 0

    def _gather(self, name: str) -> Tensor:
        first, *others = (staged[name] for staged in self._staged)
        return torch.cat([first, *(other.to(first.device) for other in others)]) if others else first


def _allocate(rows: int, like: np.ndarray) -> np.ndarray:
    """Pages that take no memory until they are written, and go back to the system when they are freed."""
    shape = (rows, *like.shape[1:])
    pages = mmap.mmap(-1, max(1, math.prod(shape) * like.itemsize), access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # touching small pages costs more than the copy
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.ndarray(shape, like.dtype, pages)
