"""The choice between a kernel and its twin."""

import warnings

import torch
from torch import Tensor

from moelab.checks import check_choice, why_not_triton

BACKENDS = ("auto", "reference", "triton")


def use_kernel(backend: str, name: str, tensor: Tensor, task: str, obstacle: str | None = None) -> bool:
    """`obstacle` is the caller's own reason, if it has one, why its kernel cannot run."""
    check_choice("backend", backend, BACKENDS)
    if backend == "reference" or (backend == "auto" and not tensor.is_cuda):
        return False
    reason = obstacle or why_not_triton(tensor.device)
    if tensor.dtype == torch.float64:
        reason = f"the kernel takes fp32, fp16 and bf16, and {name} is float64"
    if reason is not None and backend == "triton":
        raise ValueError(f"backend 'triton' cannot run this call: {reason}")
    if reason is not None and not torch.compiler.is_compiling():
        warnings.warn(f"moelab is {task} with its reference backend: {reason}", stacklevel=3)
    return reason is None
