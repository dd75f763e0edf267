import copy
import functools
import pickle
from dataclasses import replace

import pandas
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moelab
from moelab.hf.tokens import token_texts
from tests.hf.models import byte_tokenizer, tiny_config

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


def test_margins_are_in_the_scores_that_chose(build):
    model = build("deepseek_v3", n_group=1, topk_group=1)
    bias = torch.stack([layer.mlp.gate.e_score_correction_bias.normal_() for layer in model.model.layers[1:]])
    with moelab.record(model) as recording:
        model(**batch(model))
    trace = recording.trace
    best = (trace.logits.sigmoid() + bias.cpu()).topk(3).values
    torch.testing.assert_close(trace.margins(), best[..., 1] - best[..., 2])
    assert (replace(trace, score_margins=None).margins() < 0).any()


def test_margins_of_plain_biased_and_grouped_layers_in_one_model(device):
    presets = ("mixtral", "minimax_m2", "deepseek_v3")
    model = nn.Sequential(*(moelab.MoE(8, 8, 16, 2, router=preset) for preset in presets)).to(device)
    bias = model[1].router.selection_bias.normal_().cpu()
    with moelab.record(model) as recording:
        model(torch.randn(20, 8, device=device))
    plain, biased, grouped = recording.trace.logits.unbind(1)
    pairs = grouped.sigmoid().view(20, 8, 2)  # the best four of eight groups are kept
    kept = pairs.gather(1, pairs.sum(2).topk(4).indices[..., None].expand(20, 4, 2)).flatten(1)
    best = torch.stack([scores.topk(3).values for scores in (plain, biased.sigmoid() + bias, kept)], dim=1)
    torch.testing.assert_close(recording.trace.margins(), best[..., 1] - best[..., 2])


def test_the_trace_has_what_the_experts_received_after_a_users_hook(build):
    model = build()
    experts = model.model.layers[0].mlp.experts
    with moelab.record(model) as recording:
        experts.register_forward_pre_hook(lambda _, args: (args[0], (args[1] + 1) % 8, args[2] * 0.5))
        model(**batch(model))
    trace = recording.trace
    torch.testing.assert_close(trace.weights.sum(2), torch.tensor([0.5, 1]).expand(12, 2))
    assert torch.equal(trace.ids[:, 0].long(), (trace.logits[:, 0].topk(2).indices + 1) % 8)


def test_only_generate_records_steps(build):
    model = build()
    with moelab.record(model) as recording:
        model(**batch(model))
        assert recording.trace.step_ids is None and recording.trace.decode is None
        model.generate(**batch(model), max_new_tokens=3)
    trace, steps = recording.trace, [0] * 12
    for prompt in PROMPTS:
        steps += [1] * len(prompt) + [2, 3]
    assert trace.step_ids.tolist() == steps and trace.decode.tolist() == [step > 1 for step in steps]
    assert trace.counts_by_step().sum((1, 2)).tolist() == [48, 48, 12, 12]


def test_a_second_generate_continues_the_cache_of_the_first(build):
    model = build()
    cache = transformers.DynamicCache(config=model.config)
    with moelab.record(model) as recording:
        tokens = batch(model)["input_ids"][:1]
        for _ in range(2):
            tokens = model.generate(tokens, past_key_values=cache, max_new_tokens=3)
    assert_is_each_text_alone(recording.trace, model, tokens[:, :-1].tolist())


def test_some_layers(build):
    model = build("qwen3_moe")
    with moelab.record(model) as whole, moelab.record(model, layers=[3]) as part:
        model(**batch(model))
    assert part.trace.layers == (3,) and torch.equal(part.trace.logits, whole.trace.logits[:, 1:])
    for layers in ([2], []):
        with pytest.raises(ValueError, match=r"MoE layers are \(1, 3\)"), moelab.record(model, layers=layers):
            pass


@pytest.mark.parametrize("piece", [4, 700, 5000])
def test_small_pieces_join_to_the_same_trace(build, monkeypatch, piece):
    model = build("deepseek_v3")

    def run():
        with moelab.record(model) as recording:
            for _ in range(2):
                model.generate(**batch(model), max_new_tokens=5)
                trace = recording.trace
        return {name: value for name, value in vars(trace).items() if isinstance(value, torch.Tensor)}

    expected = run()
    monkeypatch.setattr("moelab.hf.store.PIECE_BYTES", piece)
    torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_a_static_cache_stays_compiled_and_compiles_once_more(build, family):
    model, graphs, runs = moelab.accelerate(build(family), backend="reference"), [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *args: runs.append(graph) or graph(*args)

    config = transformers.CompileConfig(backend=backend, mode=None, fullgraph=True)
    config._compile_all_devices = True
    options = batch(model) | dict(max_new_tokens=4, cache_implementation="static", compile_config=config)
    torch.compiler.reset()
    expected = model.generate(**options)
    for _ in range(2):
        with moelab.record(model) as recording:
            assert torch.equal(model.generate(**options), expected)
    model.generate(**options)
    assert [graphs.index(graph) for graph in runs] == [0] * 3 + [1] * 6 + [0] * 3
    with torch.compiler.set_stance("force_eager"), moelab.record(model) as eager:
        model.generate(**options)
    with moelab.record(model) as replayed, moelab.replay(model, recording.trace):
        model.generate(**options)
    assert len(runs) == 12 and (recording.trace.score_margins is None) == (family == "granitemoe")
    for other in (eager.trace, replayed.trace):
        torch.testing.assert_close(recording.trace.margins(), other.margins())
    texts = [prompt + row[6:-1] for prompt, row in zip(PROMPTS, expected.tolist(), strict=True)]
    assert_is_each_text_alone(recording.trace, model, texts)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_no_layer_waits_for_the_gpu_and_cuda_graphs_give_the_same_trace(build, family):
    model = moelab.accelerate(build(family))
    first, last = model.model.layers[0], model.model.norm
    with (
        first.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error")),
        last.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("default")),
        moelab.record(model) as recording,
    ):
        expected = model.generate(**batch(model), max_new_tokens=6)
    for _ in range(2):
        with moelab.record(model) as graphed:
            found = model.generate(**batch(model), max_new_tokens=6, cache_implementation="static")
        assert torch.equal(found, expected)
        assert torch.equal(graphed.trace.ids.sort().values, recording.trace.ids.sort().values)
        torch.testing.assert_close(graphed.trace.margins(), recording.trace.margins(), atol=1e-3, rtol=0)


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


def test_an_inner_model_follows_the_outer_generate_and_no_other(build):
    model, plain = build(), transformers.GenerationMixin.generate
    stop = int(model.generate(**batch(model), max_new_tokens=2)[1, -1])
    with moelab.record(model.model) as inner, moelab.record(model) as outer:
        model.generate(**batch(model), max_new_tokens=5, eos_token_id=stop, use_cache=False)
        build().generate(**batch(model), max_new_tokens=2, num_beams=2)
    assert torch.equal(inner.trace.ids, outer.trace.ids) and len(inner.trace.text(1).ids) <= 3
    assert transformers.GenerationMixin.generate is plain


def test_a_generate_that_was_bound_before_the_block(build):
    model = build()
    generate = functools.partial(model.generate, **batch(model), max_new_tokens=3, use_cache=False)
    with moelab.record(model) as recording:
        new = generate()[:, 6:-1].tolist()
        with pytest.raises(ValueError, match="got beam search"):
            generate(num_beams=2)
        with pytest.raises(ValueError, match="got continuous batching"):
            model.generate_batch(PROMPTS)
    assert_is_each_text_alone(recording.trace, model, [a + b for a, b in zip(PROMPTS, new, strict=True)])


def test_a_failed_pass_of_a_plain_module_is_forgotten():
    model, x = nn.Sequential(moelab.MoE(8, 8, 4, 2), moelab.MoE(8, 8, 4, 2)), torch.randn(3, 8)
    with moelab.record(model) as recording:
        with pytest.raises(ZeroDivisionError), model[1].register_forward_pre_hook(lambda *_: 1 / 0):
            model(x)
        model(x)
    assert recording.trace.ids.shape == (3, 2, 2)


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
    for model in (nn.Linear(2, 2), build("llama")):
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


def test_record_texts_is_each_text_alone(build):
    model, tokenizer = build(attention_dropout=0.5).train(), byte_tokenizer()
    texts = {"words": ["a ferry", "é", "left at six"], "code": "x = 1", "sums": iter(["1+1", "2"])}
    trace = moelab.record_texts(model, tokenizer, texts, batch_size=4, max_length=9)
    assert model.training and trace.logits is None
    assert trace.labels == ("words",) * 3 + ("code", "sums", "sums")
    assert "".join(trace.tokens) == "a ferryéleft at sx = 11+12"
    kept = ("a ferry", "é", "left at s", "x = 1", "1+1", "2")
    assert_is_each_text_alone(trace, model.eval(), tokenizer(list(kept)).input_ids)
    trace = moelab.record_texts(model, tokenizer, ["", "ab", ""], batch_size=2, logits=True, layers=[1])
    assert trace.text_ids.tolist() == [1, 1] and len(trace.labels) == 3 and trace.logits.shape == (2, 1, 8)


@pytest.mark.parametrize(
    ("texts", "error", "message"),
    [
        ([], ValueError, "texts is empty"),
        (["a", None], TypeError, "must be strings.*None"),
        (pandas.DataFrame({"text": ["a"]}), TypeError, "got a table"),
        ({"a": [[1, 2]]}, TypeError, "must be strings"),
        (["a", "b" * 33], ValueError, "has 33 tokens, and the model's context is 32.*max_length"),
    ],
)
def test_texts_that_cannot_be_recorded(build, texts, error, message):
    with pytest.raises(error, match=message):
        moelab.record_texts(build(max_position_embeddings=32), byte_tokenizer(), texts)
