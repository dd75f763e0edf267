"""`intervene`, `importance`, `compare` and `prune`, against plain hooks, autograd and transformers."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import moelab
from tests.hf.families import FAMILIES, tiny_model
from tests.hf.models import tiny_config, transformers

TOKENS = torch.arange(3, 27).view(2, 12)
SEVERAL = ["mixtral", "olmoe", "gpt_oss", "deepseek_v3", "moelab"]
ONE_A_GROUP = (1, 2, 7, 4)  # of four groups of two, or two of four


class Tiny(nn.Module):
    """A language model of moelab's layers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(64, 32), nn.Linear(32, 64)
        routers = [moelab.Router(32, 8, 2, preset="deepseek_v3", groups=2) for _ in range(2)]
        self.layers = nn.ModuleList(moelab.MoE(32, 16, 8, 2, router=router, bias=True) for router in routers)

    def forward(self, ids, attention_mask=None):
        x = self.embedding(ids)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


@pytest.fixture
def build(device):
    def build(family="mixtral"):
        if family == "moelab":
            model = Tiny()
        else:
            config = tiny_config(family, experts=8, initializer_range=0.2)
            model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.normal_(std=0.2)
        return model.to(device).eval()

    return build


@pytest.fixture
def batch(device):
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]], device=device)
    return dict(input_ids=(torch.arange(18, device=device).view(3, 6) + 3) * mask, attention_mask=mask)


def logits_of(model, batch):
    output = model(batch["input_ids"], attention_mask=batch["attention_mask"])
    return getattr(output, "logits", output)


def hook_weights(model, edit):
    """`edit(layer, x, ids, weights)` replaces the weights that each layer's experts get."""
    for index, layer in enumerate(getattr(model, "model", model).layers):
        if isinstance(layer, moelab.MoE):
            layer.router.register_forward_hook(
                lambda _, a, r, i=index: moelab.Routing(r.ids, edit(i, a[0], *r))
            )
        else:
            layer.mlp.experts.register_forward_pre_hook(lambda _, a, i=index: (*a[:2], edit(i, *a)))


def run(model):
    with torch.no_grad(), moelab.record(model) as recording:
        return model(TOKENS, use_cache=False).last_hidden_state, recording.trace


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_bans_prunes_biases_and_changes_top_k(family, tmp_path):
    model = tiny_model(family, groups=2)
    y, trace = run(model)
    experts = [(layer, e) for layer in trace.layers for e in ONE_A_GROUP[layer % 2 :: 2]]
    if family in ("phimoe", "zaya", "deepseek_v4"):
        with pytest.raises(ValueError, match="does not take a top-k"), moelab.intervene(model, ban=experts):
            run(model)
        return
    with moelab.intervene(model, bias={(trace.layers[0], 5): 0.5}):
        biased = run(model)[1]
    if biased.logits is not None:
        assert_close((biased.logits - trace.logits)[:, 0], 0.5 * F.one_hot(torch.full([24], 5), 8).float())
    with moelab.intervene(model, top_k=3):
        wider = run(model)[0]
    config = copy.deepcopy(model.config)
    names = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
    config.update({name: 3 for name in names if getattr(config, name, None) == 2})
    rebuilt = type(model)(config).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert_close(wider, run(rebuilt)[0])
    with moelab.intervene(model, ban=experts):
        banned = run(model)[0]
    assert torch.equal(run(model)[0], y) and not torch.allclose(banned, y, atol=1e-4)
    moelab.prune(model, experts).save_pretrained(tmp_path)
    assert_close(run(model)[0], banned, atol=1e-4, rtol=0)
    loaded, info = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    assert_close(run(loaded)[0], banned, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", SEVERAL)
@pytest.mark.parametrize("accelerated", [False, True])
def test_scale_is_a_hook_on_the_weights_with_its_gradients(build, batch, family, accelerated):
    model = build(family)
    by_hand, factors = copy.deepcopy(model), torch.ones(2, 8).to(batch["input_ids"].device)
    factors[0, 3], factors[1, 5] = 0, -2.5
    hook_weights(by_hand, lambda layer, _x, ids, weights: weights * factors[layer, ids])
    if accelerated and family != "moelab":
        moelab.accelerate(model)
    change = moelab.intervene(model, scale={(0, 3): 0, (1, 5): -2.5})
    with moelab.record(model) as outside, change, moelab.record(model) as inside:
        found = logits_of(model, batch)
    with moelab.record(by_hand) as expected:
        wanted = logits_of(by_hand, batch)
    assert_close(
        [found, outside.trace.weights, inside.trace.weights],
        [wanted, *[expected.trace.weights] * 2],
        atol=1e-3,
        rtol=0,
    )
    gradients = [
        torch.autograd.grad(y.square().mean(), m.parameters()) for y, m in ((found, model), (wanted, by_hand))
    ]
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", SEVERAL)
def test_a_ban_is_the_pruned_model_in_gradients_too(build, batch, family, capsys):
    model, experts = build(family), [(layer, e) for layer in (0, 1) for e in ONE_A_GROUP[layer::2]]
    pruned = moelab.prune(copy.deepcopy(model), experts)
    assert (
        pruned.kept_experts == {0: [0, 2, 3, 4, 5, 6], 1: [0, 1, 3, 5, 6, 7]}
        and "kept_experts" in capsys.readouterr().out
    )
    ban = moelab.intervene(model, ban=experts)
    with ban:
        found = logits_of(model, batch)
    wanted = logits_of(pruned, batch)
    first = [
        torch.autograd.grad(y.square().mean(), next(m.parameters()))
        for y, m in ((found, model), (wanted, pruned))
    ]
    assert_close([found, first[0]], [wanted, first[1]], atol=1e-4, rtol=0)
    by_ban, by_pruning = (moelab.compare(model, other, batch) for other in (ban, pruned))
    assert by_ban.flips == by_pruning.flips > 0 and by_ban.kl == pytest.approx(by_pruning.kl, rel=1e-2)
    moelab.prune(pruned, [(layer, e) for layer in (0, 1) for e in (0, 5)])
    assert pruned.kept_experts == {0: [2, 3, 4, 5], 1: [1, 3, 5, 6]}


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}])
def test_generate_under_a_ban(build, batch, options):
    model, experts = build(), [(layer, e) for layer in (0, 1) for e in (0, 1, 2)]
    with moelab.intervene(model, ban=experts):
        found = model.generate(**batch, max_new_tokens=5, **options)
    assert not torch.equal(found, model.generate(**batch, max_new_tokens=5))
    assert torch.equal(found, moelab.prune(model, experts).generate(**batch, max_new_tokens=5))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_under_checkpoints(build, batch, reentrant):
    model = build().train()
    change = moelab.intervene(model, ban=[(0, 1)], scale={(1, 2): 3}, bias={(1, 2): 1}, top_k=3)

    def gradients():
        model.zero_grad()
        with warnings.catch_warnings(action="error", category=UserWarning), change:
            model(**batch, use_cache=False).logits.square().mean().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(), expected)
    with pytest.warns(UserWarning, match="no backward pass inside"), change:
        model(**batch, use_cache=False)


@pytest.mark.parametrize("family", ["deepseek_v3", "moelab"])
def test_no_change_changes_no_bit_and_an_error_leaves_the_model_as_it_was(build, batch, family):
    model = build(family)
    state = lambda: [{k: repr(v) for k, v in vars(module).items()} for module in model.modules()]  # noqa: E731
    y, before = logits_of(model, batch), state()
    for change in ({}, dict(scale={(0, 1): 1}, bias={(0, 1): 0}, top_k=2)):
        with moelab.intervene(model, **change):
            assert torch.equal(logits_of(model, batch), y)
    with pytest.raises(ZeroDivisionError), moelab.intervene(model, scale={(0, 1): 0}, ban=[(1, 1)], top_k=1):
        _ = 1 / 0
    assert state() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: moelab.intervene(m, ban=[(2, 0)]), r"MoE layers are \(0, 1\)"),
        (lambda m: moelab.intervene(m, ban=(0, 1)), r"as \(layer, expert\)"),
        (lambda m: moelab.intervene(m, scale={(0, 8): 0}), "an expert in scale"),
        (lambda m: moelab.intervene(m, bias={(0, 1): -torch.inf}), "use ban"),
        (lambda m: moelab.intervene(m, ban=[(0, 0), (0, 1), (0, 2)]), "1 experts in the 1 groups"),
        (lambda m: moelab.intervene(m, top_k=5), "a token needs 5"),
        (lambda m: moelab.prune(m, [(0, 0), (0, 4)]), r"same number of experts.*ban="),
        (lambda m: moelab.prune(m, [(0, 0), (0, 4), (1, 0), (1, 1)]), r"layer 1.*equally many.*\[2, 4\]"),
        (lambda m: moelab.importance(m, ["some text"]), "type str"),
        (lambda m: moelab.importance(m, []), "two tokens or more"),
        (lambda m: moelab.compare(m, "other", []), "compare takes"),
    ],
)
@pytest.mark.parametrize("family", ["deepseek_v3", "moelab"])
def test_refusals_change_nothing(build, batch, family, call, message):
    model = build(family)
    y = logits_of(model, batch)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model)
    assert torch.equal(logits_of(model, batch), y)


@pytest.mark.parametrize("family", ["deepseek_v3", "moelab"])
def test_a_whole_group_can_be_banned(build, batch, family):
    model = build(family)
    with moelab.intervene(model, ban=[(0, e) for e in (0, 1, 2, 3, 5)]), moelab.record(model) as recording:
        assert logits_of(model, batch).isfinite().all()
    assert set(recording.trace.ids[:, 0].flatten().tolist()) <= {4, 6, 7}


def scores_by_hand(model, batch):
    """Each text alone, with no padding, and each pair's expert run by itself."""
    totals, predicted = torch.zeros(4, 2, 8, dtype=torch.float64), 0
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True):
        twin, seen, text = copy.deepcopy(model), [], ids[mask][None]

        def edit(layer, x, ids, weights, seen=seen):
            seen.append(
                (layer, x.detach(), ids, weights.detach(), torch.ones_like(weights, requires_grad=True))
            )
            return weights * seen[-1][-1]

        hook_weights(twin, edit)
        logits = logits_of(twin, dict(input_ids=text, attention_mask=None))[0]
        F.cross_entropy(logits[:-1], text[0, 1:], reduction="sum").backward()
        predicted += len(logits) - 1
        for layer, x, chosen, weights, s in seen:
            block = getattr(model, "model", model).layers[layer]
            for (t, k), e in zip(
                torch.ones_like(chosen).nonzero().tolist(), chosen.flatten().tolist(), strict=True
            ):
                pair = chosen[t, k].view(1, 1), torch.ones_like(weights[:1, :1])
                ours = isinstance(block, moelab.MoE)
                y = block(x[t, None], moelab.Routing(*pair)) if ours else block.mlp.experts(x[t, None], *pair)
                totals[[0, 1, 3], layer, e] += torch.tensor(
                    [1, (weights[t, k] * y.norm()).item(), s.grad[t, k].item() ** 2]
                )
                totals[2, layer, e] = max(totals[2, layer, e], y.abs().max().item())
    return (
        totals[0].long(),
        (totals[1] / totals[0].clamp(min=1)).float(),
        totals[2].float(),
        (totals[3] / predicted).float(),
    )


@pytest.mark.parametrize("family", SEVERAL)
@pytest.mark.parametrize("accelerated", [False, True])
def test_importance(build, batch, family, accelerated):
    model = build(family)
    expected = scores_by_hand(model, batch)
    if accelerated and family != "moelab":
        moelab.accelerate(model)
    next(model.train().parameters()).requires_grad_(False)
    flags = [parameter.requires_grad for parameter in model.parameters()]
    with torch.no_grad():
        found = moelab.importance(
            model, ({k: v[rows].cpu() for k, v in batch.items()} for rows in ([0, 1], [2]))
        )
    assert_close((found.load, found.reap, found.max_output, found.fisher), expected, rtol=5e-3, atol=1e-8)
    assert model.training and [(p.requires_grad, p.grad) for p in model.parameters()] == [
        (f, None) for f in flags
    ]
    lowest, table = found.lowest(2, by="reap"), found.to_pandas()
    table["group"] = table.expert // 4 * (family in ("deepseek_v3", "moelab"))
    least = table.sort_values("reap", kind="stable").groupby(["layer", "group"]).head(2 // found.groups)
    assert sorted(lowest) == sorted(zip(least.layer, least.expert, strict=True))


def test_llama_4_refuses_what_needs_an_experts_output():
    model = tiny_model("llama4_text")
    for call in (
        lambda: moelab.intervene(model, scale={(0, 0): 0}),
        lambda: moelab.importance(model, TOKENS),
    ):
        with pytest.raises(ValueError, match="output"):
            call()


@pytest.mark.parametrize("family", ["mixtral", "moelab"])
def test_compare_with_a_second_model_and_with_a_replay(build, batch, family):
    model, other = build(family), build(family)
    batches = [{name: value[rows] for name, value in batch.items()} for rows in ([0, 1], [2])]
    real = batch["attention_mask"].bool()
    predicts = real[:, :-1] & real[:, 1:]
    with torch.no_grad(), moelab.record(model) as a, moelab.record(other) as b:
        p, q = (logits_of(each, batch)[:, :-1][predicts].log_softmax(1) for each in (model, other))
    found, targets = moelab.compare(model, other, batches), batch["input_ids"][:, 1:][predicts]
    assert_close(
        found.kl_by_token, F.kl_div(q, p, reduction="none", log_target=True).sum(1).cpu(), atol=1e-4, rtol=0
    )
    assert found.kl == pytest.approx(found.kl_by_token.mean().item(), rel=1e-5)
    perplexities = [F.nll_loss(each, targets).exp().item() for each in (p, q)]
    assert [found.perplexity_a, found.perplexity_b] == pytest.approx(perplexities, rel=1e-3)
    assert found.top_changed == pytest.approx((p.argmax(1) != q.argmax(1)).float().mean().item())
    differs = moelab.diff(a.trace, b.trace).differs
    assert found.flips == pytest.approx(
        (differs[real.flatten().cpu()] if family == "moelab" else differs).float().mean().item()
    )

    with torch.no_grad(), moelab.replay(model, b.trace):
        r = logits_of(model, batch)[:, :-1][predicts].log_softmax(1)
    found = moelab.compare(model, moelab.replay(model, b.trace), batches)
    assert found.kl == pytest.approx(F.kl_div(r, p, reduction="batchmean", log_target=True).item(), rel=1e-2)
    same = moelab.compare(model, moelab.replay(model, a.trace), batch)
    assert (same.kl, same.flips, same.top_changed) == (0, 0, 0) and "Over 10 predictions" in repr(same)
    assert moelab.compare(model, moelab.intervene(model, top_k=1), batch).flips == 1


def test_what_would_be_wrong_inside_another_block_is_refused(build, batch):
    model, experts = build(), [(0, 1), (1, 2)]
    with moelab.record(model) as recording:
        y = logits_of(model, batch)
        with pytest.raises(ValueError, match="outside any record"):
            moelab.importance(model, batch)
    for inner in (moelab.replay(model, recording.trace), moelab.intervene(model, top_k=8)):
        with moelab.intervene(model, ban=experts), pytest.raises(ValueError, match="do not nest"), inner:
            pass
    with moelab.intervene(model, top_k=3):
        twin = copy.deepcopy(model)
        with pytest.raises(ValueError, match="inside a record, replay or intervene"):
            moelab.prune(model, experts)
    assert torch.equal(logits_of(twin, batch), y)


def test_pruning_leaves_a_shared_config_alone(build):
    model = build()
    other = moelab.prune(type(model)(model.config), [(0, 1), (1, 2)])
    assert (model.config.num_local_experts, other.config.num_local_experts) == (8, 7)


def test_labels_of_minus_100_are_not_predicted_and_padding_needs_its_mask(build, batch):
    model, ids = build(), batch["input_ids"][:1]
    labels = ids.masked_fill(ids < 6, -100)
    found = moelab.compare(model, model, dict(input_ids=ids, labels=labels))
    assert found.perplexity_a == pytest.approx(model(ids, labels=labels).loss.exp().item(), rel=1e-3)
    with pytest.raises(ValueError, match="seem padded"):
        moelab.importance(model, batch["input_ids"])
