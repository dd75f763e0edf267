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
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from moelab import _compat
from moelab.kernels.device import properties

cached = functools.lru_cache(maxsize=512)  # for functions of sizes and options, never of tensors
specialize = _compat.triton_specializer()


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


class Launcher:
    """A kernel on one device, with its last parameters and its compile options fixed by name.

    A call gives the grid and the other arguments. Triton compiles a variant for each combination of their
    dtypes, their alignment, and which integers are 1 or multiples of 16. The call looks its variant up.
    """

    def __init__(self, kernel: Any, device: torch.device, pdl: bool = True, **fixed: Any) -> None:
        names = kernel.arg_names
        if "PDL" in names:
            fixed["PDL"] = fixed["launch_pdl"] = pdl and has_pdl(device)
        self.fixed = tuple(fixed.pop(name) for name in names[len(set(names) - set(fixed)) :])
        self.options = {"enable_fp_fusion": True, **fixed}  # Triton's default depends on its version
        self.kernel = kernel
        self.gpu = None if _compat.interpreting() else device.index
        self.variants: dict[Any, tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def __call__(self, grid: int | tuple[int, int], *args: Any) -> None:
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        if self.gpu is None:
            self.kernel[x, y](*args, *self.fixed, **self.options)
        elif self.gpu != _compat.current_gpu():
            with torch.cuda.device(self.gpu):
                self(grid, *args)
        elif not _thread.has_context:  # a new thread has none, and Triton needs one for a TMA descriptor
            torch.cuda.set_device(self.gpu)
            _thread.has_context = True
            self(grid, *args)
        elif variant := self.variants.get(key := specialize(args, False, True, True)):
            run, handles = variant
            run(x, y, 1, _compat.current_stream(self.gpu), *handles, *args, *self.fixed)
        else:
            compiled = self.kernel[x, y](*args, *self.fixed, **self.options)
            self.variants[key] = _compat.triton_entry_point(compiled)


bind = cached(Launcher)


def has_pdl(device: torch.device) -> bool:
    """Programmatic dependent launch, from Hopper on: a kernel starts while the one before it finishes."""
    return properties(device).capability >= 90 and not _compat.interpreting()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel. Memory that it uses must not be touched before this."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
