"""What the page is told, against counts made by hand and the public statistics."""

import base64
import gzip
import json
import re
import types
from collections import Counter

import pytest
import torch
from scipy.stats import rankdata

import moelab
from moelab import RoutingTrace, stats
from moelab.__main__ import main
from moelab.explorer import report
from moelab.explorer.answers import Answers
from moelab.explorer.packing import pack
from moelab.explorer.views import VIEWS

TRACE = moelab.example_trace()


def unpack(packed):
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def ask(answers, *question):
    return unpack(pack(answers.answer(*question)))


def lines(answers, view, text=-1, layer=5, ranks=0, capacity=1):
    answer = ask(answers, "view", view, text, layer, ranks, capacity)
    return answer.get("missing") or " ".join(answer["lines"])


def test_a_texts_load_ranks_and_pages():
    answers, code = Answers(TRACE), TRACE.text("code")
    load, page = ask(answers, "load", 1), ask(answers, "page", 1, 0)
    assert load["counts"] == code.counts().tolist() and load["tokens"] == len(code.ids)
    assert load["rank"] == rankdata(-code.counts(), "min", axis=1).tolist()
    assert page["ids"] == code.ids[:200].tolist() and tuple(page["words"]) == code.tokens[:200]
    torch.testing.assert_close(torch.tensor(page["weights"]), code.weights[:200], rtol=5e-3, atol=0)
    torch.testing.assert_close(torch.tensor(page["margins"]), code.margins()[:200], rtol=5e-4, atol=0)


@pytest.mark.parametrize("expert", [10, 13])
def test_a_card(expert):
    card = ask(Answers(TRACE), "cards", 12)["cards"][expert]
    ids, weights = TRACE.ids[:, 12].tolist(), TRACE.weights[:, 12].tolist()
    own = [token for token, row in enumerate(ids) if expert in row]
    strongest = sorted(own, key=lambda token: -weights[token][ids[token].index(expert)])[:5]
    assert [example[0] for example in card["examples"]] == strongest
    for token, _, *context in card["examples"]:
        assert context[1] == TRACE.tokens[token]
        assert "".join(context) in "".join(TRACE.text(int(TRACE.text_ids[token])).tokens)
    visits, seen = Counter(TRACE.tokens[token] for token in own), Counter(TRACE.tokens)
    expected = {word: count * len(own) / len(ids) for word, count in seen.items()}
    best = max(visits, key=lambda word: (visits[word] - expected[word]) / expected[word] ** 0.5)
    assert card["typical"][0] == [
        best,
        visits[best],
        seen[best],
        pytest.approx(visits[best] / expected[best], 5e-3),
    ]
    labels = Counter(TRACE.labels[TRACE.text_ids[token]] for token in own)
    assert {name: share for name, share, _ in card["labels"]} == pytest.approx(
        {name: count / len(own) for name, count in labels.items()}, 5e-3
    )
    partners = Counter(other for token in own for other in ids[token] if other != expert)
    assert [share for _, share in card["partners"]] == pytest.approx(
        [count / len(own) for _, count in partners.most_common(5)], 5e-3
    )
    assert all(partners[other] / len(own) == pytest.approx(share, 5e-3) for other, share in card["partners"])


def test_rare_kinds_of_token_are_counted_together(monkeypatch):
    monkeypatch.setattr("moelab.explorer.cards._CELLS", 2 * 2)
    trace = RoutingTrace.from_ids([[[0]]] * 5 + [[[1]]] * 5, 2, token_ids=[7, 7, 7, 8, 8, 9, 9, 9, 9, 5])
    first, second = ask(Answers(trace), "cards", 0)["cards"]
    assert (first["typical"], second["typical"]) == ([["id 7", 3, 3, 2]], [["id 9", 4, 4, 2]])


def test_two_traces_open_at_the_first_flip():
    ids = TRACE.ids.clone()
    for token, layer in ((450, 3), (450, 7), (30, 9)):
        ids[token, layer, 0] = next(e for e in range(32) if e not in ids[token, layer])
    answers = Answers(TRACE, other=RoutingTrace.from_ids(ids[:, 2:], 32, layers=range(2, 24)))
    assert (answers.start()["layer"], answers.start()["token"]) == (3, 450)
    middle, last = (ask(answers, "page", -1, number) for number in (1, 2))
    assert (middle["flipBefore"][0]["token"], last["firstLayer"][50]) == (30, 3)
    assert middle["flipAfter"] == [{"token": 450, "layer": 3}]
    assert torch.tensor(last["differs"]).nonzero().tolist() == [[50, 1], [50, 5]]
    assert last["other"][50][1] == ids[450, 3].tolist() and answers.about()["diff"]["tokens"] == 2


def test_importance_is_matched_by_layer():
    scores = torch.rand(24, 32)
    importance = types.SimpleNamespace(layers=range(24), fisher=scores, reap=scores, max_output=scores)
    fisher = Answers(TRACE.select(layers=[5]), importance=importance).about()["scores"]["fisher"]
    assert fisher["rank"] == [rankdata(-scores[5]).tolist()]
    with pytest.raises(ValueError, match="must cover"):
        Answers(RoutingTrace.from_ids([[[0]]], 2), importance=importance)
    with pytest.raises(TypeError, match="importance must be"):
        Answers(TRACE, importance=scores)


def test_views_show_the_statistics_of_the_chosen_text_and_layer():
    answers, code = Answers(TRACE, step_tokens=50), TRACE.text("code")
    layers = stats.balance(code, ranks=4, step_tokens=50).by_layer().to_dict()
    assert f"ratio {layers['tensorrt_llm_imbalance_ratio'][5]:.3f}" in lines(answers, "balance", 1, ranks=4)
    dropped = int(stats.drops(code, 1.5, step_tokens=50).dropped[:, 5].sum())
    assert f"step, {dropped:,} of" in lines(answers, "drops", 1, capacity=1.5)
    assert f"has {stats.entropy(code).bits[5]:.2f} bits" in lines(answers, "entropy", 1)
    closest = stats.coactivation(code, 5).correlation[0].fill_diagonal_(0).nan_to_num().max()
    assert f"correlation of {closest:.2f}" in lines(answers, "co-activation", 1)
    assert f"tells {stats.specialization(TRACE).bits[5]:.3f} bits" in lines(answers, "specialisation")


def test_figures_count_every_step_and_pictures_sample_them():
    number = torch.arange(3000)
    trace = RoutingTrace.from_ids(torch.randint(4, (3000, 1, 1)), 4, step_ids=number // 3)
    answer = ask(Answers(trace), "view", "balance", -1, 0, 0, 1)
    assert f"factor {stats.balance(trace).megatron_imbalance_factor:.3f}" in answer["lines"][2]
    assert "one in 8" in answer["lines"][0] and answer["charts"][0]["names"] == list(range(0, 1000, 8))


@pytest.mark.parametrize(
    ("trace", "says"),
    [
        (
            RoutingTrace.from_counts([[[3, 1]], [[0, 0]]]),
            ["own 2", "0.81 bits", "only counts", "only counts", "own 2"],
        ),
        (RoutingTrace.from_ids([[[-1]]], 2), ["no tokens"] * 5),
        (RoutingTrace.from_ids(torch.zeros(0, 1, 1).long(), 1), ["no tokens"] * 5),
        (RoutingTrace.from_ids([[[0]]], 2), ["1 steps", "0.00 bits", "no pair", "two labels", "0 of 1"]),
    ],
)
def test_a_view_says_what_the_trace_lacks(trace, says):
    for view, expected in zip(list(VIEWS)[1:], says, strict=True):
        assert expected in lines(Answers(trace), view, layer=0)


def held(path):
    data = json.loads(re.search(r'application/json">(.*?)</script>', path.read_text("utf-8"))[1])
    return unpack(data["about"]), {tuple(json.loads(key)): value for key, value in data["answers"].items()}


def test_the_examples_report_is_whole_and_under_2_mb(tmp_path, capsys):
    TRACE.save(tmp_path / "trace")
    main(["report", str(tmp_path / "trace"), "-o", str(path := tmp_path / "a.html")])
    about, answers = held(path)
    assert path.stat().st_size < 2e6 and not about["notes"] and len(about["texts"]) == 5
    assert [row for n in range(4) for row in unpack(answers["page", -1, n])["ids"]] == TRACE.ids.tolist()
    assert "Saved the report" in capsys.readouterr().out


def test_a_report_keeps_to_its_size_and_says_what_it_holds(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_BYTES", 400_000)
    moelab.save_report(TRACE, path := tmp_path / "a.html")
    about, answers = held(path)
    pages = sum(key[0] == "page" for key in answers)
    assert path.stat().st_size <= 400_000 and f"the first {200 * pages} of the 672 tokens" in about["notes"]
    assert unpack(answers["load", -1])["counts"] == TRACE.counts().tolist() and ("cards", 12) in answers
    monkeypatch.setattr(report, "MAX_BYTES", 100_000)
    for name, message in (("b.html", "Select fewer layers"), ("trace.safetensors", r"must end in \.html")):
        with pytest.raises(ValueError, match=message):
            moelab.save_report(TRACE, tmp_path / name)
    assert list(tmp_path.iterdir()) == [path]
