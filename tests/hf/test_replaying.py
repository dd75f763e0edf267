import copy
import functools
import warnings
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import RoutingTrace
from moelab.layer.presets import PRESETS
from tests.hf.models import LATENT, ROUTED, tiny_config

transformers = pytest.importorskip("transformers")


def shares(scores):
    return scores / scores.sum(-1, keepdim=True)


GROUPED = ROUTED | dict(n_routed_experts=8, n_group=4, first_k_dense_replace=1, num_hidden_layers=3)
SCALED = GROUPED | dict(routed_scaling_factor=2.5)
FAMILIES = {  # settings, and the weights of ids i under logits z, by hand
    "mixtral": ({}, lambda z, i: shares(z.exp().gather(-1, i))),
    "granitemoe": ({}, lambda z, i: shares(z.exp().gather(-1, i))),
    "gpt_oss": ({}, lambda z, i: shares(z.exp().gather(-1, i))),
    "qwen3_moe": (dict(norm_topk_prob=True), lambda z, i: shares(z.exp().gather(-1, i))),
    "olmoe": ({}, lambda z, i: shares(z.exp()).gather(-1, i)),
    "deepseek_v2": (
        SCALED | LATENT | dict(topk_method="group_limited_greedy"),
        lambda z, i: 2.5 * shares(z.exp()).gather(-1, i),
    ),
    "deepseek_v3": (SCALED, lambda z, i: 2.5 * shares(z.sigmoid().gather(-1, i))),
    # With one group, ranking the groups is a top-2 of all the experts too.
    "glm4_moe": (
        SCALED | dict(n_group=1, norm_topk_prob=False),
        lambda z, i: 2.5 * z.sigmoid().gather(-1, i),
    ),
    "minimax_m2": (dict(num_local_experts=8, head_dim=16), lambda z, i: shares(z.sigmoid().gather(-1, i))),
}


@pytest.fixture
def build(device):
    def build(family="mixtral", **changes):
        settings = dict(initializer_range=0.2) | FAMILIES.get(family, [{}])[0] | changes
        config = tiny_config(family, experts=8, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(std=0.3)
        return model.to(device).eval()

    return build


def batch(model, shift=0):
    mask = torch.tensor([[1] * 5, [0, 0, 0, 1, 1], [0, 1, 1, 1, 1]], device=model.device)
    return dict(input_ids=(torch.arange(15).view(3, 5).to(mask) + 3 + shift) * mask, attention_mask=mask)


def recorded(model, run):
    with torch.no_grad(), moelab.record(model) as recording:
        output = run()
    return recording.trace, output


def scrambled(trace):
    """Random experts, so that a token or layer out of place shows."""
    ids = torch.rand(*trace.ids.shape[:2], trace.num_experts).argsort()[..., : trace.ids.shape[2]]
    return replace(trace, ids=ids.short(), weights=None, logits=None)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_its_own_trace_changes_no_bit_and_another_gets_the_family_s_weights(build, family):
    model = build(family)
    trace, logits = recorded(model, lambda: model(**batch(model)).logits)
    with torch.no_grad(), moelab.replay(model, trace):
        assert torch.equal(model(**batch(model)).logits, logits)
    other = scrambled(trace)
    with moelab.replay(model, other):
        seen, changed = recorded(model, lambda: model(**batch(model)).logits)
    assert torch.equal(seen.ids, other.ids) and not torch.allclose(changed, logits, atol=1e-3)
    torch.testing.assert_close(seen.weights, FAMILIES[family][1](seen.logits, other.ids.long()))


def test_record_outside_replay_and_accelerated_experts(build):
    model = build()
    other = scrambled(recorded(model, lambda: model(**batch(model)))[0])
    with torch.no_grad(), moelab.replay(model, other):
        expected = model(**batch(model)).logits
    moelab.accelerate(model)
    with torch.no_grad(), moelab.record(model) as recording, moelab.replay(model, other):
        torch.testing.assert_close(model(**batch(model)).logits, expected, atol=1e-3, rtol=0)
    assert torch.equal(recording.trace.ids, other.ids)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_generate_agrees_with_one_pass_over_each_text(build, options):
    model = build()
    texts = torch.tensor([0] * 8 + [1] * 5 + [2] * 7)  # each prompt and three new tokens
    trace = scrambled(RoutingTrace.from_ids(torch.zeros(20, 2, 2, dtype=torch.int64), 8, text_ids=texts))
    options = options | dict(max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    with pytest.warns(UserWarning, match="If it left the recorded text"), moelab.replay(model, trace):
        output = model.generate(**batch(model), **options)
    with torch.no_grad(), moelab.replay(model, trace):
        for row, padding in enumerate((0, 3, 1)):
            alone = model(output.sequences[row : row + 1, padding:-1]).logits[0, -4:]
            torch.testing.assert_close(torch.stack(output.logits)[:, row], alone, atol=1e-3, rtol=0)


def test_a_generation_whose_rows_stop_early_is_reproduced(build):
    model = build()
    stop = int(model.generate(**batch(model), max_new_tokens=2)[1, -1])
    options = batch(model) | dict(max_new_tokens=5, eos_token_id=stop)
    trace, tokens = recorded(model, lambda: model.generate(**options))
    with moelab.replay(model, trace):
        assert torch.equal(model.generate(**options), tokens) and len(trace.text(1).ids) <= 3


def test_a_cache_continues_its_texts_past_another_call(build, device):
    model, x = build(), torch.arange(3, 15, device=device).view(2, 1, 6)
    other = scrambled(recorded(model, lambda: [model(x[0]), model(x[1])])[0])

    def in_parts():
        cache = model(x[0, :, :4]).past_key_values
        model(x[1])
        model(x[0, :, 4:], past_key_values=cache)

    with moelab.replay(model, other):
        assert torch.equal(recorded(model, in_parts)[0].ids, other.ids)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients_with_two_passes_waiting(build, reentrant):
    model = build(use_cache=False).train()
    other = scrambled(recorded(model, lambda: [model(**batch(model, shift)) for shift in (0, 20)])[0])

    def step():
        with moelab.replay(model, other):
            for loss in [model(**batch(model, shift)).logits.square().mean() for shift in (0, 20)]:
                loss.backward()
        return gradients(model)

    expected = step()
    assert expected["model.layers.0.mlp.gate.weight"].abs().max() > 1e-4
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    torch.testing.assert_close(step(), expected, atol=1e-5, rtol=1e-3)
    with pytest.warns(UserWarning, match="no backward pass inside"), moelab.replay(model, other):
        model(**batch(model))


def test_other_tokens_or_more_are_refused_and_use_none_of_the_trace(build, device):
    model, x = build(), torch.arange(3, 9, device=device)[None]
    trace, logits = recorded(model, lambda: model(x[:, :5]).logits)
    before = [set(vars(module)) for module in model.modules()]
    with torch.no_grad(), moelab.replay(model, trace):
        with pytest.raises(ValueError, match=r"token 0 of text 0 has id 3 in the trace, .* given 4"):
            model(x[:, 1:])
        with pytest.raises(
            ValueError, match=r"text 0 has 5 tokens in the trace, .* given 6.* its last token"
        ):
            model(x)
        assert torch.equal(model(x[:, :5]).logits, logits)
        with pytest.raises(ValueError, match="has 1 text"):
            model(x[:, :5])
        with pytest.raises(ValueError, match="beam search"):
            model.generate(x, num_beams=2, max_new_tokens=1)
        copy.deepcopy(model)(x + 1)  # a copy is not bound to the trace
    assert [set(vars(module)) for module in model.modules()] == before
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_part_of_a_text_warns_only_if_its_tokens_cannot_be_checked(build, device):
    model, x = build(), torch.arange(3, 15, device=device).view(2, 6)
    trace = recorded(model, lambda: model(x))[0]
    dump = replace(trace, token_ids=None)
    with pytest.warns(UserWarning, match=r"text 0 has 6 tokens .* only 5"), moelab.replay(model, dump):
        model(x[:, 1:])  # as if the BOS token were missing
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*token ids")
        with moelab.replay(model, trace):
            model.generate(x[:, :3], max_new_tokens=1)
        with moelab.replay(model, dump):
            model(x[:1])  # a whole text, and none of the next


def test_a_block_that_replays_nothing_warns_and_a_nested_one_is_refused():
    layer, trace = moelab.MoE(8, 8, 4, 2), RoutingTrace.from_ids([[[0, 1]]], 4)
    with pytest.warns(UserWarning, match="nothing was replayed"), moelab.replay(layer, trace):
        copy.deepcopy(layer)(torch.ones(1, 8))
    with moelab.replay(layer, trace):
        for _ in range(2):
            with pytest.raises(ValueError, match="already inside"), moelab.replay(layer, trace):
                pass
        assert torch.equal(recorded(layer, lambda: layer(torch.ones(1, 8)))[0].ids, trace.ids)


def test_a_sparse_mixer_is_refused_unless_it_agrees(build):
    model = build("phimoe", num_local_experts=8)
    trace, logits = recorded(model, lambda: model(**batch(model)).logits)
    with torch.no_grad(), moelab.replay(model, trace):
        assert torch.equal(model(**batch(model)).logits, logits)
    with (
        pytest.raises(ValueError, match=r"layer 0: .* not by a top-k"),
        moelab.replay(model, scrambled(trace)),
    ):
        model(**batch(model))


def test_a_router_with_more_choices_than_experts_is_refused():
    router = torch.nn.Sequential(OwnRouter(8, 5))  # which declares no size
    layer, trace = moelab.MoE(8, 8, 4, 2, router=router), RoutingTrace.from_ids([[[0, 1]]], 4)
    with pytest.raises(ValueError, match="5 choices for 4 experts"), moelab.replay(layer, trace):
        layer(torch.ones(1, 8))


@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "phimoe"])
def test_moelab_layers_match_their_own_formula_and_its_gradient(device, preset):
    layer, x = moelab.MoE(16, 16, 8, 2, router=preset).to(device), torch.randn(2, 5, 16, device=device)
    trace, y = recorded(layer, lambda: layer(x))
    with torch.no_grad(), moelab.replay(layer, trace):
        assert torch.equal(layer(x), y)
    other, router = scrambled(trace), layer.router
    with moelab.replay(layer, other):
        y = layer(x)
    y.sum().backward()
    found, ids, z = gradients(layer), other.ids[:, 0].long().to(device), router.logits(x.view(10, 16))
    scores = {"softmax": z.softmax(1), "sigmoid": z.sigmoid(), "sqrt_softplus": F.softplus(z).sqrt()}
    weights = scores[router.score].gather(1, ids)
    weights = router.scale * (shares(weights) if router.normalize else weights)
    expected = layer(x, moelab.Routing(ids, torch.ones_like(weights) if preset == "round_robin" else weights))
    expected.sum().backward()
    torch.testing.assert_close((y, found), (expected, gradients(layer)), atol=1e-5, rtol=1e-3)


def test_the_routing_kernel_keeps_its_bits(device):
    pytest.importorskip("triton")
    router = moelab.Router(16, 8, 2, preset="deepseek_v3", backend="triton", batch_invariant=True)
    layer, x = moelab.MoE(16, 16, 8, 2, router=router).to(device), torch.randn(5, 16, device=device)
    trace = recorded(layer, lambda: layer(x))[0]
    other = replace(trace, ids=torch.cat([trace.ids[:3], (trace.ids[3:] + 1) % 8]))
    with moelab.replay(layer, other):
        seen = recorded(layer, lambda: layer(x))[0]
    assert torch.equal(seen.ids, other.ids) and torch.equal(seen.weights[:3], trace.weights[:3])
    torch.testing.assert_close(seen.weights, 2.5 * shares(seen.logits.sigmoid().gather(2, other.ids.long())))


class OwnRouter(nn.Linear):
    def forward(self, x):
        values, ids = super().forward(x).topk(2)
        return moelab.Routing(ids, values.tanh())


def test_a_user_s_router_and_a_checkpoint_around_several_layers(device):
    model = nn.Sequential(*(moelab.MoE(8, 8, 4, 2, router=OwnRouter(8, 4)) for _ in range(2))).to(device)
    x = torch.randn(6, 8, device=device)
    other = scrambled(recorded(model, lambda: [model(x), model(x)])[0])
    with moelab.replay(model, other):
        for _ in range(2):  # one input, with other experts the second time
            checkpoint(model, x, use_reentrant=False).norm().backward()
    found = gradients(model)
    for text in range(2):
        y = x
        for layer, ids in zip(model, other.text(text).ids.long().to(device).unbind(1), strict=True):
            y = layer(y, moelab.Routing(ids, nn.Linear.forward(layer.router, y).gather(1, ids).tanh()))
        y.norm().backward()
    torch.testing.assert_close(found, gradients(model), atol=1e-5, rtol=1e-3)


def nested(outer, inner):
    return lambda f, x: checkpoint(lambda x: checkpoint(f, x, use_reentrant=inner), x, use_reentrant=outer)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["together", "backwards", "one region", "twice", "nested", "mixed nested"])
def test_reruns_of_passes_with_one_input_and_different_experts(device, reentrant, how):
    model = nn.Sequential(*(moelab.MoE(8, 8, 4, 2, backend="reference") for _ in range(2))).to(device)
    x = torch.randn(6, 8, device=device, requires_grad=True)
    other = scrambled(recorded(model, lambda: [model(x) for _ in range(3)])[0])

    def step(wrap):
        with moelab.replay(model, other):
            if how == "one region":
                wrap(lambda x: model(x) + 2 * model(x), x).norm().backward()
            elif "nested" in how:
                for scale in (1, 2):
                    (scale * wrap(model, x).norm()).backward()
            else:
                losses = [scale * wrap(lambda x: model(x).tanh(), x).norm() for scale in (1, 2)]
                with torch.no_grad():
                    model(x)
                for loss in {"together": [sum(losses)], "backwards": losses[::-1], "twice": losses * 2}[how]:
                    loss.backward(retain_graph=True)
        return gradients(model)

    wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    if "nested" in how:
        wrap = nested(reentrant, reentrant != ("mixed" in how))
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(step(wrap), step(lambda f, x: f(x)), atol=1e-6, rtol=1e-4)


def test_reruns_that_cannot_be_placed_are_refused():
    layer, x = moelab.MoE(8, 8, 4, 2), torch.randn(6, 8, requires_grad=True)
    other = scrambled(recorded(layer, lambda: [layer(x), layer(x)])[0])
    before = checkpoint(layer, x, use_reentrant=False).norm()
    with pytest.raises(ValueError, match="repeats none of the last 256"), moelab.replay(layer, other):
        before.backward()
    with pytest.raises(ValueError, match="nested checkpoints"), moelab.replay(layer, other):
        sum(nested(True, True)(layer, x).norm() for _ in range(2)).backward()


@pytest.mark.parametrize("with_token_ids", [False, True])
def test_a_cache_filled_before_the_block(build, with_token_ids):
    model = build()
    inputs = batch(model)
    whole = scrambled(recorded(model, lambda: model(**inputs))[0])

    def rest():
        with torch.no_grad():
            return model(inputs["input_ids"][:, 3:], inputs["attention_mask"], None, copy.deepcopy(cache))

    cache = transformers.DynamicCache(config=model.config)
    with torch.no_grad():
        model(inputs["input_ids"][:, :3], inputs["attention_mask"][:, :3], None, cache)
    last_two = torch.cat([whole.text(row).ids[-2:] for row in range(3)])
    own = scrambled(recorded(model, rest)[0])  # which lacks the cached tokens
    for trace, expected in ((whole, last_two), (own, own.ids)):
        trace = trace if with_token_ids else replace(trace, token_ids=None)
        with warnings.catch_warnings(action="error"), moelab.replay(model, trace):
            assert torch.equal(recorded(model, rest)[0].ids, expected)


def test_a_dump_that_is_too_short_for_a_cache_is_refused(build, device):
    model, x = build(), torch.arange(3, 10, device=device)[None]
    dump = replace(recorded(model, lambda: model(x[:, :6]))[0], token_ids=None)
    cache = transformers.DynamicCache(config=model.config)
    model(x[:, :3], None, None, cache)
    with pytest.raises(ValueError, match=r"has 6 tokens .* given 7"), moelab.replay(model, dump):
        model(x[:, 3:], None, None, cache)


def test_packed_rows_are_texts_of_their_own(build, device):
    model, x = build(), torch.arange(3, 13, device=device).view(2, 5)
    positions = torch.tensor([[0, 1, 2, 0, 1], [0, 0, 1, 2, 3]], device=device)
    trace = recorded(model, lambda: model(x, position_ids=positions, use_cache=False))[0]
    texts = x.view(1, 10).split([3, 2, 1, 4], dim=1)
    alone = recorded(model, lambda: [model(text) for text in texts])[0]
    assert torch.equal(trace.text_ids, alone.text_ids) and torch.equal(trace.ids, alone.ids)
    other = scrambled(alone)
    with torch.no_grad(), moelab.replay(model, other):
        packed = model(x, position_ids=positions, use_cache=False).logits
    with torch.no_grad(), moelab.replay(model, other):
        expected = torch.cat([model(text).logits for text in texts], dim=1)
    torch.testing.assert_close(packed.view(1, 10, -1), expected, atol=1e-4, rtol=0)


def test_rows_of_no_expert_and_absent_layers_route_freely(build):
    model = build(num_hidden_layers=3)
    free = recorded(model, lambda: model(**batch(model)))[0]
    ids = scrambled(free).ids[:, 1:2].clone()
    ids[::2] = -1
    with moelab.replay(model, replace(free, ids=ids, layers=(1,), weights=None, logits=None)):
        seen = recorded(model, lambda: model(**batch(model)))[0]
    assert torch.equal(seen.ids[:, 0], free.ids[:, 0]) and torch.equal(seen.ids[::2, 1], free.ids[::2, 1])
    assert torch.equal(seen.ids[1::2, 1], ids[1::2, 0])
    assert torch.equal(seen.ids[:, 2].long(), seen.logits[:, 2].topk(2).indices)


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (RoutingTrace.from_ids([[[0, 1]]], 4), None),
        (RoutingTrace.from_ids([[[0, 1]]], 5), "model's 4 experts"),
        (RoutingTrace.from_ids([[[0, 1]]], 4, layers=[2]), r"layers \(2,\): the model.s .* \(0,\)"),
        (RoutingTrace.from_ids([[[0, 1, 2]]], 4), "top-3"),
        (RoutingTrace.from_ids([[[0, -1]]], 4), "no expert"),
        (RoutingTrace.from_ids([[[0, 0]]], 4), r"experts \[0, 0\], and a top-k never repeats"),
        (RoutingTrace.from_counts([[[1, 1, 0, 0]]]), "counts only"),
    ],
)
def test_traces_that_do_not_fit(trace, message):
    layer = moelab.MoE(8, 8, 4, 2)
    with pytest.raises(ValueError, match=message) if message else nullcontext(), moelab.replay(layer, trace):
        assert layer(torch.ones(1, 8)).shape == (1, 8)


def test_arguments_of_the_wrong_type():
    layer, trace = moelab.MoE(8, 8, 4, 2), RoutingTrace.from_ids([[[0, 1]]], 4)
    for arguments, name in (((trace, layer), "model"), ((layer, "a.npy"), "trace")):
        with pytest.raises(TypeError, match=f"{name} must be"), moelab.replay(*arguments):
            pass
