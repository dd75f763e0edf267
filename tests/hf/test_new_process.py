import subprocess
import sys

import pytest
import torch

import moelab
from tests.hf.models import tiny_config

transformers = pytest.importorskip("transformers")


def test_an_accelerated_model_saved_whole_runs_in_a_new_process(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    model, ids = moelab.accelerate(transformers.MixtralForCausalLM(config).eval()), torch.tensor([[3, 4, 5]])
    torch.save((model, ids, model(ids).logits.detach()), tmp_path / "model.pt")
    script = """
import sys, torch
model, ids, logits = torch.load(sys.argv[1], weights_only=False)  # the file that this test has just written
torch.testing.assert_close(model(ids).logits, logits)
print(model.config._experts_implementation)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "model.pt"], capture_output=True, text=True
    )
    assert done.stdout == "moelab\n", done.stderr


def test_the_names_in_models_saved_by_0_1_0_remain(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("mixtral"))
    torch.save(moelab.quantize_experts(moelab.accelerate(model), "fp8"), tmp_path / "model.pt")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "model.pt")
    assert {name for name in names if name.startswith("moelab")} == {
        "moelab.hf.experts._restore_plan",
        "moelab.hf.quantizing._refuse_other_implementations",
        "moelab.quantized.matrices.Quantized",
    }
    assert model.model.layers[0].mlp.experts._moelab_plan == ("swiglu", False, "auto", False)
    vars(model)["save_pretrained"] = moelab.hf.quantizing._refuse_save_pretrained  # as those models have it
    with pytest.raises(RuntimeError, match=r"del model\.save_pretrained"):
        model.save_pretrained(tmp_path)
    del model.save_pretrained
    model.save_pretrained(tmp_path)
    assert moelab.from_pretrained(tmp_path).model.layers[0].mlp.experts.down_proj.format == "fp8"
