"""vLLM's Triton expert GEMMs, with its own CUDA sort and sum, and its sampler."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers import helpers, peer, tuning
from moelab import Quantized
from moelab.bench.contenders import Run

Config = dict[str, int]
TILE_KEYS = "BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages"
FP8_BLOCK = [128, 128]


@functools.cache
def load() -> ModuleType:
    from vllm_parts import moe

    torch.ops.load_library(str(Path(moe.__file__).with_name("_moe_C.so")))
    return moe


def _tables(tokens: int, experts: int, width: int, suffix: str = "") -> list[Config]:
    """The nearest row of each table that vLLM ships for this shape on an H100 or an H200."""
    rows, folder = [], Path(load().__file__).with_name("configs")
    for card in ("H100_80GB_HBM3", "H200"):
        path = folder / f"E={experts},N={width},device_name=NVIDIA_{card}{suffix}.json"
        if path.exists():
            table = {int(m): config for m, config in json.loads(path.read_text()).items() if m.isdigit()}
            rows.append(table[min(table, key=lambda m: abs(m - tokens))])
    return rows


@peer("vllm", "vllm")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    """Tuned over its default tile, its tables' tiles, and three or four that its tuner often picks."""
    moe, (tokens, k), (experts, hidden, width) = load(), ids.shape, down.shape
    ids, weights = ids.int().contiguous(), weights.float().contiguous()

    def make(config: Config) -> Run:
        def run() -> Tensor:  # its fused_experts_impl
            plan = moe._prepare_expert_assignment(
                ids, config, tokens, k, experts, None, ignore_invalid_experts=True
            )
            h, y, out = x.new_empty(tokens, k, 2 * width), x.new_empty(tokens, k, hidden), torch.empty_like(x)
            plain = (config, tl.bfloat16, False, False, False, False, False)
            moe.invoke_fused_moe_triton_kernel(x, gate_up, h, None, None, weights, *plan, False, k, *plain)
            a = helpers.activate(h.view(-1, 2 * width))
            moe.invoke_fused_moe_triton_kernel(a, down, y, None, None, weights, *plan, True, 1, *plain)
            torch.ops._moe_C.moe_sum(y, out, None, None)
            return out

        return run

    rows = tokens * k / experts
    if rows <= 8:
        tiles = [(16, 32, 256, 1, 4, 4), (16, 64, 256, 1, 4, 3), (16, 128, 128, 1, 4, 3)]
    elif rows <= 64:
        tiles = [(32, 128, 128, 1, 4, 3), (64, 128, 64, 1, 4, 3), (64, 256, 64, 1, 8, 4)]
    else:
        tiles = [(128, 256, 64, group, 8, 4) for group in (1, 16)]
        tiles += [(128, 128, 64, 16, 8, 3), (64, 256, 64, 16, 8, 4)]
    configs = [moe.get_default_config(tokens, experts, width, hidden, k, None)]
    configs += _tables(tokens, experts, width) + [dict(zip(TILE_KEYS, tile, strict=True)) for tile in tiles]
    return make(tuning.best("vllm", tuning.sizes(ids, down), make, configs))


@triton.jit
def _swiglu_fp8(
    h: tl.tensor, values: tl.tensor, scales: tl.tensor, blocks: tl.tensor, rows: tl.tensor, I: tl.constexpr
) -> None:
    """SwiGLU on 16 blocks of 128, and their quantising. `rows`, if given, points to how many are in use."""
    block = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    at, mask = block[:, None] * 128 + tl.arange(0, 128)[None, :], block < blocks
    if rows is not None:
        mask = mask & (block < tl.load(rows) * (I // 128))
    gates = h + at + (block // (I // 128) * I)[:, None]
    gate, up = tl.load(gates, mask[:, None]).to(tl.float32), tl.load(gates + I, mask[:, None]).to(tl.float32)
    wide = gate * tl.sigmoid(gate) * up
    scale = tl.maximum(tl.max(tl.abs(wide), 1), 1e-4) / 448
    tl.store(values + at, (wide * (1 / scale)[:, None]).to(tl.float8e4nv), mask[:, None])
    tl.store(scales + block, scale, mask)


@peer("vllm", "vllm", format="fp8_block")
def fp8_block(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor) -> Run:
    """Tuned over its default tile, its tables' tiles, and the default with sorted activations for TMA."""
    moe, (tokens, k), (experts, hidden, width) = load(), ids.shape, down.shape
    ids, weights = ids.int().contiguous(), weights.float().contiguous()
    helpers.check_blocks(hidden, width)

    def run(config: Config, in_order: bool) -> Tensor:
        if in_order:
            plan = moe.moe_align_block_size(ids, config["BLOCK_SIZE_M"], experts, pad_sorted_ids=True)
        else:
            plan = moe._prepare_expert_assignment(
                ids, config, tokens, k, experts, None, ignore_invalid_experts=True
            )

        def gemm(a: Tensor, scales: Tensor, w: Quantized, out: Tensor, last: bool) -> None:
            moe.invoke_fused_moe_triton_kernel(
                a, w.values, out, scales, w.scales, weights, *plan, last, 1 if last else k, config,
                tl.bfloat16, True, False, False, False, False, FP8_BLOCK,
                A_is_sorted=in_order and last, C_is_sorted=in_order and not last,
            )  # fmt: skip

        rows, in_use = (len(plan[0]), plan[2]) if in_order else (tokens * k, None)
        h, y, out = x.new_empty(rows, 1, 2 * width), x.new_empty(tokens, k, hidden), torch.empty_like(x)
        values = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(rows, width // 128, dtype=torch.float32)
        gemm(*helpers.quantize_tokens(x), gate_up, h, last=False)
        _swiglu_fp8[(triton.cdiv(scales.numel(), 16),)](h, values, scales, scales.numel(), in_use, width)
        gemm(values, scales, down, y, last=True)
        torch.ops._moe_C.moe_sum(y, out, None, None)
        return out

    def make(choice: tuple[Config, bool]) -> Run:
        return functools.partial(run, *choice)

    default = moe.get_default_config(tokens, experts, width, hidden, k, "fp8_w8a8", FP8_BLOCK)
    tables = _tables(tokens, experts, width, ",dtype=fp8_w8a8,block_shape=[128,128]")
    choices = [(default, True), *((config, False) for config in (default, *tables))]
    return make(tuning.best("vllm fp8_block", tuning.sizes(ids, down), make, choices))


@peer("vllm", "vllm")
def sample(logits: Tensor, temperature: float, top_k: int, top_p: float, seed: int) -> Callable[[], Any]:
    """Its Gumbel draw. With a filter, first the temperature into a copy, and then its Triton mask."""
    from vllm_parts.gumbel import gumbel_sample
    from vllm_parts.topk_topp import apply_top_k_top_p_triton

    batch, device = len(logits), logits.device
    rows = torch.arange(batch, device=device)
    seeds, temperatures = rows + seed % 2**40 * batch, torch.full((batch,), float(temperature), device=device)
    k = torch.full((batch,), top_k, dtype=torch.int32, device=device) if top_k else None
    p = torch.full((batch,), float(top_p), device=device) if top_p < 1 else None
    if k is None and p is None:
        return lambda: gumbel_sample(logits, rows, temperatures, seeds, rows, True, False)

    def run() -> Tensor:
        masked = apply_top_k_top_p_triton(logits.float() / temperature, k, p, has_topp_only_rows=k is None)
        return gumbel_sample(masked, rows, temperatures, seeds, rows, False, False)

    return run
