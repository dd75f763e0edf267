"""What several adapters share: a layout, and small kernels that stand in for vLLM's CUDA ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def interleave(gate_up: Tensor) -> Tensor:
    """Rows gate0, up0, gate1, up1, ..."""
    experts, rows, hidden = gate_up.shape
    return gate_up.view(experts, 2, rows // 2, hidden).transpose(1, 2).reshape(experts, rows, hidden)


@triton.jit
def _swiglu(h: tl.tensor, out: tl.tensor, size: tl.tensor, I: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = h + at + at // I * I
    gate, up = tl.load(gates, at < size).to(tl.float32), tl.load(gates + I, at < size).to(tl.float32)
    tl.store(out + at, gate * tl.sigmoid(gate) * up, at < size)


def activate(h: Tensor) -> Tensor:
    """[N,2I] -> [N,I], in place of `silu_and_mul`."""
    out = h.new_empty(len(h), h.shape[1] // 2)
    _swiglu[(triton.cdiv(out.numel(), 1024),)](h, out, out.numel(), out.shape[1], 1024)
    return out


@triton.jit
def _quantize(x: tl.tensor, values: tl.tensor, scales: tl.tensor, blocks: tl.tensor) -> None:
    """16 blocks of 128. It divides exactly, so that ties get the same codes as in the oracle."""
    block = tl.program_id(0).to(tl.int64) * 16 + tl.arange(0, 16)
    at, mask = block[:, None] * 128 + tl.arange(0, 128)[None, :], block < blocks
    wide = tl.load(x + at, mask[:, None]).to(tl.float32)
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(wide), 1), 1e-4), 448.0)
    tl.store(values + at, tl.div_rn(wide, scale[:, None]).to(tl.float8e4nv), mask[:, None])
    tl.store(scales + block, scale, mask)


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """[T,H] -> FP8 values and their scales [T,H/128], in place of `per_token_group_quant_fp8`."""
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // 128, dtype=torch.float32)
    _quantize[(triton.cdiv(scales.numel(), 16),)](x, values, scales, scales.numel())
    return values, scales


def check_blocks(hidden: int, width: int) -> None:
    if hidden % 128 or width % 128:
        raise ValueError(f"this adapter needs H and I to be multiples of 128, got {hidden} and {width}")
