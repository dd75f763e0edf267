import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch

import moelab
from tests.notebooks.running import run


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("start")):
        yield


def test_the_default_run():
    pytest.importorskip("transformers")
    done = run(1)
    assert "experts [0, 2], weights [0.73, 0.27]" in done.text
    torch.testing.assert_close(done["y"][0], done["by_hand"])
    counts = done["counts"]
    assert (counts == 672).sum() == 5 and counts.min() < counts.float().mean() / 50
    assert len(done["trace"].labels) == 4

    saved = moelab.load_trace("my_trace.safetensors")
    assert saved.labels == ("prose", "prose", "code")
    assert len(saved.ids) == sum(len(text) + 1 for texts in done["TEXTS"].values() for text in texts)
    assert done.answer == f"Saved my_trace.safetensors: {saved}\n"
    done.assert_cells_can_be_run_again()

    model, ids = done["model"], torch.tensor([[11, 12, 13]])
    before = model(ids).logits
    moelab.accelerate(model)
    torch.testing.assert_close(model(ids).logits, before)


@pytest.mark.filterwarnings("ignore")
def test_with_a_model_in_a_folder_and_a_dump_of_ids(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=384, hidden_size=64, intermediate_size=8, num_hidden_layers=2)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=5, **sizes))
    model.save_pretrained(tmp_path)
    tokenizer = transformers.ByT5Tokenizer()
    np.save(dump := tmp_path / "ids.npy", np.array([[[0, 1]], [[0, 2]]]))
    settings = dict(PATH=dump, HINTS=dict(num_experts=4), TEXTS=["abc"], SAVE_AS=tmp_path / "abc")
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer):
        done = run(1, MODEL=tmp_path, LOGITS=[[0, math.log(3), -9]], **settings)
    assert "experts [1, 0], weights [0.75, 0.25]" in done.text and "fewest 0, mean 1, most 2" in done.text
    logits = model(**tokenizer("abc", return_tensors="pt"), output_router_logits=True).router_logits
    assert moelab.load_trace(tmp_path / "abc").ids.tolist() == torch.stack(logits, 1).topk(2).indices.tolist()


def test_on_counts_and_without_transformers(tmp_path):
    moelab.RoutingTrace.from_counts([[[1, 5]]]).save(tmp_path / "counts")
    done = run(
        1,
        "from unittest.mock import Mock\nimportlib = Mock(**{'util.find_spec.return_value': None})",
        PATH=tmp_path / "counts",
        TOP_K=3,
    )
    torch.testing.assert_close(done["y"][0], done["by_hand"])
    assert "fewest 1, mean 3, most 5" in done.text and "'transformers' extra" in done.answer
