"""`Quantized` from a checkpoint's tensors, and as part of a layer's state."""

import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch

import moelab
from moelab import Quantized, quantize
from tests.quantized.oracles import FORMATS, RECIPES, pack

E4M3 = torch.float8_e4m3fn


def as_loaded(format, w, input_scale=None):
    """One projection of one expert, as a checkpoint has it."""
    q = quantize(w, format)
    scale = None if q.global_scale is None else q.global_scale[0]
    return Quantized(format, q.values, q.scales, global_scale=scale, input_scale=input_scale)


def quantized_layer(recipe):
    layer = moelab.MoE(64, 32, 3, 2, bias=True, shared_width=8)
    layer.gate_up, layer.down = pack(layer.gate_up, recipe, 5.0), pack(layer.down, recipe, 2.0)
    return layer


@pytest.mark.parametrize("format", FORMATS)
def test_gate_and_up_keep_their_own_scales(format):
    pairs = [tuple(as_loaded(format, size * torch.randn(128, 64)) for size in (1, 37)) for _ in range(3)]
    want = torch.stack([torch.cat([part.dequantize() for part in pair]) for pair in pairs])
    whole = Quantized.stack(pairs)
    assert torch.equal(whole.dequantize(), want) and whole.nbytes == sum(
        g.nbytes + u.nbytes for g, u in pairs
    )
    assert torch.equal(Quantized.stack([gate for gate, _ in pairs]).dequantize(), want[:, :128])
    for index in (1, slice(1, 3), [2, 0], torch.tensor([1, 1])):
        assert torch.equal(whole[index].dequantize(), want[index])


def test_other_spellings_of_the_same_bytes():
    q = quantize(torch.randn(2, 4, 64), "mxfp4")
    for dtype in (torch.int8, torch.float4_e2m1fn_x2):
        other = Quantized("mxfp4", q.values.view(dtype), q.scales.view(torch.float8_e8m0fnu))
        assert torch.equal(other.dequantize(), q.dequantize())
    values, powers = torch.randn(2, 4, 64).to(E4M3), torch.tensor([0.5, 4.0]).view(2, 1, 1)
    for scales in (powers.bfloat16(), powers.to(torch.float8_e8m0fnu)):
        assert torch.equal(Quantized("fp8_block", values, scales).dequantize(), values.float() * powers)
    for scale in (powers, powers.flatten(), torch.rand(2, 4, 1), torch.tensor(3.0)):  # the third is by row
        want = values.float() * (scale[:, None, None] if scale.ndim == 1 else scale)
        assert torch.equal(Quantized("fp8", values, global_scale=scale).dequantize(), want)


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_an_expert_without_an_input_scale_is_named(format):
    """vllm #45212"""
    w = torch.randn(4, 16, 32)
    q = quantize(w, format)
    for scales in ([0.5, 0.25, None, 0.125], torch.tensor([[0.5, 1], [1, 1], [0.25, 0], [1, 1]])):
        with pytest.raises(ValueError, match="input_scale of expert 2 is missing"):
            Quantized(format, q.values, q.scales, global_scale=q.global_scale, input_scale=scales)
    experts = [as_loaded(format, w[e], scale) for e, scale in enumerate([0.25, 0.5, None, 0.125])]
    for listed in (experts, [(experts[0], own) for own in experts]):
        with pytest.raises(ValueError, match="input_scale of expert 2 is missing"):
            Quantized.stack(listed)
    assert Quantized.stack(experts[:2]).input_scale == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": torch.ones(2, 4, 16)}, "values of nvfp4 must have dtype"),
        ({"values": torch.ones(2, 4, 12).byte()}, "multiple of 16 for nvfp4, got 24"),
        ({"scales": None}, "scales of nvfp4 must be a torch.Tensor"),
        ({"scales": torch.ones(2, 128, 4).to(E4M3)}, r"shape \[2, 4, 2\], got \[2, 128, 4\]"),
        ({"scales": torch.ones(2, 4, 2)}, "scales of nvfp4 must have dtype"),
        ({"scales": torch.tensor([1, torch.nan]).repeat(2, 4, 1).to(E4M3)}, "expert 0 must be finite"),
        ({"global_scale": None}, "global_scale is missing"),
        ({"global_scale": torch.ones(3)}, r"global_scale must have shape \[2\]"),
        ({"global_scale": torch.ones(2, 3)}, "equal runs of the 4 rows"),
        ({"global_scale": torch.tensor([1.0, -1])}, "expert 1 must be finite and not negative"),
        ({"global_scale": "1"}, "must be a number or a tensor"),
        ({"input_scale": torch.ones(3)}, "each of the 2 experts"),
        ({"fp4_activations": True}, "pass input_scale"),
        ({"format": "fp8"}, "fp8 has no block scales"),
        (
            {"format": "fp8", "values": torch.full((2, 4, 16), 255).byte()},
            "expert 0 must be finite, got a NaN",
        ),
        ({"format": "mxfp4", "scales": torch.ones(2, 4, 1).byte()}, "global_scale must be None"),
    ],
)
def test_bad_tensors(change, message):
    q = quantize(torch.randn(2, 4, 32), "nvfp4")
    with pytest.raises((ValueError, TypeError), match=message):
        Quantized(**{"format": "nvfp4", "values": q.values, "scales": q.scales, "global_scale": 1.0} | change)


def test_bad_stacks():
    one, other = (as_loaded(format, torch.randn(64, 32)) for format in ("fp8_block", "mxfp8"))
    for experts, message in [
        ([], "not empty"),
        ([one, torch.ones(2)], "expert 1 must be one Quantized"),
        ([one, other], "expert 1 must be made as"),
        ([(one, one)], "multiple of 128 rows"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            Quantized.stack(experts)


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_survives_files_copies_and_casts(recipe):
    layer, x, file = quantized_layer(recipe), torch.randn(5, 64), io.BytesIO()
    torch.save(layer.state_dict(), file)
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for state in (pickled, safetensors.torch.load(safetensors.torch.save(layer.state_dict()))):
        for device in ("cpu", "meta"):  # neither is calibrated
            fresh = moelab.MoE(64, 32, 3, 2, bias=True, shared_width=8, device=device)
            moelab.quantize_experts(fresh, recipe.partition("+")[0]).load_state_dict(
                state, assign=device != "cpu"
            )
            assert torch.equal(fresh(x), layer(x))
    cast = copy.deepcopy(layer).bfloat16().to(torch.float16).type(torch.float32).double()
    assert (
        torch.equal(cast.down.dequantize(), layer.down.dequantize())
        and cast(x.double()).dtype == torch.float64
    )
    assert [t.dtype for t in cast.gate_up.buffers()] == [t.dtype for t in layer.gate_up.buffers()]
    assert cast.to("meta").to_empty(device="cpu").down.nbytes == layer.down.nbytes


def test_a_state_of_format_version_1_opens():
    saved = safetensors.torch.load_file(Path(__file__).with_name("version_1.safetensors"))
    x, want = saved.pop("x"), saved.pop("y")
    layers = torch.nn.Sequential(*(moelab.quantize_experts(moelab.MoE(32, 32, 1, 1), own) for own in FORMATS))
    layers.double().load_state_dict(saved)
    assert [layer.down.input_format for layer in layers] == ["nvfp4", None, "mxfp8", "fp8", "fp8_block"]
    torch.testing.assert_close(torch.stack([layer(x) for layer in layers]), want)


@pytest.mark.parametrize("recipe", [[2, 0, 0], [1, len(FORMATS), 0]], ids=["version", "format"])
def test_a_state_from_a_later_release_is_refused(recipe):
    state = quantized_layer("nvfp4").state_dict() | {"down._extra_state": torch.tensor(recipe)}
    with pytest.raises(ValueError, match="upgrade moelab"):
        quantized_layer("nvfp4").load_state_dict(state)


def test_a_state_of_another_kind_is_refused():
    state = quantized_layer("mxfp8").state_dict()
    with pytest.raises(ValueError, match="is mxfp8, and cannot be loaded into fp8"):
        quantized_layer("fp8").load_state_dict(state)
    with pytest.raises(ValueError, match="quantize_experts"):
        quantized_layer("").load_state_dict(state)
    state = quantized_layer("nvfp4+activations").state_dict()
    del state["down.input_scale"]
    with pytest.raises(ValueError, match="input_scale"):
        quantized_layer("nvfp4").load_state_dict(state)


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, lambda w: quantize(w, "nvfp4")])
def test_a_layer_refuses_matrices_of_other_sizes(wrap):
    layer = moelab.MoE(64, 32, 8, 2)
    for name, shape in (("gate_up", (4, 64, 64)), ("gate_up", (8, 32, 64)), ("down", (8, 64, 16))):
        before = getattr(layer, name)
        with pytest.raises(ValueError, match=rf"layer's {name} must have shape \[8, 64, "):
            setattr(layer, name, wrap(torch.randn(shape)))
        assert getattr(layer, name) is before


def test_fp4_activations_cannot_be_switched_on_without_their_scale():
    with pytest.raises(ValueError, match="input_scale"):
        quantize(torch.ones(2, 32), "nvfp4").fp4_activations = True
    packed = quantize(torch.ones(2, 32), "nvfp4", input_amax=1)
    packed.fp4_activations = True
    assert packed.input_format == "nvfp4"


def test_asking_for_gradients_raises():
    layer = quantized_layer("nvfp4")
    assert {name for name, _ in layer.named_parameters()} >= {"router.weight", "down_bias"}
    for ask in (layer.down.requires_grad_, lambda: setattr(layer.down, "requires_grad", True)):
        with pytest.raises(RuntimeError, match="quantised matrices are frozen"):
            ask()


@pytest.mark.parametrize("format", FORMATS)
def test_autocast_changes_no_bit(format):
    w = torch.randn(2, 128, 64)
    with torch.autocast("cpu"):
        made = quantize(w, format), Quantized.stack([quantize(one, format) for one in w])
    for q in made:
        assert torch.equal(q.dequantize(), quantize(w, format).dequantize())
