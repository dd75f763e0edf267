"""`MoE.from_transformers`: adopt a block's tensors, and find the options with which `MoE` computes the same.

No family declares its whole routing rule. So the rules that fit its declarations are tried against a
stand-in: the block's own code, with narrow random experts, in fp32 on the CPU. The real weights would make
a poor test, since a bias of zero hides where it is added, and small activations hide a clamp.
"""

import copy
import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

from moelab._compat import force_experts_implementation, hook_tables, hooked_by_device_map
from moelab.checks import FLOATS
from moelab.hf.blocks import Block, find_blocks, why_no_blocks
from moelab.hf.experts import identify_activation
from moelab.host import on_host
from moelab.layer import MoE, Router
from moelab.layer.route import SCORES
from moelab.weights import ACTIVATIONS

Tensors = dict[str, Tensor]  # by role
Options = dict[str, Any]

ROLES = {  # what the families call each tensor that MoE has a place for
    "gate_up": r"experts\.(gate_)?up_proj",
    "down": r"experts\.down_proj",
    "gate_up_bias": r"experts\.(gate_)?up_proj_bias",
    "down_bias": r"experts\.down_proj_bias",
    "router.weight": r"router\.(\w+\.)?weight",
    "router.bias": r"router\.(\w+\.)?bias",
    "selection_bias": r".*(e_score_correction|expert)_bias",
    "shared_gate": r"shared_\w+\.gate_proj\.weight",
    "shared_gate_up": r"shared_\w+\.(gate_)?up_proj\.weight",
    "shared_down": r"shared_\w+\.down_proj\.weight",
}
WIDTH_AXES = dict(gate_up=1, down=2, gate_up_bias=1, shared_gate=0, shared_gate_up=0, shared_down=1)
SCALES = ("routed_scaling_factor", "router_scaling_factor", "route_scale")
TOKENS, WIDTH, TOLERANCE = 64, 8, 1e-4  # of the test on the stand-in


@on_host
def convert(cls: type[MoE], module: nn.Module) -> MoE:
    if not isinstance(module, nn.Module):
        raise TypeError(f"block must be a transformers MoE block, got {type(module).__name__}")
    try:
        if not (blocks := find_blocks(module)):
            raise ValueError(why_no_blocks(module))
        block = blocks[0]
        if block.router is None or len([*module.parameters()]) != len([*block.module.parameters()]):
            raise ValueError("pass the module that holds one router and its experts, such as a layer's mlp")
        tensors = _tensors(block)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            options = _find_options(block, tensors)
    except ValueError as why:
        raise ValueError(f"MoE cannot express this {type(module).__name__}: {why}") from why.__cause__
    return _build(cls, _oriented(block, tensors), *options).train(block.module.training)


def _tensors(block: Block) -> Tensors:
    """The block's tensors by role. Refuses a block with a tensor that has none."""
    names: dict[Tensor, str] = {}
    tensors, extra = {}, []
    for prefix, owner in (("", block.module), ("router", block.router), ("experts", block.experts)):
        names |= {t: name for name, t in (*owner.named_parameters(prefix), *owner.named_buffers(prefix))}
    for t, name in names.items():
        if type(t) not in (Tensor, nn.Parameter) or t.is_meta:
            raise ValueError(f"its {name} is sharded, quantised or offloaded")
        role = next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, name)), None)
        if role is None or role in tensors or t.dtype not in FLOATS:
            extra.append(name)
        else:
            tensors[role] = t
    if extra or not {"gate_up", "down", "router.weight"} <= set(tensors):
        raise ValueError(
            f"MoE has no place for {', '.join(extra[:3]) or 'such experts'}. It holds a linear router, float "
            "experts and a shared one, with no gate, norm, projection or adapter around them"
        )
    if zeros := len(tensors["router.weight"]) - len(tensors["down"]):
        raise ValueError(f"its router also scores {zeros} zero experts, which have no weights")
    return tensors


def _find_options(block: Block, tensors: Tensors) -> tuple[Options, Options]:
    """The arguments of `Router` and of `MoE`."""
    x, probes = _probes(_oriented(block, tensors))
    twins = {id(tensors[role]): t for role, t in _oriented(block, probes).items()}
    stand_in, router, experts = _stand_in(block, twins)
    found = ("swiglu", False) if block.is_llama4 else identify_activation(experts)
    if found is None:
        raise ValueError(f"its experts' activation, with any clamp, is none of {', '.join(ACTIVATIONS)}")
    options = {"activation": found[0], "interleaved": found[1], "weight_input": block.is_llama4}
    try:
        y = _listed(stand_in(x.clone()))[0].reshape(x.shape)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"it does not run on hidden states alone ({error})") from error
    for rule in _rules(block):
        errors = (_build(MoE, probes, rule, options)(x) - y).norm(dim=-1)
        if (errors <= TOLERANCE * y.norm(dim=-1)).all():
            break
    else:
        raise ValueError(
            "it chooses or weighs its experts by a rule that Router lacks, or its shared expert is scaled or "
            "has another activation"
        )
    # A router that computes in fp32, as the preset "glm4_moe" does, gives logits that bf16 cannot hold.
    outputs: list[Tensor] = []
    router.register_forward_hook(lambda _, args, output: outputs.extend(_listed(output)))
    try:
        stand_in.bfloat16()(x[:, :4].bfloat16())
        wide = any(t.shape[-1] == len(tensors["down"]) and (t != t.bfloat16()).any() for t in outputs)
    except RuntimeError:  # its weight must stay in fp32
        wide = True
    return {"preset": "glm4_moe" if wide else "mixtral"} | rule, options


def _rules(block: Block) -> list[Options]:
    """The arguments of each `Router` that fits what the block declares."""

    def declared(name: str, default: Any = None) -> Any:
        return getattr(block.router, name, getattr(block.module, name, default))

    if declared("router_logit_softcapping"):  # a high cap barely shows in the test
        raise ValueError("it soft-caps its router's logits")
    rule = {"top_k": declared("top_k")}
    groups, kept = declared("num_group"), declared("topk_group")
    if groups and kept < groups and declared("topk_method") != "greedy":
        if declared("topk_method") == "group_limited_greedy":
            raise ValueError("it ranks groups by their best score, and Router by the sum of their two best")
        rule |= {"groups": groups, "top_groups": kept}
    if declared("router_jitter_noise") == 0.01:  # SparseMixer's epsilon
        return [rule | {"preset": "phimoe"}]
    scales = dict.fromkeys([*(float(declared(name)) for name in SCALES if declared(name)), 1.0])
    choices = itertools.product(scales, SCORES, (True, False))
    return [rule | {"scale": scale, "score": score, "normalize": norm} for scale, score, norm in choices]


def _probes(tensors: Tensors) -> tuple[Tensor, Tensors]:
    """Tokens [1,T,H] from quiet to loud, and random tensors whose experts are `WIDTH` wide."""
    generator, hidden, probes = torch.Generator().manual_seed(0), tensors["down"].shape[1], {}
    for role, t in tensors.items():
        shape, width = list(t.shape), tensors["shared_down" if "shared" in role else "down"].shape[-1]
        if role in WIDTH_AXES and width:
            shape[WIDTH_AXES[role]] = shape[WIDTH_AXES[role]] // width * WIDTH
        probes[role] = torch.randn(shape, generator=generator, dtype=torch.float32) / hidden**0.5
    probes["router.weight"][:, : hidden // 2] *= 3
    probes["router.weight"][:, hidden // 2 :] = 0  # so that loud tokens do not saturate the scores
    if "selection_bias" in probes:  # scores below 0 show a router that masks groups with 0
        probes["selection_bias"].uniform_(-2.3, -2, generator=generator)
    x = torch.randn(1, TOKENS, hidden, generator=generator, dtype=torch.float32)
    x[..., hidden // 2 :] *= torch.logspace(-1, 2.5, TOKENS)[:, None]
    return x, probes


def _stand_in(block: Block, twins: dict[int, Any]) -> tuple[nn.Module, nn.Module, nn.Module]:
    """Copies of the block, router and experts, without hooks, and with `twins[id(t)]` for a tensor t."""
    twins |= {id(table): type(table)() for part in block.module.modules() for table in hook_tables(part)}
    module, router, experts = copy.deepcopy((block.module, block.router, block.experts), twins)
    if not block.is_llama4:
        force_experts_implementation(experts.config, "eager")
    for part in module.modules():
        if hooked_by_device_map(part):  # its forward would move the tokens to a GPU
            vars(part).pop("forward", None)
    return module.eval(), router, experts


def _build(cls: type[MoE], tensors: Tensors, rule: Options, options: Options) -> MoE:
    own = {role: t for role, t in tensors.items() if t.numel()}  # a shared expert may have width 0
    if "shared_gate" in own:
        own["shared_gate_up"] = torch.cat([own.pop("shared_gate"), own["shared_gate_up"]])
    (experts, hidden, width), selection = own["down"].shape, own.pop("selection_bias", None)
    has: Options = {"bias": "router.bias" in own, "selection_bias": selection is not None}
    router = Router(hidden, experts, **rule, **has, device="meta")
    if selection is not None:
        router.selection_bias = selection.detach().flatten().float()
    shared = own["shared_down"].shape[1] if "shared_down" in own else 0
    has = {"bias": "down_bias" in own, "shared_width": shared}
    layer = cls(hidden, width, experts, router.top_k, router=router, **has, **options, device="meta")
    for role, t in own.items():
        owner, _, name = role.rpartition(".")
        t = t if isinstance(t, nn.Parameter) else nn.Parameter(t.detach(), tensors[role].requires_grad)
        setattr(layer.get_submodule(owner), name, t)
    return layer


def _oriented(block: Block, tensors: Tensors) -> Tensors:
    """From the block's layout to MoE's, or back."""
    transposed = block.is_llama4 or block.experts.is_transposed
    return tensors | {role: tensors[role].mT for role in ("gate_up", "down") if transposed}


def _listed(output: Any) -> tuple[Tensor, ...]:
    return output if isinstance(output, tuple) else (output,)
