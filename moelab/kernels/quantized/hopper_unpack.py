"""The grouped GEMM of `unpack.py` on Hopper, warp-specialised as in `experts/hopper/pipeline.py`.

A tile is up to BLOCK_M tokens by 256 rows of weights, in two *sides* of 128: gate and up, if there is a gate.
Each consumer owns 64 rows of both sides. While one unpacks, the other has the tensor cores.
An expert's last tile is only as high as its tokens need.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.experts.activation import apply_activation
from moelab.kernels.experts.blocks import weight_rows
from moelab.kernels.experts.grouped import find_tile
from moelab.kernels.experts.hopper import buffers, pipeline
from moelab.kernels.launch import Launcher, cached, pdl_wait
from moelab.kernels.quantized import unpack
from moelab.kernels.quantized.gemm import scale_and_bias


class Args(NamedTuple):
    a: Any
    a_stride: Any
    order: Any
    tiles: Any
    w: Any
    matrices: Any
    out: Any
    n_blocks: Any
    group_m: Any
    a_buffers: Any
    w_buffers: Any
    K: Any
    CONFIG: Any


@gluon.jit(do_not_specialize=["n_blocks", "group_m"])
def hopper_unpack_gemm(
    a: gl.tensor,  # from `widen_rows`
    order: gl.tensor,  # [pairs]: the pair in each row, or None if `a` is in expert order
    tiles: gl.tensor,
    w: gl.tensor,  # a descriptor of words: [E,2,N,words] if there is a gate, or else [E,1,N,words]
    matrices: gl.tuple,
    out: gl.tensor,  # [pairs,N]
    a_stride: gl.tensor,
    n_blocks: gl.tensor,
    group_m: gl.tensor,
    K: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    BLOCK_M: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    a_buffers = gl.allocate_shared_memory(
        a.dtype.element_ty, [STAGES, BLOCK_M, 128], gl.NVMMASharedLayout(128, 16, 2)
    )
    w_buffers = buffers.allocate(w, STAGES)
    pdl_wait(PDL)
    pipeline.run(
        _find, _produce, _consume, STAGES, REGISTERS, gl.load(tiles) * n_blocks, tiles + 1,
        Args(a, a_stride, order, tiles, w, matrices, out, n_blocks, group_m, a_buffers, w_buffers, K, CONFIG),
    )  # fmt: skip


@gluon.jit
def _find(job: gl.tensor, args: Args) -> gl.tuple:
    return find_tile(args.tiles, job, args.n_blocks, args.group_m, args.a_buffers.shape[1])


@gluon.jit
def _produce(pipe: pipeline.Pipe, args: Args, tile: gl.tuple, turn: gl.tensor) -> gl.tensor:
    _at_height(_load, pipe, args, tile, turn, 0)
    return turn + (args.CONFIG.D + 127) // 128


@gluon.jit
def _consume(pipe: pipeline.Pipe, args: Args, GROUP: gl.constexpr) -> None:
    tile, taken = pipeline.next_tile(pipe, 0)
    while tile[0] >= 0:
        _at_height(_compute, pipe, args, tile, (taken - 1) * ((args.CONFIG.D + 127) // 128), GROUP)
        tile, taken = pipeline.next_tile(pipe, taken)


@gluon.jit
def _at_height(
    WORK: gl.constexpr, pipe: pipeline.Pipe, args: Args, tile: gl.tuple, turn: gl.tensor, GROUP: gl.constexpr
) -> None:
    """Call WORK with the least of up to three heights that holds the tile's tokens."""
    BLOCK_M: gl.constexpr = args.a_buffers.shape[1]
    tokens = tile[2] - tile[1]
    if BLOCK_M >= 64 and tokens <= BLOCK_M // 4:
        WORK(pipe, args, tile, turn, GROUP, BLOCK_M // 4)
    elif BLOCK_M >= 32 and tokens <= BLOCK_M // 2:
        WORK(pipe, args, tile, turn, GROUP, BLOCK_M // 2)
    else:
        WORK(pipe, args, tile, turn, GROUP, BLOCK_M)


@gluon.jit
def _load(
    pipe: pipeline.Pipe,
    args: Args,
    tile: gl.tuple,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = args.CONFIG
    LAYOUT: gl.constexpr = buffers.copy_layout(16)
    STEPS: gl.constexpr = (CONFIG.D + 127) // 128
    WORDS: gl.constexpr = 4 * CONFIG.bits  # of a row, in one step
    expert, start, stop, pid_n = tile
    rows = gl.minimum(start + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT)), stop - 1)  # the last repeats
    if args.order is not None:
        rows = gl.load(args.order + rows) // args.K
    source = (
        args.a
        + rows.to(gl.int64)[:, None] * args.a_stride
        + gl.arange(0, 128, gl.SliceLayout(0, LAYOUT))[None, :]
    )
    for step in range(STEPS):
        slot, full = pipeline.begin_stage(pipe, turn + step, 256 * 4 * WORDS)
        indices = [expert, 0, pid_n * CONFIG.BLOCK_OUT, step * WORDS]
        buffers.tma_load(args.w, indices, full, args.w_buffers.index(slot))
        buffers.gather(args.a_buffers.index(slot).slice(0, HEIGHT), source + step * 128)
        pipeline.end_stage(pipe, full, step, STEPS)


@gluon.constexpr_function
def _word_layout(bits: int) -> gl.DistributedLinearLayout:
    """Of 64 rows of a step's words. Threads have the rows that wgmma gives them, and 16 bytes at a time."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 16]] * (bits == 8)
    lanes = [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, 4 * bits])


@gluon.jit
def _columns(
    LAYOUT: gl.constexpr, SIDE: gl.constexpr, GROUP: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tensor:
    """[64,1]: the consumer's rows of one side, numbered as `weight_rows` takes them."""
    lane = 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    return 2 * lane + SIDE if CONFIG.gate == "interleaved" else 128 * SIDE + lane


@gluon.jit
def _compute(
    pipe: pipeline.Pipe,
    args: Args,
    tile: gl.tuple,
    turn: gl.tensor,
    GROUP: gl.constexpr,
    HEIGHT: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = args.CONFIG
    PRODUCT: gl.constexpr = buffers.product_layout(HEIGHT, 16)
    expert, start, stop, pid_n = tile
    scales = _find_scales(args, tile, 0, GROUP), _find_scales(args, tile, 1, GROUP)
    ahead = _load_scales(scales, 0, CONFIG)
    left, right = gl.zeros([64, HEIGHT], gl.float32, PRODUCT), gl.zeros([64, HEIGHT], gl.float32, PRODUCT)
    for step in range((CONFIG.D + 127) // 128):
        codes, ahead = ahead, _load_scales(scales, step + 1, CONFIG)
        slot = pipeline.wait_full(pipe.stages, turn + step)
        tokens = args.a_buffers.index(slot).slice(0, HEIGHT).permute((1, 0))
        left = hopper.warpgroup_mma(_unpack(args, slot, 64 * GROUP, codes[0], PRODUCT), tokens, left)
        right = hopper.warpgroup_mma(_unpack(args, slot, 128 + 64 * GROUP, codes[1], PRODUCT), tokens, right)
        pipeline.release(pipe.stages, turn + step)

    left = scale_and_bias(left, _columns(PRODUCT, 0, GROUP, CONFIG), args.matrices, expert, pid_n, CONFIG)
    right = scale_and_bias(right, _columns(PRODUCT, 1, GROUP, CONFIG), args.matrices, expert, pid_n, CONFIG)
    if CONFIG.gate != "":
        _store(apply_activation(left, right, CONFIG), start, stop, 128 * pid_n, args, GROUP)
    else:
        _store(apply_activation(left, left, CONFIG), start, stop, 256 * pid_n, args, GROUP)
        _store(apply_activation(right, right, CONFIG), start, stop, 256 * pid_n + 128, args, GROUP)


@gluon.jit
def _find_scales(args: Args, tile: gl.tuple, SIDE: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """Pointers [64,1] to rows of block scales, in the threads that will unpack those rows."""
    CONFIG: gl.constexpr = args.CONFIG
    words = gl.zeros([64, 4 * CONFIG.bits], gl.int32, _word_layout(CONFIG.bits))
    LAYOUT: gl.constexpr = gl.SliceLayout(2, unpack.to_pairs(words, args.a_buffers.dtype, CONFIG).type.layout)
    rows, mask, height = weight_rows(_columns(LAYOUT, SIDE, GROUP, CONFIG), tile[3], args.matrices.N, CONFIG)
    rows = tile[0].to(gl.int64) * height + gl.where(mask, rows, 0)
    return args.matrices.block_scales + rows * (CONFIG.D // CONFIG.block)


@gluon.jit
def _load_scales(rows: gl.tuple, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """Both sides' scales for a step. They skip the producer, since their rows need not be aligned."""
    COUNT: gl.constexpr = 128 // CONFIG.block
    blocks = step * COUNT + gl.arange(0, COUNT, gl.SliceLayout(0, rows[0].type.layout))[None, :]
    mask = blocks < CONFIG.D // CONFIG.block
    return gl.load(rows[0] + blocks, mask, 0), gl.load(rows[1] + blocks, mask, 0)


@gluon.jit
def _unpack(
    args: Args, slot: gl.tensor, ROW: gl.constexpr, codes: gl.tensor, PRODUCT: gl.constexpr
) -> gl.tensor:
    """64 rows of a stage's weights, as wgmma's left operand."""
    DTYPE: gl.constexpr = args.a_buffers.dtype
    words = buffers.as_2d(args.w_buffers, slot).slice(ROW, 64).load(_word_layout(args.CONFIG.bits))
    weights = unpack.to_weights(
        unpack.to_pairs(words, DTYPE, args.CONFIG), codes[:, :, None], DTYPE, args.CONFIG
    )
    return gl.convert_layout(weights, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)


@gluon.jit
def _store(
    result: gl.tensor, start: gl.tensor, stop: gl.tensor, first: gl.tensor, args: Args, GROUP: gl.constexpr
) -> None:
    """The consumer's half, [64,tokens], of the 128 columns from `first`."""
    HEIGHT: gl.constexpr = result.shape[1]
    PERMUTED: gl.constexpr = args.CONFIG.out_format == "permuted"
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 4 if PERMUTED else 8], [2, 16] if PERMUTED else [4, 8], [4, 1], [1, 0]
    )
    result = result.to(args.out.dtype.element_ty).permute(1, 0)
    lane = gl.arange(0, 64, gl.SliceLayout(0, LAYOUT))
    if PERMUTED:  # as `in_register_order`: of each 8 columns, consumer 0 writes the first 4
        result = result.reshape(HEIGHT, 2, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(HEIGHT, 64)
        columns = first + lane // 4 * 8 + 4 * GROUP + lane % 4
    else:
        columns = first + 64 * GROUP + lane
    rows, N = start + gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None], args.matrices.N
    target = args.out + rows.to(gl.int64) * N + columns[None, :]
    gl.store(target, gl.convert_layout(result, LAYOUT), (rows < stop) & (columns[None, :] < N))


def launch(
    projection: Any,
    a: Tensor,
    order: Tensor | None,
    tiles: Tensor,
    w: Tensor,
    matrices: Any,
    out: Tensor,
    saved: None,
) -> None:
    """As `experts.hopper.gemm.launch`. A tile that caps its registers gets two programs on each SM."""
    programs = projection.sms * (2 if projection.tile.maxnreg else 1)
    _bind(projection)(programs, a, order, tiles, w.view(torch.int32), matrices, out, a.stride(0))


@cached
def _bind(projection: Any) -> Launcher:
    config, tile, N = projection.config, projection.tile, projection.N
    # Wherever a matrix has its gate rows, TMA brings 128 of them and then their up rows.
    sides, words = 256 // config.BLOCK_OUT, projection.w.shape[2] // 4
    side, row = (words, 2 * words) if config.gate == "interleaved" else (N * words, words)
    shape, strides = [projection.E, sides, N, words], [sides * N * words, side, row, 1]
    w = buffers.swizzled(TensorDescriptor, shape, strides, [1, sides, config.BLOCK_OUT, 4 * config.bits])
    options = pipeline.options(104, 32) if tile.maxnreg else pipeline.options(216, 72)
    return projection.bind(hopper_unpack_gemm, {"w": w}, STAGES=tile.num_stages, **options)
