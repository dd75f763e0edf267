"""Every use of a private name of torch, Triton or transformers. Each has a test in tests/test_compat.py.

Two kinds stay in the modules that need them: overrides of `nn.Module`'s hooks for subclasses, such as
`_apply`, `_load_from_state_dict` and `_version`, and a module's use of its own `_parameters` and `_buffers`.
"""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

Function = TypeVar("Function", bound=Callable[..., Any])

# torch

# `torch.cuda.current_device()` and `current_stream()` cost microseconds. CPU builds have neither of these.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without its import of torch._dynamo and so of Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def transforming() -> bool:
    """Whether forward-mode differentiation or a `torch.func` transform is on. Neither sees into an op."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_op(first: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether work on these tensors must be a torch op, and cannot be a raw kernel.

    The compiler, dispatch modes and subclasses see only ops. Meta tensors and batched gradients have no data.
    """
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or not {torch.Tensor, torch.nn.Parameter, type(None)}.issuperset(map(type, (first, *others)))
        or first.is_meta
        or not torch._C._has_storage(first)
    )


def compiler_loaded() -> bool:
    """Whether `torch.compile` may have been used. Loading the compiler also loads Triton."""
    return "torch._dynamo" in sys.modules


def view_base(view: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `view` is a view of."""
    return view._base


def grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """torch's grouped GEMM: the rows from `offs[i - 1]` to `offs[i]` are multiplied by `matrices[i]`."""
    return torch._grouped_mm(rows, matrices, offs=offs)


def abandon_capture(pool: Any) -> None:
    """Stop allocating from a CUDA graph's pool, which torch goes on doing after a failed capture."""
    with contextlib.suppress(RuntimeError):  # torch had stopped already
        torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The dicts that hold a module's own hooks of every kind, and their options."""
    return [getattr(module, name) for name in vars(torch.nn.Module()) if "_hooks" in name]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def next_node_number() -> int:
    """The sequence number that autograd will give its next node."""
    return torch.autograd._get_sequence_nr()


def running_node() -> tuple[int, int, bool]:
    """The backward pass in progress, its node's number, and whether that is a custom `Function`'s node."""
    node = torch._C._current_autograd_node()
    custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return torch._C._current_graph_task_id(), node._sequence_nr(), custom


def checkpoint_region() -> Any:
    """In a checkpoint's first run, "reentrant" or an object that stands for that checkpoint; or None."""
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return "reentrant"  # as in the forward of any `Function`
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return vars(hooks[0]).setdefault("region", object()) if name.startswith("_checkpoint_hook") else None


# torch.distributed


def ddp_ignore(model: torch.nn.Module, names: Iterable[str]) -> None:
    """Add to the parameters and buffers that a DDP around `model` will neither broadcast nor reduce."""
    ignored = {*names, *getattr(model, "_ddp_params_and_buffers_to_ignore", ())}
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(ignored))


def ddp_stop_broadcasting(ddp: DistributedDataParallel, buffers: Iterable[str]) -> None:
    ddp.parameters_to_ignore.update(buffers)
    ddp._assign_modules_buffers()


def ddp_tensors(ddp: DistributedDataParallel) -> list[torch.Tensor]:
    """The parameters and buffers that `ddp` keeps equal on all ranks."""
    return [*ddp._module_parameters, *ddp.modules_buffers]


def running_ddp() -> DistributedDataParallel | None:
    """The DDP whose forward pass is in progress."""
    return DistributedDataParallel._get_active_ddp_module()


def managed_by_fsdp(module: torch.nn.Module) -> bool:
    return hasattr(module, "_is_fsdp_managed_module")


def symmetric_buffers(nbytes: int, device: torch.device, group: Any) -> list[torch.Tensor]:
    """Every rank's bytes in torch's symmetric memory, on GPUs. Each rank zeroes its own."""
    from torch.distributed import _symmetric_memory

    with torch.cuda.device(device):
        own = _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device).zero_()
        torch.cuda.synchronize()
        handle: Any = _symmetric_memory.rendezvous(own, group)
        # A peer's view is valid only while `own` lives, so the list holds `own` itself.
        return [
            own if rank == group.rank() else handle.get_buffer(rank, (nbytes,), torch.uint8)
            for rank in range(group.size())
        ]


# Triton


@constant_when_compiled
def interpreting() -> bool:
    """Whether kernels run in Triton's interpreter. Triton settles that when it is first imported."""
    if sys.modules.get("triton") is not None:
        return type(sys.modules["triton"].language.sum).__name__ == "InterpretedFunction"
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_specializer() -> Callable[[tuple[Any, ...], bool, bool, bool], Any]:
    """(arguments, as constant pointers, by value, by alignment) -> the key of the variant that they need."""
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    return functools.partial(native_specialize_impl, BaseBackend)


def triton_entry_point(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`run` and `handles`, for `run(*grid, stream, *handles, *arguments)`. It skips Triton's launch hooks."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


# transformers

# `generate` calls the first with its mode and config, and the second, to sample, with `stopping_criteria=`.
CHECK_MODE_METHOD = "_validate_generation_mode"
DECODING_LOOP_METHOD = "_sample"


def experts_implementation(config: Any) -> Any:
    """The name of the function that computes a model's experts, such as "grouped_mm"."""
    return config._experts_implementation


def force_experts_implementation(config: Any, name: str) -> None:
    """`model.set_experts_implementation` silently skips model classes whose source it cannot read."""
    config._experts_implementation = name


def hooked_by_device_map(module: torch.nn.Module) -> bool:
    """Whether accelerate has given `module` a `forward` of its own, which moves the inputs to its device."""
    return hasattr(module, "_hf_hook")


def experts_activation(experts: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """What an experts module applies between its two projections, with any gate and clamp."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def loading_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """What `from_pretrained(dtype=dtype)` casts each tensor of a model to, given the model as it is built."""
    plan = {key.replace("*", ".*"): kept for key, kept in model._get_dtype_plan(dtype).items()}
    return {
        name: next((kept for key, kept in plan.items() if re.search(key, name)), t.dtype)
        for name, t in model.state_dict().items()
    }


def forget_conversions(model: Any) -> None:
    """Make `save_pretrained` name tensors as the family does, whichever converters loaded them."""
    vars(model).pop("_weight_conversions", None)


def saves_only_adapters(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)
