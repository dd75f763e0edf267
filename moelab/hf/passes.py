"""Following a model's forward passes: which positions are real tokens, and which texts they continue."""

import inspect
import math
import warnings
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moelab.hf.generation import Generation, real_positions
from moelab.hf.hooks import Hooks
from moelab.hf.taps import find_layers, in_backward, is_from_transformers


@dataclass
class _Call:
    """A forward pass of a whole transformers model, in progress."""

    module: nn.Module
    keep: Tensor  # [B,S] bool
    token_ids: Tensor | None  # [B,S]
    first_text: int | None  # the text that row 0 continues, or None if the rows are new
    length: int  # positions in the cache after this pass


class Passes:
    """The base of `record` and `replay`, so that both number texts and tokens in one way."""

    def __init__(self, model: nn.Module, tool: str) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
        layers = find_layers(model)
        sizes: set[Any] = {layer.num_experts for layer in layers.values()}
        if len(sizes) > 1:
            raise ValueError(f"model's layers must have one number of experts, got {sorted(sizes)}")
        self._names, self._num_experts = list(layers), sizes.pop()
        self._tool, self._generation, self._warned = tool, Generation(), False
        self._call: _Call | None = None
        self._ran: dict[str, Any] = {}  # by the name of each layer that the pass in progress has run
        self._texts = self._first_text = 0  # texts so far, and the one in row 0 of the last pass
        self._caches: weakref.WeakKeyDictionary[Any, tuple[int, int, int]] = weakref.WeakKeyDictionary()

    def _follow(self, model: nn.Module, hooks: Hooks) -> None:
        whole = [  # the transformers models that hold every layer
            module
            for name, module in model.named_modules()
            if hasattr(type(module), "base_model_prefix")
            and (not name or all(layer.startswith(f"{name}.") for layer in self._names))
        ]
        for module in whole:
            hooks.before(module, self._before, with_kwargs=True)
            hooks.after(module, self._after, with_kwargs=True, always_call=True)
            if hasattr(module, "generate"):
                self._generation.watch(module, hooks)
        if not whole and any(is_from_transformers(model, name) for name in self._names):
            warnings.warn(
                f"model ({type(model).__name__}) is not a whole transformers model, so {self._tool} cannot "
                "see the attention mask, the token ids, the cache or the model's layer numbers: padding is "
                "kept, each call starts new texts, and layers are numbered within this part. Record the "
                "whole model, and take layer n with trace.ids[:, trace.layers.index(n)].",
                stacklevel=5,
            )

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if in_backward() or (self._call is not None and self._call.module is not module):
            return  # the outermost model speaks for those inside it
        self._call, self._ran = None, {}
        arguments = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        token_ids = arguments.get("input_ids")
        inputs = arguments.get("inputs_embeds") if token_ids is None else token_ids
        if not isinstance(inputs, Tensor) or inputs.ndim < 2:
            return
        if not self._warned and self._generation.is_unwatched():
            self._warned = True
            warnings.warn(
                f"generate was called on a model around the {type(module).__name__}, so {self._tool} "
                "cannot follow it: finished rows, beams and tokens that are fed again stay in the trace. "
                f"{self._tool.title()} the model whose generate you call.",
                stacklevel=1,
            )
        rows, length = inputs.shape[:2]
        cache = _find_cache(arguments.values())
        past = 0 if cache is None else int(cache.get_seq_length())
        first_text: int | None
        unfinished, prompt_mask = self._generation.unfinished, self._generation.mask
        if unfinished is not None:
            # Only the last position is new: without a cache, generate feeds the whole text again.
            keep = torch.zeros(rows, length, dtype=torch.bool)
            keep[:, -1], first_text = unfinished, self._first_text
        else:
            mask = arguments.get("attention_mask") if prompt_mask is None else prompt_mask
            keep = real_positions(mask, (rows, length), past)
            known = self._caches.get(cache) if past else None
            first_text = known[0] if known and known[1:] == (rows, past) else None
        self._generation.mask = None
        self._call = _Call(module, keep, token_ids, first_text, past + length)

    def _after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any = None) -> None:
        if self._call is None or self._call.module is not module:
            return
        call, self._call = self._call, None
        if output is None:  # the model raised
            self._ran = {}
            return
        self._check_whole_pass()
        cache = _find_cache(output.values() if isinstance(output, Mapping) else output)
        if cache is not None:
            self._caches[cache] = (self._first_text, len(call.keep), call.length)

    def _check_whole_pass(self) -> None:
        if self._ran:
            missing, self._ran = [name for name in self._names if name not in self._ran], {}
            raise ValueError(
                f"{self._tool} needs each MoE layer to run once in each pass, but {', '.join(missing[:3])} "
                "did not run. If the model has stacks that run separately, such as an encoder and a "
                f"decoder, {self._tool} one whole stack at a time."
            )

    def _keep(self, shape: tuple[int, ...]) -> Tensor:
        """[B,S] bool: the new, real tokens of this pass, in which a layer's input is [*shape, H]."""
        if self._call is not None:
            return self._call.keep
        # Outside a transformers model, the axis before the hidden one runs along a text.
        return torch.ones(math.prod(shape[:-1]), math.prod(shape[-1:]), dtype=torch.bool)

    def _text_of_row_0(self) -> int:
        return self._texts if self._call is None or self._call.first_text is None else self._call.first_text

    def _count_texts(self, rows: int) -> None:
        """Call this when a pass has run every layer."""
        self._first_text = self._text_of_row_0()
        self._texts = max(self._texts, self._first_text + rows)


def _find_cache(values: Iterable[Any]) -> Any:
    """By its type's methods, since transformers has called the argument `past_key_values` and `cache`."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)
