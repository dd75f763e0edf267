"""One tile of one expert's projection: the inner loop that the sorted, unsorted and dense kernels share.

A projection takes rows of depth D to rows of width N. The up projection ends in the activation, so its
accumulator holds a gate and an up column for each output column. The weights are read where they lie,
through a TMA descriptor when the card and their strides allow one, and through pointers otherwise.
Quantised matrices have inner loops of their own. `projection.py` makes the arguments.
"""

import triton
import triton.language as tl

from moelab.kernels.activation import activate
from moelab.kernels.products import add_product, await_products, weight_rows
from moelab.kernels.quantized import fp8, unpack
from moelab.kernels.quantized.codes import encode_blocks


@triton.jit
def project(
    a: tl.tensor,  # the input rows
    a_stride: tl.tensor,
    source: tl.tensor,  # [ROWS]: which of them to read
    live: tl.tensor,  # [ROWS]: which of those count
    w: tl.tensor,  # the experts' matrices: a pointer or a descriptor
    layout: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The [ROWS, SPEC.outputs] tile at column block `block`. Columns past N hold junk."""
    gate, up = gate_and_up(
        multiply(a, a_stride, source, None, live, w, layout, expert, block, ROWS, SPEC), SPEC
    )
    return activated(gate, up, SPEC)


@triton.jit
def multiply(
    a: tl.tensor,
    a_stride: tl.tensor,
    source: tl.tensor,
    first: tl.tensor,  # if `a` is a descriptor, the first of `source`, which are in a run; otherwise None
    live: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """`project` up to the activation: the [ROWS, SPEC.columns] accumulator, with the bias."""
    COLUMNS: tl.constexpr = SPEC.columns
    row, inside, rows = weight_rows(tl.arange(0, COLUMNS), block, layout.width, SPEC)
    if first is None and SPEC.loop != "fp8":
        a += source.to(tl.int64) * a_stride
    if SPEC.loop == "fp8":
        acc = fp8.multiply(a, source, first, live, w, layout, expert, block, ROWS, SPEC)
    elif SPEC.loop == "unpack":
        acc = unpack.multiply(a, first, live, w, layout, expert, block, ROWS, SPEC)
    else:
        acc = _multiply_plain(a, first, live, w, layout, (expert, block, row, inside), ROWS, SPEC)
    if SPEC.runs == 1:
        acc *= _global_scale(layout, expert, SPEC)
    elif SPEC.runs > 1:
        acc *= _global_scale(
            layout, expert * SPEC.runs + tl.where(inside, row, 0) // (rows // SPEC.runs), SPEC
        )[None, :]
    if layout.bias is not None:
        acc += tl.load(layout.bias + expert.to(tl.int64) * rows + row, inside, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def _global_scale(layout: tl.tuple, run: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    scale = tl.load(layout.scales.runs + run)
    if SPEC.loop == "unpack" and layout.scales.input is not None:  # the FP8 loop has applied it
        scale *= tl.load(layout.scales.input)
    return scale


@triton.jit
def _multiply_plain(
    a: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    place: tl.tuple,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    _, D, expert_stride, row_stride, depth_stride, _, _ = layout
    expert, block, row, inside = place
    COLUMNS: tl.constexpr = SPEC.columns
    OUTPUTS: tl.constexpr = SPEC.outputs
    DEPTH: tl.constexpr = SPEC.depth
    PRECISION: tl.constexpr = SPEC.precision
    d = tl.arange(0, DEPTH)
    if first is None:
        a = a[:, None] + d[None, :]
    if SPEC.source == "pointers":
        w += expert.to(tl.int64) * expert_stride + row.to(tl.int64)[None, :] * row_stride

    acc = tl.zeros([COLUMNS, ROWS] if SPEC.swapped else [ROWS, COLUMNS], tl.float32)
    excess = tl.zeros_like(acc)
    for step in range(tl.cdiv(D, DEPTH)):
        base = step * DEPTH
        within = tl.full([DEPTH], True, tl.int1) if SPEC.even else base + d < D
        if first is None:
            left = tl.load(a + base, live[:, None] & within[None, :], 0.0)
        else:
            left = a.load([first, base])
        if SPEC.source == "pointers":
            offset = (base + d).to(tl.int64)[:, None] * depth_stride
            right = tl.load(w + offset, within[:, None] & inside[None, :], 0.0)
        elif SPEC.source == "transposed":
            right = w.load([expert, base, block * COLUMNS]).reshape(DEPTH, COLUMNS)
        elif SPEC.gates == "first":
            right = w.load([2 * expert, block * OUTPUTS, base]).reshape(COLUMNS, DEPTH).T
        else:
            right = w.load([expert, block * COLUMNS, base]).reshape(COLUMNS, DEPTH).T
        if SPEC.swapped:
            left, right = right.T, left.T
        acc, excess = add_product(left, right, acc, excess, PRECISION)
        if SPEC.drains:
            await_products()
    return acc.T if SPEC.swapped else acc


@triton.jit
def gate_and_up(acc: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """An accumulator's gate columns and its up columns. Without a gate, both are all of it."""
    if SPEC.gates == "first":
        gate, up = halves(acc)
    elif SPEC.gates == "interleaved":
        gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    else:
        gate, up = acc, acc
    return gate, up


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    ACTIVATION: tl.constexpr = SPEC.activation
    if ACTIVATION != "":
        if SPEC.precision != "":
            gate, up = gate.to(tl.float64), up.to(tl.float64)
        gate = activate(gate, up, ACTIVATION)
    return gate


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of a tile's columns."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def strips(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A tile's columns in COUNT equal parts, which is a power of two."""
    if COUNT == 1:
        parts = (tile,)
    else:
        left, right = halves(tile)
        parts = strips(left, COUNT // 2) + strips(right, COUNT // 2)
    return parts


@triton.jit
def store_rows(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
    stride: tl.tensor = None,  # of the rows, if it is not N
) -> None:
    column = first_column + tl.arange(0, tile.shape[1])[None, :]
    start = rows.to(tl.int64)[:, None] * (N if stride is None else stride)
    tl.store(out + start + column, tile, live[:, None] & (column < N))


@triton.jit
def store_result(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    layout: tl.tuple,
    tile: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Store a tile. Activations may be stored as `encode_rows` or `widen_rows` would leave them."""
    N, column = layout.width, first_column + tl.arange(0, tile.shape[1])[None, :]
    if SPEC.emits == "":
        store_rows(out, rows, live, first_column, N, tile)
    elif SPEC.emits == "shuffled":
        tl.store(out + rows.to(tl.int64)[:, None] * N + unpack.place_in_sum(column), tile, live[:, None])
    else:  # the tile is one block wide
        KIND: tl.constexpr = "" if SPEC.emits == "fp8" else "fp32"
        NATIVE: tl.constexpr = SPEC.native
        codes, scales = encode_blocks(tl.where(column < N, tile, 0.0), layout.scales.result, 8, KIND, NATIVE)
        store_rows(out, rows, live, first_column, N, codes.to(out.dtype.element_ty, bitcast=True))
        if KIND != "":
            place = rows.to(tl.int64) * tl.cdiv(N, 128) + first_column // 128
            tl.store(layout.scales.result + place, scales, live)
