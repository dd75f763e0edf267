"""OpenAI's triton_kernels, as vLLM vendors it, in bf16 and on MXFP4 matrices."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from benchmarks.peers import peer, tuning
from benchmarks.peers.helpers import interleave
from moelab import Quantized
from moelab.bench.contenders import Run


@triton.jit(repr=lambda _: "_swiglu")
def _plain_swiglu(h, alpha):  # noqa: ANN001, ANN202 (it is compiled into their kernel)
    """Its own swiglu_fn is gpt-oss's, with (up + 1)."""
    gate, up = tl.split(tl.reshape(h, (h.shape[0], h.shape[1] // 2, 2)))
    gate = gate.to(tl.float32)
    return gate / (1 + tl.exp(-alpha * gate)) * up.to(tl.float32)


def _make(
    x: Tensor, w1: Any, w2: Any, ids: Tensor, weights: Tensor, flags: dict, precision: tuple = (None, None)
) -> Run:
    from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.routing import routing_from_bitmatrix
    from triton_kernels.tensor import Bitmatrix
    from vllm_parts.moe import pack_bitmatrix

    (tokens, k), experts = ids.shape, w1.shape[0]
    act = FusedActivation(FnSpecs("plain_swiglu", _plain_swiglu, ("alpha",)), (1.0,), 2)
    ids, weights = ids.to(torch.int16).contiguous(), weights.float().contiguous()
    words, grid = triton.cdiv(experts, 32), (triton.cdiv(tokens, 32),)

    def run() -> Tensor:  # vLLM's make_routing_data, without its casts and with a smaller tile
        opt_flags.reset_opt_flags_constraints()
        opt_flags.update_opt_flags_constraints(flags)
        bits = torch.empty((tokens, words), dtype=torch.uint32, device=x.device)
        pack_bitmatrix[grid](bits, ids, tokens, words, k, BLOCK_SIZE_M=32, BLOCK_SIZE_K=32)
        bits = Bitmatrix(bits, shape=[tokens, words * 32], shape_max=[tokens, None], scratchpad=None)
        plan, gather, scatter = routing_from_bitmatrix(bits, weights, ids, experts, k)
        a = matmul_ogs(
            x, w1, None, plan, gather_indx=gather, precision_config=precision[0], fused_activation=act
        )
        return matmul_ogs(
            a, w2, None, plan, scatter_indx=scatter, precision_config=precision[1], gammas=plan.gate_scal
        )

    return run


@peer("triton_kernels", "triton_kernels")
def experts(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Run:
    """Tuned over its own rules, its kernel that is not persistent, and at middling T a tile of 64."""
    w1, plain = interleave(gate_up).mT, {"is_persistent": False, "split_k": 1}
    choices = [{}, plain]
    if 8 < ids.numel() / len(down) <= 64:
        choices += [{"block_m": 64}, {"block_m": 64, **plain}]

    def make(flags: dict) -> Run:
        return _make(x, w1, down.mT, ids, weights, flags)

    return make(tuning.best("triton_kernels", tuning.sizes(ids, down), make, choices))


@peer("triton_kernels", "triton_kernels", format="mxfp4")
def mxfp4(x: Tensor, gate_up: Quantized, down: Quantized, ids: Tensor, weights: Tensor) -> Run:
    """In its Hopper layout, for 8 warps or 4. Transposed, moelab's bytes are its `downcast_to_mxfp`'s."""
    from triton_kernels.matmul_ogs import PrecisionConfig
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    def swizzle_values(values: Tensor) -> Any:
        kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        return convert_layout(wrap_torch_tensor(values.mT, dtype=FP4), kind, **options)

    def swizzle_scales(scales: Tensor, warps: int) -> Any:
        kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
        return PrecisionConfig(weight_scale=convert_layout(wrap_torch_tensor(scales.mT), kind, **options))

    w1, w2 = swizzle_values(interleave(gate_up.values)), swizzle_values(down.values)

    def make(warps: int) -> Run:
        precision = swizzle_scales(interleave(gate_up.scales), warps), swizzle_scales(down.scales, warps)
        return _make(x, w1, w2, ids, weights, {"split_k": 1}, precision)

    return make(tuning.best("triton_kernels mxfp4", tuning.sizes(ids, down), make, [8, 4]))
