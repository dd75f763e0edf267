"""A sharded layer under an optimiser: averaging its gradients, and keeping its state with the experts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from moelab.parallel.modes import MODES
from moelab.parallel.placing import by_rank
from moelab.parallel.processes import Processes, fingerprint

GRAD = ".grad"
States = dict[tuple[str, str], Tensor]  # by a parameter's name, and GRAD or a key of the optimiser's state


@torch.no_grad()
def average(
    peers: Processes,
    group: Any,
    mode: str,
    row: Sequence[int],
    parts: dict[str, nn.Parameter],
    label: str,
    check: bool,
) -> Tensor:
    """Average the gradients in place over the batches of `peers` and of their copies, and give their norm."""
    grads, like = {name: p.grad for name, p in parts.items() if p.grad is not None}, parts["down"]
    me, wide = peers.held.start, torch.promote_types(like.dtype, torch.float32)
    with peers.before_roll_call():
        copies = _copies(group, peers)
        if copies:
            held = f"rank {me}'s part {fingerprint(*parts.values()) if check else 'unchecked'}"
            copies.agree(f"{held} (copies must all hold the same) of {label}, {list(grads)}")
    number = copies.size if copies else 1
    peers.agree(f"{label}, in {number} copies")
    counts, own = Counter(row), by_rank(row, peers.size)[me]
    replicas = like.new_tensor([counts[expert] for expert in own] or 1, dtype=wide)
    squares = like.new_zeros(1, dtype=wide)
    for grad in grads.values():
        # The backward pass has added up the ranks' losses, if they have their own.
        grad /= number * (peers.size if MODES[mode].own_tokens else 1)
        if copies:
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


def check_not_replicated(part: Tensor, peers: Processes) -> None:
    """Refuse a call from a DDP that takes the different ranks' parts for copies of one."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and any(p is part for p in (*ddp._module_parameters, *ddp.modules_buffers)):
        own, its = (set(dist.get_process_group_ranks(group)) for group in (peers.group, ddp.process_group))
        if len(own & its) > 1:
            raise RuntimeError(
                "DistributedDataParallel takes this layer's experts for replicated, and may have overwritten "
                "them with rank 0's: build the model again, and wrap it with moelab.parallel.data_parallel"
            )


def slot_states(parts: dict[str, nn.Parameter], optimizer: Optimizer | None) -> States:
    """What must move with the experts, beside their weights."""
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    states = {}
    for name, part in parts.items():
        for key, value in {GRAD: part.grad, **(optimizer.state.get(part, {}) if optimizer else {})}.items():
            if isinstance(value, Tensor) and value.ndim:
                if value.shape != part.shape:
                    raise ValueError(
                        f"optimizer must keep its state element by element, but {key} has shape "
                        f"{list(value.shape)} for a {name} of {list(part.shape)}: make a new one instead"
                    )
                states[name, key] = value
    return states


def follow(
    old: dict[str, nn.Parameter], new: dict[str, nn.Parameter], states: States, optimizer: Optimizer | None
) -> None:
    """Give the `new` parameters their `states`, and the `old` ones' places in the optimiser."""
    for name, part in new.items():
        moved = {key: value for (owner, key), value in states.items() if owner == name}
        part.grad = moved.pop(GRAD, None)
        if optimizer is not None:
            for group in optimizer.param_groups:
                group["params"][:] = [part if p is old[name] else p for p in group["params"]]
            if old[name] in optimizer.state:
                optimizer.state[part] = optimizer.state.pop(old[name]) | moved
