"""`record`: collect the routing of everything that a model runs inside a `with` block."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moelab.checks import check_flags
from moelab.hf.hooks import Hooks
from moelab.hf.passes import Passes
from moelab.hf.taps import Reading, layer_numbers, tap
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
    if tokenizer is not None and (isinstance(tokenizer, bytes) or not hasattr(tokenizer, "decode")):
        raise TypeError(f"tokenizer must be a transformers tokenizer, got {type(tokenizer).__name__}")
    check_flags(logits=logits)
    recording = Recording(model, tokenizer, logits)
    with Hooks() as hooks:
        recording._attach(model, hooks)
        hooks.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code skips new hooks
        yield recording


class Recording(Passes):
    """What `record` yields."""

    def __init__(self, model: nn.Module, tokenizer: Any, logits: bool) -> None:
        super().__init__(model, "record")
        self._tokenizer, self._logits = tokenizer, logits
        self._passes: list[dict[str, Tensor]] = []  # each holds arguments of `from_ids` for its tokens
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
        self._follow(model, hooks)

    def _on_layer(self, name: str, reading: Reading) -> None:
        if name in self._ran:
            self._check_whole_pass()
        self._ran[name] = reading if self._logits else reading._replace(logits=None)
        if len(self._ran) == len(self._names):
            readings, self._ran = [self._ran[name] for name in self._names], {}
            self._add_pass(readings)

    def _add_pass(self, readings: list[Reading]) -> None:
        call, keep = self._call, self._keep(readings[0].shape)
        seen = {tuple(reading.ids.shape) for reading in readings}
        if len(seen) > 1 or len(readings[0].ids) != keep.numel():
            raise ValueError(
                f"record needs each MoE layer to route the input's {keep.numel()} tokens with one top-k, "
                f"got ids of shapes {sorted(seen)}"
            )
        if self._passes and (top_k := self._passes[0]["ids"].shape[2]) != readings[0].ids.shape[1]:
            raise ValueError(
                f"a trace has one top-k, and this pass has {readings[0].ids.shape[1]} after passes with "
                f"{top_k}: record each in a block of its own"
            )
        self._count_texts(len(keep))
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
            no_expert=self._num_experts,  # as transformers marks an expert on another rank
            layers=layer_numbers(self._names),
            tokens=tokens,
            token_ids=token_ids,
            labels=[f"text {index}" for index in range(self._texts)],
        )
