import contextlib
import gzip
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import moelab
from moelab import Placement, RoutingTrace, plan_placement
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


@pytest.mark.parametrize("engine", [*NAMES, "vllm"])
def test_any_placement_comes_back(engine):
    rng, name = random.Random(0), NAMES.get(engine, "plan.npz")
    for _ in range(15):
        experts, ranks = rng.randint(1, 20), rng.randint(1, 6)
        slots = ranks * (-(-experts // ranks) + rng.randint(0, 2))
        spare = rng.sample if engine == "sglang" else rng.choices  # SGLang takes any table of two replicas
        if engine == "sglang" and slots > 2 * experts:
            continue
        layers = rng.sample(range(12), rng.randint(1, 4))  # in any order
        rows = [[*range(experts), *spare(range(experts), k=slots - experts)] for _ in layers]
        table = [rng.sample(row, slots) for row in rows]
        plan = Placement(table, ranks=ranks, num_experts=experts, layers=layers)
        plan.save(name, engine)
        assert Placement.load(name, ranks=ranks, num_experts=experts, layers=layers) == plan
        whole = Placement.load(name, ranks=torch.tensor(ranks))
        assert whole.layers == tuple(range(max(layers) + 1) if engine == "sglang" else layers)
        trace = RoutingTrace.from_counts(torch.randint(1, 9, (3, len(layers), experts)), layers=layers)
        assert whole.score(trace) == plan.score(trace)


def ascend(*layers, ids=None):
    entries = [
        {
            "layer_id": number,
            "device_count": len(devices),
            "device_list": [{"device_id": n, "device_expert": own} for n, own in enumerate(devices)],
        }
        for number, devices in zip(ids or range(len(layers)), layers, strict=True)
    ]
    return json.dumps({"moe_layer_count": len(layers), "layer_list": entries}, indent=4)


ASCEND = ascend(*([row[:3], row[3:]] for row in ROWS))


@pytest.mark.parametrize("text", [JSON, YAML, ASCEND], ids=["sglang", "tensorrt-llm", "ascend"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_survives_windows_gzip_and_any_name(folder, text, encoding, pack):
    (folder / "plan").write_bytes(pack(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding)))
    assert Placement.load("plan", ranks=2, layers=range(1, 4, 2)) == PLAN


@pytest.mark.parametrize("text", [JSON, YAML, ASCEND], ids=["sglang", "tensorrt-llm", "ascend"])
def test_whole_numbers_may_have_a_decimal_point(folder, text):
    (folder / "plan").write_text(re.sub(r"\d+", r"\g<0>.0", text))
    assert Placement.load("plan", ranks=2, layers=[1, 3]) == PLAN


def test_vllm_gets_its_three_arrays_and_needs_no_hint():
    PLAN.save("plan", "vllm", num_layers=4)
    with np.load("plan", allow_pickle=False) as arrays:
        assert {key: array.tolist() for key, array in arrays.items()} == {
            "phys2log": [[0, 1, 2, 3, 0, 1], ROWS[0], [0, 1, 2, 3, 0, 1], ROWS[1]],
            "layer_ids": [0, 1, 2, 3],
            "world_size": 2,
        }
        assert arrays["phys2log"].dtype.kind == "i"
    np.savez_compressed("theirs.npz", phys2log=ROWS, layer_ids=[1, 3], world_size=2, draft_phys2log=[[0, 1]])
    assert Placement.load("theirs.npz") == PLAN
    with pytest.raises(ValueError, match="ranks=3 was given, but the file has 2"):
        Placement.load("theirs.npz", ranks=3)


@pytest.mark.parametrize("form", [list, torch.tensor])
def test_sglang_s_torch_file(form):
    torch.save({"physical_to_logical_map": form(ROWS)}, "plan.pt")
    assert Placement.load("plan.pt", ranks=2) == Placement(ROWS, ranks=2, num_experts=4)


def test_vllm_ascend_s_map_counts_moe_layers_alone(folder):
    (folder / "plan").write_text(ascend([[7, 2, 0, 3, 5], [6, 1, 4, 7, 2]]))
    assert Placement.load("plan") == Placement([[7, 2, 0, 3, 5, 6, 1, 4, 7, 2]], ranks=2, num_experts=8)
    (folder / "plan").write_text(ASCEND)
    assert Placement.load("plan", layers=[1, 3]) == PLAN
    with pytest.raises(ValueError, match="layers must name all 2"):
        Placement.load("plan", layers=[1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML.replace("assignments", "assignment"), "key 'initial_global_assignment'"),
        (YAML.replace("num_slots", "num_slot"), "key 'num_slot'"),
        (YAML.replace("updates", "update"), "key 'layer_update_per_iter'"),
        (YAML.replace("\n  ", "\n"), "key 1,"),
        (YAML.replace(" 3:", " 1:"), "key 1 twice"),
        ("mode: per_layer_dynamic\nnum_slots: 6", "key 'mode'"),
        (JSON.replace("_map", "_maps"), "physical_to_logical_maps"),
        (JSON.replace("{", '{"ranks": 2,'), "key 'ranks'"),
        (JSON[:-1] + "," + JSON[1:], "key 'physical_to_logical_map' twice"),
        (ASCEND.replace("device_expert", "device_experts"), "lacks the key 'device_expert'"),
        (ascend([[0], [1]], [[1], [0]], ids=[1, 0]), "layer_id must rise"),
        (ascend([[0], [1]], [[1], [0]], ids=[1, 1]), "key 1 twice"),
        (ascend([[0], [1, 2, 3]]), "each with as many experts"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_typo_is_named_and_never_gives_a_default(folder, text, message):
    (folder / "plan").write_text(text)
    with pytest.raises(ValueError, match=f"cannot load plan: .*{message}"):
        Placement.load("plan", ranks=2, num_experts=4, layers=[1, 3])


def test_a_bad_archive_is_named(folder):
    np.savez("typo.npz", phys2log=ROWS, layer_id=[1, 3], world_size=2)
    np.savez("objects.npz", phys2log=np.array([{}]))
    np.savez_compressed("large.npz", phys2log=np.zeros(engines.MAX_BYTES))
    torch.save({"physical_to_logical_map": folder}, "objects.pt")
    torch.save({"physical_to_logical_map": torch.zeros(1).expand(10**6, 10**6)}, "large.pt")
    torch.save({"logical_count": torch.ones(1, 2, 4)}, "loads.pt")
    (folder / "large.gz").write_bytes(gzip.compress(b" " * engines.MAX_BYTES + JSON.encode()))
    (folder / "cut.gz").write_bytes(gzip.compress(JSON.encode())[:-5])
    (folder / "cut.npz").write_bytes((folder / "typo.npz").read_bytes()[:-30])
    messages = {
        "typo": "lacks the key 'layer_ids'",
        "objects": "Object arrays|more than tensors",
        "large": "limit of 2 MiB",
        "loads": "holds SGLang's loads",
        "cut": "truncated",
    }
    for file in folder.iterdir():
        with pytest.raises(ValueError, match=f"cannot load {file.name}: .*({messages[file.stem]})"):
            Placement.load(file.name, ranks=2)


def sglang_loads(row, loads, ranks, nodes):
    """Each rank's load under SGLang's dynamic dispatch with an all-to-all, if all ranks send alike."""
    each, result = len(row) // ranks, np.zeros(ranks)
    for expert, load in enumerate(loads):
        homes = np.flatnonzero(np.asarray(row) == expert) // each
        for sender in range(ranks):
            near = homes[homes // (ranks // nodes) == sender // (ranks // nodes)]
            targets = [sender] if sender in homes else near[:1] if 0 < len(near) < len(homes) else homes
            np.add.at(result, targets, load / ranks / len(targets))
    return result


def test_sglang_gives_the_score_of_a_plan_for_its_nodes_and_another_is_refused(folder):
    loads = 100_000 // np.arange(1, 257)
    trace = RoutingTrace.from_counts(loads[None, None])
    anywhere = plan_placement(trace, ranks=32, slots=288)
    theirs = sglang_loads(anywhere.table[0], loads, 32, 4)
    assert theirs.max() / theirs.mean() > anywhere.score(trace) + 0.2
    for nodes, message in [(None, "plan with nodes="), (4, "favours the first.*nodes=4"), (5, "must divide")]:
        with pytest.raises(ValueError, match=message):
            anywhere.save("plan.json", "sglang", nodes=nodes)
    assert not list(folder.iterdir())
    for ranks, nodes in [(32, 4), (36, 9)]:
        plan = plan_placement(trace, ranks=ranks, slots=288, nodes=nodes)
        plan.save("plan.json", "sglang")
        (row,) = json.loads((folder / "plan.json").read_text())["physical_to_logical_map"]
        theirs = sglang_loads(row, loads, ranks, nodes)
        assert theirs.max() / theirs.mean() == pytest.approx(plan.score(trace))


def test_any_table_that_is_saved_for_sglang_gets_its_rank_loads_there():
    rng, saved = np.random.default_rng(0), 0
    for _ in range(200):
        nodes, experts = rng.integers(1, 4), rng.integers(2, 6)
        ranks, loads = nodes * rng.integers(1, 4), rng.integers(1, 99, experts)
        row = rng.permutation([*range(experts), *rng.integers(experts, size=-experts % ranks + ranks)])
        placement = Placement(row[None], ranks=ranks, num_experts=experts)
        with contextlib.suppress(ValueError):
            placement.save("plan.json", "sglang", nodes=nodes)
            ours, saved = placement.rank_loads(RoutingTrace.from_counts(loads[None, None]))[0, 0], saved + 1
            assert sglang_loads(row, loads, ranks, nodes) == pytest.approx(ours.numpy())
    assert 40 < saved < 160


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
        ("PK\x03\x04\xff\x00", "damaged"),
        ("# caf\xe9\n" + YAML, "UTF-8 or UTF-16"),
        ('{"physical_to_logical_map": [[0, 1.5]]}', "an expert of layer 0 must be an integer"),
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
        PLAN.save("plan.json", "megatron")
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
    page = (Path(__file__).parents[2] / "docs" / "placement.md").read_text(encoding="utf-8")
    for engine, name in NAMES.items():
        Placement(ROWS[:1], ranks=2, num_experts=4, layers=[1]).save(name, engine)
        assert f"\n{(folder / name).read_text()}```" in page
    (recipe,) = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    placement = Placement([range(8)], ranks=8, num_experts=8)
    exec(recipe, {"moelab": moelab, "placement": placement})
    assert Placement.load("placement.npz") == placement


def test_the_tensorrt_llm_recipe_names_a_backend_that_can_be_selected():
    pages = (Path(__file__).parents[2] / "docs").glob("placement*.md")
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    (options,) = re.findall(r"```yaml\n(# options.yaml.*?)```", text, re.DOTALL)
    assert yaml.safe_load(options)["moe_config"]["backend"] in ("CUTEDSL", "CUTLASS", "DEEPGEMM", "TRTLLM")


def test_a_tensorrt_llm_config_saved_as_json(folder):
    (folder / "plan.json").write_text(json.dumps(yaml.safe_load(YAML)))
    loaded = Placement.load("plan.json", ranks=2)
    assert loaded.layers == (1, 3) and loaded.table.tolist() == ROWS


def test_a_revision_keeps_the_nodes_that_sglang_needs(folder):
    trace, options = RoutingTrace.from_counts(torch.arange(1, 17)[None, None] ** 3), {"method": "totals"}
    first = plan_placement(trace, ranks=16, slots=32, nodes=4, **options)
    revised = plan_placement(trace, ranks=16, previous=first, **options)
    revised.save("plan.json", "sglang")
    assert revised.nodes == 4 and plan_placement(trace, ranks=16, previous=first, nodes=2).nodes == 2
