import numpy as np
import pytest
import torch

from moelab import load_trace
from tests.traces.readers.writers import E, count, routes, save_from_gpu, with_dense

pytestmark = pytest.mark.filterwarnings("error")
TABLE = np.stack([np.random.default_rng(layer).permutation(16) % E for layer in range(5)])


def slots(seed):
    return routes(4 + seed, experts=16, seed=seed)


def logical(slots):
    return np.stack([TABLE[layer][slots[:, index]] for index, layer in enumerate((1, 3, 4))], axis=1)


def detail(folder, rank, passes, mode):
    records = []
    for number, ids in passes.items():
        counts = np.insert(count(ids, 16), [0, 1], 0, axis=0)
        record = {"forward_pass_id": number, "rank": rank, "gatherer_key": "primary"}
        record["global_physical_count"] = torch.tensor(counts).int()
        if mode == "per_token":
            padded = np.pad(with_dense(ids, -1), [(0, 0), (0, 0), (0, 6)], constant_values=-1)
            record |= {"input_ids": list(range(len(ids))), "positions": list(range(len(ids)))}
            record |= {"extend_seq_lens": None, "forward_mode": 2, "misc_objects": []}
            record["topk_ids_of_layer"] = torch.tensor(padded).int().transpose(0, 1).contiguous()
        records.append(record)
    dump = {"records": records, "last_physical_to_logical_map": torch.tensor(TABLE)}
    return save_from_gpu(dump, folder / f"expert_distribution_recorder_1766.5_{rank}.pt")


def stat(path, steps, rank=0):
    ring = torch.zeros(20, 5, E, dtype=torch.int32)
    ring[: len(steps), [1, 3, 4]] = torch.tensor(steps).int()
    return save_from_gpu(
        {"rank": rank, "logical_count": ring, "average_utilization_rate_over_window": None}, path
    )


def test_stat_from_a_gpu_loses_its_padding_and_is_never_summed_again(tmp_path):
    steps = np.stack([count(routes(seed=seed)) for seed in range(5)])
    first = stat(tmp_path / "a.pt", steps[:3])
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(first, weights_only=True)
    trace = load_trace(first)
    assert trace.layers == (1, 3, 4) and np.array_equal(trace.step_counts, steps[:3])
    with pytest.warns(UserWarning, match=r"b\.pt repeats a\.pt"):
        trace = load_trace([first, stat(tmp_path / "b.pt", steps[:3], 1), stat(tmp_path / "c.pt", steps[3:])])
    assert np.array_equal(trace.step_counts, steps)
    with pytest.raises(ValueError, match="not captured"):
        load_trace(stat(first, 0 * steps))


@pytest.mark.parametrize("mode", ["per_pass", "per_token"])
def test_ranks_add_up_by_pass_but_copies_count_once(tmp_path, mode):
    for rank in (0, 1):
        detail(tmp_path, rank, {7: slots(0), 8: slots(1)}, mode)
    detail(tmp_path, 2, {7: slots(0), 8: slots(2), 9: slots(3)}, mode)  # equal in one pass only
    detail(tmp_path, 3, {7: slots(0)[:0]}, mode)  # idle
    with pytest.warns(UserWarning, match="counted once: [^,]*1[^,]* repeats [^,]*$"):
        trace = load_trace(tmp_path)
    a, b, c, d = (count(logical(slots(seed))) for seed in range(4))
    assert (trace.layers, trace.num_experts) == ((1, 3, 4), E)
    assert np.array_equal(trace.counts_by_step(), [2 * a, b + c, d])


def test_per_token_gives_logical_ids_at_the_model_s_top_k(tmp_path):
    trace = load_trace(detail(tmp_path, 0, {7: slots(0), 8: slots(1)}, "per_token"), top_k=2)
    assert np.array_equal(trace.ids, logical(np.concatenate([slots(0), slots(1)])))
    assert trace.step_ids.tolist() == [7] * 4 + [8] * 5
    assert trace.token_ids.tolist() == [*range(4), *range(5)]


def test_rows_that_another_rank_routed_are_left_out(tmp_path):
    path = detail(tmp_path, 0, {7: slots(0)}, "per_token")
    dump = torch.load(path, map_location="cpu", weights_only=True)
    dump["records"][0]["topk_ids_of_layer"][:, 2:] = -1
    torch.save(dump, path)
    trace = load_trace(path)
    assert np.array_equal(trace.ids, logical(slots(0)[:2])) and trace.token_ids is None


def test_refusals(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for dump, message in (
        ({"logical_count": Touch()}, "can run code"),
        ({"logical_count": torch.ones(1).int().expand(10**9, 61, 256)}, "bomb"),
        ({"logical_count": -torch.ones(1, 1, 2).int()}, "at least 0"),
        ({"weight": torch.ones(1)}, "not from SGLang's recorder"),
    ):
        torch.save(dump, tmp_path / "x.pt")
        with pytest.raises(ValueError, match=rf"x\.pt: .*{message}"):
            load_trace(tmp_path / "x.pt")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "x.pt").unlink()
    with pytest.raises(ValueError, match="not captured"):
        load_trace(detail(tmp_path, 0, {1: 0 * slots(0)}, "per_token"))
    detail(tmp_path, 0, {1: slots(0)}, "per_pass")
    detail(tmp_path, 1, {1: slots(1)}, "per_token")
    with pytest.raises(ValueError, match="mix the recorder's modes"):
        load_trace(tmp_path)
