"""The explorer's controls, as Python sees them."""

import pytest

import moelab
from moelab import RoutingTrace

pytest.importorskip("moelab.widgets")


def test_controls_reach_the_page_and_a_click_reaches_them():
    explorer, seen = moelab.explore(moelab.example_trace()), []
    for name, value in dict(
        token=600, text="russian", layer=5, expert=7, view="drops", ranks=4, capacity=2
    ).items():
        getattr(explorer, name).value = value
    assert explorer._selection == dict(view="drops", text=3, layer=5, expert=7, token=0, ranks=4, capacity=2)
    explorer.token.value = 10_000
    assert explorer.token.value == len(moelab.example_trace().text(3).ids) - 1
    explorer.layer.observe(lambda _: seen.append((explorer.expert.value, explorer.token.value)), "value")
    explorer.set_state(
        {"_selection": (click := explorer._selection | dict(text=-1, layer=9, expert=1, token=650))}
    )
    assert seen == [(1, 650)] and explorer.text.value == -1 and explorer._selection == click


@pytest.mark.parametrize(
    ("name", "value"), [("layer", 24), ("expert", 32), ("view", "x"), ("ranks", 3), ("text", "c")]
)
def test_a_wrong_value_is_refused_and_changes_nothing(name, value):
    explorer = moelab.explore(moelab.example_trace())
    before = dict(explorer._selection)
    with pytest.raises(ValueError, match=f"{name} must be"):
        getattr(explorer, name).value = value
    assert explorer._selection == before and getattr(explorer, name).value == before[name]


@pytest.mark.parametrize(
    "labels",
    [["a"], ["a", "a"], ["b", "a"], ["a", "b", "a"], ["b"] * 300 + ["a"], [*map(str, range(300)), "a", "a"]],
    ids=["one", "alike", "distinct", "shared", "many texts", "many labels"],
)
def test_the_text_control_takes_what_the_trace_does(labels):
    count = len(labels)
    trace = RoutingTrace.from_ids([[[0]]] * count, 2, text_ids=[*range(count)], labels=labels, tokens=labels)
    explorer = moelab.explore(trace)
    for which in ("a", 0, count - 1):
        explorer.text.value = which
        page = explorer._answers.answer("page", explorer._selection["text"], 0)
        assert tuple(page["words"]) == trace.text(which).tokens
