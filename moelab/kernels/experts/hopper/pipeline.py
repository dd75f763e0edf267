"""One persistent program on each SM, whose warps take different roles.

    scheduler --tiles--> producer --stages--> two consumers

The scheduler claims tiles from a counter, so an SM that drew short ones takes more of them. Which SM computes
a tile does not change its bits. The producer loads the operands into shared memory, a few steps ahead, and is
on the next tile while the consumers finish this one. Each consumer is a warpgroup, and takes half a tile.

Both queues are rings of slots. Each role counts its `turn`s, and turn t uses slot t % slots.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier
from triton.language import debug_barrier

# The next tile is claimed this many steps before the producer needs it. Neighbouring tiles then start
# together and share their operands through L2, which they do not if they are claimed a whole tile ahead.
LEAD = gl.constexpr(5)


@dataclass(frozen=True)
class Registers:
    """For each thread. The scheduler is in the producer's warpgroup, and has as many."""

    consumer: int
    producer: int


def options(consumer: int, producer: int) -> dict[str, Any]:
    """A kernel's `REGISTERS`, and how to compile it. `num_warps` counts the first consumer's alone."""
    return {
        "REGISTERS": Registers(consumer, producer),
        "num_warps": 4,
        "maxnreg": (2 * consumer + producer) // 3,
    }


class Ring(NamedTuple):
    """Two mbarriers for each slot: it has been written, and it has been read."""

    full: Any
    empty: Any


class Pipe(NamedTuple):
    stages: Ring
    tiles: Ring
    tile_info: Any  # (expert, start, stop, block) for each slot of `tiles`. Expert -1 ends the work.
    wanted: Any  # an mbarrier: the producer will soon need another tile


@gluon.jit
def run(
    FIND: gl.constexpr,  # (job, args) -> its tile
    LOAD: gl.constexpr,  # (pipe, args, tile, turn) -> the next turn
    CONSUME: gl.constexpr,  # (pipe, args, 0 or 1), which loops over `next_tile`
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    jobs: gl.tensor,
    counter: gl.tensor,  # zero before the kernel, and again after it
    args: gl.tuple,
) -> None:
    """Build `args` in the call, since an assignment turns constants into tensors.

    Keep its constants at the top level. Triton 3.6 gives other warps None for those in a nested tuple.
    """
    tile_info = gl.allocate_shared_memory(gl.int32, [8, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    # A stage is full when TMA's bytes have come, and the copies of all the producer's 64 threads.
    stages, tiles = (
        Ring(_barriers(STAGES, 1 + 64), _barriers(STAGES, 2)),
        Ring(_barriers(2, 1), _barriers(2, 3)),
    )
    pipe = Pipe(stages, tiles, tile_info, _barriers(1, 1).index(0))
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consume, (pipe, args, CONSUME, 0)),
            (_consume, (pipe, args, CONSUME, 1)),
            (_produce, (pipe, args, LOAD)),
            (_schedule, (pipe, args, FIND, jobs, counter)),
        ],
        [4, 2, 1],
        [REGISTERS.consumer, REGISTERS.producer, REGISTERS.producer],
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), ARRIVALS)
    return barriers


@gluon.jit
def _consume(pipe: Pipe, args: gl.tuple, CONSUME: gl.constexpr, GROUP: gl.constexpr) -> None:
    CONSUME(pipe, args, GROUP)


@gluon.jit
def _produce(pipe: Pipe, args: gl.tuple, LOAD: gl.constexpr) -> None:
    tile, taken = next_tile(pipe, 0)
    turn = 0
    while tile[0] >= 0:
        turn = LOAD(pipe, args, tile, turn)
        tile, taken = next_tile(pipe, taken)


@gluon.jit
def _schedule(pipe: Pipe, args: gl.tuple, FIND: gl.constexpr, jobs: gl.tensor, counter: gl.tensor) -> None:
    job, turn = gl.program_id(0), 0
    while job < jobs:
        _post(pipe, turn, FIND(job, args))
        mbarrier.wait(pipe.wanted, turn & 1)
        ticket = gl.atomic_add(counter, 1, sem="relaxed")
        gl.store(counter, 0, ticket == jobs - 1)  # each job takes one ticket, so the last one resets it
        job, turn = gl.num_programs(0) + ticket, turn + 1
    _post(pipe, turn, (-1, 0, 0, 0))


@gluon.jit
def _post(pipe: Pipe, turn: gl.tensor, tile: gl.tuple) -> None:
    slot = _wait_empty(pipe.tiles, turn)
    for i in gl.static_range(4):
        pipe.tile_info.index(4 * slot + i).store(
            gl.full([1], tile[i], gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        )
    debug_barrier()
    mbarrier.arrive(pipe.tiles.full.index(slot))


@gluon.jit
def next_tile(pipe: Pipe, taken: gl.tensor) -> gl.tuple:
    """Wait for this role's next tile. Returns it, and `taken + 1`."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    turn = gl.to_tensor(taken)
    tile: gl.tuple = ()
    slot = wait_full(pipe.tiles, turn)
    for i in gl.static_range(4):
        tile += (gl.sum(pipe.tile_info.index(4 * slot + i).load(LAYOUT)),)
    release(pipe.tiles, turn)
    return tile, turn + 1


@gluon.jit
def _wait_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    slot = turn % ring.full.shape[0]
    mbarrier.wait(ring.empty.index(slot), (turn // ring.full.shape[0] & 1) ^ 1)
    return slot


@gluon.jit
def begin_stage(pipe: Pipe, turn: gl.tensor, BYTES: gl.constexpr) -> gl.tuple:
    """The producer's next slot, once it is free, and the mbarrier for the BYTES that TMA will bring to it."""
    slot = _wait_empty(pipe.stages, turn)
    mbarrier.expect(pipe.stages.full.index(slot), BYTES)
    return slot, pipe.stages.full.index(slot)


@gluon.jit
def end_stage(pipe: Pipe, full: gl.shared_memory_descriptor, step: gl.tensor, steps: gl.tensor) -> None:
    """As in the loops that Triton pipelines, no proxy fence stands between a gather and wgmma."""
    async_copy.mbarrier_arrive(full, increment_count=False)
    if step == gl.maximum(steps - LEAD, 0):
        mbarrier.arrive(pipe.wanted)


@gluon.jit
def wait_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """The turn's slot, once it may be read."""
    slot = turn % ring.full.shape[0]
    mbarrier.wait(ring.full.index(slot), turn // ring.full.shape[0] & 1)
    return slot


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    debug_barrier()  # one thread arrives for all of the role's
    mbarrier.arrive(ring.empty.index(turn % ring.full.shape[0]))


@gluon.jit
def skip(pipe: Pipe, turn: gl.tensor, steps: gl.tensor) -> None:
    """Let a tile's stages go by unread."""
    for step in range(steps):
        wait_full(pipe.stages, turn + step)
        release(pipe.stages, turn + step)
