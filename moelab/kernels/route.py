"""Routing in one launch. The twin, and the specification, is `moelab.reference.route`.

A program holds whole rows of logits in registers, in one warp up to 512 experts. It ranks integer keys, which
gives NaN, infinities and ties one total order, by K rounds of argmax. Each chosen expert then writes its id
and weight to its own place. The tile depends on E alone, so a token's bits do not depend on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.routing import Routing
from moelab.tiles import cdiv, power_of_2

NEG_INF = tl.constexpr(float("-inf"))
FP32_MAX = tl.constexpr(3.4028234663852886e38)
INF_BITS = tl.constexpr(0x7F800000)
OUT = tl.constexpr(-(2**63) + 1)  # below every key: padding, a dropped group, or already chosen


@triton.jit
def _order(x: tl.tensor) -> tl.tensor:
    """fp32 -> an integer that sorts the same way, with -0.0 equal to 0.0 and NaN just below -inf."""
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    return tl.where(size > INF_BITS, -1 - INF_BITS, tl.where(bits < 0, -size, size)).to(tl.int64)


@triton.jit
def _key(value: tl.tensor, tiebreak: tl.tensor) -> tl.tensor:
    return (_order(value) << 32) + _order(tiebreak)


@triton.jit
def _places(key: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each column's place among its row's COUNT largest allowed keys, or -1. Ties go to the left."""
    out = tl.full(key.shape, OUT, tl.int64)
    key = tl.where(allowed, key, out)
    column = tl.arange(0, key.shape[1])[None, :]
    place = tl.full(key.shape, -1, tl.int32)
    for k in range(COUNT):
        best = column == tl.argmax(key, axis=1, tie_break_left=True)[:, None]
        place = tl.where(best, k, place)
        key = tl.where(best, out, key)
    return place


@triton.jit
def _tame(x: tl.tensor, real: tl.tensor) -> tl.tensor:
    """NaN and padding become -inf, and +inf the largest finite number."""
    return tl.where(real & (x == x), tl.minimum(x, FP32_MAX), NEG_INF)


@triton.jit
def _softmax(z: tl.tensor) -> tl.tensor:
    """A row that is all -inf gives zeros."""
    peak = tl.max(z, axis=1)[:, None]
    e = tl.exp(z - tl.where(peak == NEG_INF, 0.0, peak))
    total = tl.sum(e, axis=1)[:, None]
    return e / tl.where(total == 0.0, 1.0, total)


@triton.jit
def _log_scores(z: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        result = z
    else:
        small = tl.exp(-tl.abs(z))
        # log1p(small): the ratio undoes the rounding of 1 + small.
        rounded = (1.0 + small) - 1.0
        ratio = small / tl.where(rounded == 0.0, 1.0, rounded)
        tail = tl.where(rounded == 0.0, small, tl.log(1.0 + small) * ratio)
        if SCORE == "sigmoid":
            result = tl.minimum(z, 0.0) - tail
        else:
            softplus = tl.where(z < -40.0, 1.0, tl.maximum(z, 0.0) + tail)
            result = 0.5 * tl.where(z < -40.0, z, tl.log(softplus))
    return result


@triton.jit
def _scores(z: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        result = _softmax(z)
    elif SCORE == "sigmoid":
        small = tl.exp(-tl.abs(z))
        result = tl.where(z >= 0.0, 1.0, small) / (1.0 + small)
    else:
        result = tl.exp(_log_scores(z, SCORE))
    return result


@triton.jit
def _in_best_groups(
    value: tl.tensor, z: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """Whether each column's group is kept. A group fills SPAN columns, with -inf as padding."""
    ROWS: tl.constexpr = z.shape[0]
    SLOTS: tl.constexpr = z.shape[1] // SPAN
    value = tl.reshape(value, (ROWS, SLOTS, SPAN))
    first = tl.max(value, axis=2)
    is_first = value == first[:, :, None]
    runner_up = tl.max(tl.where(is_first, NEG_INF, value), axis=2)
    second = tl.where(tl.sum(is_first.to(tl.int32), axis=2) > 1, first, runner_up)
    key = _key(first + second, tl.max(tl.reshape(z, (ROWS, SLOTS, SPAN)), axis=2))
    place = _places(key, tl.arange(0, SLOTS)[None, :] < GROUPS, TOP_GROUPS)
    return tl.reshape(tl.broadcast_to(place[:, :, None], (ROWS, SLOTS, SPAN)), (ROWS, SLOTS * SPAN)) >= 0


@triton.jit(do_not_specialize=["tokens", "token_stride"])
def _route_kernel(
    logits_ptr: tl.tensor,  # [T,E]
    bias_ptr: tl.tensor,  # [E], or None
    ids_ptr: tl.tensor,  # [T,K], packed
    weights_ptr: tl.tensor,  # [T,K], packed
    tokens: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    bias_stride: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SPAN: tl.constexpr,  # a group's size, rounded up to a power of two
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    group, member = column // SPAN, column % SPAN
    expert = (group * (E // GROUPS) + member).to(tl.int64)
    real = (group < GROUPS) & (member < E // GROUPS)
    inside = (token < tokens) & real
    raw = tl.load(logits_ptr + token * token_stride + expert * expert_stride, inside, 0.0).to(tl.float32)
    z = _tame(raw, real)

    scores = _scores(z, SCORE)
    value = tl.where(raw == raw, scores, raw)
    if bias_ptr is None:
        key = _order(raw)
    else:
        value += tl.load(bias_ptr + expert * bias_stride, real, 0.0).to(tl.float32)
        key = _key(value, raw)
    if TOP_GROUPS < GROUPS:
        allowed = real & _in_best_groups(_tame(value, real), z, GROUPS, TOP_GROUPS, SPAN)
    else:
        allowed = real
    place = _places(key, allowed, K)

    if NORMALIZE:
        scores = _softmax(tl.where(place >= 0, _log_scores(z, SCORE), NEG_INF))
    diverged = tl.max((value != value).to(tl.int32), axis=1)[:, None] > 0  # a NaN logit or bias
    scores = tl.where(diverged, float("nan"), scores)
    chosen = inside & (place >= 0)
    tl.store(ids_ptr + token * K + place, tl.broadcast_to(expert, (ROWS, COLUMNS)), chosen)
    tl.store(weights_ptr + token * K + place, scores * scale, chosen)


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
) -> Routing:
    """The arguments have been checked by `moelab.route`. The weights carry no gradient."""
    tokens, experts = logits.shape
    ids = logits.new_empty((tokens, top_k), dtype=torch.int64)
    weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
    if tokens == 0:
        return Routing(ids, weights)
    span = power_of_2(experts // groups)
    columns = span * power_of_2(groups)
    rows = max(1, 256 // columns)
    with torch.cuda.device_of(logits):
        _route_kernel[(cdiv(tokens, rows),)](
            logits,
            selection_bias,
            ids,
            weights,
            tokens,
            *logits.stride(),
            0 if selection_bias is None else selection_bias.stride(0),
            float(scale),
            E=experts,
            K=top_k,
            SCORE=score,
            NORMALIZE=normalize,
            GROUPS=groups,
            TOP_GROUPS=top_groups or groups,
            SPAN=span,
            COLUMNS=columns,
            ROWS=rows,
            num_warps=max(1, columns // 512),
            enable_fp_fusion=True,
        )
    return Routing(ids, weights)
