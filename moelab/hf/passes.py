"""Following a model's forward passes: which positions are real tokens, and which texts they continue."""

import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.hf.blocks import Block, require_blocks, whole_models
from moelab.hf.generation import Generation
from moelab.hf.hooks import Hooks
from moelab.hf.taps import rerunning
from moelab.host import on_host
from moelab.layer import MoE


class Pass(NamedTuple):
    """One forward pass over B rows of S positions."""

    texts: Tensor  # [B,S] on the CPU: each position's text
    keep: Tensor  # [B,S] bool: the new, real tokens
    token_ids: Tensor | None = None  # [B,S]
    cached: Tensor | None = None  # [B] on the CPU: each row's tokens in a cache whose filling we did not see
    decode: bool = False  # `generate` feeds one new token a row


class Passes:
    """The base of `record` and `replay`, so that both number texts and tokens in one way."""

    def __init__(self, model: nn.Module, tool: str, layers: Iterable[int] | None, advice: str = "") -> None:
        blocks = require_blocks(model, tool)
        numbers = tuple(block.layer for block in blocks)
        wanted = numbers if layers is None else tuple(layers)
        if not wanted or not set(wanted) <= set(numbers):
            raise ValueError(f"cannot {tool} layers {wanted}: the model's MoE layers are {numbers}{advice}")
        self._blocks = [block for block in blocks if block.layer in wanted]
        sizes = {block.num_experts for block in self._blocks}
        if len(sizes) > 1:
            raise ValueError(f"model's layers must have one number of experts, got {sorted(sizes)}")
        self._tool, self._num_experts = tool, sizes.pop()
        self._generation = Generation(self._before_generate)
        self._pass: Pass | None = None  # while a whole transformers model runs
        self._ran: dict[str, Any] = {}  # by the name of each block that the pass in progress has run
        self._gathered: Any = None  # once they all have
        self._texts = 0  # how many there are so far
        self._rows = torch.empty(0, dtype=torch.int64, device="cpu")  # [B,1]: each row's last text
        self._cache: Any = None  # the one that `generate` is filling
        self._caches: weakref.WeakKeyDictionary[Any, tuple[Tensor, int]] = weakref.WeakKeyDictionary()

    def _gather(self, ran: list[Any]) -> Any:
        """What `_add_pass` needs of the blocks' results."""
        return ran

    def _add_pass(self, done: Pass, gathered: Any) -> None:
        raise NotImplementedError

    def _compiled_call(self, model: Any, original: Callable[..., Any], *args: Any) -> Any:
        """What `generate` runs in place of its compiled forward."""
        return model.__call__

    def _follow(self, model: nn.Module, hooks: Hooks) -> bool:
        """Returns whether a whole transformers model is there to tell each pass's rows."""
        whole = whole_models(model, self._blocks)
        for module in whole:
            names = tuple(inspect.signature(module.forward).parameters)
            hooks.wrap(module, "forward", functools.partial(self._forward, names))
        if whole:
            self._generation.watch(whole[-1], hooks)
        else:
            hooks.wrap(model, "forward", self._plain_forward)
        if not whole and not all(isinstance(block.module, MoE) for block in self._blocks):
            warnings.warn(
                f"model ({type(model).__name__}) is not a whole transformers model, so {self._tool} cannot "
                "see the attention mask, the token ids, the cache or the model's layer numbers: padding is "
                "kept, each call starts new texts, and layers are numbered within this part. To keep some "
                "layers only, use record(model, layers=...).",
                stacklevel=5,
            )
        self._eager = torch.compiler.set_stance("force_eager")  # following a pass takes plain Python
        hooks.enter_context(self._eager)
        return bool(whole)

    def _before_generate(self, model: Any, hooks: Hooks) -> None:
        hooks.wrap(model, "get_compiled_call", functools.partial(self._compiled_call, model))
        hooks.callback(self._note_cache)

    def _forward(
        self, names: tuple[str, ...], original: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        if self._pass is not None or rerunning():  # the outermost model speaks for those inside it
            return original(*args, **kwargs)
        if (now := self._describe(dict(zip(names, args, strict=False)) | kwargs)) is None:
            return original(*args, **kwargs)
        try:
            self._pass, self._ran = now, {}
            output = original(*args, **kwargs)
            if self._gathered is None:
                self._refuse_pass()
            self._finish(now, self._gathered)
        finally:
            self._pass, self._ran, self._gathered = None, {}, None
        self._cache = _find_cache(output.values() if isinstance(output, Mapping) else output)
        if not now.decode:
            self._note_cache()
        return output

    def _plain_forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except BaseException:
            self._ran = {}
            raise

    def _note_cache(self) -> None:
        """Asking a static cache for its length waits for the device, so decoding asks only at its end."""
        cache, self._cache = self._cache, None
        if cache is not None:
            self._caches[cache] = (self._rows, int(cache.get_seq_length()))

    @on_host
    def _describe(self, arguments: dict[str, Any]) -> Pass | None:
        token_ids = arguments.get("input_ids")
        inputs = arguments.get("inputs_embeds") if token_ids is None else token_ids
        if not isinstance(inputs, Tensor) or inputs.ndim < 2:
            return None
        rows, length = inputs.shape[:2]
        if (unfinished := self._generation.unfinished) is not None:
            # Only the last position is new: without a cache, generate feeds the whole text again.
            keep = F.pad(unfinished[:, None], (length - 1, 0)) if length > 1 else unfinished[:, None]
            return Pass(self._rows.expand(rows, length), keep, token_ids, decode=True)

        cache = _find_cache(arguments.values())
        past = 0 if cache is None else int(cache.get_seq_length())
        mask = arguments.get("attention_mask")
        if self._generation.mask is not None and getattr(mask, "ndim", None) != 2:
            mask = self._generation.mask
        cached, keep = real_positions(mask, (rows, length), past)
        if past and (known := self._caches.get(cache)) and (len(known[0]), known[1]) == (rows, past):
            return Pass(known[0].expand(rows, length), keep, token_ids)
        starts = torch.zeros(rows, length, dtype=torch.bool)
        positions = arguments.get("position_ids")
        if not past and isinstance(positions, Tensor) and positions.shape in ((1, length), (rows, length)):
            starts = (positions == 0).cpu() & keep & (keep.cumsum(1) > 1)  # texts packed into one row
        starts[:, :1] = True
        texts = self._texts - 1 + starts.flatten().cumsum(0).view(rows, length)
        return Pass(texts, keep, token_ids, cached if past else None)

    def _current(self, shape: tuple[int, ...]) -> Pass:
        """The pass in which a block's input is [*shape, H]."""
        if self._pass is not None:
            return self._pass
        # Outside a transformers model, the axis before the hidden one runs along a text.
        rows, length = math.prod(shape[:-1]), math.prod(shape[-1:])
        texts = torch.arange(self._texts, self._texts + rows, device="cpu")[:, None].expand(rows, length)
        return Pass(texts, torch.ones_like(texts, dtype=torch.bool))

    def _note_block(self, block: Block, shape: tuple[int, ...], result: Any) -> None:
        """Outside a transformers model, a pass ends when every block has run."""
        if block.name in self._ran or self._gathered is not None:
            self._refuse_pass()
        self._ran[block.name] = result
        if len(self._ran) == len(self._blocks):
            ran, self._ran = [self._ran[block.name] for block in self._blocks], {}
            if self._pass is None:
                self._finish(self._current(shape), self._gather(ran))
            else:
                self._gathered = self._gather(ran)

    def _finish(self, done: Pass, gathered: Any) -> None:
        self._add_pass(done, gathered)
        if not done.decode and done.texts.numel():
            self._rows = done.texts[:, -1:]
            self._texts = max(self._texts, int(self._rows.max()) + 1)

    def _refuse_pass(
        self,
    ) -> None:
        missing, self._ran = [block.name for block in self._blocks if block.name not in self._ran], {}
        fault = f"{', '.join(missing[:3])} did not run" if self._gathered is None else "one ran twice"
        raise ValueError(
            f"{self._tool} needs each MoE layer to run once in each pass, but {fault}. If a model's stacks "
            f"run separately, as an encoder and a decoder do, {self._tool} one whole stack at a time."
        )


def _find_cache(values: Iterable[Any]) -> Any:
    """By its type's methods, since transformers has called the argument `past_key_values` and `cache`."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)


def real_positions(mask: Any, shape: tuple[int, int], past: int) -> tuple[Tensor, Tensor]:
    """From the attention mask of S tokens that follow `past` cached positions, [B]: how many of those are
    real tokens, and [B,S] bool: False at padding."""
    rows, length = shape
    cached = torch.full((rows,), past)
    if isinstance(mask, Mapping) and "full_attention" in mask:
        mask = mask["full_attention"]
    if mask is None:
        return cached, torch.ones(shape, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.ndim in (2, 4) and len(mask) in (1, rows):
        start = past if mask.shape[-1] >= past + length else mask.shape[-1] - length
        if start >= 0 and (mask.ndim == 2 or mask.shape[2] == length):
            real = mask
            if mask.ndim == 4:  # a real token attends to itself, and the last one to all that are cached
                real = torch.cat([mask[:, 0, -1, :start], mask[:, 0].diagonal(start, 1, 2)], dim=1)
                real = real > -1e3 if real.is_floating_point() else real
            real = real.cpu() != 0
            return cached - (~real[:, :start]).sum(1), real[:, start : start + length].expand(shape)
    came = f"shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
    raise ValueError(
        f"cannot find the padding: attention_mask must be a 2D or 4D tensor that covers a batch of "
        f"shape {list(shape)}, got {came}"
    )
