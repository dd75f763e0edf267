"""Argument checks. Each error names the argument, what came and what is expected."""

import functools
import importlib.util
import os
import reprlib
import sys
from collections.abc import Callable, Collection
from math import inf
from numbers import Integral, Real
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)
HAS_TRITON = importlib.util.find_spec("triton") is not None
Function = TypeVar("Function", bound=Callable[..., Any])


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


def transforming() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is on. Neither sees into an op."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of torch._dynamo and so of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter. Triton settles that when it is first imported."""
    if sys.modules.get("triton") is not None:
        return type(sys.modules["triton"].language.sum).__name__ == "InterpretedFunction"
    return os.environ.get("TRITON_INTERPRET") == "1"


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
