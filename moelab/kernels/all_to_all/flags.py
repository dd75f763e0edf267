"""The barrier: a rank stores its epoch in every peer's flags, then polls its own.

The stores release and the polls acquire, so whatever a rank wrote in earlier launches is visible to a peer
that has seen its flag. Their scope is the system for real ranks, and the GPU for virtual ones. One program
does this for all the ranks that the process holds, so that no program waits for another in its own launch.
"""

import time

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from moelab._compat import interpreting
from moelab.kernels.all_to_all.address import offsets, region
from moelab.kernels.device import next_power_of_2
from moelab.kernels.launch import bind, pdl_wait
from moelab.layout import Step

nanoseconds = time.monotonic_ns if interpreting() else globaltimer


@triton.jit(do_not_specialize=["first", "held", "R", "patience", "combine_at", "stamp"])
def _meet(
    addresses: tl.tensor,
    missing: tl.tensor,
    last_combine: tl.tensor,  # if given, meet only when the combine region has moved up
    first: tl.tensor,
    held: tl.tensor,
    R: tl.tensor,
    epoch_at: tl.tensor,
    flags_at: tl.tensor,
    combine_at: tl.tensor,
    stamps_at: tl.tensor,
    stamp: tl.tensor,  # if given, a peer with another counts as missing
    patience: tl.tensor,  # in units of 2^20 ns
    PAIRS: tl.constexpr,
    SCOPE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pair = tl.arange(0, PAIRS)
    mask = pair < held * R
    me, peer = first + tl.where(mask, pair // R, 0), pair % R
    own, theirs = tl.load(addresses + me), tl.load(addresses + peer)
    if last_combine is not None:  # only this meeting can come straight after another
        pdl_wait(PDL)
    needed = tl.load(missing, cache_modifier=".cg") == 0
    if last_combine is not None:
        needed &= tl.load(last_combine) < combine_at
    epochs = region(own, epoch_at, tl.int32)
    epoch = tl.load(epochs, cache_modifier=".cg") + 1
    tl.debug_barrier()  # every warp has read what is stored next
    if last_combine is not None:
        tl.store(last_combine, combine_at)
    else:
        pdl_wait(PDL)
    if needed:
        if stamp is not None:
            tl.store(region(theirs, stamps_at, tl.int32) + me, stamp, mask)
        tl.atomic_xchg(region(theirs, flags_at, tl.int32) + me, epoch, mask, "release", SCOPE)
        tl.store(epochs, epoch, mask & (peer == 0))  # after the release, which would wait for it
        flags, late = region(own, flags_at, tl.int32) + peer, mask
        began, waiting = nanoseconds(), 1
        while waiting != 0:
            # A difference, because the epoch wraps round.
            late &= tl.atomic_add(flags, 0, late, "acquire", SCOPE) - epoch < 0
            # Each warp reads the clock for itself, so they agree on the deadline through the reduction.
            in_time = ((nanoseconds() - began) >> 20) + tl.zeros([PAIRS], tl.int64) < patience
            waiting = tl.max((late & in_time).to(tl.int32))
        if stamp is not None:
            seen = tl.load(region(own, stamps_at, tl.int32) + peer, mask, 0, volatile=True)
            late |= (seen != stamp) & (seen != 0)
        bit = tl.full([PAIRS], 1, tl.int64) << peer.to(tl.int64)
        tl.atomic_or(missing + tl.zeros([PAIRS], tl.int32), bit, late, "relaxed")


def meet(step: Step, flags: str, only_if_combine_moved: bool = False) -> None:
    ranks, held = len(step.workspaces), len(step.held)
    pairs = max(next_power_of_2(ranks * held), 32)
    stamp = step.stamp if flags == "dispatch_flags" else None  # later, a peer's may be the next step's
    scope = "gpu" if held == ranks else "sys"
    launch = bind(_meet, step.addresses.device, PAIRS=pairs, SCOPE=scope, num_warps=min(pairs // 32, 16))
    launch(
        1, step.addresses, step.missing, step.last_combine if only_if_combine_moved else None,
        step.held.start, held, ranks, *offsets(step, "epoch", flags, "combine"), step.stamps.offset, stamp,
        int(step.timeout * 1e9 / 2**20) + 1,
    )  # fmt: skip


def wait_if_combine_moved(step: Step) -> None:
    """Decided on the device, because the host cannot know which CUDA graph was replayed last."""
    meet(step, "dispatch_flags", only_if_combine_moved=True)
