"""Hooks on the optimisers of sharded experts: they label its state for checkpoints, and refuse a wrong step.

`torch.distributed.checkpoint` takes the ranks' tensors under one key for copies, and keeps one. So in a
layer's or an optimiser's state_dict, a rank's own tensor is {label: tensor}, which has a key of its own.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from moelab._compat import managed_by_fsdp

_layers: weakref.WeakSet[Any] = weakref.WeakSet()
_labels: weakref.WeakKeyDictionary[Optimizer, dict[Tensor, str]] = weakref.WeakKeyDictionary()  # of its state


def watch(layer: Any) -> None:
    _layers.add(layer)
    _hook_every_step()


def unlabel(value: Any, label: str) -> Any:
    saved = str(next(iter(value), "")) if isinstance(value, dict) else ""
    if saved.startswith("rank ") and saved != label:
        raise ValueError(f"this state_dict is the part of {saved}, and this is {label}")
    return value[label] if saved == label else value


def adopt(optimizer: Optimizer, *, up_to_date: bool = False) -> None:
    """Record the label of each part that it trains. Unless `up_to_date`, refuse state under another."""
    held = {p for group in optimizer.param_groups for p in group["params"]}
    labels = {p: layer.part_label for layer in _layers for p in layer.parts.values() if p in held}
    if not labels:
        return
    if optimizer not in _labels:
        optimizer.register_state_dict_post_hook(_label_state)
        optimizer.register_load_state_dict_post_hook(functools.partial(adopt, up_to_date=True))
    for part, label in labels.items():
        state = optimizer.state.get(part, {})
        if state and not up_to_date and _labels.get(optimizer, {}).get(part, label) != label:
            raise RuntimeError("place() moved this optimiser's experts: pass optimizer=, or make a new one")
        state.update({key: unlabel(value, label) for key, value in state.items()})
    _labels[optimizer] = labels


def _label_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for part, i in zip(group["params"], numbered["params"], strict=True):
            if (label := _labels[optimizer].get(part)) and (own := saved["state"].get(i)):
                saved["state"][i] = own | {key: {label: t} for key, t in own.items() if getattr(t, "ndim", 0)}


@functools.cache
def _hook_every_step() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: torch.compiler.disable(_before_step)(optimizer))


def _before_step(optimizer: Optimizer) -> None:
    adopt(optimizer)
    held = [p for group in optimizer.param_groups for p in group["params"]]
    idle = {id(p) for p in held if p.grad is None}
    cut = any(hasattr(p, "device_mesh") for p in held)
    for layer in _layers:
        trained = {p for p in layer.parts.values() if p.grad is not None}
        if trained and idle.intersection(layer.replaced):
            raise RuntimeError(
                "this optimiser holds experts that shard() or place() has replaced: make it after shard(), "
                "and pass it to place()"
            )
        fsdp = cut or managed_by_fsdp(layer)
        if layer.averaging.pending and (layer.averaging.copies or fsdp) and trained.intersection(held):
            raise RuntimeError("call moelab.parallel.average_gradients before this optimiser's step")
