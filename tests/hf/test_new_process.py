import subprocess
import sys

import pytest
import torch

import moelab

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
