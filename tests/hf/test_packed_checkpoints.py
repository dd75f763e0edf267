"""`from_pretrained` and `save_pretrained`, against the tools that write and read each layout."""

import copy
import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import moelab
from moelab.quantized.formats import FORMATS
from tests.hf.test_experts import assert_near, experts_of, tiny

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM
IDS = torch.tensor([[5, 9, 33, 60, 2], [7, 7, 41, 18, 26]])


def wide(family, width=128, **settings):
    """Wide enough for every format's blocks."""
    inner = "moe_intermediate_size" if family in ("qwen3_moe", "deepseek_v3", "nemotron_h") else None
    model = tiny(
        family, hidden_size=width, use_cache=False, **{inner or "intermediate_size": width}, **settings
    )
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data /= 4
    return model


def pack(model, format, **options):
    return moelab.quantize_experts(moelab.accelerate(copy.deepcopy(model)), format, **options)


def dequantized(model):
    plain = copy.deepcopy(model)
    for experts in experts_of(plain):
        for name, w in list(experts.named_children()):
            if isinstance(w, moelab.Quantized):
                delattr(experts, name)
                matrices = w.dequantize().mT if experts.is_transposed else w.dequantize()
                setattr(experts, name, torch.nn.Parameter(matrices))
    return plain


def assert_same(got, want):
    """The same codes, scales and recipes. Gate and up may each hold a copy of their one global scale."""
    ours, theirs = got.state_dict(), want.state_dict()
    assert ours.keys() == theirs.keys()
    for key, t in ours.items():
        other = theirs[key].to(t.device)
        other = other.expand_as(t) if key.endswith("global_scale") else other
        assert t.dtype == other.dtype and torch.equal(t.float(), other.float()), key
    ids = IDS.to(got.device)
    assert torch.equal(got(ids).logits, want.to(got.device)(ids).logits)


def assert_holds(model, plain, tolerance=1e-5):
    """`model` has `plain`'s numbers. FP8 experts round their inputs too, so their logits are only near."""
    with moelab.record(plain) as recording:
        want = plain(IDS).logits
    assert_near(dequantized(model)(IDS).logits, want, tolerance)
    with moelab.replay(model, recording.trace):
        got = model(IDS).logits
    assert_near(got, want, 0.15 if experts_of(model)[0].down_proj.input_format else tolerance)


def rewrite(folder, state=None, **settings):
    if state is not None:
        save_file(
            {key: t.clone() for key, t in state.items()}, folder / "model.safetensors", {"format": "pt"}
        )
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("family", "format", "dtype"),
    [
        ("mixtral", "fp8_block", torch.float32),
        ("granitemoe", "nvfp4", torch.bfloat16),
        ("gpt_oss", "mxfp4", torch.float32),
        ("deepseek_v3", "fp8", torch.bfloat16),
        ("nemotron_h", "mxfp8", torch.float32),
    ],
)
def test_packing_as_it_loads_equals_packing_afterwards(tmp_path, family, format, dtype):
    wide(family).save_pretrained(tmp_path, max_shard_size="200KB")
    model = moelab.from_pretrained(tmp_path, format=format, dtype=dtype)
    assert_same(model, pack(Auto.from_pretrained(tmp_path, dtype=dtype), format))
    assert model.generate(IDS, max_new_tokens=2).shape == (2, 7)


def test_only_one_projection_is_unpacked_at_a_time(tmp_path, monkeypatch):
    from moelab.hf import quantizer

    wide("mixtral", 32, num_hidden_layers=3).save_pretrained(tmp_path)
    seen, alive = [], []

    def spy(matrices, format):
        if not matrices.is_meta:
            seen.append(weakref.ref(matrices.untyped_storage()))
            alive.append(len({id(ref()) for ref in seen if ref() is not None}))
        return moelab.quantize(matrices, format)

    monkeypatch.setattr(quantizer, "quantize", spy)
    gc.disable()
    try:
        packed = weakref.ref(experts_of(moelab.from_pretrained(tmp_path, format="nvfp4"))[0].down_proj)
        assert alive == [1] * 24 and packed() is None
    finally:
        gc.enable()


def test_an_unpacked_checkpoint_is_only_accelerated(tmp_path):
    (plain := tiny("mixtral")).save_pretrained(tmp_path / "inner")
    model, info = moelab.from_pretrained(
        tmp_path, subfolder="inner", output_loading_info=True, attn_implementation="eager", use_cache=False
    )
    assert model.config._experts_implementation == "moelab" and not info["missing_keys"]
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert_near(model(IDS).logits, plain(IDS).logits)


def test_gpt_oss_equals_transformers_unpacking(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    (plain := wide("gpt_oss", 64)).save_pretrained(tmp_path)
    state = plain.state_dict()
    for key in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
        weights = state.pop(key)
        E, width, rows = weights.shape
        blocks = torch.randint(256, (E, rows, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        weights.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        state |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    rewrite(tmp_path, state, quantization_config={"quant_method": "mxfp4"})
    model = moelab.from_pretrained(tmp_path)
    assert_holds(model, plain)
    assert torch.equal(experts_of(model)[-1].down_proj.values, blocks.flatten(2))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])  # stored apart, and stacked
def test_block_fp8_from_transformers_quantiser(tmp_path, family):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    wide(family, 256).save_pretrained(tmp_path, save_original_format=family == "qwen3_moe")
    state, numbers = (load_file(tmp_path / "model.safetensors") for _ in range(2))
    scheme = transformers.FineGrainedFP8Config()
    tool = transformers.quantizers.AutoHfQuantizer.from_config(scheme)
    for key in [key for key in state if "_proj" in key]:
        values, scales = Fp8Quantize(tool).convert({"w.weight": [state[key]]}).values()
        state |= {key: values, f"{key}_scale_inv": scales}
        numbers[key] = Fp8Dequantize(tool)._dequantize_one(values, scales, torch.float32)
    plain = type(tiny(family)).from_pretrained(None, config=wide(family, 256).config, state_dict=numbers)
    rewrite(tmp_path, state, quantization_config=scheme.to_dict())
    assert_holds(moelab.from_pretrained(tmp_path), plain)
    halved = moelab.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert {p.dtype for p in halved.parameters()} == {torch.bfloat16}
    assert torch.equal(experts_of(halved)[0].down_proj.dequantize(), experts_of(plain)[0].down_proj)


def compress(plain, folder, preset):
    """Quantise `plain`'s experts and attention with compressed-tensors, and return its dequantised model."""
    ct = pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import utils

    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    format, args = infer_module_format(torch.nn.Linear, scheme).value, scheme.weights
    tool = ct.BaseCompressor.get_value_from_registry(format)
    plain.save_pretrained(folder)
    state, numbers = (load_file(folder / "model.safetensors") for _ in range(2))
    for key in [key for key in state if ".experts." in key or "_proj" in key]:
        w, own = state.pop(key), {}
        height, width = args.block_structure or (1, args.group_size or w.shape[1])
        amax = w.abs().unflatten(0, (-1, height)).unflatten(2, (-1, width)).amax((1, 3))
        amax = amax.amax()[None] if args.strategy == "tensor" else amax
        if preset == "NVFP4":
            own["weight_global_scale"] = utils.generate_gparam(w.min(), w.max())
            state[key.replace("weight", "input_global_scale")] = torch.tensor([4.0 if ".3." in key else 8.0])
        own["weight_scale"] = utils.calculate_qparams(-amax, amax, args, own.get("weight_global_scale"))[0]
        own = tool.compress(own | {"weight": w}, scheme)
        state |= {key.replace("weight", name): t for name, t in own.items()}
        numbers[key] = tool.decompress(own, scheme)["weight"].float()
    config = ct.QuantizationConfig(
        config_groups={"0": scheme}, format=format, quantization_status="compressed"
    )
    rewrite(folder, state, quantization_config=config.model_dump(mode="json"))
    return type(plain).from_pretrained(None, config=plain.config, state_dict=numbers)


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4A16", "MXFP8", "FP8_BLOCK", "FP8_DYNAMIC"])
def test_compressed_tensors(tmp_path, preset):
    plain = compress(wide("mixtral", 256 if preset == "FP8_BLOCK" else 64), tmp_path, preset)
    model = moelab.from_pretrained(tmp_path)
    assert_holds(model, plain, 0.02 if preset == "NVFP4" else 1e-5)  # which it dequantises in bf16
    assert preset != "NVFP4" or experts_of(model)[0].down_proj.input_scale == 1 / 4
    model.save_pretrained(tmp_path / "again")
    assert_same(moelab.from_pretrained(tmp_path / "again"), model)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe"])
def test_model_optimizer(tmp_path, family):
    """Skipped unless nvidia-modelopt is installed, which the Makefile leaves out for its size."""
    tool = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    plain = tiny(family, architectures=[type(tiny(family)).__name__])
    theirs = tool.quantize(copy.deepcopy(plain), tool.NVFP4_DEFAULT_CFG, lambda model: model(IDS))
    export_hf_checkpoint(theirs, export_dir=tmp_path)
    state = load_file(tmp_path / "model.safetensors")

    def numbers(key):
        w = state[f"{key}.weight"]
        scales = {"scale": state[f"{key}.weight_scale"], "double_scale": state[f"{key}.weight_scale_2"]}
        stored = tool.qtensor.NVFP4QTensor(torch.Size([len(w), 2 * w.shape[1]]), torch.float32, w)
        return stored.dequantize(block_sizes={-1: 16}, **scales)

    names = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for key, p in plain.named_parameters():
        path = key.replace("mlp", "block_sparse_moe").rpartition(".")[0]
        if ".experts." in key:
            parts = names[2:] if "down" in key else names[:2]
            p.copy_(torch.stack([torch.cat([numbers(f"{path}.{e}.{n}") for n in parts]) for e in range(4)]))
        elif "_proj" in key:
            p.copy_(numbers(path))
    model = moelab.from_pretrained(tmp_path)
    assert_holds(model, plain)
    model.save_pretrained(tmp_path / "ours")
    for key, t in load_file(tmp_path / "ours" / "model.safetensors").items():
        if ".experts." in key and not key.endswith("input_scale"):
            assert t.dtype == state[key].dtype and torch.equal(t.float(), state[key].float()), key


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        *(("mixtral", format, {}) for format in FORMATS),
        ("qwen3_moe", "fp8", {"calibration": IDS}),
        ("deepseek_v3", "fp8_block", {}),
        ("nemotron_h", "nvfp4", {"calibration": IDS}),
        ("granitemoe", "nvfp4", {"calibration": IDS, "fp4_activations": True}),
        ("gpt_oss", "mxfp4", {}),
    ],
)
def test_a_saved_model_reopens_and_plain_transformers_is_right_or_refuses(tmp_path, family, format, options):
    model = pack(wide(family, tie_word_embeddings=family == "granitemoe"), format, **options)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert not hasattr(model.config, "quantization_config")
    reopened, info = moelab.from_pretrained(tmp_path, output_loading_info=True)
    assert_same(reopened, model)
    assert not any(info.values())
    if format in ("nvfp4", "mxfp8"):
        with pytest.raises((RuntimeError, ImportError)):
            Auto.from_pretrained(tmp_path)
    elif not torch.cuda.is_available():  # where transformers would fetch kernels
        if format != "fp8_block" and family != "gpt_oss":
            pytest.importorskip("compressed_tensors")
        asked = (
            {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if family == "gpt_oss" else {}
        )
        theirs = Auto.from_pretrained(tmp_path, **asked)
        assert_near(theirs(IDS).logits, dequantized(model)(IDS).logits, 0.02)  # it may round to bf16


def test_compressed_tensors_reads_our_mxfp8(tmp_path):
    ct = pytest.importorskip("compressed_tensors")
    (model := pack(wide("mixtral", 64), "mxfp8")).save_pretrained(tmp_path)
    config = ct.QuantizationConfig(
        **json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    )
    state, key = load_file(tmp_path / "model.safetensors"), "model.layers.0.block_sparse_moe.experts.1.w2."
    own = {name: state[key + name] for name in ("weight", "weight_scale")}
    tool = ct.BaseCompressor.get_value_from_registry(config.format)
    got = tool.decompress(own, config.config_groups["group_0"])["weight"]
    assert torch.equal(got.float(), experts_of(model)[0].down_proj[1].dequantize())


def test_a_save_replaces_the_one_before(tmp_path):
    (plain := wide("mixtral", 32)).save_pretrained(tmp_path)
    for format, size in [("nvfp4", "20KB"), ("fp8", "1GB"), ("mxfp8", "20KB")]:
        (model := pack(plain, format)).save_pretrained(tmp_path, max_shard_size=size)
        assert_same(moelab.from_pretrained(tmp_path), model)
        assert (tmp_path / "hf_quant_config.json").exists() == (format == "nvfp4")
        assert (tmp_path / "model.safetensors.index.json").exists() == (size == "20KB")


@pytest.mark.parametrize(
    ("family", "format"), [("mixtral", "fp8"), ("qwen3_moe", "fp8_block"), ("gpt_oss", "mxfp4")]
)
def test_packed_weights_are_not_read_as_plain_ones(tmp_path, family, format):
    (model := pack(wide(family), format)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the config has no quantization_config"):
        moelab.from_pretrained(tmp_path, config=model.config)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"the config has no quantization_config|not in the checkpoint"):
        moelab.from_pretrained(tmp_path, format="nvfp4")


def test_calibration_is_sent_to_quantize_experts(tmp_path):
    with pytest.raises(TypeError, match=r"no calibration: .*quantize_experts"):
        moelab.from_pretrained(tmp_path, format="fp8", calibration=IDS)


def test_a_checkpoints_own_code_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    tiny("mixtral").save_pretrained(tmp_path)
    assert moelab.from_pretrained(tmp_path, trust_remote_code=True).config.model_type == "mixtral"
    rewrite(tmp_path, auto_map={"AutoConfig": "own.Own"})
    (tmp_path / "own.py").write_text("import transformers\nclass Own(transformers.PreTrainedConfig): ...")
    with pytest.raises(ValueError, match="leave trust_remote_code out"):
        moelab.from_pretrained(tmp_path, trust_remote_code=True)


def test_a_scheme_only_in_hf_quant_config(tmp_path):
    (model := pack(tiny("mixtral"), "nvfp4")).save_pretrained(tmp_path)
    rewrite(tmp_path, quantization_config=None)
    assert_same(moelab.from_pretrained(tmp_path), model)


@pytest.mark.parametrize(
    ("family", "format"), [("gpt_oss", "nvfp4"), ("granitemoe", "fp8_block"), ("mixtral", "fp8_block")]
)
def test_without_a_layout_the_state_dict_serves(tmp_path, family, format):
    model = pack(plain := tiny(family), format, calibration=IDS)
    with pytest.raises(ValueError, match=r"no published layout .*model\.state_dict"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    plain.save_pretrained(tmp_path)
    fresh = moelab.from_pretrained(tmp_path, format=format)
    fresh.load_state_dict(model.state_dict())
    assert_same(fresh, model)


def test_a_model_packed_part_by_part(tmp_path):
    model = moelab.accelerate(tiny("mixtral"))
    moelab.quantize_experts(model.model.layers[1], "nvfp4")
    with pytest.raises(ValueError, match="packed alike in all its layers"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    moelab.quantize_experts(model.model.layers[0], "nvfp4")
    model.save_pretrained(tmp_path, state_dict=model.state_dict())  # as Trainer calls it
    assert_same(moelab.from_pretrained(tmp_path), model)


INT4 = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}}
COMPRESSED = {"quant_method": "compressed-tensors", "quantization_status": "compressed"}


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ({"quant_method": "awq"}, {}, "quant_method 'awq'"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, {}, r"weight_block_size=\[64, 64\]"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, {}, "NVFP4_AWQ"),
        (COMPRESSED | {"config_groups": {"0": INT4}}, {}, "int weights"),
        (COMPRESSED | {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ({"quant_method": "mxfp4"}, {"format": "nvfp4"}, "packed already"),
        (None, {"format": "int4"}, "format must be"),
        (None, {"format": "fp8", "tp_plan": "auto"}, "tp_plan"),
        (None, {"format": "fp8", "device_map": {"model": "cpu", "lm_head": "disk"}}, "offloaded"),
        (None, {"quantization_config": {}}, "pass format"),
    ],
)
def test_refusals_need_no_weights(tmp_path, scheme, options, message):
    tiny("mixtral").config.save_pretrained(tmp_path)
    rewrite(tmp_path, quantization_config=scheme)
    with pytest.raises(ValueError, match=message):
        moelab.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    "lost", ["experts.3.", "experts.1.w3.weight_scale_2", "weight_scale", "layers.1.block_sparse_moe.experts"]
)
def test_missing_tensors_are_refused(tmp_path, lost):
    pack(tiny("mixtral"), "nvfp4").save_pretrained(tmp_path)
    rewrite(tmp_path, {k: t for k, t in load_file(tmp_path / "model.safetensors").items() if lost not in k})
    with pytest.raises(ValueError, match=r"cannot load model\.layers\.\d\.mlp\.experts"):
        moelab.from_pretrained(tmp_path)


def test_missing_experts_are_not_drawn_at_random(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, {k: t for k, t in load_file(tmp_path / "model.safetensors").items() if "w2" not in k})
    with pytest.raises(ValueError, match="down_proj: it is not in the checkpoint"):
        moelab.from_pretrained(tmp_path, format="fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("device_map", ["cuda", "auto", {"": 0}])
@pytest.mark.parametrize(
    ("family", "format"), [("mixtral", "fp8_block"), ("granitemoe", "nvfp4"), ("gpt_oss", "mxfp4")]
)
def test_device_map(tmp_path, family, format, device_map):
    wide(family).save_pretrained(tmp_path)
    options = {"device_map": device_map, "dtype": torch.bfloat16}
    model = moelab.from_pretrained(tmp_path, format=format, **options)
    assert all(t.is_cuda for t in (*model.parameters(), *model.buffers()))
    assert_same(model, pack(Auto.from_pretrained(tmp_path, **options), format))
    model.save_pretrained(tmp_path / "packed")
    assert_same(moelab.from_pretrained(tmp_path / "packed", **options), model)


def test_an_automatic_device_map_counts_packed_bytes(tmp_path):
    pytest.importorskip("accelerate")
    (plain := wide("mixtral")).save_pretrained(tmp_path)
    options = {"device_map": "sequential", "max_memory": {"cpu": plain.get_memory_footprint() * 3 // 4}}
    model = moelab.from_pretrained(tmp_path, format="nvfp4", **options)
    model.save_pretrained(tmp_path / "packed")
    assert_same(moelab.from_pretrained(tmp_path / "packed", **options), model)
    with pytest.raises(ValueError, match="offloaded"):
        moelab.from_pretrained(tmp_path / "packed", device_map="sequential", max_memory={"cpu": 10_000})
