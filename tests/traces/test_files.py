import json
import os
import random

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import moelab
from moelab import RoutingTrace, load_trace
from moelab.hf.example import LABELS, load, read_texts, record_short
from moelab.traces import format
from moelab.traces.examples import FILES, FOLDER


def full_trace():
    return RoutingTrace.from_ids(
        torch.randint(-1, 5, (4, 2, 3)),
        5,
        layers=[3, 7],
        weights=torch.rand(4, 2, 3),
        logits=torch.randn(4, 2, 5),
        tokens=["", "日本\n", '"\0', "\ud800"],
        token_ids=[5, 6, 7, 8],
        text_ids=[0, 0, 1, 1],
        labels=["é", "<b>"],
    )


def assert_same(a, b):
    for name, value in vars(a).items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(getattr(b, name), value, rtol=0, atol=0)
        else:
            assert getattr(b, name) == value


@pytest.fixture
def path(tmp_path):
    full_trace().save(tmp_path / "trace.safetensors")
    return tmp_path / "trace.safetensors"


@pytest.mark.parametrize(
    "make",
    [
        full_trace,
        lambda: full_trace().text(1),
        lambda: RoutingTrace.from_ids(torch.zeros(0, 2, 3).long(), 5, tokens=[]),
        lambda: RoutingTrace.from_counts(torch.randint(2**40, (3, 2, 5)), layers=[1, 2]),
    ],
)
def test_round_trip(make, path):
    trace = make()
    trace.save(str(path))
    loaded = load_trace(path)
    path.write_bytes(b"")  # a loaded trace must not depend on its file
    assert_same(trace, loaded)
    assert os.listdir(path.parent) == [path.name]


def test_save_keeps_ordinary_permissions_and_links(path):
    plain, link = path.with_name("plain"), path.with_name("link")
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    RoutingTrace.from_ids([[[0]]], 9).save(link)
    assert link.is_symlink() and load_trace(path).num_experts == 9
    assert path.stat().st_mode & 0o777 == 0o640


def test_failed_save_loses_nothing(path, monkeypatch):
    def fill_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(format, "save_file", fill_disk)
    with pytest.raises(OSError, match=r"trace\.safetensors: No space"):
        full_trace().save(path)
    monkeypatch.setattr(format, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="limit"):
        full_trace().save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_trace(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        full_trace().save(tmp_path / "absent" / "trace")
    with pytest.raises(ValueError, match="the folder has no routing file"):
        load_trace(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    for use in (load_trace, full_trace().save):
        with pytest.raises(ValueError, match="not a regular file"):
            use(tmp_path / "pipe")
    with pytest.raises(TypeError, match="path must be"):
        load_trace(3)


def test_foreign_and_oversized_files(path):
    save_file({"ids": torch.zeros(1)}, path)
    with pytest.raises(ValueError, match=r"trace\.safetensors: .*not a moelab trace"):
        load_trace(path)
    torch.save({"ids": 1}, path)
    with pytest.raises(ValueError, match=r"trace\.safetensors: .*a torch file, but not from"):
        load_trace(path)
    os.truncate(path, format.MAX_BYTES + 1)  # sparse
    with pytest.raises(ValueError, match="limit is 8 GiB"):
        load_trace(path)
    path.unlink()


def test_every_truncation_is_refused_and_damage_never_crashes(path):
    data, rng = path.read_bytes(), random.Random(0)
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"trace\.safetensors: it is truncated"):
            load_trace(path)
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice(b'019-"[\xff')
        path.write_bytes(damaged)
        try:
            assert load_trace(path).counts().sum() <= 24
        except ValueError as error:
            assert path.name in str(error)


@pytest.mark.parametrize(
    ("header", "tensors", "message"),
    [
        ({"version": 2}, {}, "version 2.*upgrade"),
        ({"version": "1"}, {}, "version must be an integer"),
        ({"num_experts": 9}, {}, "logits must have shape"),
        ({"num_experts": 10**12}, {}, "num_experts must be between"),
        ({"layers": [1, 2, 3]}, {}, "layers must have shape"),
        ({}, {"ids": torch.full((4, 2, 3), 99)}, "got 99"),
        ({}, {"step_counts": torch.ones(1, 2, 5).long()}, "either ids or step_counts"),
        ({}, {"tokens": torch.tensor([*b"[" * 9999], dtype=torch.uint8)}, "tokens entry is not valid JSON"),
        ({"added_later": 1}, {"added_later": torch.ones(1)}, None),
    ],
)
def test_edited_files(path, header, tensors, message):
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["moelab.trace"]) | header
    edited = path.with_name("edited")
    save_file(load_file(path) | tensors, edited, {"moelab.trace": json.dumps(header)})
    if message is None:
        assert_same(load_trace(path), load_trace(edited))
    else:
        with pytest.raises(ValueError, match=f"edited: .*{message}"):
            load_trace(edited)


@pytest.mark.parametrize(("experts", "dtype"), [(128, torch.int8), (129, torch.int16)])
def test_ids_are_saved_as_narrow_as_they_fit(path, experts, dtype):
    RoutingTrace.from_ids([[[experts - 1, -1]]], experts).save(path)
    assert load_file(path)["ids"].dtype == dtype
    assert load_trace(path).ids.tolist() == [[[experts - 1, -1]]]


def test_hints_must_agree(path):
    assert load_trace(path, num_experts=5, top_k=3, num_layers=2).layers == (3, 7)
    for hint in ("num_experts", "top_k", "num_layers"):
        with pytest.raises(ValueError, match=f"{hint}=9 was given, but the file has"):
            load_trace(path, **{hint: 9})


def test_example_is_small_and_reroutes_to_its_own_experts():
    trace = moelab.example_trace()
    assert (FOLDER / FILES["short"]).stat().st_size < 3_000_000
    assert (trace.layers, trace.num_experts, trace.labels) == (tuple(range(24)), 32, LABELS)
    assert ["".join(trace.text(label).tokens) for label in LABELS] == read_texts()
    routing = moelab.route(trace.logits.flatten(0, 1), 8)
    assert torch.equal(routing.ids, trace.ids.flatten(0, 1).long())
    torch.testing.assert_close(routing.weights, trace.weights.flatten(0, 1))


@pytest.mark.download
def test_example_can_be_remade():
    shipped, remade = moelab.example_trace(), record_short(*load(torch.float32))
    assert remade.tokens == shipped.tokens
    # Another CPU may round a near tie the other way, and the tokens after it then differ a little.
    assert (remade.ids == shipped.ids).float().mean() > 0.98
