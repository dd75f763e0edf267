"""Argument checks. Each error names the argument, what came and what is expected."""

import functools
import importlib.util
import os
import reprlib
import sys
import warnings
from collections.abc import Callable, Collection, Hashable
from math import inf
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from moelab._compat import constant_when_compiled, interpreting, transforming

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
HAS_TRITON = importlib.util.find_spec("triton") is not None
BACKENDS = ("auto", "reference", "triton")
MAX_SIGNATURES = 512
Result = TypeVar("Result")


def once_per_signature(
    signature: Callable[..., Hashable], check: Callable[..., Result]
) -> Callable[..., Result]:
    """`check`, whose result is remembered for all arguments that have the same `signature`.

    A signature holds no tensor. It is None for arguments that must be checked each time.
    """
    known: dict[Hashable, Result] = {}

    def checked(*args: Any) -> Result:
        if torch.compiler.is_compiling():
            return check(*args)
        try:
            key = signature(*args)
            return known[key]
        except KeyError:
            pass
        except (AttributeError, TypeError, ValueError):  # `check` will say what is wrong
            key = None
        result = check(*args)
        if key is not None:
            if len(known) >= MAX_SIGNATURES:
                known.clear()
            known[key] = result
        return result

    return checked


def check_tensor(
    name: str,
    value: object,
    shape: tuple[int | str, ...],
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a number must match and a letter stands for any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    check_shape(name, value.shape, shape)
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if device is not None:
        check_device(name, value.device, device)


def check_shape(name: str, found: torch.Size, shape: tuple[int | str, ...]) -> None:
    fits = len(found) == len(shape)
    for size, wanted in zip(found, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(found)}")


def check_device(name: str, found: torch.device, device: torch.device) -> None:
    if found != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {found}")


def check_int(name: str, value: object, low: int = 1, high: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < low or (high is not None and int(value) > high):
        expected = f"at least {low}" if high is None else f"between {low} and {high}"
        raise ValueError(f"{name} must be {expected}, got {value}")


def check_number(name: str, value: object, low: float = 0, high: float = inf) -> None:
    """A finite number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {reprlib.repr(value)}")
    number: Any = value  # an integer may be too large for a float
    if not (low <= number <= high and -inf < number < inf):
        least = f" and at least {low:g}" if low > -inf else ""
        expected = f"finite{least}" if high == inf else f"between {low:g} and {high:g}"
        raise ValueError(f"{name} must be {expected}, got {value}")


def check_dtype(dtype: object) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}, got {dtype!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {type(value).__name__} {reprlib.repr(value)}")


def check_fits(what: str, needed: int, device: torch.device) -> None:
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif sys.platform == "win32":  # which has no sysconf
        return
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ValueError(
            f"{what} needs at least {needed >> 30} GiB, and the {device.type} device has {memory >> 30} GiB"
        )


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)


@constant_when_compiled
def why_not_triton(device: torch.device) -> str | None:
    """None if Triton kernels can run on this device, or else the reason."""
    if not HAS_TRITON:
        return "Triton is not installed (pip install triton; it has builds for Linux only)"
    if device.type == "cuda":
        return None if _has_tensor_cores(device) else "the kernels need an NVIDIA GPU of sm_80 or later"
    if device.type == "cpu" and interpreting():
        return None
    return (
        f"the tensors are on {device}; move them to a CUDA GPU, or run the kernels slowly on a CPU "
        "by starting Python with TRITON_INTERPRET=1"
    )


def why_not_interpreted(dtype: torch.dtype) -> str | None:
    wrong = dtype == torch.bfloat16 and interpreting()
    return "Triton's interpreter computes bf16 wrongly; use fp32 or fp16 there" if wrong else None


def use_kernel(backend: str, tensor: Tensor, task: str, obstacle: str | None = None) -> bool:
    """The one choice between a kernel and its reference. `obstacle` is the caller's own reason against it.

    A kernel that was named and cannot run raises. On a GPU, "auto" warns before it falls back.
    """
    if backend == "reference" or (backend == "auto" and not tensor.is_cuda):
        return False
    reason = why_not_kernel(tensor, obstacle)
    if reason is not None and backend != "auto":
        raise ValueError(f"backend {backend!r} cannot run this call: {reason}")
    if reason is not None and not torch.compiler.is_compiling():
        warnings.warn(f"moelab is {task} with its slow reference backend: {reason}", stacklevel=2)
    return reason is None


def why_not_kernel(tensor: Tensor, obstacle: str | None = None) -> str | None:
    if tensor.dtype == torch.float64:
        return "the kernels take fp32, fp16 and bf16, and not float64"
    return obstacle or why_not_triton(tensor.device)


def why_not_transformed() -> str | None:
    if transforming():
        return "the kernels have no forward-mode derivative or torch.func rule; use backend='reference'"
    return None
