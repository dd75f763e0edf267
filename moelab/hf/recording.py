"""`record`: collect the routing of everything that a model runs inside a `with` block."""

import functools
import inspect
import math
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moelab.hf.generation import Generation, real_positions
from moelab.hf.hooks import Hooks
from moelab.hf.taps import Reading, find_layers, in_backward, is_from_transformers, layer_numbers, tap
from moelab.hf.tokens import token_texts
from moelab.traces import RoutingTrace


@contextmanager
def record(model: nn.Module, *, tokenizer: Any = None, logits: bool = True) -> Iterator["Recording"]:
    """Record where each token goes: `with record(model) as recording: ...`, then `recording.trace`.

    Each row of each batch becomes one text, without its padding, and tokens that continue it through
    `generate` or a KV cache are added to it. Compiled code runs eagerly inside the block.
    A copy of the model made inside the block is not recorded.

    Args:
        model: a transformers MoE model, or any module that holds `moelab.MoE` layers. Part of a transformers
            model gives a warning, since its padding and its layers' numbers cannot be seen from there.
        tokenizer: a transformers tokenizer, to keep each token's text.
        logits: keep the router's logits where it exposes them. They take 4*L*E bytes a token.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    recording = Recording(model, tokenizer, logits)
    with Hooks() as hooks:
        recording._attach(model, hooks)
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips new hooks
        yield recording


@dataclass
class _Call:
    """A forward pass of a whole transformers model, in progress."""

    module: nn.Module
    keep: Tensor  # [B,S] bool
    token_ids: Tensor | None  # [B,S]
    first_text: int | None  # the text that row 0 continues, or None if the rows are new
    length: int  # positions in the cache after this pass


class Recording:
    """What `record` yields."""

    def __init__(self, model: nn.Module, tokenizer: Any, logits: bool) -> None:
        layers = find_layers(model)
        sizes: set[Any] = {layer.num_experts for layer in layers.values()}
        if len(sizes) > 1:
            raise ValueError(f"model's layers must have one number of experts, got {sorted(sizes)}")
        self._names, self._num_experts = list(layers), sizes.pop()
        self._tokenizer, self._logits = tokenizer, logits
        self._generation, self._warned = Generation(), False
        self._call: _Call | None = None
        self._readings: dict[str, Reading] = {}  # of the pass in progress
        self._passes: list[dict[str, Tensor]] = []  # each holds arguments of `from_ids` for its tokens
        self._texts = self._first_text = 0  # texts so far, and the one in row 0 of the last pass
        self._caches: weakref.WeakKeyDictionary[Any, tuple[int, int, int]] = weakref.WeakKeyDictionary()
        self._trace: RoutingTrace | None = None

    @property
    def trace(self) -> RoutingTrace:
        """Everything recorded so far, text after text, each text's tokens in order."""
        if self._trace is None:
            if not self._passes:
                self._check_whole_pass()
                raise ValueError("nothing was recorded: run the model inside the `with record(model)` block")
            self._trace = self._assemble()
        return self._trace

    def _attach(self, model: nn.Module, hooks: Hooks) -> None:
        for name in self._names:
            tap(model, name, functools.partial(self._on_layer, name), hooks)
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
                f"model ({type(model).__name__}) is not a whole transformers model, so record cannot see the "
                "attention mask, the token ids, the cache or the model's layer numbers: padding is kept, "
                "each call starts new texts, and layers are numbered within this part. Record the whole "
                "model, and take layer n with trace.ids[:, trace.layers.index(n)].",
                stacklevel=4,
            )

    def _before(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if in_backward() or (self._call is not None and self._call.module is not module):
            return  # the outermost model speaks for those inside it
        self._call, self._readings = None, {}
        arguments = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        token_ids = arguments.get("input_ids")
        inputs = arguments.get("inputs_embeds") if token_ids is None else token_ids
        if not isinstance(inputs, Tensor) or inputs.ndim < 2:
            return
        if not self._warned and self._generation.is_unwatched():
            self._warned = True
            warnings.warn(
                f"generate was called on a model around the recorded {type(module).__name__}, so record "
                "cannot follow it: finished rows, beams and tokens that are fed again stay in the trace. "
                "Record the model whose generate you call.",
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

    def _on_layer(self, name: str, reading: Reading) -> None:
        if name in self._readings:
            self._check_whole_pass()
        self._readings[name] = reading if self._logits else reading._replace(logits=None)
        if len(self._readings) == len(self._names):
            readings, self._readings = [self._readings[name] for name in self._names], {}
            self._add_pass(readings)

    def _after(self, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any = None) -> None:
        if self._call is None or self._call.module is not module:
            return
        call, self._call = self._call, None
        if output is None:  # the model raised
            self._readings = {}
            return
        self._check_whole_pass()
        cache = _find_cache(output.values() if isinstance(output, Mapping) else output)
        if cache is not None:
            self._caches[cache] = (self._first_text, len(call.keep), call.length)

    def _check_whole_pass(self) -> None:
        if self._readings:
            missing, self._readings = [name for name in self._names if name not in self._readings], {}
            raise ValueError(
                f"record needs each MoE layer to run once in each pass, but {', '.join(missing[:3])} did not "
                "run. If the model has stacks that run separately, such as an encoder and a decoder, "
                "record one whole stack at a time."
            )

    def _add_pass(self, readings: list[Reading]) -> None:
        call, shape = self._call, readings[0].shape
        # Outside a transformers model, the axis before the hidden one runs along a text.
        grid = (math.prod(shape[:-1]), math.prod(shape[-1:]))
        keep = torch.ones(grid, dtype=torch.bool) if call is None else call.keep
        seen = {tuple(reading.ids.shape) for reading in readings}
        if len(seen) > 1 or len(readings[0].ids) != keep.numel():
            raise ValueError(
                f"record needs each MoE layer to route the input's {keep.numel()} tokens with one top-k, "
                f"got ids of shapes {sorted(seen)}"
            )
        if call is None or call.first_text is None:
            self._first_text, self._texts = self._texts, self._texts + len(keep)
        else:
            self._first_text = call.first_text
        fields = {"text_ids": keep.nonzero()[:, 0] + self._first_text}
        for name in ("ids", "weights", "logits"):
            layers = [getattr(reading, name) for reading in readings]
            if all(layer is not None for layer in layers):
                fields[name] = torch.stack(layers, dim=1)[keep.flatten()]
        if call is not None:
            fields["token_ids"] = torch.full_like(fields["text_ids"], -1)
            if call.token_ids is not None:
                fields["token_ids"] = call.token_ids.cpu()[keep].long()
        self._passes.append(fields)
        self._trace = None

    def _assemble(self) -> RoutingTrace:
        order = torch.cat([fields["text_ids"] for fields in self._passes]).argsort(stable=True)
        names = set.intersection(*map(set, self._passes))
        joined = {name: torch.cat([fields[name] for fields in self._passes])[order] for name in names}
        token_ids, tokens = joined.pop("token_ids", None), None
        if token_ids is not None and not (token_ids >= 0).any():
            token_ids = None
        if token_ids is not None and self._tokenizer is not None:
            tokens = []
            runs = (2 * joined["text_ids"] + (token_ids >= 0)).unique_consecutive(return_counts=True)[1]
            for run in map(Tensor.tolist, token_ids.split(runs.tolist())):
                tokens += token_texts(self._tokenizer, run) if run[0] >= 0 else ["<embedding>"] * len(run)
        return RoutingTrace.from_ids(
            **joined,
            num_experts=self._num_experts,
            layers=layer_numbers(self._names),
            tokens=tokens,
            token_ids=token_ids,
            labels=[f"text {index}" for index in range(self._texts)],
        )


def _find_cache(values: Iterable[Any]) -> Any:
    """By its type's methods, since transformers has called the argument `past_key_values` and `cache`."""
    return next((value for value in values if hasattr(value, "get_seq_length")), None)
