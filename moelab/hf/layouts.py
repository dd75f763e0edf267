"""The published layouts of packed checkpoints: which schemes we read, and what their tensors are called."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from moelab.quantized import Quantized
from moelab.quantized.formats import E4M3

# A matrix called `...weight` is stored under that name with these endings. Each tool has its own.
VALUES = ("", "_packed", "_blocks")
SCALES = ("_scale", "_scales", "_scale_inv")
GLOBAL_SCALE, GLOBAL_DIVISOR = "_scale_2", "_global_scale"
ENDINGS = (*VALUES, *SCALES, GLOBAL_SCALE, GLOBAL_DIVISOR)
INPUT_SCALE, INPUT_DIVISOR = "input_scale", "input_global_scale"  # these replace `weight`
# Quantising tools store each expert apart, and so name its matrices, in families that ship them stacked.
LINEARS = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}

# compressed-tensors' (bits, strategy, size of a block) for weights of type "float".
SCHEMES = [
    (4, "tensor_group", 16),
    (4, "group", 32),
    (8, "group", 32),
    (8, "block", [128, 128]),
    (8, "tensor", None),
    (8, "channel", None),
]


def check_scheme(scheme: Mapping[str, Any]) -> None:
    """Refuse a `quantization_config` whose tensors `read_matrix` would misread."""
    method = scheme.get("quant_method", "modelopt" if "quant_algo" in scheme else None)
    allowed: dict[str, list[Any]] = {}
    if method == "fp8":
        allowed = {"weight_block_size": [[128, 128]], "activation_scheme": [None, "dynamic"]}
    elif method == "modelopt":
        allowed = {"quant_algo": ["NVFP4", "W4A16_NVFP4", "FP8"], "group_size": [None, 16]}
    elif method == "compressed-tensors":
        allowed = {
            "quantization_status": ["compressed"],
            "transform_config": [None, {}],
            "sparsity_config": [None, {}],
        }
    elif method != "mxfp4":
        raise ValueError(
            f"cannot load quant_method {method!r}: moelab reads fp8, mxfp4, modelopt and compressed-tensors"
        )
    for key, values in allowed.items():
        if scheme.get(key) not in values:
            raise ValueError(f"cannot load {method} with {key}={scheme.get(key)!r}: it must be in {values}")
    for group in scheme["config_groups"].values() if method == "compressed-tensors" else ():
        w = group.get("weights") or {}
        kind = (w.get("num_bits"), w.get("strategy"), w.get("block_structure") or w.get("group_size"))
        if w.get("type") != "float" or kind not in SCHEMES or not w.get("symmetric", True):
            raise ValueError(
                f"cannot load {method} with {w.get('type')} weights whose (bits, strategy, block) is {kind}: "
                f"moelab reads symmetric float weights with one of {SCHEMES}"
            )
        if kind[0] == 8 and not group.get("input_activations"):
            raise ValueError(f"cannot load {method} with W8A16: moelab's FP8 experts round their inputs too")


def read_matrix(stored: Mapping[str, Tensor], input_scale: Tensor | None = None) -> Quantized | Tensor:
    """From a matrix's tensors, by their endings. One that is not packed is returned as it is."""
    values, scales = (next((stored[end] for end in ends if end in stored), None) for ends in (VALUES, SCALES))
    if len(stored) == 1 and values is not None and values.itemsize > 1:
        return values
    if values is None or scales is None:
        raise ValueError(f"its {'values' if values is None else 'scales'} are missing")
    if GLOBAL_SCALE in stored or GLOBAL_DIVISOR in stored:
        scale = stored[GLOBAL_SCALE] if GLOBAL_SCALE in stored else 1 / stored[GLOBAL_DIVISOR].float()
        return Quantized("nvfp4", values, scales, global_scale=scale, input_scale=input_scale)
    if values.dtype == torch.uint8:
        return Quantized("mxfp4", values, scales)
    if values.is_meta and values.dtype != E4M3:
        raise ValueError(f"its values must be uint8 or float8_e4m3fn, got {values.dtype}")
    values = values.to(E4M3)  # transformers 5.17 may have widened them
    if scales.dtype == torch.uint8:
        return Quantized("mxfp8", values, scales)
    if (scales.numel() == 1 and scales.ndim < 2) or scales.shape == (*values.shape[:-1], 1):
        return Quantized("fp8", values, global_scale=scales, input_scale=input_scale)
    return Quantized("fp8_block", values, scales)


def linear_names(converter: Any) -> list[str]:
    """["w1", "w3"], if all that a converter does is to stack and join those matrices of each expert."""
    steps = [(type(op).__name__, getattr(op, "dim", None)) for op in converter.operations]
    found = [re.search(r"\*\\?\.(\w+)\\?\.weight\$?$", source) for source in converter.source_patterns]
    plain = steps == [("MergeModulelist", 0), ("Concatenate", 1)][: len(found)] and all(found)
    return [match[1] for match in found if match and plain]
