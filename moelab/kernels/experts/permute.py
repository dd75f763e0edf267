"""Copy the tokens into expert order, so that a GEMM can read them through TMA.

That pays for the matrices' gradients, unless `hopper/` computes them. Every other GEMM gathers as it loads.
"""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.device import cdiv
from moelab.kernels.launch import bind

BLOCK = 2048


@triton.jit(do_not_specialize=["K", "E"])
def _permute(
    x: tl.tensor,  # [T,H]
    ids: tl.tensor,  # [T,K]
    position: tl.tensor,  # [T,K]: each pair's row in expert order, unset where it has no expert
    out: tl.tensor,  # [pairs,H]
    x_stride: tl.tensor,
    K: tl.tensor,
    E: tl.tensor,
    H: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + token * x_stride + column, column < H)
    for k in range(K):
        expert = tl.load(ids + token * K + k).to(tl.int64)
        if expert >= 0 and expert < E:
            tl.store(out + tl.load(position + token * K + k).to(tl.int64) * H + column, row, column < H)


def permute(x: Tensor, ids: Tensor, position: Tensor, num_experts: int) -> Tensor:
    (tokens, top_k), hidden = ids.shape, x.shape[1]
    out = x.new_empty(tokens * top_k, hidden)
    launch = bind(_permute, x.device, K=top_k, E=num_experts, H=hidden, BLOCK=BLOCK)
    launch((tokens, cdiv(hidden, BLOCK)), x, ids, position, out, x.stride(0))
    return out
