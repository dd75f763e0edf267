"""A language model's input, a batch at a time: which of its tokens are real, and which predict another."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from moelab.checks import INTEGERS, check_tensor


class Batch(NamedTuple):
    ids: Tensor  # [B,S]
    options: dict[str, Any]  # the model's other arguments
    real: Tensor  # [B,S] bool: False at padding
    predicts: Tensor  # [B,S] bool: a real token follows in the same text

    @property
    def targets(self) -> Tensor:
        """[B,S]: the next token, or -100."""
        return self.ids.roll(-1, 1).long().masked_fill(~self.predicts, -100)

    def logits(self, model: nn.Module) -> Tensor:
        """[B,S,V]. The input goes to the model's device, unless an offloaded model's hooks see to that."""
        pad = getattr(getattr(model, "config", None), "pad_token_id", None)
        if pad is not None and self.options.get("attention_mask") is None:
            ends = self.ids[:, [0, -1]] == pad
            if (ends.any(0) & ~ends.all(0)).any():
                raise ValueError(
                    "these ids seem padded: pass the tokenizer's whole output, with its attention_mask"
                )
        device = next(model.parameters()).device
        moved = {
            name: value.to(device) if isinstance(value, Tensor) and device.type != "meta" else value
            for name, value in {"ids": self.ids, **self.options}.items()
        }
        output = model(
            moved.pop("ids"), **{"use_cache": False} if hasattr(model, "generate") else {}, **moved
        )
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != self.ids.shape:
            raise TypeError(f"{type(model).__name__} must be a language model, with logits for each token")
        return logits


def each_batch(name: str, batches: Any) -> Iterator[Tensor | Mapping[str, Any]]:
    many = isinstance(batches, Iterable) and not isinstance(batches, Tensor | Mapping | str)
    for batch in batches if many else [batches]:
        if not isinstance(batch, Tensor | Mapping):
            raise TypeError(
                f"{name} must be the model's input, and each batch of it a tensor or a dict of keyword "
                f"arguments; got a batch of type {type(batch).__name__}"
            )
        yield batch


def read_batches(batches: Any, task: str) -> Iterator[Batch]:
    """Check each batch and find its real tokens, with a progress bar."""
    total = len(batches) if isinstance(batches, Sized) and not isinstance(batches, Tensor | Mapping) else None
    predicted = 0
    for batch in tqdm(each_batch("batches", batches), task, total, leave=False, unit="batch", delay=2):
        options = {"input_ids": batch} if isinstance(batch, Tensor) else dict(batch)
        ids = options.pop("input_ids", None)
        check_tensor(
            "input_ids, as a tokenizer gives them with return_tensors='pt',", ids, ("B", "S"), INTEGERS
        )
        labels, _ = options.pop("labels", None), options.pop("use_cache", None)
        mask = options.get("attention_mask")
        if mask is not None and mask.shape != ids.shape:
            raise ValueError(
                f"attention_mask must have the ids' shape {list(ids.shape)}, got {list(mask.shape)}"
            )
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) != 0
        continues = real.clone()
        continues[:, :1] = False
        if (positions := options.get("position_ids")) is not None:  # texts packed into a row start at 0
            continues &= positions.to(ids.device) != 0
        if labels is not None:
            continues &= labels.to(ids.device) != -100
        predicts = real & continues.roll(-1, 1)
        predicted += int(predicts.sum())
        yield Batch(ids, options, real, predicts)
    if not predicted:
        raise ValueError("batches must hold a text of two tokens or more")
