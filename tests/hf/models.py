"""Configs of transformers' MoE families, small enough to build in milliseconds."""

import pytest

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SIZES = dict(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
ROUTED = dict(moe_intermediate_size=16, n_group=2, topk_group=1)
LATENT = dict(q_lora_rank=8, kv_lora_rank=8, qk_rope_head_dim=8, qk_nope_head_dim=8)
FAMILIES = {  # what the family calls its number of experts, and what else it needs
    "mixtral": ("num_local_experts", {}),
    "qwen3_moe": ("num_experts", dict(moe_intermediate_size=16)),
    "olmoe": ("num_experts", {}),
    "granitemoe": ("num_local_experts", {}),
    "gpt_oss": ("num_local_experts", dict(head_dim=16)),
    "deepseek_v3": ("n_routed_experts", ROUTED | LATENT | dict(first_k_dense_replace=0)),
    "nemotron_h": (
        "n_routed_experts",
        ROUTED | dict(layers_block_type=["moe", "moe"], moe_shared_expert_intermediate_size=16),
    ),
    "minimax_m3_vl_text": ("num_local_experts", dict(head_dim=16, rotary_dim=8, shared_intermediate_size=16)),
    "openai_privacy_filter": ("num_local_experts", dict(head_dim=16)),
}


def tiny_config(family, experts=4, **settings):
    """`experts` applies to the families above. Any other gets only SIZES and `settings`."""
    if family in FAMILIES:
        count, needs = FAMILIES[family]
        settings = {count: experts} | needs | settings
    return transformers.AutoConfig.for_model(family, **(SIZES | settings))


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)
