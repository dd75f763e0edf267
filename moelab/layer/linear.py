"""A matrix product in which a row's bits do not depend on the other rows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@torch.library.custom_op("moelab::invariant_linear", mutates_args=())
def invariant_linear(x: Tensor, weight: Tensor) -> Tensor:
    """[T,H] and [E,H] -> [T,E]. BLAS picks its order of summation by shape, so it only ever gets one."""
    rows = 64 if x.is_cuda else 1  # on a CPU the order also depends on a row's place and alignment
    block = x.new_zeros(rows, x.shape[1])
    out = x.new_empty(len(x), len(weight))
    for start in range(0, len(x), rows):
        count = min(rows, len(x) - start)
        block[:count] = x[start : start + count]
        out[start : start + count] = F.linear(block, weight)[:count]
    return out


@invariant_linear.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    x, weight = ctx.saved_tensors
    return grad @ weight, grad.T @ x


invariant_linear.register_autograd(_backward, setup_context=_save)
