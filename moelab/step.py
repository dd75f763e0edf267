"""What every phase of the one-sided all-to-all is told, in the reference and in the kernels alike."""

from typing import NamedTuple

from torch import Tensor

from moelab.layout import Region


class Step(NamedTuple):
    """One dispatch and its combine. A process holds one real rank, or all the virtual ones.

    Its ranks' tokens lie one rank after another in each tensor that a phase takes or returns.
    """

    workspaces: list[Tensor]  # every rank's bytes: the layout's, and then `stamps`
    stamps: Region  # int32 [R]: each peer's `stamp`, or 0 before its first
    stamp: int | None  # real ranks' checksum of the step's sizes, on which all must agree
    addresses: Tensor  # [R] int64: where those start
    missing: Tensor  # int64: bit r is set, for good, once rank r has been too late or has disagreed
    last_combine: Tensor  # int64: the combine region's offset in the step before
    held: range  # this process's ranks
    counts: tuple[int, ...]  # their tokens
    starts: Tensor | None  # [held + 1] int64: the running sum of `counts`, or None where they are all equal
    regions: dict[str, Region]
    num_experts: int
    timeout: float

    def view(self, rank: int, name: str) -> Tensor:
        return self.regions[name].view(self.workspaces[rank])
