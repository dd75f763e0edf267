"""The grouped GEMM of `../grouped.py` in tiles of 128 x 256: both projections, and the input's gradient.

Each consumer owns 64 of a tile's rows. With HALF or in FP8, the second rests if a tile has no more than that.
"""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from moelab.kernels.experts.activation import apply_activation, split_gate
from moelab.kernels.experts.blocks import split_columns, weight_rows
from moelab.kernels.experts.grouped import find_tile
from moelab.kernels.experts.hopper import buffers, pipeline
from moelab.kernels.launch import Launcher, cached, pdl_wait


class Args(NamedTuple):
    """The kernel's arguments, as the roles take them."""

    a: Any
    a_stride: Any
    order: Any
    tiles: Any
    w: Any
    matrices: Any
    out: Any
    n_blocks: Any
    group_m: Any
    buffers: Any
    K: Any
    HALF: Any
    CONFIG: Any
    more: Any  # what only the epilogue reads


@gluon.jit(do_not_specialize=["n_blocks", "group_m"])
def hopper_gemm(
    a: gl.tensor,  # x [T,D] as a pointer, or a ragged descriptor of [pairs,D] in expert order
    order: gl.tensor,  # [pairs]: the pair in each row, or None if `a` is in expert order
    tiles: gl.tensor,
    w: gl.tensor,  # a descriptor
    matrices: gl.tuple,
    out: gl.tensor,  # [pairs,N]: a ragged descriptor
    saved_gate: gl.tensor,  # the same for the pre-activations, or None
    saved_up: gl.tensor,
    a_stride: gl.tensor,
    n_blocks: gl.tensor,
    group_m: gl.tensor,
    K: gl.constexpr,
    HALF: gl.constexpr,
    CONSUME: gl.constexpr,  # `consume`, or its twin for FP8
    REGISTERS: gl.constexpr,
    CONFIG: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    W_LOADS: gl.constexpr = 2 if CONFIG.w_load == "tma_transposed" and CONFIG.gate == "first" else 1
    shared, saved = buffers.allocate_all(128, CONFIG.BLOCK_K, w, out, W_LOADS), (saved_gate, saved_up)
    pdl_wait(PDL)
    pipeline.run(
        find, load, CONSUME, 4, REGISTERS, gl.load(tiles) * n_blocks, tiles + 1,
        Args(a, a_stride, order, tiles, w, matrices, out, n_blocks, group_m, shared, K, HALF, CONFIG, saved),
    )  # fmt: skip


@gluon.jit
def find(job: gl.tensor, args: Args) -> gl.tuple:
    return find_tile(args.tiles, job, args.n_blocks, args.group_m, 128)


@gluon.jit
def load(
    pipe: pipeline.Pipe, args: Args, tile: gl.tuple, turn: gl.tensor, MORE: gl.constexpr = 0
) -> gl.tensor:
    """A tile's operands. MORE is the number of stages that the caller will add."""
    CONFIG: gl.constexpr = args.CONFIG
    LAYOUT: gl.constexpr = buffers.copy_layout(args.w.dtype.primitive_bitwidth)
    BYTES: gl.constexpr = 128 * (256 if args.order is not None else 256 + 128)
    start, stop, steps = tile[1], tile[2], gl.cdiv(args.matrices.D, CONFIG.BLOCK_K)
    if args.order is not None:
        rows = start + gl.arange(0, 128, gl.SliceLayout(1, LAYOUT))[:, None]
        d = gl.arange(0, CONFIG.BLOCK_K, gl.SliceLayout(0, LAYOUT))[None, :]
        tokens = gl.load(args.order + rows, rows < stop, 0) // args.K
        source = args.a + tokens.to(gl.int64) * args.a_stride + d
    # The steps are unrolled, so that a gather's addresses are its pointers plus a constant. A producer that
    # works them out at every step is slower than the consumers.
    UNROLL: gl.constexpr = 1 if args.order is None else 4
    for first in range(0, steps, UNROLL):
        for i in gl.static_range(UNROLL):
            if first + i < steps:
                slot, full = pipeline.begin_stage(pipe, turn + first + i, BYTES)
                k = (first + i) * CONFIG.BLOCK_K
                _load_weights(args, tile, k, args.buffers.b.index(slot), full)
                if args.order is None:
                    corner = buffers.ragged_indices(start, stop, k)
                    buffers.tma_load(args.a, corner, full, args.buffers.a.index(slot))
                else:
                    # Rows past the expert's last are filled with zeros, which draw less power.
                    mask = (rows < stop) & ((k + d < args.matrices.D) | CONFIG.EVEN_K)
                    target = buffers.as_2d(args.buffers.a, slot)
                    buffers.gather(target, source + i * CONFIG.BLOCK_K, mask)
                pipeline.end_stage(pipe, full, first + i, steps + MORE)
        if args.order is not None:
            source += UNROLL * CONFIG.BLOCK_K
    return turn + steps


@gluon.jit
def _load_weights(
    args: Args,
    tile: gl.tuple,
    k: gl.tensor,
    buffer: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
) -> None:
    """A step of the matrix's 256 rows, in the order of `weight_rows`."""
    GATE_FIRST: gl.constexpr = args.CONFIG.gate == "first"
    expert, first = tile[0], tile[3] * (128 if GATE_FIRST else 256)
    if args.CONFIG.w_load == "tma":  # with the gate first, w is described as [2E,N,D]: one load brings both
        buffers.tma_load(args.w, [2 * expert if GATE_FIRST else expert, first, k], full, buffer)
    elif GATE_FIRST:
        for side in gl.static_range(2):
            indices = [expert, k, first + side * args.matrices.N]
            buffers.tma_load(args.w, indices, full, buffer.slice(128 * side, 128, 2))
    else:
        buffers.tma_load(args.w, [expert, k, first], full, buffer)


@gluon.jit
def has_work(args: Args, tile: gl.tuple, GROUP: gl.constexpr) -> gl.tensor:
    return tile[1] + 64 * GROUP * args.HALF < tile[2]


@gluon.jit
def consume(pipe: pipeline.Pipe, args: Args, GROUP: gl.constexpr) -> None:
    FORM: gl.constexpr = "nn" if args.CONFIG.w_load == "tma_transposed" else "nt"
    tile, taken = pipeline.next_tile(pipe, 0)
    turn, steps = 0, gl.cdiv(args.matrices.D, 64)
    pending = buffers.no_pending_store(args.out, split_gate(buffers.zeros(), args.CONFIG)[0])
    while tile[0] >= 0:
        if has_work(args, tile, GROUP):
            acc = buffers.begin_product(pipe, args.buffers, GROUP, turn, FORM)
            buffers.store(args.out, args.buffers, GROUP, pending[0], pending[1])
            acc = buffers.end_product(pipe, args.buffers, GROUP, turn, FORM, acc, steps)
            pending = _finish(acc, args, tile, GROUP)
        else:
            pipeline.skip(pipe, turn, steps)
        tile, taken = pipeline.next_tile(pipe, taken)
        turn += steps
    buffers.store(args.out, args.buffers, GROUP, pending[0], pending[1])
    tma.store_wait(0)


@gluon.jit
def _finish(acc: gl.tensor, args: Args, tile: gl.tuple, GROUP: gl.constexpr) -> gl.tuple:
    """Add the bias, activate and store. Returns the last 128 columns, which stay pending."""
    CONFIG: gl.constexpr = args.CONFIG
    PARTS: gl.constexpr = CONFIG.BLOCK_OUT // 128
    expert, start, stop, pid_n = tile
    if args.matrices.bias is not None:
        columns = gl.arange(0, 256, gl.SliceLayout(0, acc.type.layout))[None, :]
        rows, mask, height = weight_rows(columns, pid_n, args.matrices.N, CONFIG)
        acc += gl.load(args.matrices.bias + expert.to(gl.int64) * height + rows, mask, 0.0).to(gl.float32)
    gate, up = split_gate(acc, CONFIG)
    saved_gate, saved_up = args.more
    gates, ups = split_columns(gate, PARTS), split_columns(up, PARTS)
    for i in gl.static_range(PARTS):
        indices = buffers.ragged_indices(start + 64 * GROUP, stop, pid_n * CONFIG.BLOCK_OUT + 128 * i)
        if saved_gate is not None:
            buffers.store(saved_gate, args.buffers, GROUP, gates[i], indices)
        result = apply_activation(gates[i], ups[i], CONFIG).to(args.out.dtype)
        if saved_up is not None:
            buffers.store(saved_up, args.buffers, GROUP, ups[i], indices)
        if i < PARTS - 1:
            buffers.store(args.out, args.buffers, GROUP, result, indices)
    return result, indices


def launch(
    projection: Any,
    a: Tensor,
    order: Tensor | None,
    tiles: Tensor,
    w: Tensor,
    matrices: Any,
    out: Tensor,
    saved: Tensor | None,
    consumer: tuple[Any, int, int] = (consume, 208, 88),  # with its registers, and the producer's
) -> None:
    a, (gate, up) = buffers.aligned(a), buffers.split_sides(saved, projection.N)
    launcher = _bind(projection, order is None, (gate is not None) + (up is not None), *consumer)
    launcher(projection.sms, a, order, tiles, w, matrices, out, gate, up, a.stride(0))


@cached
def _bind(projection: Any, sorted_input: bool, saved_sides: int, consumer: Any, *registers: int) -> Launcher:
    descriptors = {name: buffers.ragged(64, 64) for name in ("saved_gate", "saved_up")[:saved_sides]}
    descriptors["out"] = buffers.ragged(64, 128 // projection.dtype.itemsize)
    if sorted_input:
        descriptors["a"] = buffers.ragged(128, projection.a_block_k)
    return projection.bind(hopper_gemm, descriptors, CONSUME=consumer, **pipeline.options(*registers))
