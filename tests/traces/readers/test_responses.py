import json
import zlib

import numpy as np
import pytest

from moelab import load_trace
from moelab.traces.readers import text
from tests.traces.readers.writers import E, b64, lines, routes, sglang, vllm, with_dense

pytestmark = pytest.mark.filterwarnings("error")
A, B = routes(), routes(4, seed=1)
SHAPE = {"num_experts": E, "num_layers": 5, "top_k": 2}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "dump.json"


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32])
def test_vllm_drops_dense_layers_and_keeps_the_model_s_numbers(path, dtype):
    trace = load_trace(lines(path, [vllm(with_dense(A), with_dense(B), dtype=dtype)]), num_experts=E)
    assert (trace.layers, trace.labels) == ((1, 3, 4), ("cmpl-1/0", "cmpl-1/1"))
    assert np.array_equal(trace.text(0).ids, A) and np.array_equal(trace.text(1).ids, B)


@pytest.mark.parametrize("piece", [1, 7, 1 << 20])
@pytest.mark.parametrize(
    "write",
    [
        lambda records: json.dumps(records, indent=2, ensure_ascii=False),
        lambda records: "\n" + "\n\n".join(map(json.dumps, records)),
        lambda records: "\n".join(json.dumps(record, indent=1) for record in records),
        lambda records: "\n".join(json.dumps([record]) for record in records),
        lambda records: "\n".join(json.dumps({"id": "b", "response": {"body": r}}) for r in records),
    ],
)
def test_every_layout_with_a_bom_and_crlf_wherever_a_read_ends(path, write, piece, monkeypatch):
    monkeypatch.setattr(text, "_PIECE", piece)
    records = [vllm(A, extra=[None, True, -1.5e-7, float("-inf")]), vllm(B)]
    path.write_text(write(records), encoding="utf-8-sig", newline="\r\n")
    assert np.array_equal(load_trace(path, num_experts=E).ids, np.concatenate([A, B]))


def test_vllm_with_the_prompt_apart_and_moe_layers_only(path):
    response = {"prompt_routed_experts": A.tolist(), "choices": [{"routed_experts": B.tolist()}]}
    trace = load_trace(lines(path, [response]), num_experts=E, layers=range(3, 6))
    assert trace.layers == (3, 4, 5) and np.array_equal(trace.ids, np.concatenate([A, B]))


def test_nemo_s_string(path):
    lines(path, [{"routed_experts": "nrlre1:int16:2x1x2:AAABAAIAAwA="}])
    assert load_trace(path, num_experts=4).ids.tolist() == [[[0, 1]], [[2, 3]]]


@pytest.mark.parametrize("skipped", [0, 3])
def test_vllm_token_ids_line_up_with_rows(path, skipped):
    response = vllm(A[skipped:], prompt_token_ids=list(range(100, 106)))
    response["choices"][0]["token_ids"] = [106, 107, 108, 109]
    trace = load_trace(lines(path, [response]), num_experts=E)
    assert trace.token_ids.tolist() == list(range(100 + skipped, 109))


def test_responses_without_routing(path):
    with pytest.warns(UserWarning, match="2 of 3 responses have no routing"):
        trace = load_trace(lines(path, [{"error": "busy"}, vllm(None, A)]), num_experts=E)
    assert np.array_equal(trace.ids, A)
    with pytest.raises(ValueError, match=r"not captured.*--enable-return-routed-experts"):
        load_trace(lines(path, [vllm(None)]))


def test_a_capture_of_zeros_is_not_a_hot_expert_0(path):
    zeros = np.zeros((9, 5, 4), int)
    for response in (vllm(zeros), sglang(zeros)):
        with pytest.raises(ValueError, match=r"dump\.json: routing was not captured"):
            load_trace(lines(path, [response]), **SHAPE | {"top_k": 4})
    with pytest.warns(UserWarning, match="not captured in 12 of 39"):
        trace = load_trace(lines(path, [vllm(with_dense(0 * B)), vllm(with_dense(A))]), num_experts=E)
    assert (trace.ids[:4] == -1).all() and np.array_equal(trace.ids[4:], A)


def test_at_top_1_the_user_says_which_layers_of_zeros_are_dense(path):
    ids = routes(top_k=1)
    ids[:, 1] = 0
    lines(path, [vllm(with_dense(ids))])
    with pytest.raises(ValueError, match=r"layers=; the others are \[1, 4\]"):
        load_trace(path, num_experts=E)
    assert np.array_equal(load_trace(path, num_experts=E, layers=[1, 3, 4]).ids, ids)
    with pytest.raises(ValueError, match=r"not captured.*layers="):
        load_trace(lines(path, [vllm(0 * ids)]), num_experts=E)
    assert load_trace(path, num_experts=E, layers=[1]).counts()[0, 0] == 9


def test_errors_name_the_missing_hints_and_the_record(path):
    with pytest.raises(ValueError, match=r"dump\.json, record 1: .*pass num_experts="):
        load_trace(lines(path, [vllm(A)]))
    with pytest.raises(ValueError, match=r"record 2: it has \[5, 2\] layers"):
        load_trace(lines(path, [vllm(A), vllm(with_dense(A))]), num_experts=E)
    with pytest.raises(ValueError, match=r"pass num_layers=.* and top_k="):
        load_trace(lines(path, [sglang(A)]), num_experts=E)


def test_a_list_without_its_end_is_truncated(path):
    path.write_text(json.dumps([vllm(A), vllm(B)])[:-1])
    with pytest.raises(ValueError, match="truncated"):
        load_trace(path, num_experts=E)


@pytest.mark.parametrize(
    "write",
    [
        sglang,
        lambda ids: sglang(ids, np.uint8, routed_experts_dtype="uint8"),
        lambda ids: sglang(ids, routed_experts=b64(zlib.compress(ids.astype(np.int16).tobytes()))),
        lambda ids: {
            "choices": [{}],
            "sglext": {"routed_experts": sglang(ids)["meta_info"]["routed_experts"]},
        },
    ],
)
def test_sglang_variants(path, write):
    trace = load_trace(lines(path, [write(with_dense(A)), write(with_dense(B))]), **SHAPE)
    assert trace.layers == (1, 3, 4) and np.array_equal(trace.ids, np.concatenate([A, B]))


def test_sglang_id_376_is_not_zlib(path):
    lines(path, [sglang(np.array([[[376, 1]]]))])
    assert load_trace(path, num_experts=384, num_layers=1, top_k=2).ids.tolist() == [[[376, 1]]]


def test_sglang_wrong_hints_show(path):
    lines(path, [sglang(with_dense(A))])
    for layers in (3, 4):  # 3 divides the ids evenly, into more rows than there are tokens
        with pytest.raises(ValueError, match="counts dense layers too"):
            load_trace(path, **SHAPE | {"num_layers": layers})
    with pytest.raises(ValueError, match="name an expert twice"):
        load_trace(path, num_experts=E, num_layers=1, top_k=10)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4], [1, 3, 4]])
def test_sglang_physical_ids(path, rows):
    table = np.stack([np.random.default_rng(layer).permutation(16) % E for layer in range(5)])
    slots = routes(experts=16)
    lines(path, [sglang(with_dense(slots))])
    with pytest.raises(ValueError, match="physical_to_logical="):
        load_trace(path, **SHAPE)
    trace = load_trace(path, **SHAPE, physical_to_logical=table[rows])
    assert trace.ids.tolist() == [[list(table[n, t[i]]) for i, n in enumerate((1, 3, 4))] for t in slots]


def test_compressed_bombs_and_stumps(path):
    for data, message in (
        (zlib.compress(bytes(10 << 20)), "bomb"),
        (zlib.compress(A.tobytes())[:-5], "trunc"),
    ):
        with pytest.raises(ValueError, match=message):
            load_trace(lines(path, [sglang(A, routed_experts=b64(data))]), **SHAPE)


@pytest.mark.parametrize("layers", [(1, 2, 3), (0, 1, 2)], ids=["first dense", "last dense"])
def test_vllm_s_compact_layers(path, layers):
    lines(path, [vllm(A)])
    with pytest.raises(ValueError, match=r"num_layers=4 .*compact_layers.* layers="):
        load_trace(path, num_experts=E, num_layers=4)
    trace = load_trace(path, num_experts=E, num_layers=4, layers=layers)
    assert trace.layers == layers and np.array_equal(trace.ids, A)


@pytest.mark.parametrize("extra", [{}, {"sglext": {"input_ids": [1]}}])
def test_sglang_chat_with_meta_info_in_each_choice(path, extra):
    choices = [{"meta_info": sglang(with_dense(ids))["meta_info"]} for ids in (A, B)]
    usage = {"prompt_tokens": 8, "completion_tokens": 40}
    trace = load_trace(lines(path, [{"id": "c", "choices": choices, "usage": usage} | extra]), **SHAPE)
    assert trace.labels == ("c/0", "c/1") and np.array_equal(trace.ids, [*A, *B])


def test_sglext_holds_only_the_first_choice(path):
    first = {"routed_experts": sglang(with_dense(A))["meta_info"]["routed_experts"]}
    usage = {"prompt_tokens": 8, "completion_tokens": 8}
    lines(path, [{"choices": [{}] * 4, "sglext": first, "usage": usage}])
    with pytest.warns(UserWarning, match="3 of 4 choices are absent") as caught:
        assert np.array_equal(load_trace(path, **SHAPE).ids, A)
    assert len(caught) == 1
