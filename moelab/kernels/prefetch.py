"""A head start for the up projection: while the sort runs, the memory has nothing else to do.

The first programs start before the sort has said which tiles they own. Each guesses, as if every expert had
one row tile, and asks L2 for the start of those weights. A wrong guess mostly serves a neighbour.
"""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import card_of, launch_options
from moelab.kernels.products import weight_rows
from moelab.quantized import Quantized
from moelab.tiles import Tile

SHARE = tl.constexpr(1 << 16)  # the bytes that a program asks for: about what arrives before the sort ends


@triton.jit
def prefetch(guess: tl.tuple, layout: tl.tuple, blocks: tl.tensor, SPEC: tl.constexpr) -> None:
    w, programs = guess
    if tl.program_id(0) < programs:
        expert, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
        row, inside, _ = weight_rows(tl.arange(0, SPEC.columns), block, layout.width, SPEC)
        start = w + expert * layout.expert_stride + tl.where(inside, row, 0).to(tl.int64) * layout.row_stride
        address = start.to(tl.int64)[:, None] + 64 * tl.arange(0, SHARE // SPEC.columns // 64)[None, :]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], tl.int32, False, 1)


def guess_for(matrices: Tensor | Quantized, tile: Tile, blocks: int) -> tuple[Tensor, int] | None:
    """The stored matrices and how many programs guess. None if they cannot start early, or rows are short."""
    w = matrices.values if isinstance(matrices, Quantized) else matrices
    early = launch_options(w.device, tile.chained)["CHAINED"]
    if not early or w.stride(2) != 1 or w.shape[2] * w.itemsize * tile.columns < SHARE.value:
        return None
    return w, min(2 * card_of(w.device).multiprocessors, len(w) * blocks)
