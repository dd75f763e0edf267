import dataclasses

import pytest
import torch
from safetensors import safe_open

import moelab
from moelab.numerics import example_quantized_runs, example_weights, remake_quantized
from moelab.numerics.example import FOLDER
from moelab.numerics.quantized_examples import STRETCH, WEIGHTS_FILE


def test_the_weights_come_with_their_source_and_licence():
    shipped = example_weights()
    assert shipped.tensor.shape == (128, 1024) and shipped.tensor.dtype == torch.bfloat16
    assert (FOLDER / WEIGHTS_FILE).stat().st_size < 300_000
    assert shipped.source["tensor"] == remake_quantized.TENSOR and shipped.source["revision"] in repr(shipped)
    assert shipped.source["revision"] == example_quantized_runs().about["revision"]
    licence = (FOLDER / shipped.source["licence"].split()[-1]).read_text()
    assert shipped.source["model"] in licence and "END OF TERMS AND CONDITIONS" in licence
    shipped.tensor.zero_()
    assert example_weights().tensor.any()


def test_the_stored_runs_rounded_as_the_codecs_do_now():
    runs, weights = example_quantized_runs(), example_weights().tensor.float()
    assert runs.runs == remake_quantized.RUNS and runs.about["command"] == remake_quantized.COMMAND
    assert runs.kl.shape == runs.flips.shape == runs.loss_change.shape == (len(runs.runs), 4096)
    for run, bits, error in zip(runs.runs, runs.bits.tolist(), runs.weight_error.tolist(), strict=True):
        packed = moelab.quantize(weights, run.removesuffix("+fp4"))
        assert 8 * packed.nbytes / weights.numel() == pytest.approx(bits, abs=1e-3)
        assert (packed.dequantize() - weights).norm() / weights.norm() == pytest.approx(error, rel=0.05)
    assert "Blackwell's numerics, emulated" in repr(runs)


def test_a_standard_error_counts_stretches_and_not_tokens():
    kl = torch.tensor([[1.0, 3.0]]).repeat_interleave(STRETCH, 1)
    runs = dataclasses.replace(example_quantized_runs(), kl=kl)
    assert [part.item() for part in runs.mean("kl")] == pytest.approx([2, 1])
    with pytest.raises(ValueError, match="measure must be one of"):
        runs.mean("bits")


def test_the_measurement_agrees_with_transformers_own_loss_and_torch_s_kl():
    from tests.hf.models import tiny_config, transformers

    def build():
        torch.manual_seed(0)
        config = tiny_config("granitemoe", intermediate_size=32, initializer_range=0.3)
        return transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)

    text, calibration = torch.randint(1, 64, (1, 201)), [torch.randint(1, 64, (1, 40))]
    found = remake_quantized.measure(build, [text], calibration)
    model = moelab.quantize_experts(
        moelab.accelerate(build()), "nvfp4", calibration=calibration, fp4_activations=True
    )
    exact, rounded = build()(text, labels=text), model(text, labels=text)
    p, q = (output.logits[0, :-1].log_softmax(1) for output in (exact, rounded))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    run = remake_quantized.RUNS.index("nvfp4+fp4")
    assert found["loss"].mean() == pytest.approx(exact.loss.item(), rel=1e-5)
    assert found["loss_change"][run].mean() == pytest.approx((rounded.loss - exact.loss).item(), abs=1e-4)
    assert found["kl"][run].mean() == pytest.approx(kl.item(), rel=1e-3)
    assert 0 < found["flips"][run].max() <= 0.5  # of two layers, the first sees no expert's output


@pytest.mark.download
def test_the_checkpoint_holds_the_shipped_weights():
    shipped, hub = example_weights(), pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download(shipped.source["model"], "model.safetensors")
    with safe_open(path, framework="pt") as file:
        assert torch.equal(file.get_tensor(shipped.source["tensor"])[0, :128], shipped.tensor)
