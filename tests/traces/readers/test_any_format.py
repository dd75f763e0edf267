import gzip
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from moelab import RoutingTrace, load_trace
from moelab.traces import files
from tests.traces.readers.writers import E, count, lines, megatron, npy, routes, sglang, vllm

A = routes()
WRITERS = {
    "a.npy": lambda path, ids: path.write_bytes(npy(ids)),
    "a.npz": lambda path, ids: np.savez_compressed(path, ids),
    "vllm.json": lambda path, ids: lines(path, [vllm(ids)]),
    "sglang.json": lambda path, ids: lines(path, [sglang(ids)]),
    "megatron.jsonl": lambda path, ids: lines(path, megatron(ids, layers=range(3))),
    "stat.pt": lambda path, ids: torch.save({"logical_count": torch.tensor(count(ids))[None]}, path),
}
SHAPE = {"num_experts": E, "num_layers": 3, "top_k": 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_truncation_is_refused_and_damage_never_escapes_unnamed(tmp_path, name):
    path, rng = tmp_path / name, random.Random(0)
    WRITERS[name](path, A)
    data = path.read_bytes().rstrip(b"\n")
    assert np.array_equal(load_trace(path, **SHAPE).counts(), count(A))
    for size in range(0, len(data), 13):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=name):
            load_trace(path, **SHAPE)
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.randrange(len(data))] = rng.choice(b'019-"[{(\0\xff')
        path.write_bytes(damaged)
        try:
            assert load_trace(path, **SHAPE).num_experts == E
        except (ValueError, OSError) as error:
            assert name in str(error)


@pytest.mark.parametrize("name", [*WRITERS, "a.safetensors"])
def test_gzip_gives_the_plain_file_s_trace_and_leaves_nothing_behind(tmp_path, name, monkeypatch):
    plain, packed = tmp_path / name, tmp_path / f"{name}.gz"
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    WRITERS.get(name, lambda path, ids: RoutingTrace.from_ids(ids, E).save(path))(plain, A)
    packed.write_bytes(data := gzip.compress(plain.read_bytes()))
    trace = load_trace(packed, **SHAPE)
    assert np.array_equal(trace.counts(), count(A)) and trace.labels == load_trace(plain, **SHAPE).labels
    for bad, cause in (
        (data[:-9], "truncated"),
        (data[:-8] + bytes(8), "damaged"),
        (gzip.compress(b" " * (3 << 20)), "bomb"),
    ):
        packed.write_bytes(bad)
        with pytest.raises(ValueError, match=f"{name}.gz: .*{cause}"):
            load_trace(packed, **SHAPE)
    assert set(tmp_path.iterdir()) == {plain, packed}


@pytest.mark.parametrize("name", WRITERS)
def test_a_capture_of_zeros_is_reported(tmp_path, name):
    WRITERS[name](tmp_path / name, np.zeros((9, 3, 4), int))
    with pytest.raises(ValueError, match=f"{name}: routing was not captured"):
        load_trace(tmp_path / name, **SHAPE | {"top_k": 4})


@pytest.mark.parametrize(
    "data", [b"", b"\n", b"a,b\n1,2\n", b"\x89PNG\r\n", b'{"a": 1}', b"[" * 9999, b"PK!"]
)
def test_foreign_files(tmp_path, data):
    (tmp_path / "x").write_bytes(data)
    with pytest.raises(ValueError, match=r"cannot load .*x: "):
        load_trace(tmp_path / "x")


def test_bad_lists_and_options(tmp_path):
    for name in ("a.npy", "vllm.json"):
        WRITERS[name](tmp_path / name, A)
    with pytest.raises(ValueError, match="different kinds of file"):
        load_trace(tmp_path, num_experts=E)
    with pytest.raises(TypeError, match="path must be"):
        load_trace([])
    for options, message in (
        ({"layers": [7]}, "layers must be some of the file's 3"),
        ({"num_layers": 4}, "num_layers=4 was given, but the file has 3"),
        ({"physical_to_logical": [range(E)]}, "a row for each of 3"),
        ({"physical_to_logical": [range(5)] * 3}, "physical_to_logical has 5"),
    ):
        with pytest.raises(ValueError, match=message):
            load_trace(tmp_path / "a.npy", num_experts=E, **options)
    for name in ("a.npy", "vllm.json"):
        os.truncate(tmp_path / name, 5 << 30)  # sparse
    with pytest.raises(ValueError, match="limit is 8 GiB"):
        load_trace(tmp_path)
    for name in ("a.npy", "vllm.json"):
        (tmp_path / name).unlink()


def test_the_bar_shows_only_for_a_large_input(tmp_path, capsys, monkeypatch):
    np.save(tmp_path / "a.npy", A)
    load_trace(tmp_path, num_experts=E)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(files, "_QUIET_BYTES", 100)
    load_trace(tmp_path, num_experts=E)
    assert "Loading routing" in capsys.readouterr().err


PEAK = """
import re, sys, moelab
def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
for path in sys.argv[1:]:
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    counts = moelab.load_trace(path, num_experts=128).counts()
    print(status("VmHWM") - before, int(counts[:, 5].sum()))
"""


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="measures with Linux's /proc")
def test_a_long_trace_is_in_memory_only_once(tmp_path):
    request = routes(1000, 58, 8, 128).astype(np.uint8)
    ids = np.tile(request, (100, 1, 1))
    paths = [tmp_path / name for name in ("a.npy", "a.safetensors", "a.jsonl")]
    np.save(paths[0], ids)
    RoutingTrace.from_ids(ids, 128).save(paths[1])
    lines(paths[2], [vllm(np.pad(request, [(0, 0), (3, 0), (0, 0)]))] * 100)
    # A fixed threshold stops glibc from keeping freed blocks, which would blur the measurement.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, "-c", PEAK, *paths], env=env, capture_output=True, text=True, check=True
    )
    results = [tuple(map(int, line.split())) for line in run.stdout.splitlines()]
    assert [found for _, found in results] == [(ids == 5).sum()] * 3
    assert max(peak for peak, _ in results) < 3 * ids.size
    for path in paths:
        path.unlink()
