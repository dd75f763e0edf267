"""Dispatch: each token is pushed once to every rank that holds one of its experts.

Slots are handed out by a running sum and not by atomics, so tokens lie in the same order on every run.
With experts 0 and 1 on rank 0 and 2 and 3 on rank 1:

    ids [[2, 3], [0, 2]]    topk_target_ranks [[1, -1], [0, 1]]    topk_send_indices [[0, -1], [0, 1]]
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.all_to_all.address import block_for, destinations, offsets, payload, region, tokens_of
from moelab.kernels.device import next_power_of_2
from moelab.kernels.launch import bind, pdl_wait
from moelab.layout import Step

WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # payloads are copied as integers
WARPS = 16  # for a token; on an H100, 3% faster than 8 or 32


@triton.jit(do_not_specialize=["first", "most", "E"])
def _take_slots(
    ids: tl.tensor,  # [tokens,K]
    addresses: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    most: tl.tensor,
    tokens_at: tl.tensor,
    sent_at: tl.tensor,
    received_at: tl.tensor,
    targets_at: tl.tensor,
    slots_at: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns one source and one target."""
    target, R, me = tl.program_id(0), tl.num_programs(0), first + tl.program_id(1)
    own, theirs = tl.load(addresses + me), tl.load(addresses + target)
    pdl_wait(PDL)
    start, count = tokens_of(starts, most, tl.program_id(1))
    low = target * (E // R) + tl.minimum(target, E % R)
    high = (target + 1) * (E // R) + tl.minimum(target + 1, E % R)
    targets, slots = region(own, targets_at, tl.int32), region(own, slots_at, tl.int32)
    k, sent = tl.arange(0, BLOCK_TOPK)[None, :], 0
    for base in range(0, count, CHUNK):
        token = base + tl.arange(0, CHUNK)[:, None]
        inside = (token < count) & (k < K)
        expert = tl.load(ids + start * K + (token * K + k), inside, 0).to(tl.int64)
        there = inside & (expert >= low) & (expert < high)
        leader = tl.min(tl.where(there, k, BLOCK_TOPK), 1)
        goes = (leader < BLOCK_TOPK).to(tl.int32)
        slot = sent + tl.cumsum(goes) - 1
        nowhere = inside & ((expert < 0) | (expert >= E))
        mine = there | (tl.where(nowhere, 0, -1) == target)  # target 0 answers for "no expert"
        tl.store(targets + token * K + k, tl.where(k == leader[:, None], target, -1), mine)
        tl.store(slots + token * K + k, tl.where(k == leader[:, None], slot[:, None], -1), mine)
        sent += tl.sum(goes)
    tl.store(region(own, sent_at, tl.int32) + target, sent)
    tl.store(region(theirs, received_at, tl.int32) + me, sent)
    if target == 0:
        tl.store(region(own, tokens_at, tl.int32), count)


def take_slots(step: Step, ids: Tensor) -> None:
    most, top_k = max(step.counts), ids.shape[1]
    needed = most * next_power_of_2(top_k)
    pairs, warps = (32, 1) if needed <= 32 else (1024, 4) if needed <= 1024 else (8192, 16)
    names = "local_token_counter", "send_counters", "recv_counters", "topk_target_ranks", "topk_send_indices"
    blocks = {"BLOCK_TOPK": next_power_of_2(top_k), "CHUNK": pairs // next_power_of_2(top_k)}
    launch = bind(_take_slots, ids.device, E=step.num_experts, K=top_k, **blocks, num_warps=warps)
    grid = len(step.workspaces), len(step.held)
    launch(grid, ids, step.addresses, step.starts, step.held.start, most, *offsets(step, *names))


@triton.jit
def _read(source: tl.tensor, base: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = base + tl.arange(0, BLOCK)[None, :]
    return tl.load(source + column, column < WIDTH, cache_modifier=".cg")


@triton.jit
def _push(
    source: tl.tensor, values: tl.tensor, rows: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Write a row, whose first block of `values` has been read, to those of `rows` that are in `mask`."""
    BLOCK: tl.constexpr = values.shape[1]
    for base in range(0, WIDTH, BLOCK):
        ahead = _read(source, base + BLOCK, WIDTH, BLOCK)
        column = base + tl.arange(0, BLOCK)[None, :]
        tl.store(rows[:, None] + column, values, mask[:, None] & (column < WIDTH))
        values = ahead


@triton.jit(do_not_specialize=["first", "most", "T", "E"])
def _send(
    x: tl.tensor,  # [tokens,WIDTH]
    scales: tl.tensor,  # [tokens,SCALES] or None
    ids: tl.tensor,  # [tokens,K]
    weights: tl.tensor,  # [tokens,K]
    addresses: tl.tensor,
    missing: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    most: tl.tensor,
    targets_at: tl.tensor,
    slots_at: tl.tensor,
    x_at: tl.tensor,
    ids_at: tl.tensor,
    weights_at: tl.tensor,
    scales_at: tl.tensor,
    T: tl.tensor,
    E: tl.tensor,
    K: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALES: tl.constexpr,
    SCALES_BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns one token."""
    me, local = first + tl.program_id(1), tl.program_id(0)
    start, count = tokens_of(starts, most, tl.program_id(1))
    if local < count:
        token, own, k = start + local, tl.load(addresses + me), tl.arange(0, BLOCK_TOPK)[None, :]
        values = _read(x + token * WIDTH, 0, WIDTH, BLOCK)
        expert, weight = (
            _read(ids + token * K, 0, K, BLOCK_TOPK).to(tl.int64),
            _read(weights + token * K, 0, K, BLOCK_TOPK),
        )
        pdl_wait(PDL)
        healthy = tl.load(missing + tl.zeros([BLOCK_TOPK], tl.int32)) == 0
        theirs, slot, mask = destinations(addresses, own, local, targets_at, slots_at, K, BLOCK_TOPK, "")
        row, mask = me.to(tl.int64) * T + slot, mask & healthy
        _push(x + token * WIDTH, values, payload(theirs, x_at, x.dtype.element_ty) + row * WIDTH, mask, WIDTH)
        if scales is not None:
            source, rows = scales + token * SCALES, payload(theirs, scales_at, scales.dtype.element_ty)
            _push(source, _read(source, 0, SCALES, SCALES_BLOCK), rows + row * SCALES, mask, SCALES)
        entry, filled = row[:, None] * K + k, mask[:, None] & (k < K)
        expert = tl.where((expert >= 0) & (expert < E), expert, -1).to(tl.int32)
        tl.store(region(theirs, ids_at, tl.int32)[:, None] + entry, expert, filled)
        tl.store(region(theirs, weights_at, weight.dtype)[:, None] + entry, weight, filled)


def send(step: Step, x: Tensor, scales: Tensor | None, ids: Tensor, weights: Tensor) -> None:
    most, top_k = max(step.counts), ids.shape[1]
    block, warps = block_for(x.shape[1], x.itemsize, WARPS)
    scales_width = 0 if scales is None else scales.shape[1]
    names = "topk_target_ranks", "topk_send_indices", "activations", "expert_ids", "weights"
    launch = bind(
        _send, x.device, E=step.num_experts, K=top_k, BLOCK_TOPK=next_power_of_2(top_k), WIDTH=x.shape[1],
        BLOCK=block, SCALES=scales_width, SCALES_BLOCK=min(next_power_of_2(scales_width), 128),
        num_warps=warps,
    )  # fmt: skip
    launch(
        (most, len(step.held)), x.view(WORDS[x.itemsize]),
        None if scales is None else scales.view(WORDS[scales.itemsize]), ids, weights, step.addresses,
        step.missing, step.starts, step.held.start, most, *offsets(step, *names),
        0 if scales is None else step.regions["scales"].offset, step.regions["combine"].shape[1],
    )  # fmt: skip


@triton.jit(do_not_specialize=["first", "T", "K"])
def _clear_unused(
    addresses: tl.tensor,
    first: tl.tensor,
    received_at: tl.tensor,
    ids_at: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns one source's slots on one target."""
    source, own = tl.program_id(0), tl.load(addresses + first + tl.program_id(1))
    pdl_wait(PDL)
    taken = tl.load(region(own, received_at, tl.int32) + source, cache_modifier=".cg")
    ids = region(own, ids_at, tl.int32) + source.to(tl.int64) * T * K
    for base in range(taken * K, T * K, BLOCK):
        entry = base + tl.arange(0, BLOCK)
        tl.store(ids + entry, -1, entry < T * K)


def clear_unused(step: Step) -> None:
    ranks, tokens, top_k = step.regions["expert_ids"].shape
    launch, at = (
        bind(_clear_unused, step.addresses.device, K=top_k, BLOCK=1024),
        offsets(step, "recv_counters", "expert_ids"),
    )
    launch((ranks, len(step.held)), step.addresses, step.held.start, *at, tokens)
