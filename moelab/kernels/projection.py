"""The host's side of `gemm.py`: one projection's arguments, from its matrices and its tile."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab.checks import interpreting
from moelab.kernels.launch import card_of, launch_options
from moelab.kernels.quantized.codes import SCALE_KINDS, as_bytes, has_fp8
from moelab.quantized import Quantized
from moelab.quantized.formats import FORMATS
from moelab.quantized.tiles import loop_of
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
    swapped: bool = False  # the weights are the left operand
    drains: bool = False  # a step waits for its products, which Hopper runs in the background
    loop: str = ""  # for quantised matrices, "fp8" or "unpack". The rest is about those.
    length: int = 0  # D, from which the compiler knows how rows of values and of scales are aligned
    bits: int = 0
    block: int = 0
    scale: str = ""  # the type of the block scales
    runs: int = 0  # of rows, each with a global scale
    native: bool = False  # the loop may use the card's own instructions for its numbers
    full: bool = False  # "unpack": every column of every tile exists
    pieces: int = 1  # "fp8": products a step
    uniform: bool = False  # "fp8": a piece's gate rows lie in one block, and so do its up rows
    emits: str = ""  # activations are stored for the down projection: "shuffled", "fp8" or "fp8_block"


_spec = functools.cache(Spec)


class Scales(NamedTuple):
    blocks: Tensor | None  # of the matrices
    runs: Tensor | None  # their global scales
    tokens: Tensor | None  # the input rows' block scales
    input: Tensor | None  # their static global scale
    result: Tensor | None = None  # of a result that is quantised: its block scales, or else its global scale


class Rows(NamedTuple):
    """A projection's input or its result."""

    values: Tensor
    scales: Tensor | None = None
    ready: bool = False  # stored as the loop for quantised matrices takes them


class Layout(NamedTuple):
    """A projection's run-time arguments, less `w`: Triton 3.6 cannot pass a descriptor in a tuple."""

    width: int  # N
    depth: int  # D
    expert_stride: int
    row_stride: int
    depth_stride: int
    bias: Tensor | None
    scales: Scales | None


def describable(t: Tensor) -> bool:
    """Whether TMA can address `t`. Only Hopper takes that path, since only there has it been measured."""
    *outer, inner = t.stride()
    aligned = t.data_ptr() % 16 == 0 and all(s > 0 and s * t.itemsize % 16 == 0 for s in outer)
    return inner == 1 and aligned and card_of(t.device).capability == 90


def precision_of(t: Tensor) -> str:
    return "" if t.itemsize <= 2 else "ieee" if interpreting() else "bf16x6"


def room_for(count: int, a: Rows, weights: ExpertWeights, up: bool, tile: Tile) -> Rows:
    """For `count` rows of a projection's result. If it can, it stores them as the next one takes them."""
    down, new = weights.down, a.values.new_empty
    if not up or not isinstance(down, Quantized):
        return Rows(new(count, down.shape[2 if up else 1], dtype=weights.dtype))
    width = down.shape[2]
    if down.input_format is None:  # the shuffle scatters the stores, which only a small tile can afford
        return Rows(new(count, width, dtype=weights.dtype), ready=tile.rows <= 32 and width % 256 == 0)
    if loop_of(weights.gate_up) == loop_of(down) == "fp8" and tile.columns == 128 * (1 + weights.gated):
        scales = new(count, cdiv(width, 128), dtype=torch.float32) if down.input_scale is None else None
        return Rows(new(count, width, dtype=a.values.dtype), scales, ready=True)
    return Rows(new(count, width, dtype=torch.float32))  # not rounded before they are quantised


def projection(
    a: Rows, weights: ExpertWeights, up: bool, tile: Tile, result: Rows | None = None
) -> tuple[Any, Layout, int, dict[str, Any]]:
    """The `w` and `layout` for `project`, the number of column blocks, and the launch's options."""
    w, bias = (weights.gate_up, weights.gate_up_bias) if up else (weights.down, weights.down_bias)
    gates = ("interleaved" if weights.interleaved else "first") if up and weights.gated else ""
    _, rows, depth = w.shape
    width, outputs = (rows // 2, tile.columns // 2) if gates else (rows, tile.columns)
    scales, box = None, (tile.columns, tile.depth)
    packed: dict[str, Any] = {"swapped": tile.swapped, "drains": tile.swapped and not interpreting()}
    if isinstance(w, Quantized):
        w, scales, packed = _quantized(a, w, gates, tile)
        box = (tile.columns // packed.get("pieces", 1), 128)
    if result is not None and result.ready:
        packed["emits"] = weights.down.input_format or "shuffled"
        if scales is not None and weights.down.input_format:
            scales = scales._replace(
                result=weights.down.input_scale if result.scales is None else result.scales
            )
    source, handle = ("pointers", w) if packed.get("loop") == "unpack" else _address(w, gates, outputs, *box)
    activation, even = weights.activation if up else "", depth % tile.depth == 0
    spec = _spec(
        tile.columns, outputs, tile.depth, even, activation, gates, source, precision_of(a.values), **packed
    )
    options = {"ROWS": tile.rows, "SPEC": spec, "num_warps": tile.warps, "num_stages": tile.stages}
    if tile.registers:
        options["maxnreg"] = tile.registers
    return (
        handle,
        Layout(width, depth, *w.stride(), bias, scales),  # type: ignore[call-arg]
        cdiv(width, outputs),
        options | launch_options(w.device, tile.chained),
    )


def _address(w: Tensor, gates: str, outputs: int, columns: int, depth: int) -> tuple[str, Any]:
    """How to load `columns` rows of w at a time: the Spec's source, and a descriptor or the tensor."""
    (experts, rows, length), strides = w.shape, w.stride()
    if gates == "first":
        # Seen as [2E,I,H], one load fetches the same columns of the gate and of the up matrix.
        if describable(w) and strides[0] == rows * strides[1]:
            shape, steps = [2 * experts, rows // 2, length], [rows // 2 * strides[1], strides[1], 1]
            return "descriptor", TensorDescriptor(w, shape, steps, [columns // outputs, outputs, depth])
    elif describable(w):
        return "descriptor", TensorDescriptor.from_tensor(w, [1, columns, depth])
    elif describable(w.mT) and w.itemsize > 1:
        return "transposed", TensorDescriptor.from_tensor(w.mT, [1, depth, columns])
    return "pointers", w


def _quantized(a: Rows, w: Quantized, gates: str, tile: Tile) -> tuple[Any, Scales, dict[str, Any]]:
    """The values, the scales, and the fields of the Spec that only quantised matrices have."""
    form, loop, (_, rows, length), runs = FORMATS[w.format], loop_of(w), w.shape, w.global_scale
    packed = {"loop": loop, "length": length, "runs": 0 if runs is None else runs.shape[1]}
    if loop == "fp8":
        native, swapped = has_fp8(w.device), tile.rows < 64
        pieces = 2 if tile.columns > 128 or tile.registers or (gates == "first" and not swapped) else 1
        uniform = gates != "first" or rows % tile.columns == 0
        packed |= {"native": native, "swapped": swapped, "pieces": pieces, "uniform": uniform}
    else:
        native = a.values.itemsize == 2 and not interpreting()
        packed |= {
            "native": native,
            "drains": native and card_of(w.device).capability == 90,
            "full": rows % tile.columns == 0,
            "bits": form.bits,
            "block": form.block,
            "scale": SCALE_KINDS[form.scale_dtype],
        }
    scales = Scales(as_bytes(w.scales), runs, a.scales, w.input_scale if w.input_format else None)
    return w.values if loop == "fp8" and native else as_bytes(w.values), scales, packed
