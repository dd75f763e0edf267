"""The projections for many tokens: grouped GEMMs over the pairs in expert order.

A program owns one row tile from the sort, which belongs to one expert, and one block of columns. The up
projection gathers its tokens as it loads them, so no sorted copy of x exists. Both write in sorted order.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.gemm import activated, gate_and_up, multiply, store_result, store_rows, strips
from moelab.kernels.launch import await_inputs, card_of
from moelab.kernels.prefetch import guess_for, prefetch
from moelab.kernels.projection import Rows, describable, projection, room_for
from moelab.tiles import Tile
from moelab.weights import ExpertWeights


@triton.jit
def multiply_rows(
    a: tl.tensor,
    order: tl.tensor,
    a_stride: tl.tensor,
    K: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The accumulator of the tile at `place`. With `order`, each pair's token is gathered from `a`."""
    expert, start, stop, block = place
    rows = start + tl.arange(0, ROWS)
    live = rows < stop
    if isinstance(a, tl.tensor_descriptor):  # rows past `stop` are another expert's: computed, never stored
        acc = multiply(a, a_stride, rows, start, live, w, layout, expert, block, ROWS, SPEC)
    else:
        source = rows if order is None else tl.load(order + rows, live, 0) // K
        acc = multiply(a, a_stride, source, None, live, w, layout, expert, block, ROWS, SPEC)
    return acc


@triton.jit
def _tile(
    a: tl.tensor,
    gather: tl.tuple,
    w: tl.tensor,
    layout: tl.tuple,
    out: tl.tensor,
    kept: tl.tensor,
    place: tl.tuple,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    order, a_stride, K = gather
    _, start, stop, block = place
    N, rows = layout.width, start + tl.arange(0, ROWS)
    gate, up = gate_and_up(multiply_rows(a, order, a_stride, K, w, layout, place, ROWS, SPEC), SPEC)
    gates, ups = strips(gate, PARTS), strips(up, PARTS)
    for i in tl.static_range(PARTS):
        column = block * SPEC.outputs + i * (SPEC.outputs // PARTS)
        if kept is not None:
            stride = N * (SPEC.columns // SPEC.outputs)
            store_rows(kept, rows, rows < stop, column, N, gates[i], stride)
            if SPEC.gates != "":
                store_rows(kept + N, rows, rows < stop, column, N, ups[i], stride)
        strip = activated(gates[i], ups[i], SPEC)
        if isinstance(out, tl.tensor_descriptor):
            # With these coordinates, TMA drops the rows past `stop`.
            outer, inner, row = to_ragged_indices(start, stop - start, 0)
            out.store([outer, inner, row, column], strip.to(out.dtype).reshape(out.block_shape))
        else:
            store_result(out, rows, rows < stop, column, layout, strip, SPEC)


@triton.jit
def locate(
    tiles: tl.tensor, job: tl.tensor, blocks: tl.tensor, group: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Job number -> (expert, start, stop, column block).

    An expert's row tiles form even groups of at most `group`. Each group sweeps the columns together.
    """
    entry = tiles + 1 + 4 * (job // blocks)
    expert, first, begin, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    count = tl.cdiv(end - begin, ROWS)
    size = tl.cdiv(count, tl.cdiv(count, group))
    lead = (job // blocks - first) // size * size
    size, job = tl.minimum(size, count - lead), job - (first + lead) * blocks
    start = begin + (lead + job % size) * ROWS
    return expert, start, tl.minimum(start + ROWS, end), job // size


@triton.jit(do_not_specialize=["K", "blocks", "group"])
def _grouped(
    a: tl.tensor,  # x [T,H] to be gathered, or [pairs,D] in sorted order, as pointer or descriptor
    a_half: tl.tensor,  # the same for half-height tiles, or None if there are none
    order: tl.tensor,  # [pairs], or None if `a` is sorted
    tiles: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    out: tl.tensor,  # [pairs,N], as pointer or descriptor
    kept: tl.tensor,  # [pairs,2N] for the pre-activations, gates first ([pairs,N] if ungated); or None
    guess: tl.tuple,  # for `prefetch`, or None
    a_stride: tl.tensor,
    K: tl.tensor,
    blocks: tl.tensor,
    group: tl.tensor,
    PERSISTENT: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if guess is not None:
        prefetch(guess, layout, blocks, SPEC)
    await_inputs(CHAINED)
    count, gather = tl.load(tiles), (order, a_stride, K)
    if PERSISTENT:  # flattened into one loop, so the next tile's loads overlap this tile's stores
        for job in tl.range(tl.program_id(0), count * blocks, tl.num_programs(0), flatten=True):
            place = locate(tiles, job, blocks, group, ROWS)
            _tile(a, gather, w, layout, out, kept, place, ROWS, SPEC, PARTS)
    elif tl.program_id(0) < count * blocks:
        place = locate(tiles, tl.program_id(0), blocks, group, ROWS)
        if a_half is not None and place[2] - place[1] <= ROWS // 2:
            _tile(a_half, gather, w, layout, out, kept, place, ROWS // 2, SPEC, PARTS)
        else:
            _tile(a, gather, w, layout, out, kept, place, ROWS, SPEC, PARTS)


def grouped_gemm(
    rows: Rows,
    order: Tensor | None,
    tiles: Tensor,
    top_k: int,
    weights: ExpertWeights,
    tile: Tile,
    *,
    up: bool,
    kept: Tensor | None = None,
) -> Rows:
    """Project `rows`: x [T,H] if `order` is given to gather it by, and otherwise one row a pair, sorted."""
    a = rows.values
    result = room_for(len(a if order is None else order), rows, weights, up, tile)
    w, layout, blocks, options = projection(rows, weights, up, tile, result)
    out, outputs = result.values, options["SPEC"].outputs
    # A persistent program's store buffer lies beside its stages. Storing in two halves makes it fit.
    parts = 2 if tile.persistent and outputs > 128 and (up or tile.stages > 3) else 1
    if tile.persistent and kept is not None:  # with three results, narrow strips were measured to be faster
        parts = outputs // 32
    source, half, target = a, a if tile.half else None, out
    if order is None and describable(a):
        depth = 128 if options["SPEC"].loop == "fp8" else tile.depth
        source = TensorDescriptor.from_tensor(a, [tile.rows, depth])
        half = TensorDescriptor.from_tensor(a, [tile.rows // 2, depth]) if tile.half else None
    if tile.persistent and not up and describable(out):
        target = create_ragged_descriptor(out, [tile.rows, tile.columns // parts])
    guess = guess_for(weights.gate_up, tile, blocks) if up else None
    programs = card_of(a.device).multiprocessors if tile.persistent else len(tiles) // 4 * blocks
    _grouped[programs,](
        source, half, order, tiles, w, layout, target, kept, guess, a.stride(0), top_k, blocks,
        tile.group, tile.persistent, parts, **options,
    )  # fmt: skip
    return result
