"""Finding a model's MoE layers, and reading each one's routing as it runs."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from moelab.hf.hooks import Hooks
from moelab.layer import MoE, Router
from moelab.routing import Routing


class Reading(NamedTuple):
    """One layer's routing of one batch, copied to the CPU."""

    shape: tuple[int, ...]  # the layer's input without its last axis: N tokens in all
    ids: Tensor  # [N,K]
    weights: Tensor  # [N,K]
    logits: Tensor | None  # [N,E]


def find_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, each `moelab.MoE` and each experts module of transformers' common interface."""
    found = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, MoE) or all(hasattr(module, a) for a in ("is_transposed", "num_experts"))
    }
    if not found:
        raise ValueError(
            f"model ({type(model).__name__}) has no experts to record or replay: expected moelab.MoE layers, "
            "or a transformers model that uses the common experts interface (Llama 4 does not)"
        )
    return found


def is_from_transformers(model: nn.Module, name: str) -> bool:
    """Whether the layer called `name`, or any module around it, is one of transformers'."""
    parts = name.split(".")
    around = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1))
    return any(type(module).__module__.startswith("transformers") for module in around)


def layer_numbers(names: list[str]) -> list[int]:
    """3 for "model.layers.3.mlp.experts". Names that do not number their layers are counted from 0."""
    numbers = [[int(part) for part in name.split(".") if part.isdecimal()] for name in names]
    for column in zip(*numbers, strict=False):
        if len(set(column)) == len(names):
            return list(column)
    return list(range(len(names)))


def in_backward() -> bool:
    """Gradient checkpointing runs layers again during the backward pass, which must not count twice."""
    return ModuleTracker().is_bw


def experts_inputs(experts: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
    """The tokens, ids and weights in a call of transformers' experts, whatever a family names them."""
    return list(inspect.signature(experts.forward).bind(*args, **kwargs).arguments.values())[:3]


def tap(model: nn.Module, name: str, report: Callable[[Reading], None], hooks: Hooks) -> None:
    """Until `hooks` closes, call `report` each time that the layer called `name` routes a batch."""
    layer = model.get_submodule(name)
    if isinstance(layer, MoE):
        _tap_moelab(layer, report, hooks)
    else:
        _tap_transformers(layer, model.get_submodule(name.rpartition(".")[0]), report, hooks)


def _tap_moelab(layer: MoE, report: Callable[[Reading], None], hooks: Hooks) -> None:
    routed: list[tuple[Routing, Tensor | None]] = []
    computed: list[Tensor] = []

    def keep_logits(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        # A call of our own might draw random numbers, and a checkpointed rerun would not repeat it.
        logits = original(*args, **kwargs)
        computed.append(logits.detach())
        return logits

    def after_router(_module: nn.Module, _args: Any, routing: Routing) -> None:
        if not in_backward():
            routed[:] = [(routing, computed[0] if computed else None)]

    def after_layer(_module: nn.Module, args: Any, kwargs: Any, y: Tensor) -> None:
        computed.clear()
        if not in_backward():
            given = args[1] if len(args) > 1 else kwargs.get("routing")
            (ids, weights), logits = routed.pop() if given is None else (given, None)
            report(_reading(y, ids, weights, logits, layer.num_experts))

    if isinstance(layer.router, Router):
        hooks.wrap(layer.router, "logits", keep_logits)
    hooks.before(layer.router, lambda *_: computed.clear())
    hooks.after(layer.router, after_router)
    hooks.after(layer, after_layer, with_kwargs=True)


def _tap_transformers(
    experts: Any, block: nn.Module, report: Callable[[Reading], None], hooks: Hooks
) -> None:
    """Ids and weights are the experts' inputs. Logits are known by their shape among the router's outputs."""
    outputs: list[Tensor] = []
    shapes: list[torch.Size] = []  # of the block's input, whose rows it merges before the experts see them

    def before_block(_module: nn.Module, args: Any) -> None:
        shapes[:] = [x.shape for x in args[:1] if isinstance(x, Tensor)]

    def after_router(_module: nn.Module, _args: Any, output: Any) -> None:
        for value in output if isinstance(output, tuple) else (output,):
            if isinstance(value, Tensor) and value.is_floating_point() and not in_backward():
                outputs.append(value)

    def before_experts(_module: nn.Module, args: Any, kwargs: Any) -> None:
        if in_backward():
            return
        x, ids, weights = experts_inputs(experts, args, kwargs)
        shape = (x.shape[:-1].numel(), experts.num_experts)
        fitting = (v for v in outputs if v is not weights and (v.shape[:-1].numel(), v.shape[-1]) == shape)
        logits = next((v for v in fitting if not _are_probabilities(v)), None)
        outputs.clear()
        if shapes and shapes[0].numel() == x.numel() and shapes[0][-1] == x.shape[-1]:
            x = x.reshape(shapes[0])
        report(_reading(x, ids, weights, logits, experts.num_experts))

    for child_name, child in block.named_children():
        if child_name in ("gate", "router"):
            # A projection inside the router finishes first, and so is preferred to what the router returns.
            for module in (m for m in child.modules() if m is child or isinstance(m, nn.Linear)):
                hooks.after(module, after_router)
    hooks.before(block, before_block)
    hooks.before(experts, before_experts, with_kwargs=True)


def _are_probabilities(values: Tensor) -> bool:
    """Some routers return a softmax under the name of logits."""
    values = values.detach()  # or `abs` saves a tensor, which a checkpointed rerun would not
    return bool((values >= 0).all() and ((values.float().sum(-1) - 1).abs() < 0.02).all())


def _reading(x: Tensor, ids: Tensor, weights: Tensor, logits: Tensor | None, num_experts: int) -> Reading:
    def rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.detach().reshape(-1, tensor.shape[-1]).to("cpu", dtype, copy=True)

    ids = rows(ids, torch.int64)
    ids = ids.where((ids >= 0) & (ids < num_experts), -1).short()
    logits = None if logits is None else rows(logits, torch.float32)
    return Reading(tuple(x.shape[:-1]), ids, rows(weights, torch.float32), logits)
