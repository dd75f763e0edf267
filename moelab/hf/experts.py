"""`accelerate`: run a transformers model's experts through `run_experts`, on the model's own tensors."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from moelab._compat import (
    experts_activation,
    experts_implementation,
    force_experts_implementation,
    managed_by_fsdp,
)
from moelab.checks import FLOATS, check_flags
from moelab.experts import Backend, run_experts
from moelab.experts.backends import check_backend
from moelab.extras import needs_extra
from moelab.hf.blocks import find_blocks, why_no_blocks
from moelab.hf.saving import extend_save_pretrained
from moelab.layer import MoE
from moelab.quantized import Quantized
from moelab.reference import activate
from moelab.routing import Routing
from moelab.weights import ACTIVATIONS, CLAMP_ALPHA, CLAMP_LIMIT, ExpertWeights

NAME = "moelab"  # in transformers' table of experts implementations
Model = TypeVar("Model", bound=nn.Module)


class _Options(NamedTuple):
    """How to run one experts module. It holds no tensor, so the model can still be moved, cast or copied."""

    activation: str
    interleaved: bool
    backend: str | Backend
    batch_invariant: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_plan, tuple(self)


def _restore_plan(*fields: Any) -> _Options:
    """Unpickling also registers our implementation, since a new process does not have it yet.

    Saved models refer to this function and to the attribute `_moelab_plan`, so both keep their names.
    """
    _register()
    return _Options(*fields)


def _register() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, _forward)
    extend_save_pretrained()


def accelerate(model: Model, *, backend: str | Backend = "auto", batch_invariant: bool = False) -> Model:
    """Make a transformers model run its routed experts on moelab, in place, and return it.

    No weight is copied or changed. `model.set_experts_implementation("eager")` undoes it.
    A model that cannot be served raises an error that says why, and is left as it was.

    Args:
        model: a `transformers.PreTrainedModel`, in any wrapper.
        backend: as in `run_experts`.
        batch_invariant: as in `run_experts`. It covers the experts, not attention or the routers.
    """
    with needs_extra("transformers"):
        from transformers import PreTrainedModel

        _register()
    owners = (
        [m for m in model.modules() if isinstance(m, PreTrainedModel)] if isinstance(model, nn.Module) else []
    )
    if not owners:
        raise TypeError(f"model must be a transformers.PreTrainedModel, got {type(model).__name__}")
    check_backend(backend)
    check_flags(batch_invariant=batch_invariant)

    found: dict[Any, _Options] = {
        b.experts: _options_for(b.experts, f"{b.name} ({type(b.experts).__name__})", backend, batch_invariant)
        for b in find_blocks(model)
        if not b.is_llama4 and not isinstance(b.module, MoE)
    }
    if not found:
        raise ValueError(f"model ({type(model).__name__}) cannot be accelerated: {why_no_blocks(model)}")

    owners[0].set_experts_implementation(NAME)
    for module, options in found.items():
        module._moelab_plan = options
        force_experts_implementation(module.config, NAME)
    return model


def is_accelerated(module: Any) -> bool:
    return hasattr(module, "_moelab_plan") and experts_implementation(module.config) == NAME


def weights_of(module: Any) -> ExpertWeights:
    """An accelerated module's tensors, as `run_experts` takes them."""
    gate_up, down, *biases = _tensors_of(module)
    activation, interleaved, _, _ = module._moelab_plan
    return ExpertWeights(gate_up, down, activation, biases[0], biases[1], interleaved)


def first_projection(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _tensors_of(module: Any) -> tuple[Any, Any, Tensor | None, Tensor | None]:
    """The two matrices and their biases. Read at each call, since anything may replace them."""
    first = first_projection(module)
    gate_up, down = getattr(module, first), module.down_proj
    if module.is_transposed:  # a Quantized always has its blocks along the summed axis
        gate_up = gate_up.mT if isinstance(gate_up, Tensor) else gate_up
        down = down.mT if isinstance(down, Tensor) else down
    if module.has_bias:
        return gate_up, down, getattr(module, f"{first}_bias"), module.down_proj_bias
    return gate_up, down, None, None


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """transformers calls this in place of an experts module's `forward`, under its own argument names.

    It runs for each layer of each generated token, so keep its work on the host small.
    """
    if not hasattr(module, "_moelab_plan"):  # another model, built from an accelerated one's config
        module._moelab_plan = _options_for(module, type(module).__name__, "auto", False)
    activation, interleaved, backend, batch_invariant = module._moelab_plan
    gate_up, down, gate_up_bias, down_bias = _tensors_of(module)
    plain, given = down if down_bias is None else down_bias, hidden_states.dtype
    dtype = plain.dtype if isinstance(plain, Tensor) else given
    y = run_experts(
        hidden_states if given == dtype else hidden_states.to(dtype),
        Routing(top_k_index, top_k_weights),
        gate_up,
        down,
        activation=activation,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        backend=backend,
        interleaved=interleaved,
        batch_invariant=batch_invariant,
    )
    return y if y.dtype == given else y.to(given)


def _options_for(module: Any, name: str, backend: str | Backend, batch_invariant: bool) -> _Options:
    reason = _why_not_plain(module)
    if reason is None:
        if found := identify_activation(module):
            return _Options(*found, backend, batch_invariant)
        known = ("act_fn", "limit", "alpha", "swiglu_limit", "swiglu_alpha")
        facts = ", ".join(f"{key}={getattr(module, key)}" for key in known if hasattr(module, key))
        reason = (
            f"its activation{f' ({facts})' if facts else ''} is none of {', '.join(ACTIVATIONS)} "
            f"(swiglu_clamped is gpt-oss's form, with limit {CLAMP_LIMIT} and alpha {CLAMP_ALPHA})"
        )
    raise ValueError(f"model cannot be accelerated because of {name}: {reason}")


def _why_not_plain(module: Any) -> str | None:
    """None if the module is two batches of float matrices, with or without biases, and nothing more."""
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output (has_post_expert_norm), which run_experts does not"
    names = [first_projection(module), "down_proj"]
    names += [f"{name}_bias" for name in names if module.has_bias]
    for name in names:
        tensor = getattr(module, name, None)
        if isinstance(tensor, Quantized):
            continue
        if tensor is None or (type(tensor) not in (Tensor, nn.Parameter) and not managed_by_fsdp(module)):
            return f"{name} must be a plain tensor, not quantised or sharded, got {type(tensor).__name__}"
        if tensor.dtype not in FLOATS:
            return f"{name} must be fp16, bf16, fp32 or fp64, not quantised, got {tensor.dtype}"
    extra = [name for name, _ in module.named_parameters(recurse=False) if name not in names]
    if extra and not managed_by_fsdp(module):  # which may add a flat one
        return f"it has parameters that run_experts would ignore, as quantised experts do: {', '.join(extra)}"
    return None


def identify_activation(module: Any) -> tuple[str, bool] | None:
    """(activation, interleaved), found by running the module's own: names and flags do not show a clamp."""
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    for interleaved in (False, True) if module.has_gate else (False,):
        h = torch.stack([gate, up], dim=2 if interleaved else 1).flatten(1)
        try:
            got = experts_activation(module)(h.clone()).double()
        except RuntimeError:  # it has learned tensors, which the probe's shape or device does not fit
            return None
        for activation in ACTIVATIONS:
            wanted = activate(h, activation, interleaved)
            if got.shape == wanted.shape and torch.allclose(got, wanted, rtol=1e-5, atol=1e-5):
                return activation, interleaved
    return None
