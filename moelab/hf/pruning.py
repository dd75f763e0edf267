"""`prune`: remove experts from a model for good."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moelab.hf.blocks import KEPT, Block, find_blocks, require_blocks, whole_models
from moelab.hf.experts import Model
from moelab.hf.hooks import is_hooked
from moelab.hf.intervening import Expert, check_enough_left, experts_by_layer
from moelab.layer import MoE, Router
from moelab.quantized import Quantized

Edit = tuple[Any, str, Any]  # an object, and the name and new value of one of its attributes
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")  # in configs


def prune(model: Model, experts: Iterable[Expert]) -> Model:
    """Remove these (layer, expert) pairs in place, equally many from each layer, and return the model.

    The other experts keep their order, and `model.kept_experts[layer][new]` is the id that one had at first.
    `save_pretrained` then writes a model that plain transformers loads. After an error nothing has changed.
    """
    blocks = require_blocks(model, "prune")
    removed = experts_by_layer("experts", blocks, experts)
    if not removed:
        return model
    kept = [
        [e for e in range(block.num_experts) if e not in removed.get(block.layer, ())] for block in blocks
    ]
    if len(sizes := {len(own) for own in kept}) > 1:
        raise ValueError(
            f"prune must leave every layer the same number of experts, got {min(sizes)} to {max(sizes)}. "
            "To remove any others, use intervene(model, ban=...)"
        )
    for block, own in zip(blocks, kept, strict=True):
        _check(block, own, blocks)
    if hasattr(model, "peft_config"):
        raise ValueError("a PEFT model saves only its adapter: call merge_and_unload(), and prune the result")
    copies: dict[int, Any] = {}
    for module in model.modules():  # other models may have been built from the same config
        if "config" in vars(module):
            module.config = copy.deepcopy(module.config, copies)
    edits = _edits(model, blocks, sizes.pop())
    table = {
        block.layer: [block.original_ids[e] for e in own] for block, own in zip(blocks, kept, strict=True)
    }
    for block, own, its_edits in zip(blocks, kept, edits, strict=True):
        before, first = block.num_experts, {"of": block.original_count, "ids": table[block.layer]}
        for owner, name, value in its_edits:
            if isinstance(value, Tensor):
                value = _take(getattr(owner, name), value, own, before)
            setattr(owner, name, value)
        if (config := block.config) is None:
            setattr(block.experts, KEPT, first)
        else:  # so that it is saved
            setattr(config, KEPT, getattr(config, KEPT, {}) | {str(block.layer): first})
    model.kept_experts = table  # type: ignore[assignment]
    print(f"{len(kept[0])} experts remain in each layer. model.kept_experts[layer][new id] is the old id.")
    return model


def _check(block: Block, kept: list[int], blocks: list[Block]) -> None:
    where, (groups, _) = f"cannot prune layer {block.layer}", block.groups
    ours = isinstance(block.module, MoE)
    if not (isinstance(block.router, Router) if ours else block.has_linear_router):
        raise ValueError(f"{where}: its router is not one linear layer with a top-k")
    if is_hooked(block.module) or is_hooked(block.experts):
        raise ValueError(f"{where} inside a record, replay or intervene block")
    if sum(other.router is block.router for other in blocks) > 1:
        raise ValueError(f"{where}: it shares its router")
    tensors = [*block.experts.parameters(), *block.router.parameters()]
    packed = any(isinstance(module, Quantized) for module in block.experts.modules())
    if packed or block.has_adapter or any(type(t) is not nn.Parameter or t.is_meta for t in tensors):
        raise ValueError(f"{where}: prune before you quantise, shard or offload, and merge any adapter")
    if ours and len(block.experts.down) != block.num_experts:
        raise ValueError(f"{where}: prune before you shard")
    left = torch.zeros(block.num_experts, dtype=torch.bool, device="cpu")
    left[kept] = True
    sizes = left.view(groups, -1).sum(1).tolist()
    if groups > 1 and (len(set(sizes)) > 1 or sizes[0] < 2):
        raise ValueError(
            f"{where}: its {groups} groups must keep equally many experts, and at least 2, got {sizes}. "
            "Choose them with importance(...).lowest(n), or use intervene(model, ban=...)"
        )
    check_enough_left(block, left, block.top_k)


def _edits(model: nn.Module, blocks: list[Block], count: int) -> list[list[Edit]]:
    """For each block, what differs in a model built with `count` experts. A tensor gives only a shape."""
    if all(isinstance(block.module, MoE) for block in blocks):
        return [_layer_edits(block.module, count) for block in blocks]
    if not (whole := whole_models(model, blocks)):
        raise ValueError("prune needs the whole transformers model, whose config holds the number of experts")
    config, before = whole[-1].config, blocks[0].num_experts
    names = [name for name in _COUNTS if getattr(config, name, None) == before]
    twins = []
    for size in (before, count):
        changed = copy.deepcopy(config)
        changed.update(dict.fromkeys(names, size))
        with torch.device("meta"):
            twins.append(find_blocks(type(whole[-1])(changed)))
    if [twin.num_experts for twin in twins[1]] != [count] * len(blocks):
        raise ValueError(f"cannot prune: {type(config).__name__} has no one number of experts")
    edits = [_differences(*(each.module for each in same)) for same in zip(blocks, *twins, strict=True)]
    edits[0] += [(config, name, count) for name in names]
    edits[0] += [
        (outer, name, count) for outer in whole for name in _COUNTS if vars(outer).get(name) == before
    ]
    return edits


def _differences(block: nn.Module, old: nn.Module, new: nn.Module) -> list[Edit]:
    edits: list[Edit] = []
    for (path, was), now in zip(old.named_modules(), new.modules(), strict=True):
        tensors = dict([*now.named_parameters(recurse=False), *now.named_buffers(recurse=False)])
        changed: dict[str, Any] = {n: t for n, t in tensors.items() if t.shape != getattr(was, n).shape}
        changed |= {n: v for n, v in vars(now).items() if type(v) is int and v != getattr(was, n)}
        if changed:  # the module of that class, inside any wrapper
            owner = next(m for m in block.get_submodule(path).modules() if isinstance(m, type(now)))
            edits += [(owner, name, value) for name, value in changed.items()]
    return edits


def _layer_edits(layer: MoE, count: int) -> list[Edit]:
    edits: list[Edit] = [(layer, "num_experts", count), (layer.router, "num_experts", count)]
    for owner, names in (
        (layer, "gate_up down gate_up_bias down_bias"),
        (layer.router, "weight bias selection_bias"),
    ):
        edits += [
            (owner, n, t[:count].to("meta")) for n in names.split() if (t := getattr(owner, n)) is not None
        ]
    return edits


@torch.no_grad()
def _take(tensor: Tensor, like: Tensor, kept: list[int], before: int) -> Tensor:
    """Along the one axis where the shapes differ. Rows past the experts', as for shared ones, stay."""
    (axis,) = (axis for axis, size in enumerate(like.shape) if size != tensor.shape[axis])
    rows = torch.tensor([*kept, *range(before, tensor.shape[axis])], device=tensor.device)
    taken = tensor.index_select(axis, rows)
    return nn.Parameter(taken, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else taken
