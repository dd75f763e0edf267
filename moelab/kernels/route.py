"""Routing in one launch, and its backward in another. The specification is `moelab.reference.route`.

A program holds whole rows of logits in registers, in one warp up to 512 experts. It ranks integer keys, which
gives NaN, infinities and ties one total order, by K rounds of argmax. Each chosen expert then writes its id
and weight at its rank. The tile depends on E alone, so a token's bits do not depend on its batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from moelab.kernels.device import next_power_of_2
from moelab.kernels.launch import Launcher, cached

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
def _ranks(key: tl.tensor, allowed: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Each column's rank among its row's COUNT largest allowed keys, or -1. Ties go to the left."""
    out = tl.full(key.shape, OUT, tl.int64)
    key = tl.where(allowed, key, out)
    column = tl.arange(0, key.shape[1])[None, :]
    rank = tl.full(key.shape, -1, tl.int32)
    for k in range(COUNT):
        best = column == tl.argmax(key, axis=1, tie_break_left=True)[:, None]
        rank = tl.where(best, k, rank)
        key = tl.where(best, out, key)
    return rank


@triton.jit
def _finite(x: tl.tensor, real: tl.tensor) -> tl.tensor:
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
def _softplus(z: tl.tensor) -> tl.tensor:
    """max(z, 0) + log1p(exp(-|z|)). The ratio undoes the rounding of 1 + small."""
    small = tl.exp(-tl.abs(z))
    rounded = (1.0 + small) - 1.0
    ratio = small / tl.where(rounded == 0.0, 1.0, rounded)
    return tl.maximum(z, 0.0) + tl.where(rounded == 0.0, small, tl.log(1.0 + small) * ratio)


@triton.jit
def _log_scores(z: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        result = z
    elif SCORE == "sigmoid":
        result = -_softplus(-z)
    else:
        result = 0.5 * tl.where(z < -40.0, z, tl.log(tl.where(z < -40.0, 1.0, _softplus(z))))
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
    value: tl.tensor, z: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr
) -> tl.tensor:
    """Whether each column's group is kept. A group fills GROUP_SIZE columns, with -inf as padding."""
    BLOCK_M: tl.constexpr = z.shape[0]
    BLOCK_GROUPS: tl.constexpr = z.shape[1] // GROUP_SIZE
    value = tl.reshape(value, (BLOCK_M, BLOCK_GROUPS, GROUP_SIZE))
    first = tl.max(value, axis=2)
    is_first = value == first[:, :, None]
    runner_up = tl.max(tl.where(is_first, NEG_INF, value), axis=2)
    second = tl.where(tl.sum(is_first.to(tl.int32), axis=2) > 1, first, runner_up)
    key = _key(first + second, tl.max(tl.reshape(z, (BLOCK_M, BLOCK_GROUPS, GROUP_SIZE)), axis=2))
    rank = _ranks(key, tl.arange(0, BLOCK_GROUPS)[None, :] < GROUPS, TOP_GROUPS)
    rank = tl.broadcast_to(rank[:, :, None], (BLOCK_M, BLOCK_GROUPS, GROUP_SIZE))
    return tl.reshape(rank, (BLOCK_M, BLOCK_GROUPS * GROUP_SIZE)) >= 0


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
    GROUP_SIZE: tl.constexpr,  # a group's size, rounded up to a power of two
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_E)[None, :]
    group, member = column // GROUP_SIZE, column % GROUP_SIZE
    expert = (group * (E // GROUPS) + member).to(tl.int64)
    real = (group < GROUPS) & (member < E // GROUPS)
    mask = (token < tokens) & real
    raw = tl.load(logits_ptr + token * token_stride + expert * expert_stride, mask, 0.0).to(tl.float32)
    z = _finite(raw, real)

    scores = _scores(z, SCORE)
    value = tl.where(raw == raw, scores, raw)
    if bias_ptr is None:
        key = _order(raw)
    else:
        value += tl.load(bias_ptr + expert * bias_stride, real, 0.0).to(tl.float32)
        key = _key(value, raw)
    if TOP_GROUPS < GROUPS:
        allowed = real & _in_best_groups(_finite(value, real), z, GROUPS, TOP_GROUPS, GROUP_SIZE)
    else:
        allowed = real
    rank = _ranks(key, allowed, K)

    if NORMALIZE:
        scores = _softmax(tl.where(rank >= 0, _log_scores(z, SCORE), NEG_INF))
    # A NaN logit or bias. With no bias, testing `value` would force a softmax over all experts: 1.5 µs.
    diverged = tl.max((raw != raw if bias_ptr is None else value != value).to(tl.int32), axis=1)[:, None] > 0
    scores = tl.where(diverged, float("nan"), scores)
    chosen = mask & (rank >= 0)
    tl.store(ids_ptr + token * K + rank, tl.broadcast_to(expert, (BLOCK_M, BLOCK_E)), chosen)
    tl.store(weights_ptr + token * K + rank, scores * scale, chosen)


@triton.jit(do_not_specialize=["tokens", "token_stride"])
def _route_backward(
    logits_ptr: tl.tensor,  # [T,E]
    ids_ptr: tl.tensor,  # [T,K], packed
    grad_ptr: tl.tensor,  # [T,K], packed: the weights' gradient
    out_ptr: tl.tensor,  # [T,E], packed: the logits' gradient
    tokens: tl.tensor,
    token_stride: tl.tensor,
    expert_stride: tl.tensor,
    scale: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :].to(tl.int64)
    mask = (token < tokens) & (expert < E)
    raw = tl.load(logits_ptr + token * token_stride + expert * expert_stride, mask, 0.0).to(tl.float32)
    z = _finite(raw, expert < E)
    grad, chosen = tl.zeros(z.shape, tl.float32), tl.zeros(z.shape, tl.int1)
    for k in range(K):
        here = expert == tl.load(ids_ptr + token * K + k, token < tokens, 0)
        grad, chosen = (
            tl.where(here, tl.load(grad_ptr + token * K + k, token < tokens, 0.0), grad),
            chosen | here,
        )

    # First the gradient of the scores' logarithms, of which normalised weights are a softmax.
    log_scores = _log_scores(z, SCORE)
    if NORMALIZE or SCORE == "softmax":
        p = _softmax(tl.where(chosen, log_scores, NEG_INF) if NORMALIZE else z)
        grad = p * (grad - tl.sum(p * grad, axis=1)[:, None])
    else:
        grad *= _scores(z, SCORE)
    if SCORE == "sigmoid":
        grad *= _scores(-z, "sigmoid")
    elif SCORE == "sqrt_softplus":  # sigmoid(z) / softplus(z) / 2
        safe = tl.maximum(z, -40.0)
        grad *= 0.5 * _scores(safe, "sigmoid") / _softplus(safe)
    diverged = tl.max((raw != raw).to(tl.int32), axis=1)[:, None] > 0
    grad = tl.where(diverged | (tl.abs(raw) > FP32_MAX), 0.0, grad * scale)
    tl.store(out_ptr + token * E + expert, grad, mask)


@cached
def bind_route(
    device: torch.device, experts: int, top_k: int, score: str, normalize: bool, groups: int, top_groups: int
) -> tuple[Launcher, int]:
    """The kernel, and the tokens that one program routes."""
    size = next_power_of_2(experts // groups)
    return _bind(
        _route_kernel, device, size * next_power_of_2(groups), E=experts, K=top_k, SCORE=score,
        NORMALIZE=normalize, GROUPS=groups, TOP_GROUPS=top_groups, GROUP_SIZE=size,
    )  # fmt: skip


@cached
def bind_route_backward(
    device: torch.device, experts: int, top_k: int, score: str, normalize: bool
) -> tuple[Launcher, int]:
    block_e = next_power_of_2(experts)
    return _bind(_route_backward, device, block_e, E=experts, K=top_k, SCORE=score, NORMALIZE=normalize)


def _bind(kernel: Any, device: torch.device, block_e: int, **fixed: Any) -> tuple[Launcher, int]:
    block_m, warps = max(1, 256 // block_e), max(1, block_e // 512)
    return Launcher(kernel, device, BLOCK_E=block_e, BLOCK_M=block_m, num_warps=warps, **fixed), block_m
