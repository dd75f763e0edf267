"""`quantize_experts`, on layers and on accelerated models."""

import copy

import pytest
import torch

import moelab
from tests.hf.test_experts import assert_near, experts_of, tiny


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_a_model_equals_transformers_on_the_dequantised_weights(device, family):
    plain, ids = tiny(family, use_cache=False).to(device), torch.randint(2, 64, (2, 5), device=device)
    model = moelab.quantize_experts(moelab.accelerate(copy.deepcopy(plain)), "nvfp4")
    before = plain(ids).logits
    for ours, theirs in zip(experts_of(model), experts_of(plain), strict=True):
        for name, packed in ours.named_children():
            if isinstance(packed, moelab.Quantized):
                getattr(theirs, name).data = (
                    packed.dequantize().mT if ours.is_transposed else packed.dequantize()
                )
    with moelab.record(model) as recording:
        assert_near(model(ids).logits, plain(ids).logits)
    assert not torch.allclose(before, plain(ids).logits, atol=1e-5) and recording.trace.counts().sum() == 40
    assert model.generate(ids, max_new_tokens=2).shape == (2, 7) and moelab.accelerate(model) is model


def test_a_calibrated_model_survives_its_state_dict():
    ids = torch.randint(2, 64, (2, 5))
    model, fresh = (moelab.accelerate(tiny("gpt_oss")) for _ in range(2))
    moelab.quantize_experts(model, "nvfp4", calibration=[{"input_ids": ids}, ids[:1]], fp4_activations=True)
    moelab.quantize_experts(fresh, "nvfp4").load_state_dict(model.state_dict())
    assert torch.equal(fresh(ids).logits, model(ids).logits)


def test_other_experts_implementations_are_refused():
    model = moelab.quantize_experts(moelab.accelerate(tiny("gpt_oss")), "nvfp4")
    ids = torch.randint(2, 64, (2, 5))
    want = model(ids).logits
    model.set_experts_implementation("eager")
    with pytest.raises(RuntimeError, match="cannot run on 'eager'"):
        model(ids)
    assert torch.equal(moelab.accelerate(model)(ids).logits, want)


@pytest.mark.parametrize(
    ("router", "E", "shared"), [("mixtral", 4, 48), ("llama4", 4, 48), ("mixtral", 1, 16)]
)
def test_calibration_finds_the_largest_routed_inputs(router, E, shared):
    layer, x = moelab.MoE(32, 16, E, 1, router=router, shared_width=shared, max_tokens=7), torch.randn(20, 32)
    layer.shared_gate_up.data *= 100  # which must not count
    ids, shares = layer.router(x)
    rows = x * shares if layer.weight_input else x
    h = moelab.reference.activate(torch.einsum("th,tih->ti", rows, layer.gate_up[ids[:, 0]]), "swiglu")
    moelab.quantize_experts(layer, "fp8", calibration=iter(x.split(8)))
    for matrices, inputs in ((layer.gate_up, rows), (layer.down, h)):
        assert matrices.input_scale.item() == pytest.approx(inputs.abs().max().item() / 448, rel=1e-5)
    assert layer.training and layer.backend == "auto" and isinstance(layer.shared_down, torch.nn.Parameter)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp4", {}, "1.down must have a width that is a multiple of 32"),
        ("fp8_block", {}, "1.gate_up cannot be quantised: .* inf in matrix 1"),
        ("fp8", {"calibration": torch.zeros(3, 32)}, "calibration must bring finite tokens"),
        ("fp8", {"calibration": []}, "calibration must bring finite tokens"),
        ("fp8", {"calibration": "some text"}, "calibration must be the model's input"),
        ("fp8", {"calibration": [[torch.ones(3, 32)]]}, "a batch of type list"),
        ("fp8", {"calibration": torch.ones(3, 7)}, "x must have shape"),
        ("nvfp4", {"fp4_activations": True}, "pass calibration"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(format, options, message):
    model = torch.nn.Sequential(moelab.MoE(32, 32, 2, 1), moelab.MoE(32, 16, 2, 1))
    model[1].gate_up.data[1, 0, 0] = torch.inf
    with pytest.raises((ValueError, TypeError), match=message):
        moelab.quantize_experts(model, format, **options)
    assert all(isinstance(own.gate_up, torch.nn.Parameter) and own.backend == "auto" for own in model)


def test_what_cannot_be_quantised():
    done = moelab.quantize_experts(moelab.MoE(32, 32, 2, 1), "fp8")
    for model, message in [
        (tiny("mixtral"), "accelerate"),
        (done, "already"),
        (torch.ones(2), "moelab.quantize"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            moelab.quantize_experts(model, "fp8")
    for options in ({"fp4_activations": True}, {"calibration": torch.ones(3, 32)}):
        with pytest.raises(ValueError, match="pass the format alone"):
            moelab.quantize_experts(moelab.MoE(32, 32, 2, 1, device="meta"), "nvfp4", **options)


@pytest.mark.parametrize("wrapper", ["disk", "parametrize", "prune", "lora", "checkpoint", "compile"])
@pytest.mark.parametrize("part", [False, True])
@torch.no_grad()
def test_a_wrapped_model_is_left_working_or_untouched(tmp_path, wrapper, part):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.nn.utils import parametrize, prune

    model, ids = moelab.accelerate(tiny("mixtral")), torch.randint(2, 64, (2, 5))
    want = moelab.quantize_experts(copy.deepcopy(model), "nvfp4")(ids).logits
    layers = model.model.layers
    block = layers[1].mlp
    if wrapper == "disk":
        pytest.importorskip("accelerate").disk_offload(layers[1], tmp_path, execution_device="cpu")
    elif wrapper == "parametrize":
        parametrize.register_parametrization(block.experts, "down_proj", torch.nn.Identity())
    elif wrapper == "prune":
        prune.identity(block.experts, "down_proj")
    elif wrapper == "lora":
        peft = pytest.importorskip("peft")
        peft.get_peft_model(
            model, peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
        )
    elif wrapper == "checkpoint":
        block.experts = checkpoint_wrapper(block.experts)
    else:
        block.experts = torch.compile(block.experts, backend="eager")
    if wrapper in ("checkpoint", "compile"):
        for target in layers if part else [model]:
            moelab.quantize_experts(target, "nvfp4")
        with torch.compiler.set_stance("force_eager"):
            assert torch.equal(model(ids).logits, want)
        with pytest.raises(ValueError, match="no published layout"):
            model.save_pretrained(tmp_path)
    else:
        before = model(ids).logits
        with pytest.raises(ValueError, match=r"offloaded|plain parameter|adapter"):
            moelab.quantize_experts(layers[1] if part else model, "nvfp4")
        assert torch.equal(model(ids).logits, before)


def test_fsdp_and_ddp_are_refused():
    from torch import distributed
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        mesh = distributed.init_device_mesh("cpu", (1,))
        for wrap in (lambda layer: fully_shard(layer, mesh=mesh), torch.nn.parallel.DistributedDataParallel):
            layer, x = wrap(moelab.MoE(32, 32, 4, 2)), torch.randn(3, 32)
            before = layer(x)
            with pytest.raises(ValueError, match="before wrapping"):
                moelab.quantize_experts(layer, "fp8")
            assert torch.equal(layer(x), before)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("left", [False, True])
def test_calibration_leaves_padding_out(left):
    plain, ids = moelab.accelerate(tiny("mixtral")), torch.randint(2, 64, (1, 3))
    plain.model.embed_tokens.weight.data[0, 0] = 100  # the padding token is an outlier
    padded = torch.nn.functional.pad(ids, (4, 0) if left else (0, 4))
    want, got, unmasked = (
        experts_of(moelab.quantize_experts(copy.deepcopy(plain), "fp8", calibration=batch))
        for batch in (ids, {"input_ids": padded, "attention_mask": padded != 0}, padded)
    )
    for ours, theirs in zip(got, want, strict=True):
        for name in ("gate_up_proj", "down_proj"):
            torch.testing.assert_close(getattr(ours, name).input_scale, getattr(theirs, name).input_scale)
    assert unmasked[0].gate_up_proj.input_scale > 1.2 * want[0].gate_up_proj.input_scale


def test_a_state_dict_loads_into_a_model_packed_on_the_meta_device():
    model = moelab.quantize_experts(moelab.accelerate(tiny("gpt_oss")), "nvfp4")
    with torch.device("meta"):
        empty = type(model)(model.config)
    empty.model.rotary_emb = model.model.rotary_emb  # its tables are in no state_dict
    moelab.quantize_experts(moelab.accelerate(empty), "nvfp4").eval()
    empty.load_state_dict(model.state_dict(), assign=True)
    ids = torch.tensor([[3, 4, 5]])
    assert torch.equal(empty(ids).logits, model(ids).logits)
