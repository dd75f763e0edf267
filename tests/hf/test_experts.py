"""`accelerate` against transformers' own eager experts, with proof that our code ran."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close

import moelab
from moelab.experts import backends
from tests.hf.models import FAMILIES, tiny_config

transformers = pytest.importorskip("transformers")


def tiny(family, auto=transformers.AutoModelForCausalLM, **settings):
    model = auto.from_config(tiny_config(family, **settings), experts_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # large enough to matter in the output, and to reach gpt-oss's clamp
            parameter.data.normal_(std=0.1 if "down" in name else 0.8)
    return model


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


@pytest.fixture
def calls(monkeypatch):
    """The method and the weights of every call that reaches one of our backends."""
    seen, run = [], backends.BuiltIn.run_moe

    def spy(self, x, scales, routing, weights, *, out=None):
        seen.append((self, weights))
        return run(self, x, scales, routing, weights, out=out)

    monkeypatch.setattr(backends.BuiltIn, "run_moe", spy)
    return seen


@pytest.fixture
def ids(device):
    return torch.randint(2, 64, (2, 5), device=device)


def assert_near(got, expected, tolerance=1e-5):
    assert_close(got, expected, rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_parity_on_the_models_own_tensors(family, backend, calls, ids):
    model = tiny(family, transformers.AutoModel).to(ids.device)
    expected = model(ids, use_cache=False).last_hidden_state
    assert moelab.accelerate(model, backend=backend) is model
    assert_near(model(ids, use_cache=False).last_hidden_state, expected)
    assert len(calls) == 2
    for (ran, weights), module in zip(calls, experts_of(model), strict=True):
        assert type(ran) is backends.BACKENDS[backend]
        used = {tensor.data_ptr() for tensor in weights if isinstance(tensor, torch.Tensor)}
        assert used == {parameter.data_ptr() for parameter in module.parameters()}


@pytest.mark.parametrize(
    ("hidden_act", "activation"),
    [("swish", "swiglu"), ("gelu", "geglu"), ("gelu_pytorch_tanh", "geglu_tanh"), ("gelu_new", "geglu_tanh")],
)
@torch.no_grad()
def test_activations(hidden_act, activation, calls, ids):
    model = tiny("mixtral", hidden_act=hidden_act).to(ids.device)
    expected = model(ids).logits
    assert_near(moelab.accelerate(model)(ids).logits, expected)
    assert [weights.activation for _, weights in calls] == [activation] * 2


def test_generate_stays_on_our_code(calls, ids):
    model = tiny("qwen3_moe").to(ids.device)
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=4, do_sample=False)
    expected = model.generate(ids, **options)
    model.set_experts_implementation("grouped_mm")  # some versions swap this one out while decoding
    assert torch.equal(moelab.accelerate(model).generate(ids, **options), expected)
    assert len(calls) == 2 * 4


def test_gradients(ids):
    model = tiny("gpt_oss").to(ids.device)
    twin = moelab.accelerate(copy.deepcopy(model))
    for each in (model, twin):
        each(ids, labels=ids).loss.backward()
    for ours, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, tolerance=1e-3)


@torch.no_grad()
def test_copy_cast_save_and_undo(calls, ids, tmp_path):
    model = moelab.accelerate(tiny("gpt_oss"), batch_invariant=True).to(ids.device)
    expected = model(ids).logits

    twin = copy.deepcopy(model).half()
    twin(ids)
    ran, weights = calls[-1]
    assert ran.batch_invariant and weights.down.data_ptr() == experts_of(twin)[-1].down_proj.data_ptr()

    model.save_pretrained(tmp_path)
    assert "moelab" not in (tmp_path / "config.json").read_text()
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="eager").to(ids.device)
    model.set_experts_implementation("eager")
    calls.clear()
    assert_near(loaded(ids).logits, expected)
    assert_near(model(ids).logits, expected)
    assert not calls


@torch.no_grad()
def test_autocast_keeps_the_models_dtypes(calls, ids):
    experts = experts_of(moelab.accelerate(tiny("mixtral")).to(ids.device))[0]
    arguments = (torch.randn(2, 32, device=ids.device), ids[:, :2] % 4, torch.rand(2, 2, device=ids.device))
    expected = experts(*arguments)
    with torch.autocast(ids.device.type, torch.bfloat16):
        assert_near(experts(*arguments), expected, tolerance=0.03)
    assert calls[-1][1].down.dtype == torch.bfloat16


@torch.no_grad()
def test_a_second_model_on_the_same_config(calls, ids):
    model = moelab.accelerate(tiny("mixtral")).to(ids.device)
    second = type(model)(model.config).eval().to(ids.device)
    second.load_state_dict(model.state_dict())
    assert_near(second(ids).logits, model(ids).logits)
    assert len(calls) == 4


@torch.no_grad()
def test_a_class_that_transformers_will_not_switch(calls, ids, monkeypatch):
    model = tiny("mixtral").to(ids.device)
    monkeypatch.setattr(type(model), "_can_set_experts_implementation", classmethod(lambda cls: False))
    moelab.accelerate(model)(ids)
    assert len(calls) == 2


@torch.no_grad()
def test_compile(ids):
    model = tiny("mixtral", num_hidden_layers=1).to(ids.device)
    expected, targets = model(ids).logits, []

    def compiler(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(moelab.accelerate(model), fullgraph=True, backend=compiler)
    assert_near(compiled(ids, use_cache=False).logits, expected)
    assert any(target.startswith("moelab.") for target in targets)


class Sharded(torch.Tensor):
    """Stands for a DTensor or a quantiser's tensor subclass."""


def frozen(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


@pytest.mark.parametrize(
    ("family", "name", "value", "message"),
    [
        ("gpt_oss", "limit", 10.0, r"activation \(limit=10.0"),
        ("gpt_oss", "alpha", 1.7, "alpha=1.7.* is none of"),
        ("mixtral", "act_fn", torch.nn.ReLU(), r"act_fn=ReLU\(\)"),
        ("mixtral", "act_fn", torch.nn.PReLU(16), "act_fn=PReLU"),
        ("mixtral", "act_fn", torch.nn.Sequential(torch.nn.SiLU(), torch.nn.Hardtanh(-1, 6e4)), "Sequential"),
        ("nemotron_h", "act_fn", torch.nn.SiLU(), "none of"),
        ("mixtral", "has_post_expert_norm", True, "has_post_expert_norm"),
        ("mixtral", "down_proj", frozen(torch.zeros(4, 32, 16).to(torch.float8_e4m3fn)), "quantised.*float8"),
        ("mixtral", "down_proj", frozen(torch.zeros(4, 32, 16).as_subclass(Sharded)), "sharded, got Sharded"),
        ("mixtral", "down_proj_scale", frozen(torch.ones(4)), "would ignore.*down_proj_scale"),
    ],
)
def test_one_unservable_layer_leaves_the_model_unchanged(family, name, value, message):
    model = tiny(family)
    first, last = experts_of(model)
    setattr(last, name, value)
    before = dict(vars(first))
    with pytest.raises(ValueError, match=f"layers.1.*{message}"):
        moelab.accelerate(model)
    assert model.config._experts_implementation == "eager"
    assert vars(first).keys() == before.keys()


def test_other_refusals(monkeypatch):
    with pytest.raises(ValueError, match="dense model"):
        moelab.accelerate(tiny("llama"))
    with pytest.raises(ValueError, match=r"Llama4TextExperts.*do not use"):
        moelab.accelerate(tiny("llama4_text", intermediate_size_mlp=16, num_local_experts=4))
    with pytest.raises(TypeError, match=r"must be a transformers\.PreTrainedModel, got Linear"):
        moelab.accelerate(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="backend must be one of"):
        moelab.accelerate(tiny("mixtral"), backend="fast")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="'transformers' extra"):
        moelab.accelerate(torch.nn.Linear(2, 2))


@pytest.mark.download
def test_real_granite_writes_the_same_text(calls):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = tokenizer("A mixture-of-experts model is", return_tensors="pt")
    options = dict(max_new_tokens=24, min_new_tokens=24, do_sample=False)
    expected = tokenizer.decode(model.generate(**prompt, **options)[0])
    assert not calls
    assert tokenizer.decode(moelab.accelerate(model).generate(**prompt, **options)[0]) == expected
    assert len(calls) == 24 * model.config.num_hidden_layers
