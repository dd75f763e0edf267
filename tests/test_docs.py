import re
from pathlib import Path

import pytest

DOCS = "\n".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("docs/*.md"))


@pytest.mark.parametrize("module", ["plots", "widgets", "numerics", "parallel"])
def test_every_public_name_is_in_some_page(module):
    names = pytest.importorskip(f"moelab.{module}").__all__
    assert names and not [name for name in names if not re.search(rf"`([\w.]+\.)?{name}[`(]", DOCS)]


def run_examples(name):
    page = (Path(__file__).parents[1] / "docs" / name).read_text(encoding="utf-8")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    return scope


def test_the_all_to_all_page_s_examples_run():
    assert run_examples("all_to_all.md")["exchange"].view(0, "epoch") == 2


def test_the_placement_page_s_examples_run():
    scope = run_examples("placement.md")
    assert scope["placement"].score(scope["held_out"]) < 1.2 < 1.5 < scope["before"].score(scope["held_out"])


def test_the_quantisation_page_s_examples_run():
    scope = run_examples("quantization.md")
    assert scope["layer"].gate_up.input_scale == scope["typical"].abs().max() / 448


def test_the_sampling_page_s_examples_run():
    scope = run_examples("sampling.md")
    assert 1 <= len(scope["new_tokens"]) <= 4 and (scope["new_tokens"] >= 0).all()
