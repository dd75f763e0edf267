"""Taking some of a trace's tokens, and joining traces."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from moelab.checks import INTEGERS, check_shape
from moelab.traces.fields import as_tensor
from moelab.traces.format import PER_TOKEN, TENSORS

if TYPE_CHECKING:
    from moelab.traces.trace import RoutingTrace


def take_tokens(trace: "RoutingTrace", which: Any) -> dict[str, Any]:
    """The fields with a row for each token, at a mask, a slice or indices."""
    if trace.ids is None:
        raise ValueError(f"{trace!r} has no tokens to select: take some of its steps with trace.steps(...)")
    rows, words = _rows(which, len(trace.ids)), trace.tokens
    fields = {name: value[rows] for name in PER_TOKEN if (value := getattr(trace, name)) is not None}
    if words is not None:
        fields["tokens"] = words[rows] if isinstance(rows, slice) else tuple(words[i] for i in rows.tolist())
    return fields


def _rows(which: Any, count: int) -> slice | Tensor:
    if isinstance(which, slice):
        if which.indices(count)[2] > 0:
            return which
        which = range(count)[which]
    which = np.asarray(which) if hasattr(which, "iloc") else which  # a column of pandas
    if isinstance(which, list | tuple | range) and not which:
        return slice(0)
    if not isinstance(which, Tensor | np.ndarray | list | tuple | range):
        raise TypeError(f"tokens must be a mask, a slice or a list of indices, got {which!r:.80}")
    rows = as_tensor("tokens", which, ("T",), (torch.bool, *INTEGERS)).cpu()
    if rows.dtype == torch.bool:
        check_shape("tokens, as a mask,", rows.shape, (count,))
        return rows.nonzero()[:, 0]
    rows = rows.long()
    if len(rows) == count > 2 and ((rows == 0) | (rows == 1)).all():
        raise ValueError("tokens holds only 0 and 1, which would be indices: for a mask, use .bool()")
    if len(outside := rows[(rows < -count) | (rows >= count)]):
        raise ValueError(f"tokens must be indices into the trace's {count:,} tokens, got {int(outside[0])}")
    return rows


def join(traces: Sequence["RoutingTrace"]) -> tuple[dict[str, Any], str]:
    """The fields of the traces one after another, and a note of what was left out, or ""."""
    if not traces:
        raise ValueError("traces must hold at least one trace, got none")
    for index, trace in enumerate(traces):
        for name in ("num_experts", "layers", "top_k"):
            if (found := getattr(trace, name)) != (wanted := getattr(traces[0], name)):
                raise ValueError(
                    f"traces must have the same {name} to be joined, but the first has "
                    f"{wanted or 'only counts'} and number {index + 1} has {found or 'only counts'}"
                )
    columns = {name: [getattr(trace, name) for trace in traces] for name in (*TENSORS, "tokens")}
    held = {name: sum(part is not None for part in parts) for name, parts in columns.items()}
    columns = {name: parts for name, parts in columns.items() if held[name] == len(traces)}
    labels: list[str] = []
    next_step = None
    for index, trace in enumerate(traces):
        if "text_ids" in columns:
            columns["text_ids"][index] = columns["text_ids"][index] + len(labels)
        # A default label is renumbered, since texts that share a label count as one kind.
        labels += [f"text {len(labels) + i}" if x == f"text {i}" else x for i, x in enumerate(trace.labels)]
        if "step_ids" in columns and len(steps := columns["step_ids"][index]):
            columns["step_ids"][index] = steps if next_step is None else steps - steps.min() + next_step
            next_step = columns["step_ids"][index].max() + 1
    fields: dict[str, Any] = {name: torch.cat(parts) for name, parts in columns.items() if name != "tokens"}
    if "tokens" in columns:
        fields["tokens"] = tuple(word for words in columns["tokens"] for word in words)
    fields |= {"num_experts": traces[0].num_experts, "layers": traces[0].layers, "labels": tuple(labels)}
    lost = ", ".join(name for name, number in held.items() if 0 < number < len(traces))
    return fields, lost and f"the joined trace has no {lost}, which only some of the traces have"
