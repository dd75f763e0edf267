import gzip
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from moelab import load_trace
from tests.traces.readers.writers import E, count, routes

pytestmark = pytest.mark.filterwarnings("error")


def write(folder, seeds, slots=E):
    """Iterations 9 to 11 and layers 8 to 10, which sort wrongly as text. Returns [ranks,steps,L,slots]."""
    meta = json.dumps({"num_experts": slots, "num_experts_per_token": 2})
    (folder / "meta_info.json").write_text(meta + "\r\n", encoding="utf-8-sig")
    counts = np.array(
        [[count(routes(experts=slots, seed=3 * s + i), slots) for i in range(3)] for s in seeds]
    )
    for rank, steps in enumerate(counts):
        records = {f"{9 + i}_{8 + j}": torch.tensor(steps[i, j]) for i in range(3) for j in range(3)}
        save_file(records, folder / f"rank{rank}.safetensors")
    return counts


def test_ranks_add_up(tmp_path):
    counts = write(tmp_path, [0, 1, 2])
    save_file({"9_8": torch.ones(E, E)}, tmp_path / "cooccurrence_rank0.safetensors")
    for path in (tmp_path, tmp_path / "meta_info.json", [*tmp_path.glob("rank*"), tmp_path]):
        trace = load_trace(path, top_k=2)
        assert trace.layers == (8, 9, 10) and np.array_equal(trace.step_counts, counts.sum(axis=0))
    with pytest.raises(ValueError, match="top_k=8 was given, but the file has 2"):
        load_trace(tmp_path, top_k=8)
    (tmp_path / "meta_info.json").unlink()
    assert np.array_equal(load_trace(tmp_path / "rank1.safetensors").step_counts, counts[1])


def test_ranks_without_attention_dp_count_once(tmp_path):
    counts = write(tmp_path, [0, 0])
    with pytest.warns(UserWarning, match="counted once"):
        assert np.array_equal(load_trace(tmp_path).step_counts, counts[0])


def test_slots_under_the_load_balancer(tmp_path):
    counts = write(tmp_path, [0], slots=16)[0]
    with pytest.raises(ValueError, match=r"the file has 16.*physical_to_logical="):
        load_trace(tmp_path, num_experts=E)
    trace = load_trace(tmp_path, physical_to_logical=[[*range(E), 0, 1, 2, 3]] * 3)
    counts[..., :4] += counts[..., E:]
    assert np.array_equal(trace.step_counts, counts[..., :E])


def test_a_truncated_rank_is_named(tmp_path):
    write(tmp_path, [0, 1])
    path = tmp_path / "rank1.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match=r"rank1\.safetensors: it is truncated"):
        load_trace(tmp_path)


def test_the_older_pickles_are_refused(tmp_path):
    (tmp_path / "rank_0.pkl").write_bytes(pickle.dumps({"num_experts": E}))
    with pytest.raises(ValueError, match=r"rank_0\.pkl: it is a pickle, which can run code"):
        load_trace(tmp_path)


def test_an_empty_meta_file_is_named(tmp_path):
    write(tmp_path, [0])
    (tmp_path / "meta_info.json").write_text("")
    with pytest.raises(ValueError, match=r"meta_info\.json: it is not valid JSON"):
        load_trace(tmp_path)


def test_a_folder_needs_every_rank_and_a_list_does_not(tmp_path):
    counts = write(tmp_path, range(4))
    (tmp_path / "rank2.safetensors").unlink()
    with pytest.raises(ValueError, match=r"no file for rank 2\..*a list"):
        load_trace(tmp_path)
    assert np.array_equal(load_trace([*tmp_path.glob("rank*")]).step_counts, counts[[0, 1, 3]].sum(axis=0))


def test_a_folder_of_gzipped_files(tmp_path):
    counts = write(tmp_path, [0, 1])
    (tmp_path / "meta_info.json").write_text('{"num_experts": 12.0, "num_experts_per_token": 2}', "utf-16")
    for path in [*tmp_path.iterdir()]:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert np.array_equal(load_trace(tmp_path).step_counts, counts.sum(axis=0))
    with pytest.raises(ValueError, match="top_k=8 was given, but the file has 2"):
        load_trace(tmp_path, top_k=8)
