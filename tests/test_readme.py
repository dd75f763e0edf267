import re
from pathlib import Path

import pytest

import moelab
from moelab.hf.example import MODEL
from tests.hf.models import byte_tokenizer, tiny_config, transformers

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["README.md", "docs/traces.md"])
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.download)])
def test_the_first_example_runs(page, real, tmp_path, monkeypatch):
    """On Granite, or on a tiny model of its family that stands in for the download."""
    pytest.importorskip("ipywidgets")
    monkeypatch.chdir(tmp_path)
    if not real:
        config = tiny_config("granitemoe", 8, vocab_size=256, num_hidden_layers=13)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(MODEL)
        byte_tokenizer().save_pretrained(MODEL)
    opening, scope = (ROOT / page).read_text(encoding="utf-8").partition("\n## ")[0], {}
    for code in re.findall(r"```python\n(.*?)```", opening, re.DOTALL):
        exec(code, scope)
    assert scope["trace"].labels == ("prose", "prose", "code", "code", "maths", "maths")
    assert "".join(scope["trace"].text(3).tokens) == scope["texts"]["code"][1]
    assert len(scope["decode"].ids) == 19 and moelab.Placement.load("placement.json", ranks=4).ranks == 4


def test_it_links_every_notebook_and_page():
    pages = {
        path.relative_to(ROOT).as_posix()
        for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/images/*")]
    }
    assert set(re.findall(r"\]\(([^)#]+)", README)) == pages | {"CHANGELOG.md", "benchmarks/README.md"}
