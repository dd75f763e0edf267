"""One tile of one expert's projection: the inner loop that the sorted, unsorted and dense kernels share.

A projection takes rows of depth D to rows of width N. The up projection ends in the activation, so its
accumulator holds a gate and an up column for each output column. The weights are read where they lie,
through a TMA descriptor when the card and their strides allow one, and through pointers otherwise.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.checks import interpreting
from moelab.kernels.activation import activate
from moelab.kernels.launch import card_of, launch_options
from moelab.tiles import Tile, cdiv
from moelab.weights import ExpertWeights


@dataclass(frozen=True)
class Spec:
    """What is fixed when a projection is compiled."""

    columns: int  # of the accumulator
    outputs: int  # columns that are left after the activation
    depth: int
    even: bool  # `depth` divides D
    activation: str  # "" for the down projection
    gates: str  # where the gate rows lie: "first", "interleaved", or "" if there are none
    source: str  # "descriptor", "transposed" (a descriptor whose rows run along N) or "pointers"
    precision: str  # how fp32 is multiplied; "" for 16-bit numbers


_spec = functools.cache(Spec)


class Layout(NamedTuple):
    """A projection's run-time arguments, less `w`: Triton 3.6 cannot pass a descriptor in a tuple."""

    width: int  # N
    depth: int  # D
    expert_stride: int
    row_stride: int
    depth_stride: int
    bias: Tensor | None


@triton.jit
def project(
    a: tl.tensor,  # pointers to the start of each of the ROWS input rows, or a descriptor
    first: tl.tensor,  # with a descriptor, the first input row; otherwise None
    live: tl.tensor,  # [ROWS]: which rows to read
    w: tl.tensor,  # the experts' matrices: a pointer or a descriptor
    layout: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The [ROWS, SPEC.outputs] tile at column block `block`. Columns past N hold junk."""
    gate, up = gate_and_up(multiply(a, first, live, w, layout, expert, block, ROWS, SPEC), SPEC)
    return activated(gate, up, SPEC)


@triton.jit
def multiply(
    a: tl.tensor,
    first: tl.tensor,
    live: tl.tensor,
    w: tl.tensor,
    layout: tl.tuple,
    expert: tl.tensor,
    block: tl.tensor,
    ROWS: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """`project` up to the activation: the [ROWS, SPEC.columns] accumulator, with the bias."""
    N, D, expert_stride, row_stride, depth_stride, bias = layout
    COLUMNS: tl.constexpr = SPEC.columns
    OUTPUTS: tl.constexpr = SPEC.outputs
    DEPTH: tl.constexpr = SPEC.depth
    PRECISION: tl.constexpr = SPEC.precision
    lane, d = tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    weight_rows = N * (COLUMNS // OUTPUTS)
    if SPEC.gates == "first":
        column = block * OUTPUTS + lane % OUTPUTS
        row, inside = lane // OUTPUTS * N + column, column < N
    else:
        row = block * COLUMNS + lane
        inside = row < weight_rows
    if first is None:
        a = a[:, None] + d[None, :]
    if SPEC.source == "pointers":
        w += expert.to(tl.int64) * expert_stride + row.to(tl.int64)[None, :] * row_stride

    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    excess = tl.zeros([ROWS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(D, DEPTH)):
        base = step * DEPTH
        within = tl.full([DEPTH], True, tl.int1) if SPEC.even else base + d < D
        if first is None:
            left = tl.load(a + base, live[:, None] & within[None, :], 0.0)
        else:
            left = a.load([first, base])
        if SPEC.source == "pointers":
            offset = (base + d).to(tl.int64)[:, None] * depth_stride
            right = tl.load(w + offset, within[:, None] & inside[None, :], 0.0)
        elif SPEC.source == "transposed":
            right = w.load([expert, base, block * COLUMNS]).reshape(DEPTH, COLUMNS)
        elif SPEC.gates == "first":
            right = w.load([2 * expert, block * OUTPUTS, base]).reshape(COLUMNS, DEPTH).T
        else:
            right = w.load([expert, block * COLUMNS, base]).reshape(COLUMNS, DEPTH).T
        acc, excess = add_product(left, right, acc, excess, PRECISION)

    if bias is not None:
        acc += tl.load(bias + expert.to(tl.int64) * weight_rows + row, inside, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def add_product(
    left: tl.tensor, right: tl.tensor, acc: tl.tensor, excess: tl.tensor, PRECISION: tl.constexpr
) -> tl.tuple:
    """Add left @ right to `acc`. `excess` starts at zero, and is used for fp32 only."""
    if PRECISION == "":
        acc = tl.dot(left, right, acc)
    else:
        # Six bf16 products make an fp32 one. Tensor cores truncate as they add, so the steps are
        # summed outside them, with Kahan's compensation.
        term = tl.dot(left, right, input_precision=PRECISION) - excess
        total = acc + term
        acc, excess = total, (total - acc) - term
    return acc, excess


@triton.jit
def gate_and_up(acc: tl.tensor, SPEC: tl.constexpr) -> tl.tuple:
    """An accumulator's gate columns and its up columns. Without a gate, both are all of it."""
    if SPEC.gates == "first":
        gate, up = halves(acc)
    elif SPEC.gates == "interleaved":
        gate, up = acc.reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
    else:
        gate, up = acc, acc
    return gate, up


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    ACTIVATION: tl.constexpr = SPEC.activation
    if ACTIVATION != "":
        if SPEC.precision != "":
            gate, up = gate.to(tl.float64), up.to(tl.float64)
        gate = activate(gate, up, ACTIVATION)
    return gate


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The left and the right half of a tile's columns."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def strips(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A tile's columns in COUNT equal parts, which is a power of two."""
    if COUNT == 1:
        parts = (tile,)
    else:
        left, right = halves(tile)
        parts = strips(left, COUNT // 2) + strips(right, COUNT // 2)
    return parts


@triton.jit
def store_rows(
    out: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first_column: tl.tensor,
    N: tl.tensor,
    tile: tl.tensor,
    stride: tl.tensor = None,  # of the rows, if it is not N
) -> None:
    column = first_column + tl.arange(0, tile.shape[1])[None, :]
    start = rows.to(tl.int64)[:, None] * (N if stride is None else stride)
    tl.store(out + start + column, tile, live[:, None] & (column < N))


def describable(t: Tensor) -> bool:
    """Whether TMA can address `t`. Only Hopper takes that path, since only there has it been measured."""
    *outer, inner = t.stride()
    aligned = t.data_ptr() % 16 == 0 and all(s > 0 and s * t.itemsize % 16 == 0 for s in outer)
    return inner == 1 and aligned and card_of(t.device).capability == 90


def precision_of(t: Tensor) -> str:
    return "" if t.itemsize == 2 else "ieee" if interpreting() else "bf16x6"


def projection(weights: ExpertWeights, up: bool, tile: Tile) -> tuple[Any, Layout, int, dict[str, Any]]:
    """The `w` and `layout` for `project`, the number of column blocks, and the launch's options."""
    w, bias = (weights.gate_up, weights.gate_up_bias) if up else (weights.down, weights.down_bias)
    gates = ("interleaved" if weights.interleaved else "first") if up and weights.gated else ""
    (experts, rows, depth), strides = w.shape, w.stride()
    width, outputs = (rows // 2, tile.columns // 2) if gates else (rows, tile.columns)
    source, handle = "pointers", w
    if gates == "first":
        # Seen as [2E,I,H], one load fetches the same columns of the gate and of the up matrix.
        if describable(w) and strides[0] == rows * strides[1]:
            shape, steps = [2 * experts, width, depth], [width * strides[1], strides[1], 1]
            source, handle = "descriptor", TensorDescriptor(w, shape, steps, [2, outputs, tile.depth])
    elif describable(w):
        source, handle = "descriptor", TensorDescriptor.from_tensor(w, [1, tile.columns, tile.depth])
    elif describable(w.mT):
        source, handle = "transposed", TensorDescriptor.from_tensor(w.mT, [1, tile.depth, tile.columns])
    activation = weights.activation if up else ""
    spec = _spec(
        tile.columns, outputs, tile.depth, depth % tile.depth == 0, activation, gates, source, precision_of(w)
    )
    options = {"ROWS": tile.rows, "SPEC": spec, "num_warps": tile.warps, "num_stages": tile.stages}
    return (
        handle,
        Layout(width, depth, strides[0], strides[1], strides[2], bias),
        cdiv(width, outputs),
        options | launch_options(w.device, tile.chained),
    )
