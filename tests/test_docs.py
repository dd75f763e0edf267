import inspect
import json
import math
import re
import textwrap
import tomllib
import types
from pathlib import Path

import pytest
import torch

import moelab
from moelab.layer import presets
from moelab.traces import files
from moelab.traces.readers import detect

ROOT = Path(__file__).parents[1]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def read(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def sections(name):
    parts = re.split(r"^## (.*)\n", read(name), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def examples(text):
    return [textwrap.dedent(code) for language, code in FENCED.findall(text) if language == "python"]


# Links


def prose(path):
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells)
    return FENCED.sub("", text)


def anchors(path):
    """As Jupyter names a notebook's headings, and GitHub a page's."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    if path.suffix == ".ipynb":
        return [heading.replace("`", "").replace(" ", "-") for heading in headings]
    slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return [f"{slug}-{n}" if (n := slugs[:at].count(slug)) else slug for at, slug in enumerate(slugs)]


def dead_links(path, folders):
    links = re.findall(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)', re.sub(r"`[^`\n]*`", "", prose(path)))
    for link in links:
        if re.match(r"\w+:", link):
            continue
        name, _, anchor = link.partition("#")
        target = (path.parent / name).resolve() if name else path
        found = target.exists() and any(map(target.is_relative_to, folders))
        if not found or (anchor and anchor not in anchors(target)):
            yield link


def test_every_relative_link_resolves():
    """The manual's stay within the two folders that `python -m moelab notebooks` copies."""
    copied = [ROOT.resolve() / "docs", ROOT.resolve() / "notebooks"]
    pages = [*copied[0].rglob("*.md"), *copied[1].glob("*.ipynb")]
    dead = [(path.name, link) for path in pages for link in dead_links(path, copied)]
    assert not dead + list(dead_links(ROOT.resolve() / "README.md", [ROOT.resolve()]))


def test_dead_links_are_found(tmp_path):
    page = tmp_path / "a.md"
    good = "[](#a-b) [](a.md#a-b-1) [](https://example.org/x) `[](code)`\n```sh\n# C\n```\n"
    page.write_text(f'# A `b`\n## A, b\n{good}[](#c) ![](b.png) [](a.md#a-b-2) [](..) <img src="c.png">')
    assert list(dead_links(page, [tmp_path])) == ["#c", "b.png", "a.md#a-b-2", "..", "c.png"]


# api.md

API = {
    module: re.findall(r"^\| \[`(\w+)`\]\(([^)#]*)", text, re.MULTILINE)
    for module, text in sections("api.md").items()
    if module.startswith("moelab")
}


@pytest.mark.parametrize("module", API)
def test_the_api_page_lists_exactly_the_public_names(module):
    """A public name is a promise. Add or drop one here too, and only on purpose."""
    assert sorted(name for name, _ in API[module]) == sorted(pytest.importorskip(module).__all__)
    unexplained = [name for name, page in API[module] if page and not re.search(rf"\b{name}\b", read(page))]
    assert not unexplained


def test_the_api_page_has_every_public_module():
    loaded = [name for name in moelab.__all__ if inspect.ismodule(getattr(moelab, name))]
    assert set(API) == {"moelab", *(f"moelab.{name}" for name in (*loaded, *moelab._LAZY))}


# architecture.md

RECIPES = sections("architecture.md")


def test_the_table_of_layers_is_import_linter_s():
    tool = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]
    layers = [set(re.findall(r"\w+", row)) for row in tool["importlinter"]["contracts"][0]["layers"]]
    rows = re.findall(r"^\| (`.*?) \|", RECIPES["The layers"], re.MULTILINE)
    assert [set(re.findall(r"\w+", row)) for row in rows] == layers[::-1]


def test_the_recipe_for_a_router_works(monkeypatch):
    (row,) = examples(RECIPES["Adding a router"])
    monkeypatch.setitem(presets.PRESETS, *eval(f"{{{row}}}", vars(presets)).popitem())
    routing = moelab.MoE(16, 16, 8, 2, router="my_family").router(torch.randn(5, 16))
    torch.testing.assert_close(routing.weights.sum(1), torch.full((5,), 1.5))


def test_the_recipe_for_a_backend_works():
    scope = {"moelab": moelab, "torch": torch}
    (contract,) = examples(sections("layer.md")["Writing a backend"])
    exec(contract.partition("\n\n\n")[0], scope)
    exec(*examples(RECIPES["Adding a backend"]), scope)
    assert [len(y) for y in scope["outputs"]] == [3, 5]


def test_the_recipe_for_a_reader_works(monkeypatch, tmp_path):
    source, branch = examples(RECIPES["Adding a trace reader"])
    scope = vars(detect) | {"my_engine": types.ModuleType("my_engine")}
    exec(source, vars(scope["my_engine"]))
    megatron = '    if "top_indices" in first:'
    exec(
        inspect.getsource(detect.reader_of).replace(megatron, textwrap.indent(branch, "    ") + megatron),
        scope,
    )
    monkeypatch.setattr(files, "reader_of", scope["reader_of"])

    path, ids = tmp_path / "dump.jsonl", [[[0, 3], [1, 2]], [[2, 1], [3, 0]]]
    path.write_text("\n".join(json.dumps({"request": name, "experts": ids}) for name in "ab"))
    trace = moelab.load_trace(path, num_experts=4)
    assert trace.ids.tolist() == ids + ids and trace.labels == ("a", "b")
    with pytest.raises(ValueError, match=r"dump\.jsonl.*num_experts"):
        moelab.load_trace(path)


# The other pages' examples


def run_examples(name):
    scope = {}
    exec("\n".join(examples(read(name))), scope)
    return scope


def test_the_all_to_all_page_s_examples_run():
    pytest.importorskip("ipywidgets")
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


def test_the_audit_page_s_recipe_does_not_pass_on_too_few_draws():
    def cut_at_15(logits):
        return moelab.sample(logits, min_p=math.exp(-15), check=False)

    with pytest.raises(AssertionError, match="no flaw found, but not enough draws"):
        run_examples("sampling.md")["check_sampler"](cut_at_15, budget=1e7)
