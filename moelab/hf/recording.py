"""`record`: collect the routing of everything that a model runs inside a `with` block."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moelab.checks import check_flags
from moelab.hf.blocks import Block
from moelab.hf.hooks import Hooks
from moelab.hf.passes import Pass, Passes
from moelab.hf.store import Store
from moelab.hf.taps import Reading, margins, rerunning, tap, trace_ids
from moelab.hf.tokens import check_tokenizer, token_texts
from moelab.host import on_host
from moelab.traces import RoutingTrace
from moelab.traces.integers import as_int


@contextmanager
def record(
    model: nn.Module, *, tokenizer: Any = None, logits: bool = True, layers: Iterable[int] | None = None
) -> Iterator["Recording"]:
    """Record where each token goes: `with record(model) as recording: ...`, then `recording.trace`.

    Each row of each batch becomes one text, without its padding, and tokens that continue it through
    `generate` or a KV cache are added to it. A copy of the model made inside the block is not recorded.
    `generate` compiles for a static cache as usual; other compiled code runs eagerly inside the block.

    Args:
        model: a transformers MoE model, or any module that holds `moelab.MoE` layers, in any wrapper.
        tokenizer: a transformers tokenizer, to keep each token's text.
        logits: keep the router's logits, and so its margins. They take 4*L*E bytes a token.
        layers: the model's numbers of the MoE layers to record; all by default.
    """
    if tokenizer is not None:
        check_tokenizer(tokenizer)
    check_flags(logits=logits)
    if layers is not None:
        if not isinstance(layers, Iterable):
            raise TypeError(f"layers must be a list of layer numbers, got {layers!r}")
        layers = [as_int("each of layers", layer, 0) for layer in layers]
    recording = Recording(model, tokenizer, layers)
    with Hooks() as hooks:
        recording._attach(model, logits, hooks)
        yield recording


class Recording(Passes):
    """What `record` yields."""

    def __init__(self, model: nn.Module, tokenizer: Any, layers: Iterable[int] | None) -> None:
        super().__init__(model, "record", layers)
        self._tokenizer, self._store = tokenizer, Store()
        self._steps = self._top_k = 0
        self._generated = self._compiled = False
        self._trace: RoutingTrace | None = None

    @property
    def trace(self) -> RoutingTrace:
        """Everything recorded so far, text after text, each text's tokens in order."""
        if self._trace is None:
            if not self._steps:
                if self._ran:
                    self._refuse_pass()
                raise ValueError("nothing was recorded: run the model inside the `with record(model)` block")
            self._trace = self._assemble()
        return self._trace

    def _attach(self, model: nn.Module, logits: bool, hooks: Hooks) -> None:
        whole = self._follow(model, hooks)
        for block in self._blocks:
            tap(block, self._on_block, hooks, logits=logits, rows=not whole)

    def _compiled_call(self, model: Any, original: Callable[..., Any], *args: Any) -> Any:
        """The pass is followed from outside the compiled forward, and the taps are compiled into it."""
        compiled, self._compiled = original(*args), True

        def call(**inputs: Any) -> Any:
            self._eager.__exit__(None, None, None)
            try:
                return compiled(**inputs)
            finally:
                self._eager.__enter__()

        return functools.partial(self._forward, (), call)

    def _on_block(self, block: Block, reading: Reading) -> None:
        if not rerunning():
            self._note_block(block, reading.shape, reading)

    def _gather(self, ran: list[Any]) -> dict[str, Tensor]:
        """[N,L,...] columns. A compiled forward makes them in its graph, and so has few outputs."""
        if any(reading.ids.shape != ran[0].ids.shape for reading in ran):
            raise ValueError(
                "record needs each MoE layer to route the same tokens with one top-k, got ids of shapes "
                f"{sorted({tuple(reading.ids.shape) for reading in ran})}"
            )
        layers = {name: [getattr(reading, name) for reading in ran] for name in ("ids", "weights", "logits")}
        if any(reading.margins is not None for reading in ran):
            layers["score_margins"] = [self._margins(reading) for reading in ran]
        device = ran[0].ids.device
        columns = {
            name: torch.stack([part if part.device == device else part.to(device) for part in parts], dim=1)
            for name, parts in layers.items()
            if all(part is not None for part in parts)
        }
        return columns | {"ids": trace_ids(columns["ids"], self._num_experts)}

    def _margins(self, reading: Reading) -> Tensor | None:
        """A plain router among biased ones chooses by its logits."""
        if reading.margins is None and reading.logits is not None:
            return margins(reading.logits, reading.ids)
        return reading.margins

    def _add_pass(self, done: Pass, columns: dict[str, Tensor]) -> None:
        count, _, top_k = columns["ids"].shape
        if count != done.keep.numel():
            raise ValueError(
                f"record needs the MoE layers to route the input's {done.keep.numel()} tokens, got {count}"
            )
        if self._steps and top_k != self._top_k:
            raise ValueError(
                f"a trace has one top-k, and this pass has {top_k} after passes with {self._top_k}: "
                "record each in a block of its own"
            )
        if self._compiled:  # a CUDA graph writes its next outputs over these
            columns = {name: column.clone() for name, column in columns.items()}
        texts = done.texts.flatten()
        columns["text_ids"], columns["keep"] = texts, done.keep.flatten()
        columns["step_ids"] = torch.full_like(texts, self._steps)
        columns["decode"] = torch.full_like(texts, done.decode, dtype=torch.bool)
        if self._pass is not None:
            ids = torch.full_like(texts, -1) if done.token_ids is None else done.token_ids.flatten()
            columns["token_ids"] = ids.to(torch.int64, copy=True)
        self._store.add(columns)
        self._steps, self._top_k, self._trace = self._steps + 1, top_k, None
        self._generated |= self._generation.running

    @on_host
    def _assemble(self) -> RoutingTrace:
        fields: dict[str, Any] = self._store.join()
        if not self._generated:
            del fields["step_ids"], fields["decode"]
        if "token_ids" in fields and not (fields["token_ids"] >= 0).any():
            del fields["token_ids"]
        if "token_ids" in fields and self._tokenizer is not None:
            token_ids, tokens = fields["token_ids"], []
            runs = (2 * fields["text_ids"] + (token_ids >= 0)).unique_consecutive(return_counts=True)[1]
            for run in map(Tensor.tolist, token_ids.split(runs.tolist())):
                tokens += token_texts(self._tokenizer, run) if run[0] >= 0 else ["<embedding>"] * len(run)
            fields["tokens"] = tuple(tokens)
        return RoutingTrace(
            **fields,
            num_experts=self._num_experts,
            layers=tuple(block.layer for block in self._blocks),
            labels=tuple(f"text {index}" for index in range(self._texts)),
        )
