import re
from pathlib import Path

import pytest

DOCS = "\n".join(path.read_text(encoding="utf-8") for path in Path(__file__).parents[1].glob("docs/*.md"))


@pytest.mark.parametrize("module", ["plots", "widgets", "numerics"])
def test_every_public_name_is_in_some_page(module):
    names = pytest.importorskip(f"moelab.{module}").__all__
    assert names and not [name for name in names if not re.search(rf"`([\w.]+\.)?{name}[`(]", DOCS)]


def test_the_sampling_page_s_examples_run():
    page = (Path(__file__).parents[1] / "docs/sampling.md").read_text(encoding="utf-8")
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    assert 1 <= len(scope["new_tokens"]) <= 4 and (scope["new_tokens"] >= 0).all()
