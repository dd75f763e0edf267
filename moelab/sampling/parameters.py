"""The sampler's parameters, each one number or a tensor with one per row, and what makes a row unusable."""

from collections.abc import Callable
from math import inf
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.checks import FLOATS, INTEGERS

MAX_VOCABULARY = 2**20
NUMBERS: dict[bool, Any] = {True: (Integral, "an integer", int), False: (Real, "a number", float)}


class Rule(NamedTuple):
    integer: bool
    expected: str
    holds: Callable[[Any], Any]  # of a number, or of each entry of a tensor


RULES = {
    "temperature": Rule(False, "finite and at least 0 (0 is greedy)", lambda t: (t >= 0) & (t < inf)),
    "top_k": Rule(True, "at least 0 (0 is off)", lambda k: k >= 0),
    "top_p": Rule(False, "above 0 and at most 1 (1 is off)", lambda p: (p > 0) & (p <= 1)),
    "min_p": Rule(False, "between 0 and 1 (0 is off)", lambda m: (m >= 0) & (m <= 1)),
    "seed": Rule(True, "a 64-bit integer", lambda s: isinstance(s, Tensor) or -(2**63) <= s < 2**64),
    "offset": Rule(True, "between 0 and 2**63 - 1", lambda o: (o >= 0) & (o <= 2**63 - 1)),
}


def check_vocabulary(name: str, size: int) -> None:
    if not 1 <= size <= MAX_VOCABULARY:
        raise ValueError(f"{name} must have between 1 and {MAX_VOCABULARY} tokens in a row, got {size}")


def check_parameter(name: str, value: Any, rows: int, device: torch.device) -> Any:
    """The value as a Python number or a tensor. A tensor's entries are not read, which would need a sync."""
    rule = RULES[name]
    if isinstance(value, Tensor):
        if value.dtype not in (*INTEGERS, torch.uint64, *(() if rule.integer else FLOATS)):
            raise TypeError(
                f"{name} must hold {'integers' if rule.integer else 'numbers'}, got {value.dtype}"
            )
        if value.shape not in ((), (rows,)):
            raise ValueError(f"{name} must have shape [{rows}], one per row, or [], got {list(value.shape)}")
        if value.device != device:
            raise ValueError(f"{name} must be on {device} with the other arguments, got {value.device}")
        return value.detach() if value.is_floating_point() else value.long()
    kind, words, convert = NUMBERS[rule.integer]
    if isinstance(value, bool) or not isinstance(value, kind):
        raise TypeError(f"{name} must be {words} or a tensor with one per row, got {type(value).__name__}")
    if not rule.holds(number := convert(value)):
        raise ValueError(f"{name} must be {rule.expected}, got {value}")
    return number


def check_seed(seed: Any, offset: Any, rows: int, device: torch.device) -> dict[str, Any]:
    """With no seed, torch's generator makes one on the device, so that a graph's replays draw afresh."""
    if type(seed) is type(offset) is int and 0 <= seed | offset < 2**63:
        return {"seed": seed, "offset": offset}
    offset = check_parameter("offset", offset, rows, device)
    if seed is None:
        return {"seed": torch.randint(2**63 - 1, (), device=device), "offset": offset}
    seed = check_parameter("seed", seed, rows, device)
    return {"seed": seed - 2**64 if isinstance(seed, int) and seed >= 2**63 else seed, "offset": offset}


def as_tensor(value: Any, device: torch.device) -> Tensor:
    """A parameter in the one form that an op's schema can hold."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, float):  # `torch.full` would make each new value a new graph
        return torch.ones((), dtype=torch.float64, device=device) * value
    return torch.full((), value, dtype=torch.int64, device=device)


def raise_for(unusable: Tensor, explain: Callable[[int], str], parameters: dict[str, Any]) -> None:
    """Name the first unusable row, if there is one, and its cause."""
    if not unusable.any():
        return
    first, *others = unusable.nonzero()[:, 0].tolist()
    also = f" ({len(others) + 1} rows are unusable; the next is row {others[0]})" if others else ""
    for name, value in parameters.items():
        if isinstance(value, Tensor) and not RULES[name].holds(
            entry := value.expand_as(unusable)[first].item()
        ):
            raise ValueError(f"{name} must be {RULES[name].expected}, got {entry} in row {first}{also}")
    raise ValueError(f"{explain(first)}{also}")
