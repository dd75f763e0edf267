"""moelab's own file, as `RoutingTrace.save` writes it."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from moelab.traces import format
from moelab.traces.fields import MAX_EXPERTS, as_tensor, check_ids_shape, chunks, compact, token_fields
from moelab.traces.integers import as_int
from moelab.traces.readers.job import Job
from moelab.traces.trace import RoutingTrace


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    if job.layers is not None or job.physical_to_logical is not None:
        raise ValueError("layers and physical_to_logical are for an engine's files; this is a saved trace")
    trace = job.join([_one(job, Path(file.name)) for _, file in job.each(paths)])
    if trace.top_k is not None:
        job.states("top_k", trace.top_k)
    job.states("num_experts", trace.num_experts)
    job.states("num_layers", len(trace.layers), max(trace.layers) + 1)
    return trace


def _one(job: Job, path: Path) -> RoutingTrace:
    fields = format.read(path)
    if ("ids" in fields) == ("step_counts" in fields):
        raise ValueError("it must hold either ids or step_counts")
    num_experts = as_int("num_experts", fields.pop("num_experts"), 1, MAX_EXPERTS)
    if "ids" in fields:
        ids = _ids(job, path, fields.pop("ids").shape, num_experts)
        trace = RoutingTrace(**token_fields(ids, num_experts, **fields))
    else:
        trace = RoutingTrace.from_counts(fields["step_counts"], layers=fields["layers"])
        if trace.num_experts != num_experts:
            raise ValueError(f"its header says {num_experts} experts, its counts {trace.num_experts}")
    return trace


def _ids(job: Job, path: Path, shape: Any, num_experts: int) -> Tensor:
    check_ids_shape(shape)
    format.check_bytes(2 * shape.numel())
    ids = torch.empty(shape, dtype=torch.int16)
    for rows in chunks(shape, 1 << 22):
        # Mapped anew for each block, because mapped pages stay in memory until the file is closed.
        with safe_open(path, "pt") as file:
            block = file.get_tensor("ids")[rows]
            ids[rows] = compact(as_tensor("ids", block, ("T", "L", "K")), num_experts)
            job.bar.update(block.nbytes)
    return ids
