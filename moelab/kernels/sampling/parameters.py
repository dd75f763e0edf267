"""How a kernel reads a parameter that is either one number or a tensor with one entry per row."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.launch import Launcher

SMALLEST, LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max
TINY, HUGE = tl.constexpr(SMALLEST), tl.constexpr(LARGEST)
INF = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


def bind_unfused(kernel: object, device: torch.device, **fixed: Any) -> Launcher:
    """Fused multiply-adds stay off. In a sum across a warp they round differently in each thread, and threads
    that then disagree about a branch deadlock at different barriers."""
    return Launcher(kernel, device, enable_fp_fusion=False, **fixed)


def stride_of(value: float | Tensor | None) -> int:
    return value.stride(0) if isinstance(value, Tensor) and value.ndim else 0


def pack(value: float | Tensor | None) -> tuple[float] | tuple[Tensor, int] | None:
    """A filter as a kernel argument. Numbers travel as fp32, so a new value compiles nothing."""
    if type(value) is float and SMALLEST <= value <= LARGEST:
        return (value,)
    if value is None or isinstance(value, Tensor):
        return None if value is None else (value, stride_of(value))
    return (min(max(float(value), SMALLEST), LARGEST) if value else 0.0,)


@triton.jit
def fetch(pointer: tl.tensor, mask: tl.tensor = None, other: tl.tensor = None) -> tl.tensor:
    """A load that may come before `pdl_wait`. It bypasses L1, which may be stale until then."""
    return tl.load(pointer, mask, other, cache_modifier=".cg")


@triton.jit
def read(parameter: tl.tuple, row: tl.tensor, OFF: tl.constexpr, HIGHEST: tl.constexpr) -> tl.tuple:
    """The row's value in fp32, where what is positive stays so, and whether it is in [0, HIGHEST]."""
    if parameter is None:
        value = tl.full((), OFF, tl.float32)
    elif len(parameter) == 1:
        value = tl.full((), parameter[0], tl.float32)
    else:
        value = fetch(parameter[0] + row * parameter[1])
        if value.dtype != tl.float64:
            value = value.to(tl.float32)
    usable = (value >= 0) & (value <= HIGHEST) & (value < INF)
    return tl.where(value > 0, tl.minimum(tl.maximum(value.to(tl.float32), TINY), HUGE), 0.0), usable


@triton.jit
def scale_of(temperature: tl.tensor) -> tl.tensor:
    """What multiplies a gap between logits to give a power of two. Never 0 or inf, which would make NaNs."""
    return LOG2_E / tl.minimum(tl.maximum(temperature, TINY), 1e37)


@triton.jit
def weigh(z: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """A token's mass, in units of the top token's. The gap is taken first, so a large logit loses nothing."""
    return tl.exp2((z - top) * scale)
