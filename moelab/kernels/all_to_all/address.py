"""Finding a rank's regions, its tokens, and the slots that a token took.

A small step is one long chain of loads that wait for each other. So each kernel loads what it can before
`pdl_wait`: the addresses, which never change, and whatever was written two or more launches ago.
The latter bypass the L1 cache, which may still hold older bytes.
"""

import triton
import triton.language as tl

from moelab.kernels.device import cdiv, next_power_of_2
from moelab.layout import Step


@triton.jit
def region(workspace: tl.tensor, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return (workspace + offset).to(tl.pointer_type(dtype))


@triton.jit
def payload(workspace: tl.tensor, offset: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A region that starts on a cache line. Told so, the compiler moves 16 bytes at a time."""
    return tl.multiple_of((workspace + offset).to(tl.pointer_type(dtype)), 16)


@triton.jit
def tokens_of(starts: tl.tensor, most: tl.tensor, held: tl.tensor) -> tl.tuple:
    """A held rank's first token, and its number of tokens."""
    start, count = held.to(tl.int64) * most, most
    if starts is not None:
        start = tl.load(starts + held)
        count = (tl.load(starts + held + 1) - start).to(tl.int32)
    return start, count


@triton.jit
def destinations(
    addresses: tl.tensor,
    own: tl.tensor,
    token: tl.tensor,
    targets_at: tl.tensor,
    slots_at: tl.tensor,
    K: tl.constexpr,
    BLOCK_TOPK: tl.constexpr,
    CACHE: tl.constexpr,
) -> tl.tuple:
    """For each of a token's choices: its target's workspace, its slot there, and whether it has one."""
    k = tl.arange(0, BLOCK_TOPK)
    target = tl.load(region(own, targets_at, tl.int32) + token * K + k, k < K, -1, cache_modifier=CACHE)
    slot = tl.load(region(own, slots_at, tl.int32) + token * K + k, k < K, -1, cache_modifier=CACHE)
    return tl.load(addresses + tl.maximum(target, 0)), slot, target >= 0


def block_for(width: int, itemsize: int, most_warps: int) -> tuple[int, int]:
    """The block width and the warps for copying a row at 16 bytes per thread."""
    warps = min(next_power_of_2(cdiv(width * itemsize, 512)), most_warps)
    return min(next_power_of_2(width), 512 * warps // itemsize), warps


def offsets(step: Step, *names: str) -> list[int]:
    return [step.regions[name].offset for name in names]
