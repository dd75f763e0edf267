"""`sample` and `sampling_probs`: check the arguments, then run the kernels or the reference."""

from collections.abc import Hashable
from math import inf
from typing import Any

import torch
from torch import Tensor

from moelab._compat import needs_op
from moelab.checks import BACKENDS, check_choice, check_flags, check_tensor, once_per_signature, use_kernel
from moelab.reference import sampling as reference
from moelab.reference.philox import random_bits
from moelab.sampling.parameters import as_tensor, check_parameter, check_seed, check_vocabulary, raise_for

PLAIN = frozenset(
    (int, float, bool, str)
)  # options of other types, such as tensors, are checked at each call


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    seed: int | Tensor | None = None,
    offset: int | Tensor = 0,
    check: bool = True,
    backend: str = "auto",
    return_logprobs: bool = False,
) -> Any:
    """Draw one token from each row, by inverse CDF.

    The filters apply in the order below, and keep all of a tie or none of it. Each filter, the seed and
    the offset is a number, or a tensor on the logits' device with one entry per row.

    Args:
        logits: [B,V], of any float dtype and strides, with V up to 2**20. A token at -inf is never drawn.
        temperature: divides the logits. 0 is greedy, and takes the lowest id in a tie.
        top_k: keep a token if fewer than this many are strictly above it. 0 is off.
        top_p: keep a token if the mass strictly above it, of what top-k kept, is under this. 1 is off.
        min_p: keep a token if it is at least this share of the likeliest. 0 is off.
        seed: with one, rows are independent draws. With one per row, a row's token does not depend on its
            position or its batch. With None, `torch.manual_seed` governs.
        offset: which of the seed's draws to take. Advance it at each step, or the draw repeats.
        check: raise for a row with NaN or +inf, with every token masked, or with a bad entry in a parameter
            tensor. If False, nothing waits for the device, and such a row gives -1.
        backend: "auto" (Triton on a GPU, else the reference), "reference" or "triton".
        return_logprobs: also return each token's log-probability after the filters: NaN beside a -1.

    Returns:
        ids [B] int64, or (ids, logprobs [B] fp32, or fp64 for fp64 logits).
    """
    filters, kernel = _checked(logits, temperature, top_k, top_p, min_p, backend, check, return_logprobs)
    seeding = check_seed(seed, offset, logits.shape[0], logits.device)
    logits = logits.detach() if logits.requires_grad else logits
    if torch.compiler.is_compiling() or (kernel and needs_op(logits)):
        ids, logprobs = _sample_op(logits, *_pack(filters | seeding, logits), check, kernel)
    else:
        ids, logprobs = _sample(logits, filters, check, kernel, return_logprobs, **seeding)
    return (ids, logprobs) if return_logprobs else ids


def sampling_probs(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    backend: str = "auto",
    check: bool = True,
) -> Tensor:
    """The distribution that `sample` draws from with the same arguments.

    Returns:
        [B,V] fp32, or fp64 for fp64 logits, with no gradient. With `check=False`, an unusable row is all NaN.
    """
    filters, kernel = _checked(logits, temperature, top_k, top_p, min_p, backend, check, False)
    if torch.compiler.is_compiling() or (kernel and needs_op(logits)):
        return _probs_op(logits.detach(), *_pack(filters, logits), check, kernel)
    return _probs(logits.detach(), filters, check, kernel)


def _check(logits: Tensor, *options: Any) -> tuple[dict[str, Any], bool]:
    """The filters, without those that are off in every row, and whether the kernels run."""
    temperature, top_k, top_p, min_p, backend, check, return_logprobs = options
    if isinstance(logits, Tensor) and logits.ndim in (1, 3):
        hint = "logits[None] for one row" if logits.ndim == 1 else "logits[:, -1] for the last position"
        raise ValueError(f"logits must have shape [B, V], got {list(logits.shape)}; pass {hint}")
    check_tensor("logits", logits, ("B", "V"))
    (B, V), device = logits.shape, logits.device
    check_vocabulary("logits", V)
    filters = {"temperature": check_parameter("temperature", temperature, B, device)}
    if isinstance(k := check_parameter("top_k", top_k, B, device), Tensor) or 0 < k < V:
        filters["top_k"] = k
    if isinstance(p := check_parameter("top_p", top_p, B, device), Tensor) or p < 1:
        filters["top_p"] = p
    if isinstance(m := check_parameter("min_p", min_p, B, device), Tensor) or m > 0:
        filters["min_p"] = m
    check_flags(check=check, return_logprobs=return_logprobs)
    check_choice("backend", backend, BACKENDS)
    return filters, use_kernel(backend, logits, "sampling")


def _signature(logits: Tensor, *options: Any) -> Hashable:
    kinds = tuple(map(type, options))
    return (
        (logits.shape[1:], logits.dtype, logits.device, kinds, options) if PLAIN.issuperset(kinds) else None
    )


_checked = once_per_signature(_signature, _check)


def _sample(
    logits: Tensor,
    filters: dict[str, Any],
    check: bool,
    kernel: bool,
    with_logprobs: bool,
    seed: Any,
    offset: Any,
) -> tuple[Tensor, Any]:
    if (B := logits.shape[0]) == 0:
        return logits.new_empty(0, dtype=torch.int64), logits.new_empty(0, dtype=_wide(logits))
    if kernel:
        import moelab.kernels.sampling.draw as kernels

        ids, logprobs = kernels.sample(logits, (seed, offset), with_logprobs, **filters)
    else:
        bits = random_bits(B, seed, offset, logits.device)[:, 0]
        ids, logprobs = reference.sample(logits, bits, **filters)
        logprobs = logprobs.to(_wide(logits))
    if check and int(ids if B == 1 else ids.min()) < 0:
        raise_for(ids < 0, lambda row: _explain(logits, row), filters | {"offset": offset})
    return ids, logprobs


def _probs(logits: Tensor, filters: dict[str, Any], check: bool, kernel: bool) -> Tensor:
    probs = logits.new_empty(logits.shape, dtype=_wide(logits))
    if kernel and len(logits):
        import moelab.kernels.sampling.draw as kernels

        kernels.sample(logits, (0, 0), probs=probs, **filters)
    else:
        for rows, some in reference.in_parts(logits, filters):
            probs[rows] = some
    if check:
        raise_for(probs[:, 0].isnan(), lambda row: _explain(logits, row), filters)
    return probs


def _explain(logits: Tensor, row: int) -> str:
    for what, found in (("NaN", logits[row].isnan()), ("+inf", logits[row] == inf)):
        if found.any():
            return (
                f"logits must be finite or -inf, and row {row} has {what} at token {int(found.nonzero()[0])}"
            )
    return f"logits must have an unmasked token in every row, and row {row} is all -inf or finfo.min"


def _wide(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def _pack(parameters: dict[str, Any], logits: Tensor) -> tuple[str, list[Tensor]]:
    return " ".join(parameters), [as_tensor(value, logits.device) for value in parameters.values()]


@torch.library.custom_op("moelab::sample", mutates_args=())
def _sample_op(
    logits: Tensor, names: str, values: list[Tensor], check: bool, kernel: bool
) -> tuple[Tensor, Tensor]:
    *filters, seed, offset = values
    return _sample(logits, dict(zip(names.split(), filters, strict=False)), check, kernel, True, seed, offset)


@_sample_op.register_fake
def _(logits: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = logits.shape[0]
    return logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows, dtype=_wide(logits))


@torch.library.custom_op("moelab::sampling_probs", mutates_args=())
def _probs_op(logits: Tensor, names: str, values: list[Tensor], check: bool, kernel: bool) -> Tensor:
    return _probs(logits, dict(zip(names.split(), values, strict=True)), check, kernel)


@_probs_op.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape, dtype=_wide(logits))
