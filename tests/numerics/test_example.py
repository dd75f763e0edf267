import sys

import pytest
import torch

from moelab.hf.example import run_command
from moelab.numerics import example, example_logits, remake_example


def test_the_rows_are_varied_and_belong_to_their_prompts():
    shipped = example_logits()
    assert shipped.logits.shape == (6, len(shipped.tokens)) and shipped.logits.dtype == torch.float32
    assert dict(zip(shipped.labels, shipped.prompts, strict=True)) == remake_example.PROMPTS
    assert [shipped.tokens[i] for i in shipped.logits.argmax(1)[:4]] == [" time", " Paris", " len", " coffee"]
    entropy = torch.special.entr(shipped.logits.softmax(1)).sum(1)
    assert entropy.min() < 0.1 and entropy.max() > 6
    assert (example.FOLDER / example.LOGITS_FILE).stat().st_size < 1.5e6 and len(repr(shipped)) < 200


def test_a_caller_cannot_spoil_the_next_ones_copy():
    example_logits().logits.zero_()
    assert example_logits().logits.std() > 1


def remake(folder, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["remake_example", str(folder)])
    run_command("remake_example", "", example.FOLDER, remake_example.remake)
    monkeypatch.setattr(example, "FOLDER", folder)
    return example_logits()


def test_the_command_writes_what_the_loader_reads(tmp_path, monkeypatch):
    shipped = example_logits()
    monkeypatch.setattr(remake_example, "record_example", lambda: shipped)
    again = remake(tmp_path, monkeypatch)
    assert torch.equal(again.logits, shipped.logits) and again.tokens == shipped.tokens
    with pytest.raises(SystemExit):
        remake(tmp_path / "missing", monkeypatch)


@pytest.mark.download
def test_the_model_gives_the_shipped_logits(tmp_path, monkeypatch):
    shipped, again = example_logits(), remake(tmp_path, monkeypatch)
    torch.testing.assert_close(again.logits, shipped.logits, atol=1e-3, rtol=0)
    assert again.tokens == shipped.tokens
