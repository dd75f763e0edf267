"""What a forward pass cannot tell about itself: whether `generate` made it, and which rows have finished."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moelab._compat import STOPPING_CRITERIA_METHOD
from moelab.hf.hooks import Hooks


class Generation:
    """Follows each `generate` call that runs a model."""

    def __init__(self, before: Callable[[Any, Hooks], None]) -> None:
        """`before(model, hooks)` is called as a generation begins. `hooks` closes when it ends."""
        self.running = False
        self.mask: Tensor | None = None  # the prompt's padding, before a static cache turns it into a 4D mask
        self.unfinished: Tensor | None = None  # [B], from the first generated token on
        self._before = before

    def watch(self, model: nn.Module, hooks: Hooks) -> None:
        """The class's method is wrapped, because `generate` may be called on a model around this one."""
        from transformers import GenerationMixin

        original = GenerationMixin.generate

        @functools.wraps(original)
        def generate(outer: Any, *args: Any, **kwargs: Any) -> Any:
            if model not in outer.modules():
                return original(outer, *args, **kwargs)
            with Hooks() as during:
                self._begin(outer, kwargs, during)
                return original(outer, *args, **kwargs)

        hooks.callback(setattr, GenerationMixin, "generate", original)
        GenerationMixin.generate = generate

    def _begin(self, model: nn.Module, options: dict[str, Any], hooks: Hooks) -> None:
        for option in ("assistant_model", "custom_generate"):
            if options.get(option) is not None:
                raise _unsupported(option)
        if options.get("cache_implementation") == "paged":
            raise _unsupported("continuous batching")
        hooks.callback(vars(self).update, running=False, mask=None, unfinished=None)
        self.running = True
        hooks.wrap(model, "prepare_inputs_for_generation", self._prepare_inputs)
        hooks.wrap(model, STOPPING_CRITERIA_METHOD, self._stopping_criteria)
        self._before(model, hooks)

    def _prepare_inputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.mask = kwargs.get("attention_mask")
        return original(*args, **kwargs)

    def _stopping_criteria(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only the stopping criteria know that a row is done: its padding looks like any other token."""
        config = kwargs.get("generation_config") or args[0]
        mode = config.get_generation_mode().value
        if mode not in ("greedy_search", "sample"):
            raise _unsupported(mode.replace("_", " "))
        if config.guidance_scale not in (None, 1):
            raise _unsupported("guidance_scale")
        criteria, generation = original(*args, **kwargs), self

        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
                done = super().__call__(*args, **kwargs)
                before = generation.unfinished
                generation.unfinished = ~done if before is None else torch.logical_and(before, ~done)
                return done

        return Watched(criteria)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"record and replay follow greedy and sampled generation only, got {what}, which runs tokens that "
        "may not be in the output. Generate outside the block, then run one forward pass over the result."
    )
