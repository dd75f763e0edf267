"""FlashInfer's Hopper experts, written in the CuTe DSL."""

import functools
from types import ModuleType

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers import peer, tuning, vllm
from moelab.bench.contenders import Run

# The tile's M; the first GEMM's N and swizzle; the second's N, cluster, and whether it runs along M.
Tactic = tuple[int, int, int, int, int, bool]


@triton.jit
def _tile_limits(
    rows: tl.tensor,
    padded: tl.tensor,
    limits: tl.tensor,
    tiles: tl.tensor,
    pairs: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """From vLLM's sorted and padded pairs: where each tile's real rows end, and the number of tiles."""
    tile = tl.program_id(0)
    real = tl.load(rows + tile * TILE + tl.arange(0, TILE)) < pairs
    tl.store(limits + tile, tile * TILE + tl.sum(real.to(tl.int32)))
    if tile == 0:
        tl.store(tiles, tl.load(padded) // TILE)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    """Only one: torch's pool would in time hand out the stream that graphs are captured on."""
    return torch.cuda.Stream()


@functools.cache
def _gemms() -> tuple[ModuleType, ModuleType]:
    """They are written for CuTe DSL 4.8, and SonicMoE pins 4.4.2: supply the names that moved."""
    from cutlass.cute import nvgpu

    if not hasattr(nvgpu, "LoadCacheMode"):
        nvgpu.LoadCacheMode = nvgpu.cpasync.LoadCacheMode
    if not hasattr(nvgpu, "OperandMajorMode"):
        nvgpu.OperandMajorMode = nvgpu.warpgroup.OperandMajorMode
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as first
    from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as second

    return first, second


@peer("flashinfer", "flashinfer", "cute_dsl")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    """As by default, the second GEMM adds into the output in bf16, in no fixed order."""
    first, second = _gemms()
    moe, (tokens, k), (experts, _, width) = vllm.load(), ids.shape, down.shape
    w1, side = first.interleave_up_gate_sm90(gate_up), _side_stream()
    ids, weights, size = ids.int().contiguous(), weights.float().contiguous(), tuning.sizes(ids, down)

    def make(tactic: Tactic) -> Run:
        m, n1, swizzle, n2, cluster, along_m = tactic

        def run() -> Tensor:  # its _moe_core_impl, whose moe_sort needs downloaded headers
            rows, owners, padded = moe.moe_align_block_size(ids, m, experts, pad_sorted_ids=True)
            limits, tiles, out = torch.empty_like(owners), torch.empty_like(padded), torch.empty_like(x)
            _tile_limits[(len(owners),)](rows, padded, limits, tiles, tokens * k, m, num_warps=1)
            plan, main = (owners, limits, rows, tiles), torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                out.zero_()
            a = first.sm90_contiguous_gather_grouped_gemm_act_fusion(
                x, w1, *plan, topk=k, permuted_m=len(rows), tile_shape_mn=(m, n1), swizzle_size=swizzle
            )
            main.wait_stream(side)
            second.sm90_contiguous_grouped_gemm_finalize_fusion(
                a, down, *plan, weights, out, topk=k, use_fused_finalize=True, tile_shape_mn=(m, n2),
                cluster_shape_mn=(1, cluster), raster_along_m=along_m,
            )  # fmt: skip
            return out

        return run

    if tokens * k / experts <= 48:
        # The second GEMM has no tile of 64 x 256.
        tactics = [(64, n, 1, min(n, 128), 1, False) for n in (64, 128, 256)]
        return make(tuning.best("flashinfer", size, make, tactics))
    ups = [(256, 1), (256, 8), (192 if 2 * width % 192 == 0 else 128, 1)]
    up = tuning.best("flashinfer up", size, lambda own: make((128, *own, 256, 1, False)), ups)
    downs = [(256, 1, False), (256, 2, False), (128, 1, False)] + [(256, 1, True)] * (width <= 384)
    chosen = tuning.best("flashinfer down", size, lambda own: make((128, *up, *own)), downs)
    return make((128, *up, *chosen))
