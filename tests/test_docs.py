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
    moelab, layer, fresh, x = (scope[name] for name in ("moelab", "layer", "fresh", "typical"))
    assert fresh(x).equal(layer(x))

    state, want = {}, moelab.quantize_experts(moelab.MoE(256, 128, 8, 2), "fp8_block")
    for name, packed, part in (("gate", want.gate_up, 0), ("up", want.gate_up, 1), ("down", want.down, None)):
        for e in range(8):
            for suffix, t in (("", packed.values[e]), ("_scale_inv", packed.scales[e])):
                state[f"mlp.{e}.{name}_proj.weight{suffix}"] = t if part is None else t.chunk(2)[part]
    scope["load_deepseek_experts"](layer, state, "mlp")
    assert layer(x, routing=want.router(x)).equal(want(x))


def test_the_sampling_page_s_examples_run():
    scope = run_examples("sampling.md")
    assert 1 <= len(scope["new_tokens"]) <= 4 and (scope["new_tokens"] >= 0).all()
