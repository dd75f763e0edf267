import json
import os
import random
from pathlib import Path

import pytest
import torch
import yaml

from moelab import Placement, RoutingTrace
from moelab.placement import engines

NAMES = {"sglang": "plan.json", "tensorrt-llm": "plan.yaml"}
ROWS = [[3, 0, 1, 2, 3, 1], [2, 1, 0, 0, 3, 2]]
PLAN = Placement(ROWS, ranks=2, num_experts=4, layers=[1, 3])
# In the layout of TensorRT-LLM's own generator: sorted keys, and rows on one line.
YAML = "initial_global_assignments:\n  1: {}\n  3: {}\nlayer_updates_per_iter: 0\nnum_slots: 6\n".format(
    *ROWS
)
JSON = json.dumps({"physical_to_logical_map": [ROWS[1], ROWS[0], ROWS[0], ROWS[1]]}, indent=1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_sglang_gets_one_key_and_a_row_for_every_hidden_layer(folder):
    trivial = [0, 1, 2, 3, 0, 1]
    for num_layers, last in [(None, []), (5, [trivial])]:
        PLAN.save("plan.json", "sglang", num_layers=num_layers)
        assert json.loads((folder / "plan.json").read_text()) == {
            "physical_to_logical_map": [trivial, ROWS[0], trivial, ROWS[1], *last]
        }


def test_tensorrt_llm_gets_the_model_s_layer_numbers_as_integers(folder):
    default = [0, 1, 2, 2, 3, 0]
    for num_layers, others in [(None, ()), (5, (0, 2, 4))]:
        PLAN.save("plan.yaml", "tensorrt-llm", num_layers=num_layers)
        assert yaml.safe_load((folder / "plan.yaml").read_text()) == {
            "num_slots": 6,
            "layer_updates_per_iter": 0,
            "initial_global_assignments": {1: ROWS[0], 3: ROWS[1]} | dict.fromkeys(others, default),
        }


@pytest.mark.parametrize("engine", NAMES)
def test_any_placement_comes_back(engine):
    rng = random.Random(0)
    for _ in range(15):
        experts, ranks = rng.randint(1, 20), rng.randint(1, 6)
        slots = ranks * (-(-experts // ranks) + rng.randint(0, 2))
        layers = rng.sample(range(12), rng.randint(1, 4))  # in any order
        rows = [[*range(experts), *rng.choices(range(experts), k=slots - experts)] for _ in layers]
        table = [rng.sample(row, slots) for row in rows]
        plan = Placement(table, ranks=ranks, num_experts=experts, layers=layers)
        plan.save(NAMES[engine], engine)
        assert Placement.load(NAMES[engine], ranks=ranks, num_experts=experts, layers=layers) == plan
        whole = Placement.load(NAMES[engine], ranks=torch.tensor(ranks))
        assert whole.layers == tuple(range(max(layers) + 1) if engine == "sglang" else layers)
        trace = RoutingTrace.from_counts(torch.randint(1, 9, (3, len(layers), experts)), layers=layers)
        assert whole.score(trace) == plan.score(trace)


@pytest.mark.parametrize("text", [JSON, YAML], ids=["json", "yaml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_survives_windows_and_any_name(folder, text, encoding):
    (folder / "plan").write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert Placement.load("plan", ranks=2, layers=range(1, 4, 2)) == PLAN


def test_another_encoding_is_named(folder):
    (folder / "plan").write_text(JSON, "utf-16")
    with pytest.raises(ValueError, match=r"cannot load plan: .* in UTF-8"):
        Placement.load("plan", ranks=2)


def test_a_missing_hint_is_named(folder):
    (folder / "plan").write_text(JSON)
    with pytest.raises(ValueError, match=r"cannot load plan: .* pass ranks=$"):
        Placement.load("plan")
    (folder / "plan").write_text("num_slots: 6\nlayer_updates_per_iter: 2\n")
    with pytest.raises(ValueError, match=r"pass num_experts=, layers=$"):
        Placement.load("plan", ranks=2)
    trace = RoutingTrace.from_counts([[[1] * 4]], layers=[3])
    start = Placement.load("plan", ranks=2, num_experts=4, layers=[3])
    assert start == Placement.contiguous(trace, ranks=2, slots=6)


@pytest.mark.parametrize(
    ("hints", "error", "message"),
    [
        ({"ranks": 4}, ValueError, "cannot load plan: slots must be a multiple of the 4 ranks"),
        ({"num_experts": 5}, ValueError, "num_experts=5 was given, but the file has 4"),
        ({"layers": [0]}, ValueError, r"layers has 0, and the file only \[1, 3\]"),
        ({"layers": [1, 1]}, ValueError, "layers must be distinct"),
        ({"layers": []}, ValueError, "the number of layers must be"),
        ({"layers": 2}, TypeError, "layers must be a list"),
        ({"ranks": 2.0}, TypeError, "ranks must be an integer"),
    ],
)
def test_a_wrong_hint(folder, hints, error, message):
    (folder / "plan").write_text(YAML)
    with pytest.raises(error, match=message):
        Placement.load("plan", **{"ranks": 2} | hints)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither SGLang's"),
        ("PK\x03\x04\xff\x00", "neither SGLang's"),
        ("- num_slots", "neither SGLang's"),
        ('{"logical_count": [[1, 2]]}', "loads"),
        (JSON[:-9], "truncated"),
        (YAML[:40] + "\nnum_slots: 6", "truncated"),
        ('{"physical_to_logical_map": ' + "[" * 100_000, "truncated"),
        ("num_slots: !!python/tuple [1]", "damaged"),
        ('{"physical_to_logical_map": []}', "must be a list of 1 to"),
        ('{"physical_to_logical_map": [0, 1]}', "layer 0 must list"),
        ('{"physical_to_logical_map": [[0, 1], [0]]}', "layer 1 must have the file's 2 slots"),
        ('{"physical_to_logical_map": [[0, true]]}', "an expert of layer 0 must be an integer"),
        ('{"physical_to_logical_map": [[0, -1]]}', "an expert of layer 0 must be an integer"),
        ('{"physical_to_logical_map": [[0, 1], [1, 1]]}', "layer 1 lacks 0"),
        (YAML.replace("slots: 6", "slots: 8"), "layer 1 must have the file's 8 slots"),
        (YAML.replace("slots: 6", "slots: six"), "num_slots must be an integer"),
        (YAML.replace(" 3:", " last:"), "a layer's number must be an integer"),
        (" " * engines.MAX_BYTES + JSON, "limit of 2 MiB"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_file_is_named(folder, text, message):
    (folder / "plan").write_bytes(text.encode("latin-1"))
    with pytest.raises(ValueError, match=f"cannot load plan: .*{message}"):
        Placement.load("plan", ranks=1)


def test_a_saved_file_cut_anywhere_is_never_read_as_other_rows(folder):
    for engine, name in NAMES.items():
        PLAN.save(name, engine)
        whole = (folder / name).read_bytes().rstrip()
        for size in range(len(whole)):
            (folder / name).write_bytes(whole[:size])
            with pytest.raises(ValueError, match=f"cannot load {name}"):
                Placement.load(name, ranks=2, num_experts=4, layers=PLAN.layers)


def test_what_is_no_file(folder):
    with pytest.raises(FileNotFoundError, match="absent"):
        Placement.load("absent", ranks=2)
    with pytest.raises(ValueError, match="not a regular file"):
        Placement.load(folder, ranks=2)
    with pytest.raises(TypeError, match="path must be"):
        Placement.load(3, ranks=2)


def test_a_failed_save_leaves_the_earlier_file(folder, monkeypatch):
    (folder / "plan.json").write_text("earlier")
    with pytest.raises(ValueError, match="engine must be one of 'sglang', 'tensorrt-llm'"):
        PLAN.save("plan.json", "vllm")
    with pytest.raises(ValueError, match="num_layers must be between 4 and"):
        PLAN.save("plan.json", "sglang", num_layers=2)
    with pytest.raises(ValueError, match=r"must end in \.json"):
        PLAN.save("plan.yaml", "sglang")
    with pytest.raises(ValueError, match="limit of 2 MiB"):
        Placement([[*range(4096)]], ranks=1, num_experts=4096).save("plan.json", "sglang", num_layers=100)

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"cannot save plan\.json: No space"):
        PLAN.save("plan.json", "sglang")
    assert {file.name: file.read_text() for file in folder.iterdir()} == {"plan.json": "earlier"}


def test_the_page_shows_the_files_that_are_written(folder):
    page = (Path(__file__).parents[2] / "docs" / "placement_files.md").read_text(encoding="utf-8")
    for engine, name in NAMES.items():
        Placement(ROWS[:1], ranks=2, num_experts=4, layers=[1]).save(name, engine)
        assert f"\n{(folder / name).read_text()}```" in page
