"""The forward pass for quantised matrices on the host. Either projection may also be a plain one."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab._compat import interpreting
from moelab.kernels.device import cdiv, properties
from moelab.kernels.experts.forward import layout_of, packed, run_projections, shape_of
from moelab.kernels.experts.projection import Config, Layout, Projection
from moelab.kernels.experts.tiles import Tile, Tiling
from moelab.kernels.launch import cached
from moelab.kernels.quantized import gemm, hopper_fp8, hopper_unpack
from moelab.kernels.quantized.codes import SCALE_KINDS, as_bytes, has_fp8
from moelab.kernels.quantized.tiles import LOOPS, quantized_tiling
from moelab.kernels.quantized.tokens import encode_rows, widen_rows
from moelab.quantized import Quantized
from moelab.quantized.formats import FORMATS
from moelab.routing import Routing
from moelab.weights import ExpertWeights


class Recipe(NamedTuple):
    """The cache key for one projection's matrices. Plain ones use the defaults."""

    values: Layout
    format: str = ""
    input_format: str | None = None
    global_scales: int = 0  # for each matrix


@dataclass(frozen=True)
class QuantizedConfig(Config):
    loop: str
    D: int  # a constant, so that the compiler knows how rows of values and of scales are aligned
    bits: int
    block: int
    scale_kind: str
    global_scales: int
    native: bool  # the loop may use the GPU's own instructions for its numbers
    out_format: str  # how the activations are stored: "" for plainly, "permuted", "fp8" or "fp8_block"
    wait: bool  # "unpack": each step waits for its product
    EVEN_N: bool  # BLOCK_N divides the matrices' height
    pieces: int  # "fp8": the products in a step
    uniform: bool  # "fp8": a piece's gate rows lie in one block, and so do its up rows


class QuantizedMatrices(NamedTuple):
    N: int
    D: int
    expert_stride: int
    row_stride: int
    bias: Tensor | None
    block_scales: Tensor | None
    global_scales: Tensor | None
    a_scales: Tensor | None  # the input's block scales
    a_global_scale: Tensor | None
    out_scales: Tensor | None  # of an FP8 result: the block scales to write, or the global scale to read


class Prepared(NamedTuple):
    """Rows in the form that a projection's loop takes."""

    values: Tensor
    scales: Tensor | None = None  # block scales
    next_scale: Tensor | None = None  # the next projection's static input scale


class QuantizedProjection(Projection):
    functions = {"MATMUL": gemm.matmul, "STORE": gemm.store}  # noqa: RUF012
    grouped_gemm = gemm.quantized_gemm

    def __init__(
        self,
        w: Recipe,
        tile: Tile,
        top_k: int,
        x: torch.dtype,
        out: tuple[torch.dtype, str],
        *activation: Any,
    ) -> None:
        """`x` is the layer's dtype. `out` is the result's dtype and `out_format`."""
        super().__init__(w.values, tile, top_k, out[0], *activation)
        form, rows, device, base = FORMATS[w.format], w.values.shape[1], w.values.device, self.config
        self.recipe, self.D, fp8 = w, self.D * 8 // form.bits, LOOPS[w.format] == "fp8"
        swap_ab, pieces, fp32 = fp8 and tile.block_m < 64, 1, False
        if fp8:
            pieces = 2 if tile.block_n > 128 or tile.maxnreg or (base.gate == "first" and not swap_ab) else 1
            loaded = tile.block_n if tile.specialized else tile.block_n // pieces
            w_load, self.w_descriptor = self.describe(base.gate, loaded, base.BLOCK_OUT, 128)
            native, self.a_block_k, self.a_row_bytes = has_fp8(device), 128, self.D
        else:
            w_load, self.w_descriptor, self.a_row_bytes = "pointers", None, 16  # the input is padded
            fp32 = (
                interpreting() if w.input_format else x == torch.float32
            )  # as `widen_rows` leaves the input
            native = not fp32 and not interpreting()
        self.specialized_gemm = hopper_fp8.launch if fp8 else hopper_unpack.launch
        shared: dict[str, Any] = asdict(base) | {"EVEN_K": self.D % tile.block_k == 0, "w_load": w_load}
        shared |= {"swap_ab": swap_ab, "fp32": fp32}
        self.config: Any = QuantizedConfig(
            **shared, loop=LOOPS[w.format], D=self.D, bits=form.bits, block=form.block,
            scale_kind=SCALE_KINDS[form.scale_dtype], global_scales=w.global_scales, native=native,
            out_format=out[1], EVEN_N=rows % tile.block_n == 0,
            wait=native and properties(device).capability == 90, pieces=pieces,
            uniform=base.gate != "first" or rows % tile.block_n == 0,
        )  # fmt: skip

    def prepare(self, a: Tensor, scales: Tensor | None, w: Quantized) -> Prepared:
        """`a` is floats, or values that have been quantised already, with their `scales`."""
        if a.itemsize == 1:
            a, scales = a.contiguous(), scales if scales is None else scales.contiguous()
        elif self.recipe.input_format:
            a, scales = encode_rows(a, self.recipe.input_format, w.input_scale)
        if self.config.loop == "unpack":
            return Prepared(widen_rows(a, scales, self.recipe.format, self.D, self.tile.block_k))
        return Prepared(a if self.config.native else a.view(torch.uint8), scales)

    def operands(self, a: Any, w: Any, bias: Tensor | None, rows: int | None) -> tuple[Any, ...]:
        a, config = a if isinstance(a, Prepared) else self.prepare(a, None, w), self.config
        out = a.values.new_empty(a.values.shape[0] if rows is None else rows, self.N, dtype=self.dtype)
        scales = (
            out.new_empty(len(out), cdiv(self.N, 128), dtype=torch.float32)
            if config.out_format == "fp8_block"
            else None
        )
        matrices = QuantizedMatrices(
            self.N, self.D, self.w.strides[0], self.w.strides[1], bias, as_bytes(w.scales), w.global_scale,
            a.scales, w.input_scale if self.recipe.input_format else None,
            a.next_scale if config.out_format == "fp8" else scales,
        )  # fmt: skip
        values = w.values if config.loop == "fp8" and config.native else as_bytes(w.values)
        return a.values, values, matrices, out, Prepared(out, scales) if config.out_format else out


def forward(
    x: Tensor,
    scales: Tensor | None,
    routing: Routing,
    weights: ExpertWeights,
    dense: bool,
    batch_invariant: bool,
    out: Tensor | None = None,
) -> Tensor:
    """[T,H] in `weights.dtype`. If `gate_up` takes quantised tokens, x has their values."""
    assert weights.dtype is not None
    if not (shape := shape_of(routing, weights, weights.dtype.itemsize)):
        return (
            x.new_empty(len(x), weights.down.shape[1], dtype=weights.dtype) if out is None else out
        ).zero_()
    x, routing, weights = packed(x, routing, weights)
    gate_up, down = _recipe_of(weights.gate_up), _recipe_of(weights.down)
    formats, tma = (gate_up.format, down.format), gate_up.values.has_tma and down.values.has_tma
    tiling = quantized_tiling(
        shape, formats, properties(x.device), batch_invariant, dense, tma and not interpreting()
    )
    first, second = _bind(
        tiling, gate_up, down, shape.top_k, weights.dtype, weights.activation, weights.interleaved
    )
    a: Any = x
    if isinstance(first, QuantizedProjection):
        a = first.prepare(x, scales, weights.gate_up)
        a = a._replace(next_scale=weights.down.input_scale) if first.config.out_format == "fp8" else a
    return run_projections(tiling, first, second, a, routing, weights, out)


def _recipe_of(w: Tensor | Quantized) -> Recipe:
    if isinstance(w, Tensor):
        return Recipe(layout_of(w))
    scales = w.global_scale
    return Recipe(layout_of(w.values), w.format, w.input_format, 0 if scales is None else scales.shape[1])


@cached
def _bind(
    tiling: Tiling,
    gate_up: Recipe,
    down: Recipe,
    top_k: int,
    dtype: torch.dtype,
    activation: str,
    interleaved: bool,
) -> tuple[Projection, Projection]:
    def bind(w: Recipe, tile: Tile, out: tuple[torch.dtype, str], *activation: Any) -> Projection:
        if w.format:
            return QuantizedProjection(w, tile, top_k, dtype, out, *activation)
        return Projection(w.values, tile, top_k, out[0], *activation)

    # Activations that will be quantised are not rounded first. If it can, the up projection prepares them.
    h, tile = (torch.float32 if down.input_format else dtype, ""), tiling.up
    width, sides = down.values.shape[2] * 2, 1 if activation == "relu2" else 2
    # In other tiles, the scattered stores cost more than they save.
    cheap = tile.specialized or tile.block_m <= 32
    if down.format and not down.input_format and cheap and width % tiling.down.block_k == 0:
        h = dtype, "permuted"  # for FP4 weights alone
    elif LOOPS.get(gate_up.format) == LOOPS.get(down.format) == "fp8" and tile.block_n == 128 * sides:
        h = down.values.dtype if has_fp8(down.values.device) else torch.uint8, str(down.input_format)
    return bind(gate_up, tile, h, activation, interleaved), bind(down, tiling.down, (dtype, ""))
