"""The gradient of the experts' matrices: out[e] = left[rows of e].T @ right[rows of e].

A program owns one tile of one expert's matrix and sums over all of that expert's rows, so nothing is atomic.
Rows past the expert's last are read as zeros on both sides: they belong to another expert, or to nobody.
An expert with no rows takes one step of zeros, which writes its zero gradient.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.gemm import halves, store_rows
from moelab.kernels.launch import await_inputs, card_of, launch_options
from moelab.kernels.products import add_product
from moelab.kernels.projection import describable, precision_of
from moelab.tiles import Tile, cdiv


@triton.jit
def _slab(
    a: tl.tensor,  # [pairs,N], as pointer or descriptor
    start: tl.tensor,
    stop: tl.tensor,
    base: tl.tensor,
    first: tl.tensor,
    N: tl.tensor,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """DEPTH rows from `start + base`, and COLUMNS columns from `first`."""
    if isinstance(a, tl.tensor_descriptor):
        outer, inner, row = to_ragged_indices(start, stop - start, base)
        slab = a.load([outer, inner, row, first]).reshape(DEPTH, COLUMNS)
    else:
        rows, column = start + base + tl.arange(0, DEPTH)[:, None], first + tl.arange(0, COLUMNS)[None, :]
        slab = tl.load(a + rows.to(tl.int64) * N + column, (rows < stop) & (column < N), 0.0)
    return slab


@triton.jit(do_not_specialize=["E"])
def _outer(
    left: tl.tensor,  # [pairs,M] in expert order
    right: tl.tensor,  # [pairs,N]
    bounds: tl.tensor,  # [E+1]
    out: tl.tensor,  # [E,M,N], as pointer or descriptor
    E: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PRECISION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    DOWN: tl.constexpr = (M + ROWS - 1) // ROWS
    ACROSS: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    for job in tl.range(tl.program_id(0), E * DOWN * ACROSS, tl.num_programs(0), flatten=PERSISTENT):
        # GROUP row tiles sweep the columns together: their operand stays in L2 while the other streams by.
        expert, n = job // (DOWN * ACROSS), job // GROUP % ACROSS * COLUMNS
        m = (job // (GROUP * ACROSS) * GROUP + job % GROUP) % DOWN * ROWS
        start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
        steps = tl.maximum(tl.cdiv(stop - start, DEPTH), 1)
        tl.assume(steps > 0)
        acc = tl.zeros([ROWS, COLUMNS], tl.float32)
        excess = tl.zeros([ROWS, COLUMNS], tl.float32)
        for step in range(steps):
            a = _slab(left, start, stop, step * DEPTH, m, M, DEPTH, ROWS)
            b = _slab(right, start, stop, step * DEPTH, n, N, DEPTH, COLUMNS)
            acc, excess = add_product(a.T, b, acc, excess, PRECISION)
        parts = halves(acc)  # a whole tile's store buffer would not fit beside the stages
        for i in tl.static_range(2):
            column = n + i * (COLUMNS // 2)
            if isinstance(out, tl.tensor_descriptor):
                out.store([expert, m, column], parts[i].to(out.dtype).reshape(out.block_shape))
            else:
                rows = m + tl.arange(0, ROWS)
                store_rows(out + tl.cast(expert, tl.int64) * M * N, rows, rows < M, column, N, parts[i])


def outer(left: Tensor, right: Tensor, bounds: Tensor, tile: Tile, out: Tensor) -> Tensor:
    """Fill `out` [E,M,N], which is contiguous or the transpose of that, from contiguous rows."""
    if not out.is_contiguous():
        return outer(right, left, bounds, tile, out.mT).mT
    experts, height, width = out.shape
    operands: list[Any] = [left, right, bounds, out]
    if describable(left) and describable(right):
        operands[0] = create_ragged_descriptor(left, [tile.depth, tile.rows])
        operands[1] = create_ragged_descriptor(right, [tile.depth, tile.columns])
        operands[3] = TensorDescriptor.from_tensor(out, [1, tile.rows, tile.columns // 2])
    down = cdiv(height, tile.rows)
    group = max(size for size in range(1, tile.group + 1) if down % size == 0)
    jobs = experts * down * cdiv(width, tile.columns)
    _outer[card_of(out.device).multiprocessors if tile.persistent else jobs,](
        *operands, experts, height, width, group, tile.rows, tile.columns, tile.depth, tile.persistent,
        precision_of(out), num_warps=tile.warps, num_stages=tile.stages,
        **launch_options(out.device, tile.chained),
    )  # fmt: skip
    return out
