"""Cutting a trace into steps, and counting its ids a chunk at a time."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from tqdm import tqdm

from moelab.traces.fields import chunks
from moelab.traces.integers import Integer, as_int

if TYPE_CHECKING:
    from moelab.traces.trace import RoutingTrace

CHUNK = 1 << 19  # ids, or counts, worked on at a time


def progress(tokens: int) -> Any:
    return tqdm(desc="counting", total=tokens, unit=" tokens", unit_scale=True, delay=2, leave=False)


def count_by_group(trace: "RoutingTrace", group: Tensor, groups: int) -> Tensor:
    """[groups,L,E] int64, where `group` [T] is each token's."""
    with progress(len(group)) as bar:
        return count_rows(trace, torch.arange(len(group)), group, groups, bar)


def count_rows(trace: "RoutingTrace", rows: Tensor, group: Tensor, groups: int, bar: Any) -> Tensor:
    """`count_by_group` for some tokens. It widens a chunk at a time: all ids as int64 can take gigabytes."""
    assert trace.ids is not None
    (_, depth, top_k), bins = trace.ids.shape, trace.num_experts + 1  # bin 0 is "no expert"
    counts = torch.zeros(groups, depth, bins, dtype=torch.int64)
    for some in chunks((len(rows), depth, top_k), CHUNK):
        cells = trace.ids.index_select(0, rows[some]).long()
        cells += (group[some, None] * (depth * bins) + (torch.arange(depth) * bins + 1))[..., None]
        counts.view(-1).scatter_add_(0, cells.flatten(), counts.new_ones(1).expand(cells.numel()))
        bar.update(len(cells))
        del cells  # so that the next chunk reuses its memory
    return counts[..., 1:]


def cut_into_steps(trace: "RoutingTrace", step_tokens: Integer | None) -> tuple[Tensor, Tensor]:
    """The steps' numbers, and each token's step as an index into them. `step_tokens` overrides `step_ids`."""
    if trace.step_counts is not None:
        if step_tokens is not None:
            raise ValueError(f"step_tokens must be None for {trace!r}, which has no tokens to cut into steps")
        return torch.arange(len(trace.step_counts)), torch.arange(0)
    if trace.step_ids is not None and step_tokens is None:
        return trace.step_ids.unique(return_inverse=True)
    assert trace.ids is not None
    count = len(trace.ids)
    size = max(32, -(-count // 512)) if step_tokens is None else as_int("step_tokens", step_tokens)
    number = max(count // size, min(count, 1))
    return torch.arange(number), (torch.arange(count) // size).clamp(max=number - 1)
