import pytest
import torch

from tests.test_docs import run_examples

pytest.importorskip("transformers")


def test_the_training_page_s_examples_run():
    page = run_examples("training.md")
    assert page["kept"].ids[~page["mask"].flatten()].eq(-1).all()
    assert page["layer"].router.weight.grad.any() and page["balance"].requires_grad
    for bias in (*(layer.router.selection_bias for layer in page["model"]), *page["block"].gate.buffers()):
        assert bias.abs().max() == torch.tensor(1e-3)  # one step, although the forward ran twice
    assert len(page["losses"]) == 2 and all(loss.requires_grad for loss in page["losses"])
