"""A folder loads whole, or the error names what would be left out."""

import gzip
import json

import numpy as np
import pytest
import torch

from moelab import load_trace
from tests.traces.readers.writers import E, lines, megatron, npy, routes, vllm

pytestmark = pytest.mark.filterwarnings("error")
A, B = routes(), routes(4, seed=1)
RESPONSE = json.dumps(vllm(B)).encode()


@pytest.mark.parametrize("name", ["b.JSONL", "b.ndjson", "b.jsonl.gz", "b.Json.GZ", "b.NPY", "b.npy.gz"])
def test_any_case_and_gzip(tmp_path, name):
    is_array = "npy" in name.lower()
    first, second = (npy(A), npy(B)) if is_array else (json.dumps(vllm(A)).encode(), RESPONSE)
    (tmp_path / ("a.npy" if is_array else "a.jsonl")).write_bytes(first)
    (tmp_path / name).write_bytes(gzip.compress(second) if "gz" in name.lower() else second)
    assert np.array_equal(load_trace(tmp_path, num_experts=E).ids, [*A, *B])


@pytest.mark.parametrize(
    "name", ["b", "b.txt", "a.jsonl.1", "b.jsonl.zst", "b.zip", "b.xlsx", "more/b.jsonl", "a.jsonl.gz"]
)
def test_data_that_would_be_skipped_or_counted_twice_is_named(tmp_path, name):
    lines(tmp_path / "a.jsonl", [vllm(A)])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(RESPONSE)
    with pytest.raises(ValueError, match=f"holds {name.split('/')[0]}.*a list"):
        load_trace(tmp_path, num_experts=E)


def test_other_files_may_lie_beside_an_engine_s_but_other_routing_may_not(tmp_path):
    lines(tmp_path / "router_trace_rank0.jsonl", megatron(A, layers=range(3)))
    torch.save({"weight": torch.ones(2)}, tmp_path / "router_state_rank0.pt")
    (tmp_path / "plots").mkdir()
    for name in ("logits_rank0.bin", "config.json", "server.log", "a.ipynb", "._b.jsonl", "plots/a.png"):
        (tmp_path / name).write_text('{"a": 1}')
    assert np.array_equal(load_trace(tmp_path, num_experts=E).ids, A)
    lines(tmp_path / "rank1 (copy).jsonl", megatron(B, rank=1))
    with pytest.raises(ValueError, match=r"also holds rank1 \(copy\)\.jsonl"):
        load_trace(tmp_path, num_experts=E)


@pytest.mark.parametrize("name", ["router_trace_rank{}.jsonl", "expert_distribution_recorder_17.5_{}.pt"])
def test_a_missing_rank_is_named(tmp_path, name):
    for rank in (1, 3):
        (tmp_path / name.format(rank)).touch()
    with pytest.raises(ValueError, match=r"no file for rank 0, 2\."):
        load_trace(tmp_path, num_experts=E)


def test_a_config_beside_the_routing_is_named_with_the_way_out(tmp_path):
    np.save(tmp_path / "a.npy", A)
    (tmp_path / "config.json").write_text('{"num_experts": 8}')
    with pytest.raises(ValueError, match=r"config\.json.*pass a list of their paths"):
        load_trace(tmp_path, num_experts=E)
