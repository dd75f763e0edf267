import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moelab
from moelab.hf.tokens import token_texts
from tests.hf.models import tiny_config

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

FAMILIES = {  # with dense layers or a sliding window where the family has them
    "mixtral": {},
    "granitemoe": {},
    "olmoe": {},
    "gpt_oss": dict(sliding_window=4),
    "qwen3_moe": dict(num_hidden_layers=4, mlp_only_layers=[0, 2]),
    "deepseek_v3": dict(n_group=4, topk_group=2, num_hidden_layers=3, first_k_dense_replace=1),
}
PROMPTS = [[5, 6, 7, 8, 9, 10], [11, 12], [13, 0, 14, 15]]  # 0 is also the pad id, yet a real token here


@pytest.fixture
def build(device):
    def build(family="mixtral", **changes):
        common = dict(experts=8, vocab_size=256, initializer_range=0.2, bos_token_id=None)
        config = tiny_config(family, **(common | FAMILIES.get(family, {}) | changes))
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        return model.to(device).eval()

    return build


def batch(model, side="left"):
    rows = [torch.tensor(prompt) + 1 for prompt in PROMPTS]
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(model.device)
    return dict(input_ids=(padded - 1).clamp(min=0), attention_mask=(padded > 0).long())


def assert_is_each_text_alone(trace, model, texts):
    """The oracle: one unpadded, uncached pass over each text, read by hooks of its own."""
    assert len(trace.labels) == len(texts)
    assert trace.text_ids.tolist() == [index for index, text in enumerate(texts) for _ in text]
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for index, text in enumerate(texts):
        seen = []
        hooks = [m.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args)) for m in experts]
        with torch.no_grad():
            model(torch.tensor([text], device=model.device))
        for hook in hooks:
            hook.remove()
        part = trace.text(index)
        ids, weights = (torch.stack([args[i] for args in seen], 1).cpu() for i in (1, 2))
        (ids, order), (got, got_order) = ids.sort(), part.ids.long().sort()
        assert torch.equal(got, ids)
        torch.testing.assert_close(
            part.weights.gather(2, got_order), weights.gather(2, order), atol=1e-4, rtol=0
        )
        if part.token_ids is not None:
            assert part.token_ids.tolist() == text


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_layer_numbers_and_logits(build, family):
    model = build(family)
    routers = [m for name, m in model.named_modules() if name.endswith((".gate", ".router"))]
    logits, inputs = [], batch(model, "right")

    def project(router, args):
        logits.append(nn.functional.linear(args[0], router.weight, getattr(router, "bias", None)).view(-1, 8))

    with moelab.record(model) as recording:
        model(**batch(model, "left"))
        for router in routers:
            router.register_forward_pre_hook(project)
        model(*inputs.values())
    trace, real = recording.trace, inputs["attention_mask"].flatten().bool()
    torch.testing.assert_close(trace.logits[12:], torch.stack(logits, 1)[real].cpu())
    assert trace.layers == {"qwen3_moe": (1, 3), "deepseek_v3": (1, 2)}.get(family, (0, 1))
    assert_is_each_text_alone(trace, model, PROMPTS * 2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {}),
        ("mixtral", {"do_sample": True, "num_return_sequences": 2}),
        ("mixtral", {"use_cache": False}),
        ("mixtral", {"cache_implementation": "static"}),
        ("gpt_oss", {"cache_implementation": "static"}),  # a dict of 4D masks, one with a sliding window
        ("deepseek_v3", {}),
    ],
)
def test_generate(build, family, options):
    model = build(family)
    with moelab.record(model) as recording:
        outputs = [model.generate(**batch(model), max_new_tokens=n, **options) for n in (4, 1)]
    copies = options.get("num_return_sequences", 1)
    # The last token is never fed to the model.
    texts = [PROMPTS[i // copies] + row[6:-1] for output in outputs for i, row in enumerate(output.tolist())]
    assert_is_each_text_alone(recording.trace, model, texts)


def test_chunked_prefill(build):
    model = build()
    tokens = batch(model)["input_ids"][:1]
    with moelab.record(model) as recording:
        output = model.generate(tokens, max_new_tokens=3, prefill_chunk_size=4)
    assert_is_each_text_alone(recording.trace, model, output[:, :-1].tolist())


@pytest.mark.parametrize("by_eos", [True, False])
def test_rows_that_finish_early(build, by_eos):
    model = build()
    new = model.generate(**batch(model), max_new_tokens=6)[:, 6:].tolist()
    stop = new[1][1]
    options = dict(eos_token_id=stop)
    if not by_eos:
        options = dict(eos_token_id=255, stopping_criteria=[lambda ids, *_, **__: ids[:, -1] == stop])
    with moelab.record(model) as recording:
        model.generate(**batch(model), max_new_tokens=6, **options)
        model(**batch(model))
    fed = [row[: row.index(stop)] if stop in row else row[:-1] for row in new]
    assert len(fed[1]) < max(map(len, fed))
    texts = [prompt + row for prompt, row in zip(PROMPTS, fed, strict=True)]
    assert_is_each_text_alone(recording.trace, model, texts + PROMPTS)


def test_right_padded_generate_drops_the_gap(build):
    model = build()
    with moelab.record(model) as recording:
        new = model.generate(**batch(model, "right"), max_new_tokens=3)[:, 6:-1].tolist()
    assert [recording.trace.text(i).token_ids.tolist() for i in range(3)] == [
        prompt + row for prompt, row in zip(PROMPTS, new, strict=True)
    ]


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"guidance_scale": 2.0}]
)
def test_other_decoding_is_refused_and_the_recording_survives(build, options):
    model = build()
    with moelab.record(model) as recording:
        with pytest.raises(ValueError, match="greedy and sampled generation only"):
            model.generate(batch(model)["input_ids"][:1], max_new_tokens=2, **options)
        model(**batch(model))
    assert_is_each_text_alone(recording.trace, model, PROMPTS)


def test_own_decoding_loops_interleaved(build, device):
    model, texts = build(), torch.randint(1, 256, (2, 1, 5), device=device)
    caches = [transformers.DynamicCache(config=model.config) for _ in texts]
    with moelab.record(model) as recording:
        for step in (slice(0, 3), slice(3, 4), slice(4, 5)):
            for text, cache in zip(texts, caches, strict=True):
                model.model(text[:, step], None, None, cache, use_cache=True)
    assert_is_each_text_alone(recording.trace, model, texts[:, 0].tolist())


@pytest.mark.parametrize("additive", [False, True])
def test_embeddings_and_a_4d_mask(build, device, additive):
    model = build()
    inputs = batch(model, "right")
    mask = torch.ones(6, 6, device=device).tril().bool() & inputs["attention_mask"].bool()[:, None, None]
    mask = torch.where(mask, 0, torch.finfo().min) if additive else mask
    with moelab.record(model, tokenizer=byte_tokenizer(), logits=False) as recording:
        model(inputs_embeds=model.get_input_embeddings()(inputs["input_ids"]), attention_mask=mask)
    assert recording.trace.tokens is None and recording.trace.logits is None
    assert_is_each_text_alone(recording.trace, model, PROMPTS)


def test_generate_from_embeddings(build, device):
    model = build()
    with moelab.record(model, tokenizer=byte_tokenizer()) as recording:
        new = model.generate(inputs_embeds=torch.randn(1, 3, 32, device=device), max_new_tokens=3)
    assert recording.trace.token_ids.tolist() == [-1] * 3 + new[0, :2].tolist()
    assert recording.trace.tokens[:3] == ("<embedding>",) * 3


@pytest.mark.filterwarnings(
    "ignore:`gradient_checkpointing_enable` is deprecated"
)  # its successor is not in 5.17
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_counts_once(build, reentrant):
    model = build().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with moelab.record(model) as recording:
        for _ in range(2):
            model(**batch(model)).logits.sum().backward()
    assert_is_each_text_alone(recording.trace, model.eval(), PROMPTS * 2)


def test_accelerated_model(build):
    model = build()
    plain = copy.deepcopy(model)
    moelab.accelerate(model)
    with torch.no_grad(), moelab.record(model) as recording:
        model(**batch(model))
    assert_is_each_text_alone(recording.trace, plain, PROMPTS)


def test_a_selection_bias_shows_as_negative_margins(build):
    model = build("deepseek_v3", n_group=1, topk_group=1)
    model.model.layers[2].mlp.gate.e_score_correction_bias[3] = 10
    with moelab.record(model) as recording:
        model(**batch(model))
    trace = recording.trace
    overridden = (trace.logits[:, 1].topk(2).indices != 3).all(1)
    assert overridden.any() and torch.equal(trace.margins()[:, 1] < 0, overridden)
    assert (trace.margins()[:, 0] > 0).all()


def state(model):
    return [
        {name: len(value) if name.startswith("_forward_") else None for name, value in vars(module).items()}
        for module in model.modules()
    ]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_made_inside_the_block_is_a_plain_model(build, clone):
    model = build()
    before = state(model)
    with moelab.record(model) as outer, moelab.record(model) as inner:
        twin, shallow = clone(model), copy.copy(model)
        assert state(twin) == before
        twin(**batch(model))
        model(**batch(model))
    assert "generate" not in vars(shallow)
    options = batch(model) | dict(max_new_tokens=2, num_beams=2)
    assert torch.equal(twin.generate(**options), model.generate(**options))
    for recording in (outer, inner):
        assert_is_each_text_alone(recording.trace, model, PROMPTS)


def test_a_copy_keeps_its_owners_hooks_and_parametrizations():
    layer, x, calls = moelab.MoE(8, 8, 4, 2), torch.randn(3, 8), []
    nn.utils.parametrize.register_parametrization(layer.router, "weight", nn.Tanh())
    layer.register_forward_hook(lambda module, *_: calls.append(module))
    with moelab.record(layer) as recording:
        twin, y = copy.deepcopy(layer), layer(x)
    assert state(twin) == state(layer) and torch.equal(twin(x), y)
    assert calls == [layer, twin] and len(recording.trace.ids) == 3


def test_a_copy_of_layers_that_share_a_router_has_no_hooks():
    router = moelab.Router(8, 4, 2)
    model = nn.Sequential(*(moelab.MoE(8, 8, 4, 2, router=router) for _ in range(2)))
    with moelab.record(model):
        twin = pickle.loads(pickle.dumps(model))
    assert state(twin) == state(model)


def test_a_second_top_k_is_refused_and_the_first_passes_are_kept():
    layer, x = moelab.MoE(8, 8, 4, 2), torch.randn(3, 8)
    with moelab.record(layer) as recording:
        layer(x)
        layer.router.top_k = 1
        with pytest.raises(ValueError, match="has 1 after passes with 2"):
            layer(x)
    assert recording.trace.ids.shape == (3, 1, 2) and len(recording.trace.labels) == 1


def test_a_pass_without_tokens_can_be_replayed():
    layer, x = moelab.MoE(8, 8, 4, 2), torch.randn(0, 8)
    with moelab.record(layer) as recording:
        layer(x)
    with moelab.replay(layer, recording.trace):
        assert layer(x).shape == (0, 8)


def test_logits_must_be_a_flag():
    with pytest.raises(TypeError, match="logits must be True or False"):
        moelab.record(moelab.MoE(8, 8, 4, 2), logits=None).__enter__()


@pytest.mark.parametrize("name", ["layers", "layers.1", "layers.1.mlp"])
def test_part_of_a_model_warns_and_keeps_rows_apart(build, name):
    model = build()
    with (
        pytest.warns(UserWarning, match="not a whole transformers model.*padding is kept") as caught,
        moelab.record(model.model.get_submodule(name)) as part,
        moelab.record(model) as whole,
    ):
        model(**batch(model, "right"))
    assert [warning.filename for warning in caught] == [__file__]
    for index, prompt in enumerate(PROMPTS):
        ids = part.trace.text(index).ids[:, -1]
        assert len(ids) == 6 and torch.equal(ids[: len(prompt)], whole.trace.text(index).ids[:, 1])


def test_an_inner_model_warns_of_the_outer_generate_only(build):
    model, layer = build(), moelab.MoE(8, 8, 4, 2)
    with moelab.record(model.model), moelab.record(layer), warnings.catch_warnings():
        warnings.filterwarnings("error", module="moelab")
        model(**batch(model))
        with pytest.warns(UserWarning, match="Record the model whose generate you call") as caught:
            model.generate(**batch(model), max_new_tokens=3)
    assert len(caught) == 1
    with moelab.record(model), warnings.catch_warnings():
        warnings.filterwarnings("error", module="moelab")
        model.generate(**batch(model), max_new_tokens=3)


def test_a_failed_pass_leaves_no_tokens_and_no_hooks(build):
    model = build()
    model(**batch(model))
    before = state(model)
    with pytest.raises(ZeroDivisionError), moelab.record(model) as recording:
        model(**batch(model))
        with model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0):
            model.generate(**batch(model), max_new_tokens=2)
    assert state(model) == before
    assert_is_each_text_alone(recording.trace, model, PROMPTS)


def test_as_many_chosen_as_there_are_experts(build):
    model = build("granitemoe", num_local_experts=2)  # the weights and the logits have one shape
    with moelab.record(model) as recording:
        model(**batch(model))
    trace = recording.trace
    torch.testing.assert_close(trace.logits.softmax(2).gather(2, trace.ids.long()), trace.weights)


def test_plain_modules(device):
    model = nn.Sequential(nn.Identity(), moelab.MoE(16, 16, 4, 2), nn.Tanh(), moelab.MoE(16, 16, 4, 2)).to(
        device
    )
    x = torch.randn(2, 3, 16, device=device)
    with moelab.record(model) as recording:
        checkpoint(model, x, use_reentrant=False).sum().backward()
        with torch.no_grad():
            torch.compile(model, backend="eager", fullgraph=True)(x[0])
    trace, tokens = recording.trace, torch.cat([x[0], x[1], x[0]])
    assert trace.layers == (1, 3) and trace.text_ids.tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    logits = torch.stack([model[:i](tokens) @ model[i].router.weight.T for i in (1, 3)], 1).cpu()
    torch.testing.assert_close(trace.logits, logits)
    assert torch.equal(trace.ids.long(), logits.topk(2).indices)


def test_a_given_routing_is_recorded():
    layer = moelab.MoE(8, 8, 4, 2)
    with moelab.record(layer) as recording:
        layer(torch.randn(0, 8))
        layer(torch.randn(1, 8), routing=moelab.Routing(torch.tensor([[3, 70000]]), torch.ones(1, 2)))
    assert recording.trace.ids.tolist() == [[[3, -1]]] and recording.trace.logits is None


def test_clear_errors(build):
    for model in (nn.Linear(2, 2), build("llama4_text", intermediate_size_mlp=16, num_local_experts=2)):
        with pytest.raises(ValueError, match="no experts to record"), moelab.record(model):
            pass
    with pytest.raises(TypeError, match="model must be"), moelab.record("granite"):
        pass
    layers = nn.ModuleList([moelab.MoE(8, 8, 4, 2), moelab.MoE(8, 8, 4, 1)])
    with pytest.raises(TypeError, match="tokenizer must be"), moelab.record(layers, tokenizer="granite"):
        pass
    with moelab.record(layers) as recording:
        with pytest.raises(ValueError, match="nothing was recorded"):
            _ = recording.trace
        with pytest.raises(ValueError, match="with one top-k"):
            layers[1](layers[0](torch.randn(1, 8)))
        with pytest.raises(ValueError, match=r"but 1 did not run.*one whole stack"):
            layers[0](layers[0](torch.randn(1, 8)))


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def test_token_text_keeps_split_characters_whole(build):
    model, tokenizer = build(), byte_tokenizer()
    with moelab.record(model, tokenizer=tokenizer) as recording:
        for text in ("é 島", "🙂!"):
            model(tokenizer(text, return_tensors="pt").input_ids.to(model.device))
    assert recording.trace.tokens == ("", "é", " ", "", "", "島", "", "", "", "🙂", "!")


def test_token_text_joins_to_the_decoded_text_even_for_invalid_bytes():
    tokenizer = byte_tokenizer()
    for ids in torch.randint(256, (50, 30)).tolist():
        assert "".join(token_texts(tokenizer, ids)) == tokenizer.decode(
            ids, clean_up_tokenization_spaces=False
        )


def test_token_text_keeps_sentencepiece_spaces():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁the": 0, "▁ferry": 1, "man": 2}))
    core.decoder = tokenizers.decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core)
    assert token_texts(tokenizer, [0, 1, 2, 0]) == ["the", " ferry", "man", " the"]
