"""The layer against transformers' MoE blocks, and under compilation and graph capture."""

import copy
import importlib
import warnings

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import moelab

H, I, E, K = 32, 16, 16, 2
BLOCKS = {
    "mixtral": "MixtralSparseMoeBlock",
    "olmoe": "OlmoeSparseMoeBlock",
    "deepseek_v3": "DeepseekV3MoE",
    "gpt_oss": "GptOssMLP",
    "llama4": "Llama4TextMoe",
    "minimax_m3_vl": "MiniMaxM3VLSparseMoeBlock",
}


def their_block(family):
    """A random transformers block, and its weights as a state dict of ours."""
    config = pytest.importorskip("transformers").AutoConfig.for_model(family).get_text_config()
    config.hidden_size, config.num_local_experts, config.num_experts_per_tok = H, E, K
    config.intermediate_size = config.moe_intermediate_size = config.shared_intermediate_size = I
    config._experts_implementation = "eager"
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    block = getattr(module, BLOCKS[family])(config).eval()
    for name, tensor in block.state_dict().items():
        tensor.normal_(std=0.8 if "gate_up" in name else 0.2)  # wide enough to reach the clamps

    router, experts = block.gate if hasattr(block, "gate") else block.router, block.experts
    state = {
        f"router.{k.replace('e_score_correction', 'selection')}": v for k, v in router.state_dict().items()
    }
    state |= dict(gate_up=experts.gate_up_proj, down=experts.down_proj)
    if family in ("gpt_oss", "llama4"):
        state |= dict(gate_up=experts.gate_up_proj.mT, down=experts.down_proj.mT)
    if family == "gpt_oss":
        rows = [*range(0, 2 * I, 2), *range(1, 2 * I, 2)]
        state |= dict(gate_up=state["gate_up"][:, rows], down_bias=experts.down_proj_bias)
        state["gate_up_bias"] = experts.gate_up_proj_bias[:, rows]
    if shared := getattr(block, "shared_experts", getattr(block, "shared_expert", None)):
        state["shared_gate_up"] = torch.cat([p for n, p in shared.named_parameters() if "down" not in n])
        state["shared_down"] = shared.down_proj.weight
    return block, state


def assert_near(got, expected, tolerance=1e-5):
    assert_close(got.cpu(), expected.cpu(), rtol=0, atol=tolerance * expected.abs().max().item())


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("family", BLOCKS)
def test_matches_transformers(family, backend, device):
    block, state = their_block(family)
    shared_width = I if "shared_down" in state else 0
    layer = moelab.MoE(H, I, E, K, router=family, shared_width=shared_width, backend=backend, device=device)
    layer.load_state_dict(state)
    x = torch.randn(2, 3, H, requires_grad=True)
    expected = block(x)
    expected = (expected[0] if isinstance(expected, tuple) else expected).view(x.shape)
    got = layer(x.to(device))
    assert_near(got, expected)

    their_weight = (block.gate if hasattr(block, "gate") else block.router).weight
    ours = torch.autograd.grad(got.square().sum(), (x, layer.router.weight))
    theirs = torch.autograd.grad(expected.square().sum(), (x, their_weight))
    for pair in zip(ours, theirs, strict=True):
        assert_near(*pair, tolerance=1e-4)


@pytest.mark.parametrize("leading", [(), (5,), (2, 1, 3), (0,), (2, 0)])
@pytest.mark.parametrize("router", ["deepseek_v3", "llama4", "phimoe"])
def test_leading_axes(leading, router, device):
    layer = moelab.MoE(H, I, E, K, router=router, shared_width=8, device=device)
    x = torch.randn(*leading, H, device=device)
    y = layer(x)
    assert y.shape == x.shape
    assert torch.equal(y.reshape(-1, H), layer(x.reshape(-1, H)))


def test_given_routes_and_an_ungated_shared_expert():
    layer, x = moelab.MoE(H, I, E, K, shared_width=8, activation="relu2"), torch.randn(2, 3, H)
    ids, weights = torch.tensor([4, -1]).expand(2, 3, 2), torch.full((2, 3, 2), 0.5)
    expected = 0.5 * (x @ layer.gate_up[4].T).relu().square() @ layer.down[4].T
    expected += (x @ layer.shared_gate_up.T).relu().square() @ layer.shared_down.T
    assert_near(layer(x, routing=moelab.Routing(ids, weights)), expected)
    assert_near(layer(x, moelab.Routing(ids.flatten(0, 1), weights.flatten(0, 1))), expected)


def test_a_router_and_a_backend_of_ones_own():
    class First(torch.nn.Module):
        def forward(self, x):
            return moelab.Routing(torch.zeros(len(x), 1, dtype=torch.int32), torch.full((len(x), 1), 3.0))

    class Scale(moelab.Backend):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            sizes.append(len(x))
            return x * routing.weights

    sizes, x = [], torch.randn(8, H)
    layer = moelab.MoE(H, I, E, 1, router=First(), backend=Scale(), shared_width=4, max_tokens=4)
    assert_close(layer(x), 4 * x)
    assert sizes == [4, 4, 4, 4]


def test_a_router_module_brings_its_presets_defaults():
    router = moelab.Router(H, E, K, preset="gpt_oss", scale=2.0)
    layer = moelab.MoE(H, I, E, K, router=router)
    assert (layer.activation, layer.down_bias.shape) == ("swiglu_clamped", (E, H))
    plain = moelab.MoE(H, I, E, K, router=router, activation="geglu", bias=False)
    assert (plain.activation, plain.down_bias) == ("geglu", None)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("router", ["deepseek_v3", "gpt_oss", "llama4", "phimoe"])
@torch.no_grad()
def test_batch_invariant(router, backend, device):
    layer = moelab.MoE(H, I, 4, K, router=router, shared_width=8, backend=backend, batch_invariant=True)
    layer, x = layer.to(device), torch.randn(256 if device.type == "cuda" else 19, H, device=device)
    together = layer(x)
    for t in (5, len(x) - 1):
        assert torch.equal(layer(x[t]), together[t])


def test_batch_invariant_gradients():
    layer = moelab.MoE(H, I, E, K, router="gpt_oss", shared_width=8, batch_invariant=True)
    plain = moelab.MoE(H, I, E, K, router="gpt_oss", shared_width=8)
    plain.load_state_dict(layer.state_dict())
    x = torch.randn(5, H, requires_grad=True)
    grads = [torch.autograd.grad(m(x).square().sum(), (x, *m.parameters())) for m in (layer, plain)]
    for pair in zip(*grads, strict=True):
        assert_near(*pair)


def test_autocast(device):
    layer = moelab.MoE(H, I, E, K, router="deepseek_v3", shared_width=8, device=device)
    x = torch.randn(6, H, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y.float(), layer(x), tolerance=0.03)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(("router", "batch_invariant"), [("deepseek_v3", False), ("llama4", True)])
@torch.no_grad()
def test_compiles_once_for_any_number_of_tokens(router, batch_invariant, backend, device):
    options = dict(router=router, shared_width=8, backend=backend, batch_invariant=batch_invariant)
    layer = moelab.MoE(H, I, 4, K, device=device, **options)
    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"  # inductor on a CPU needs a C++ compiler
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    compiled(torch.randn(5, H, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(11, H, device=device)
        assert_near(compiled(x), layer(x))


@pytest.mark.parametrize("router", ["deepseek_v4", "phimoe"])
def test_compiled_gradients(router, device):
    layer = moelab.MoE(H, I, 4, K, router=router, device=device)
    twin, x = copy.deepcopy(layer), torch.randn(2, 3, H, device=device)
    torch.compiler.reset()
    torch.compile(layer, fullgraph=True, backend="aot_eager")(x).square().sum().backward()
    twin(x).square().sum().backward()
    for ours, theirs in zip(layer.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize(
    "options",
    [
        dict(router="deepseek_v3"),
        dict(router="gpt_oss", batch_invariant=True),
        dict(router="llama4", max_tokens=128),
        dict(router="phimoe", backend="dense"),
        dict(router="round_robin"),
    ],
)
@torch.no_grad()
def test_cuda_graph(options, tokens):
    """Capture fails on any host sync, and the replay must follow a new routing."""
    layer = moelab.MoE(128, 64, E, K, shared_width=64, device="cuda", dtype=torch.bfloat16, **options)
    x = torch.randn(tokens, 128).to(layer.down)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(router="gpt2"), ValueError, "router must be one of 'mixtral'"),
        (dict(router=len), TypeError, "router must be a preset's name or an nn.Module"),
        (dict(router=moelab.Router(H, 2 * E, K)), ValueError, "router must have the layer's"),
        (dict(router=moelab.Router(H, E, K), batch_invariant=True), ValueError, "router must be built with"),
        (dict(shared_width=-1), ValueError, "shared_width must be at least 0"),
        (dict(activation="relu"), ValueError, "activation must be one of"),
        (dict(backend="cutlass"), ValueError, "backend must be one of"),
        (dict(max_tokens=0), ValueError, "max_tokens must be at least 1"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        moelab.MoE(H, I, E, K, **options)


def test_bad_inputs():
    layer = moelab.MoE(H, I, E, K)
    with pytest.raises(ValueError, match=r"x must have shape \[4, 32\], got \[4, 64\]"):
        layer(torch.zeros(4, 2 * H))
    with pytest.raises(TypeError, match=r"x must be a torch\.Tensor"):
        layer([0.0] * H)
    with pytest.raises(TypeError, match=r"routing must be a moelab\.Routing"):
        layer(torch.zeros(4, H), routing=torch.zeros(4, K))
    with pytest.raises(ValueError, match=r"routing\.ids must have shape \[4, K\]"):
        layer(torch.zeros(4, H), routing=layer.router(torch.zeros(3, H)))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_interleaved_rows_are_taken_as_gpt_oss_stores_them(backend, device):
    block, state = their_block("gpt_oss")
    state |= dict(gate_up=block.experts.gate_up_proj.mT, gate_up_bias=block.experts.gate_up_proj_bias)
    layer = moelab.MoE(H, I, E, K, router="gpt_oss", interleaved=True, backend=backend, device=device)
    layer.load_state_dict(state)
    x = torch.randn(2, 5, H)
    assert_near(layer(x.to(device)), block(x)[0])


def test_an_interleaved_state_loads_only_into_an_interleaved_layer():
    layer, x = moelab.MoE(H, I, E, K, interleaved=True), torch.randn(5, H)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    with pytest.raises(ValueError, match="interleaved=True"):
        moelab.MoE(H, I, E, K).load_state_dict(state, strict=False)
    twin = moelab.MoE(H, I, E, K, interleaved=True)
    twin.load_state_dict(state)
    assert torch.equal(twin(x), layer(x))
    with pytest.warns(UserWarning, match="not interleaved"):
        twin.load_state_dict(moelab.MoE(H, I, E, K).state_dict())


@pytest.mark.parametrize("declared", ["num_experts", "out_features"])
@pytest.mark.parametrize("experts", [E // 2, 2 * E])
def test_a_router_of_another_size_is_refused(declared, experts):
    router, layer = torch.nn.Module(), moelab.MoE(H, I, E, K)
    setattr(router, declared, experts)
    message = f"layer's {E} experts, and its {declared} is {experts}"
    with pytest.raises(ValueError, match=message):
        moelab.MoE(H, I, E, K, router=router)
    with pytest.raises(ValueError, match=message):
        layer.router = router
    setattr(router, declared, E)
    assert moelab.MoE(H, I, E, K, router=router).router is router


@pytest.mark.filterwarnings("ignore:invalid value encountered:RuntimeWarning")
@pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
@pytest.mark.parametrize("preset", ["mixtral", "olmoe", "deepseek_v3", "llama4", "phimoe"])
def test_a_diverged_router_shows_in_the_output(preset, backend, device):
    layer = moelab.MoE(H, I, E, K, router=preset, backend=backend, device=device)
    x = torch.randn(5, H, device=device)
    clean, logits = layer(x), layer.router.logits(x).detach()
    logits[2, logits[2].argmin()] = torch.nan  # an expert that it would not have chosen
    y = layer(x, layer.router.select(logits))
    assert y[2].isnan().all()
    assert_near(y[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
    layer.router.weight.data.fill_(torch.nan)
    assert layer(x).isnan().all()


def test_a_router_that_cannot_train_warns_once_and_names_one_that_can():
    layer, x = moelab.MoE(H, I, E, 1), torch.randn(20, H)
    with warnings.catch_warnings(record=True, action="always") as caught:
        with torch.no_grad():
            layer(x)
        layer.eval()(x)
        named = moelab.MoE(H, I, E, 1, router="olmoe")
        named(x).sum().backward()
        assert not caught and named.router.weight.grad.any()
        for _ in range(2):
            layer.train()(x).sum().backward()
    assert len(caught) == 1 and "router='olmoe'" in str(caught[0].message)
    assert not layer.router.weight.grad.any()


def test_a_compiled_router_that_cannot_train_warns_too():
    torch.compiler.reset()
    layer = torch.compile(moelab.MoE(H, I, E, 1), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="gets no gradient"):
        layer(torch.randn(20, H))
