"""The notebook must run on whatever a user points it at, and nbval runs it only on the example."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from moelab import RoutingTrace

NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "08_your_own_trace.ipynb"


def run(path, **hints):
    for name in ("pandas", "moelab.widgets"):
        pytest.importorskip(name)
    pyplot = pytest.importorskip("matplotlib.pyplot")
    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    settings, *rest = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    scope = {}
    exec(settings, scope)
    scope["PATH"], scope["HINTS"] = str(path), scope["HINTS"] | hints
    try:
        exec("\n".join(rest), scope)
    finally:
        pyplot.close("all")
    return scope


@pytest.fixture(autouse=True)
def draw_without_pixels(monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **kwargs: None)


def test_on_an_engine_s_counts(tmp_path, capsys):
    counts = torch.randint(20, (9, 3, 16), dtype=torch.int32)
    counts[:, 0] = counts[6:] = 0  # a dense layer, and the unused rows of SGLang's ring buffer
    torch.save({"rank": 0, "logical_count": counts}, path := tmp_path / "expert_distribution_recorder_1.pt")
    scope = run(path)
    assert len(scope["scores"]) == 3 and scope["balance"].layers == (1, 2)
    assert capsys.readouterr().out.count("holds only counts") == 2


def test_on_bare_ids_of_experts_that_the_ranks_do_not_divide(tmp_path):
    np.save(tmp_path / "ids.npy", torch.rand(100, 2, 12).topk(2).indices.numpy())
    scope = run(tmp_path / "ids.npy", num_experts=12)
    assert scope["ranks"] == 6 and len(scope["scores"]) == 3 and len(scope["by_label"].labels) == 2


@pytest.mark.parametrize("ids", [[[[0]]], torch.zeros(0, 1, 1).long()], ids=["one token", "none"])
def test_on_a_tiny_trace(ids, tmp_path, capsys):
    RoutingTrace.from_ids(ids, 1).save(tmp_path / "tiny")
    assert not run(tmp_path / "tiny")["scores"] and "need two steps" in capsys.readouterr().out
