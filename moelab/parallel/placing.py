"""A placement on the parallel layer: its row, moving experts and their optimiser state, and replicas."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from moelab.layer import MoE
from moelab.layout import split
from moelab.parallel.modes import MODES
from moelab.parallel.optimizers import adopt
from moelab.parallel.processes import Processes
from moelab.parallel.virtual import add
from moelab.placement import Placement
from moelab.traces.fields import as_tensor

Row = Placement | Tensor | Sequence[int]
GRAD = ".grad"
States = dict[tuple[str, str], Tensor]  # by a parameter's name, and GRAD or a key of the optimiser's state


def check_row(placement: Row, num_experts: int, mode: str, ranks: int) -> tuple[int, ...]:
    """The expert in each slot."""
    if not MODES[mode].own_experts:
        raise ValueError(
            f"placement needs mode DEP or TEP, got {mode}, where every rank has a slice of every expert"
        )
    if isinstance(placement, Placement):
        if (placement.ranks, placement.num_experts) != (ranks, num_experts):
            raise ValueError(
                f"placement must be for {ranks} ranks and {num_experts} experts, got {placement!r}: pass a "
                f"row of plan_placement(trace, ranks={ranks}), from a trace of this model"
            )
        if len(placement.layers) > 1:
            raise ValueError(
                f"placement must be one layer's, got {placement!r}: pass placement.table[i], where "
                "placement.layers[i] is this layer"
            )
        placement = placement.table[0]
    if isinstance(placement, Tensor) and placement.ndim == 2:
        raise ValueError(f"placement must be one layer's row, table[i], got shape {list(placement.shape)}")
    row = as_tensor("placement", placement, ("slots",))
    try:
        return tuple(Placement(row[None], ranks=ranks, num_experts=num_experts).table[0].tolist())
    except ValueError as error:
        raise ValueError(f"placement must be a row of a Placement's table, where {error}") from None


def check_row_for(layer: MoE, placement: Row, mode: str, ranks: int) -> tuple[int, ...]:
    row = check_row(placement, layer.num_experts, mode, ranks)
    if layer.batch_invariant and len(row) > layer.num_experts:
        raise ValueError(
            f"placement must have {layer.num_experts} slots for a batch_invariant layer, got {len(row)}: a "
            "token's replica, and so the order of its sum, would depend on the rest of the batch"
        )
    return row


def by_rank(row: Sequence[int], ranks: int) -> list[list[int]]:
    return [list(row[own.start : own.stop]) for own in split(len(row), ranks)]


def transfers(before: list[list[int]], after: list[list[int]]) -> list[list[list[int]]]:
    """The experts that travel, as [from][to]. Of an expert's holders, the one that has sent least sends."""
    holders: dict[int, list[int]] = {}
    for rank, own in enumerate(before):
        for expert in own:
            holders.setdefault(expert, []).append(rank)
    moves: list[list[list[int]]] = [[[] for _ in after] for _ in before]
    sent = [0] * len(before)
    for target, (old, new) in enumerate(zip(before, after, strict=True)):
        for expert in sorted(set(new) - set(old)):
            source = min(holders[expert], key=sent.__getitem__)
            moves[source][target].append(expert)
            sent[source] += 1
    return moves


def move_experts(
    peers: Processes, parts: list[Tensor], old_row: Sequence[int], new_row: Sequence[int]
) -> list[Tensor]:
    """This rank's `parts`, each [its slots, ...], under `new_row`: in place, if it keeps its slot count."""
    me, before, after = peers.held.start, by_rank(old_row, peers.size), by_rank(new_row, peers.size)
    moves, old, new = transfers(before, after), before[me], after[me]
    going, coming = moves[me], [own[me] for own in moves]
    slot_of = {expert: slot for slot, expert in enumerate(old)}
    leaving = [slot_of[expert] for experts in going for expert in experts]
    place_of = {expert: i for i, expert in enumerate(expert for experts in coming for expert in experts)}

    # All arrive before any is written, so that a failed transfer leaves the layer as it was.
    arrived = [part[leaving].flatten(1) for part in parts]
    if any(experts for own in moves for experts in own):
        sizes = [list(map(len, going))], [list(map(len, coming))]
        for i, rows in enumerate(arrived):
            (arrived[i],) = peers.all_to_all([rows], *sizes)

    stays = len(new) == len(old)
    changed = [slot for slot, expert in enumerate(new) if not stays or expert != old[slot]]
    local, remote = ([slot for slot in changed if (new[slot] in slot_of) == here] for here in (True, False))
    results = [part if stays else part.new_empty(len(new), *part.shape[1:]) for part in parts]
    with torch.inference_mode():  # in which the parts may have been made
        for part, rows, result in zip(parts, arrived, results, strict=True):
            result[local] = part[[slot_of[new[slot]] for slot in local]]
            result[remote] = rows[[place_of[new[slot]] for slot in remote]].unflatten(1, part.shape[1:])
    return results


def add_replicas(peers: Processes, grad: Tensor, row: Sequence[int]) -> Tensor:
    """This rank's `grad`, [its slots, ...], with the sum over an expert's replicas in each of them.

    All add in the order of the slots, so all get the same bits.
    """
    held, replicas = by_rank(row, peers.size), Counter(row)
    own = {slot: expert for slot, expert in enumerate(held[peers.held.start]) if replicas[expert] > 1}
    going = [[slot for slot, expert in own.items() if expert in theirs] for theirs in map(set, held)]
    terms: dict[int, list[Tensor]] = {expert: [] for expert in own.values()}
    coming = [[expert for expert in theirs if expert in terms] for theirs in held]
    leaving = grad[[slot for slots in going for slot in slots]].flatten(1)
    (arrived,) = peers.all_to_all([leaving], [list(map(len, going))], [list(map(len, coming))])
    for expert, term in zip((expert for experts in coming for expert in experts), arrived, strict=True):
        terms[expert].append(term)
    total = grad.clone()
    for slot, expert in own.items():
        total[slot] = add(terms[expert]).view(grad.shape[1:])
    return total


def slot_states(parts: dict[str, nn.Parameter], optimizer: Optimizer | None) -> States:
    """What must move with the experts, beside their weights."""
    if optimizer is not None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
        adopt(optimizer)  # refuses one that missed an earlier `place`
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
