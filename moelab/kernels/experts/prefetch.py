"""Fetch weights into L2 while the sort runs, when the memory would otherwise be idle.

Under PDL, the up projection's first programs start before the sort has assigned their tiles. Each guesses
its tile, as if every expert had exactly one. After a wrong guess, another program usually needs that data.
"""

import triton
import triton.language as tl

from moelab.kernels.experts.blocks import weight_rows
from moelab.kernels.launch import prefetch_l2

BYTES = tl.constexpr(1 << 16)  # for each program: about as much as arrives before the sort ends


@triton.jit
def prefetch(
    w: tl.tensor, matrices: tl.tuple, n_blocks: tl.tensor, programs: tl.tensor, CONFIG: tl.constexpr
) -> None:
    if tl.program_id(0) < programs:
        expert, pid_n = (tl.program_id(0) // n_blocks).to(tl.int64), tl.program_id(0) % n_blocks
        rows, mask, _ = weight_rows(tl.arange(0, CONFIG.BLOCK_N), pid_n, matrices.N, CONFIG)
        starts = (
            w + expert * matrices.expert_stride + tl.where(mask, rows, 0).to(tl.int64) * matrices.row_stride
        )
        lines = starts.to(tl.int64)[:, None] + 64 * tl.arange(0, BYTES // CONFIG.BLOCK_N // 64)[None, :]
        prefetch_l2(lines)
