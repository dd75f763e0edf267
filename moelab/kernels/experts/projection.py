"""The host's side of one GEMM: what is decided once for a layer's matrices, and what each call passes."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab._compat import interpreting
from moelab.kernels.device import cdiv, next_power_of_2, properties
from moelab.kernels.experts import grouped, prefetch
from moelab.kernels.experts.blocks import store_rows
from moelab.kernels.experts.dense import dense_down, dense_up
from moelab.kernels.experts.hopper import gemm as hopper_gemm
from moelab.kernels.experts.hopper.buffers import swizzled
from moelab.kernels.experts.tiles import Tile
from moelab.kernels.experts.unsorted import unsorted_gemm
from moelab.kernels.launch import Launcher, Tma, has_pdl, has_tma
from moelab.routing import Routing


class Layout(NamedTuple):
    """The shape, strides and alignment of matrices [E,rows,D]: a cache key that holds no tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # of the address, from 16 bytes

    @property
    def mT(self) -> "Layout":
        (E, rows, D), (first, second, third) = self.shape, self.strides
        return self._replace(shape=torch.Size((E, D, rows)), strides=(first, third, second))

    @property
    def has_tma(self) -> bool:
        outer = (stride * self.dtype.itemsize for stride in self.strides[:2])
        return not self.misalignment and self.strides[2] == 1 and has_tma(self.device, *outer)


@dataclass(frozen=True)
class Config:
    """A GEMM's compile-time constants."""

    BLOCK_N: int  # the accumulator's columns, gate and up together
    BLOCK_OUT: int  # the columns that are left after the activation
    BLOCK_K: int
    EVEN_K: bool  # BLOCK_K divides D
    activation: str  # "" for none
    gate: str  # where the gate rows lie: "first", "interleaved", or "" if there are none
    w_load: str  # "tma", "tma_transposed" or "pointers"
    swap_ab: bool  # compute the transposed product, so that few rows can use wgmma
    fp32: bool  # the input's dtype


class Matrices(NamedTuple):
    """A GEMM's run-time facts about its matrices. Triton 3.6 cannot pass their descriptor in a tuple."""

    N: int  # the output's width
    D: int
    expert_stride: int
    row_stride: int
    column_stride: int
    bias: Tensor | None


@triton.jit
def _store(
    out: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    pid_n: tl.tensor,
    matrices: tl.tuple,
    result: tl.tensor,
    CONFIG: tl.constexpr,
) -> None:
    store_rows(out, rows, mask, pid_n * CONFIG.BLOCK_OUT, matrices.N, result)


class Projection:
    """[rows,D] -> [rows,N] by plain matrices of one `Layout`, with an activation if one is named.

    It holds no tensor. Each method launches the kernel of one path, and returns the result.
    """

    functions: dict[str, Any] = {"MATMUL": grouped.matmul, "STORE": _store}  # noqa: RUF012
    grouped_gemm: Any = grouped.grouped_gemm

    def __init__(
        self,
        w: Layout,
        tile: Tile,
        top_k: int,
        dtype: torch.dtype,
        activation: str = "",
        interleaved: bool = False,
    ) -> None:
        tile = tile._replace(specialized=False) if interpreting() else tile
        gate = "" if activation in ("", "relu2") else "interleaved" if interleaved else "first"
        (self.E, rows, self.D), sides = w.shape, 2 if gate else 1
        self.N, self.n_blocks = rows // sides, cdiv(rows, tile.block_n)
        self.w, self.tile, self.top_k, self.dtype, self.sms = w, tile, top_k, dtype, properties(w.device).sms
        blocks = tile.block_n, tile.block_n // sides, tile.block_k
        w_load, self.w_descriptor = self.describe(gate, *blocks)
        if tile.specialized and w_load == "pointers":  # the plain kernel takes the tile
            self.tile = tile = tile._replace(specialized=False, pdl=False)
        even, fp32 = self.D % tile.block_k == 0, w.dtype == torch.float32
        self.config = Config(*blocks, even, activation, gate, w_load, tile.swap_ab, fp32)
        self.a_block_k, self.a_row_bytes = tile.block_k, self.D * w.dtype.itemsize
        long_rows = w.strides[2] == 1 and w.shape[2] * w.dtype.itemsize * tile.block_n >= prefetch.BYTES.value
        early = bool(activation) and tile.pdl and has_pdl(w.device)
        self.prefetchers = min(2 * self.sms, self.E * self.n_blocks) if early and long_rows else None
        self._grouped = functools.cache(self._bind_grouped)
        self.specialized_gemm: Any = hopper_gemm.launch
        self._unsorted = functools.cache(lambda: self.bind(unsorted_gemm))
        self._dense = functools.cache(lambda: self.bind(dense_up if activation else dense_down))

    def grouped(
        self,
        a: Any,
        order: Tensor | None,
        tiles: Tensor,
        w: Any,
        bias: Tensor | None,
        saved: Tensor | None = None,
    ) -> Any:
        """The sorted path. `a` is x if `order` is given, and otherwise contiguous sorted rows."""
        a, w, matrices, out, result = self.operands(a, w, bias, None if order is None else order.shape[0])
        if self.tile.specialized:
            self.specialized_gemm(self, a, order, tiles, w, matrices, out, saved)
            return result
        launch, programs = self._grouped(order is None), tiles.shape[0] // 4 * self.n_blocks
        a_half, prefetched = a if self.tile.half else None, w if self.prefetchers else None
        launch(programs, a, a_half, order, tiles, w, matrices, out, saved, prefetched, a.stride(0))
        return result

    def unsorted(self, a: Any, ids: Tensor, position: Tensor | None, w: Any, bias: Tensor | None) -> Any:
        """The up projection fills `position`. The down projection gets None, and must be launched next."""
        a, w, matrices, out, result = self.operands(a, w, bias, pairs := ids.numel())
        programs = min(self.E, pairs) * self.n_blocks
        self._unsorted()(programs, a, ids, position, w, matrices, out, a.stride(0), ids.shape[0])
        return result

    def dense_up(self, x: Any, tokens: int, w: Any, bias: Tensor | None) -> Any:
        x, w, matrices, out, result = self.operands(x, w, bias, self.E * tokens)
        programs = cdiv(tokens, self.tile.block_m) * self.n_blocks * self.E
        self._dense()(programs, x, w, matrices, out, x.stride(0), tokens)
        return result

    def dense_down(self, h: Any, routing: Routing, splits: int, w: Any, bias: Tensor | None) -> Tensor:
        """fp32 [T * splits, H]. A small batch fills the GPU only if the sum over experts is split."""
        h, w, matrices, _, _ = self.operands(h, w, bias, 0)
        tokens = routing.ids.shape[0]
        partial = h.new_empty(tokens * splits, self.N, dtype=torch.float32)
        programs = cdiv(tokens, self.tile.block_m) * self.n_blocks * splits
        self._dense()(programs, h, *routing, w, matrices, partial, h.stride(0), tokens, splits)
        return partial

    def operands(self, a: Any, w: Any, bias: Tensor | None, rows: int | None) -> tuple[Any, ...]:
        """The kernel's `a`, `w`, `matrices` and `out`, then the result: `out`, with its scales if quantised.

        `out` has `rows` rows, or by default as many as `a`.
        """
        out = a.new_empty(a.shape[0] if rows is None else rows, self.N, dtype=self.dtype)
        return a, w, Matrices(self.N, self.D, *self.w.strides, bias), out, out  # type: ignore[call-arg,arg-type]

    def bind(self, kernel: Any, tma: dict[str, Tma] | None = None, **more: Any) -> Launcher:
        """Fix `more`, and those of this projection's constants that `kernel` has as parameters."""
        tile, describe = self.tile, swizzled if self.tile.specialized else Tma
        known = dict(
            self.functions, K=self.top_k, BLOCK_TOPK=next_power_of_2(self.top_k), E=self.E,
            n_blocks=self.n_blocks, group_m=tile.group_m, prefetchers=self.prefetchers,
            BLOCK_M=tile.block_m, HALF=tile.half, CONFIG=self.config,
        )  # fmt: skip
        fixed = {key: value for key, value in known.items() if key in kernel.arg_names}
        fixed |= dict(num_warps=tile.num_warps, num_stages=tile.num_stages, maxnreg=tile.maxnreg) | more
        tma = (tma or {}) | (
            {"w": describe(TensorDescriptor, *self.w_descriptor)} if self.w_descriptor else {}
        )
        return Launcher(kernel, self.w.device, tile.pdl, tma, **fixed)

    def _bind_grouped(self, sorted_input: bool) -> Launcher:
        tile, tma = self.tile, {}
        if sorted_input and has_tma(self.w.device, self.a_row_bytes):
            tma["a"] = Tma(TensorDescriptor.from_tensor, [tile.block_m, self.a_block_k])
            if tile.half:
                tma["a_half"] = Tma(TensorDescriptor.from_tensor, [tile.block_m // 2, self.a_block_k])
        return self.bind(self.grouped_gemm, tma)

    def describe(self, gate: str, block_n: int, block_out: int, block_k: int) -> tuple[str, Any]:
        """How the matrices are loaded, and their descriptor's shape, strides and block if they have one."""
        (E, rows, D), strides = self.w.shape, self.w.strides
        if self.w.has_tma:
            if gate != "first":
                return "tma", ([E, rows, D], strides, [1, block_n, block_k])
            if strides[0] == rows * strides[1]:
                halves = [rows // 2 * strides[1], strides[1], 1]
                return "tma", ([2 * E, rows // 2, D], halves, [block_n // block_out, block_out, block_k])
        elif self.w.dtype.itemsize > 1 and self.w.mT.has_tma:
            if gate != "first":
                return "tma_transposed", ([E, D, rows], self.w.mT.strides, [1, block_k, block_n])
            if self.tile.specialized:  # it loads the gate and the up apart
                return "tma_transposed", ([E, D, rows], self.w.mT.strides, [1, block_k, block_out])
        return "pointers", None
