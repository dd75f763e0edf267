"""The gradient of a bias: a program adds up one expert's rows for one block of columns, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import await_inputs, launch_options
from moelab.tiles import cdiv

ROWS, COLUMNS = 32, 128


@triton.jit
def _bias_gradient(
    rows: tl.tensor,  # [pairs,N], in expert order
    bounds: tl.tensor,  # [E+1]
    order: tl.tensor,  # [pairs]
    shares: tl.tensor,  # [pairs], or None to add the rows unweighted
    out: tl.tensor,  # [E,N]
    N: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_inputs(CHAINED)
    expert, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stop = tl.load(bounds + expert + 1)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for base in tl.range(tl.load(bounds + expert), stop, ROWS, num_stages=4):
        row = (base + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        terms = tl.load(rows + row * N + column[None, :], (row < stop) & (column[None, :] < N), 0.0)
        terms = terms.to(tl.float32)
        if shares is not None:
            terms *= tl.load(shares + tl.load(order + row, row < stop, 0), row < stop, 0.0).to(tl.float32)
        total += terms
    tl.store(out + expert.to(tl.int64) * N + column, tl.sum(total, 0), column < N)


def bias_gradient(rows: Tensor, bounds: Tensor, order: Tensor, shares: Tensor | None) -> Tensor:
    """[E,N]: the sum of each expert's `rows`, weighted if `shares` are given."""
    out = rows.new_empty(len(bounds) - 1, rows.shape[1])
    _bias_gradient[len(out), cdiv(out.shape[1], COLUMNS)](
        rows, bounds, order, shares, out, out.shape[1], ROWS, COLUMNS, **launch_options(out.device)
    )
    return out
