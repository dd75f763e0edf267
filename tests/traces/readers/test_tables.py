import gzip
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from moelab import RoutingTrace, load_trace
from tests.traces.test_files import assert_same
from tests.traces.test_joining import full

pytestmark = pytest.mark.filterwarnings("error")
WORDS = ["NA", "=1+1", " 1", "007", "", "TRUE", '""', "a,b;\r\n", "日本é", "\0", "\ud800", "null"]
IDS = [[[1, 0], [2, 3]], [[3, 1], [0, 2]], [[0, 2], [1, 3]]]
SAVERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", encoding="utf-8-sig"),
    "a.parquet": lambda frame, path: frame.set_index(["token", "layer"]).to_parquet(path),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True, double_precision=15),
}


@pytest.fixture
def trace():
    count = len(WORDS)
    return RoutingTrace.from_ids(
        torch.randint(-1, 4, (count, 2, 3)),
        4,
        layers=[3, 10],
        weights=torch.rand(count, 2, 3),
        score_margins=torch.rand(count, 2),
        tokens=WORDS,
        token_ids=range(count),
        text_ids=torch.arange(count).flip(0) % 11,
        labels=["007", "NA", *["same"] * 9],
        step_ids=torch.arange(count) // 5,
        decode=torch.arange(count) > 4,
    )


def hooks(**columns):
    """As someone's own hooks log it: a row for each token and layer."""
    rows = [(token, layer, ids) for token, route in enumerate(IDS) for layer, ids in enumerate(route)]
    return pd.DataFrame(rows, columns=["token", "layer", "topk_ids"]).assign(**columns)


def load(tmp_path, content, **options):
    text = content if isinstance(content, str) else content.to_csv(index=False)
    (tmp_path / "log.csv").write_text(text, encoding="utf-8")
    return load_trace(tmp_path / "log.csv", **{"num_experts": 4} | options)


def test_to_pandas_has_a_row_for_each_choice():
    trace = full(labels=["a", "b"])
    frame = trace.to_pandas()
    assert list(frame)[:4] == ["token", "layer", "choice", "expert"] and len(frame) == 30
    for row in frame.itertuples():
        at = row.token, trace.layers.index(row.layer)
        assert (row.expert, row.weight) == (trace.ids[at][row.choice], trace.weights[at][row.choice])
        assert (row.logit, row.score_margin) == (trace.logits[at][row.expert], trace.score_margins[at])
        assert (row.token_text, row.label) == ("abcde"[row.token], "aabbb"[row.token])
    assert_same(replace(trace, logits=None), RoutingTrace.from_pandas(frame, 4))
    assert list(trace.select(tokens=[]).to_pandas()) == list(frame)


@pytest.mark.parametrize("name", SAVERS)
def test_round_trip_with_shuffled_rows(trace, tmp_path, name):
    frame = trace.to_pandas().sample(frac=1, random_state=0)
    assert_same(trace, RoutingTrace.from_pandas(frame, 4))
    SAVERS[name](frame, tmp_path / name)
    assert_same(trace, load_trace(tmp_path, num_experts=4))


def test_round_trip_through_a_spreadsheet_that_rewrites_the_texts(trace, tmp_path):
    frame = pd.read_csv(io.StringIO(trace.to_pandas().to_csv(index=False)))
    frame["token_text"] = frame["token_text"].replace({"=1+1": "2", " 1": "1", "007": "7"})
    frame["decode"] = frame["decode"].map({True: "TRUE", False: "FALSE"})
    text = "sep=;\r\n" + frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n") + ";;;\r\n"
    (tmp_path / "a.csv").write_bytes(text.encode("cp1252", "replace"))
    with pytest.warns(UserWarning, match="_json, which was read"):
        assert_same(trace, load_trace(tmp_path / "a.csv", num_experts=4))
        assert_same(trace, RoutingTrace.from_pandas(frame, 4))


def test_an_edited_label_is_never_passed_over_in_silence():
    frame = full().to_pandas().assign(label="mine")
    with pytest.warns(UserWarning, match="label differs from label_json"):
        RoutingTrace.from_pandas(frame, 4)
    assert RoutingTrace.from_pandas(frame.drop(columns="label_json"), 4).labels == ("mine", "mine")


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, lambda ids: list(np.array(ids))])
def test_lists_as_each_library_prints_them(tmp_path, kind):
    frame = hooks()
    frame["topk_weights"] = pd.Series([kind([0.75, 0.25])] * 6, dtype=object)
    frame["topk_ids"] = pd.Series([kind(ids) for ids in frame["topk_ids"]], dtype=object)
    for found in (RoutingTrace.from_pandas(frame, 4), load(tmp_path, frame)):
        assert found.ids.tolist() == IDS and found.weights.tolist() == [[[0.75, 0.25]] * 2] * 3


@pytest.mark.parametrize("name", SAVERS)
def test_token_numbers_restart_in_each_sequence(tmp_path, name):
    frame = hooks(token=[0, 0, 1, 1, 0, 0], request_id=["z"] * 4 + ["NA"] * 2)
    SAVERS[name](frame.sort_values("layer", kind="stable"), tmp_path / name)
    found = load_trace(tmp_path / name, num_experts=4)
    assert found.ids.tolist() == IDS and found.text_ids.tolist() == [0, 0, 1] and found.labels == ("z", "NA")


def test_other_shapes_of_table(tmp_path):
    long = hooks().explode("topk_ids").rename(columns={"topk_ids": " Expert ID", "layer": "layer_idx"})
    for title in ("My run\n\n", "[run 3]\n"):
        assert load(tmp_path, title + long.to_csv(index=False)).ids.tolist() == IDS
    words = hooks(position=[0, 0, 1, 1, 2, 2], token=np.repeat(["NA", "007", ""], 2))
    assert load(tmp_path, words).tokens == ("NA", "007", "")
    short = "token,layer,experts\n0,0,[]\n1,0,\"tensor([3, 4], device='cuda:0')\"\n2,0,[2]\n"
    assert load(tmp_path, short, no_expert=4).ids.tolist() == [[[-1, -1]], [[3, -1]], [[2, -1]]]
    assert load(tmp_path, hooks(), layers=[5, 6]).layers == (5, 6)
    assert load(tmp_path, hooks(), layers=[1]).ids.tolist() == [route[1:] for route in IDS]
    (tmp_path / "more.csv.gz").write_bytes(gzip.compress(hooks().to_csv().encode()))
    both = load_trace(tmp_path, num_experts=4)
    assert both.ids.tolist() == IDS * 2 and both.labels == ("log", "more")


LONG = hooks().explode("topk_ids").assign(choice=[0, 1] * 6)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("a;b\n1;2\n", r"needs the columns token, layer, and expert.*its columns are \['a', 'b'\]"),
        (
            '{"token": 0, "layer": 0, "ids": [1]}',
            r"needs the columns token, layer.*\['token', 'layer', 'ids'\]",
        ),
        ("token,layer,expert\n", "no rows"),
        ("token,layer,expert,expert\n0,0,1,2\n", "both give the expert"),
        ("token,layer,expert\n1,0,0,1\n", "more cells than its header"),
        ("token,layer,expert\n0,0,1\n1,0,\n", "'expert' must hold whole numbers.*row 2 has ''"),
        ("token,layer,expert\n0,0,1.5\n", "row 1 has 1.5"),
        ("token,layer,expert\nthe,0,1\n", "'token' must hold whole numbers"),
        ("token,layer,expert\n0,0,4\n", "is num_experts=4 right"),
        ('token,layer,expert\n0,0,"[1, 2, ..., 3]"\n', "row 1 has"),
        (hooks().drop(index=3), "token 1 has 0 rows in layer 1, where others have 1"),
        (hooks()[:-1], "token 2 has 0 rows in layer 1"),
        (LONG[:-1], "token 2 has 1 row in layer 1, where others have 2"),
        (LONG.assign(choice=0), "row 2 repeats token 0 in layer 0"),
        (pd.concat([LONG.drop(columns="choice")] * 2), "row 13 repeats token 0 in layer 0"),
        (hooks(token=[0, 0, 1, 1, 0, 0]), "row 5 repeats token 0 in layer 0.*text_id"),
        ("token,layer,expert\n0,0,0\n1,0,1\n0,0,2\n1,0,3\n", "restart at row 3.*text_id.*choice"),
        (hooks(seq=["a"] * 5 + [""]), "'seq' must hold a name or a number, but row 6"),
        (hooks(weight=0.5), "a weight for each"),
        (hooks(step=range(6)), "rows of token 0 differ in the column 'step'"),
        (hooks(decode="maybe"), "true or false"),
        (hooks(text_id=0, label=list("aaaabb")), "one label for each text_id, but row 5"),
        (hooks(label_json="7"), "JSON strings"),
        (hooks(label_json='"a'), "JSON strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, content, says):
    with pytest.raises(ValueError, match=rf"log\.csv: .*{says}"):
        load(tmp_path, content)


def test_what_else_is_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="pass num_experts="):
        load(tmp_path, hooks(), num_experts=None)
    with pytest.raises(ValueError, match="must hold text"):
        RoutingTrace.from_pandas(hooks(token_text=None), 4)
    with pytest.raises(TypeError, match=r"pandas\.DataFrame"):
        RoutingTrace.from_pandas("log.csv", 4)
    with pytest.raises(ValueError, match="no tokens"):
        RoutingTrace.from_counts([[[1]]]).to_pandas()
    for frame in (
        hooks(token_text="é"),
        hooks(seq=list("ééééèè")),
        hooks(position=np.arange(6) // 2, token="é"),
    ):
        (tmp_path / "log.csv").write_bytes(frame.to_csv().encode("cp1252"))
        with pytest.raises(ValueError, match="not UTF-8"):
            load_trace(tmp_path / "log.csv", num_experts=4)
    monkeypatch.setattr("moelab.traces.readers.tables._SPREADSHEET_ROWS", 7)
    with pytest.raises(ValueError, match="a spreadsheet cuts"):
        load(tmp_path, hooks())
    monkeypatch.setattr("moelab.traces.frames.MAX_ROWS", 29)
    with pytest.raises(ValueError, match="30 rows are over the limit"):
        full().to_pandas()
