"""Code that computes on the host, whatever `torch.set_default_device` says.

Hot paths do not use this: they name the device of each tensor that they make.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Target = TypeVar("Target", bound=Callable[..., Any])


def on_host(target: Target) -> Target:
    """Decorates a function, or every method and property of a class, to run with the CPU as default device.

    The body of a generator runs later, so it is covered only if its consumer is.
    """
    if not isinstance(target, type):
        return _wrap(target)
    for name, member in list(vars(target).items()):
        if inspect.isfunction(member):
            setattr(target, name, on_host(member))
        elif isinstance(member, classmethod | staticmethod):
            setattr(target, name, type(member)(on_host(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(target, name, member.getter(on_host(member.fget)))
        elif isinstance(member, functools.cached_property):
            member.func = on_host(member.func)
    return target


def _wrap(function: Target) -> Target:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.empty(0).is_cpu:  # setting a default slows every torch call
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return run  # type: ignore[return-value]
