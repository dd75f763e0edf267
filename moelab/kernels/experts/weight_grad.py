"""The gradient of the experts' matrices: out[e] = left[rows of e].T @ right[rows of e].

A program owns one tile of one expert's matrix and sums over all of that expert's rows, so nothing is atomic.
Rows past the expert's last are read as zeros on both sides: they belong to another expert, or to nobody.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.kernels.device import cdiv
from moelab.kernels.experts.blocks import accumulate, store_rows
from moelab.kernels.experts.tiles import Tile
from moelab.kernels.launch import Launcher, Tma, cached, has_tma, pdl_wait


@triton.jit
def _load(
    a: tl.tensor,  # [pairs,N], as pointer or descriptor
    start: tl.tensor,
    stop: tl.tensor,
    base: tl.tensor,
    first: tl.tensor,
    N: tl.tensor,
    BLOCK_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """BLOCK_K rows from `start + base`, and BLOCK_N columns from `first`."""
    if isinstance(a, tl.tensor_descriptor):
        outer, inner, row = to_ragged_indices(start, stop - start, base)
        block = a.load([outer, inner, row, first]).reshape(BLOCK_K, BLOCK_N)
    else:
        rows, column = start + base + tl.arange(0, BLOCK_K)[:, None], first + tl.arange(0, BLOCK_N)[None, :]
        block = tl.load(a + rows.to(tl.int64) * N + column, (rows < stop) & (column < N), 0.0)
    return block


@triton.jit
def _weight_grad(
    left: tl.tensor,  # [pairs,M] in expert order
    right: tl.tensor,  # [pairs,N]
    bounds: tl.tensor,  # [E+1]
    out: tl.tensor,  # [E,M,N], as pointer or descriptor
    M: tl.constexpr,
    N: tl.constexpr,
    GROUP_M: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    M_BLOCKS: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    N_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    # GROUP_M row tiles run side by side, so their operand stays in L2 while the other streams by.
    job = tl.program_id(0)
    expert, n = job // (M_BLOCKS * N_BLOCKS), job // GROUP_M % N_BLOCKS * BLOCK_N
    m = (job // (GROUP_M * N_BLOCKS) * GROUP_M + job % GROUP_M) % M_BLOCKS * BLOCK_M
    start, stop = tl.load(bounds + expert), tl.load(bounds + expert + 1)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    error = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for base in range(0, stop - start, BLOCK_K):
        a = _load(left, start, stop, base, m, M, BLOCK_K, BLOCK_M)
        b = _load(right, start, stop, base, n, N, BLOCK_K, BLOCK_N)
        acc, error = accumulate(a.T, b, acc, error)
    if isinstance(out, tl.tensor_descriptor):
        out.store([expert, m, n], acc.to(out.dtype).reshape(out.block_shape))
    else:
        rows = m + tl.arange(0, BLOCK_M)
        store_rows(out + expert.to(tl.int64) * M * N, rows, rows < M, n, N, acc)


def weight_grad(left: Tensor, right: Tensor, bounds: Tensor, tile: Tile, out: Tensor) -> Tensor:
    """Fill `out` [E,M,N], which is contiguous or the transpose of that, from contiguous rows."""
    if not out.is_contiguous():
        return weight_grad(right, left, bounds, tile, out.mT).mT
    launch, programs = _bind(out.device, out.dtype, tile, *out.shape)
    launch(programs, left, right, bounds, out)
    return out


@cached
def _bind(
    device: torch.device, dtype: torch.dtype, tile: Tile, E: int, M: int, N: int
) -> tuple[Launcher, int]:
    m_blocks, tma = cdiv(M, tile.block_m), None
    if has_tma(device, M * dtype.itemsize, N * dtype.itemsize):
        tma = {
            "left": Tma(create_ragged_descriptor, [tile.block_k, tile.block_m]),
            "right": Tma(create_ragged_descriptor, [tile.block_k, tile.block_n]),
            "out": Tma(TensorDescriptor.from_tensor, [1, tile.block_m, tile.block_n]),
        }
    launcher = Launcher(
        _weight_grad, device, tile.pdl, tma, M=M, N=N, BLOCK_M=tile.block_m, BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        GROUP_M=max(size for size in range(1, tile.group_m + 1) if m_blocks % size == 0),
        num_warps=tile.num_warps, num_stages=tile.num_stages,
    )  # fmt: skip
    return launcher, E * m_blocks * cdiv(N, tile.block_n)
