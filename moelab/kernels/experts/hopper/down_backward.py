"""The backward through the down projection and the activation, whose formulas are in `../down_backward.py`.

After a tile's last step, the producer sends its pre-activations through the same stages, 64 columns at a
time. So b never leaves the consumers' registers.
"""

from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moelab.kernels.experts.activation import activate, derivatives
from moelab.kernels.experts.blocks import split_columns
from moelab.kernels.experts.hopper import buffers, gemm, pipeline
from moelab.kernels.launch import Launcher, cached, pdl_wait


class More(NamedTuple):
    saved: Any
    d_gate: Any
    d_up: Any
    topk_weights: Any
    dots: Any
    sorted_weights: Any


@gluon.jit(do_not_specialize=["n_blocks", "group_m"])
def hopper_down_backward(
    grad: gl.tensor,  # [T,H]
    order: gl.tensor,
    tiles: gl.tensor,
    w: gl.tensor,
    matrices: gl.tuple,
    saved_gate: gl.tensor,  # [pairs,I]. This and the next four are ragged descriptors.
    saved_up: gl.tensor,  # None if there is no gate
    d_gate: gl.tensor,  # None if it is not wanted; [pairs,2I] for both if gate and up are interleaved
    d_up: gl.tensor,
    weighted_h: gl.tensor,
    topk_weights: gl.tensor,
    dots: gl.tensor,
    sorted_weights: gl.tensor,
    grad_stride: gl.tensor,
    n_blocks: gl.tensor,
    group_m: gl.tensor,
    K: gl.constexpr,
    HALF: gl.constexpr,
    REGISTERS: gl.constexpr,
    CONFIG: gl.constexpr,  # with the forward's activation
    PDL: gl.constexpr,
) -> None:
    shared = buffers.allocate_all(128, 64, w, weighted_h)
    saved = (saved_gate,) if saved_up is None else (saved_gate, saved_up)
    pdl_wait(PDL)
    pipeline.run(
        gemm.find, _load, _consume, 4, REGISTERS, gl.load(tiles) * n_blocks, tiles + 1,
        gemm.Args(
            grad, grad_stride, order, tiles, w, matrices, weighted_h, n_blocks, group_m, shared, K, HALF,
            CONFIG, More(saved, d_gate, d_up, topk_weights, dots, sorted_weights),
        ),
    )  # fmt: skip


@gluon.jit
def _load(pipe: pipeline.Pipe, args: gemm.Args, tile: gl.tuple, turn: gl.tensor) -> gl.tensor:
    SIDES: gl.constexpr = len(args.more.saved)
    steps = gl.cdiv(args.matrices.D, 64)
    gemm.load(pipe, args, tile, turn, 4 * SIDES)
    for i in range(4):
        for side in gl.static_range(SIDES):
            step = steps + SIDES * i + side
            slot, full = pipeline.begin_stage(pipe, turn + step, 128 * 128)
            indices = buffers.ragged_indices(tile[1], tile[2], tile[3] * 256 + 64 * i)
            buffers.tma_load(args.more.saved[side], indices, full, args.buffers.a.index(slot))
            pipeline.end_stage(pipe, full, step, steps + 4 * SIDES)
    return turn + steps + 4 * SIDES


@gluon.jit
def _consume(pipe: pipeline.Pipe, args: gemm.Args, GROUP: gl.constexpr) -> None:
    FORM: gl.constexpr = "nn" if args.CONFIG.w_load == "tma_transposed" else "nt"
    tile, taken = pipeline.next_tile(pipe, 0)
    turn, steps = 0, gl.cdiv(args.matrices.D, 64)
    while tile[0] >= 0:
        if gemm.has_work(args, tile, GROUP):
            b = buffers.begin_product(pipe, args.buffers, GROUP, turn, FORM)
            rows = tile[1] + 64 * GROUP + gl.arange(0, 64, gl.SliceLayout(1, b.type.layout))
            s = gl.load(args.more.topk_weights + gl.load(args.order + rows, rows < tile[2], 0))
            b = buffers.end_product(pipe, args.buffers, GROUP, turn, FORM, b, steps)
            _finish(pipe, args, GROUP, turn + steps, tile, split_columns(b, 4), s)
        else:
            pipeline.skip(pipe, turn, steps + 4 * len(args.more.saved))
        tile, taken = pipeline.next_tile(pipe, taken)
        turn += steps + 4 * len(args.more.saved)
    tma.store_wait(0)


@gluon.jit
def _finish(
    pipe: pipeline.Pipe,
    args: gemm.Args,
    GROUP: gl.constexpr,
    turn: gl.tensor,
    tile: gl.tuple,
    b: gl.tuple,
    weights: gl.tensor,
) -> None:
    LAYOUT: gl.constexpr = b[0].type.layout
    ACTIVATION: gl.constexpr = args.CONFIG.activation
    SIDES: gl.constexpr = len(args.more.saved)
    STORES: gl.constexpr = 1 if args.more.d_gate is None else 1 + SIDES  # buffers filled for each 64 columns
    start, stop, pid_n = tile[1] + 64 * GROUP, tile[2], tile[3]
    s = gl.convert_layout(weights.to(gl.float32), gl.SliceLayout(1, LAYOUT))
    dots = gl.zeros_like(s)
    for i in gl.static_range(4):
        sides: gl.tuple = ()
        column = pid_n * 256 + 64 * i
        for side in gl.static_range(SIDES):
            slot = pipeline.wait_full(pipe.stages, turn + SIDES * i + side)
            sides += (buffers.as_2d(args.buffers.a, slot).slice(64 * GROUP, 64).load(LAYOUT).to(gl.float32),)
            pipeline.release(pipe.stages, turn + SIDES * i + side)
        h, indices = activate(sides[0], sides[-1], ACTIVATION), buffers.ragged_indices(start, stop, column)
        dots += gl.sum(h * b[i], 1)
        weighted_h = (s[:, None] * h).to(args.out.dtype)
        if args.more.d_gate is not None:
            by_gate, by_up = derivatives(sides[0], sides[-1], ACTIVATION)
            d_gate = (s[:, None] * b[i] * by_gate).to(args.out.dtype)
            d_up = (s[:, None] * b[i] * by_up).to(args.out.dtype)
            if args.more.d_up is not None:
                buffers.store(args.more.d_up, args.buffers, GROUP, d_up, indices, STORES * i)
                buffers.store(args.more.d_gate, args.buffers, GROUP, d_gate, indices, STORES * i + 1)
            else:
                both = gl.join(d_gate, d_up).reshape(64, 128) if SIDES == 2 else d_gate
                buffers.store(
                    args.more.d_gate,
                    args.buffers,
                    GROUP,
                    both,
                    buffers.ragged_indices(start, stop, SIDES * column),
                    STORES * i,
                )
        buffers.store(args.out, args.buffers, GROUP, weighted_h, indices, STORES * i + STORES - 1)
    rows = start + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    gl.store(args.more.dots + rows.to(gl.int64) * args.n_blocks + pid_n, dots, rows < stop)
    gl.store(args.more.sorted_weights + rows, s, rows < stop)  # the row tile's other programs write the same


def launch(projection: Any, activation: str, interleaved: bool, *arguments: Any) -> None:
    """The `arguments` are those of the plain kernel."""
    grad, order, tiles, w, matrices, saved, topk_weights, d_pre, weighted_h, dots, sorted_weights = arguments
    grad, N = buffers.aligned(grad), projection.N
    sides = *buffers.split_sides(saved, N), *buffers.split_sides(d_pre, 2 * N if interleaved else N)
    launcher = _bind(projection, activation, *(side is not None for side in sides))
    results = weighted_h, topk_weights, dots, sorted_weights
    launcher(projection.sms, grad, order, tiles, w, matrices, *sides, *results, grad.stride(0))


@cached
def _bind(projection: Any, activation: str, *given: bool) -> Launcher:
    heights = {"saved_gate": 128, "saved_up": 128, "d_gate": 64, "d_up": 64, "weighted_h": 64}
    descriptors = {name: buffers.ragged(heights[name], 64) for name in compress(heights, (*given, True))}
    config = replace(projection.config, activation=activation)
    return projection.bind(hopper_down_backward, descriptors, CONFIG=config, **pipeline.options(216, 72))
