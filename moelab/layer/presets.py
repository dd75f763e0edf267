"""How each model family routes, keyed by transformers' `model_type` where there is one."""

from typing import NamedTuple


class Preset(NamedTuple):
    method: str = "top_k"  # or "sparse_mixer" or "round_robin", which take only `scale`

    # The arguments of `route`.
    score: str = "softmax"
    normalize: bool = True
    selection_bias: bool = False
    groups: int = 1  # half of them are kept
    scale: float = 1.0

    fp32_logits: bool = False
    bias: bool = False  # on the logits, and on the experts' two projections

    # The defaults of `MoE`.
    activation: str = "swiglu"
    weight_input: bool = False


PRESETS = {
    "mixtral": Preset(),
    "qwen3_moe": Preset(),
    "granitemoe": Preset(),
    "qwen2_moe": Preset(normalize=False),
    "olmoe": Preset(normalize=False),
    "gpt_oss": Preset(bias=True, activation="swiglu_clamped"),
    "llama4": Preset(score="sigmoid", normalize=False, weight_input=True),
    "sigmoid": Preset(score="sigmoid"),
    "minimax_m2": Preset(score="sigmoid", selection_bias=True),
    "minimax_m3_vl": Preset(score="sigmoid", selection_bias=True, scale=2.0, activation="swiglu_clamped"),
    "deepseek_v3": Preset(score="sigmoid", selection_bias=True, groups=8, scale=2.5, fp32_logits=True),
    "glm4_moe": Preset(score="sigmoid", selection_bias=True, fp32_logits=True),
    "deepseek_v4": Preset(score="sqrt_softplus", selection_bias=True, scale=1.5),
    "sqrt_softplus": Preset(score="sqrt_softplus", selection_bias=True),
    "phimoe": Preset(method="sparse_mixer"),
    "round_robin": Preset(method="round_robin"),
}
