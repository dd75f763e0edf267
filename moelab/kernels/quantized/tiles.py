"""How the kernels cut up their work for quantised matrices. As for plain ones, nothing is autotuned."""

import functools
import math

from moelab.kernels.device import Device, cdiv, next_power_of_2
from moelab.kernels.experts.tiles import Shape, Tile, Tiling, fit, group_size

# The inner loop that multiplies by each format.
LOOPS = {"fp8": "fp8", "fp8_block": "fp8", "mxfp8": "unpack", "nvfp4": "unpack", "mxfp4": "unpack"}


@functools.lru_cache(maxsize=1024)
def quantized_tiling(
    shape: Shape, formats: tuple[str, str], device: Device, batch_invariant: bool, dense: bool, tma: bool
) -> Tiling:
    """`formats` are those of the two projections, with "" for a plain one. They share their BLOCK_M."""
    if batch_invariant:  # one path and one tile, so one order of summation
        shape = shape._replace(tokens=64, top_k=shape.experts)
    per_expert = shape.tokens * (1 if dense else shape.top_k / shape.experts)
    loops = [LOOPS.get(format) for format in formats]
    fp8 = loops == ["fp8", "fp8"]
    if dense:
        path, block_m = "dense", min(max(next_power_of_2(shape.tokens), 16), 128)
    elif shape.tokens <= (32 if fp8 else 16) and shape.top_k <= 16:
        path, block_m = "unsorted", max(next_power_of_2(shape.tokens), 16)
    elif fp8:
        path, block_m = "sorted", 16 if per_expert <= 12 else 64 if per_expert <= 96 else 128
    else:
        path = "sorted"
        block_m = 16 if per_expert <= 12 else 32 if per_expert <= 24 else 64 if per_expert <= 200 else 256
    if path == "sorted" and tma and not batch_invariant and (tiling := _specialized(shape, formats, device)):
        return tiling
    if shape.itemsize == 4 and not fp8:
        block_m = min(block_m, 32)
    elif device.capability != 90 or loops[0] != loops[1]:
        block_m = min(block_m, 64)

    found = []
    for loop, up in zip(loops, (True, False), strict=True):
        D = shape.hidden if up else shape.width
        if loop == "fp8":
            tile = _fp8(block_m, up, shape, device, path == "sorted")
        elif loop == "unpack":
            tile = _unpack(block_m, D, shape, path == "sorted")
            if 100 <= device.capability < 120:  # for tcgen05, Triton finds no shared layout for 128 such rows
                tile = tile._replace(block_n=64)
        else:
            tile = fit(Tile(block_m, 128, 64, 4, 3), shape, device)
        while loop and _shared_memory(tile, loop) > device.shared_memory:
            tile = (
                tile._replace(block_k=128)
                if tile.block_k > 128
                else tile._replace(num_stages=tile.num_stages - 1)
            )
        found.append(tile._replace(group_m=group_size(block_m * D * (1 if loop == "fp8" else 2))))
    programs = cdiv(shape.tokens, block_m) * cdiv(shape.hidden, found[1].block_n)
    splits = min(next_power_of_2(cdiv(3 * device.sms, programs)), shape.experts) if dense else 1
    return Tiling(path, found[0], found[1], splits)


def _specialized(shape: Shape, formats: tuple[str, str], device: Device) -> Tiling | None:
    """For Hopper's warp-specialised kernels, if they can run and their wide tiles fill the GPU."""
    pairs, loops = shape.tokens * shape.top_k, {LOOPS.get(format) for format in formats}
    per_expert = pairs / shape.experts
    # With a single step of 128, ptxas 12.8 gives one tile height the wgmma descriptors of another.
    if shape.itemsize == 2 and loops == {"unpack"} and min(shape.hidden, shape.width) > 128:
        block_m, itemsize = 16 if per_expert <= 10 else 64 if per_expert <= 40 else 128, 2
    elif shape.itemsize == 2 and loops == {"fp8"} and per_expert > 56 and shape.width % 128 == 0:
        block_m, itemsize = 128, 1
    else:
        return None
    chosen = shape.experts * (1 - math.exp(-per_expert))  # under even routing
    row_tiles, found = max(chosen, pairs / block_m + chosen / 2), []
    for N, D, least in (
        (2 * shape.width, shape.hidden, 4 if block_m == 16 else 1.4),
        (shape.hidden, shape.width, 0.9),
    ):
        if (waves := row_tiles * cdiv(N, 256) / device.sms) < least:
            return None
        stages = 3 if block_m == 128 and "mxfp8" in formats else 4
        # Unpacking for few tokens waits on its own arithmetic, which a second program on the SM hides.
        maxnreg = 80 if block_m == 16 and waves >= 4 and "mxfp8" not in formats else None
        group_m = group_size(block_m * D * itemsize)
        found.append(Tile(block_m, 256, 128, 4, stages, group_m, specialized=True, maxnreg=maxnreg))
    return Tiling("sorted", found[0], found[1])


def _fp8(block_m: int, up: bool, shape: Shape, device: Device, is_sorted: bool) -> Tile:
    N, D = (2 * shape.width, shape.hidden) if up else (shape.hidden, shape.width)
    if block_m < 64:  # bound by reading the weights
        if D < 512:
            return Tile(block_m, 128, 128, 4, 3)
        return (
            Tile(block_m, 128, 256, 4, 3) if is_sorted else Tile(block_m, 64, 256, 4, 4 if D >= 4096 else 3)
        )
    if block_m == 64 or not is_sorted:
        return Tile(block_m, 128, 128, block_m // 16, 3)
    waves = (shape.tokens * shape.top_k // 128 + shape.experts // 2) * cdiv(N, 256) / device.sms
    if shape.hidden % 16 or shape.width % 64:  # odd sizes need registers for addresses, or a scale a column
        return Tile(128, 128, 128, 8, 3, half=True)
    if D > 1024 and waves >= 1 and shape.width % 128 == 0:
        return Tile(128, 256, 128, 8, 4, half=True, pdl=False)
    return Tile(128, 128, 128, 8, 3, half=True, maxnreg=128)


def _unpack(block_m: int, D: int, shape: Shape, is_sorted: bool) -> Tile:
    if shape.itemsize == 4:  # fp32 splits its operands in three
        return Tile(block_m, 64, 128, 4, 2)
    if block_m > 32 or D < 512:
        return Tile(block_m, 128, 128, 8 if block_m > 64 else 4, 3, half=is_sorted and block_m == 256)
    # Four programs fit on an SM. If there are too few for that, each needs more loads in flight.
    return Tile(block_m, 4 * block_m, 256, 4, 5 if D >= 4096 and shape.tokens <= 2 else 3)


def _shared_memory(tile: Tile, loop: str) -> int:
    """An upper bound. Weights that are unpacked need one stage fewer than the tokens."""
    stages, block_m, block_n = tile.num_stages, tile.block_m, tile.block_n
    if loop == "fp8":
        return stages * (block_m + block_n) * tile.block_k + 1024
    return (stages * 2 * block_m + (stages - 1) * block_n * 33 // 32) * tile.block_k + 1024
