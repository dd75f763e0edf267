"""How the expert kernels cut up their work: pure functions of the shape and the card.

The rules were fitted on an H100 to nine models' shapes, from 1 to 8192 tokens. The token count only
selects among a few tiles, so a model compiles a bounded number of kernels, and nothing is autotuned.
"""

import functools
from typing import NamedTuple


class Card(NamedTuple):
    capability: int  # 80 for an A100, 90 for an H100
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may have


H100 = Card(90, 132, 232448)
INTERPRETER = H100._replace(multiprocessors=2)  # takes Hopper's paths, so that a CPU can test them
L2_SHARE = 20 << 20  # bytes that can be counted on to stay in L2 while the other operand streams by


class Shape(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    width: int
    itemsize: int = 2


class Tile(NamedTuple):
    """One program's share of a matrix product, and how it is compiled."""

    rows: int
    columns: int  # of the accumulator, so gate and up count separately
    depth: int
    warps: int
    stages: int
    group: int = 1  # up to this many of an expert's row tiles run side by side, sharing weights through L2
    half: bool = False  # an expert's last tile is half as high if its rows fit
    persistent: bool = False  # one program a multiprocessor loops over the tiles
    chained: bool = True  # may start while the kernel before it drains
    swapped: bool = False  # the weights are the left operand, since Hopper's best product needs 64 rows there
    registers: int | None = None  # a thread's limit, so that two programs fit on a multiprocessor


class Plan(NamedTuple):
    path: str  # "matvec", "unsorted", "sorted" or "dense"
    up: Tile
    down: Tile
    splits: int = 1  # dense only: the parts into which the sum over experts is cut
    permute: bool = False  # sorted only: copy x into expert order first, and do not gather it in the load


class BackwardPlan(NamedTuple):
    up: Tile  # the forward's projection, if its result was not kept
    back: Tile  # the output's gradient through `down`
    input: Tile  # the pre-activations' gradient through `gate_up`
    outer: Tile  # the matrices' gradients. Its rows and columns are a matrix's, and its depth counts pairs.


# triton.cdiv and triton.next_power_of_2 cost microseconds a call on the host.
def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.lru_cache(maxsize=1024)
def plan_grouped(
    shape: Shape, card: Card, batch_invariant: bool = False, rows_contiguous: bool = True
) -> Plan:
    """`rows_contiguous` is false for transposed weights, which the matrix-vector kernels would read badly."""
    if batch_invariant or shape.top_k > 16 or shape.tokens > 64:
        return plan_sorted(shape, card, batch_invariant)
    if rows_contiguous and shape.tokens <= (2 if shape.experts >= 16 else 1):
        warps = 8 if shape.width > 256 else 4
        depth = min(256 * warps // power_of_2(shape.top_k), power_of_2(shape.width))
        columns = 64 if card == INTERPRETER else 1  # it takes milliseconds to start a program
        up = Tile(1, 2 * columns, min(1024, power_of_2(shape.hidden)), 4, 1)
        return Plan("matvec", up, Tile(1, columns, depth, warps, 1))
    rows = max(power_of_2(shape.tokens), 16)
    up, down = (fit(_unsorted(rows, depth, card), shape, card) for depth in (shape.hidden, shape.width))
    return Plan("unsorted", up, down)


@functools.lru_cache(maxsize=1024)
def plan_sorted(shape: Shape, card: Card, batch_invariant: bool = False) -> Plan:
    if batch_invariant:  # one path and one tile, so one order of summation
        tile = fit(Tile(64, 128, 64, 4, 4, group=8), shape, card)
        return Plan("sorted", tile, tile)
    up = fit(_sorted(shape, card, 2 * shape.width, shape.hidden), shape, card)
    down = fit(_sorted(shape, card, shape.hidden, shape.width), shape, card)
    if down.persistent and shape.width < 512:  # bound by its stores: trade a stage for a larger store buffer
        down = down._replace(stages=3)
    permute = up.persistent and shape.width >= 8192 and shape.tokens * shape.top_k > 600 * shape.experts
    return Plan("sorted", up, down, permute=permute)


@functools.lru_cache(maxsize=1024)
def plan_backward(shape: Shape, card: Card, batch_invariant: bool = False) -> BackwardPlan:
    up = back = to_input = plan_sorted(shape, card, batch_invariant).up
    if not batch_invariant:
        back = fit(_sorted(shape, card, shape.width, shape.hidden), shape, card)
        to_input = fit(_sorted(shape, card, shape.hidden, 2 * shape.width), shape, card)
    outer = Tile(128, 128, 64, 8, 3, group=32)
    if _wide(shape, card) and shape.experts * shape.hidden * shape.width >= 128 * 256 * card.multiprocessors:
        outer = Tile(128, 256, 64, 8, 4, group=32, persistent=True, chained=False)
    return BackwardPlan(up, back._replace(half=False, persistent=False), to_input, fit(outer, shape, card))


@functools.lru_cache(maxsize=1024)
def plan_dense(shape: Shape, card: Card, batch_invariant: bool = False) -> Plan:
    tokens = 64 if batch_invariant else shape.tokens
    if tokens <= 64:
        up, down = _streaming(max(power_of_2(tokens), 16), shape.hidden), Tile(64, 128, 64, 4, 3)
    else:
        up, down = Tile(128, 256 if card.capability == 90 else 128, 64, 8, 4), Tile(128, 128, 64, 8, 4)
    up, down = fit(up, shape, card), fit(down, shape, card)
    programs = cdiv(tokens, down.rows) * cdiv(shape.hidden, down.columns)
    return Plan(
        "dense", up, down, min(power_of_2(cdiv(3 * card.multiprocessors // 2, programs)), shape.experts)
    )


def _streaming(rows: int, depth: int) -> Tile:
    """For a product that waits on its weights: narrow, for many programs, and deep, for long reads."""
    if depth < 512:
        return Tile(rows, 128, 128 if rows < 64 else 64, 4, 3)
    return Tile(rows, 64, 256 if rows < 64 else 128, 4, 3)


def _unsorted(rows: int, depth: int, card: Card) -> Tile:
    if card.capability == 90 and rows == 32 and depth >= 512:
        return Tile(rows, 64, 128, 4, 4, swapped=True)
    return _streaming(rows, depth)


def _sorted(shape: Shape, card: Card, columns: int, depth: int) -> Tile:
    """The tile for a projection from `depth` to `columns`. Its height must not depend on those two."""
    pairs = shape.tokens * shape.top_k
    per_expert = pairs / shape.experts
    group = group_of(128 * depth * shape.itemsize)
    if per_expert <= 24:
        return _streaming(64, depth)._replace(group=group)
    wide = _wide(shape, card)
    waves = (pairs // 128 + shape.experts // 2) * cdiv(columns, 256) / card.multiprocessors  # of wide tiles
    # An early start saves the wide tile a microsecond or two, and can cost it a hundred.
    if wide and per_expert > 160 and waves >= 1.5:
        return Tile(128, 256, 64, 8, 4, group, persistent=True, chained=False)
    if wide and per_expert > 100 and depth >= 8192 and 1 <= waves < 2:  # long jobs leave a ragged last wave
        return Tile(128, 128, 128, 8, 3, group, half=True)
    if wide and per_expert > 100 and depth > 1024 and waves >= 1:
        return Tile(128, 256, 64, 8, 4, group, half=True, chained=False)
    if waves < 0.4:  # a small layer needs narrow tiles to fill the card
        return Tile(128, 64, 64, 4, 4, group, half=True)
    return Tile(128, 128, 64, 8, 3, group, half=True)


def group_of(tile_bytes: int) -> int:
    """How many row tiles with this much input run side by side: those whose inputs stay in L2, or 8."""
    return max(L2_SHARE // tile_bytes, 8)


def _wide(shape: Shape, card: Card) -> bool:
    """The wide tile has room for nothing but 16-byte asynchronous loads, which need aligned rows."""
    return card.capability == 90 and shape.itemsize == 2 and shape.hidden % 16 == shape.width % 16 == 0


def fit(tile: Tile, shape: Shape, card: Card) -> Tile:
    """Shrink a tile meant for 16-bit numbers on an H100 until it suits this dtype and card."""
    if shape.itemsize == 4:  # fp32 keeps two accumulators and splits its operands in three
        return Tile(min(tile.rows, 64), 64, 32, 4, 3, tile.group)
    while tile.stages * (tile.rows + tile.columns) * tile.depth * shape.itemsize > card.shared_bytes:
        tile = tile._replace(depth=tile.depth // 2)
    return tile
