"""`intervene`: scale, ban or favour experts, for everything that a model runs inside a `with` block."""

import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moelab._compat import checkpoint_region
from moelab.checks import check_int
from moelab.hf.blocks import Block, experts_inputs, require_blocks
from moelab.hf.hooks import Hooks
from moelab.hf.steering import take_choice
from moelab.hf.taps import ADD, TOP_K, rerunning
from moelab.layer import MoE, Router
from moelab.layer.presets import PRESETS
from moelab.routing import Routing
from moelab.traces.integers import as_int

Expert = tuple[int, int]  # the model's layer number, and the expert's id


def intervene(
    model: nn.Module,
    *,
    scale: Mapping[Expert, float] | None = None,
    ban: Iterable[Expert] = (),
    bias: Mapping[Expert, float] | None = None,
    top_k: int | None = None,
) -> "Intervention":
    """Change the routing inside a `with` block, which can be entered again. Experts are (layer, expert).

    Under gradient checkpointing, call `backward` inside the block.

    Args:
        scale: multiplies an expert's output. 0 ablates it, and no token is rerouted.
        ban: experts that the router may not choose, exactly as if they were pruned.
        bias: is added to the router's logit.
        top_k: the experts that each token visits, in every layer.
    """
    blocks = require_blocks(model, "intervene on")
    if top_k is not None:
        check_int("top_k", top_k)
    scales, biases = (
        by_layer(name, blocks, _numbers(name, given)) for name, given in (("scale", scale), ("bias", bias))
    )
    bans = experts_by_layer("ban", blocks, ban)
    changes = []
    for block in blocks:
        tables = [
            _table(own.get(block.layer), block.num_experts, default)
            for own, default in ((scales, 1.0), (biases, 0.0), (bans, False))
        ]
        if top_k is not None or any(table is not None for table in tables):
            changes.append(_Change(block, tables[0], tables[1], tables[2], top_k))
            _check(changes[-1], blocks)
    return Intervention(model, changes)


def by_layer(name: str, blocks: list[Block], items: Iterable[tuple[Any, Any]]) -> dict[int, dict[int, Any]]:
    """Values by layer and expert, from pairs of an expert and its value."""
    sizes, found = {block.layer: block.num_experts for block in blocks}, dict[int, dict[int, Any]]()
    for expert, value in items:
        if not isinstance(expert, Iterable) or len(pair := tuple(expert)) != 2:
            raise TypeError(f"{name} must name each expert as (layer, expert), got {expert!r}")
        if (layer := as_int(f"a layer in {name}", pair[0], 0)) not in sizes:
            raise ValueError(f"{name} names layer {layer}, and the model's MoE layers are {tuple(sizes)}")
        found.setdefault(layer, {})[as_int(f"an expert in {name}", pair[1], 0, sizes[layer] - 1)] = value
    return found


def experts_by_layer(name: str, blocks: list[Block], experts: Any) -> dict[int, dict[int, Any]]:
    if not isinstance(experts, Iterable):
        raise TypeError(f"{name} must be (layer, expert) pairs, as importance(...).lowest(n) gives")
    return by_layer(name, blocks, [(expert, True) for expert in experts])


def check_enough_left(block: Block, left: Tensor, top_k: int) -> None:
    """Whichever groups a token keeps, they must hold `top_k` of the experts that `left` [E] marks."""
    groups, kept = block.groups
    sizes = sorted(left.view(groups, -1).sum(1).tolist())
    if sum(size >= 2 for size in sizes) >= kept:  # then an empty group is never among the best
        sizes = [size for size in sizes if size]
    if (least := sum(sizes[:kept])) < top_k:
        where = f" in the {kept} groups that a token may keep" if kept < groups else ""
        raise ValueError(f"layer {block.layer} would have {least} experts{where}, and a token needs {top_k}")


class _Change(NamedTuple):
    block: Block
    scale: Tensor | None  # [E], like the next two
    bias: Tensor | None
    banned: Tensor | None
    top_k: int | None

    def weigh(self, ids: Tensor, weights: Tensor) -> Tensor:
        assert self.scale is not None
        return weights * self.scale.to(weights)[ids.long().clamp(0, len(self.scale) - 1)]

    def edit(self, logits: Tensor) -> Tensor:
        """Columns past the experts', as for Inkling's shared ones, are left alone."""
        if self.bias is not None:
            logits = logits + F.pad(self.bias, (0, logits.shape[-1] - len(self.bias))).to(logits)
        return self.mask(logits)

    def mask(self, scores: Tensor) -> Tensor:
        if self.banned is None:
            return scores
        banned = F.pad(self.banned, (0, scores.shape[-1] - len(self.banned)))
        return scores.masked_fill(banned.to(scores.device), -math.inf)


class Intervention:
    """What `intervene` returns."""

    def __init__(self, model: nn.Module, changes: list[_Change]) -> None:
        self.model, self._changes = model, changes
        self._hooks: Hooks | None = None
        self._waiting = 0  # checkpointed runs that the backward pass has yet to repeat

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise RuntimeError("this intervention is in force already")
        with Hooks() as hooks:
            for change in self._changes:
                if any(t is not None and len(t) != change.block.num_experts for t in change[1:4]):
                    raise ValueError("the model was pruned after this intervention was made: make it again")
                self._attach(change, hooks)
            if self._changes:
                hooks.enter_context(torch.compiler.set_stance("force_eager"))
            self._hooks, self._waiting = hooks.pop_all(), 0
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        assert self._hooks is not None
        hooks, self._hooks = self._hooks, None
        hooks.close()
        if kind is None and self._waiting > 0:
            warnings.warn(
                "a checkpointed forward pass had no backward pass inside the intervene block. A later one "
                "would run the layers again unchanged, and give wrong gradients.",
                stacklevel=2,
            )

    def _attach(self, change: _Change, hooks: Hooks) -> None:
        block = change.block
        if change.top_k is not None or change.banned is not None:
            take_choice(block, hooks)
        for owner, name in block.top_k_attributes if change.top_k is not None else ():
            if isinstance(owner, nn.Module):
                hooks.set(owner, name, change.top_k)
            else:  # a config
                hooks.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, change.top_k)
        if isinstance(block.module, MoE):
            hooks.wrap(block.module, "route_tokens", functools.partial(self._route, change))
            if change.bias is not None or change.banned is not None:
                hooks.wrap(block.router, "logits", lambda logits, x: change.edit(logits(x)))
                hooks.wrap(
                    block.router, "exact_bias", lambda own: own() if own() is None else change.mask(own())
                )
        else:
            hooks.wrap(block.module, "forward", functools.partial(self._block, change))
        if change.scale is None:
            return

        # These are hooks, so that `record` sees their effect from outside the block as well as inside.
        # A copy of the model inherits them, so each checks whose module it has.
        def after_router(router: nn.Module, _args: Any, routing: Any) -> Any:
            return Routing(routing.ids, change.weigh(*routing)) if router is block.router else None

        def before_experts(experts: nn.Module, args: Any, kwargs: Any) -> Any:
            x, ids, weights = experts_inputs(experts.forward, args, kwargs)
            return ((x, ids, change.weigh(ids, weights)), {}) if experts is block.experts else None

        if isinstance(block.module, MoE):
            hooks.enter_context(block.router.register_forward_hook(after_router))
        else:
            hooks.enter_context(block.experts.register_forward_pre_hook(before_experts, with_kwargs=True))

    def _count_run(self) -> None:
        self._waiting += (checkpoint_region() is not None) - rerunning()

    def _route(self, change: _Change, original: Callable[..., Any], x: Tensor, given: Routing | None) -> Any:
        if given is not None:
            raise ValueError(f"intervene changes layer {change.block.layer}'s router, so pass it no routing")
        self._count_run()
        return original(x, given)

    def _block(self, change: _Change, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._count_run()
        if change.bias is None and change.banned is None:
            return original(*args, **kwargs)
        with Hooks() as hooks, _Editing(change) as editing:
            hooks.wrap(change.block.router, "forward", editing.start)
            output = original(*args, **kwargs)
        if editing.stage != "done":
            raise ValueError(f"cannot ban or bias in layer {change.block.layer}: {_NOT_TOP_K}")
        return output


_NOT_TOP_K = "its router does not take a top-k of scores from one linear layer"


class _Editing(TorchFunctionMode):
    """Edits the logits that a router's own code computes, and its scores up to its choice of experts."""

    def __init__(self, change: _Change) -> None:
        super().__init__()
        self._change, self.stage = change, "before"

    def start(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.stage = "projecting"
        return original(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        change, experts = self._change, self._change.block.num_experts
        if self.stage == "choosing" and func in TOP_K and args[0].shape[-1] >= experts:
            args = (change.mask(args[0]), *args[1:])
            # Scores with a group axis only rank the groups: the choice of experts comes later.
            self.stage = "done" if args[0].ndim == 2 else "choosing"
        result = func(*args, **(kwargs or {}))
        if self.stage == "projecting" and func in (F.linear, torch.mm):
            self.stage = "choosing"
            return change.edit(result)
        if self.stage == "choosing" and func in ADD and result.shape[-1] >= experts:
            return change.mask(result)  # a selection bias has been added
        return result


def _numbers(name: str, given: Any) -> list[tuple[Any, float]]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"{name} must be a dict from (layer, expert) to a number, got {given!r:.80}")
    found = [(expert, float(value)) for expert, value in (given or {}).items()]
    if odd := [value for _, value in found if not math.isfinite(value)]:
        raise ValueError(f"{name} must be finite, got {odd[0]}. To keep tokens from an expert, use ban")
    return found


def _table(values: dict[int, Any] | None, size: int, default: Any) -> Tensor | None:
    if values is None:
        return None
    dtype = torch.bool if default is False else torch.float64
    return torch.tensor([values.get(expert, default) for expert in range(size)], dtype=dtype, device="cpu")


def _check(change: _Change, blocks: list[Block]) -> None:
    block, where = change.block, f"layer {change.block.layer}"
    if block.router is None or sum(other.router is block.router for other in blocks) > 1:
        raise ValueError(f"{where} must have a router of its own")
    if change.scale is not None and block.weighs_input:
        raise ValueError(f"cannot scale in {where}: its weights scale an expert's input, not its output")
    if change.bias is None and change.banned is None and change.top_k is None:
        return
    if isinstance(block.module, MoE):
        plain = isinstance(block.router, Router) and PRESETS[block.router.preset].method == "top_k"
    else:
        plain = block.has_linear_router and bool(block.top_k_attributes)
    if not plain:
        raise ValueError(f"cannot ban, bias or change top_k in {where}: {_NOT_TOP_K}")
    left = (
        torch.ones(block.num_experts, dtype=torch.bool, device="cpu")
        if change.banned is None
        else ~change.banned
    )
    check_enough_left(block, left, change.top_k or block.top_k)
