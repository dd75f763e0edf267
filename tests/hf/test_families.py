"""`record` and `replay` on every installed family, against each router's own output."""

from dataclasses import replace

import pytest
import torch

import moelab
from tests.hf.families import FAMILIES, tiny_model

TOKENS = torch.arange(3, 27).view(2, 12)
UNSTEERABLE = {"phimoe", "longcat_flash", "zaya", "deepseek_v4"}  # no top-k, or choices that are not experts


def run(model):
    with torch.no_grad(), moelab.record(model) as recording:
        return model(TOKENS, use_cache=False).last_hidden_state, recording.trace


def routers_outputs(model):
    """For each block, its router's tensors with a row a token."""
    found, names = [], dict(model.named_modules())
    for block in (name.removesuffix("experts") for name in names if name.endswith(".experts")):
        router = names.get(f"{block}router", names.get(f"{block}gate"))
        router.register_forward_hook(
            lambda _m, _a, out: found.append(out if isinstance(out, tuple) else (out,))
        )
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trace_is_the_routers_choice_and_replays(family):
    model = tiny_model(family)
    outputs = routers_outputs(model)
    y, trace = run(model)
    assert len(trace.layers) == len(outputs) and trace.ids.shape[0] == 24
    for layer, output in enumerate(outputs):
        ids, weights = trace.ids[:, layer].long(), trace.weights[:, layer]
        floats = [tensor.float().reshape(24, -1) for tensor in output if tensor.is_floating_point()]
        own = [tensor.reshape(24, -1) for tensor in output if not tensor.is_floating_point()]
        if not own:  # Llama 4 returns dense weights and logits, and an older Jamba its logits
            assert torch.equal(ids, floats[-1].topk(2).indices)
            assert family != "llama4_text" or torch.equal(weights, floats[0].gather(1, ids))
        else:
            theirs = next(tensor for tensor in floats if tensor.shape == ids.shape)
            real = (own[0] < trace.num_experts) & (theirs != 0)
            assert torch.equal(ids, own[0].where(real, -1)) and torch.equal(weights, theirs * real)
            assert family != "longcat_flash" or not real.all()
        if family not in ("longcat_flash", "zaya"):  # whose logits cover more than the experts
            logits = trace.logits[:, layer]
            logits = logits.softmax(1) if family == "gemma4_text" else logits
            assert any(t.shape == logits.shape and torch.allclose(t, logits) for t in floats)
    if family != "deepseek_v4":  # whose first layers look their experts up by token id
        assert (trace.margins() >= 0).all()

    if family in UNSTEERABLE:
        other = replace(trace, ids=(trace.ids + 1) % trace.num_experts)
        with pytest.raises(ValueError, match="cannot replay layer"), moelab.replay(model, other):
            run(model)
        return
    with moelab.replay(model, trace):
        assert torch.equal(run(model)[0], y)
    other = replace(trace, ids=(trace.ids + 1) % trace.num_experts)
    with moelab.replay(model, other):
        changed, seen = run(model)
    assert torch.equal(seen.ids, other.ids) and not torch.equal(changed, y) and (seen.weights > 0).all()


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3", "llama4_text", "gemma4_text"])
def test_the_walk_does_not_skip(family):
    try:
        assert family in FAMILIES and tiny_model(family)
    except pytest.skip.Exception as skipped:
        pytest.fail(str(skipped))


def test_a_declared_router_is_found_under_any_name():
    model = tiny_model("mixtral")
    expected = run(model)[1]
    for layer in model.layers:
        router = vars(layer.mlp)["gate"] = layer.mlp.gate
        del layer.mlp._modules["gate"]
        layer.mlp.chooser = router
    assert torch.equal(run(model)[1].logits, expected.logits)
