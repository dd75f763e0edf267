"""How the kernels cut up their work for quantised matrices. As in `moelab.tiles`, nothing is autotuned."""

import functools

from torch import Tensor

from moelab.quantized.matrices import Quantized
from moelab.tiles import Card, Plan, Shape, Tile, cdiv, fit, group_of, power_of_2


def loop_of(matrices: Tensor | Quantized) -> str:
    """The inner loop that multiplies by them: "fp8", "unpack", or "" for plain ones."""
    if not isinstance(matrices, Quantized):
        return ""
    return "fp8" if matrices.format in ("fp8", "fp8_block") else "unpack"


@functools.lru_cache(maxsize=1024)
def plan_quantized(
    shape: Shape, loops: tuple[str, str], card: Card, batch_invariant: bool, dense: bool
) -> Plan:
    """`loops` are those of the two projections, which share the height of their tiles."""
    if batch_invariant:  # one path and one tile, so one order of summation
        shape = shape._replace(tokens=64, top_k=shape.experts)
    per_expert = shape.tokens * (1 if dense else shape.top_k / shape.experts)
    fp8 = loops == ("fp8", "fp8")
    if dense:
        path, rows = "dense", min(max(power_of_2(shape.tokens), 16), 128)
    elif shape.tokens <= (32 if fp8 else 16) and shape.top_k <= 16:
        path, rows = "unsorted", max(power_of_2(shape.tokens), 16)
    elif fp8:
        path, rows = "sorted", 16 if per_expert <= 12 else 64 if per_expert <= 96 else 128
    else:
        path = "sorted"
        rows = 16 if per_expert <= 12 else 32 if per_expert <= 24 else 64 if per_expert <= 200 else 256
    if shape.itemsize == 4 and not fp8:
        rows = min(rows, 32)
    elif card.capability != 90 or loops[0] != loops[1]:
        rows = min(rows, 64)

    found = []
    for loop, up in zip(loops, (True, False), strict=True):
        depth = shape.hidden if up else shape.width
        if loop == "fp8":
            tile = _fp8(rows, up, shape, card, path == "sorted")
        elif loop == "unpack":
            tile = _unpack(rows, depth, shape, path == "sorted")
        else:
            tile = fit(Tile(rows, 128, 64, 4, 3), shape, card)
        group = group_of(rows * depth * (1 if loop == "fp8" else 2))
        while loop and _shared_bytes(tile, loop) > card.shared_bytes:
            tile = tile._replace(depth=128) if tile.depth > 128 else tile._replace(stages=tile.stages - 1)
        found.append(tile._replace(group=group))
    programs = cdiv(shape.tokens, rows) * cdiv(shape.hidden, found[1].columns)
    splits = min(power_of_2(cdiv(3 * card.multiprocessors, programs)), shape.experts) if dense else 1
    return Plan(path, found[0], found[1], splits)


def _fp8(rows: int, up: bool, shape: Shape, card: Card, grouped: bool) -> Tile:
    columns, depth = (2 * shape.width, shape.hidden) if up else (shape.hidden, shape.width)
    if rows < 64:  # bound by reading the weights
        if depth < 512:
            return Tile(rows, 128, 128, 4, 3)
        return Tile(rows, 128, 256, 4, 3) if grouped else Tile(rows, 64, 256, 4, 4 if depth >= 4096 else 3)
    if rows == 64 or not grouped:
        return Tile(rows, 128, 128, rows // 16, 3)
    waves = (
        (shape.tokens * shape.top_k // 128 + shape.experts // 2) * cdiv(columns, 256) / card.multiprocessors
    )
    if shape.hidden % 16 or shape.width % 64:  # which need registers for addresses, or for a scale a column
        return Tile(128, 128, 128, 8, 3, half=True)
    if depth > 1024 and waves >= 1 and shape.width % 128 == 0:
        return Tile(128, 256, 128, 8, 4, half=True, chained=False)
    if depth < 512 and not up:  # bound by its stores
        return Tile(128, 128, 128, 8, 4, persistent=True, chained=False)
    return Tile(128, 128, 128, 8, 3, half=True, registers=128)


def _unpack(rows: int, depth: int, shape: Shape, grouped: bool) -> Tile:
    if shape.itemsize == 4:  # fp32 splits its operands in three
        return Tile(rows, 64, 128, 4, 2)
    if rows > 32 or depth < 512:
        return Tile(rows, 128, 128, 8 if rows > 64 else 4, 3, half=grouped and rows == 256)
    # Four programs fit on a multiprocessor. If there are too few for that, each needs more loads in flight.
    return Tile(rows, 4 * rows, 256, 4, 5 if depth >= 4096 and shape.tokens <= 2 else 3)


def _shared_bytes(tile: Tile, loop: str) -> int:
    """At most. Weights that are unpacked leave shared memory a step sooner than the tokens do."""
    if loop == "fp8":
        return tile.stages * (tile.rows + tile.columns) * tile.depth + 1024
    return (tile.stages * 2 * tile.rows + (tile.stages - 1) * tile.columns * 33 // 32) * tile.depth + 1024
