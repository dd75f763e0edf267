"""Gradient checkpointing runs a layer again in the backward pass, where it must get the same experts."""

import traceback
from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_PASSES = 256  # that may wait for their backward pass


@dataclass
class _Run:
    mark: Tensor
    ids: Tensor
    forced: Tensor
    repeated: bool = False


class Checkpoints:
    """One layer's checkpointed runs. A rerun does not say which it repeats, so it is known by its input."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._runs: deque[_Run] = deque(maxlen=MAX_PASSES)

    @property
    def waiting(self) -> bool:
        return not all(run.repeated for run in self._runs)

    def remember(self, x: Tensor, ids: Tensor, forced: Tensor) -> None:
        modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if "torch.utils.checkpoint" in modules:
            self._runs.append(_Run(_mark(x), ids, forced))

    def recall(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mark = _mark(x)
        runs = [run for run in self._runs if run.mark.shape == mark.shape]
        gaps = [float((run.mark - mark).norm()) for run in runs]
        # The nearest, not an equal one: a GPU's sums may change from run to run.
        if not runs or (least := min(gaps)) > 0.05 * mark.norm():
            raise ValueError(
                f"cannot replay {self._where} in the backward pass: its input is from none of the last "
                f"{MAX_PASSES} forward passes that ran in this block under torch.utils.checkpoint"
            )
        runs = [run for run, gap in zip(runs, gaps, strict=True) if gap == least]
        runs = [run for run in runs if not run.repeated] or runs
        if any(not torch.equal(run.ids, runs[0].ids) for run in runs):
            raise ValueError(
                f"cannot replay {self._where} in the backward pass: several checkpointed passes gave it one "
                "input and different experts. Call backward once after each of them."
            )
        runs[0].repeated = True
        return runs[0].ids, runs[0].forced


def _mark(x: Tensor) -> Tensor:
    """A few of each token's values."""
    return (
        x.detach()[..., :: max(1, x.shape[-1] // 8)].to("cpu", torch.float64, copy=True).nan_to_num(0, 0, 0)
    )
