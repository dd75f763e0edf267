"""Tokens, layers and experts often come out of `argmax`, and so as tensors."""

from typing import Any

import numpy as np
from torch import Tensor

from moelab.checks import check_int

Integer = int | np.integer | Tensor


def as_int(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`check_int` that also takes a tensor or an array of one integer, and returns a plain int."""
    if isinstance(value, Tensor | np.ndarray):
        if any(size != 1 for size in value.shape):
            raise TypeError(f"{name} must be one integer, got an array of shape {list(value.shape)}")
        value = value.item()
    check_int(name, value, low, high)
    return int(value)
