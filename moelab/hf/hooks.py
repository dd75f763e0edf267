"""Temporary changes to a model, which its copies do not inherit."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


class Hooks(ExitStack):
    """Wrapped methods, all unwrapped on exit.

    A wrapped `forward` serves better than a forward hook: it sees the inputs after every pre-hook, and
    torch.compile notices it. A module keeps wrappers in its `__dict__`, where a copy or a pickle would take
    them along, so each module that we touch sheds them while it is being copied.
    """

    def __init__(self) -> None:
        super().__init__()
        self._replaced: dict[int, dict[str, Any]] = {}  # by module: its own earlier attribute, or None

    def wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the method go to `wrapper(original, ...)`."""
        original = getattr(module, name)

        # torch.compile knows a function by its code, so the next block reuses what this one compiled.
        @functools.wraps(original, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        self.set(module, name, wrapped)

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        """A plain attribute, until exit."""
        if id(module) not in self._replaced:
            self._replaced[id(module)] = {}
            for copier in ("__reduce_ex__", "__deepcopy__"):  # a parametrized module has the second
                if hasattr(type(module), copier):
                    self.set(
                        module, copier, functools.partial(self._call_bare, module, getattr(module, copier))
                    )
        own = vars(module)
        self._replaced[id(module)].setdefault(name, own.get(name))  # layers may share a router
        self.callback(_restore, own, name, own.get(name))
        own[name] = value

    def evaluate(self, model: nn.Module) -> None:
        """Put the model in eval mode. On exit each module gets its own mode back."""
        for module in model.modules():
            self.callback(setattr, module, "training", module.training)
            module.training = False

    def _call_bare(self, module: nn.Module, original: Callable[..., Any], *args: Any) -> Any:
        own = vars(module)
        wrapped = dict(own)
        for name, earlier in self._replaced[id(module)].items():
            _restore(own, name, earlier)
        try:
            return original(*args)
        finally:
            own.update(wrapped)


def is_hooked(module: nn.Module) -> bool:
    return "__reduce_ex__" in vars(module)


def _restore(own: dict[str, Any], name: str, earlier: Any) -> None:
    if earlier is None:
        del own[name]
    else:
        own[name] = earlier
