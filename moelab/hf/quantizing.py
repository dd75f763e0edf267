"""`quantize_experts`: pack the routed experts of a layer or a model, and calibrate their static scales."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab._compat import experts_implementation, hooked_by_device_map, managed_by_fsdp
from moelab.experts.arguments import check_routing
from moelab.hf.batches import each_batch
from moelab.hf.blocks import Block, around, experts_inputs, find_blocks
from moelab.hf.experts import NAME, Model, first_projection, is_accelerated, weights_of
from moelab.hf.hooks import Hooks
from moelab.hf.passes import real_positions
from moelab.layer import MoE
from moelab.parallel.sharded import ShardedMoE
from moelab.quantized import Quantized, quantize
from moelab.quantized.fields import check_width
from moelab.quantized.formats import FORMATS
from moelab.quantized.matrices import check_recipe
from moelab.reference import activate
from moelab.weights import ExpertWeights


class _Site(NamedTuple):
    """A module that holds routed experts."""

    name: str
    module: Any
    attributes: tuple[str, str]  # of its two projections

    @property
    def weights(self) -> ExpertWeights:
        return self.module.expert_weights if isinstance(self.module, MoE) else weights_of(self.module)


def quantize_experts(
    model: Model, format: str, *, calibration: Any = None, fp4_activations: bool = False
) -> Model:
    """Replace the routed experts' matrices by `Quantized` ones, in place, and return the model.

    Routers, biases and shared experts stay as they are. After an error, so does everything.

    Args:
        model: an `MoE`, a module that holds some, or a transformers model after `accelerate`.
        format: "nvfp4", "mxfp4", "mxfp8", "fp8" or "fp8_block".
        calibration: typical input for `model`: a tensor, a dict of keyword arguments, or several of those.
            It is run once, unquantised and in eval mode, to fix the static activation scales of "fp8" and
            "nvfp4". The other formats have none, and do not run it. What `attention_mask` hides is left out.
        fp4_activations: with an FP4 format, round the tokens to it too: Blackwell's numerics, emulated.
    """
    sites = find_sites(model)
    if (calibration is not None or fp4_activations) and any(site.weights.down.is_meta for site in sites):
        raise ValueError(
            "a model on the meta device takes neither calibration nor fp4_activations: pass the format "
            "alone, and load_state_dict will bring both"
        )
    check_recipe(format, fp4_activations, calibration is not None, "calibration")
    for site in sites:
        for name, matrix in zip(site.attributes, site.weights[:2], strict=True):
            check_width(format, matrix.shape[-1], f"{site.name}{name}")
    maxima: Any = [(None, None)] * len(sites)
    if calibration is not None and FORMATS[format].reach:
        maxima = _calibrate(model, sites, calibration)

    packed = []
    for site, own in zip(sites, maxima, strict=True):
        for name, matrix, amax in zip(site.attributes, site.weights[:2], own, strict=True):
            try:
                found = quantize(matrix, format, input_amax=amax, fp4_activations=fp4_activations)
            except ValueError as error:
                raise ValueError(f"{site.name}{name} cannot be quantised: {error}") from None
            packed.append((site.module, name, found))
    for module, name, found in packed:
        install(module, name, found)
    return model


def install(module: nn.Module, name: str, packed: Quantized) -> None:
    delattr(module, name)
    setattr(module, name, packed)
    if name == "down_proj":  # transformers' own experts code fails obscurely on a `Quantized`
        module.register_forward_pre_hook(_refuse_other_implementations)


# Pickled models refer to the next two functions by name. Only those of 0.1.0 hold the second.
def _refuse_other_implementations(module: Any, args: object) -> None:
    if (name := experts_implementation(module.config)) != NAME:
        raise RuntimeError(f"quantised experts cannot run on {name!r}: call moelab.accelerate(model) again")


def _refuse_save_pretrained(*args: object, **options: object) -> NoReturn:
    raise RuntimeError("this model was pickled by moelab 0.1.0: first run `del model.save_pretrained`")


def find_sites(model: nn.Module) -> list[_Site]:
    if isinstance(model, Tensor):
        raise TypeError("model must be a torch.nn.Module, got Tensor: for a tensor, use moelab.quantize")
    sites = []
    for block in find_blocks(model):
        path, module = block.name, block.experts
        if isinstance(module, ShardedMoE):
            raise ValueError("a rank's part would get scales of its own: quantise the layer, then shard it")
        if isinstance(module, MoE) or is_accelerated(module):
            names = (
                ("gate_up", "down") if isinstance(module, MoE) else (first_projection(module), "down_proj")
            )
            sites.append(_Site(f"{path}." * bool(path), module, names))
            if reason := _why_not_replaceable(model, block, names):
                raise ValueError(f"{path or 'the layer'} {reason}")
    if not sites:
        raise ValueError(
            f"model ({type(model).__name__}) has no moelab.MoE and no accelerated experts: for a "
            "transformers model, call moelab.accelerate(model) first"
        )
    return sites


def _why_not_replaceable(model: nn.Module, block: Block, names: tuple[str, str]) -> str | None:
    """None if the two matrices are plain parameters, which nothing else will put back or look for."""
    module, chain = block.experts, around(model, block.name)
    if any(isinstance(getattr(module, name, None), Quantized) for name in names):
        return "is quantised already: start from its original weights"
    if {"base_layer", "original_module"} & set(block.name.split(".")):  # as PEFT calls what it wraps
        return "has an adapter, which needs its float weights: merge that first"
    if managed_by_fsdp(module) or any(isinstance(m, nn.parallel.DistributedDataParallel) for m in chain):
        return "is under FSDP or DDP, which keep track of its parameters: quantise it before wrapping it"
    own = dict(module.named_parameters(recurse=False))
    for name in names:
        if type(own.get(name)) is not nn.Parameter:
            return f"has a {name} that is parametrized, masked or sharded: make it a plain parameter first"
        if own[name].is_meta and any(map(hooked_by_device_map, chain)):
            return "is offloaded: pack it as it loads, with moelab.from_pretrained(name, format=...)"
    return None


def _real_tokens(batch: Tensor | Mapping[str, Any]) -> Tensor | None:
    """[B * S] bool, False at padding; None if there is none."""
    if isinstance(batch, Tensor) or (mask := batch.get("attention_mask")) is None:
        return None
    inputs = next((batch[key] for key in ("input_ids", "inputs_embeds") if batch.get(key) is not None), mask)
    real = real_positions(mask, (inputs.shape[0], inputs.shape[1]), 0)[1].flatten()
    return None if real.all() else real


def _calibrate(model: nn.Module, sites: list[_Site], calibration: Any) -> list[list[float]]:
    """For each site, the largest inputs of its two projections."""
    maxima = [torch.zeros(2, dtype=torch.float32, device=site.weights.down.device) for site in sites]
    for batch in each_batch("calibration", calibration):
        with Hooks() as hooks, torch.no_grad(), torch.compiler.set_stance("force_eager"):
            hooks.evaluate(model)
            real = _real_tokens(batch)
            for site, amax in zip(sites, maxima, strict=True):
                _gauge(site, amax, real, hooks)
            model(batch) if isinstance(batch, Tensor) else model(**batch)
    for site, amax in zip(sites, maxima, strict=True):
        if not (amax.isfinite() & (amax > 0)).all():
            raise ValueError(
                f"calibration must bring finite tokens that are not all zero to {site.name}"
                f"{' and '.join(site.attributes)}; the largest magnitudes were {amax.tolist()}"
            )
    return [amax.tolist() for amax in maxima]


def _gauge(site: _Site, amax: Tensor, real: Tensor | None, hooks: Hooks) -> None:
    """Until `hooks` closes, raise `amax` to the largest inputs that the site's two projections get."""
    weights, weight_input = site.weights, isinstance(site.module, MoE) and site.module.weight_input

    def note(x: Tensor, ids: Tensor, topk_weights: Tensor) -> None:
        if real is not None:
            if len(real) != len(x):
                raise ValueError(
                    f"attention_mask covers {len(real)} tokens, and {site.name[:-1]} got {len(x)}, so its "
                    "padding cannot be found: calibrate on batches without padding"
                )
            ids = ids.long().masked_fill(~real.to(ids.device)[:, None], -1)
        for e, gate_up in enumerate(weights.gate_up):
            tokens, choices = torch.where(ids.long() == e)
            if len(tokens):
                rows = x[tokens] * topk_weights[tokens, choices, None] if weight_input else x[tokens]
                rows = rows.to(gate_up.dtype)
                h = F.linear(rows, gate_up, None if weights.gate_up_bias is None else weights.gate_up_bias[e])
                h = activate(h.float(), weights.activation, weights.interleaved)
                amax.copy_(amax.maximum(torch.stack([rows.abs().amax().float(), h.abs().amax()])))

    def route(original: Callable[..., Any], *args: Any) -> Any:
        x, routing = original(*args)
        check_routing(routing, len(x), x.device)
        note(x, *routing)
        return x, routing

    def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note(*experts_inputs(original, args, kwargs))
        return original(*args, **kwargs)

    if isinstance(site.module, MoE):
        hooks.wrap(site.module, "route_tokens", route)
    else:
        hooks.wrap(site.module, "forward", forward)
