"""The one adapter to a model: where its MoE blocks are, and which modules are their routers and experts."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from moelab.layer import MoE

KEPT = "moelab_kept_experts"  # what `prune` leaves in a config, or on a `moelab.MoE`


class Block(NamedTuple):
    """One MoE layer of a model. A `moelab.MoE` is its own `module` and `experts`."""

    name: str  # of the experts, as `named_modules` gives it
    layer: int  # the model's own number
    module: Any  # calls the router and then the experts
    router: Any  # with any wrapper, whose adapters add to the logits; None beside bare experts
    experts: Any  # without wrappers, so that its inputs are final

    @property
    def num_experts(self) -> int:
        return self.experts.num_experts

    @property
    def is_llama4(self) -> bool:
        """Its experts get no ids. Each runs on every token, times a weight that is 0 if it was not chosen."""
        return _is_llama4(self.experts)

    @property
    def weighs_input(self) -> bool:
        return self.is_llama4 or getattr(self.module, "weight_input", False)

    @property
    def config(self) -> Any:
        return getattr(self.experts, "config", None)

    @property
    def top_k_attributes(self) -> list[tuple[Any, str]]:
        """Each object that holds K, and its name there."""
        owners = [self.module, *self.router.modules()] if self.module is not self.experts else [self.router]
        found = [(owner, "top_k") for owner in owners if "top_k" in vars(owner)]
        if vars(self.module).get("num_experts", self.num_experts) < self.num_experts:
            found.append((self.module, "num_experts"))  # as the privacy filter's block calls it
        return found + [(self.config, "top_k_experts")] * hasattr(self.config, "top_k_experts")

    @property
    def top_k(self) -> int:
        return getattr(*self.top_k_attributes[0])

    @property
    def groups(self) -> tuple[int, int]:
        """The router's groups of experts, and how many of them a token keeps."""
        if isinstance(self.module, MoE):
            groups, kept = getattr(self.router, "groups", 1), getattr(self.router, "top_groups", 1)
        else:
            groups, kept = getattr(self.router, "num_group", 1), getattr(self.router, "topk_group", 1)
        if not groups or getattr(self.router, "topk_method", None) == "greedy":
            return 1, 1
        return groups, kept or groups

    @property
    def has_linear_router(self) -> bool:
        """Not a table of ids, as in DeepSeek-V4's first layers, nor a network, as in ZAYA."""
        if self.router is None:
            return False
        tensors = [*self.router.named_parameters(), *self.router.named_buffers()]
        copies = ("lora_", "modules_to_save")  # PEFT's
        matrices = [
            t for name, t in tensors if t.ndim == 2 and len(t) > 1 and not any(c in name for c in copies)
        ]
        return len(matrices) <= 1 and all(t.is_floating_point() for t in matrices)

    @property
    def has_adapter(self) -> bool:
        """Whether the router or the experts are wrapped together with further weights."""
        return any(
            name in ("base_layer", "original_module")
            for child in self.module.children()
            if child is self.router or self.experts in child.modules()
            for module in child.modules()
            for name, _ in module.named_children()
        )

    @property
    def original_ids(self) -> list[int]:
        """Each expert's id before any `prune`."""
        return self._kept["ids"]

    @property
    def original_count(self) -> int:
        return self._kept["of"]

    @property
    def _kept(self) -> dict[str, Any]:
        whole = {"of": self.num_experts, "ids": list(range(self.num_experts))}
        if self.config is None:
            return getattr(self.experts, KEPT, whole)
        return getattr(self.config, KEPT, {}).get(str(self.layer), whole)


def find_blocks(model: nn.Module) -> list[Block]:
    """Each `moelab.MoE`, and each block whose experts are Llama 4's or use transformers' common interface."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    found = {
        name: module
        for name, module in model.named_modules()
        # Wrappers pass attribute lookups on, so only `vars` tells the experts from what is around them.
        if isinstance(module, MoE) or "is_transposed" in vars(module) or _is_llama4(module)
    }
    return [
        Block(name, layer, *_module_and_router(around(model, name)), experts)
        for (name, experts), layer in zip(found.items(), _layer_numbers(list(found)), strict=True)
    ]


def require_blocks(model: nn.Module, task: str) -> list[Block]:
    if not (blocks := find_blocks(model)):
        raise ValueError(f"model ({type(model).__name__}) has no experts to {task}: {why_no_blocks(model)}")
    return blocks


def why_no_blocks(model: nn.Module) -> str:
    classes = {type(module).__name__ for module in model.modules()}
    if own := sorted(name for name in classes if "expert" in name.lower() or "moeblock" in name.lower()):
        return f"its experts ({', '.join(own)}) do not use transformers' experts interface"
    return "it has no experts that use transformers' experts interface; is it a dense model?"


def around(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules from `model` down to the one called `name`."""
    chain = [model]
    for part in filter(None, name.split(".")):
        chain.append(getattr(chain[-1], part))
    return chain


def whole_models(model: nn.Module, blocks: list[Block]) -> list[Any]:
    """The transformers models that hold all these blocks, the outermost first."""
    first, *others = (around(model, block.name) for block in blocks)
    return [module for module in first if _is_model(module) and all(module in chain for chain in others)]


def experts_inputs(forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    """The tokens, ids and weights in a call of transformers' experts, whatever a family names them."""
    return (args if len(args) >= 3 else inspect.signature(forward).bind(*args, **kwargs).args)[:3]


def _module_and_router(chain: list[nn.Module]) -> tuple[nn.Module, nn.Module | None]:
    """The nearest module around the experts that also holds a router. Any between the two are wrappers."""
    if isinstance(chain[-1], MoE):
        return chain[-1], chain[-1].router
    declared = tuple(kind for module in chain if _is_model(module) for kind in _router_classes(module))
    for module in reversed(chain[:-1]):
        children = {name: child for name, child in module.named_children() if child not in chain}
        routers = [c for c in children.values() if any(isinstance(m, declared) for m in c.modules())]
        # A block outside its model has no declaration, nor have a third of transformers 5.17's families.
        routers += [children[name] for name in ("router", "gate") if name in children]
        if routers:
            return module, routers[0]
    return chain[-1], None


def _router_classes(model: Any) -> Iterator[type]:
    """The classes that `model` names as the source of its `router_logits`."""
    recorders = model.can_record_outputs.get("router_logits", [])
    for recorder in recorders if isinstance(recorders, list) else [recorders]:
        kind = getattr(recorder, "target_class", None)
        if kind is not None and kind is not nn.Linear:  # any projection would pass for that one
            yield kind


def _layer_numbers(names: list[str]) -> list[int]:
    """3 for "model.layers.3.mlp.experts". Names that do not number their layers are counted from 0."""
    numbers = [[int(part) for part in name.split(".") if part.isdecimal()] for name in names]
    for column in zip(*numbers, strict=False):
        if len(set(column)) == len(names):
            return list(column)
    return list(range(len(names)))


def _is_model(module: nn.Module) -> bool:
    """Whether it is a `PreTrainedModel`, without importing transformers."""
    return hasattr(type(module), "can_record_outputs")


def _is_llama4(experts: nn.Module) -> bool:
    return type(experts).__name__.endswith("Llama4TextExperts")  # FSDP and parametrizations add a prefix
