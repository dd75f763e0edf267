"""Combine: each token pulls its partial results from its targets, and adds them in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.all_to_all.address import block_for, destinations, offsets, payload, region, tokens_of
from moelab.kernels.device import next_power_of_2, properties
from moelab.kernels.launch import bind, pdl_wait
from moelab.layout import Step

WARPS = 8  # for a token; on an H100, 16 are a fifth slower


@triton.jit(do_not_specialize=["me"])
def _stage(
    partial: tl.tensor,  # [R*T,H]
    addresses: tl.tensor,
    me: tl.tensor,
    received_at: tl.tensor,
    combine_at: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns one slot."""
    slot, source, own = tl.program_id(0), tl.program_id(1), tl.load(addresses + me)
    pdl_wait(PDL)
    if slot < tl.load(region(own, received_at, tl.int32) + source):
        row = source.to(tl.int64) * tl.num_programs(0) + slot
        outbox = payload(own, combine_at, partial.dtype.element_ty) + row * H
        if FP8:
            outbox = outbox.to(tl.pointer_type(tl.float8e4nv))
        for base in range(0, H, BLOCK):
            column = base + tl.arange(0, BLOCK)
            values = tl.load(partial + row * H + column, column < H, eviction_policy="evict_first")
            if FP8:
                values = values.to(tl.float32).to(tl.float8e4nv)  # the conversion saturates
                tl.debug_barrier()  # in place, these bytes land on values that other warps read
            tl.store(outbox + column, values, column < H)


def stage(step: Step, me: int, partial: Tensor, fp8: bool) -> None:
    ranks, tokens, hidden = step.regions["combine"].shape
    launch = bind(
        _stage, partial.device, H=hidden, BLOCK=min(next_power_of_2(hidden), 8192), FP8=fp8, num_warps=8
    )
    launch((tokens, ranks), partial, step.addresses, me, *offsets(step, "recv_counters", "combine"))


@triton.jit(do_not_specialize=["first", "most", "T"])
def _pull(
    out: tl.tensor,  # [tokens,H]
    addresses: tl.tensor,
    missing: tl.tensor,
    starts: tl.tensor,
    first: tl.tensor,
    most: tl.tensor,
    targets_at: tl.tensor,
    slots_at: tl.tensor,
    combine_at: tl.tensor,
    T: tl.tensor,
    K: tl.constexpr,
    LEVELS: tl.constexpr,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program owns one token. After a wait that ran out, the result is NaN."""
    me, local = first + tl.program_id(1), tl.program_id(0)
    start, count = tokens_of(starts, most, tl.program_id(1))
    if local < count:
        own = tl.load(addresses + me)
        theirs, slot, mask = destinations(addresses, own, local, targets_at, slots_at, K, 1 << LEVELS, ".cg")
        pdl_wait(PDL)
        failed = tl.load(missing) != 0
        rows = payload(theirs, combine_at, out.dtype.element_ty) + (me.to(tl.int64) * T + slot) * H
        if FP8:
            rows = rows.to(tl.pointer_type(tl.float8e4nv))
        for base in range(0, H, BLOCK):
            column = base + tl.arange(0, BLOCK)[None, :]
            terms = tl.load(
                rows[:, None] + column, mask[:, None] & (column < H), 0.0, cache_modifier=".cg"
            ).to(tl.float32)
            for _ in tl.static_range(LEVELS):
                terms = tl.sum(tl.reshape(terms, [terms.shape[0] // 2, 2, BLOCK]), 1)
            tl.store(out + (start + local) * H + column, tl.where(failed, float("nan"), terms), column < H)


def pull(step: Step, out: Tensor, fp8: bool) -> None:
    most, (_, tokens, top_k), hidden = max(step.counts), step.regions["expert_ids"].shape, out.shape[1]
    levels = (top_k - 1).bit_length()
    # With an SM to itself a program reads its rows at once, if its 64 registers can hold them.
    wide = len(out) <= properties(out.device).sms and levels <= 3 and not fp8
    block, warps = block_for(hidden, 1 if fp8 else out.itemsize, 32 if wide else WARPS)
    launch = bind(_pull, out.device, K=top_k, LEVELS=levels, H=hidden, BLOCK=block, FP8=fp8, num_warps=warps)
    launch(
        (most, len(step.held)), out, step.addresses, step.missing, step.starts, step.held.start, most,
        *offsets(step, "topk_target_ranks", "topk_send_indices", "combine"), tokens,
    )  # fmt: skip
