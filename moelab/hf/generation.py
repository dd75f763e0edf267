"""What a forward pass cannot tell about itself: which of its positions are new, real tokens."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from moelab._compat import STOPPING_CRITERIA_METHOD
from moelab.hf.hooks import Hooks


class Generation:
    """Follows `generate` calls, by wrapping three methods on the model object while a recording is open."""

    def __init__(self) -> None:
        self.mask: Tensor | None = None  # the prompt's padding, before a static cache turns it into a 4D mask
        self.unfinished: Tensor | None = None  # [B], from the first generated token on
        self._running = False

    def watch(self, model: nn.Module, hooks: Hooks) -> None:
        hooks.wrap(model, "generate", self._generate)
        hooks.wrap(model, "prepare_inputs_for_generation", self._prepare_inputs)
        hooks.wrap(model, STOPPING_CRITERIA_METHOD, self._stopping_criteria)

    def is_unwatched(self) -> bool:
        """Whether we are inside the `generate` of a model that holds the recorded one."""
        return not self._running and any(
            frame.f_code.co_name == "generate"
            and frame.f_globals.get("__name__", "").startswith("transformers.")
            for frame, _ in traceback.walk_stack(None)
        )

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for option in ("assistant_model", "custom_generate"):
            if kwargs.get(option) is not None:
                raise _unsupported(option)
        if kwargs.get("cache_implementation") == "paged":
            raise _unsupported("continuous batching")
        outer, self._running = self._running, True
        try:
            return original(*args, **kwargs)
        finally:
            self._running = outer
            self.mask = self.unfinished = None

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
        self.unfinished = None

        class Watched(type(criteria)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
                done = super().__call__(*args, **kwargs)
                before = generation.unfinished
                generation.unfinished = ~done.cpu() if before is None else before & ~done.cpu()
                return done

        return Watched(criteria)


def real_positions(mask: Any, shape: tuple[int, int], past: int) -> Tensor:
    """[B,S] bool, False at padding, from the attention mask of S tokens that follow `past` cached ones."""
    length = shape[1]
    if isinstance(mask, Mapping) and "full_attention" in mask:
        mask = mask["full_attention"]
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.ndim in (2, 4) and len(mask) in (1, shape[0]):
        start = past if mask.shape[-1] >= past + length else mask.shape[-1] - length
        if start >= 0 and mask.ndim == 2:
            return (mask[:, start : start + length] != 0).cpu().expand(shape)
        if start >= 0 and mask.shape[2] == length:
            itself = mask[:, 0].diagonal(start, 1, 2).cpu()  # a real token attends to itself
            return (itself > -1e3 if itself.is_floating_point() else itself != 0).expand(shape)
    came = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise ValueError(
        f"cannot find the padding: attention_mask must be a 2D or 4D tensor that covers a batch of "
        f"shape {list(shape)}, got {came}"
    )


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"record and replay follow greedy and sampled generation only, got {what}, which runs tokens that "
        "may not be in the output. Generate outside the block, then run one forward pass over the result."
    )
