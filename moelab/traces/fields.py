"""Checking and copying the arrays that make a trace."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelab.checks import FLOATS, INTEGERS, check_int, check_tensor
from moelab.traces.integers import Integer, as_int

MAX_EXPERTS = 32767  # ids are int16
MAX_LAYERS = 1024
USUAL_LAYERS = 128
MAX_STEP_COUNTS = 1 << 28
_CHUNK = 1 << 20  # elements widened at a time, so that a long trace never needs an int64 copy


def token_fields(
    ids: Tensor,
    num_experts: int,
    *,
    layers: Any = None,
    weights: Any = None,
    logits: Any = None,
    score_margins: Any = None,
    tokens: Any = None,
    token_ids: Any = None,
    text_ids: Any = None,
    labels: Any = None,
    step_ids: Any = None,
    decode: Any = None,
) -> dict[str, Any]:
    """A trace's fields. `ids` are already compact and are kept; the rest is checked and copied."""
    count, depth, top_k = ids.shape
    fields = {"ids": ids, "num_experts": num_experts, "layers": layer_numbers(layers, depth)}
    for name, value, shape, dtype in (
        ("weights", weights, (count, depth, top_k), torch.float32),
        ("logits", logits, (count, depth, num_experts), torch.float32),
        ("score_margins", score_margins, (count, depth), torch.float32),
        ("token_ids", token_ids, (count,), torch.int64),
        ("step_ids", step_ids, (count,), torch.int64),
        ("decode", decode, (count,), torch.bool),
    ):
        if value is not None:
            fields[name] = copied(name, value, shape, dtype)
    if tokens is not None:
        fields["tokens"] = strings("tokens", tokens)
        if len(tokens) != count:
            raise ValueError(f"tokens must have one string for each of {count} tokens, got {len(tokens)}")
    fields["text_ids"], fields["labels"] = _texts(text_ids, labels, count)
    return fields


def chunks(shape: Sequence[int], size: int = _CHUNK) -> Iterator[slice]:
    """Runs of rows with about `size` elements each."""
    step = max(1, size // math.prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def as_tensor(
    name: str, value: Any, shape: tuple[int | str, ...], dtypes: Sequence[torch.dtype] = INTEGERS
) -> Tensor:
    if isinstance(value, np.ndarray | list | tuple | range):
        try:
            if (array := np.asarray(value)).dtype.kind not in "biuf":
                raise TypeError("it holds text, None or another object")
            # torch takes neither read-only nor reversed nor byte-swapped arrays.
            value = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if isinstance(value, Tensor) and value.dtype == torch.uint64:  # as NumPy sums any unsigned type
        value = value.view(torch.int64)
    check_tensor(name, value, shape, dtypes)
    return value.detach()


def copied(name: str, value: Any, shape: tuple[int | str, ...], dtype: torch.dtype) -> Tensor:
    kinds = FLOATS if dtype.is_floating_point else (dtype,) if dtype == torch.bool else INTEGERS
    tensor = as_tensor(name, value, shape, kinds)
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)


def as_counts(name: str, counts: Any, shape: tuple[int | str, ...]) -> Tensor:
    found = as_tensor(name, counts, shape, (*INTEGERS, *FLOATS))
    counts = found.to("cpu", torch.int64, copy=True, memory_format=torch.contiguous_format)
    if found.is_floating_point() and len(odd := found[found != counts.to(found)]):
        raise ValueError(f"{name} must be whole numbers, got {float(odd[0])}")
    if (counts < 0).any():
        raise ValueError(f"{name} must be at least 0, got {int(counts.min())}")
    return counts


def as_slot_map(name: str, table: Any) -> tuple[Tensor, int]:
    """[L,slots], the expert in each slot, and the number of experts: each of them has a slot."""
    table = as_counts(name, table, ("L", "slots"))
    if not table.numel() or max(table.shape[1], int(table.max()) + 1) > MAX_EXPERTS:
        raise ValueError(f"{name} must have between 1 and {MAX_EXPERTS} slots and experts")
    return table, int(table.max()) + 1


def check_ids_shape(shape: Sequence[int]) -> None:
    if len(shape) != 3 or shape[0] < 0:
        raise ValueError(f"ids must have shape [T, L, K], got {list(shape)}")
    check_int("L, the number of layers,", shape[1], 1, MAX_LAYERS)
    check_int("K, the last size of ids,", shape[2], 1, MAX_EXPERTS)


def check_token_axis(shape: Sequence[int], advice: str) -> None:
    """Refuse ids with so many layers that the layer axis probably holds the tokens."""
    if shape[1] > USUAL_LAYERS:
        raise ValueError(
            f"ids of shape {list(shape)} are either {shape[0]} tokens in {shape[1]} layers, [T, L, K], or "
            f"{shape[1]} tokens in {shape[0]} layers, [L, T, K]: {advice}"
        )


def compact(ids: Tensor, num_experts: int, no_expert: Integer | None = None) -> Tensor:
    """`narrow` for a tensor [T,L,K] of any length."""
    check_ids_shape(ids.shape)
    result = torch.empty(ids.shape, dtype=torch.int16)
    for rows in chunks(ids.shape):
        result[rows] = torch.from_numpy(narrow(ids[rows].cpu().numpy(), num_experts, no_expert))
    return result


def narrow(ids: np.ndarray, bound: int, no_expert: Integer | None, advice: str = "") -> np.ndarray:
    """An int16 copy of ids that must be below `bound`, with -1 for "no expert"."""
    if ids.dtype.kind not in "iu":
        raise ValueError(f"ids must be integers, got {ids.dtype}")
    if 0 <= (mark := -1 if no_expert is None else as_int("no_expert", no_expert, -(2**63))) < bound:
        raise ValueError(f"no_expert must not be one of the ids 0 to {bound - 1}, got {mark}")
    result = ids.astype(np.int16, order="C")
    if ids.min() < -1 or ids.max() >= bound:
        none = ids == mark
        if ids.dtype.kind == "u" and (top := np.iinfo(ids.dtype).max) > bound:
            none |= ids == top  # -1, cast to an unsigned type
        if len(bad := ids[~none & ((ids < -1) | (ids >= bound))]):
            worst = bad.max()
            raise ValueError(
                f"ids must be between 0 and {bound - 1}, or -1 for no expert, got {worst}; is num_experts="
                f'{bound} right? If {worst} means "no expert", pass no_expert={worst}{advice}'
            )
        result[none] = -1
    return result


def layer_numbers(layers: Any, depth: int) -> tuple[int, ...]:
    check_int("L, the number of layers,", depth, 1, MAX_LAYERS)
    if layers is None:
        return tuple(range(depth))
    numbers = tuple(as_tensor("layers", layers, (depth,)).tolist())
    if min(numbers) < 0 or len(set(numbers)) != depth:
        raise ValueError(f"layers must be distinct and at least 0, got {numbers}")
    return numbers


def strings(name: str, values: Any) -> tuple[str, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
        raise TypeError(f"{name} must be a list of strings, got {values!r:.80}")
    return tuple(values)


def number_labels(labels: Sequence[Any] | np.ndarray) -> tuple[tuple[Any, ...], Tensor]:
    """The distinct labels in order of first appearance, and each label's place among them."""
    places = {label: place for place, label in enumerate(dict.fromkeys(labels))}
    return tuple(places), torch.from_numpy(
        np.fromiter(map(places.__getitem__, labels), np.int64, len(labels))
    )


def _texts(text_ids: Any, labels: Any, count: int) -> tuple[Tensor, tuple[str, ...]]:
    if text_ids is None:
        text_ids = torch.zeros(count, dtype=torch.int64)
    text_ids = copied("text_ids", text_ids, (count,), torch.int64)
    low, high = map(int, text_ids.aminmax()) if count else (0, -1)
    texts = count if labels is None else len(strings("labels", labels))
    if low < 0 or high >= texts:
        bound = f"the number of {'tokens' if labels is None else 'labels'}, {texts}"
        raise ValueError(f"text_ids must be at least 0 and below {bound}, got {low if low < 0 else high}")
    return text_ids, tuple(f"text {index}" for index in range(high + 1)) if labels is None else tuple(labels)
