"""DeepGEMM's grouped GEMMs, between vLLM's permute and its gather. They choose their own tiles."""

import functools

import torch
from torch import Tensor

from benchmarks.peers import helpers, peer
from moelab import Quantized
from moelab.bench.contenders import Run


@peer("deepgemm", "deepgemm", "vllm")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    """vLLM has no such path in bf16: its FP8 permute moves the rows, beside one unused scale a row."""
    import deep_gemm
    from vllm_parts import dg

    (experts, hidden, width), ids, weights = down.shape, ids.int().contiguous(), weights.float().contiguous()
    unused = torch.ones(len(x), 1, device=x.device)
    gemm = functools.partial(deep_gemm.m_grouped_bf16_gemm_nt_contiguous, use_psum_layout=True)

    def run() -> Tensor:
        rows, _, ends, back, _ = dg.deepgemm_moe_permute(
            x, unused, ids, experts, None, None, block_size=hidden, use_psum_layout=True
        )
        h, y, out = x.new_empty(len(rows), 2 * width), x.new_empty(len(rows), hidden), torch.empty_like(x)
        gemm(rows, gate_up, h, ends)
        gemm(helpers.activate(h), down, y, ends)
        dg.ep_gather(y, ids, weights, back, None, out)
        return out

    return run


@peer("deepgemm", "deepgemm", "vllm", format="fp8_block")
def fp8_block(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor) -> Run:
    """As vLLM's DeepGemmExperts.apply."""
    import deep_gemm
    from vllm_parts import dg

    (experts, hidden, width), ids, weights = down.shape, ids.int().contiguous(), weights.float().contiguous()
    helpers.check_blocks(hidden, width)
    w1, w2 = (gate_up.values, gate_up.scales), (down.values, down.scales)
    gemm = functools.partial(
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous, disable_ue8m0_cast=True, use_psum_layout=True
    )

    def run() -> Tensor:
        values, scales, ends, back, _ = dg.deepgemm_moe_permute(
            *helpers.quantize_tokens(x), ids, experts, None, None, use_psum_layout=True
        )
        h, y, out = x.new_empty(len(values), 2 * width), x.new_empty(len(values), hidden), torch.empty_like(x)
        gemm((values, scales), w1, h, ends)
        a = dg.silu_mul_per_token_group_quant_fp8_colmajor(
            h, use_ue8m0=False, expert_ends=ends, expert_alignment=128
        )
        gemm(a, w2, y, ends)
        dg.ep_gather(y, ids, weights, back, None, out)
        return out

    return run
