"""A model with sharded layers, beside data parallelism: DDP for what is replicated, and the rest by hand."""

from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import get_total_norm

from moelab._compat import ddp_ignore, ddp_stop_broadcasting
from moelab.parallel.modes import MODES
from moelab.parallel.placing import by_rank
from moelab.parallel.processes import Processes, fingerprint
from moelab.parallel.sharded import ShardedMoE, describe_row


def data_parallel(model: nn.Module, **options: Any) -> DistributedDataParallel:
    """`DistributedDataParallel(model, **options)`, which leaves every sharded layer's experts on their ranks.

    From now on, a backward pass gives the experts the gradient of the mean of their group's losses.
    All processes call it. Unless `process_group` is given, it makes a group of them all for its own use: on
    a layer's group, its all-reduces could come before the layer's transfers on one rank and after on another.
    """
    layers = _layers(model)
    sharded = {p for layer in layers for p in layer.parts.values()}
    ignored = {name for name, p in model.named_parameters(remove_duplicate=False) if p in sharded}
    for path, module in model.named_modules(remove_duplicate=False):  # DDP also spells names this way
        ignored |= {f"{path}.{name}" for name, p in module.named_parameters(recurse=False) if p in sharded}
    packed = {t for layer in layers for t in layer.packed_parts.values()}
    ignored |= {name for name, t in model.named_buffers(remove_duplicate=False) if t in packed}
    ddp_ignore(model, ignored)
    if options.get("process_group") is None and options.get("device_mesh") is None:
        options["process_group"] = dist.new_group()
    wrapped = DistributedDataParallel(model, **options)
    # After the first sync, a broadcast would hide biases that have drifted, by keeping only rank 0's.
    biases = {getattr(layer.router, "selection_bias", None) for layer in layers}
    ddp_stop_broadcasting(wrapped, [k for k, t in model.named_buffers(remove_duplicate=False) if t in biases])
    everyone = set(dist.get_process_group_ranks(wrapped.process_group))
    for layer in layers:
        _take_the_mean(layer)
        layer.averaging.copies = bool(everyone - set(dist.get_process_group_ranks(layer.peers.group)))
    return wrapped


def average_gradients(model: nn.Module, copies: Any = None) -> Tensor:
    """Make the sharded experts' gradients those of the mean loss, as `data_parallel` does for the rest.

    Every process calls it, between the last backward pass and the optimiser's step. Twice equals once.

    Args:
        model: a sharded layer, or any module that holds some.
        copies: the group of the processes that hold these same parts, in data-parallel copies of the model.

    Returns:
        The 2-norm of the whole model's gradients, as one process would have them.
    """
    layers = _layers(model)
    sharded = {p for layer in layers for p in layer.parts.values()}
    norms = [_average(layer, copies) for layer in layers]
    others = [p.grad for p in model.parameters() if p not in sharded and p.grad is not None]
    others = [g.norm().full_tensor() if hasattr(g, "device_mesh") else g for g in others]  # FSDP's are cut up
    return get_total_norm([*norms, *others])


def _layers(model: nn.Module) -> list[ShardedMoE]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    layers = [layer for layer in model.modules() if isinstance(layer, ShardedMoE)]
    if not layers:
        raise ValueError(f"model must hold a layer from shard(), and this {type(model).__name__} has none")
    return layers


@torch.no_grad()
def _take_the_mean(layer: ShardedMoE) -> None:
    """The backward pass adds up the ranks' own losses. Divide the gradients so far, and all that follow."""
    if MODES[layer.mode].own_tokens and layer.averaging.divisor == 1:
        layer.averaging.divisor = layer.peers.size
        for part in layer.parts.values():
            if part.grad is not None:
                part.grad /= layer.peers.size


@torch.no_grad()
def _average(layer: ShardedMoE, group: Any) -> Tensor:
    """Average its parts' gradients in place, over its ranks' batches and their copies'. Gives their norm."""
    if not layer.parts:  # quantised, with no biases
        return torch.zeros((), device=layer.down.device)
    peers, parts, row = layer.peers, layer.parts, layer.row
    label = f"the gradients of {layer.label}, {describe_row(row)}"
    grads = {name: p.grad for name, p in parts.items() if p.grad is not None}
    like = next(iter(parts.values()))
    me, wide = peers.held.start, torch.promote_types(like.dtype, torch.float32)
    with peers.before_roll_call():
        copies = _copies(group, peers)
        if copies:
            held = ""
            if layer.runner.check:
                held = f"{fingerprint(*parts.values())} router {layer.replicated_checksum()}"
            copies.agree(f"rank {me}'s part {held} (copies must all hold the same) of {label}, {list(grads)}")
    number = copies.size if copies else 1
    peers.agree(f"{label}, in {number} copies")
    counts, own = Counter(row), by_rank(row, peers.size)[me]
    replicas = like.new_tensor([counts[expert] for expert in own] or 1, dtype=wide)
    squares = like.new_zeros(1, dtype=wide)
    _take_the_mean(layer)
    layer.averaging.pending = False
    for grad in grads.values():
        if copies:
            grad /= number
            with copies.in_step():  # not an all-reduce, whose order of summation differs from slot to slot
                rows = F.pad(grad.flatten(), (0, -grad.numel() % number)).view(number, -1)
                (total,) = copies.all_gather(copies.reduce_scatter([rows]))
            grad.copy_(total.flatten()[: grad.numel()].view(grad.shape))
        squares += (torch.linalg.vector_norm(grad.flatten(1), dim=1, dtype=wide).square() / replicas).sum()
    with peers.in_step():
        norm = peers.all_reduce([squares])[0].sqrt().squeeze()
    # One rank's overflow becomes a NaN on all, so that all their scalers skip the step.
    for grad in grads.values():
        grad[(0,) * grad.ndim] += 0 * norm
    return norm


def _copies(group: Any, peers: Processes) -> Processes | None:
    if isinstance(group, dist.ProcessGroup):
        return Processes(group, peers.timeout)
    if group is not None:
        raise TypeError(f"copies must be a ProcessGroup that this process belongs to, got {group!r}")
    if peers.size < dist.get_world_size():
        raise ValueError(
            f"copies must be given, since the layer is on {peers.size} of {dist.get_world_size()} processes: "
            "pass the group of those that hold this same part, even if that is this process alone"
        )
    return None
