import numpy as np
import pytest

from moelab import load_trace
from tests.traces.readers.writers import E, count, lines, megatron, routes

pytestmark = pytest.mark.filterwarnings("error")
A, B, C = routes(), routes(4, seed=1), routes(seed=2)


def load(folder, *ranks, **options):
    for rank, records in enumerate(ranks):
        lines(folder / f"router_trace_rank{rank}.jsonl", [record | {"rank": rank} for record in records])
    return load_trace(folder, **{"num_experts": E, "num_layers": 5} | options)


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
    assert "rank 1 repeats rank 0" in notes and "empty" in notes
    assert trace.labels == ("rank 0", "rank 2")
    assert np.array_equal(trace.counts_by_step(), [count(A) + count(B)])


def test_pipeline_stages(tmp_path):
    trace = load(tmp_path, megatron(A), megatron(C, layers=(5, 6, 7)), num_layers=8)
    assert trace.layers == (1, 3, 4, 5, 6, 7) and np.array_equal(trace.ids, np.concatenate([A, C], axis=1))
    with pytest.raises(ValueError, match="one stage's files"):
        load(tmp_path, megatron(A), megatron(C, layers=(0, 1, 2)))
    assert load_trace(tmp_path / "router_trace_rank1.jsonl", num_experts=E, layers=[5, 6, 7]).layers == (
        5,
        6,
        7,
    )


@pytest.mark.parametrize("stages", [1, 2])
def test_inference_counts_layers_from_1(tmp_path, stages):
    ids = routes(layers=4)
    parts = zip(np.split(ids, stages, axis=1), np.split(np.arange(1, 5), stages), strict=True)
    ranks = [megatron(part, layers=layers.tolist()) for part, layers in parts]
    trace = load(tmp_path, *ranks, num_layers=4)
    assert trace.layers == (0, 1, 2, 3) and np.array_equal(trace.ids, ids)
    assert np.array_equal(load(tmp_path, *ranks, num_layers=4, layers=[1, 2]).ids, ids[:, 1:3])
    with pytest.raises(ValueError, match=r"from 1 in inference\. Pass num_layers="):
        load(tmp_path, *ranks, num_layers=None)


@pytest.mark.parametrize(
    ("layers", "order"),
    [((0, 1, 2, 3), "aA"), ((0, 1, 2, 3), "aAbB"), ((2, 3, 6, 7), "abABcdCD"), ((0, 1, 6, 7), "abcABCdD")],
)
def test_a_virtual_pipeline(tmp_path, layers, order):
    """In `order`, a is microbatch 0 in the first chunk, and A in the second."""
    ids = routes(24, layers=4)
    batches = dict(zip("abcd", np.split(ids, len(order) // 2), strict=False))
    parts = [batches[x][:, :2] if x.islower() else batches[x.lower()][:, 2:] for x in order]
    records = [record for part in parts for record in megatron(part, layers=(0, 1))]
    for num_layers in (None, 12):
        with pytest.raises(ValueError, match="all its chunks as layers="):
            load(tmp_path, records, num_layers=num_layers)
        trace = load(tmp_path, records, num_layers=num_layers, layers=layers)
        assert trace.layers == layers and np.array_equal(trace.ids, ids)
    for wrong in ([0, 1, 2], [0, 1, 3, 4], range(6)):
        with pytest.raises(ValueError, match="chunks"):
            load(tmp_path, records, num_layers=None, layers=wrong)


def test_pipeline_stages_are_not_taken_for_more_tokens(tmp_path):
    ranks = [megatron(x, layers=range(3)) + megatron(x[::-1], layers=range(3)) for x in (A, C)]
    for options in ({}, {"num_layers": 6}, {"layers": range(6)}):
        with pytest.raises(ValueError, match="one stage's files"):
            load(tmp_path, *ranks, **{"num_layers": None} | options)
    assert load(tmp_path, *ranks, num_layers=3).ids.shape == (36, 3, 2)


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


def test_a_dense_last_layer_needs_layers(tmp_path):
    training, inference = (megatron(A[:, :2], layers=layers) for layers in ((0, 2), (1, 3)))
    with pytest.raises(ValueError, match="last layer is dense, name its MoE layers with layers="):
        load(tmp_path, training, num_layers=4)
    for records in (training, inference):
        assert load(tmp_path, records, num_layers=4, layers=[0, 2]).layers == (0, 2)


def test_num_layers_counts_dense_layers_and_tells_training_from_inference(tmp_path):
    records = megatron(A, layers=(1, 2, 3))
    assert load(tmp_path, records, num_layers=4).layers == (1, 2, 3)
    assert load(tmp_path, records, num_layers=3).layers == (0, 1, 2)
