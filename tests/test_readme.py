import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_example_runs():
    pytest.importorskip("ipywidgets")
    scope = {}
    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], scope)
    assert scope["recording"].trace.counts().sum() == 100 * 2


def test_it_links_every_notebook_and_page():
    pages = {
        path.relative_to(ROOT).as_posix()
        for path in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md"), *ROOT.glob("docs/images/*")]
    }
    assert set(re.findall(r"\]\(([^)#]+)", README)) == pages | {"CHANGELOG.md"}
