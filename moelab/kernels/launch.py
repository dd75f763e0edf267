"""How every kernel is launched.

Triton's `kernel[grid](...)` binds its arguments, parses its options and checks its globals on every call,
which takes the host longer than a small kernel takes the GPU. A `Launcher` does that once, and afterwards
calls the compiled kernel directly.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from moelab import _compat
from moelab.kernels.device import properties

cached = functools.lru_cache(maxsize=512)  # for functions of sizes and options, never of tensors
specialize = _compat.triton_specializer()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


class Launcher:
    """A kernel bound to one device, its compile options and its trailing arguments, which are given by name.

    A call gives the grid and the other arguments. Triton compiles a variant for each combination of their
    dtypes, their alignment, and which integers are 1 or multiples of 16. The call looks its variant up.
    `tma` names the tensors that the kernel takes as descriptors.
    """

    def __init__(
        self,
        kernel: Any,
        device: torch.device,
        pdl: bool = True,
        tma: dict[str, "Tma"] | None = None,
        **fixed: Any,
    ) -> None:
        names = kernel.arg_names
        if "PDL" in names:
            fixed["PDL"] = fixed["launch_pdl"] = pdl and has_pdl(device)
        per_call = sum(name not in fixed for name in names)
        self.fixed = tuple(fixed.pop(name) for name in names[per_call:])
        self.options = {"enable_fp_fusion": True, **fixed}  # Triton's default depends on its version
        self.kernel, self.tma = kernel, [(names.index(name), each) for name, each in (tma or {}).items()]
        self.gpu = None if _compat.interpreting() else device.index
        self.variants: dict[Any, tuple[Callable[..., None], tuple[Any, ...], Any]] = {}

    def __call__(self, grid: int | tuple[int, int], *args: Any) -> None:
        gpu = self.gpu
        if gpu is not None and (gpu != _compat.current_gpu() or not _thread.has_context):
            with torch.cuda.device(gpu):
                torch.cuda.set_device(gpu)  # a new thread has no CUDA context, and a TMA descriptor needs one
                _thread.has_context = True
                return self(grid, *args)
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        key, values = specialize(args, False, True, True), list(args)
        for at, describe in self.tma:
            values[at] = describe(values[at])
        if variant := self.variants.get(key):
            run, handles, _ = variant
            run(x, y, 1, _compat.current_stream(gpu), *handles, *values, *self.fixed)
        else:
            compiled = self.kernel[x, y](*values, *self.fixed, **self.options)
            if gpu is not None:  # keep `compiled`: Triton unloads a kernel that nothing refers to
                self.variants[key] = *_compat.triton_entry_point(compiled), compiled


class Tma:
    """Builds a TMA descriptor with `make(tensor, *args)`.

    Triton's slow checks run only when the shape changes, so the caller guarantees alignment and strides.
    """

    def __init__(self, make: Callable[..., TensorDescriptor], *args: Any) -> None:
        self.make, self.args = make, args
        self.last: tuple[Any, Any, dict[str, Any]] = None, None, {}

    def __call__(self, tensor: Tensor) -> TensorDescriptor:
        shape, kind, fields = self.last
        if tensor.shape != shape:
            made = self.make(tensor, *self.args)
            kind, fields = type(made), vars(made) | {"base": None}
            self.last = tensor.shape, kind, fields
        descriptor = kind.__new__(kind)
        descriptor.__dict__ = {**fields, "base": tensor}
        return descriptor


bind = cached(Launcher)


def has_tma(device: torch.device, *strides_in_bytes: int) -> bool:
    """Whether TMA can address rows with these strides. It has been measured, and is used, only on Hopper."""
    return properties(device).capability == 90 and all(s > 0 and s % 16 == 0 for s in strides_in_bytes)


def has_pdl(device: torch.device) -> bool:
    """Programmatic dependent launch, from Hopper on: a kernel starts while the one before it finishes."""
    return properties(device).capability >= 90 and not _compat.interpreting()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel. Memory that it uses must not be touched before this."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_l2(pointers: tl.tensor) -> None:
    """Start to fetch the 64 bytes around each address. The interpreter cannot run this."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1
    )
