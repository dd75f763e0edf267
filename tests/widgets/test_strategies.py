import math
import re

import pytest
import torch

widgets = pytest.importorskip("moelab.widgets")

LOGITS = torch.tensor([[8.0, 4, 2, 1, 1], [0, 0, 1, 0, 1]]).log()


def title(explorer):
    return explorer.image.figure.axes[0].get_title()


def test_each_control_changes_what_is_kept():
    explorer = widgets.explore_sampling(LOGITS, list("abcde"), prompts=["<b>one</b>", "two"])
    assert "&lt;b&gt;one" in explorer.text.value and title(explorer).startswith("5 of 5")
    for name, value, kept in [("top_p", 0.8, 3), ("min_p", 0.3, 2), ("top_k", 1, 1), ("prompt", 1, 2)]:
        getattr(explorer, name).value = value
        assert title(explorer).startswith(f"{kept} of 5")
    explorer.temperature.value = 0
    assert title(explorer).startswith("1 of 5") and "two" in explorer.text.value


def test_the_controls_start_at_values_that_they_do_not_list():
    start = {"temperature": 3, "top_k": 4, "top_p": 0.005, "min_p": 0.07}
    explorer = widgets.explore_sampling(LOGITS, **start)
    assert {name: getattr(explorer, name).value for name in start} == start
    assert widgets.explore_speculation(LOGITS, noise=5).noise.value == 5
    with pytest.raises(ValueError, match="top_p"):
        widgets.explore_sampling(LOGITS, top_p=90)


def test_it_opens_on_the_example():
    explorer = widgets.explore_sampling()
    assert "of 49,152" in title(explorer) and "breakfast" in explorer.text.value


def test_the_draft_changes_the_acceptance_but_not_the_result():
    explorer = widgets.explore_speculation(LOGITS[0].half())
    for name, value, wanted in [("noise", 0, 100), ("temperature", 0, 50)]:
        getattr(explorer, name).value = value
        predicted, measured = map(float, re.findall(r"([\d.]+)%", title(explorer)))
        assert predicted == pytest.approx(wanted, abs=0.1) and measured == pytest.approx(wanted, abs=1.5)
        shares = explorer.image.figure.axes[0].lines[0].get_xdata()
        assert shares == pytest.approx(LOGITS[0].softmax(0).numpy(), abs=0.015)


@pytest.mark.parametrize("explore", ["explore_sampling", "explore_speculation"])
def test_awkward_tokens_stay_in_the_figure_and_can_be_told_apart(explore):
    tokens = [None, "$x$", "<b>" + "W" * 40, "東京都の天気", "東京都の人口"]
    explorer = getattr(widgets, explore)(torch.arange(5.0), tokens)
    labels = explorer.image.figure.axes[0].get_yticklabels()
    assert all(label.get_window_extent().x0 >= 0 for label in labels)
    assert [label.get_text()[-5:] for label in labels] == [" id 4", " id 3", " id 2", "'$x$'", "id 0"]
    key = explorer.key.value
    assert "東京都の天気" in key and "&lt;b&gt;" + "W" * 40 in key and "$x$" not in key


@pytest.mark.parametrize("explore", ["explore_sampling", "explore_speculation"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"logits": [1.0, 2.0]}, "logits must be a torch.Tensor"),
        ({"logits": LOGITS[None]}, "logits must have shape"),
        ({"logits": torch.zeros(257, 2)}, "between 1 and 256"),
        ({"logits": torch.tensor([[0, 1], [0, math.nan]])}, "row 1 has NaN"),
        ({"logits": LOGITS, "tokens": {"a": 0}}, "tokens must be a list"),
        ({"logits": LOGITS, "prompts": ["one"]}, "each of the 2 rows"),
        ({"tokens": ["a"]}, "logits is None"),
    ],
)
def test_bad_arguments_are_refused_at_once(explore, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        getattr(widgets, explore)(**arguments)
