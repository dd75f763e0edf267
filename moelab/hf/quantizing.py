"""`quantize_experts`: pack the routed experts of a layer or a model, and calibrate their static scales."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.experts import Backend
from moelab.experts.backends import choose_backend
from moelab.hf.experts import NAME
from moelab.layer import MoE
from moelab.parallel.sharded import ShardedMoE
from moelab.quantized import Quantized, quantize
from moelab.quantized.fields import check_width
from moelab.quantized.formats import FORMATS
from moelab.quantized.matrices import check_recipe
from moelab.reference import activate
from moelab.routing import Routing
from moelab.weights import ExpertWeights

Model = TypeVar("Model", bound=nn.Module)


class _Site(NamedTuple):
    """A module that holds routed experts."""

    name: str
    module: Any
    attributes: tuple[str, str]  # of its two projections
    transposed: bool = False

    @property
    def matrices(self) -> list[Tensor]:
        found = [getattr(self.module, name) for name in self.attributes]
        return [matrix.mT for matrix in found] if self.transposed else found


class _Gauge(Backend):
    """Stands in for a site's backend, and notes the largest inputs of its two projections."""

    batch_invariant = True  # so that a layer which asks for that takes it

    def __init__(self, experts: Tensor) -> None:
        self.experts, self.amax = experts, torch.zeros(2, device=experts.device)

    def run_moe(
        self,
        x: Tensor,
        scales: Tensor | None,
        routing: Routing,
        weights: ExpertWeights,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        if self._are_routed(weights.down):
            for e, gate_up in enumerate(weights.gate_up):
                if len(rows := x[(routing.ids.long() == e).any(dim=1)]):
                    h = F.linear(
                        rows, gate_up, None if weights.gate_up_bias is None else weights.gate_up_bias[e]
                    )
                    h = activate(h.float(), weights.activation, weights.interleaved)
                    self.amax = self.amax.maximum(torch.stack([rows.abs().amax().float(), h.abs().amax()]))
        return choose_backend("auto", x, weights, False).run_moe(x, scales, routing, weights)

    def _are_routed(self, down: Tensor) -> bool:
        """A shared expert comes here too, as E = 1. Under autocast, both are copies."""
        return down.shape == self.experts.shape and (len(down) > 1 or down.equal(self.experts.to(down.dtype)))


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
            "nvfp4". The other formats have none, and do not run it.
        fp4_activations: with an FP4 format, round the tokens to it too: Blackwell's numerics, emulated.
    """
    sites = _find_sites(model)
    if (calibration is not None or fp4_activations) and sites[0].matrices[0].is_meta:
        raise ValueError(
            "a model on the meta device takes neither calibration nor fp4_activations: pass the format "
            "alone, and load_state_dict will bring both"
        )
    check_recipe(format, fp4_activations, calibration is not None, "calibration")
    for site in sites:
        for name, matrix in zip(site.attributes, site.matrices, strict=True):
            check_width(format, matrix.shape[-1], f"{site.name}{name}")
    maxima: Any = [(None, None)] * len(sites)
    if calibration is not None and FORMATS[format].reach:
        maxima = _calibrate(model, sites, calibration)

    packed = []
    for site, own in zip(sites, maxima, strict=True):
        for name, matrix, amax in zip(site.attributes, site.matrices, own, strict=True):
            try:
                found = quantize(matrix, format, input_amax=amax, fp4_activations=fp4_activations)
            except ValueError as error:
                raise ValueError(f"{site.name}{name} cannot be quantised: {error}") from None
            packed.append((site.module, name, found))
    for module, name, found in packed:
        delattr(module, name)
        setattr(module, name, found)
    _guard_transformers(model, sites)
    return model


def _guard_transformers(model: nn.Module, sites: list[_Site]) -> None:
    """Its own experts code fails obscurely on a `Quantized`, and its checkpoints reopen without experts."""
    accelerated = [site.module for site in sites if not isinstance(site.module, MoE)]
    for module in accelerated:
        module.register_forward_pre_hook(_refuse_other_implementations)
    for owner in model.modules():
        if hasattr(owner, "save_pretrained") and not set(accelerated).isdisjoint(owner.modules()):
            vars(owner)["save_pretrained"] = _refuse_save_pretrained


def _refuse_other_implementations(module: Any, args: object) -> None:
    if (name := module.config._experts_implementation) != NAME:
        raise RuntimeError(f"quantised experts cannot run on {name!r}: call moelab.accelerate(model) again")


def _refuse_save_pretrained(*args: object, **options: object) -> NoReturn:
    raise RuntimeError(
        "from_pretrained could not open moelab's quantised experts: use torch.save(model.state_dict(), path)"
    )


def _find_sites(model: nn.Module) -> list[_Site]:
    if not isinstance(model, nn.Module):
        hint = ": for a tensor, use moelab.quantize" * isinstance(model, Tensor)
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{hint}")
    sites = []
    for path, module in model.named_modules():
        name, site = f"{path}." * bool(path), None
        if isinstance(module, ShardedMoE):
            raise ValueError("a rank's part would get scales of its own: quantise the layer, then shard it")
        if isinstance(module, MoE):
            site = _Site(name, module, ("gate_up", "down"))
        elif hasattr(module, "_moelab_plan") and module.config._experts_implementation == NAME:
            first = "gate_up_proj" if module.has_gate else "up_proj"
            site = _Site(name, module, (first, "down_proj"), bool(module.is_transposed))
        if site is not None:
            if any(isinstance(getattr(module, own), Quantized) for own in site.attributes):
                raise ValueError(
                    f"{path or 'the layer'} is quantised already: start from its original weights"
                )
            sites.append(site)
    if not sites:
        raise ValueError(
            f"model ({type(model).__name__}) has no moelab.MoE and no accelerated experts: for a "
            "transformers model, call moelab.accelerate(model) first"
        )
    return sites


def _calibrate(model: nn.Module, sites: list[_Site], calibration: Any) -> list[list[float]]:
    batches = [calibration] if isinstance(calibration, Tensor | Mapping | str) else calibration
    gauges = [_Gauge(site.matrices[1]) for site in sites]
    with _gauged(model, sites, gauges), torch.no_grad():
        for batch in batches if isinstance(batches, Iterable) else [batches]:
            if not isinstance(batch, Tensor | Mapping):
                raise TypeError(
                    "calibration must be the model's input, and each batch of it a tensor or a dict of "
                    f"keyword arguments; got a batch of type {type(batch).__name__}"
                )
            model(batch) if isinstance(batch, Tensor) else model(**batch)
    for site, gauge in zip(sites, gauges, strict=True):
        if not (gauge.amax.isfinite() & (gauge.amax > 0)).all():
            raise ValueError(
                f"calibration must bring finite tokens that are not all zero to {site.name}"
                f"{' and '.join(site.attributes)}; the largest magnitudes were {gauge.amax.tolist()}"
            )
    return [gauge.amax.tolist() for gauge in gauges]


@contextlib.contextmanager
def _gauged(model: nn.Module, sites: list[_Site], gauges: list[_Gauge]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:

        def swap(module: nn.Module, name: str, value: object) -> None:
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)

        for module in model.modules():
            swap(module, "training", False)
        for site, gauge in zip(sites, gauges, strict=True):
            if isinstance(site.module, MoE):
                swap(site.module, "backend", gauge)
            else:
                swap(site.module, "_moelab_plan", site.module._moelab_plan._replace(backend=gauge))
        yield
