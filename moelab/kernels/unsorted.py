"""The projections for a small batch, with no sort: every row tile is the batch itself, masked.

Reading an expert's weights takes so long that multiplying them by rows of zeros is free, and cheaper than
a sort. A program owns one expert and one block of columns; it looks for its tokens in the ids, and leaves
if it has none. A token's result goes to row t * K + k, for the first k that names the expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.gemm import project, store_result
from moelab.kernels.launch import await_inputs
from moelab.kernels.projection import Rows, projection, room_for
from moelab.tiles import Tile, power_of_2
from moelab.weights import ExpertWeights


@triton.jit(do_not_specialize=["T", "K", "E", "blocks"])
def _unsorted(
    a: tl.tensor,  # x [T,H], or h [pairs,I]
    ids: tl.tensor,  # [T,K]
    position: tl.tensor,  # [T,K]: the up projection notes each pair's row here; None for the down projection
    w: tl.tensor,
    layout: tl.tuple,
    out: tl.tensor,  # [pairs,N]
    a_stride: tl.tensor,
    T: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    blocks: tl.tensor,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    if position is not None:  # the down projection follows this one, so it may read the ids before it waits
        await_inputs(CHAINED)
    owner, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    token, k = tl.arange(0, ROWS), tl.arange(0, SLOTS)[None, :]
    pair, pairs = token[:, None] * K + k, T * K
    exists = (token[:, None] < T) & (k < K)
    chosen = tl.load(ids + pair, exists, 0).to(tl.int64)
    # With fewer pairs than experts, the grid runs over the pairs, and an expert's first pair does its work.
    expert = tl.where(pairs < E, tl.load(ids + tl.minimum(owner, pairs - 1)).to(tl.int64), owner)
    mine = exists & (chosen == expert)
    row = tl.min(tl.where(mine, pair, pairs), 1)
    first = tl.min(row)
    if position is None:
        await_inputs(CHAINED)
    if first == pairs or expert < 0 or expert >= E or (pairs < E and first != owner):
        return
    if position is not None and block == 0:
        tl.store(position + pair, row[:, None], mine)
    source, live = row if position is None else token, row < pairs
    tile = project(a, a_stride, source, live, w, layout, expert.to(tl.int32), block, ROWS, SPEC)
    store_result(out, row, live, block * SPEC.outputs, layout, tile, SPEC)


def unsorted_gemm(a: Rows, ids: Tensor, position: Tensor | None, weights: ExpertWeights, tile: Tile) -> Rows:
    """With `position`, the up projection of x [T,H]; without, the down projection, which must follow it."""
    (tokens, top_k), experts, up = ids.shape, len(weights.down), position is not None
    result = room_for(tokens * top_k, a, weights, up, tile)
    w, layout, blocks, options = projection(a, weights, up, tile, result)
    _unsorted[min(experts, tokens * top_k) * blocks,](
        a.values, ids, position, w, layout, result.values, a.values.stride(0), tokens, top_k, experts, blocks,
        power_of_2(top_k), **options,
    )  # fmt: skip
    return result
