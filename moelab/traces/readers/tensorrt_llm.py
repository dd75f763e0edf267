"""TensorRT-LLM's statistics folder: `rank<r>.safetensors`, with counts under `<iteration>_<layer>`."""

import re
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from moelab.traces.fields import as_counts
from moelab.traces.format import parse_json
from moelab.traces.integers import as_int
from moelab.traces.readers import counts
from moelab.traces.readers.job import Job, size_of
from moelab.traces.trace import RoutingTrace

KEY = re.compile(r"(\d+)_(\d+)")
META = "meta_info.json"


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    slots: int | str = "E"  # without the meta file, the counts' length says it
    metas = {path.with_name(name) for path in paths for name in (META, f"{META}.gz")}
    for _, file in job.each(sorted(filter(Path.is_file, metas))):
        meta = parse_json("it", file.read())
        if meta is not None:  # None is written when rank 0 routed nothing
            slots = as_int("num_experts", meta["num_experts"])
            job.states("top_k", as_int("num_experts_per_token", meta["num_experts_per_token"]))
    total: dict[tuple[int, int], Tensor] = {}
    for path, file in job.each(paths):
        with safe_open(file.name, "pt") as tensors:
            rank = {}
            for key in tensors.keys():  # noqa: SIM118  # not a dict
                step, layer = key.split("_")
                rank[int(step), int(layer)] = as_counts(key, tensors.get_tensor(key), (slots,))
        counts.add_rank(job, total, path.name, rank)
        job.bar.update(size_of(file))
    steps, layers = sorted({step for step, _ in total}), sorted({layer for _, layer in total})
    zeros = torch.zeros_like(next(iter(total.values()), torch.zeros(0)))
    counts.check_size((len(steps), len(layers), len(zeros)))
    rows = [torch.stack([total.get((step, layer), zeros) for layer in layers]) for step in steps]
    return counts.finish(job, rows, layers)
