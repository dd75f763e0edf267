"""`record_texts`: from strings to a trace, in batches."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from moelab.checks import check_int
from moelab.hf.blocks import find_blocks, whole_models
from moelab.hf.hooks import Hooks
from moelab.hf.recording import record
from moelab.hf.tokens import check_tokenizer
from moelab.traces import RoutingTrace


def record_texts(
    model: nn.Module,
    tokenizer: Any,
    texts: Iterable[str] | Mapping[str, Iterable[str]],
    *,
    batch_size: int = 8,
    max_length: int | None = None,
    logits: bool = False,
    layers: Iterable[int] | None = None,
) -> RoutingTrace:
    """Run a transformers model over texts, in eval mode and without gradients, and return their routing.

    Args:
        texts: strings, or a dict of label -> strings. Each string is one text of the trace.
        batch_size: texts in a forward pass.
        max_length: cut each text to this many tokens. Without it, a text past the model's context is refused.
        logits, layers: as in `record`.
    """
    check_tokenizer(tokenizer)
    check_int("batch_size", batch_size)
    if max_length is not None:
        check_int("max_length", max_length)
    if isinstance(texts, Mapping):
        pairs = [(str(label), text) for label, group in texts.items() for text in _strings(group)]
    else:
        pairs = [(f"text {index}", text) for index, text in enumerate(_strings(texts))]
    if not pairs:
        raise ValueError("texts is empty")
    if (blocks := find_blocks(model)) and not whole_models(model, blocks):
        raise TypeError(f"model must be a whole transformers model, got {type(model).__name__}")

    with record(model, tokenizer=tokenizer, logits=logits, layers=layers) as recording, Hooks() as hooks:
        whole = whole_models(model, blocks)[0]
        cut = {} if max_length is None else {"truncation": True, "max_length": max_length}
        rows = tokenizer([text for _, text in pairs], verbose=False, **cut)["input_ids"]
        context = getattr(whole.config.get_text_config(), "max_position_embeddings", None)
        longest = max(range(len(rows)), key=lambda index: len(rows[index]))
        if max_length is None and context and len(rows[longest]) > context:
            raise ValueError(
                f"the text {pairs[longest][1][:40]!r}... has {len(rows[longest]):,} tokens, and the model's "
                f"context is {context:,}: split it, or cut it with max_length"
            )
        options = {"use_cache": False}
        if "logits_to_keep" in inspect.signature(whole.forward).parameters:
            options["logits_to_keep"] = 1  # type: ignore[assignment]
        # An offloaded model's hooks move its inputs.
        device = "cpu" if whole.device.type == "meta" else whole.device
        hooks.evaluate(model)
        with (
            torch.no_grad(),
            tqdm(desc="Recording", total=sum(map(len, rows)), unit=" tokens", leave=False, delay=2) as bar,
        ):
            for start in range(0, len(rows), batch_size):
                batch = rows[start : start + batch_size]
                # Padding on the right moves no token's position, and needs no pad token.
                length = max(1, *map(len, batch))
                ids = torch.tensor([row + [-1] * (length - len(row)) for row in batch], device=device)
                model(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
                bar.update(sum(map(len, batch)))
    return recording.trace.with_labels([label for label, _ in pairs])


def _strings(texts: Any) -> list[str]:
    if hasattr(texts, "columns"):
        raise TypeError("texts must be strings, got a table: pass its column of text")
    found = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    for text in found:
        if not isinstance(text, str):
            raise TypeError(f"texts must be strings, or a dict of label -> strings, got {text!r:.80}")
    return found
