"""Every installed transformers family whose MoE blocks moelab knows, as a tiny random model."""

import copy
import functools
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = dict(
    vocab_size=64,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=16,
    initializer_range=0.2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
    n_group=4,
    topk_group=2,
    first_k_dense_replace=0,
    num_dense_layers=0,
    moe_layer_start_index=0,
    enable_moe_block=True,
    zero_expert_num=4,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"), 2),
    **dict.fromkeys(
        ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank"), 16
    ),
)
NEEDS = {
    "jamba": dict(expert_layer_period=1, expert_layer_offset=0, attn_layer_period=2, attn_layer_offset=1),
    "nemotron_h": dict(layers_block_type=["moe", "attention", "moe"]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "granitemoehybrid": dict(layer_types=["full_attention"] * 2),
    "longcat_flash": dict(num_layers=2, num_hidden_layers=4),
    "dots1": dict(n_shared_experts=1),
    "kimi_linear": dict(layer_types=["full_attention"] * 2, mlp_layer_types=["sparse"] * 2),
    "mimo_v2_flash": dict(num_key_value_heads=1, head_dim=24),
    "zaya": dict(num_experts_per_tok=1),
    "gemma4_text": dict(vocab_size_per_layer_input=64, global_head_dim=16),
    "minimax_m3_vl_text": dict(rotary_dim=8),
    "mistral4": dict(head_dim=32),
}


def _families():
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    models = Path(transformers.__file__).parent / "models"
    sparse = {"llama4"} | {
        path.parent.name
        for path in models.glob("*/modeling_*.py")
        if b"\n@use_experts_implementation" in path.read_bytes()
    }
    return sorted(family for family in MODEL_MAPPING_NAMES if model_type_to_module_name(family) in sparse)


FAMILIES = _families()


@functools.cache
def _config(family):
    """None unless the family then makes a small text model with experts."""
    default = transformers.AutoConfig.for_model(family)
    if hasattr(default, "text_config") or family.endswith(("_vision", "_audio")):
        return None
    widths = {name: 16 for name in vars(default) if "intermediate_size" in name or "ffn_hidden" in name}
    settings = {name: size for name, size in SIZES.items() if name in vars(default) | default.attribute_map}
    config = transformers.AutoConfig.for_model(family, **(widths | settings | NEEDS.get(family, {})))
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    small = model.num_parameters() < 3e6
    return config if small and any(name.endswith(".experts") for name, _ in model.named_modules()) else None


def tiny_model(family, groups=None):
    """The family's base model in eval mode, with no bias left at zero. Skips if it does not build and run."""
    try:
        config = _config(family)
        if config is not None:
            config = copy.deepcopy(config)
            if groups and getattr(config, "n_group", None):
                config.update({"n_group": groups, "topk_group": 1})
            model = transformers.AutoModel.from_config(config, experts_implementation="eager").eval()
            for name, tensor in model.state_dict().items():
                if "bias" in name.rpartition(".")[2] and tensor.is_floating_point():
                    tensor.normal_(std=0.1)
                elif name.endswith(("gate.weight", "router.weight")):
                    tensor.normal_(std=0.2)
            with torch.no_grad():
                model(torch.arange(3, 9)[None], use_cache=False)
            return model
        reason = "it is not a small text model with experts"
    except Exception as error:
        reason = f"{error!r:.100}"
    pytest.skip(f"{family} does not build as a tiny model: {reason}")
