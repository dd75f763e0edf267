"""Dumps as people save them: each gives the clean file's trace, or a message that names the cause."""

import bz2
import gzip
import json
import pickle
import shutil

import numpy as np
import pytest
import torch

from moelab import RoutingTrace, load_trace
from moelab.traces.readers import text
from tests.traces.readers.writers import E, b64, count, lines, megatron, npy, routes, sglang, vllm, with_dense

pytestmark = pytest.mark.filterwarnings("error")
A, B = routes(), routes(4, seed=1)
BOTH = np.concatenate([A, B])
SHAPE = {"num_experts": E, "num_layers": 3, "top_k": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my dümp.json"


def test_files_with_boms_joined_by_cat(path):
    path.write_bytes(b"".join(json.dumps(vllm(x), ensure_ascii=False).encode("utf-8-sig") for x in (A, B)))
    assert np.array_equal(load_trace(path, num_experts=E).ids, BOTH)


def test_a_code_page_is_named(path):
    path.write_text(json.dumps(vllm(A) | {"note": "café"}, ensure_ascii=False), "cp1252")
    with pytest.raises(ValueError, match=r"dümp\.json.*'utf-8' codec"):
        load_trace(path, num_experts=E)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    "records",
    [
        [vllm(A)],
        [sglang(A, prompt_tokens=8.0)],
        [{"routed_experts": (A / 1).tolist()}],
        [{"logical_count": (count(A) / 1).tolist()}],
        megatron(A / 1, layers=[0.0, 1.0, 2.0]),
    ],
    ids=["vllm", "sglang", "lists", "counts", "megatron"],
)
def test_any_unicode_and_whole_floats(path, records, encoding, pack):
    path.write_bytes(pack("\r\n".join(json.dumps(r, ensure_ascii=False) for r in records).encode(encoding)))
    assert np.array_equal(load_trace(path, **SHAPE).counts(), count(A))


@pytest.mark.parametrize("piece", [1, 50, 1 << 20])
@pytest.mark.parametrize("write", ["\r\n".join, json.dumps])
def test_the_field_saved_by_itself(path, write, piece, monkeypatch):
    monkeypatch.setattr(text, "_PIECE", piece)
    path.write_text(write([b64(npy(A)), "nrlre1:int64:4x3x2:" + b64(B.tobytes())]))
    assert np.array_equal(load_trace(path, num_experts=E).ids, BOTH)


def test_sglang_s_field_decoded_or_with_torch_s_name_for_its_dtype(path):
    decoded = sglang(A, routed_experts=A.tolist())
    lines(path, [decoded, sglang(B, np.int16, routed_experts_dtype="torch.int16")])
    assert np.array_equal(load_trace(path, **SHAPE).ids, BOTH)


def test_sglang_s_token_counts_may_be_null_but_not_text(path):
    lines(path, [sglang(A, completion_tokens=None), sglang(B, prompt_tokens=None)])
    assert np.array_equal(load_trace(path, **SHAPE).ids, BOTH)
    with pytest.raises(ValueError, match="record 1: prompt_tokens must be an integer, got 'n/a'"):
        load_trace(lines(path, [sglang(A, prompt_tokens="n/a")]), **SHAPE)


def test_sglang_sizes_that_are_too_large_but_divide(path):
    with pytest.warns(UserWarning, match="num_layers or top_k is too large"):
        load_trace(lines(path, [sglang(B)]), **SHAPE | {"num_layers": 6})


@pytest.mark.parametrize("counts", [count(A), count(A)[None]])
def test_sglang_s_counts_as_json(path, counts):
    assert np.array_equal(load_trace(lines(path, [{"logical_count": counts.tolist()}])).counts(), count(A))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (bz2.compress(b"{}"), "unpack it"),
        (pickle.dumps({}), "a pickle"),
        (b'data: {"choices": []}\n\ndata: [DONE]', '"stream": false'),
        (b"HTTP/1.1 200 OK\r\n\r\n{}", "HTTP headers"),
        (str(vllm(A)).encode(), "json.dump"),
        (json.dumps(A.tolist()).encode(), "from_ids"),
        (npy(count(A)), "from_counts"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b'{"physical_to_logical_map": [[0, 1]]}', "Placement.load"),
        (b'{"error": {"message": "no such model"}}', "no such model"),
        (b"\xef\xbb\xbf\r\n", "it is empty"),
        (b'{"logical_count": [[1, null]]}', "logical_count .* holds text, None"),
    ],
    ids=range(12),
)
def test_a_common_mistake_is_named(path, data, cause):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"dümp.json: .*{cause}"):
        load_trace(path, num_experts=E)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_packed_folder(tmp_path, kind):
    (tmp_path / "run").mkdir()
    lines(tmp_path / "run" / "a.json", [vllm(A)])
    with pytest.raises(ValueError, match="unpack it"):
        load_trace(shutil.make_archive(str(tmp_path / "run"), kind, tmp_path / "run"))


def test_a_glob_is_put_in_order_and_files_of_one_name_stay_apart(tmp_path):
    for name, ids in (("run10", B), ("run2", A)):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "ids.npy", ids)
    trace = load_trace(tmp_path.glob("*/ids.npy"), num_experts=E)
    assert np.array_equal(trace.ids, BOTH) and len(set(trace.labels)) == 2
    with pytest.raises(TypeError, match=r"got \[\]"):
        load_trace(tmp_path.glob("*.pt"))


def test_a_dump_s_hints_also_open_its_saved_trace(path):
    hints = SHAPE | {"num_layers": 5}
    load_trace(lines(path, [sglang(with_dense(A))]), **hints).save(path)
    assert load_trace(path, **hints).layers == (1, 3, 4)


def test_router_logits_that_keep_their_batch_axis():
    logits, mask = torch.randn(2, 3, E), torch.tensor([[0, 1, 1], [1, 1, 1]])
    trace = RoutingTrace.from_router_logits([logits], 2, attention_mask=mask)
    assert torch.equal(trace.ids[:, 0].long(), logits[mask.bool()].topk(2).indices)
