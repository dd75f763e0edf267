"""Gradient checkpointing runs a layer again in the backward pass, where it must get the same experts.

Autograd numbers its nodes in the order of the forward pass. A rerun is known by the node that asks for it:
a reentrant checkpoint's own node, made just before the layer ran, or else a node made after it.
"""

from collections import deque
from dataclasses import dataclass
from typing import Any

from moelab._compat import checkpoint_region, next_node_number, running_node

MAX_PASSES = 256  # that may wait for their backward pass


@dataclass
class _Run:
    number: int  # of the next node when the layer ran
    region: Any  # "reentrant", or what identifies its checkpoint
    choice: Any
    repeated: bool = False


class Checkpoints:
    """One layer's checkpointed runs."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._runs: deque[_Run] = deque(maxlen=MAX_PASSES)
        self._asked: tuple[Any, int] = (None, 0)  # the node that asked last, and for which run of its region
        self._nested: _Run | None = None  # an outer checkpoint has repeated it, and the inner one has not

    @property
    def waiting(self) -> bool:
        return not all(run.repeated for run in self._runs)

    def remember(self, choice: Any) -> None:
        if (region := checkpoint_region()) is not None:
            self._runs.append(_Run(next_node_number(), region, choice))

    def recall(self) -> Any:
        if checkpoint_region() is not None:
            waiting = [run for run in self._runs if not run.repeated]
            if len(waiting) != 1:
                raise self._error("under nested checkpoints, call backward once after each forward pass")
            self._nested = waiting[0]
            return self._nested.choice
        run, self._nested = self._nested or self._find(), None
        run.repeated = True
        return run.choice

    def _find(self) -> _Run:
        node = _, number, custom = running_node()
        earlier = [run for run in self._runs if run.number <= number]
        region = list(self._runs)[len(earlier) :]
        if not (custom and region and region[0].region == "reentrant"):
            last = earlier[-1].region if earlier else None
            region = [run for run in self._runs if run.region == last != "reentrant"]
        index = self._asked[1] + 1 if self._asked[0] == node else 0  # a region may run a layer several times
        self._asked = (node, index)
        if index >= len(region) or (len(self._runs) == MAX_PASSES and not earlier):
            raise self._error(
                f"it repeats none of the last {MAX_PASSES} forward passes that ran in this block under "
                "torch.utils.checkpoint"
            )
        return region[index]

    def _error(self, reason: str) -> ValueError:
        return ValueError(f"cannot replay {self._where} in the backward pass: {reason}")
