"""Megatron's `router_trace_rank<r>.jsonl`: a line for each call of a router. Each rank is one text."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from moelab.traces.integers import as_int
from moelab.traces.readers.ids import Ids, narrow
from moelab.traces.readers.job import NOT_CAPTURED, Job
from moelab.traces.readers.text import records
from moelab.traces.trace import RoutingTrace

Step = dict[int, list[np.ndarray]]  # for each layer, the [tokens,K] ids of each call
Rank = dict[int, Step]


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    ranks: dict[int, Rank] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    sources: dict[int, Path] = {}
    for path, file in job.each(paths):
        for number, record in enumerate(records(file), 1):
            job.where = f"{path}, record {number}"
            rank, step, layer = (as_int(name, record[name], 0) for name in ("rank", "step", "layer"))
            if sources.setdefault(rank, path) != path:
                raise ValueError(f"rank {rank} is also in {sources[rank]}: pass the files of one run")
            if record.get("mtp_idx") is not None or record.get("block") == "mtp":
                job.notes.append("its multi-token prediction layers were left out")
            elif record["top_indices"]:
                ranks[rank][step][layer].append(_call(job, record))
            job.where = str(path)
    if not ranks:
        raise ValueError(f"{NOT_CAPTURED}: it has no tokens in a decoder layer")

    ids, whole = Ids(job), job.where
    layers = sorted({layer for rank in ranks.values() for step in rank.values() for layer in step})
    for pipeline in _pipelines(ranks):
        job.where = " and ".join(str(sources[rank]) for rank in pipeline)
        steps, lengths = sorted({step for rank in pipeline for step in ranks[rank]}), []
        for step in steps:
            calls = {layer: part for rank in pipeline for layer, part in ranks[rank].pop(step, {}).items()}
            block = _join(job, calls, layers, step)
            ids.add(block)
            lengths.append(len(block))
        ids.end_rank(f"rank {pipeline[0]}", np.repeat(steps, lengths))
    job.where = whole
    if len(ids.labels) > 1:
        job.notes.append(
            "its ranks were taken to hold the same layers. Megatron numbers each pipeline stage's layers "
            "from 0, so under pipeline parallelism pass one stage's files, with layers="
        )
    return ids.finish(layers, real_zeros=True)


def _call(job: Job, record: dict[str, Any]) -> np.ndarray:
    ids = np.array(record["top_indices"])
    if ids.shape != (record["num_tokens"], record["topk"]):
        claimed = [record["num_tokens"], record["topk"]]
        raise ValueError(f"top_indices must have the shape that it states, {claimed}, got {list(ids.shape)}")
    return narrow(job, ids)


def _pipelines(ranks: dict[int, Rank]) -> list[tuple[int, ...]]:
    """The ranks that saw the same tokens in different layers. Most often each rank stands alone."""
    stages = defaultdict(list)
    for rank in sorted(ranks):
        stages[frozenset(layer for step in ranks[rank].values() for layer in step)].append(rank)
    overlap = sum(map(len, stages)) > len(frozenset().union(*stages))
    if overlap or len({len(members) for members in stages.values()}) > 1:
        found = {members[0]: sorted(layers) for layers, members in stages.items()}
        raise ValueError(
            f"its ranks hold different layers ({found}): a file is truncated, or these are pipeline stages, "
            "which each number their layers from 0. Pass one stage's files, with layers="
        )
    return list(zip(*stages.values(), strict=True))


def _join(job: Job, step: Step, layers: list[int], number: int) -> np.ndarray:
    """[T,L,K] for one step. A layer is called for each microbatch, and again if it is recomputed."""
    halves = {layer: _first_half(calls) for layer, calls in step.items()}
    fewest = min(map(len, step.values()))
    for layer, half in halves.items():
        if half and (all(halves.values()) or len(step[layer]) > fewest):
            step[layer] = half
            job.notes.append("calls that repeat within a step, as under recomputation, were counted once")
    tokens = {layer: sum(map(len, step.get(layer, ()))) for layer in layers}
    if len(set(tokens.values())) > 1:
        raise ValueError(
            f"it is truncated, or lacks calls that dropped tokens: in step {number} its layers have "
            f"different numbers of tokens, {tokens!r:.200}"
        )
    return np.stack([np.concatenate(step[layer]) for layer in layers], axis=1)


def _first_half(calls: list[np.ndarray]) -> list[np.ndarray]:
    """The first of each pair, if all the calls come in equal pairs."""
    seen, first = Counter[bytes](), []
    for call in calls:
        seen[call.tobytes()] += 1
        if seen[call.tobytes()] % 2:
            first.append(call)
    return first if 2 * len(first) == len(calls) else []
