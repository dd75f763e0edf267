"""Gathering counts: ranks add up, and empty steps and layers go."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from moelab.traces.fields import MAX_STEP_COUNTS
from moelab.traces.readers.job import NOT_CAPTURED, Job
from moelab.traces.trace import RoutingTrace


def check_size(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_STEP_COUNTS:
        raise ValueError(f"its counts have shape {list(shape)}, and the limit is {MAX_STEP_COUNTS:,} counts")


def add_rank(job: Job, total: dict[Any, Tensor], name: str, rank: Mapping[Any, Tensor]) -> None:
    """Add a rank's counts to `total`, key by key, unless they are a copy of another rank's."""
    parts = (part for key in sorted(rank) for part in (repr(key).encode(), rank[key].numpy()))
    if not any(counts.any() for counts in rank.values()) or job.is_copy(name, parts):
        return
    for key, counts in rank.items():
        first = next(iter(total.values()), counts)
        if counts.shape != first.shape:
            raise ValueError(f"its counts have shape {list(counts.shape)}, after some of {list(first.shape)}")
        total[key] = total[key] + counts if key in total else counts
    check_size([len(total), *first.shape])


def by_expert(counts: Tensor, table: Tensor, num_experts: int) -> Tensor:
    """Counts [..., L, slots] summed over each expert's replicas, by `table` [L,slots]."""
    if counts.shape[-1] != table.shape[1]:
        raise ValueError(f"it counts {counts.shape[-1]} slots, and physical_to_logical has {table.shape[1]}")
    shape = (*counts.shape[:-1], num_experts)
    check_size(shape)
    return counts.new_zeros(shape).scatter_add_(-1, table.expand_as(counts), counts)


def finish(job: Job, steps: Sequence[Tensor], numbers: Sequence[int] | None = None) -> RoutingTrace:
    """`steps` are each [L,E]. `numbers` are the file's own for its layers."""
    steps = [step for step in steps if step.any()]  # a ring buffer's unused rows, and idle passes
    if not steps:
        raise ValueError(f"{NOT_CAPTURED}: every count is 0, as when no request ran while recording")
    counts = torch.stack(steps)
    depth = counts.shape[1]
    if counts.shape[2] > 1 and not counts[..., 1:].any() and job.hints["top_k"] != 1:
        raise ValueError(f"{NOT_CAPTURED}: every count is on expert 0. If a top-1 model did so, pass top_k=1")
    keep, layers = job.choose_layers(numbers or range(depth), counts.any(dim=2).any(dim=0).tolist())
    counts = counts[:, keep]
    if job.physical_to_logical is not None:
        counts = by_expert(counts, job.slot_table(keep, depth), job.need("num_experts")[0])
    advice = "; if those are a load balancer's slots, pass its map as physical_to_logical="
    job.states("num_experts", counts.shape[2], advice=advice if numbers else "")
    return RoutingTrace.from_counts(counts, layers=layers)
