"""The passes over a trace that the statistics share. None widens more than a chunk of it at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from moelab.traces.fields import add_counts, chunks
from moelab.traces.integers import Integer
from moelab.traces.trace import RoutingTrace, check_trace, cut_into_steps, layer_index

CHUNK = 1 << 19  # ids, or counts, worked on at a time
MAX_RESULT = 1 << 26  # counts in one result: 512 MiB
_FEWER = "take fewer with trace.steps(...), or pass a larger step_tokens"


def check_has_ids(trace: Any, task: str) -> None:
    if check_trace(trace).ids is None:
        raise ValueError(f"{task} needs each token's experts, and trace holds only counts: {trace}")


def check_size(advice: str, **sizes: int) -> None:
    if math.prod(sizes.values()) > MAX_RESULT:
        shape = " x ".join(f"{size:,} {name}" for name, size in sizes.items())
        raise ValueError(f"{shape} is over the limit of {MAX_RESULT:,} counts in a result: {advice}")


def one_layer(trace: RoutingTrace, layer: Integer) -> RoutingTrace:
    """A view, not a copy."""
    index = layer_index(trace.layers, layer)
    names = (name for name in ("ids", "weights", "logits", "step_counts") if getattr(trace, name) is not None)
    views = {name: getattr(trace, name)[:, index : index + 1] for name in names}
    return replace(trace, layers=(trace.layers[index],), **views)


def progress(total: int) -> Any:
    return tqdm(desc="counting", total=total, unit=" tokens", unit_scale=True, delay=2, leave=False)


def count_by_group(trace: RoutingTrace, group: Tensor, groups: int) -> Tensor:
    """[groups,L,E] int64, where `group` [T] is each token's."""
    with progress(len(group)) as bar:
        return _count(trace, torch.arange(len(group)), group, groups, bar)


def totals(trace: RoutingTrace) -> Tensor:
    """`trace.counts()`, with a progress bar."""
    if trace.ids is None:
        return trace.counts()
    return count_by_group(trace, torch.zeros(len(trace.ids), dtype=torch.int64), 1)[0]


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
                group = step[low:high] - block.start
                yield block, _count(trace, rows[low:high], group, block.stop - block.start, bar)


def _count(trace: RoutingTrace, rows: Tensor, group: Tensor, groups: int, bar: Any) -> Tensor:
    assert trace.ids is not None
    _, depth, top_k = trace.ids.shape
    counts = torch.zeros(groups, depth, trace.num_experts + 1, dtype=torch.int64)
    size = max(1, CHUNK // (depth * top_k))
    for some, their in zip(rows.split(size), group.split(size), strict=True):
        add_counts(counts, trace.ids.index_select(0, some), their)
        bar.update(len(some))
    return counts[..., 1:]
