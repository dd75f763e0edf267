"""How the expert kernels cut up their work: pure functions of the shape and the device.

The rules were fitted on an H100 to nine models' shapes, from 1 to 8192 tokens. The token count only
selects among a few tiles, so a model compiles a bounded number of kernels, and nothing is autotuned.
"""

import functools
from typing import NamedTuple

from moelab.kernels.device import INTERPRETER, Device, cdiv, next_power_of_2

L2_BUDGET = 20 << 20  # bytes that can be counted on to stay in L2 while the other operand streams by


class Shape(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int
    itemsize: int = 2


class Tile(NamedTuple):
    """One program's part of a GEMM, and how it is compiled."""

    block_m: int
    block_n: int  # gate and up columns both count
    block_k: int
    num_warps: int
    num_stages: int
    group_m: int = 1  # up to this many of an expert's row tiles run side by side, sharing weights through L2
    half: bool = False  # an expert's last tile is half as high if its rows fit
    specialized: bool = False  # on Hopper, a warp-specialised kernel takes it if TMA can read the matrices
    pdl: bool = True  # it may start while the previous kernel finishes
    swap_ab: bool = False  # the weights are the left operand, since Hopper's wgmma needs 64 rows there
    maxnreg: int | None = None  # a thread's registers, capped so that two programs fit on an SM


class Tiling(NamedTuple):
    path: str  # "matvec", "unsorted", "sorted" or "dense"
    up: Tile
    down: Tile
    splits: int = 1  # dense only: the parts into which the sum over experts is cut


class BackwardTiling(NamedTuple):
    up: Tile  # the forward's projection, if its result was not saved
    through_down: Tile  # the output's gradient times `down`
    through_up: Tile  # the pre-activations' gradient times `gate_up`
    weight_grad: Tile  # M and N are a matrix's axes, and K runs over the pairs


@functools.lru_cache(maxsize=1024)
def inference_tiling(
    shape: Shape, device: Device, batch_invariant: bool = False, rows_contiguous: bool = True
) -> Tiling:
    """`rows_contiguous` is false for transposed weights, which the matrix-vector kernels would read badly."""
    if batch_invariant or shape.top_k > 16 or shape.tokens > 64:
        return sorted_tiling(shape, device, batch_invariant)
    if rows_contiguous and shape.tokens <= (2 if shape.experts >= 16 else 1):
        warps = 8 if shape.width > 256 else 4
        block_k = min(256 * warps // next_power_of_2(shape.top_k), next_power_of_2(shape.width))
        block_n = 64 if device == INTERPRETER else 1  # which takes milliseconds to start a program
        up = Tile(1, 2 * block_n, min(1024, next_power_of_2(shape.hidden)), 4, 1)
        return Tiling("matvec", up, Tile(1, block_n, block_k, warps, 1))
    block_m = max(next_power_of_2(shape.tokens), 16)
    up, down = (fit(_unsorted(block_m, D, device), shape, device) for D in (shape.hidden, shape.width))
    return Tiling("unsorted", up, down)


@functools.lru_cache(maxsize=1024)
def sorted_tiling(shape: Shape, device: Device, batch_invariant: bool = False) -> Tiling:
    if batch_invariant:  # one path and one tile, so one order of summation
        tile = fit(Tile(64, 128, 64, 4, 4, group_m=8), shape, device)
        return Tiling("sorted", tile, tile)
    up = fit(_sorted(shape, device, 2 * shape.width, shape.hidden), shape, device)
    down = fit(_sorted(shape, device, shape.hidden, shape.width), shape, device)
    return Tiling("sorted", up, down)


@functools.lru_cache(maxsize=1024)
def backward_tiling(shape: Shape, device: Device, batch_invariant: bool = False) -> BackwardTiling:
    up = through_down = through_up = sorted_tiling(shape, device, batch_invariant).up
    if not batch_invariant:
        through_down = fit(_sorted(shape, device, shape.width, shape.hidden), shape, device)
        through_up = fit(_sorted(shape, device, shape.hidden, 2 * shape.width), shape, device)
    weights = Tile(128, 128, 64, 8, 3, group_m=32)
    if _wide(shape, device) and shape.experts * shape.hidden * shape.width >= 128 * 256 * device.sms:
        weights = Tile(128, 256, 64, 8, 4, specialized=True)
    return BackwardTiling(up, through_down, through_up, fit(weights, shape, device))


@functools.lru_cache(maxsize=1024)
def dense_tiling(shape: Shape, device: Device, batch_invariant: bool = False) -> Tiling:
    tokens = 64 if batch_invariant else shape.tokens
    if tokens <= 64:
        up, down = _memory_bound(max(next_power_of_2(tokens), 16), shape.hidden), Tile(64, 128, 64, 4, 3)
    else:
        up, down = Tile(128, 256 if device.capability == 90 else 128, 64, 8, 4), Tile(128, 128, 64, 8, 4)
    up, down = fit(up, shape, device), fit(down, shape, device)
    programs = cdiv(tokens, down.block_m) * cdiv(shape.hidden, down.block_n)
    return Tiling("dense", up, down, min(next_power_of_2(cdiv(3 * device.sms // 2, programs)), shape.experts))


def _memory_bound(block_m: int, D: int) -> Tile:
    """For a GEMM that waits on its weights: narrow, for many programs, and deep, for long reads."""
    if D < 512:
        return Tile(block_m, 128, 128 if block_m < 64 else 64, 4, 3)
    return Tile(block_m, 64, 256 if block_m < 64 else 128, 4, 3)


def _unsorted(block_m: int, D: int, device: Device) -> Tile:
    if device.capability == 90 and block_m == 32 and D >= 512:
        return Tile(block_m, 64, 128, 4, 4, swap_ab=True)
    return _memory_bound(block_m, D)


def _sorted(shape: Shape, device: Device, N: int, D: int) -> Tile:
    """The tile for matrices [N,D]. Both projections read one table of tiles, so BLOCK_M ignores N and D."""
    pairs = shape.tokens * shape.top_k
    per_expert = pairs / shape.experts
    group_m = group_size(128 * D * shape.itemsize)
    if per_expert <= 24:
        return _memory_bound(64, D)._replace(group_m=group_m)
    wide = _wide(shape, device)
    waves = (pairs // 128 + shape.experts // 2) * cdiv(N, 256) / device.sms  # of 128 x 256 tiles
    # Very wide experts stay bound by memory for longer, and the plain kernel is faster there.
    if wide and per_expert > (160 if shape.width >= 8192 else 80) and waves >= 1.4:
        # With a large D, a half tile outruns the tiles that share its operands, and they miss L2. Whole tiles
        # stay in step, so a larger group of them can share its reads.
        if D >= 4096 and per_expert > 600:
            return Tile(128, 256, 64, 8, 4, max(group_m, 20), specialized=True)
        return Tile(128, 256, 64, 8, 4, group_m, half=True, specialized=True)
    if wide and per_expert > 100 and D >= 8192 and 1 <= waves < 2:  # wide tiles would leave SMs idle for long
        return Tile(128, 128, 128, 8, 3, group_m, half=True)
    if wide and per_expert > 100 and D > 1024 and waves >= 1:  # PDL can cost this tile a hundred microseconds
        return Tile(128, 256, 64, 8, 4, group_m, half=True, pdl=False)
    if waves < 0.4:  # a small layer needs narrow tiles to fill the GPU
        return Tile(128, 64, 64, 4, 4, group_m, half=True)
    return Tile(128, 128, 64, 8, 3, group_m, half=True)


def group_size(tile_bytes: int) -> int:
    """How many row tiles with this much input run side by side: as many as stay in L2, and at least 8."""
    return max(L2_BUDGET // tile_bytes, 8)


def _wide(shape: Shape, device: Device) -> bool:
    """Whether 128 x 256 tiles fit. They do only with 16-byte asynchronous loads, which need aligned rows."""
    return device.capability == 90 and shape.itemsize == 2 and shape.hidden % 16 == shape.width % 16 == 0


def fit(tile: Tile, shape: Shape, device: Device) -> Tile:
    """Shrink a tile meant for 16-bit numbers on an H100 until it suits this dtype and device."""
    if shape.itemsize == 4:  # fp32 keeps two accumulators and splits its operands in three
        return Tile(min(tile.block_m, 64), 64, 32, 4, 3, tile.group_m)
    while tile.num_stages * (tile.block_m + tile.block_n) * tile.block_k * 2 > device.shared_memory:
        tile = tile._replace(block_k=tile.block_k // 2)
    return tile
