"""The consumers of `experts/hopper/gemm.py` for FP8. The arithmetic is that of `fp8.py`.

While one consumer scales a product and adds it to its sum, the other has the tensor cores.
"""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from moelab.kernels.experts.activation import activated
from moelab.kernels.experts.hopper import buffers, gemm, pipeline
from moelab.kernels.experts.hopper.gemm import Args
from moelab.kernels.quantized import fp8
from moelab.kernels.quantized.gemm import encode_result, scale_and_bias


@gluon.jit
def consume(pipe: pipeline.Pipe, args: Args, GROUP: gl.constexpr) -> None:
    STEPS: gl.constexpr = (args.CONFIG.D + 127) // 128
    tile, taken = pipeline.next_tile(pipe, 0)
    while tile[0] >= 0:
        own, turn = (tile[0], tile[1] + 64 * GROUP, tile[2], tile[3]), (taken - 1) * STEPS
        if own[1] < own[2]:
            _finish(_multiply(pipe, args, GROUP, turn, own), args, GROUP, own)
        else:
            pipeline.skip(pipe, turn, STEPS)
        tile, taken = pipeline.next_tile(pipe, taken)
    tma.store_wait(0)


@gluon.jit
def _multiply(
    pipe: pipeline.Pipe, args: Args, GROUP: gl.constexpr, turn: gl.tensor, tile: gl.tuple
) -> gl.tensor:
    CONFIG: gl.constexpr = args.CONFIG
    STEPS: gl.constexpr = (CONFIG.D + 127) // 128
    LAYOUT: gl.constexpr = buffers.product_layout(128, 8)
    expert, start, stop, pid_n = tile
    rows = start + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    mask = rows < stop
    if args.order is not None:
        rows = gl.load(args.order + rows, mask, 0) // args.K
    zeros = gl.zeros([64, 128], gl.float32, LAYOUT)
    left, right = zeros, zeros
    ahead = fp8.load_scales(args.matrices, (expert, pid_n), rows, mask, 0, CONFIG)
    for step in range(STEPS):
        scales = ahead
        ahead = fp8.load_scales(
            args.matrices, (expert, pid_n), rows, mask, gl.minimum(step + 1, STEPS - 1), CONFIG
        )
        slot = pipeline.wait_full(pipe.stages, turn + step)
        a = buffers.as_2d(args.buffers.a, slot).slice(64 * GROUP, 64)
        w = buffers.as_2d(args.buffers.b, slot)
        product = hopper.warpgroup_mma(a, w.slice(0, 128).permute((1, 0)), zeros, use_acc=False)
        left = fp8.multiply_add(product, scales[0] * scales[1], left)
        product = hopper.warpgroup_mma(a, w.slice(128, 128).permute((1, 0)), zeros, use_acc=False)
        pipeline.release(pipe.stages, turn + step)
        right = fp8.multiply_add(product, scales[0] * scales[2], right)
    return gl.join(left, right).permute(0, 2, 1).reshape(64, 256)


@gluon.jit
def _finish(acc: gl.tensor, args: Args, GROUP: gl.constexpr, tile: gl.tuple) -> None:
    CONFIG: gl.constexpr = args.CONFIG
    expert, start, stop, pid_n = tile
    columns = gl.arange(0, 256, gl.SliceLayout(0, acc.type.layout))[None, :]
    result = activated(scale_and_bias(acc, columns, args.matrices, expert, pid_n, CONFIG), CONFIG)
    if CONFIG.out_format != "":
        rows = start + gl.arange(0, 64, gl.SliceLayout(1, result.type.layout))
        columns = pid_n * 128 + gl.arange(0, 128, gl.SliceLayout(0, result.type.layout))[None, :]
        codes = encode_result(result, rows, rows < stop, columns, pid_n, args.matrices, CONFIG)
        result = codes.to(args.out.dtype, bitcast=True)
        tma.store_wait(0)  # an FP8 result always takes buffer 0, whose last store must have been read
    buffers.store(
        args.out, args.buffers, GROUP, result, buffers.ragged_indices(start, stop, pid_n * CONFIG.BLOCK_OUT)
    )


launch = functools.partial(gemm.launch, consumer=(consume, 224, 56))
