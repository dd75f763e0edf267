"""SGLang's expert distribution recorder: `torch.save` files of its stat, per_pass and per_token modes."""

import pickle
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from moelab.traces.fields import as_counts, as_slot_map, as_tensor
from moelab.traces.readers import counts
from moelab.traces.readers.arrays import open_zip
from moelab.traces.readers.ids import Ids, to_logical
from moelab.traces.readers.job import Job, check_expansion, size_of
from moelab.traces.readers.text import records as json_records
from moelab.traces.trace import RoutingTrace


def read(job: Job, paths: list[Path]) -> RoutingTrace:
    if job.physical_to_logical is not None:
        raise ValueError("physical_to_logical was given, but SGLang's recorder files need none")
    ids, total, modes = Ids(job), dict[Any, Tensor](), set()
    for index, (path, file) in enumerate(job.each(paths)):
        dump = _load(file)
        if "logical_count" in dump:
            mode = "stat"
        elif dump["records"]:
            mode = "per_token" if "topk_ids_of_layer" in dump["records"][0] else "per_pass"
        else:
            continue
        modes.add(mode)
        if len(modes) > 1:
            raise ValueError(f"the files mix the recorder's modes {sorted(modes)}: pass those of one mode")
        if mode == "stat":
            # Already summed over ranks, so another file is a copy or holds later steps.
            steps = _stat(dump["logical_count"])
            if not job.is_copy(path.name, [steps.numpy()]):
                later = {(index, step): rows for step, rows in enumerate(steps)}
                counts.add_rank(job, total, path.name, later)
        elif mode == "per_pass":
            counts.add_rank(job, total, path.name, _per_pass(dump["records"], _table(job, dump)))
        else:
            _per_token(ids, dump["records"], _table(job, dump))
    if modes == {"per_token"}:
        return ids.finish(real_zeros=True, padded=True)
    return counts.finish(job, [total[step] for step in sorted(total)])


def _load(file: BinaryIO) -> dict[str, Any]:
    is_zip = file.read(2) == b"PK"
    if is_zip:
        open_zip(file).close()
    file.seek(0)
    try:
        # --init-expert-location takes the same dict as JSON.
        dump = torch.load(file, map_location="cpu", weights_only=True) if is_zip else _json(file)
    except pickle.UnpicklingError:
        raise ValueError(
            "it is damaged, or holds more than tensors and plain data, which can run code when opened"
        ) from None
    keys = set(dump) if isinstance(dump, dict) else set()
    if "physical_to_logical_map" in keys and "logical_count" not in keys:
        raise ValueError("it is a placement, not routing: open it with Placement.load")
    if not {"logical_count", "records"} & keys:
        raise ValueError(
            "it is a torch file, but not from SGLang's recorder: no logical_count or records. Pass tensors "
            "of your own to RoutingTrace.from_ids, from_counts or from_router_logits"
        )
    # A tensor with a stride of 0, or one that many records share, is larger than its bytes in the file.
    values = [value for part in (dump, *dump.get("records", ())) for value in part.values()]
    check_expansion(size_of(file), sum(value.nbytes for value in values if isinstance(value, Tensor)))
    return dump


def _json(file: BinaryIO) -> dict[str, Any]:
    first, *rest = json_records(file)
    if rest:
        raise ValueError(f"it must be one JSON object, got {len(rest) + 1}")
    return first


def _stat(steps: Any) -> Tensor:
    if np.ndim(steps) == 2:  # summed over the steps
        steps = [steps] if isinstance(steps, list) else steps[None]
    counts.check_size(np.shape(steps))
    return as_counts("logical_count", steps, ("steps", "L", "E"))


def _table(job: Job, dump: dict[str, Any]) -> Tensor:
    table, num_experts = as_slot_map("last_physical_to_logical_map", dump["last_physical_to_logical_map"])
    job.states("num_experts", num_experts)
    return table


def _per_pass(records: list[dict[str, Any]], table: Tensor) -> dict[int, Tensor]:
    steps: dict[int, Tensor] = {}
    num_experts = int(table.max()) + 1
    for record in records:
        slots = as_counts("global_physical_count", record["global_physical_count"], tuple(table.shape))
        step = int(record["forward_pass_id"])
        steps[step] = steps.get(step, 0) + counts.by_expert(slots, table, num_experts)
    return steps


def _per_token(ids: Ids, records: list[dict[str, Any]], table: Tensor) -> None:
    steps, tokens = [], []
    for record in records:
        slots = as_tensor("topk_ids_of_layer", record["topk_ids_of_layer"], (len(table), "T", "K")).numpy()
        if slots.size and not -1 <= slots.min() <= slots.max() <= table.shape[1]:
            raise ValueError(f"topk_ids_of_layer must be slots below {table.shape[1]}, or -1")
        slots = np.where(slots == table.shape[1], -1, slots).transpose(1, 0, 2)
        slots[(slots == 0).sum(axis=2) > 1] = -1  # never filled: no top-k names a slot twice
        routed = (slots >= 0).any(axis=(1, 2))  # the others are padding, or were routed by another rank
        ids.add(to_logical(slots[routed], table.numpy()))
        steps.append(np.full(routed.sum(), int(record["forward_pass_id"])))
        # A rank that routes a share of the batch puts it first, out of line with input_ids.
        if routed.all() and len(record.get("input_ids", ())) == len(slots):
            tokens += record["input_ids"]
    token_ids = tokens if len(tokens) == ids.pending else None
    ids.end_rank(f"rank {records[0]['rank']}", np.concatenate(steps), token_ids)
