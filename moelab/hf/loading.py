"""`from_pretrained`: load an accelerated transformers model whose experts are packed."""

import copy
import json
import os
import re
from pathlib import Path
from typing import Any

from moelab.checks import check_choice
from moelab.extras import needs_extra
from moelab.hf.experts import NAME, accelerate
from moelab.hf.layouts import SCALES, check_scheme
from moelab.quantized.formats import FORMATS

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
NOT_WITH_PACKED = ("tp_plan", "tp_size", "distributed_config", "device_mesh", "ignore_mismatched_sizes")
SCALES_KEY = f"(weight|_proj)({'|'.join(SCALES)})$"


def from_pretrained(
    name_or_path: str | os.PathLike[str], *, format: str | None = None, **options: Any
) -> Any:
    """Load a transformers model of the checkpoint's own class, and `accelerate` it.

    Packed experts keep their bytes, and other packed tensors are dequantised. A scheme that moelab cannot
    run is refused before the weights are read.

    Args:
        name_or_path: a folder, or a name on the Hugging Face hub.
        format: pack the experts of an unpacked checkpoint as they load, as `quantize_experts` would.
        options: for transformers' `from_pretrained`, such as `dtype` and `device_map`.
    """
    with needs_extra("transformers"):
        import transformers

        import moelab.hf.quantizer  # noqa: F401  (it registers itself)
    if format is not None:
        check_choice("format", format, FORMATS)
    if "quantization_config" in options:
        raise ValueError("from_pretrained takes no quantization_config: pass format, such as 'nvfp4'")
    if recipe := [key for key in ("calibration", "fp4_activations") if key in options]:
        raise TypeError(
            f"from_pretrained takes no {recipe[0]}: load the model without format, and pass both to "
            "moelab.quantize_experts"
        )
    with_info = options.pop("output_loading_info", False)
    hub = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
    dtype = options.pop("dtype", options.pop("torch_dtype", None))
    config = copy.deepcopy(options.pop("config", name_or_path))
    if not isinstance(config, transformers.PreTrainedConfig):
        config, options = transformers.AutoConfig.from_pretrained(
            config, return_unused_kwargs=True, **hub, **options
        )
    if type(config).__module__.startswith("transformers_modules."):  # the model's class would not match it
        raise ValueError("from_pretrained runs only transformers' own models: leave trust_remote_code out")

    scheme = _pop_scheme(config, name_or_path, hub)
    if scheme:
        check_scheme(scheme)
        if format is not None:
            raise ValueError(f"{name_or_path} is packed already, and keeps its format: leave format out")
    if scheme or format:
        if given := [key for key in NOT_WITH_PACKED if options.get(key)]:
            raise ValueError(f"packed experts cannot be loaded with {given[0]}")
        config.quantization_config = {"quant_method": NAME, "format": format}
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    model, info = kind.from_pretrained(
        name_or_path, config=config, dtype=dtype, output_loading_info=True, **hub, **options
    )
    if not scheme and (scales := [key for key in info["unexpected_keys"] if re.search(SCALES_KEY, key)]):
        raise ValueError(
            f"{name_or_path} is packed, since it holds {min(scales)}, but the config has no "
            "quantization_config: use the config.json that was saved with the weights"
        )
    accelerate(model)
    return (model, info) if with_info else model


def _pop_scheme(config: Any, name_or_path: Any, hub: dict[str, Any]) -> dict[str, Any] | None:
    """Take the checkpoint's `quantization_config` out, so that transformers does not act on it."""
    from transformers.utils import cached_file

    found = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
    if scheme := found[0] or found[1]:
        return scheme if isinstance(scheme, dict) else scheme.to_dict()
    try:  # older releases of Model Optimizer describe it only here
        path = cached_file(name_or_path, "hf_quant_config.json", **hub)
    except OSError:
        return None
    return json.loads(Path(path).read_bytes())["quantization"] if path else None
