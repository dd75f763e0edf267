"""Temporary changes to a model, which its copies do not inherit."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from moelab._compat import forward_hook_tables


class Hooks(ExitStack):
    """Forward hooks and wrapped methods, all removed on exit.

    A module keeps these in its `__dict__`, so a copy or a pickle would take them along, out of our reach.
    Each module that we touch therefore sheds them for as long as it is being copied.
    """

    def __init__(self) -> None:
        super().__init__()
        self._handles: set[int] = set()
        self._replaced: dict[int, dict[str, Any]] = {}  # by module: its own earlier attribute, or None

    def before(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._guard(module)
        self._handles.add(self.enter_context(module.register_forward_pre_hook(hook, **options)).id)

    def after(self, module: nn.Module, hook: Callable[..., None], **options: bool) -> None:
        self._guard(module)
        self._handles.add(self.enter_context(module.register_forward_hook(hook, **options)).id)

    def wrap(self, module: nn.Module, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of the method go to `wrapper(original, ...)`."""
        self._guard(module)
        original, own = getattr(module, name), vars(module)
        self._replaced[id(module)].setdefault(name, own.get(name))  # layers may share a router
        self.callback(_restore, own, name, own.get(name))
        own[name] = functools.wraps(original)(functools.partial(wrapper, original))

    def _guard(self, module: nn.Module) -> None:
        if id(module) not in self._replaced:
            self._replaced[id(module)] = {}
            for name in ("__reduce_ex__", "__deepcopy__"):  # a parametrized module has the second
                if hasattr(module, name):
                    self.wrap(module, name, functools.partial(self._call_bare, module))

    def _call_bare(self, module: nn.Module, original: Callable[..., Any], *args: Any) -> Any:
        own = vars(module)
        hooked = dict(own)
        for name, hooks in forward_hook_tables(module).items():
            own[name] = type(hooks)(item for item in hooks.items() if item[0] not in self._handles)
        for name, earlier in self._replaced[id(module)].items():
            _restore(own, name, earlier)
        try:
            return original(*args)
        finally:
            own.update(hooked)


def _restore(own: dict[str, Any], name: str, earlier: Any) -> None:
    if earlier is None:
        del own[name]
    else:
        own[name] = earlier
