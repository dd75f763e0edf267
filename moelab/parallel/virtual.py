"""Ranks that all live in this process, so that a collective is a few tensor operations."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_fits


class Virtual:
    """Each list, in and out, has an entry for each held rank. `Processes` has the same methods."""

    def __init__(self, size: int) -> None:
        self.size, self.held, self.group = size, range(size), None
        self.exchanges: dict[Any, Any] = {}

    def in_step(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def why_no_shared_memory(self, device: torch.device) -> str | None:
        return None

    def allocate(self, nbytes: int, device: torch.device) -> list[Tensor]:
        what = f"a workspace of {nbytes:,} bytes on each of {self.size} ranks"
        check_fits(what, self.size * nbytes, device)
        return list(torch.zeros(self.size, nbytes, dtype=torch.uint8, device=device))

    def all_to_all(
        self, rows: list[Tensor], sent: Sequence[list[int]], received: Sequence[list[int]]
    ) -> list[Tensor]:
        """A rank's `rows` are in order of target, `sent` to each. What arrives is in order of source."""
        parts = [own.split(sizes) for own, sizes in zip(rows, sent, strict=True)]
        return [torch.cat(arrivals) for arrivals in zip(*parts, strict=True)]

    def all_gather(self, rows: list[Tensor]) -> list[Tensor]:
        return [torch.cat(rows)] * self.size

    def reduce_scatter(self, partials: list[Tensor]) -> list[Tensor]:
        return list(add(partials).tensor_split(self.size))

    def all_reduce(self, partials: list[Tensor]) -> list[Tensor]:
        total = add(partials)
        return [total.clone() for _ in self.held]


def add(partials: Sequence[Tensor]) -> Tensor:
    total = torch.zeros_like(partials[0], dtype=torch.promote_types(partials[0].dtype, torch.float32))
    for partial in partials:
        total += partial
    return total.to(partials[0].dtype)
