"""What a forward pass cannot tell about itself: whether `generate` made it, and which rows have finished."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from moelab._compat import CHECK_MODE_METHOD, DECODING_LOOP_METHOD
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
        """The class's methods are wrapped: `generate` may be bound already, or be an outer model's."""
        from transformers import GenerationMixin
        from transformers.generation import ContinuousMixin

        def wrap(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
            original = getattr(kind, name)

            @functools.wraps(original)
            def method(outer: Any, *args: Any, **kwargs: Any) -> Any:
                call = functools.partial(wrapper, original) if model in outer.modules() else original
                return call(outer, *args, **kwargs)

            hooks.callback(setattr, kind, name, original)
            setattr(kind, name, method)

        wrap(GenerationMixin, DECODING_LOOP_METHOD, self._decode)
        wrap(GenerationMixin, CHECK_MODE_METHOD, _check_mode)
        wrap(GenerationMixin, "generate", _check_options)
        wrap(ContinuousMixin, "init_continuous_batching", _refuse_batching)

    def _decode(self, original: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        criteria, generation = kwargs.pop("stopping_criteria"), self

        class Watched(type(criteria)):  # type: ignore[misc]
            """Only the stopping criteria know that a row is done: its padding looks like any other token."""

            def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
                done = super().__call__(*args, **kwargs)
                before = generation.unfinished
                generation.unfinished = ~done if before is None else before & ~done
                return done

        with Hooks() as hooks:
            hooks.callback(vars(self).update, running=False, mask=None, unfinished=None)
            hooks.wrap(model, "prepare_inputs_for_generation", self._prepare_inputs)
            self.running = True
            self._before(model, hooks)
            return original(model, *args, stopping_criteria=Watched(criteria), **kwargs)

    def _prepare_inputs(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.mask = kwargs.get("attention_mask")
        return original(*args, **kwargs)


def _check_mode(original: Callable[..., Any], model: nn.Module, mode: Any, config: Any, *args: Any) -> Any:
    if mode.value not in ("greedy_search", "sample"):
        raise _unsupported(mode.value.replace("_", " "))
    if config.guidance_scale not in (None, 1):
        raise _unsupported("guidance_scale")
    return original(model, mode, config, *args)


def _check_options(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if options.get("custom_generate") is not None:
        raise _unsupported("custom_generate")
    return original(*args, **options)


def _refuse_batching(*_args: Any, **_options: Any) -> None:
    raise _unsupported("continuous batching")


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"record and replay follow greedy and sampled generation only, got {what}, which runs tokens that "
        "may not be in the output. Generate outside the block, then run one forward pass over the result."
    )
