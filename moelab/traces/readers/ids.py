"""Gathering ids into one int16 buffer, which becomes the trace's tensor without a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from moelab.traces.fields import check_ids_shape, chunks, narrow, token_fields
from moelab.traces.format import MAX_IDS
from moelab.traces.readers.job import NOT_CAPTURED, Job
from moelab.traces.trace import RoutingTrace


class Ids:
    """Call `add` for each block of a text's rows, `end_text` after each text, and `finish` once."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.buffer = bytearray()  # grows by realloc, which remaps a large block rather than copying it
        self.shape: tuple[int, ...] = ()  # L, K
        self.count = self.start = 0  # rows in all, and before the open text
        self.labels: list[str] = []
        self.lengths: list[int] = []
        self.extras: dict[str, list[Any]] = {"step_ids": [], "token_ids": []}
        self.layers_first = False  # whether the files hold [L,T,K]
        self.shaped_by_hints = False  # whether L and K came from the caller, not from the file

    @property
    def pending(self) -> int:
        return self.count - self.start

    def expect(self, shape: Sequence[int]) -> None:
        """Check the shape that a header claims, before any of its data is read."""
        check_ids_shape(shape)
        total = len(self.buffer) // 2 + math.prod(shape)
        if total > MAX_IDS:
            raise ValueError(f"with shape {list(shape)} it has {total:,} ids, and the limit is {MAX_IDS:,}")
        if self.shape not in ((), tuple(shape[1:])):
            raise ValueError(f"it has {list(shape[1:])} layers and top-k, after ids with {list(self.shape)}")
        self.shape = tuple(shape[1:])

    def add(self, block: np.ndarray) -> None:
        self.expect(block.shape)
        for rows in chunks(block.shape):
            self.buffer += checked(self.job, block[rows]).data
        self.count += len(block)

    def end_text(self, label: str, *, step_ids: Any = None, token_ids: Any = None) -> None:
        for name, values in (("step_ids", step_ids), ("token_ids", token_ids)):
            if values is not None and len(values) != self.pending:
                raise ValueError(f"it has {len(values)} {name} for {self.pending} tokens")
            if self.pending:
                self.extras[name].append(None if values is None else np.asarray(values))
        if self.pending:
            self.labels.append(label)
            self.lengths.append(self.pending)
        self.start = self.count

    def end_rank(self, label: str, step_ids: np.ndarray, token_ids: Any = None) -> None:
        """`end_text`, unless these rows are a copy of another rank's."""
        offset = 2 * self.start * math.prod(self.shape)
        if self.pending and self.job.is_copy(label, (memoryview(self.buffer)[offset:], step_ids)):
            del self.buffer[offset:]
            self.count = self.start
        else:
            self.end_text(label, step_ids=step_ids, token_ids=token_ids)

    def finish(
        self, numbers: Sequence[int] | None = None, *, real_zeros: bool = False, padded: bool = False
    ) -> RoutingTrace:
        """`numbers` are the file's own for its layers. `real_zeros`: at top-1, 0 means expert 0.
        `padded`: columns past the model's top-k hold -1.
        """
        job = self.job
        if not self.count:
            raise ValueError(f"{NOT_CAPTURED}: it has no tokens")
        ids = np.frombuffer(self.buffer, np.int16).reshape(self.count, *self.shape)
        depth, top_k = self.shape
        numbers = range(depth) if numbers is None else numbers
        repeats = _repeats(ids)
        if repeats and self.shaped_by_hints:
            raise ValueError("its rows name an expert twice, which no top-k does: check top_k and num_layers")
        if repeats and not real_zeros:  # the other formats leave no doubt about their axes
            job.notes.append("its rows name an expert twice: check that it holds ids [T,L,K], not counts")
        blanks = np.zeros(depth, np.int64) if top_k == 1 else _clear_blanks(ids, repeats)
        highest = np.max([ids[rows].max(axis=0) for rows in chunks(ids.shape)], axis=0)  # [L,K]
        used = highest.max(axis=1) >= 0
        if top_k == 1 and not real_zeros and job.layers is None and not highest.all():
            others = [number for number, top in zip(numbers, highest[:, 0], strict=True) if top > 0]
            raise ValueError(
                f"{'' if others else NOT_CAPTURED + ', or '}some layers hold only zeros, which at top-1 may "
                f"be a dense layer or expert 0. Name the MoE layers with layers=; the others are {others}"
            )
        if not used.any():
            raise ValueError(
                f'{NOT_CAPTURED}: every id is 0 or "no expert", as in a buffer that the engine never filled'
            )
        keep, layers = job.choose_layers(numbers, used.tolist())
        if lost := int(blanks[keep].sum()):
            job.notes.append(
                f"{NOT_CAPTURED} in {lost:,} of {self.count * len(keep):,} (token, layer) rows, "
                'which are all zeros; they now hold -1, "no expert"'
            )
        if padded:
            top_k = int(np.flatnonzero(highest.max(axis=0) >= 0)[-1]) + 1
        job.states("top_k", top_k)

        table = None if job.physical_to_logical is None else job.slot_table(keep, depth).numpy()
        kept = np.frombuffer(self.buffer, np.int16, self.count * len(keep) * top_k)
        kept = kept.reshape(self.count, len(keep), top_k)
        if kept.shape != ids.shape or table is not None:
            for rows in chunks(ids.shape):  # in place: a row only ever moves towards the front
                block = ids[rows, keep, :top_k]
                kept[rows] = block if table is None else to_logical(block, table)
        extras = {
            name: np.concatenate(parts)
            for name, parts in self.extras.items()
            if all(part is not None for part in parts)
        }
        fields = token_fields(
            torch.from_numpy(kept),
            job.need("num_experts")[0],
            layers=layers,
            text_ids=np.repeat(np.arange(len(self.lengths)), self.lengths),
            labels=self.labels,
            **extras,
        )
        return RoutingTrace(**fields)


def checked(job: Job, block: np.ndarray) -> np.ndarray:
    """An int16 copy of some ids, or slots, with -1 for "no expert"."""
    if job.physical_to_logical is not None:
        return narrow(block, job.physical_to_logical.shape[1], job.no_expert)
    advice = ". If they are physical slots, pass the server's map as physical_to_logical="
    return narrow(block, job.need("num_experts")[0], job.no_expert, advice)


def to_logical(slots: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The experts in `slots` [T,L,K], by `table` [L,slots]."""
    return np.where(slots < 0, -1, table[np.arange(len(table))[:, None], slots])


def _repeats(ids: np.ndarray) -> bool:
    """Whether one of the first rows names an expert other than 0 twice."""
    sample = np.sort(ids[next(chunks(ids.shape))], axis=2)
    return bool(((sample[..., 1:] == sample[..., :-1]) & (sample[..., 1:] > 0)).any())


def _clear_blanks(ids: np.ndarray, repeats: bool) -> np.ndarray:
    """Set to -1 each row of K > 1 zeros, which no top-k can choose. Returns how many each layer had."""
    blanks = np.zeros(ids.shape[1], np.int64)
    # Among rows that repeat other experts, one row of zeros proves nothing. A whole layer still does.
    suspect = ~ids.any(axis=(0, 2)) if repeats else True
    for rows in chunks(ids.shape):
        block = ids[rows]
        blank = ((block[..., 0] | block[..., 1]) == 0) & suspect
        blank[blank] = ~block[blank].any(axis=1)
        block[blank] = -1
        blanks += blank.sum(axis=0)
    return blanks
