"""The passes over a trace that the statistics share. None widens more than a chunk of it at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moelab.traces.counting import CHUNK, count_rows, cut_into_steps, progress
from moelab.traces.fields import chunks
from moelab.traces.integers import Integer
from moelab.traces.trace import RoutingTrace, check_trace

MAX_RESULT = 1 << 26  # counts in one result: 512 MiB
_FEWER = "take fewer with trace.steps(...), or pass a larger step_tokens"


def check_has_ids(trace: Any, task: str) -> None:
    if check_trace(trace).ids is None:
        raise ValueError(f"{task} needs each token's experts, and trace holds only counts: {trace}")


def check_size(advice: str, **sizes: int) -> None:
    if math.prod(sizes.values()) > MAX_RESULT:
        shape = " x ".join(f"{size:,} {name}" for name, size in sizes.items())
        raise ValueError(f"{shape} is over the limit of {MAX_RESULT:,} counts in a result: {advice}")


class Steps:
    """A trace's steps. They are counted a few at a time, since all their counts can take gigabytes."""

    def __init__(self, trace: RoutingTrace, step_tokens: Integer | None) -> None:
        self._trace = check_trace(trace)
        self.numbers, self._step = cut_into_steps(trace, step_tokens)

    def map(self, *measures: Callable[[Tensor], Tensor], **last: int) -> list[Tensor]:
        """Each measure of all steps. One takes counts [n,L,E] to [n,L], or to [n,L,size] as `last` names."""
        number, depth = len(self.numbers), len(self._trace.layers)
        check_size(_FEWER, steps=number, layers=depth, **last)
        no_steps = torch.zeros(0, depth, self._trace.num_experts, dtype=torch.int64)
        results = [measure(no_steps).new_empty(number, depth, *last.values()) for measure in measures]
        for block, counts in self._blocks():
            for result, measure in zip(results, measures, strict=True):
                result[block] = measure(counts)
        return results

    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        trace, number = self._trace, len(self.numbers)
        blocks = chunks((number, len(trace.layers), trace.num_experts), CHUNK)
        if trace.step_counts is not None:
            yield from ((block, trace.step_counts[block]) for block in blocks)
            return
        step, rows = self._step.sort(stable=True)  # several ranks' files interleave their steps
        with progress(len(step)) as bar:
            for block in blocks:
                low, high = torch.searchsorted(step, torch.tensor([block.start, block.stop])).tolist()
                group, groups = step[low:high] - block.start, block.stop - block.start
                yield block, count_rows(trace, rows[low:high], group, groups, bar)
