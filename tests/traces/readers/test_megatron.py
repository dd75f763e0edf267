import numpy as np
import pytest

from moelab import load_trace
from tests.traces.readers.writers import E, count, lines, megatron, routes

pytestmark = pytest.mark.filterwarnings("error")
A, B, C = routes(), routes(4, seed=1), routes(seed=2)


def load(folder, *ranks, **options):
    for rank, records in enumerate(ranks):
        lines(folder / f"router_trace_rank{rank}.jsonl", [record | {"rank": rank} for record in records])
    return load_trace(folder, num_experts=E, **options)


def test_steps_and_microbatches(tmp_path):
    trace = load(tmp_path, megatron(A, step=2) + megatron(B, step=2) + megatron(C, step=10))
    assert trace.layers == (1, 3, 4) and np.array_equal(trace.ids, np.concatenate([A, B, C]))
    assert trace.step_ids.tolist() == [2] * 13 + [10] * 9
    with pytest.raises(ValueError, match="pass num_experts="):
        load_trace(tmp_path)


def test_data_parallel_ranks_add_up_and_tensor_parallel_ones_do_not(tmp_path):
    with pytest.warns(UserWarning) as caught:
        trace = load(tmp_path, megatron(A), megatron(A), megatron(B), [])
    notes = " ".join(str(warning.message) for warning in caught)
    assert "rank 1 repeats rank 0" in notes and "pipeline" in notes and "empty" in notes
    assert trace.labels == ("rank 0", "rank 2")
    assert np.array_equal(trace.counts_by_step(), [count(A) + count(B)])


def test_pipeline_stages(tmp_path):
    trace = load(tmp_path, megatron(A), megatron(C, layers=(5, 6, 7)))
    assert trace.layers == (1, 3, 4, 5, 6, 7) and np.array_equal(trace.ids, np.concatenate([A, C], axis=1))
    with pytest.raises(ValueError, match="one stage's files"):
        load(tmp_path, megatron(A), megatron(C, layers=(0, 1, 2)))
    assert load_trace(tmp_path / "router_trace_rank1.jsonl", num_experts=E, layers=[5, 6, 7]).layers == (
        5,
        6,
        7,
    )


@pytest.mark.parametrize("recomputed", [1, 3])
def test_recomputed_layers_count_once(tmp_path, recomputed):
    records = [record for ids in (A, C) for record in megatron(ids) + megatron(ids)[:recomputed][::-1]]
    with pytest.warns(UserWarning, match="recomputation"):
        assert np.array_equal(load(tmp_path, records).ids, np.concatenate([A, C]))


def test_a_collapsed_top_1_layer_is_neither_dense_nor_recomputed(tmp_path):
    ids = routes(18, top_k=1)
    ids[:, 0] = 0
    assert np.array_equal(load(tmp_path, megatron(ids[:9]) + megatron(ids[9:])).ids, ids)


def test_mtp_layers_do_not_join_the_decoder_s(tmp_path):
    with pytest.warns(UserWarning, match="multi-token prediction"):
        trace = load(tmp_path, megatron(A) + megatron(C, layers=[1], block="mtp", mtp_idx=0))
    assert np.array_equal(trace.ids, A)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (megatron(A) + megatron(B, step=1)[:2], ": it is truncated.*step 1"),
        (megatron(A, num_tokens=10**12), ", record 1: top_indices must have the shape"),
        (megatron(A / 2), ", record 1: ids must be integers"),
        ([{"top_indices": []}], ", record 1: it lacks the field 'step'"),
    ],
)
def test_bad_records(tmp_path, records, message):
    with pytest.raises(ValueError, match=rf"rank0\.jsonl{message}"):
        load(tmp_path, records)
