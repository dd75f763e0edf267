"""The barrier: a rank stores its epoch in every peer's flags, then polls its own.

The stores release and the polls acquire, so whatever a rank wrote in earlier launches is visible to a peer
that has seen its flag. Their scope is the system for real ranks, and the GPU for virtual ones. One program
does this for all the ranks that the process holds, so that no program waits for another in its own launch.
"""

import time

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from moelab.checks import interpreting
from moelab.kernels.all_to_all.address import offsets, region
from moelab.kernels.launch import await_inputs, launch_options
from moelab.step import Step
from moelab.tiles import power_of_2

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
    CHAINED: tl.constexpr,
) -> None:
    pair = tl.arange(0, PAIRS)
    live = pair < held * R
    me, peer = first + tl.where(live, pair // R, 0), pair % R
    own, theirs = tl.load(addresses + me), tl.load(addresses + peer)
    if last_combine is not None:  # only this meeting can come straight after another
        await_inputs(CHAINED)
    needed = tl.load(missing, cache_modifier=".cg") == 0
    if last_combine is not None:
        needed &= tl.load(last_combine) < combine_at
    epochs = region(own, epoch_at, tl.int32)
    epoch = tl.load(epochs, cache_modifier=".cg") + 1
    tl.debug_barrier()  # every warp has read what is stored next
    if last_combine is not None:
        tl.store(last_combine, combine_at)
    else:
        await_inputs(CHAINED)
    if needed:
        if stamp is not None:
            tl.store(region(theirs, stamps_at, tl.int32) + me, stamp, live)
        tl.atomic_xchg(region(theirs, flags_at, tl.int32) + me, epoch, live, "release", SCOPE)
        tl.store(epochs, epoch, live & (peer == 0))  # after the release, which would wait for it
        flags, late = region(own, flags_at, tl.int32) + peer, live
        began, waiting = nanoseconds(), 1
        while waiting != 0:
            # A difference, because the epoch wraps round.
            late &= tl.atomic_add(flags, 0, late, "acquire", SCOPE) - epoch < 0
            # Each warp reads the clock for itself, so they agree on the deadline through the reduction.
            in_time = ((nanoseconds() - began) >> 20) + tl.zeros([PAIRS], tl.int64) < patience
            waiting = tl.max((late & in_time).to(tl.int32))
        if stamp is not None:
            seen = tl.load(region(own, stamps_at, tl.int32) + peer, live, 0, volatile=True)
            late |= (seen != stamp) & (seen != 0)
        bit = tl.full([PAIRS], 1, tl.int64) << peer.to(tl.int64)
        tl.atomic_or(missing + tl.zeros([PAIRS], tl.int32), bit, late, "relaxed")


def meet(step: Step, flags: str, only_to_make_room: bool = False) -> None:
    ranks, held = len(step.workspaces), len(step.held)
    pairs = max(power_of_2(ranks * held), 32)
    stamp = step.stamp if flags == "dispatch_flags" else None  # later, a peer's may be the next step's
    _meet[1,](
        step.addresses, step.missing, step.last_combine if only_to_make_room else None, step.held.start, held,
        ranks, *offsets(step, "epoch", flags, "combine"), step.stamps.offset, stamp,
        int(step.timeout * 1e9 / 2**20) + 1, pairs, "gpu" if held == ranks else "sys",
        num_warps=min(pairs // 32, 16), **launch_options(step.addresses.device),
    )  # fmt: skip


def make_room(step: Step) -> None:
    """Decided on the device, because the host cannot know which CUDA graph was replayed last."""
    meet(step, "dispatch_flags", only_to_make_room=True)
