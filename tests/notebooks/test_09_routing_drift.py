import numpy as np
import pytest
import torch

import moelab
from tests.notebooks.running import run


@pytest.fixture(scope="module")
def done():
    return run(9)


def test_what_it_says_of_the_example(done):
    assert moelab.diff(done["one"], done["other"]).first_layer.tolist() == [-1, 1, 0]
    result, a = done["result"], done["a"]
    assert a.ids.shape[:2] == (672, 24)
    assert result.share.max() < 0.07 and (result.first_layer >= 0).float().mean() > 0.5
    assert result.margins_a.median() < a.margins().median() / 10
    first = (a.ids[:, 0].sort().values != done["b"].ids[:, 0].sort().values).any(1).sum()
    assert done.answer.startswith(f"The first layer that differs is 0, in {first} of 672 tokens")

    (both, arithmetic, routing), changed = done["drift"].kl, done["drift"].top_changed
    assert arithmetic.mean() < both.mean() / 2 and arithmetic.max() < both.max() / 10
    assert routing.median() < arithmetic.median() and changed[0].sum() == changed[1].sum()


def test_what_it_says_of_replay(done):
    free, forced, moved = done["free"].kl_by_token, done["forced"].kl_by_token, done["moved"]
    assert forced[moved].mean() < min(free[moved].mean() / 10, 1.5 * forced[~moved].mean())
    expected = done["exact"](done["tokens"])
    with moelab.replay(done["exact"], done["first"].trace):
        assert torch.equal(done["exact"](done["tokens"]), expected)


def test_cells_can_be_run_again(done):
    done.assert_cells_can_be_run_again()


def on_dumps(folder, changes, **settings):
    ids = np.tile(np.array([0, 1]), (3000, 6, 1))
    np.save(folder / "a.npy", ids)
    for place, experts in changes.items():
        ids[place] = experts
    np.save(folder / "b.npy", ids)
    return run(9, PATH_A=folder / "a.npy", PATH_B=folder / "b.npy", HINTS=dict(num_experts=8), **settings)


def test_dumps_that_differ_in_three_tokens(tmp_path):
    changes = {(2999, 2): [7, 0], (40, 2): [5, 4], (40, 3): [2, 3], (7, 5): [1, 6], (8, 0): [1, 0]}
    done = on_dumps(tmp_path, changes, ROUND_TO=torch.float16)
    title, _, *rows = done.answer.splitlines()
    assert "3 of 3,000 tokens flip" in done.text and "differs is 2, in 2 of 3,000 tokens" in title
    assert [" ".join(row.split()) for row in rows] == ["2 40 [0, 1] [4, 5]", "2 2999 [1] [7]", "5 7 [0] [6]"]


def test_dumps_that_agree(tmp_path):
    done = on_dumps(tmp_path, {}, ROUND_TO=torch.float64)
    assert done.answer.startswith("No layer differs") and "nan" not in done.text
