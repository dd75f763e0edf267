import zipfile

import numpy as np
import pytest

from moelab import load_trace
from tests.traces.readers.writers import E, npy, routes, with_dense

pytestmark = pytest.mark.filterwarnings("error")
A, B = routes(), routes(4, seed=1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "i4", "u8", "i8"])
def test_any_integer_layout_with_both_marks_for_no_expert(tmp_path, dtype, order):
    ids, expected = with_dense(A), A.copy()
    ids[0, 1, 1], ids[1, 1, 0], ids[:, 2] = -1, E, -1
    expected[0, 0, 1] = expected[1, 0, 0] = -1
    np.save(tmp_path / "a.npy", ids.astype(dtype, order=order))
    trace = load_trace(tmp_path / "a.npy", num_experts=E, no_expert=E)
    assert trace.layers == (1, 3, 4) and np.array_equal(trace.ids, expected)


def test_255_is_an_expert_of_256_and_wide_ids_do_not_wrap(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[[255, 0]]], np.uint8))
    assert load_trace(tmp_path, num_experts=256).ids.tolist() == [[[255, 0]]]
    np.save(tmp_path / "a.npy", [[[65537, 0]]])
    with pytest.raises(ValueError, match="got 65537; is num_experts=256 right"):
        load_trace(tmp_path, num_experts=256)


def test_zeros_are_kept_where_they_may_be_real(tmp_path):
    np.save(tmp_path / "a.npy", [[[0, 0], [1, 1]], [[1, 0], [0, 0]]])  # these rows repeat any expert
    with pytest.warns(UserWarning, match="name an expert twice.*not counts"):
        assert load_trace(tmp_path, num_experts=2).counts().tolist() == [[3, 1], [2, 2]]
    np.save(tmp_path / "a.npy", [[[0], [1]]])
    with pytest.raises(ValueError, match=r"dense layer or expert 0.*layers="):
        load_trace(tmp_path, num_experts=2)
    assert load_trace(tmp_path, num_experts=2, layers=[0, 1]).counts().tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(("top", "dtype"), [(63, np.int64), (255, np.uint8)])
def test_the_highest_id_is_not_the_number_of_experts(tmp_path, top, dtype):
    np.save(tmp_path / "a.npy", np.arange(top + 1, dtype=dtype).reshape(-1, 1, 2))
    with pytest.raises(ValueError, match=f"is num_experts={top} right.*no_expert={top}"):
        load_trace(tmp_path, num_experts=top)
    assert load_trace(tmp_path, num_experts=top, no_expert=top).ids[-1].tolist() == [[top - 1, -1]]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("tokens", [500, 1500])
def test_layers_may_come_first(tmp_path, tokens, order):
    long, square = routes(tokens, 24, 8), routes(24, 24, 8, seed=1)
    np.save(tmp_path / "a.npy", long.swapaxes(0, 1).copy(order))
    np.savez(tmp_path / "b.npz", square.swapaxes(0, 1).copy(order))
    assert np.array_equal(load_trace(tmp_path, num_experts=E, num_layers=24).ids, [*long, *square])
    with pytest.raises(
        ValueError, match=f"24 tokens in {tokens} layers.* {tokens} tokens in 24.*num_layers="
    ):
        load_trace(tmp_path, num_experts=E)


@pytest.mark.parametrize(
    ("tokens", "num_layers", "layers"),
    [(500, 27, range(3, 27)), (100, 27, range(3, 27)), (500, None, range(24)), (100, 24, None)],
)
def test_either_hint_shows_that_layers_come_first(tmp_path, tokens, num_layers, layers):
    np.save(tmp_path / "a.npy", (ids := routes(tokens, 24, 8)).swapaxes(0, 1).copy())
    trace = load_trace(tmp_path, num_experts=E, num_layers=num_layers, layers=layers)
    assert np.array_equal(trace.ids, ids) and trace.layers == tuple(layers or range(24))


@pytest.mark.parametrize("dense", [0, 255])
@pytest.mark.parametrize("layers", [None, range(3, 61)])
def test_dense_layers_show_the_axis_when_the_tokens_are_as_many_as_the_moe_layers(tmp_path, dense, layers):
    ids = routes(258, 61, 8).astype(np.uint8)
    ids[:, :3] = dense
    for name, part in (("a.npy", ids[:58]), ("b.npy", ids[58:])):
        np.save(tmp_path / name, part)
    for path, tokens in ((tmp_path / "a.npy", 58), (tmp_path, 258)):
        trace = load_trace(path, num_experts=E, num_layers=58, layers=layers)
        assert np.array_equal(trace.ids, ids[:tokens, 3:]) and trace.layers == tuple(range(3, 61))


def test_a_size_that_happens_to_match_does_not_swap_the_axes(tmp_path):
    np.save(tmp_path / "a.npy", B)  # 4 tokens in the 3 MoE layers of 4
    with pytest.raises(ValueError, match="layers="):
        load_trace(tmp_path, num_experts=E, num_layers=4)
    np.save(tmp_path / "a.npy", routes(2, 200))
    assert load_trace(tmp_path, num_experts=E, num_layers=200).ids.shape == (2, 200, 2)


def test_a_folder_s_files_are_texts_in_natural_order(tmp_path):
    np.save(tmp_path / "r10.npy", B)
    np.savez_compressed(tmp_path / "r2.npz", A)
    trace = load_trace(tmp_path, num_experts=E)
    assert trace.labels == ("r2", "r10") and np.array_equal(trace.ids, np.concatenate([A, B]))


def test_npz_entries(tmp_path):
    np.savez(tmp_path / "a.npz", ids=A, num_experts=E, layers=[3, 4, 6], step_ids=np.arange(9) // 5, x=[0.5])
    trace = load_trace(tmp_path)
    assert (trace.num_experts, trace.layers, len(trace.counts_by_step())) == (E, (3, 4, 6), 2)
    np.savez(tmp_path / "a.npz", prompt_routed_experts=A, routed_experts=B)
    assert np.array_equal(load_trace(tmp_path, num_experts=E).ids, np.concatenate([A, B]))
    np.savez(tmp_path / "a.npz", A, B)
    with pytest.raises(ValueError, match=r"one named ids.*arr_1"):
        load_trace(tmp_path, num_experts=E)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy(A.astype(object)), "pickled objects"),
        (npy(A / 1), "must hold integers"),
        (npy(A[0]), r"shape \[T, L, K\]"),
        (npy(A[:0]), "no tokens"),
        (npy(A) + npy(B), "data after its array"),
        (npy(A).replace(b"(9, 3, 2), }" + b" " * 7, b"(90000000, 3, 2), }"), "truncated"),
        (npy(A).replace(b"(9, 3, 2), }" + b" " * 9, b"(9000000000, 3, 2), }"), "the limit is 4,294,967,296"),
    ],
    ids=range(7),
)
def test_bad_arrays(tmp_path, data, message):
    (tmp_path / "a.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("ids.npy", data)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match=f"{name}: .*{message}"):
            load_trace(tmp_path / name, num_experts=E)


def test_a_zip_bomb_is_refused_by_its_index(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.ones((1 << 20, 2, 2), np.uint8))
    with pytest.raises(ValueError, match="compression bomb"):
        load_trace(tmp_path, num_experts=E)
