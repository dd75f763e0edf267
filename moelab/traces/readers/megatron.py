"""Megatron's `router_trace_rank<r>.jsonl`: a line for each call of a router. Each rank is one text."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from moelab.traces.integers import as_int
from moelab.traces.readers.ids import Ids, checked
from moelab.traces.readers.job import NOT_CAPTURED, Job
from moelab.traces.readers.text import records
from moelab.traces.trace import RoutingTrace

Step = dict[int, list[np.ndarray]]  # for each layer, the [tokens,K] ids of each call
Rank = dict[int, Step]
_STAGES = "Under pipeline parallelism, pass one stage's files, and the layers of all its chunks as layers="
_DENSE = f"If the model's last layer is dense, name its MoE layers with layers=. {_STAGES}"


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
    chunks, group = _virtual_pipeline(job, layers)
    repeats = 0  # divides the number of passes of each size in each step, as the number of chunks must
    for pipeline in _pipelines(ranks):
        job.where = " and ".join(str(sources[rank]) for rank in pipeline)
        steps = []
        for step in sorted({step for rank in pipeline for step in ranks[rank]}):
            calls = {layer: part for rank in pipeline for layer, part in ranks[rank].pop(step, {}).items()}
            passes = _passes(job, calls, layers, step)
            repeats = math.gcd(repeats, *Counter(map(len, passes)).values())
            for block in _microbatches(passes, chunks, group):
                ids.add(block)
                steps.append(np.full(len(block), step))
        ids.end_rank(f"rank {pipeline[0]}", np.concatenate(steps))
    job.where = whole
    if chunks > 1 and group == 1 and len(ids.labels) > 1:
        raise ValueError(f"layers has more numbers than a rank has layers. {_STAGES}")
    return ids.finish(_numbers(job, layers, repeats > 1 or len(ids.labels) > 1), real_zeros=True)


def _numbers(job: Job, layers: list[int], maybe_pipelined: bool) -> Sequence[int]:
    """The model's numbers. Training counts each pipeline chunk from 0, and inference the model from 1."""
    depth = job.hints["num_layers"]
    if job.layers and len(job.layers) > len(layers):
        return sorted(job.layers)
    if layers[0] > 0 and depth == layers[-1]:
        return [layer - 1 for layer in layers]
    if len(job.layers or ()) == len(layers) or depth == layers[-1] + 1:
        return layers
    if depth is not None:
        raise ValueError(f"num_layers={depth} was given, but its layers are {layers!r:.200}. {_DENSE}")
    if maybe_pipelined or layers[0] > 0:
        raise ValueError(
            f"its layers are {layers!r:.200}, but Megatron counts each pipeline chunk from 0 in training, "
            f"and the model from 1 in inference. Pass num_layers=, dense layers included. {_STAGES}"
        )
    return layers


def _virtual_pipeline(job: Job, layers: list[int]) -> tuple[int, int]:
    """The chunks on a rank, and the microbatches that each runs in a row: one for each pipeline stage."""
    if job.layers is None or len(job.layers) <= len(layers):
        return 1, 1
    named = sorted(job.layers)
    stages, rest = divmod(named[len(layers)] - named[0], layers[-1] + 1)
    if rest or len(named) % len(layers):
        raise ValueError(f"layers must be whole chunks like its {layers!r:.200}, got {job.layers}")
    return len(named) // len(layers), stages


def _microbatches(passes: list[np.ndarray], chunks: int, group: int) -> Iterator[np.ndarray]:
    """Each microbatch through all chunks. With 2 chunks and groups of 2, the passes are a b a b c d c d."""
    for start in range(0, len(passes), chunks * group):
        run = passes[start : start + chunks * group]
        size, sizes = len(run) // chunks, [len(part) for part in run]
        if sizes != sizes[:size] * chunks:
            raise ValueError(f"layers names {chunks} chunks, which passes of {sizes} tokens do not fit")
        yield from (np.concatenate(run[first::size], axis=1) for first in range(size))


def _call(job: Job, record: dict[str, Any]) -> np.ndarray:
    ids = np.array(record["top_indices"])
    if ids.shape != (record["num_tokens"], record["topk"]):
        claimed = [record["num_tokens"], record["topk"]]
        raise ValueError(f"top_indices must have the shape that it states, {claimed}, got {list(ids.shape)}")
    return checked(job, ids)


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
            f"which each number their layers from 0. {_STAGES}"
        )
    return list(zip(*stages.values(), strict=True))


def _passes(job: Job, step: Step, layers: list[int], number: int) -> list[np.ndarray]:
    """[T,L,K] for each microbatch and chunk of one step. A layer that is recomputed is called twice."""
    halves = {layer: _first_half(calls) for layer, calls in step.items()}
    fewest = min(map(len, step.values()))
    for layer, half in halves.items():
        if half and (all(halves.values()) or len(step[layer]) > fewest):
            step[layer] = half
            job.notes.append("calls that repeat within a step, as under recomputation, were counted once")
    tokens = {layer: tuple(map(len, step.get(layer, ()))) for layer in layers}
    if len(set(tokens.values())) > 1:
        raise ValueError(
            "it is truncated, lacks calls that dropped tokens, or has pipeline chunks with different MoE "
            f"layers: in step {number} its layers have different numbers of tokens, {tokens!r:.200}"
        )
    return [np.stack(calls, axis=1) for calls in zip(*(step[layer] for layer in layers), strict=True)]


def _first_half(calls: list[np.ndarray]) -> list[np.ndarray]:
    """The first of each pair, if all the calls come in equal pairs."""
    seen, first = Counter[bytes](), []
    for call in calls:
        seen[call.tobytes()] += 1
        if seen[call.tobytes()] % 2:
            first.append(call)
    return first if 2 * len(first) == len(calls) else []
