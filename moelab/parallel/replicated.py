"""A model with sharded layers, beside data parallelism: DDP for what is replicated, and the rest by hand."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm

from moelab.parallel.sharded import ShardedMoE


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)`, which leaves every sharded layer's experts alone.

    All processes call it. Unless `process_group` is given, it makes a group of them all for its own use: on
    a layer's group, its all-reduces could come before the layer's transfers on one rank and after on another.
    """
    sharded = _sharded_parameters(model)
    ignored = {name for name, p in model.named_parameters(remove_duplicate=False) if p in sharded}
    for path, module in model.named_modules(remove_duplicate=False):  # DDP also spells names this way
        ignored |= {f"{path}.{name}" for name, p in module.named_parameters(recurse=False) if p in sharded}
    packed = {t for layer in model.modules() if isinstance(layer, ShardedMoE) for t in layer._packed.values()}
    ignored |= {name for name, t in model.named_buffers(remove_duplicate=False) if t in packed}
    ignored.update(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(ignored))
    if options.get("process_group") is None and options.get("device_mesh") is None:
        options["process_group"] = dist.new_group()
    return DistributedDataParallel(model, **options)


def average_gradients(model: nn.Module, copies: Any = None) -> Tensor:
    """Make the sharded experts' gradients those of the mean loss, as `data_parallel` does for the rest.

    Every process calls it, once between the last backward pass and the optimiser's step.

    Args:
        model: a sharded layer, or any module that holds some.
        copies: the group of the processes that hold these same parts, in data-parallel copies of the model.

    Returns:
        The 2-norm of the whole model's gradients, as one process would have them.
    """
    sharded = _sharded_parameters(model)
    norms = [layer._average_gradients(copies) for layer in model.modules() if isinstance(layer, ShardedMoE)]
    others = [p.grad for p in model.parameters() if p not in sharded and p.grad is not None]
    return get_total_norm([*norms, *others])


def _sharded_parameters(model: nn.Module) -> set[nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [layer for layer in model.modules() if isinstance(layer, ShardedMoE)]
    if not layers:
        raise ValueError(f"model must hold a layer from shard(), and this {type(model).__name__} has none")
    return {p for layer in layers for p in layer._parts.values()}
