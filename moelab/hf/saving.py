"""`save_pretrained` for models with packed experts, in layouts that plain transformers loads or refuses.

NVFP4 goes in Model Optimizer's layout, whose shapes transformers refuses. From compressed-tensors' layout
it would load the experts without their global scales.
"""

import functools
import inspect
import json
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from moelab._compat import saves_only_adapters
from moelab.hf import layouts
from moelab.hf.blocks import find_blocks
from moelab.quantized import Quantized
from moelab.quantized.matrices import TENSORS, assemble

FP4_ACTIVATIONS = "moelab_fp4_activations"  # in the saved config: whether moelab was emulating them


@functools.cache
def extend_save_pretrained() -> None:
    """On the class, since experts may be packed through a part of a model, which does not know its owner."""
    from transformers import PreTrainedModel

    original = PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        packed = {name: m for name, m in model.named_modules() if isinstance(m, Quantized)}
        if not packed or saves_only_adapters(model):
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        state, scheme = _publish(model, packed, call.arguments.get("state_dict") or model.state_dict())
        call.arguments["state_dict"] = state
        added: dict[str, Any] = {"quantization_config": scheme}
        if any(w.fp4_activations for w in packed.values()):
            added[FP4_ACTIVATIONS] = True
        try:
            vars(model.config).update(added)
            original(*call.args, **call.kwargs)
        finally:
            for key in added:
                del vars(model.config)[key]
        if call.arguments.get("is_main_process", True):
            _finish(Path(call.arguments["save_directory"]), scheme, call.arguments.get("variant"))

    PreTrainedModel.save_pretrained = save_pretrained


def _finish(folder: Path, scheme: dict[str, Any], variant: str | None) -> None:
    """Write Model Optimizer's own file, and remove what an earlier save left that would be read instead."""
    if variant is None:  # transformers removes old shards, but neither an old single file nor an old index
        sharded = any(folder.glob("model-?????-of-?????.safetensors"))
        (folder / ("model.safetensors" if sharded else "model.safetensors.index.json")).unlink(
            missing_ok=True
        )
    path = folder / "hf_quant_config.json"
    if "quant_algo" in scheme:
        own = {"quant_algo": scheme["quant_algo"], "kv_cache_quant_algo": None, "group_size": 16}
        path.write_text(json.dumps({"quantization": own | {"exclude_modules": scheme["ignore"]}}, indent=2))
    else:
        path.unlink(missing_ok=True)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"no published layout fits {reason}: use torch.save(model.state_dict(), path)")


def _publish(
    model: Any, packed: dict[str, Quantized], state: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to save, and their `quantization_config`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, revert_weight_conversion

    if getattr(model.config, "quantization_config", None):
        _refuse("a model that another quantiser has packed too")
    blocks, first = find_blocks(model), next(iter(packed.values()))
    recipes = {(w.format, w.input_format, w.input_scale is None, _by_row(w)) for w in packed.values()}
    if len(recipes) > 1 or len(packed) != 2 * sum(block.config is not None for block in blocks):
        _refuse("a model unless transformers' own experts are packed alike in all its layers")
    if any(f"{name}.values" not in state or name.split(".")[-2] != "experts" for name in packed):
        _refuse("experts that are wrapped in another module")
    packed = {
        name: assemble(w.format, w.fp4_activations, *(state.get(f"{name}.{field}") for field in TENSORS))
        for name, w in packed.items()
    }
    saved: Any = {key: t for key, t in state.items() if key.rpartition(".")[0] not in packed}
    plain = {key: t.to("meta") for key, t in saved.items()}
    both = plain | revert_weight_conversion(model, plain)  # transformers' names, and the checkpoint's
    ignore = [key[:-7] for key, t in both.items() if key.endswith(".weight") and t.ndim == 2]
    converters = [c for c in get_model_conversion_mapping(model) if isinstance(c, WeightConverter)]

    if first.format == "mxfp4" and model.config.model_type == "gpt_oss":
        for name, w in packed.items():
            saved |= {f"{name}_blocks": w.values.unflatten(-1, (-1, 16)), f"{name}_scales": w.scales}
        return saved, {"quant_method": "mxfp4", "modules_to_not_convert": ignore}
    for name, w in packed.items():
        path, _, projection = name.rpartition(".")
        own = [c for c in converters if any(t.endswith(f"experts.{projection}") for t in c.target_patterns)]
        linears, experts = layouts.linear_names(own[0]) if own else [], model.get_submodule(path)
        if not own and w.format == "nvfp4" and experts.has_gate and not experts.is_transposed:
            linears = layouts.LINEARS[projection]
            # Plain transformers would draw random experts. A tensor of the wrong shape makes it refuse.
            if name == min(packed):
                saved[name] = torch.empty(0, device="cpu")
        if not linears or experts.has_bias:
            _refuse(f"{model.config.model_type}'s experts in {w.format}")
        if w.format == "fp8_block" and w.shape[2] % 128:
            _refuse("fp8_block with widths that are not multiples of 128")
        for e in range(len(w)):
            for part, linear in enumerate(linears):
                for key, t in _tensors(w[e], part, len(linears)).items():
                    saved[f"{path}.{e}.{linear}.{key}"] = t.to("cpu", copy=True)
    return saved, _scheme(first, ignore)


def _by_row(w: Quantized) -> bool:
    """Whether its global scales are finer than one for the gate and one for up."""
    return w.global_scale is not None and w.global_scale.shape[-1] > 2


def _tensors(w: Quantized, part: int, parts: int) -> dict[str, Tensor]:
    """The tensors of one of a matrix's equal runs of rows, under their published names."""
    rows = w.global_scale
    rows = rows if rows is None else rows.repeat_interleave(len(w) // len(rows))[:, None]
    found: list[Any] = [t if t is None else t.chunk(parts)[part] for t in (w.values, w.scales, rows)]
    values, scales, rows = found
    if rows is not None and not (w.format == "fp8" and _by_row(w)) and (rows != rows[0]).any():
        _refuse(f"{w.format} with several global scales in one matrix")
    if w.format == "nvfp4":
        named = {"weight": values, "weight_scale": scales, "weight_scale_2": rows[0, 0]}
    elif w.format == "fp8":
        named = {"weight": values, "weight_scale": rows if _by_row(w) else rows[0]}
    elif w.format == "fp8_block":
        named = {"weight": values, "weight_scale_inv": scales}
    else:
        named = {"weight_packed" if w.format == "mxfp4" else "weight": values, "weight_scale": scales}
    if w.input_scale is not None:
        named[layouts.INPUT_SCALE] = w.input_scale.reshape([1] if w.format == "fp8" else [])
    return named


def _scheme(w: Quantized, ignore: list[str]) -> dict[str, Any]:
    static = w.input_scale is not None
    if w.format == "nvfp4":
        algorithm = "NVFP4" if static else "W4A16_NVFP4"
        return {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16, "ignore": ignore}
    if w.format == "fp8_block":
        blocks = {"weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        return {"quant_method": "fp8", **blocks, "modules_to_not_convert": ignore}
    weights = {"type": "float", "num_bits": 4 if w.format == "mxfp4" else 8, "symmetric": True}
    if w.format == "fp8":
        inputs = weights | {"strategy": "tensor" if static else "token", "dynamic": not static}
        weights["strategy"] = "channel" if _by_row(w) else "tensor"
    else:
        weights |= {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
        inputs = weights | {"dynamic": True}
    format = {"fp8": "float-quantized", "mxfp8": "mxfp8-quantized", "mxfp4": "mxfp4-pack-quantized"}[w.format]
    group = {"targets": ["Linear"], "format": format, "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": format,
        "config_groups": {"group_0": group | {"input_activations": inputs if w.input_format else None}},
        "ignore": ignore,
    }
