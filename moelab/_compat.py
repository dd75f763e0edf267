"""Every use of a private name of torch, Triton or transformers. Each has a test in tests/test_compat.py."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

# torch

# `torch.cuda.current_device()` and `current_stream()` cost microseconds. CPU builds have neither of these.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of torch._dynamo and so of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def transforming() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is on. Neither sees into an op."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def tracing() -> bool:
    """Whether the compiler or a dispatch mode is watching. Those see ops, but no raw kernel."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def compiler_loaded() -> bool:
    """Whether `torch.compile` may have been used. Loading the compiler also loads Triton."""
    return "torch._dynamo" in sys.modules


def view_base(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `view` is a view of."""
    return view._base


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """torch's grouped GEMM: the rows from `offs[i - 1]` to `offs[i]` are multiplied by `matrices[i]`."""
    return torch._grouped_mm(rows, matrices, offs=offs)


def abandon_capture(pool: Any) -> None:
    """Stop allocating from a CUDA graph's pool, which torch goes on doing after a failed capture."""
    with contextlib.suppress(RuntimeError):  # torch had stopped already
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


# Triton


@constant_when_compiled
def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter. Triton settles that when it is first imported."""
    if sys.modules.get("triton") is not None:
        return type(sys.modules["triton"].language.sum).__name__ == "InterpretedFunction"
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_specializer() -> Callable[[tuple[Any, ...], bool, bool, bool], Any]:
    """(arguments, as constant pointers, by value, by alignment) -> the key of the variant that they need."""
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    return functools.partial(native_specialize_impl, BaseBackend)


def triton_entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`run` and `handles`, for `run(*grid, stream, *handles, *arguments)`. It skips Triton's launch hooks."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


# transformers


def experts_implementation(config: Any) -> Any:
    """The name of the function that computes a model's experts, such as "grouped_mm"."""
    return config._experts_implementation
